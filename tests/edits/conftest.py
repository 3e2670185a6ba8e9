"""One small file with every kind of field that edits treat specially."""

import numpy as np
import pytest

from replaycli.store import buffer as buffer_module
from tests.edits.support import LENGTHS
from tests.support import make_rows, write_rows

USUAL_BLOCK_ROWS = buffer_module.MOST_BLOCK_ROWS


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """The 100 rows of a.h5, in a new current folder. Blocks are short, so that episodes span several."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 16)
    rows = make_rows(LENGTHS) | {"row": np.arange(100), "priorities": np.arange(100.0)}
    for now, after in ("memory", "next_memory"), ("infos/x", "infos/next_x"):
        rows[now], rows[after] = (rows[name][:, :2] * 2 + 5 for name in ("observations", "next_observations"))
    write_rows("a.h5", rows)
    return rows


@pytest.fixture
def large_blocks(rows, monkeypatch):
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", USUAL_BLOCK_ROWS)
