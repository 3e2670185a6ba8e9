"""Statistics of a buffer, each accumulated block by block in memory that does not grow with the rows."""
