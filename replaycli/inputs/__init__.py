"""Opens whatever a command is given as a buffer, converting other tools' files on the way."""
