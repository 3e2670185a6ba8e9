"""Pickled numpy data comes back with the values, dtype and shape that numpy gave it."""

import io
import pickle
from collections import deque

import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import stack_arrays
from replaycli.sources.pickles.loader import load_pickle
from tests.support import DATA

FOLDER = DATA / "pickles"
PROTOCOLS = range(6)
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
RECORD = np.dtype([("flag", "?"), ("state", ">f8", (2,)), ("inner", [("name", "U3")])], align=True)
ARRAYS = {
    "plain": GRID,
    "fortran": np.asfortranarray(GRID),
    "axes swapped": GRID.transpose(1, 0, 2),
    "axes rolled": GRID.transpose(1, 2, 0),
    "strided": GRID[:, ::2],
    "big-endian": GRID.astype(">i4"),
    "read-only": np.frombuffer(b"\x01\xff", np.uint8),
    "empty": np.zeros((0, 3)),
    "0-d": np.array(2.5),
    "bool": GRID > 5,
    "complex": GRID * 1j,
    "text": np.array(["a", "€uro"]),
    "bytes": np.array([b"a", b"\xff\xfe"]),
    "dates": np.array(["2020-01-02"], "M8[D]"),
    "durations": np.array([3], "m8[25ms]"),
    "structured": np.array([(True, [1, 2], ("abc",)), (False, [3, 4], ("d",))], RECORD),
    "recarray": np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"),
    "matrix": GRID[0].view(np.matrix),
    "nothing masked": np.ma.array(np.asfortranarray(GRID), mask=False),
    "objects": np.asfortranarray(np.array([[1, "a", None], [2.5, {"k": 1}, b"x"]], object)),
    "records with objects": np.array([([1, 2], {"k": 1})], [("a", "f4", (2,)), ("b", "O")]),
    "scalar": np.float32(1.5),
    "bool scalar": np.True_,
    "text scalar": np.str_("ab"),
    "empty text scalar": np.str_(""),
}


class Labelled(np.ndarray):
    def __reduce__(self):
        rebuild, args, state = super().__reduce__()
        return rebuild, args, (*state, "label")


class WithState:
    """Pickles as an array with any state."""

    def __init__(self, *state):
        self.state = state

    def __reduce__(self):
        return (*np.zeros(1).__reduce__()[:2], self.state)


def reloaded(value, protocol=4):
    return load_pickle(io.BytesIO(pickle.dumps(value, protocol)))


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_match_numpy(name, protocol):
    expected = np.asarray(ARRAYS[name])
    loaded = reloaded(ARRAYS[name], protocol)
    array = loaded.to_array()
    assert loaded.shape == array.shape == expected.shape
    assert array.dtype == expected.dtype
    assert np.array_equal(array, expected)
    assert type(array) is np.ndarray and not array.flags.writeable


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_both_generations_of_module_names(module):
    data = pickle.dumps([GRID, np.int8(3)], 2).replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", module)
    array, scalar = load_pickle(io.BytesIO(data))
    assert np.array_equal(array.to_array(), GRID) and scalar.to_array() == 3


def test_python2_arrays():
    with (FOLDER / "py27_protocol0.pkl").open("rb") as stream:
        rows = load_pickle(stream)
    with np.load(FOLDER / "py27_protocol0.truth.npz") as truth:
        assert np.array_equal(stack_arrays([row[0] for row in rows]), truth["observations"])
        assert np.array_equal(rows[0][0].to_array(), truth["observations"][0])


def test_subclass_with_extra_state():
    assert np.array_equal(reloaded(GRID.view(Labelled)).to_array(), GRID)


def test_object_arrays_hold_loaded_values():
    ragged = np.empty(3, object)
    ragged[0], ragged[1], ragged[2] = [1, 2], (3, 4), GRID
    array = reloaded(ragged).to_array()
    assert array[0] == [1, 2] and array[1] == (3, 4) and isinstance(array[2], PickledArray)


@pytest.mark.parametrize("protocol", [3, 5])
def test_reading_does_not_copy(protocol):
    loaded = reloaded(GRID, protocol)
    assert np.shares_memory(loaded.to_array(), loaded.to_array())


def test_masked_values_are_missing():
    floats = np.ma.array(np.asfortranarray([[1.0, 2.0], [3.0, 4.0]]), mask=[[False, True], [False, False]])
    stacked = stack_arrays([reloaded(np.zeros((2, 2))), reloaded(floats)])
    np.testing.assert_array_equal(stacked[1], [[1, np.nan], [3, 4]])
    integers = reloaded(np.ma.array([1, 2], mask=[False, True]))
    assert integers.to_array().tolist() == [1, None]
    assert stack_arrays([reloaded(np.array([1, 2])), integers]) is None
    with pytest.raises(InputError, match="masked"):
        reloaded(np.ma.array(np.zeros(1, "f4,i4"), mask=[(True, False)])).to_array()


@pytest.mark.parametrize(
    "state",
    [
        (1, (10**12,), np.dtype("f4"), False, b"1234"),
        (1, (-1,), np.dtype("f4"), False, b"1234"),
        (1, (1,), np.dtype("O"), False, b"12345678"),
        (1, (8,), np.dtype("O"), False, b"12345678"),
        (1, (1,), np.dtype([("a", "O")]), False, b"1"),
        (1, (4,), np.dtype("u1"), False, [1, 2, 3, 4]),
        (1, (1,), np.dtype("U1"), False, b"\xff" * 4),
        (1, (1,), "f4", False, b"1234"),
        (),
    ],
)
def test_impossible_arrays_are_refused(state):
    with pytest.raises(InputError, match=r"damaged|can't follow"):
        reloaded(WithState(*state)).to_array()


def test_an_array_without_data_is_damage():
    with pytest.raises(InputError, match="damaged"):
        load_pickle(io.BytesIO(b"cnumpy.core.multiarray\n_reconstruct\n(NNNtR.")).to_array()


def test_a_foreign_dtype_fails_only_when_read():
    data = pickle.dumps([np.zeros(2, "f2"), 7], 2).replace(b"X\x02\x00\x00\x00f2", b"cml_dtypes\nfloat8_e5m2\n")
    array, other = load_pickle(io.BytesIO(data))
    assert other == 7
    with pytest.raises(InputError, match="dtype"):
        array.to_array()


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_stacking_matches_numpy(shape, protocol):
    expected = np.random.default_rng(0).random((1100, *shape)).astype(np.float32)
    rows = deque(expected)
    if len(shape) == 2:
        rows[-3] = np.asfortranarray(rows[-3])
    stacked = stack_arrays(reloaded(rows, protocol))
    assert stacked.dtype == expected.dtype and np.array_equal(stacked, expected)


@pytest.mark.parametrize("odd", [np.zeros(4, "i4"), np.zeros((2, 2), "f4"), np.zeros(4, ">f4"), None, [0.0] * 4])
@pytest.mark.parametrize("row", [0, 1099])
def test_unlike_values_are_not_stacked(odd, row):
    rows = [np.zeros(4, "f4")] * 1100
    rows[row] = odd
    assert stack_arrays(reloaded(rows)) is None


@pytest.mark.parametrize("rows", [[], [np.array(["a"])], [np.array([None])]])
def test_only_numbers_are_stacked(rows):
    assert stack_arrays(reloaded(rows)) is None
