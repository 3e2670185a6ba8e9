"""Readers of other formats: each turns a file or folder into blocks of format-1 fields."""
