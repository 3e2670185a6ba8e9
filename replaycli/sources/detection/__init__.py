"""Finds a layout: detectors propose, whole readings are scored, and an audit passes or refuses the winner."""
