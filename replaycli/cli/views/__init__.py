"""Lays out the results of commands for a terminal."""
