"""Converting 20,000 episodes of 10 to 50 steps that Minari wrote, beside Minari's own pass over them."""

import sys

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.data_collector.callbacks import EpisodeMetadataCallback
from minari.dataset.minari_storage import MinariStorage

import replaycli
from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ACTION_SIZE, OBSERVATION_SIZE
from benchmarks.harness.tables import OURS, ratio_table

EPISODES, FEWEST_STEPS, MOST_STEPS, MOST_BYTES = 20_000, 10, 50, 300e6
GOALS = {"observation": OBSERVATION_SIZE, "achieved_goal": 3, "desired_goal": 3}
FLAGS = {"terminals": "terminations", "timeouts": "truncations"}
PEER = "Minari's iterate_episodes"
ITERATE = """
import sys
from minari import MinariDataset

for episode in MinariDataset(sys.argv[1]).iterate_episodes():
    pass
"""


def run(folder):
    for title, nested in (("vectors", False), ("dict observations, and infos with text", True)):
        path, output = folder / f"{nested}" / "data", folder / "out.h5"
        episodes = write_dataset(path, nested)
        commands = {
            OURS: [sys.executable, "-m", "replaycli", "--quiet", "convert", path, "-o", output, "--force"],
            PEER: [sys.executable, "-c", ITERATE, path],
        }
        usage = time_commands(commands, rounds=1)
        check_rows(output, episodes)
        yield ratio_table(title, "s", {name: one.seconds for name, one in usage.items()}, targets={PEER: 2})
        peaks = {name: one.peak_bytes for name, one in usage.items()} | {"the limit": MOST_BYTES}
        yield ratio_table(f"{title}, peak", "MB", peaks, targets={"the limit": 1})


def write_dataset(path, nested):
    """With the seeds and the statistics that Minari's collector stores. Gives the episodes as Minari reads them."""
    rng, episodes = np.random.default_rng(0), []

    def vectors(*shape):
        return rng.standard_normal(shape, np.float32)

    def box(size):
        return spaces.Box(-np.inf, np.inf, (size,))

    for steps in rng.integers(FEWEST_STEPS, MOST_STEPS + 1, EPISODES):
        states, last = {key: vectors(steps + 1, size) for key, size in GOALS.items()}, np.arange(steps) == steps - 1
        phases = ["reach" if step < FEWEST_STEPS else "grasp" for step in range(steps + 1)]
        episode = EpisodeBuffer(
            seed=int(rng.integers(2**64, dtype=np.uint64)),
            observations=states if nested else states["observation"],
            actions=vectors(steps, ACTION_SIZE),
            rewards=rng.standard_normal(steps),
            terminations=last & (steps < MOST_STEPS),
            truncations=last & (steps == MOST_STEPS),
            infos={"success": vectors(steps + 1) > 0, "qpos": vectors(steps + 1, 4), "phase": phases} if nested else {},
            id=len(episodes),
        )
        episodes.append(episode)
    observed = spaces.Dict({key: box(size) for key, size in GOALS.items()}) if nested else box(OBSERVATION_SIZE)
    path.mkdir(parents=True)
    storage = MinariStorage.new(path, observed, box(ACTION_SIZE), data_format="hdf5")
    storage.update_metadata({"dataset_id": "short-v0", "minari_version": minari.__version__})
    storage.update_episodes(episodes)
    storage.update_episode_metadata(map(EpisodeMetadataCallback(), map(vars, episodes)))
    return list(minari.MinariDataset(path).iterate_episodes())


def check_rows(path, episodes):
    with replaycli.open(path) as buffer:
        rows = buffer[:]
        tables = {name: np.array(field.labels, "S") for name, field in buffer.fields.items() if field.labels}
    rows |= {name: table.astype(object)[rows[name]] for name, table in tables.items()}
    np.testing.assert_array_equal(np.bincount(rows.pop("episode_ids")), list(map(len, episodes)))
    del rows["episode_steps"]
    for name, found in rows.items():
        root, _, key = name.removeprefix("next_").partition("/")
        members = [getattr(one, FLAGS.get(root, root)) for one in episodes]
        columns, shift = [member[key] for member in members] if key else members, name.startswith("next_")
        expected = [column[shift : len(one) + shift] for column, one in zip(columns, episodes, strict=True)]
        np.testing.assert_array_equal(found, np.concatenate(expected), strict=True)
