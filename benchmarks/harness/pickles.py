"""The usual shapes of a pickled buffer, each with the script that a user would write to convert it."""

import collections
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.harness.data import FIVE_FIELDS

Transition = collections.namedtuple("Transition", FIVE_FIELDS)


@dataclass
class Step:
    observations: np.ndarray
    actions: np.ndarray
    rewards: float
    next_observations: np.ndarray
    terminals: bool


class Shape(NamedTuple):
    make: Callable
    """From the fields."""
    column: str = "np.array([row[slot] for row in rows])"
    """How the script makes a field's array of what it has loaded."""
    protocol: int | str = 4
    """Or "torch", for `torch.save`."""
    share: float = 1
    """Of the rows. The script is too slow or too large for all of them in some shapes."""
    flags: tuple[str, ...] = ()


def tuples(data):
    """Every state is an array of its own, as when a training loop copies what it stores."""
    columns = [data[name] if data[name].ndim > 1 else data[name].tolist() for name in FIVE_FIELDS]
    return list(zip(*columns, strict=True))


def shared_tuples(data):
    """Each state is the very array that was the last row's next state, except after a reset."""
    rows, follows = tuples(data), (data["observations"][1:] == data["next_observations"][:-1]).all(axis=1)
    for row in np.flatnonzero(follows).tolist():
        rows[row + 1] = (rows[row][3], *rows[row + 1][1:])
    return rows


def with_lists(data):
    return list(zip(*(data[name].tolist() for name in FIVE_FIELDS), strict=True))


def with_infos(data):
    infos = ({"x": row[2] * 2, "step": number % 1000, "phase": "run"} for number, row in enumerate(tuples(data)))
    return [(*row, info | {"success": True} if row[4] else info) for row, info in zip(tuples(data), infos, strict=True)]


def tensors(data):
    import torch

    return [(torch.tensor(s), torch.tensor(a), r, torch.tensor(s2), done) for s, a, r, s2, done in tuples(data)]


def in_episodes(rows, data, longest=None):
    breaks = (data["observations"][1:] != data["next_observations"][:-1]).any(axis=1) | data["terminals"][:-1]
    if longest:
        breaks |= np.random.default_rng(0).random(len(breaks)) < 2 / longest
    bounds = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]
    return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]


def episodes_of_columns(data, column, longest=None):
    episodes = in_episodes(tuples(data), data, longest)
    return [dict(zip(FIVE_FIELDS, map(column, zip(*rows, strict=True)), strict=True)) for rows in episodes]


def in_turns(rows, count):
    return [row for turn in range(len(rows) // count) for row in rows[turn :: len(rows) // count]]


IN_TURNS = "np.array([row[slot] for lane in range(16) for row in rows[lane::16]])"
BY_NAME = "np.array([row[name] for row in rows])"
IN_EPISODES = "np.array([row[slot] for episode in rows for row in episode])"
JOINED = "np.concatenate([episode[name] for episode in rows])"
OF_TENSORS = "np.array([row[slot].numpy() if slot in (0, 1, 3) else row[slot] for row in rows])"
SHAPES = {
    **{f"tuples, protocol {protocol}": Shape(tuples, protocol=protocol) for protocol in (4, 5, 3, 2, 1, 0)},
    "a deque whose rows share states": Shape(lambda data: collections.deque(shared_tuples(data))),
    "numpy's scalars": Shape(lambda data: list(zip(*(data[name] for name in FIVE_FIELDS), strict=True))),
    "lists for states": Shape(with_lists),
    "namedtuples": Shape(lambda data: [Transition(*row) for row in tuples(data)]),
    "dicts": Shape(lambda data: [dict(zip(FIVE_FIELDS, row, strict=True)) for row in tuples(data)], BY_NAME),
    "objects": Shape(
        lambda data: [Step(*row) for row in tuples(data)], "np.array([getattr(row, name) for row in rows])"
    ),
    "infos": Shape(with_infos),
    "tensors": Shape(tensors, OF_TENSORS, share=0.1),
    "tensors, by torch.save": Shape(tensors, OF_TENSORS, "torch", share=0.1),
    "episodes of rows": Shape(lambda data: in_episodes(tuples(data), data), IN_EPISODES),
    "episodes of about 25 rows": Shape(lambda data: in_episodes(tuples(data), data, 50), IN_EPISODES),
    "episodes of lists": Shape(lambda data: episodes_of_columns(data, list), JOINED),
    "episodes of lists of about 25": Shape(lambda data: episodes_of_columns(data, list, 50), JOINED),
    "episodes of arrays of about 25": Shape(lambda data: episodes_of_columns(data, np.array, 50), JOINED),
    "episodes of arrays": Shape(lambda data: episodes_of_columns(data, np.array), JOINED),
    "16 environments in turns": Shape(
        lambda data: in_turns(tuples(data), 16), IN_TURNS, flags=("--pin", "environments=16")
    ),
    "a dict of lists": Shape(
        lambda data: dict(zip(FIVE_FIELDS, map(list, zip(*tuples(data), strict=True)), strict=True)),
        "np.array(rows[name])",
    ),
    "a dict of arrays": Shape(lambda data: {name: data[name] for name in FIVE_FIELDS}, "rows[name]"),
}
USUAL = SHAPES["tuples, protocol 4"]


def write_pickle(path, data, shape=USUAL):
    if shape.protocol == "torch":
        import torch

        torch.save(shape.make(data), path)
    else:
        with path.open("wb") as file:
            pickle.dump(shape.make(data), file, shape.protocol)


def script_for(shape):
    load = "__import__('torch').load(file)" if shape.protocol == "torch" else "pickle.load(file)"
    return f"""
import pickle, sys
import h5py, numpy as np

with open(sys.argv[1], "rb") as file:
    rows = {load}
with h5py.File(sys.argv[2], "w") as file:
    for slot, name in enumerate({FIVE_FIELDS}):
        file[name] = {shape.column}
"""
