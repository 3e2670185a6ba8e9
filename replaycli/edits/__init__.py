"""Edits as plans: settled once for a whole dataset, then applied to one block of rows at a time."""
