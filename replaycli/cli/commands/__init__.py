"""One module for each command. They import numpy and the library only when run, so that --help is quick."""
