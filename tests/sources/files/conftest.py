from contextlib import ExitStack

import pytest

from replaycli.sources.files.formats import load


@pytest.fixture
def read():
    """Loads a file or folder, whose arrays can be read until the test ends."""
    with ExitStack() as open_files:
        yield lambda path: load(path, open_files)
