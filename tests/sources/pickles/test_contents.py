"""Whatever container a value was pickled in, it comes out plain, or says that it can't."""

import array
import datetime
import enum
import io
import pickle
import sys
import types
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.sources.files.change_detection import FileWatcher
from replaycli.sources.files.formats import load
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.spool import Spool
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import stack_arrays
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.stand_ins import Opaque, UnsupportedError
from replaycli.sources.values import plain
from tests.support import DATA

FOLDER = DATA / "containers"
GRID = [[0, 1], [2, 3], [4, 5]]
LATER = [[1, 2], [3, 4], [5, 6]]


class Move(enum.Enum):
    NUMBER, TEXT, PAIR = 3, "up", (0, 1)


class Made:
    """Pickles as a call of `module.name`, which is then given `state`."""

    def __init__(self, name, *args, state=None):
        self.name, self.args, self.state = name, args, state

    def __reduce__(self):
        return _callable(self.name), self.args, self.state


def _callable(name, made={}):  # noqa: B006 (a pickler must meet the same class each time)
    return made.setdefault(name, type("Named", (), {"named": name}))


class _Pickler(pickle._Pickler):
    def save_global(self, value, name=None):
        if not hasattr(value, "named"):
            return super().save_global(value, name)
        self.write(b"c%s\n%s\n" % tuple(part.encode() for part in value.named.rsplit(".", 1)))
        return self.memoize(value)


def dumps(value, protocol=4):
    _Pickler(stream := io.BytesIO(), protocol).dump(value)
    return stream.getvalue()


def reloaded(value, protocol=4):
    return load_pickle(io.BytesIO(dumps(value, protocol)))


def fixture(name):
    with ExitStack() as open_files:
        return load(FOLDER / name, Loading(Spool(open_files, FileWatcher())))


