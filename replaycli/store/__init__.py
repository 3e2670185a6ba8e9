"""Our formats on disk: the only code that reads or writes them."""
