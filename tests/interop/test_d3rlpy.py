"""d3rlpy's own loaders find the episodes of D4RL and Minari exports."""

import pytest

import replaycli
from replaycli.store.metadata import Metadata
from tests.faults import LENGTHS, clean, taken
from tests.support import write_rows

io = pytest.importorskip("d3rlpy.dataset.io")


def test_load_v1_ends_episodes_at_timeouts_too(tmp_path):
    path = replaycli.export(write_rows(tmp_path / "data.h5", taken(clean(), slice(-5))), to="d4rl").path
    with path.open("rb") as file:
        episodes = io.load_v1(file)
    assert [len(episode) for episode in episodes] == [*LENGTHS[:-1], LENGTHS[-1] - 5]
    assert [episode.terminated for episode in episodes] == [True, False] * 6


def test_get_minari_needs_only_an_env_id(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rows = clean() | {"actions": clean()["episode_steps"] % 2}
    source = write_rows(tmp_path / "data.h5", rows, metadata=Metadata(card={"env_id": "CartPole-v1"}))
    replaycli.export(source, tmp_path / "pole-v0", to="minari")
    dataset, environment = pytest.importorskip("d3rlpy.datasets").get_minari("pole-v0")
    assert [len(episode) for episode in dataset.episodes] == list(LENGTHS)
    assert environment.spec.max_episode_steps == 500
