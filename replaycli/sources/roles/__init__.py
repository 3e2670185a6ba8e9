"""Which slot of a table is which field: by the user's --map, by names, or by evidence."""
