"""Format 2: wide fields as numbers into a pool of distinct frames."""
