"""From nested values to a table: rows, columns and episodes, at any nesting."""
