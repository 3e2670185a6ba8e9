"""Figures about a buffer, each taken block by block in memory that does not grow with the rows."""
