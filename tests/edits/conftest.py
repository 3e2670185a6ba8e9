"""One small file with every kind of field that edits treat specially."""

import shutil

import numpy as np
import pytest

from replaycli.store import buffer as buffer_module
from tests.edits.support import LENGTHS
from tests.support import make_rows, write_rows

USUAL_BLOCK_ROWS = buffer_module.MOST_BLOCK_ROWS


def usual_rows():
    rows = make_rows(LENGTHS) | {"row": np.arange(100), "priorities": np.arange(100.0)}
    for now, after in ("memory", "next_memory"), ("infos/x", "infos/next_x"):
        rows[now], rows[after] = (rows[name][:, :2] * 2 + 5 for name in ("observations", "next_observations"))
    return rows


@pytest.fixture(scope="session")
def usual_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("edits") / "a.h5", usual_rows())


@pytest.fixture
def rows(usual_file, tmp_path, monkeypatch):
    """The 100 rows of a.h5, in a new current folder. Blocks are short, and each ends within an episode."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 32)
    shutil.copy(usual_file, "a.h5")
    return usual_rows()


@pytest.fixture
def large_blocks(rows, monkeypatch):
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", USUAL_BLOCK_ROWS)
