"""Writes other tools' formats. A new target is one new file and one entry in `targets.TARGETS`."""
