"""Rows that say which they are, so that a lost, torn or foreign one shows."""

import numpy as np

import replaycli


def row(number):
    now = np.full(3, number, np.float32)
    return {
        "observations": now,
        "actions": number,
        "rewards": 1.0,
        "next_observations": now + 1,
        "terminals": number % 5 == 4,
    }


def put(live, numbers):
    for number in numbers:
        live.add(**row(number))
    return live


def numbers_in(rows):
    """Of a buffer or a batch, whose rows must be whole."""
    rows = rows[:] if isinstance(rows, replaycli.Buffer) else rows
    assert (rows["observations"] == rows["actions"][..., None]).all()
    assert (rows["next_observations"] == rows["actions"][..., None] + 1).all()
    return rows["actions"].tolist()


def finished_numbers(path):
    with replaycli.open(path) as buffer:
        assert buffer.metadata.checksums, "the file is still live"
        return numbers_in(buffer)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
