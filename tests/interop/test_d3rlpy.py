"""d3rlpy's own loader finds the episodes of a D4RL export."""

import pytest

import replaycli
from tests.faults import LENGTHS, clean, taken
from tests.support import write_rows

io = pytest.importorskip("d3rlpy.dataset.io")


def test_load_v1_ends_episodes_at_timeouts_too(tmp_path):
    path = replaycli.export(write_rows(tmp_path / "data.h5", taken(clean(), slice(-5))), to="d4rl").path
    with path.open("rb") as file:
        episodes = io.load_v1(file)
    assert [len(episode) for episode in episodes] == [*LENGTHS[:-1], LENGTHS[-1] - 5]
    assert [episode.terminated for episode in episodes] == [True, False] * 6
