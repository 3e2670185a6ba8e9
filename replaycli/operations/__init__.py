"""One function for each command: path in, path out."""
