"""Minari itself loads what we export, and what it writes converts exactly."""

import numpy as np
import pytest

import replaycli
from tests.faults import clean
from tests.support import assert_same_rows, write_rows

minari = pytest.importorskip("minari")
gymnasium = pytest.importorskip("gymnasium")

# Minari asks for an author, a description and so on.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    (folder := tmp_path / "datasets").mkdir()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    return folder


def leaves(name, value):
    if not isinstance(value, dict | tuple):
        return {name: np.asarray(value)}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, member in members for path, leaf in leaves(f"{name}/{key}", member).items()}


def rows_of(dataset):
    """Format 1's fields, by way of Minari's own loader."""
    parts = []
    for episode in dataset.iterate_episodes():
        states, steps = leaves("observations", episode.observations), len(episode.rewards)
        parts.append(
            {name: values[:-1] for name, values in states.items()}
            | {f"next_{name}": values[1:] for name, values in states.items()}
            | {"actions": episode.actions, "rewards": episode.rewards}
            | {"terminals": episode.terminations, "timeouts": episode.truncations}
            | {"episode_ids": np.full(steps, episode.id, np.int64), "episode_steps": np.arange(steps, dtype=np.int32)}
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def played(environment, seed):
    environment.action_space.seed(seed)
    states, steps = [environment.reset(seed=seed)[0]], []
    while not steps or not any(steps[-1][2:]):
        action = environment.action_space.sample()
        state, *outcome, _ = environment.step(action)
        states.append(state)
        steps.append((action, *outcome))
    columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
    states = tuple(map(list, zip(*states, strict=True))) if isinstance(states[0], tuple) else states
    return minari.data_collector.EpisodeBuffer(observations=states, **{name: list(column) for name, column in columns})


@pytest.mark.parametrize("keys", [None, ("pos", "pixels"), ("0", "1")], ids=["box", "dict", "tuple"])
def test_minari_loads_an_export(tmp_path, datasets, keys):
    rows = clean()
    del rows["costs"]
    for name in ("observations", "next_observations") if keys else ():
        states = rows.pop(name)
        pixels = (np.abs(states[:, :3]).reshape(-1, 1, 1, 3) * np.arange(1024).reshape(32, 32, 1) % 256).astype(
            np.uint8
        )
        rows |= {f"{name}/{keys[0]}": states, f"{name}/{keys[1]}": pixels, "actions": np.arange(len(states)) % 3}
    path = write_rows(tmp_path / "data.h5", rows | {"infos/luck": rows["rewards"] * 2})
    replaycli.export(path, datasets / "walk-v0", to="minari")
    dataset = minari.load_dataset("walk-v0")
    assert_same_rows(rows_of(dataset), rows)
    assert dataset.total_steps == len(rows["rewards"])
    assert all(action in dataset.action_space for action in rows["actions"])
    np.testing.assert_array_equal(dataset[0].infos["luck"], [np.nan, *dataset[0].rewards * 2])
    assert list(minari.list_local_datasets()) == ["walk-v0"]


def test_minari_lists_an_export_that_is_moved_into_its_namespace(tmp_path, datasets):
    environment = gymnasium.make("CartPole-v1")
    minari.create_dataset_from_buffers("lab/pole/all-v0", [played(environment, 0)], environment)
    made = replaycli.export(datasets / "lab/pole/all-v0", tmp_path / "some-v0", to="minari").path
    made.rename(datasets / "lab/pole/some-v0")
    assert list(minari.list_local_datasets()) == ["lab/pole/all-v0", "lab/pole/some-v0"]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_what_minari_writes_converts_exactly(tmp_path, datasets, task, data_format):
    environment = gymnasium.make(task, max_episode_steps=18)
    episodes = [played(environment, seed) for seed in range(8)]
    expected = rows_of(minari.create_dataset_from_buffers("made-v0", episodes, environment, data_format=data_format))
    converted = replaycli.convert(datasets / "made-v0", tmp_path / "made.h5").written.path
    with replaycli.open(converted) as buffer:
        assert_same_rows(buffer[:], expected)

    replaycli.export(converted, datasets / "again-v0", to="minari")
    again = minari.load_dataset("again-v0")
    assert_same_rows(rows_of(again), expected)
    assert again.recover_environment().spec.id == task
