from contextlib import ExitStack

import pytest

from replaycli.sources.files.change_detection import FileWatcher
from replaycli.sources.files.formats import load
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.spool import Spool


@pytest.fixture
def read():
    """Loads a file or folder, whose arrays can be read until the test ends."""
    with ExitStack() as open_files:
        yield lambda path: load(path, Loading(Spool(open_files, FileWatcher())))
