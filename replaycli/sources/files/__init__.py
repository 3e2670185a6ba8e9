"""Loads a file or folder, recognised by its content, as nested mappings, sequences and arrays: see `formats.load`."""
