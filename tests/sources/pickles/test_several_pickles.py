"""Several pickles in one file are read as they were written, or refused."""

import io
import pickle

import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.loader import load_pickles


def real(value):
    if isinstance(value, dict):
        return {key: real(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [real(member) for member in value]
    if isinstance(value, PickledArray | np.ndarray):
        return (value.to_array() if isinstance(value, PickledArray) else value).tolist()
    return value


def dumped(values, protocol, reused):
    if not reused:
        return b"".join(pickle.dumps(value, protocol) for value in values)
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol)
    for value in values:
        pickler.dump(value)
    return file.getvalue()


def steps(state, named):
    states = [state([float(step), 1.0]) for step in range(13)]
    rows = [(states[step], step, states[step + 1]) for step in range(12)]
    return [dict(zip(("obs", "action", "next_obs"), row, strict=True)) for row in rows] if named else rows


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize("state", [list, np.array])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("each", [1, 4])
def test_rows_and_episodes(protocol, reused, state, named, each):
    rows = steps(state, named)
    values = [rows[start : start + each] for start in range(0, len(rows), each)]
    assert real(load_pickles(io.BytesIO(dumped(values, protocol, reused)))) == real(values)


@pytest.mark.parametrize("reused", [False, True])
def test_a_header_and_then_rows(reused):
    values = [{"env": "maze", "sizes": [[n] for n in range(40)]}, steps(np.array, False)]
    assert real(load_pickles(io.BytesIO(dumped(values, 4, reused)))) == real(values)


def test_bytes_that_can_be_read_both_ways_are_refused():
    first, second = [1], [2]
    data = dumped([[first], [second, first]], 4, True)
    assert data == dumped([[first], [second, second]], 4, False)
    with pytest.raises(InputError, match=r"one pickle\.dump"):
        load_pickles(io.BytesIO(data))


def test_two_reused_picklers_in_one_file_are_refused():
    with pytest.raises(InputError, match=r"one pickle\.dump"):
        load_pickles(io.BytesIO(dumped(steps(np.array, False), 4, True) * 2))


@pytest.mark.parametrize(
    ("tail", "message"), [(b"\x80\x04]", "truncated"), (b"\xff", "damaged"), (b"h\xfe.", "not found")]
)
@pytest.mark.parametrize("reused", [False, True])
def test_a_bad_last_pickle(tail, message, reused):
    with pytest.raises(InputError, match=message):
        load_pickles(io.BytesIO(dumped(steps(list, False), 4, reused) + tail))
