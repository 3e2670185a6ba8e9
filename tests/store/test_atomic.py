"""An output appears whole or not at all, and what killed jobs leave behind is swept."""

import errno
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys

import pytest

import replaycli
from replaycli.schema import Field
from replaycli.store import writer
from replaycli.store.atomic import atomic_output
from replaycli.store.metadata import Metadata
from replaycli.store.temporary import MACHINE, SUFFIX, scratch
from replaycli.store.writer import write_buffer
from tests.support import ROOT, make_rows, write_rows

ROWS = make_rows([20_000])
FIELDS = {name: Field.of(values) for name, values in ROWS.items()}


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def exit_code_of(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("failure", [replaycli.InputError, KeyboardInterrupt, MemoryError])
def test_a_failure_midway_leaves_the_old_file(tmp_path, failure):
    def blocks():
        yield ROWS
        raise failure

    (tmp_path / "a.h5").write_bytes(b"old")
    with pytest.raises(failure):
        write_buffer(tmp_path / "a.h5", FIELDS, blocks(), Metadata(), force=True)
    assert contents(tmp_path) == {"a.h5": b"old"}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("promised", [20_000, None])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])
def test_a_file_size_limit_is_a_clear_error(tmp_path, share, promised):
    path = write_rows(tmp_path / "a.h5", ROWS, rows=promised)
    before = contents(tmp_path)

    def write():
        limit = int(path.stat().st_size * share)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(replaycli.OutputError, match=r"a\.h5: file too large$"):
            write_rows(path, make_rows([20_000], seed=1), rows=promised, force=True)

    assert exit_code_of(write) == 0
    assert contents(tmp_path) == before


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("command", "output", "options", "blamed"),
    [
        ("split", "out.h5", {"fraction": 0.5}, "out.h5"),
        ("split", "out", {"fraction": 0.5, "shard_size": 5}, "out"),
        ("noise", "out/", {"std": 1}, "out/shard-00000.h5"),
    ],
)
def test_a_failed_draft_is_blamed_on_its_output(tmp_path, monkeypatch, command, output, options, blamed):
    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.chdir(tmp_path)
    write_rows("shards", make_rows((7, 12)), shard_size=1)
    monkeypatch.setattr(writer.FieldWriter, "append", full_disk)
    with pytest.raises(replaycli.OutputError) as caught:
        getattr(replaycli, command)("shards", output, seed=0, **options)
    # A worker sends its errors pickled.
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error) == f"can't write {blamed}: no space left on device"
    assert list(contents(tmp_path)) == ["shards"]


def test_an_existing_output_needs_force_and_keeps_its_mode(tmp_path):
    path = tmp_path / "a.h5"
    path.write_bytes(b"old")
    path.chmod(0o600)
    with pytest.raises(replaycli.OutputError, match="--force"):
        write_rows(path, ROWS)
    assert contents(tmp_path) == {"a.h5": b"old"}
    assert len(replaycli.open(write_rows(path, ROWS, force=True))) == 20_000
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("has_links", [True, False])
def test_an_output_that_appears_meanwhile_is_kept(tmp_path, monkeypatch, has_links):
    def no_links(*arguments):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", no_links)
    with atomic_output(tmp_path / "a", force=False) as temporary:
        temporary.write_bytes(b"ours")
    with pytest.raises(replaycli.OutputError, match="already exists"), atomic_output(tmp_path / "b", force=False):
        (tmp_path / "b").write_bytes(b"theirs")
    assert contents(tmp_path) == {"a": b"ours", "b": b"theirs"}


def test_outputs_that_cannot_be_written(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    causes = {".": "is a folder", "no/a.h5": "no folder", "fifo": "not a regular file", "x" * 300: "too long"}
    for name, words in causes.items():
        with pytest.raises(replaycli.OutputError, match=words):
            write_rows(tmp_path / name, ROWS, force=True)
    assert list(contents(tmp_path)) == ["fifo"]


def test_a_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_rows(tmp_path / "link", ROWS)
    assert (tmp_path / "link").is_symlink()
    assert len(replaycli.open(tmp_path / "real")) == 20_000


def test_a_killed_job_s_litter_is_swept_but_a_running_job_is_spared(tmp_path):
    def die_midway():
        def blocks():
            yield ROWS
            os.kill(os.getpid(), signal.SIGKILL)

        with scratch(tmp_path):
            write_buffer(tmp_path / "killed.h5", FIELDS, blocks(), Metadata())

    (tmp_path / ".mine").write_bytes(b"mine")
    with atomic_output(tmp_path / "running", force=False) as running:
        running.write_bytes(b"whole")
        assert exit_code_of(die_midway) == -signal.SIGKILL
        assert len(contents(tmp_path)) == 4
        write_rows(tmp_path / "next.h5", ROWS)
        assert len(contents(tmp_path)) == 3
    assert sorted(contents(tmp_path)) == [".mine", "next.h5", "running"]
    assert (tmp_path / "running").read_bytes() == b"whole"


def test_another_machine_s_temporary_folder_is_not_swept(tmp_path):
    ours, theirs = (tmp_path / f".0{machine}{SUFFIX}" for machine in (MACHINE, "-elsewhere"))
    ours.mkdir()
    theirs.mkdir()
    with scratch(tmp_path):
        assert (ours.exists(), theirs.exists()) == (False, True)


def test_writing_works_where_the_environment_forces_hdf5_s_locks(tmp_path):
    code = "import sys; from tests.support import *; write_rows(sys.argv[1], make_rows())"
    environment = os.environ | {"HDF5_USE_FILE_LOCKING": "TRUE"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.h5"], cwd=ROOT, env=environment, check=True)
    assert len(replaycli.open(tmp_path / "a.h5")) == 33
