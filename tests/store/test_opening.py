"""Files that can't be read, or must not be, are refused with the cause."""

import errno
import fcntl

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store.dataset_files import is_replaycli_file
from tests.support import assert_same_rows, make_rows, write_rows

ROWS = make_rows()


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.h5", ROWS)


def assert_refused(path, words):
    with pytest.raises(replaycli.InputError, match=words) as caught, replaycli.open(path) as buffer:
        buffer[:], buffer.metadata
    assert path.name in str(caught.value)


def test_what_is_no_buffer(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("observations")
    h5py.File(tmp_path / "other.h5", "w").close()
    causes = {"missing": "no such file", "empty": "is empty", "text": "convert", "other.h5": "convert"}
    for name, words in {**causes, "x" * 300: "too long"}.items():
        assert_refused(tmp_path / name, words)
    assert not any(is_replaycli_file(tmp_path / name) for name in ("missing", "text", "other.h5", "x" * 300))


@pytest.mark.parametrize(("version", "words"), [(3, "upgrade replaycli"), (0, "whole"), ("1", "whole"), ([1], "whole")])
def test_another_format(path, version, words):
    with h5py.File(path, "r+") as file:
        file.attrs["replaycli_format"] = version
        del file["terminals"]
    assert_refused(path, words)


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.9999])
def test_a_truncated_file(path, kept):
    whole = path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * kept)])
    assert_refused(path, f"truncated: it has .* of {len(whole):,} bytes")


def test_a_damaged_chunk_of_a_compressed_field(path):
    with h5py.File(path, "r+") as file:
        chunk = file.create_dataset("extra", data=np.arange(33), compression="gzip").id.get_chunk_info(0)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(b"\xff" * chunk.size)
    assert_refused(path, "damaged")


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("actions", None, "actions is missing"),
        ("rewards", np.zeros(32), "rewards has 32 rows, but terminals has 33"),
        ("rewards", np.zeros((33, 1)), "one number a row"),
        ("terminals", np.zeros(33), "must be bool"),
        ("extra", 1.5, "no row axis"),
        ("extra", np.array([b"a"] * 33), "not numbers"),
        ("weights", np.zeros(33), "reserved"),
        ("metadata/history", "[1", "history is damaged"),
        ("metadata/checksums", "[]", "checksums is damaged"),
    ],
)
def test_a_breach_of_the_format(path, name, values, words):
    with h5py.File(path, "r+") as file:
        file.pop(name, None)
        if values is not None:
            file[name] = values
    assert_refused(path, words)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", ["extra", "infos/extra", "metadata/extra"])
@pytest.mark.parametrize("kind", ["external link", "soft link", "external storage", "virtual"])
def test_nothing_is_read_from_another_file(path, name, kind):
    other = write_rows(path.with_name("other.h5"), ROWS)
    with h5py.File(path, "r+") as file:
        file.require_group("infos")
        if kind == "external link":
            file[name] = h5py.ExternalLink(other, "rewards")
        elif kind == "soft link":
            file[name] = h5py.SoftLink("/rewards")
        elif kind == "external storage":
            file.create_dataset(name, (33,), np.uint8, external=[(str(other), 0, 33)])
        else:
            layout = h5py.VirtualLayout((33,), np.float64)
            layout[:] = h5py.VirtualSource(str(other), "rewards", (33,))
            file.create_virtual_dataset(name, layout)
    assert_refused(path, f"{name} is a .*external")


def test_a_group_that_contains_itself(path):
    with h5py.File(path, "r+") as file:
        group = file.create_group("infos")
        group["again"] = group
    assert_refused(path, "contains itself")


def test_a_file_that_a_writer_has_locked(path):
    with path.open("rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        assert_refused(path, "open for writing in another program")
    assert len(replaycli.open(path)) == 33


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_file_system_without_locks(tmp_path, monkeypatch, number):
    real_file = h5py.File

    def no_flock(*arguments):
        raise OSError(number, "No locks available")

    def file_without_locks(name, *arguments, locking=None, **options):
        if isinstance(name, h5py.h5f.FileID) and not name.get_access_plist().get_file_locking()[0]:
            return real_file(name)
        if locking is not False:
            raise OSError(number, f"Unable to synchronously open file (unable to lock file, errno = {number})")
        return real_file(name, *arguments, locking=False, **options)

    monkeypatch.setattr(h5py, "File", file_without_locks)
    monkeypatch.setattr(fcntl, "flock", no_flock)
    assert_same_rows(replaycli.open(write_rows(tmp_path / "a.h5", ROWS))[np.arange(33)], ROWS)
