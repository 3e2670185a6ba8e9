"""Parquet and Arrow give each type's values, in any container and whatever the sizes of their batches."""

import datetime
import decimal
import gzip
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.images import decoded, encoded
from replaycli.labels import texts_of
from replaycli.sources.columns import absent_mask, annotations_of
from replaycli.sources.files import arrow_files

pa = pytest.importorskip("pyarrow")
parquet, feather = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow.feather")

NOON = datetime.datetime(2024, 1, 1, 12, 0, 0, 250_000, datetime.timezone.utc)
ID = uuid.UUID(int=7)
# Older releases of pyarrow can't write views to every container.
VIEW = "string_view" if int(pa.__version__.split(".")[0]) >= 21 else "string"
# Two values, their type, and what they are read as.
TYPES = {
    "int": ([-3, 2**62 + 1], "int64", None),
    "byte": ([3, 255], "uint8", None),
    "flag": ([True, False], "bool", None),
    "float": ([0.5, -2.0], "float32", None),
    "text": (["é", "007"], "string", None),
    "large": (["a", ""], "large_string", None),
    "view": (["a", "a text too long to lie in its view"], VIEW, None),
    "coded": (["b", "a"], pa.dictionary("int8", "string"), None),
    "bytes": ([b"a", b"b"], "binary", ["a", "b"]),
    "id": ([ID.bytes] * 2, pa.binary(16), [ID.hex] * 2),
    "words": ([["a", "b"], ["c", "a"]], pa.list_(pa.string()), None),
    "grid": ([[[1], [2]], [[3], [4]]], pa.large_list(pa.list_(pa.int16())), None),
    "time": ([NOON] * 2, pa.timestamp("ns", "Asia/Tokyo"), [NOON.timestamp()] * 2),
    "iso": ([NOON.isoformat()] * 2, "string", [NOON.timestamp()] * 2),
    "date": ([NOON.date()] * 2, "date32", [NOON.timestamp() - 43_200.25] * 2),
    "clock": ([NOON.time()] * 2, "time64[us]", [43_200.25] * 2),
    "wait": ([datetime.timedelta(seconds=-1.5)] * 2, "duration[ms]", [-1.5] * 2),
    "price": ([decimal.Decimal("0.07"), decimal.Decimal("1234.35")], pa.decimal128(9, 2), [0.07, 1234.35]),
    "count": ([decimal.Decimal(2**60 + 1)] * 2, pa.decimal128(30, 0), [2**60 + 1] * 2),
}


def write_ipc(new):
    def write(table, path):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=2)

    return write


WRITERS = {
    "parquet": parquet.write_table,
    "row groups": lambda table, path: parquet.write_table(table, path, row_group_size=2, compression="zstd"),
    "file": write_ipc(pa.ipc.new_file),
    "stream": write_ipc(pa.ipc.new_stream),
    "feather": feather.write_feather,
}


def values_of(column):
    labels = annotations_of(column).labels
    rows = (column[:] if labels is None else texts_of(column[:], labels)).tolist()
    return [None if absent else row for row, absent in zip(rows, absent_mask(column)[:], strict=True)]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize("container", WRITERS)
def test_types_with_nulls(tmp_path, read, monkeypatch, container, batch_bytes):
    def spread(two):
        return [None, None, two[0], None, two[1], two[0], two[1]]

    monkeypatch.setattr(arrow_files, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(arrow_files, "MAPPED_BYTES", batch_bytes)
    columns = {name: pa.array(spread(values), kind) for name, (values, kind, _) in TYPES.items()}
    columns |= {"info": spread([{"x": 1}, {"x": 2}]), "map": pa.array(spread([{3: 1.5}] * 2), pa.map_("int8", "float"))}
    WRITERS[container](pa.table(columns | {"none": [None] * 7, "ragged": spread([[1], [1, 2]])}), tmp_path / "a")
    table = read(tmp_path / "a")
    for name, (values, _, expected) in TYPES.items():
        assert values_of(table[name]) == spread(expected or values), name
    assert [name for name in TYPES if annotations_of(table[name]).times] == ["time", "iso", "date"]
    assert (table["byte"].dtype, table["float"].dtype, table["none"]) == (np.uint8, np.float32, None)
    assert (values_of(table["info"]["x"]), values_of(table["map"]["3"])) == (spread([1, 2]), spread([1.5, 1.5]))
    assert annotations_of(table["ragged"]).lengths[:].tolist() == [0, 0, 1, 0, 2, 1, 2]


def test_what_pandas_notes(tmp_path, read):
    frame = pd.DataFrame({"gear": pd.Categorical(["high", "low", None], ["low", "mid", "high"]), "x": [1, 2, 3]})
    frame.set_axis(pd.RangeIndex(10, 16, 2, name="step")).to_parquet(tmp_path / "a")
    table = read(tmp_path / "a")
    assert annotations_of(table["gear"]).categories == ("low", "mid", "high")
    assert (values_of(table["gear"]), values_of(table["step"])) == (["high", "low", None], [10, 12, 14])
    frame.set_index(["gear", "x"]).assign(y=0).to_parquet(tmp_path / "a")
    assert values_of(read(tmp_path / "a")["x"]) == [1, 2, 3]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_tensors_in_a_compressed_file(tmp_path, read, axes):
    values = np.arange(48, dtype=np.uint8).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.uint8(), values.shape[1:], permutation=[axis - 1 for axis in axes[1:]])
    tensors = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size))
    parquet.write_table(pa.table({"obs": tensors}), tmp_path / "a")
    (tmp_path / "b").write_bytes(gzip.compress((tmp_path / "a").read_bytes()))
    np.testing.assert_array_equal(read(tmp_path / "b")["obs"][:], values.transpose(axes), strict=True)


