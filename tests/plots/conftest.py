import pytest

from replaycli.plots import figures
from replaycli.store import buffer


@pytest.fixture(autouse=True)
def small_blocks_and_pictures(monkeypatch):
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 8)
    monkeypatch.setattr(figures, "DOTS_PER_INCH", 40)
