"""Buffers that the tests of detection, layouts, libraries and advice share."""

import shutil

import numpy as np

from tests.homemade import Memory, episodes_of, rollout
from tests.support import DATA

LIBRARY_FILES = DATA / "libraries"


def copy_of(name, folder):
    path = LIBRARY_FILES / name
    (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / name)
    return folder / name


def without(columns, *names):
    return {name: values for name, values in columns.items() if name not in names}


def padded(columns):
    """The columns with one more row, of zeros."""
    return {name: np.concatenate([values, np.zeros_like(values[:1])]) for name, values in columns.items()}


def in_turn(shared):
    """The steps of four environments whose states have `shared` values in common: by environment, and interleaved."""
    lanes = [rollout("swing", 60, seed=seed) for seed in range(4)]
    market = np.random.default_rng(0).normal(size=(61, shared)).cumsum(axis=0)
    lanes = [
        [
            (np.append(market[n], s), a, r, np.append(market[n + 1], after), *flags)
            for n, (s, a, r, after, *flags) in enumerate(lane)
        ]
        for lane in lanes
    ]
    return lanes, [step for turn in zip(*lanes, strict=True) for step in turn]


def cliff(episodes=30, limit=12):
    """A short corridor, in which many episodes end where the next begins."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        state = 0
        for _ in range(limit):
            after = int(np.clip(state + 2 * (action := int(rng.random() < 0.4)) - 1, 0, 6))
            rows.append((state, action, -1.0, after, False))
            state = after
    return rows


def packed_with_goals():
    """Packed rows of the finished episodes of `swing`, with each episode's goal in columns 3 and 4."""
    episodes = episodes_of(rollout("swing"))
    goals = np.random.default_rng(0).normal(size=(len(episodes), 2))
    return np.array([np.hstack((s[0], goal, *s[1:5])) for one, goal in zip(episodes, goals, strict=True) for s in one])


def blank_oldest(stays=1):
    """A full ring whose oldest `stays` rows are all zeros, and its rows in time order."""
    rows = [(0, 0, 0.0, 0, False)] * stays
    rows += [(s, s % 3 + 1, float(s == 5), s + 1, s == 5) for _ in range(12) for s in range(6)]
    return Memory(capacity=len(rows), buffer=rows[stays:] + rows[:stays], position=len(rows) - stays), rows