@pytest.mark.parametrize("container", ["parquet", "file", "stream"])
def test_a_file_that_was_cut(tmp_path, read, container):
    WRITERS[container](pa.table({"x": range(9)}), path := tmp_path / "a")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="truncated or damaged"):
        read(path)


def converted(folder, columns, **options):
    parquet.write_table(pa.table(columns), folder / "a", row_group_size=2)
    result = replaycli.convert(folder / "a", **options)
    with replaycli.open(result.written.path) as buffer:
        return buffer[:], result.warnings


@pytest.mark.sweep(1)
@pytest.mark.parametrize("form", ["lists", "structs", "own names"])
def test_rows_that_are_episodes(tmp_path, monkeypatch, form):
    monkeypatch.setattr(arrow_files, "BATCH_BYTES", 1)
    lengths = [4, 4, 4, 6, 3]
    walks = [[[n + t / 8, t] for t in range(size)] for n, size in enumerate(lengths)]
    steps = [[{"obs": state, "action": t % 2, "reward": t / 2} for t, state in enumerate(walk)] for walk in walks]
    names = dict(zip(steps[0][0], "pqw" if form == "own names" else steps[0][0], strict=True))
    lists = {name: [[step[key] for step in one] for one in steps] for key, name in names.items()}
    columns = {"steps": steps} if form == "structs" else lists
    options = {"map": "obs=p,action=q,reward=w"} if form == "own names" else {}
    rows, _ = converted(tmp_path, {"seed": range(5), **columns}, **options)
    assert rows["observations"].tolist() == [state for walk in walks for state in walk]
    assert np.bincount(rows["episode_ids"]).tolist() == lengths


PIXELS = np.random.default_rng(0).integers(0, 256, (7, 16, 18, 3), np.uint8)


def picture_files(*, lossy=False):
    return [encoded(frame, lossy=lossy)[0] for frame in PIXELS]


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_pictures_at_any_depth(tmp_path, read, monkeypatch, batch_bytes):
    monkeypatch.setattr(arrow_files, "BATCH_BYTES", batch_bytes)
    pngs, jpegs = picture_files(), picture_files(lossy=True)
    columns = {
        "obs": [{"camera": one, "speed": 1.0} for one in jpegs],
        "named": [{"bytes": one, "path": "a.png"} for one in pngs],
        "stack": [[one, pngs[0]] for one in pngs],
        "holes": [None, *pngs[1:5], None, pngs[6]],
        "sizes": [*pngs[:6], encoded(PIXELS[0, :, :16], lossy=False)[0]],
        "mixed": [*pngs[:6], b"\xff"],
    }
    parquet.write_table(pa.table(columns), tmp_path / "a")
    table = read(tmp_path / "a")
    np.testing.assert_array_equal(table["obs"]["camera"][:], np.stack(list(map(decoded, jpegs))), strict=True)
    np.testing.assert_array_equal(table["named"][2:5], PIXELS[2:5], strict=True)
    np.testing.assert_array_equal(table["stack"][:], np.stack([PIXELS, PIXELS[[0] * 7]], axis=1))
    assert values_of(table["holes"]) == [None, *PIXELS[1:5].tolist(), None, PIXELS[6].tolist()]
    assert values_of(table["named.path"]) == ["a.png"] * 7
    assert "several sizes" in table["sizes"].reason and "neither a JPEG nor a PNG" in table["mixed"].reason


def test_episodes_of_pictures(tmp_path):
    cells = [{"bytes": one, "path": None} for one in picture_files()]
    rows, warnings = converted(tmp_path, {"obs": [cells[:4], cells[4:]], "action": [[0, 1, 0], [1, 1]]})
    np.testing.assert_array_equal(rows["observations"], PIXELS[[0, 1, 2, 4, 5]], strict=True)
    np.testing.assert_array_equal(rows["next_observations"], PIXELS[[1, 2, 3, 5, 6]])
    assert not any("not kept" in warning for warning in warnings)


def test_ragged_extras_do_not_make_steps_episodes(tmp_path):
    offers = [list(range(n % 3 + 1)) for n in range(9)]
    columns = {"p": np.arange(9.0), "q": [0, 1, 1] * 3, "items": offers, "scores": offers}
    rows, _ = converted(tmp_path, columns, map="obs=p,action=q")
    assert rows["actions"].tolist() == columns["q"] and rows["lengths/items"].tolist() == [1, 2, 3] * 3


@pytest.mark.campaign
def test_a_saved_layout_fits_a_file_for_each_episode(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for number in (3, 4):
        table = pa.table({"obs": [[number, t] for t in range(number)], "action": [[t, 0.5] for t in range(number)]})
        parquet.write_table(table, folder / f"episode_{number}.parquet")
    replaycli.convert(folder, tmp_path / "a.h5", save_layout=tmp_path / "layout")
    assert replaycli.convert(folder, tmp_path / "b.h5", layout=tmp_path / "layout").written.rows == 7


@pytest.mark.campaign
def test_pandas_is_not_imported(tmp_path):
    columns = {name: pa.array([*values, None], kind) for name, (values, kind, _) in TYPES.items()}
    parquet.write_table(pa.table(columns | {"obs": [1.0, 2, 3], "action": [0, 1, 0]}), tmp_path / "a")
    code = "import sys, replaycli; replaycli.convert(sys.argv[1]); assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)
