"""A sound file of each format is read, or refused for its true cause."""

import gzip
import io
import json
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.pickles.stand_ins import UnsupportedError


def test_empty_arrays_are_kept(tmp_path, read):
    np.savez(tmp_path / "a.npz", costs=np.zeros((0, 3), np.float32))
    costs = read(tmp_path / "a.npz")["costs"]
    assert (costs.shape, costs.dtype) == ((0, 3), np.float32)


@pytest.mark.campaign
def test_records_with_many_fields(tmp_path, read):
    np.save(tmp_path / "a.npy", np.ones(2, [(f"field_{number}", "f4") for number in range(600)]))
    assert read(tmp_path / "a.npy")["field_599"].tolist() == [1, 1]


def test_json_values_that_follow_each_other(tmp_path, read):
    rows = [{"note": "a\u2028b", "action": 1e-9}, {"note": "it's", "action": None}]
    (tmp_path / "a").write_text("".join(json.dumps(row, indent=1, ensure_ascii=False) for row in rows), "utf-8")
    assert read(tmp_path / "a")["note"].labels == ("a\u2028b", "it's")


def test_a_table_that_starts_like_zlib(tmp_path, read):
    (tmp_path / "a").write_text("x^2,obs,action\n1,2,3\n")
    assert read(tmp_path / "a")["action"].tolist() == [3]


def zipped(*names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"N.")
    return stream.getvalue()


def tarred():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.npy"))
    return stream.getvalue()


FOREIGN = {
    "zip archive with notes.txt": zipped("notes.txt"),
    "TorchScript": zipped("model/data.pkl", "model/constants.pkl"),
    "tar archive": tarred(),
    "compressed twice": gzip.compress(gzip.compress(b"N.")),
    "Octave": b"# Created by Octave 10.3.0\n# name: obs\n",
    "safetensors": (8).to_bytes(8, "little") + b'{"a":{}}',
    "not a pickle": b"{'reward': True}",
}


@pytest.mark.parametrize("cause", [*FOREIGN, "SQLite"])
def test_other_formats_are_named(tmp_path, read, cause):
    if cause in FOREIGN:
        (tmp_path / "file").write_bytes(FOREIGN[cause])
    else:
        with closing(sqlite3.connect(tmp_path / "file")) as database:
            database.execute("create table steps (obs, action)")
    for path in (tmp_path / "file", tmp_path):
        with pytest.raises(UnsupportedError, match=cause) as refusal:
            read(path)
        assert "damaged" not in str(refusal.value)


def unclosed(folder, *, swmr):
    """A copy of a file from while its writer had it open."""
    with h5py.File(folder / "open.h5", "w", libver="latest") as file:
        rewards = file.create_dataset("rewards", (0,), "f8", maxshape=(None,), chunks=(50,))
        if swmr:
            file.swmr_mode = True
        rewards.resize((90,))
        rewards[:] = np.arange(90)
        file.flush()
        (folder / "copy.h5").write_bytes((folder / "open.h5").read_bytes())
    return folder / "copy.h5"


def test_hdf5_that_was_not_closed(tmp_path, read):
    with pytest.raises(InputError, match=r"has not closed it.*h5clear"):
        read(unclosed(tmp_path, swmr=False))
    path = unclosed(tmp_path, swmr=True)
    assert read(path)["rewards"][:].tolist() == list(range(90))
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="truncated"):
        read(tmp_path / "cut.h5")


@pytest.mark.parametrize("note", [b"\x02\x03", b"[2, 3]", b"2,3", b"(2, 3,)"])
def test_arrow_shapes_and_missing_values(tmp_path, read, note):
    arrow = pytest.importorskip("pyarrow")
    grids = arrow.field("grid", arrow.list_(arrow.int64(), 6), metadata={b"shape": note})
    columns = [arrow.array([range(6)] * 2, grids.type), arrow.array([1, None]), arrow.array([7, 5]).dictionary_encode()]
    schema = arrow.schema([grids, ("holes", columns[1].type), ("codes", columns[2].type)])
    with arrow.ipc.new_file(tmp_path / "a", schema) as writer:
        writer.write(arrow.record_batch(columns, schema=schema))
    table = read(tmp_path / "a")
    assert table["grid"][:].tolist() == [[[0, 1, 2], [3, 4, 5]]] * 2
    assert (table["holes"].absent.tolist(), table["codes"][:].tolist()) == ([False, True], [7, 5])
