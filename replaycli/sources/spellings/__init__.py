"""Parses one cell: a number, a time, or a value as Python prints it. Each function raises ValueError for other text."""
