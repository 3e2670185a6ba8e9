"""The live buffer: rings of rows in a mapped file, which a training loop appends to and which outlives a kill."""