def listed(value):
    """All levels as lists and dicts, with "nan" for NaN."""
    value = plain(value)
    if isinstance(value, dict):
        return {key: listed(member) for key, member in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [listed(member) for member in value]
    return "nan" if value != value else value


@pytest.mark.parametrize("name", ["dill", "cloudpickle"])
def test_classes_that_were_pickled_by_value(name):
    values = listed(fixture(f"{name}.pkl"))
    assert values.pop("member", 7) == 7
    assert values == {
        "step": {"state": GRID, "action": 1},
        "child": {"state": 2, "action": 3},
        "holder": {"rows": [1, 3, 5]},
        "matrix": GRID,
        "records": {"a": [1, 2], "r": [0.5, 1.5]},
    }


def test_jax_and_tensorflow():
    values = fixture("jax.pkl")
    assert listed(values) == {"grid": GRID, "scalar": 3, "bfloat16": GRID}
    assert listed(fixture("tensorflow.pkl")) == {"grid": GRID, "scalar": 3, "variable": GRID}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("protocol", [3, 4])
@pytest.mark.parametrize("function", ["jax._src.array._reconstruct_array", "dill._dill._create_array"])
def test_long_runs_of_wrapped_arrays(function, protocol):
    rows = np.random.default_rng(0).normal(size=(4000, 5))
    extras = (lambda: {"weak_type": False}) if "jax" in function else lambda: None
    wrapped = [Made(function, *row.__reduce__(), extras()) for row in rows]
    loaded = reloaded([(row, wrapped[number - 1]) for number, row in enumerate(wrapped)], protocol)
    np.testing.assert_array_equal(stack_arrays([row[0] for row in loaded]), rows)
    np.testing.assert_array_equal(stack_arrays([row[1] for row in loaded]), np.roll(rows, 1, 0))


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*joblib.*")))
def test_joblib(name):
    if name.endswith("lz4"):
        pytest.importorskip("lz4")
    assert listed(fixture(name)) == {
        "grid": GRID,
        "fortran": GRID,
        "empty": [],
        "scalar": 3,
        "objects": [{"grid": GRID}, None, "text"],
        "opcodes": list(b"cos\nsystem\n.\x82b"),
        "last": ["text", 2],
    }


@pytest.mark.campaign
def test_joblib_wherever_a_block_ends():
    data = (FOLDER / "joblib.pkl").read_bytes()
    for padding in range(1100):
        padded = data[:2] + b"B" + padding.to_bytes(4, "little") + bytes(padding) + b"0" + data[2:]
        assert listed(load_pickle(io.BytesIO(padded))["objects"]) == [{"grid": GRID}, None, "text"]


def test_every_cut_of_joblib_is_truncation():
    data = (FOLDER / "joblib.pkl").read_bytes()
    for end in range(16, len(data), 3):
        with pytest.raises(InputError, match="truncated"):
            load_pickle(io.BytesIO(data[:end]))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("code", "bBhHiIlLqQfd")
def test_the_array_module(code, protocol):
    loaded = reloaded([array.array(code, [1, 100]), array.array(code, [2, 3])], protocol)
    assert listed(loaded) == stack_arrays(loaded).tolist() == [[1, 100], [2, 3]]
    assert plain(loaded[0]).dtype.kind == np.dtype(code).kind


def test_numpy_functions_in_any_module():
    _, args, state = np.arange(3).__reduce__()
    assert listed(reloaded(Made("numpy.core._multiarray_umath._reconstruct", *args, state=state))) == [0, 1, 2]


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_enum_members(protocol):
    assert listed(reloaded([Made("game.Move", move.value) for move in Move], protocol)) == [3, "up", [0, 1]]


def test_an_enum_member_without_its_value_is_its_name():
    assert plain(reloaded(Made("builtins.getattr", Move, "NUMBER"))) == "NUMBER"


def frames(module, shape, **members):
    parts = [np.full(shape, number, np.uint8) for number in range(4)]
    return Made(f"{module}.LazyFrames", state={"_frames": parts, **members}), parts


@pytest.mark.parametrize(
    ("module", "shape", "members", "axis"),
    [
        ("baselines.common.atari_wrappers", (2, 2, 3), {"_out": None}, 2),
        ("ptan.common.wrappers", (3, 2, 2), {}, 0),
        ("pfrl.wrappers.atari_wrappers", (3, 2, 2), {"stack_axis": 0}, 0),
        ("pfrl.wrappers.atari_wrappers", (2, 2, 3), {"stack_axis": 2}, 2),
        ("wrappers", (2, 2, 1), {}, 2),
        ("wrappers", (1, 2, 2), {}, 0),
        ("wrappers", (3, 2, 2), {}, None),
        ("gym.wrappers.frame_stack", (2, 2, 1), {"lz4_compress": False}, None),
    ],
)
def test_each_kind_of_lazy_frames_has_its_axis(module, shape, members, axis):
    stack, parts = frames(module, shape, **members)
    expected = (np.stack(parts) if axis is None else np.concatenate(parts, axis)).tolist()
    assert listed(reloaded(stack)) == stack_arrays([reloaded(stack)])[0].tolist() == expected


def test_frames_that_were_joined_already():
    assert listed(reloaded(Made("a.LazyFrames", state={"_frames": None, "_out": np.array(GRID)}))) == GRID


def test_gyms_frames(monkeypatch):
    values = fixture("frames.pkl")
    assert listed(values["plain"]) == [GRID, LATER]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lz4", None)
        patch.setitem(sys.modules, "lz4.block", None)
        for read in (lambda: plain(values["lz4"]), lambda: fixture("joblib.lz4")):
            with pytest.raises(UnsupportedError, match="pip install lz4"):
                read()
    pytest.importorskip("lz4")
    assert listed(values["lz4"]) == [GRID, LATER]


@pytest.mark.campaign
def test_shared_frames_are_within_the_limits(tmp_path):
    generator = np.random.default_rng(0)
    screens = list(generator.integers(0, 256, (204, 84, 84, 1), np.uint8))
    states = [Made("wrappers.LazyFrames", state={"_frames": screens[step : step + 4]}) for step in range(201)]
    rows = [(states[step], step % 3, generator.normal(), states[step + 1], step == 199) for step in range(200)]
    (tmp_path / "rows.pkl").write_bytes(dumps(rows))
    with replaycli.limits(expansion=10, sharing=1):
        replaycli.convert(tmp_path / "rows.pkl", tmp_path / "rows.h5")
    with replaycli.open(tmp_path / "rows.h5") as buffer:
        np.testing.assert_array_equal(buffer[:]["next_observations"][-1], np.concatenate(screens[-4:], 2))


@pytest.mark.parametrize("name", ["pandas", "old_pandas"])
def test_pandas(name):
    values = fixture(f"{name}.pkl")
    columns = plain(values.pop("frame"))
    assert columns.pop("times").astype("M8[D]").astype(str).tolist() == ["2020-01-01", "NaT", "2020-01-03"]
    labels = columns.pop("labels")
    assert ([labels.labels[code] for code in labels[:]], labels.categories) == (["b", "", "a"], ("a", "b"))
    assert listed(columns) == {
        **dict.fromkeys(["integers", "arrow_integers"], [1, None, 3]),  # noqa: RUF024
        **dict.fromkeys(["floats", "runs"], [1, "nan", 3]),  # noqa: RUF024
        **dict.fromkeys(["flags", "arrow_flags"], [True, None, False]),  # noqa: RUF024
        **dict.fromkeys(["text", "arrow_text", "arrow_labels"], ["b", None, "a"]),  # noqa: RUF024
        **dict.fromkeys(["arrow_lists", "arrow_pairs"], GRID),
        "categories": [5, None, 7],
        "sparse": [4, 9, 4],
        "arrow_ragged": [[1], None, [2, 3]],
        "arrow_records": [{"x": 1}, None, {"x": 3}],
    }
    assert listed(values) == {
        "levels": {"obs": {"x": [0, 2, 4]}, "reward": [1, 3, 5], "episode": [8, 8, 9]},
        "series": [1, 2],
        "row": {"action": 1, "reward": 2},
        "table": {"a": [1, 2]},
    }


def test_single_missing_values():
    assert listed(reloaded([pd.NA, pd.NaT, np.ma.masked])) == [None] * 3


def test_columns_with_one_name_are_refused():
    with pytest.raises(UnsupportedError, match="two columns called a"):
        plain(reloaded(pd.DataFrame(GRID, columns=["a", "a"])))


def test_sparse_arrays_and_datasets():
    values = listed(fixture("torch.pkl"))
    for name in ("quantized", "float8", "meta", "scipy_lil"):
        assert isinstance(values.pop(name), Opaque)
    assert values == {
        **dict.fromkeys(["coo", "csr", "csc", "hybrid", "scipy_csr", "scipy_csc", "scipy_coo"], GRID),
        "repeated": [0, 5],
        "dataset": [GRID, [0, 1, 2]],
        "subset": [[GRID[2], GRID[0]], [2, 0]],
        "listed": [[3, 4]],
    }


@pytest.mark.parametrize("dataset", [types.SimpleNamespace(states=np.array(GRID)), dict(enumerate(GRID))])
def test_a_subset_of_an_unknown_dataset_is_not_read_whole(dataset):
    assert listed(reloaded(types.SimpleNamespace(dataset=GRID, indices=[0]))) == {"dataset": GRID, "indices": [0]}
    with pytest.raises(UnsupportedError, match="Subset"):
        plain(reloaded(Made("torch.utils.data.dataset.Subset", state={"dataset": dataset, "indices": [0]})))


def test_a_few_bytes_cannot_declare_any_size():
    sparse = Made("torch.serialization._get_layout", "torch.sparse_coo")
    parts = np.zeros((1, 1), int), np.ones(1), Made("torch.Size", (10**12,))
    for value in (Made("torch._utils._rebuild_sparse_tensor", sparse, parts), range(10**12)):
        with pytest.raises(InputError, match="--limit expansion"):
            plain(reloaded(value))


def test_tensordicts():
    values = listed(fixture("tensordict.pkl"))
    assert values.pop("text") == {"name": "walk"}
    assert values.pop("across")["next"]["z"] == [[row, row] for row in LATER]
    for name, tree in values.items():
        assert list(tree.items()) == [("z", GRID), ("a", [0, 1, 2]), ("next", {"z": LATER})], name


def test_tensors_in_other_files_are_not_followed():
    with pytest.raises(UnsupportedError, match="other files"):
        plain(reloaded(Made("tensordict.memmap.MemoryMappedTensor.from_filename", "a.memmap", None, (2,))))


@pytest.mark.parametrize(
    "value",
    [
        1 + 2j,
        Fraction(1, 3),
        datetime.time(1, 2, 3),
        pd.period_range("2020", periods=2).array,
        Made("cupy._core.core.array", np.ones(2)),
        Made("unknown.rebuild", (2, 1), b"12345678"),
        Made("unknown.Array", state=(1, (2,), np.dtype("f4"), False, "12345678")),
    ],
)
def test_the_parts_of_an_encoding_are_not_values(value):
    assert isinstance(plain(reloaded(value)), Opaque)


def test_the_arguments_of_an_unknown_record_are_values():
    state, *rest = plain(reloaded(Made("agent.Step", np.ones(2), 1, 0.5)))
    assert isinstance(state, PickledArray) and rest == [1, 0.5]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"NQ", "persistent ids"),
        (b"Pa\n", "persistent ids"),
        (b"\x82\x01", "extension codes"),
        (b"\x97", "out-of-band"),
    ],
)
def test_pickles_that_need_their_writer(data, cause):
    with pytest.raises(UnsupportedError, match=cause):
        load_pickle(io.BytesIO(b"\x80\x05" + data + b"."))
