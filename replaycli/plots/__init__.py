"""Pictures of buffers: path in, path out. matplotlib is imported only when there is something to draw."""
