"""Writes other tools' formats. A new target is one new file and one line in `targets`."""
