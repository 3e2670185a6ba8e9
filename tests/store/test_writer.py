"""What the writer stores besides the rows, and what it refuses."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.schema import Field
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.writer import FieldWriter, write_buffer
from tests.support import assert_same_rows, make_rows, write_rows

ROWS = make_rows([9000, 9000, 77])
FIELDS = {name: Field.of(values) for name, values in ROWS.items()}


def cut(start, stop):
    return {name: values[start:stop] for name, values in ROWS.items()}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("promised", [18_077, None])
@pytest.mark.parametrize("size", [97, 1024, 10_000])
def test_rows_and_checksums_do_not_depend_on_the_blocks(tmp_path, size, promised):
    blocks = [cut(0, 0), *(cut(start, start + size) for start in range(0, 18_077, size))]
    written = write_buffer(tmp_path / "a.h5", FIELDS, blocks, Metadata(), rows=promised)
    with h5py.File(written.path) as file:
        assert_same_rows({name: file[name][:] for name in ROWS}, ROWS)
        assert all(file[name].chunks[1:] == field.shape for name, field in FIELDS.items())
    buffer = replaycli.open(written.path)
    assert buffer.metadata.checksums == {name: f"crc32:{zlib.crc32(v.tobytes()):08x}" for name, v in ROWS.items()}
    assert buffer.checksum == written.checksum


def test_byte_order_and_memory_order_change_nothing(tmp_path):
    odd = {name: np.asfortranarray(values.astype(values.dtype.newbyteorder(">"))) for name, values in ROWS.items()}
    assert write_rows(tmp_path / "a.h5", odd).read_bytes() == write_rows(tmp_path / "b.h5", ROWS).read_bytes()


def test_the_checksum_follows_values_shapes_and_names(tmp_path):
    zeros = np.zeros((18_077, 2), np.float32)
    one = zeros.copy()
    one[-1, -1] = 1
    extras = [{"x": zeros}, {"y": zeros}, {"x": one}, {"x": zeros.view(np.int32)}, {"x": zeros[:, :, None]}]
    paths = [write_rows(tmp_path / f"{number}.h5", ROWS | extra) for number, extra in enumerate(extras)]
    assert len({replaycli.open(path).checksum for path in paths}) == len(extras)


def test_checksums_that_are_not_stored_are_computed(tmp_path):
    written = write_buffer(tmp_path / "a.h5", FIELDS, [ROWS], Metadata())
    with h5py.File(written.path, "r+") as file:
        del file["metadata"]
    assert replaycli.open(written.path).checksum == written.checksum


@pytest.mark.parametrize(
    ("blocks", "promised", "words"),
    [
        ([cut(0, 5)], 6, "6 rows were expected, but 5 came"),
        ([cut(0, 5)], 4, "more came"),
        ([cut(0, 5), cut(0, 5) | {"rewards": np.zeros(5, np.float32)}], None, "rewards is float32 from row 5"),
        ([cut(0, 5) | {"rewards": np.zeros(4)}], None, "unlike numbers of rows"),
        ([cut(0, 5) | {"extra": np.zeros(5)}], None, "extra"),
    ],
)
def test_blocks_that_do_not_fit_leave_nothing(tmp_path, blocks, promised, words):
    with pytest.raises(replaycli.FormatError, match=words):
        write_buffer(tmp_path / "a.h5", FIELDS, blocks, Metadata(), rows=promised)
    assert not list(tmp_path.iterdir())


def test_the_history_is_strict_json_without_folders(tmp_path):
    options = {"clip": (-np.inf, np.float32(2)), "size": np.int64(0), "like": Path("/a/b.h5"), "x": None, "y": False}
    metadata = Metadata().after(history_step("first", {}, [])).after(history_step("second", options, [], seed=3))
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", ROWS, metadata=metadata))
    first, second = buffer.metadata.history
    assert second["options"] == {"clip": ["-inf", 2.0], "size": 0, "like": "b.h5"}
    assert (first["command"], second["seed"], second["checksum"]) == ("first", 3, buffer.checksum)


def test_a_user_s_attributes_and_metadata_survive_a_rewrite(tmp_path):
    rows = cut(0, 9) | {"infos/deep/qpos": np.ones(9)}
    path = write_rows(tmp_path / "a.h5", rows)
    owners = ["/", "rewards", "infos", "infos/deep", "infos/deep/qpos", "metadata", "metadata/policy/weights"]
    with h5py.File(path, "r+") as file:
        file["metadata/policy/weights"] = np.eye(2)
        file["metadata/algorithm"] = "SAC"
        file["metadata/joints"] = ["hip", "knee"]
        for owner in owners:
            file[owner].attrs.update({"owner": owner, "scale": [1.5, 2], "names": ["é", "b"], "raw": np.bytes_("x")})
    write_rows(tmp_path / "b.h5", rows, metadata=replaycli.open(path).metadata)
    with h5py.File(tmp_path / "b.h5") as file:
        for owner in owners:
            found = {name: np.asarray(value).tolist() for name, value in file[owner].attrs.items()}
            found.pop("replaycli_format", None)
            assert found == {"owner": owner, "scale": [1.5, 2], "names": ["é", "b"], "raw": b"x"}
        assert file["metadata/policy/weights"][:].tolist() == [[1, 0], [0, 1]]
        assert file["metadata/algorithm"].asstr()[()] == "SAC"
        assert file["metadata/joints"].asstr()[:].tolist() == ["hip", "knee"]


def test_references_into_the_old_file_are_not_copied(tmp_path):
    path = write_rows(tmp_path / "a.h5", cut(0, 9))
    with h5py.File(path, "r+") as file:
        file.attrs["pointer"] = file["rewards"].ref
        file["actions"].dims[0].attach_scale(file["episode_steps"])
    attributes = replaycli.open(path).metadata.attributes
    assert {name for found in attributes.values() for name in found} <= {"CLASS", "NAME"}


def test_writing_beside_a_reading_thread(tmp_path):
    """Every edit has a thread that reads through HDF5 meanwhile."""
    rows, done = np.arange(2_000_000), threading.Event()
    with h5py.File(tmp_path / "in.h5", "w") as source, h5py.File(tmp_path / "out.h5", "w") as file:
        stored = source.create_dataset("x", data=rows[:4096], chunks=(16,))

        def read():
            while not done.is_set():
                np.testing.assert_array_equal(stored[:], rows[:4096])

        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(read)
            try:
                writer = FieldWriter(file, "x", Field.of(rows), len(rows), "none")
                writer.append(rows)
                writer.finish()
            finally:
                done.set()
        reading.result()
        np.testing.assert_array_equal(file["x"][:], rows)
