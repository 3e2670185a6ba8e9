"""Damaged files and odd structures give a result or a ReplayError. Random buffers are read exactly, or refused.

FUZZ_ROUNDS=50 makes each test fifty times as long.
"""

import gzip
import os
import pickle
import shutil
from collections import deque
from contextlib import suppress

import numpy as np
import pytest

import replaycli
from replaycli.sources.reader import UNFORESEEN
from tests.homemade import TASKS, Memory, as_rows, assert_holds, columns_of, converted, episodes_of, ring, rollout, save
from tests.support import DATA

SEEDS = range(3 * int(os.environ.get("FUZZ_ROUNDS", "1")))
ODD_VALUES = [
    *(None, True, 0, -1, 2**70, 0.5, float("nan"), float("inf"), 1e308, "", "text", b"\xff", (), [], {}, {1}, [[]]),
    *([None], [0, "a"], {0: 1}, {"": 1}, {"a/b": [1]}, np.zeros(0), np.zeros((3, 0)), np.zeros(()), np.ones((2, 2))),
    *(np.array(["a"]), np.array([None, 1]), np.zeros(3, complex), np.full(4, np.nan), np.zeros(3, "M8[s]"), deque()),
]
KEYS = ["obs", "next_obs", "actions", "rewards", "done", "mask", "timeouts", "episode_ids", "size", "ptr", "0", ".", 7]


def structures():
    steps = rollout("balance", 40)
    episodes = episodes_of(steps)
    columns = columns_of(steps)
    return [
        as_rows(steps),
        (as_rows(steps[:30], "sarnm"), as_rows(steps[30:], "sarnm")),
        [dict(zip(KEYS, (step[0], step[3], *step[1:3], step[4]), strict=False)) for step in steps],
        [as_rows(episode) for episode in episodes],
        [columns_of(episode) for episode in episodes],
        [(np.ones((9, 3)).cumsum(0), np.ones((8, 1)), 8)] * 3,
        columns | {"ptr": 7, "size": 40, "episode_ids": np.arange(40), "episode_steps": np.ones(40, int)},
        {
            "observations": {"a": columns["observations"]},
            "actions": columns["actions"],
            "episode_ends": np.array([9, 40]),
        },
        tuple(columns.values()),
        {name: [columns_of(episode)[name] for episode in episodes] for name in columns},
        {name: values.reshape(20, 2, -1) for name, values in columns.items()}
        | {
            "dones": np.zeros((20, 2)),
            "pos": 3,
            "full": True,
            "buffer_size": 20,
            "n_envs": 2,
            "action_space": {"n": 2},
        },
        {"_meta": columns, "maxsize": 40, "_size": 40, "last_index": np.array([5]), "weight": {"_value": np.ones(80)}},
        {
            "safe": False,
            "data": dict(columns),
            "Nstep": False,
            "cache": {3: {"actions": 1}},
            "next_of": ["observations"],
        },
        {
            "observation": columns["observations"],
            "action": columns["actions"],
            "next": {"observation": columns["next_observations"]},
        },
        {
            "episode_0": {
                name: np.ones(5 + (name == "observations"))
                for name in ("observations", "actions", "rewards", "terminations", "truncations")
            }
        },
        {"buffer": as_rows(steps), "position": 3, "capacity": 40, "tree": [2.0] * 79, "alpha": 0.5},
        np.array([np.hstack(row) for row in as_rows(steps)]),
    ]


def mutated(value, rng):
    """The value with one thing changed, somewhere inside it."""
    odd = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    choice = rng.integers(10)
    has_items = (
        value.ndim and value.size if isinstance(value, np.ndarray) else isinstance(value, dict | list | tuple) and value
    )
    if choice == 0 or not has_items:
        return odd
    if isinstance(value, np.ndarray):
        return [
            value[:-1],
            value[:1],
            value[..., None],
            value.T,
            value.astype(object),
            np.zeros_like(value),
            list(value),
            value.ravel(),
            value[::-1],
        ][choice - 1]
    if isinstance(value, dict):
        key = list(value)[rng.integers(len(value))]
        rest = {name: member for name, member in value.items() if name != key}
        if choice < 3:
            return rest if choice == 1 else rest | {KEYS[rng.integers(len(KEYS))]: value[key]}
        return value | {key: mutated(value[key], rng)}
    place = rng.integers(len(value))
    if choice == 1:
        return value[:place]
    if choice == 2:
        # The same change in every item.
        seed = rng.integers(1 << 30)
        return type(value)(mutated(item, np.random.default_rng(seed)) for item in value)
    return type(value)([*value[:place], mutated(value[place], rng), *value[place + 1 :]])


