"""Datasets that are stored as many format-1 files, called shards, and read as one buffer."""
