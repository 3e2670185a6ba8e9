"""Folders come out as episodes in order, and a sound file is read or refused for its true cause."""

import gzip
import io
import json
import sqlite3
import tarfile
import zipfile
from contextlib import ExitStack, closing

import h5py
import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.files.formats import load
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.values import InOrder

NAMES = ["episode_2", "episode_9", "episode_10"]


@pytest.fixture
def read():
    with ExitStack() as open_files:
        yield lambda path: load(path, open_files)


def save_episode(path, number):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, observations=np.full((3, 2), number), actions=np.full(3, number))


def numbers_of(episodes):
    assert isinstance(episodes, InOrder)
    return [int(episode["actions"][:][0]) for episode in episodes.values()]


@pytest.mark.parametrize("names", [NAMES, ["2", "9", "10"]])
def test_a_folder_for_each_episode(tmp_path, read, names):
    for number, name in enumerate(names):
        save_episode(tmp_path / name / "steps.npz", number)
        np.save(tmp_path / name / "rewards.npy", np.zeros(3))
        (tmp_path / name / "meta.json").write_text(json.dumps({"reward": number, "goal": [1, 2]}))
        (tmp_path / name / "log.txt").write_text("[2024-01-01 10:00] started\n")
    contents = read(tmp_path)
    assert numbers_of(contents["episodes"]) == [0, 1, 2]
    assert list(contents["episodes"]["10" if "2" in names else NAMES[2]]) == ["observations", "actions", "rewards"]
    assert [files["meta"]["reward"] for files in contents["side_files"].values()] == [0, 1, 2]


@pytest.mark.parametrize("lost", ["emptied", "removed"])
def test_an_episode_without_its_steps_is_named(tmp_path, read, lost):
    for number, name in enumerate(NAMES):
        save_episode(tmp_path / name / "steps.npz", number)
        (tmp_path / name / "meta.json").write_text("{}")
    path = tmp_path / NAMES[1] / "steps.npz"
    path.write_bytes(b"") if lost == "emptied" else path.unlink()
    with pytest.raises(InputError, match=NAMES[1]):
        read(tmp_path)


def test_side_files_beside_the_episodes(tmp_path, read):
    for number, name in enumerate(NAMES):
        save_episode(tmp_path / f"{name}.npz", number)
        (tmp_path / f"{name}.json").write_text('{"seed": 1}')
    (tmp_path / f"{NAMES[0]}.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    assert numbers_of(read(tmp_path)["episodes"]) == [0, 1, 2]
    (tmp_path / "episode_11.npz").touch()
    with pytest.raises(InputError, match=r"episode_11 .* empty"):
        read(tmp_path)


def test_episodes_under_names_of_their_own(tmp_path, read):
    for name in NAMES:
        (tmp_path / f"{name}.json").write_text('{"angle": [1, 2], "torque": [3, 4]}')
    assert isinstance(read(tmp_path), InOrder) and list(read(tmp_path)) == NAMES


def test_names_with_times_and_uuids(tmp_path, read):
    generator = np.random.default_rng(0)
    for number in range(12):
        save_episode(tmp_path / f"20240101T0000{number:02}-{generator.bytes(16).hex()}-{20 - number}.npz", number)
    assert numbers_of(read(tmp_path)) == list(range(12))


def test_empty_arrays_are_kept(tmp_path, read):
    np.savez(tmp_path / "a.npz", costs=np.zeros((0, 3), np.float32))
    costs = read(tmp_path / "a.npz")["costs"]
    assert (costs.shape, costs.dtype) == ((0, 3), np.float32)


def test_records_with_many_fields(tmp_path, read):
    np.save(tmp_path / "a.npy", np.ones(2, [(f"field_{number}", "f4") for number in range(600)]))
    assert read(tmp_path / "a.npy")["field_599"].tolist() == [1, 1]


def test_json_values_that_follow_each_other(tmp_path, read):
    rows = [{"note": "a\u2028b", "action": 1e-9}, {"note": "it's", "action": None}]
    (tmp_path / "a").write_text("".join(json.dumps(row, indent=1, ensure_ascii=False) for row in rows), "utf-8")
    assert read(tmp_path / "a") == rows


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
    "zstd": b"\x28\xb5\x2f\xfd\x20\x00\x01\x00\x00",
    "compressed twice": gzip.compress(gzip.compress(b"N.")),
    "MATLAB": b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF\r\n\x1a\n",
    "stream form": b"\xff\xff\xff\xff\x70\x00\x00\x00\x10",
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
    assert (table["holes"], table["codes"][:].tolist()) == ([1, None], [7, 5])
