"""Format 1 on disk: the only code that reads or writes it."""
