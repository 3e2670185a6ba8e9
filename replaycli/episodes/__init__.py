"""Episodes for every layer: where they start, how they are numbered, which row follows which, and their totals."""
