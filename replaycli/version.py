"""The package's version, which every file's history records."""

__version__ = "0.1.0"
