"""The package's version, which every file's history records."""

__version__ = "0.2.0"
