"""Arrays that are made directly from a repeated run of opcodes are the ones that the unpickler would have made."""

import io
import pickle
import pickletools
import tracemalloc

import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.loader import load_pickle, load_pickles

ROWS = 5000


def transitions(shared, seed=0, dtype="f4"):
    generator = np.random.default_rng(seed)
    states = list(generator.normal(size=(ROWS + 1, 17)).astype(dtype))
    following = states[1:] if shared else [state.copy() for state in states[1:]]
    actions, rewards = generator.integers(9, size=(ROWS, 2, 3)), generator.normal(size=ROWS)
    return list(zip(states[:-1], actions, rewards, following, rewards > 1, (rewards * 9).tolist(), strict=True))


def assert_same(loaded, rows):
    for found, row in zip(loaded, rows, strict=True):
        for value, wanted in zip(found, row, strict=True):
            if isinstance(wanted, np.ndarray | np.generic):
                assert isinstance(value, PickledArray)
                assert (value.dtype, value.shape) == (wanted.dtype, wanted.shape)
                assert value.to_array().tobytes() == wanted.tobytes()
            else:
                assert value == wanted


@pytest.mark.sweep(1)
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("shared", [False, True])
def test_transitions(protocol, shared):
    rows = transitions(shared)
    loaded, last = load_pickle(io.BytesIO(pickle.dumps((rows, rows[-2]), protocol)))
    assert_same(loaded, rows)
    assert last is loaded[-2] and (loaded[-1][0] is last[3]) == shared


@pytest.mark.campaign
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_throwaway_objects_are_not_kept(protocol):
    data = pickle.dumps(list(np.zeros((30_000, 17), "f4")), protocol)
    tracemalloc.start()
    load_pickle(io.BytesIO(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000 * 380  # with them, it is over 400 bytes an array


@pytest.mark.sweep(1)
@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_lookalikes_and_odd_rows(protocol):
    """Bytes that hold the very opcodes of the arrays around them stay bytes."""
    rows = transitions(False)
    inner = pickle.dumps(rows[:9], protocol)[-700:]
    for row in range(0, ROWS, 97):
        odd = np.frombuffer(inner, "u1"), np.ones(17, "i4"), np.ones((3, 2), "i8").T
        rows[row] = (inner, inner[:250], inner[-250:], {"a": row}, *odd)
    assert_same(load_pickle(io.BytesIO(pickle.dumps(rows, protocol))), rows)


@pytest.mark.campaign
def test_each_pickle_has_its_own_templates():
    parts = [transitions(False, dtype="f4"), transitions(False, dtype="i4")]
    loaded = load_pickles(io.BytesIO(b"".join(pickle.dumps(rows, 4) for rows in parts)))
    assert_same(loaded[0] + loaded[1], parts[0] + parts[1])


def test_a_fetch_of_an_inner_part_is_refused():
    data = pickle.dumps(list(np.zeros((ROWS, 17))), 4)
    puts = sum(opcode.name == "MEMOIZE" for opcode, _, _ in pickletools.genops(data))
    with pytest.raises(InputError, match="inner parts"):
        load_pickle(io.BytesIO(data[:-1] + b"j" + (puts - 6 * 50 - 1).to_bytes(4, "little") + b"a."))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_rows_of_named_values(protocol):
    names = ["obs", "action", "reward", "next_obs", "done", "cost"]
    rows = transitions(True)
    loaded = load_pickle(io.BytesIO(pickle.dumps([dict(zip(names, row, strict=True)) for row in rows], protocol)))
    assert all(list(row) == names for row in loaded)
    assert_same([row.values() for row in loaded], rows)


@pytest.mark.campaign
def test_a_wild_index_among_like_rows_is_refused():
    data = bytearray(pickle.dumps(transitions(False), 3))
    puts = [at for opcode, _, at in pickletools.genops(bytes(data)) if opcode.name == "LONG_BINPUT"]
    for at in puts[-9000:-8993]:
        with pytest.raises(InputError, match="is numbered"):
            load_pickle(io.BytesIO(data[: at + 4] + b"\x01" + data[at + 5 :]))
