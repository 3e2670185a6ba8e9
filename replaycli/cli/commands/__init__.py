"""The commands' flags and help. The library is imported only when a command runs, so that --help is quick."""