def converts_or_refuses(path):
    try:
        rows, _ = converted(path)
    except replaycli.ReplayError as error:
        if UNFORESEEN in str(error):
            raise error.__cause__ from None
    else:
        assert len({len(values) for values in rows.values()}) == 1
        assert (np.diff(rows["episode_ids"]) >= 0).all()


@pytest.mark.campaign
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", SEEDS)
def test_odd_structures(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for value in structures() * 3:
        for _ in range(rng.integers(1, 4)):
            value = mutated(value, rng)
        converts_or_refuses(save(tmp_path, value))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_containers(tmp_path, seed):
    rng, columns = np.random.default_rng(seed), columns_of(rollout("walk", 12))
    np.save(tmp_path / "packed.npy", np.hstack([values.reshape(12, -1) for values in columns.values()]))
    np.save(tmp_path / "objects.npy", columns)
    np.savez(tmp_path / "stored.npz", **columns)
    np.savez_compressed(tmp_path / "deflated.npz", **columns)
    (tmp_path / "table.csv").write_text("obs_0,obs_1,action,reward\n" + "0.5,1,2,3e2\n" * 9)
    shutil.copy(DATA / "libraries" / "torch_dict_views.pt", tmp_path)
    for original in [path.read_bytes() for path in sorted(tmp_path.iterdir())] * 4:
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            # Headers are at the start, and a zip's index at the end.
            place = int(rng.choice([rng.integers(min(160, len(data))), rng.integers(len(data)), -rng.integers(1, 100)]))
            data[place] = rng.integers(256)
        (tmp_path / "old").write_bytes(data)
        converts_or_refuses(tmp_path / "old")


@pytest.mark.campaign
@pytest.mark.parametrize("seed", SEEDS)
def test_random_homemade_buffers(tmp_path, seed):
    rng, read = np.random.default_rng(seed), 0

    def pick(*options):
        return options[rng.integers(len(options))]

    for _ in range(15):
        task = pick(*TASKS)
        steps = rollout(task, int(rng.integers(60, 200)), seed=int(rng.integers(99)), limit=pick(9, 22, 40))
        state, flag, number = (
            pick(np.asarray, np.float32, lambda s: np.asarray(s).tolist()),
            pick(bool, int, float, np.float32),
            pick(float, np.float64),
        )
        steps = [(state(s), a, number(r), state(n), d, t) for s, a, r, n, d, t in steps]
        sense = pick("d", "m")
        capacity = int(rng.integers(50, len(steps) + 1))
        order = pick("sarn" + sense, "".join(rng.permutation(list("sarn" + sense))))
        if task != "swing" and not any(step[4] for step in steps[-capacity:]):
            # A constant reward and a constant flag can be told apart by their order alone.
            order = "sarn" + sense
        rows = [
            tuple(flag(value) if letter == sense else value for letter, value in zip(order, row, strict=True))
            for row in as_rows(steps, order)
        ]
        stored, position = ring(rows, capacity)
        value = pick(
            rows[-capacity:], deque(rows, capacity), Memory(memory=stored, position=position, capacity=capacity)
        )
        (tmp_path / "old").write_bytes(pick(bytes, gzip.compress)(pickle.dumps(value, pick(0, 1, 2, 3, 4, 5))))
        with suppress(replaycli.LayoutError):
            # On a grid, a reset to the square that the agent is on leaves no trace.
            assert_holds(converted(tmp_path / "old")[0], steps[-capacity:], ordered=task != "grid")
            read += 1
    assert read >= 3
