"""The convert command, and what it says about bad input."""

import bz2
import gzip
import hashlib
import lzma
import pickle
import shutil

import h5py
import numpy as np
import pytest

import replaycli
from tests.homemade import as_rows, assert_holds, rollout, save
from tests.support import ROOT, assert_same_rows, run

STEPS = rollout("walk", 60)
PICKLE = pickle.dumps(as_rows(STEPS))


def with_row(number, row):
    rows = as_rows(STEPS)
    rows[number] = row
    return pickle.dumps(rows)


def test_the_mapping_is_shown_and_the_history_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    source = save(tmp_path, as_rows(STEPS, "sarnm"))
    result = run("convert", source)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "terminals (inverted)" in result.stderr and "where the states break off" in result.stderr
    with replaycli.open(tmp_path / "old.h5") as buffer:
        assert_holds(buffer[:], STEPS)
        digest = hashlib.sha256(source.read_bytes()).hexdigest()
        assert buffer.metadata.history[0]["inputs"] == [{"name": "old.pkl", "checksum": f"sha256:{digest}"}]
    assert run("convert", source, "-q", "--force").stderr == ""


def test_a_dry_run_writes_nothing(tmp_path):
    source = save(tmp_path, as_rows(STEPS))
    assert "-> next_observations" in run("convert", source, "--dry-run").stdout
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_any_name_and_a_pipe(tmp_path, compress):
    (tmp_path / "sac buffer é").write_bytes(compress(PICKLE))
    assert run("convert", tmp_path / "sac buffer é").exit_code == 0
    (tmp_path / "piped.h5").write_bytes(run("convert", "-", "-o", "-", stdin=compress(PICKLE)).stdout_bytes)
    for name in ("sac buffer é.h5", "piped.h5"):
        with replaycli.open(tmp_path / name) as buffer:
            assert_holds(buffer[:], STEPS)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (PICKLE[:3000], "truncated"),
        (gzip.compress(PICKLE)[:-20], "truncated"),
        (b"step,loss\n1,0.5\n", "not a pickle"),
        (pickle.dumps([]), "the buffer is empty"),
        (pickle.dumps({"lr": 0.1, "layers": [64, 64]}), "not a replay buffer"),
        (pickle.dumps("text"), "not a replay buffer"),
        (pickle.dumps([(n, n * n, 0.5) for n in range(50)]), "can't tell what is what"),
        (with_row(17, STEPS[17][:4]), "row 17 has 4 slots, where most have 5"),
        (with_row(0, STEPS[0][:4]), "row 0 has 4 slots"),
        (with_row(17, (np.zeros(3), *STEPS[17][1:5])), "row 17 has length 3, where most have 2"),
        (with_row(17, (*STEPS[17][:2], "bad", *STEPS[17][3:5])), "row 17 holds text"),
        (with_row(17, (*STEPS[17][:2], None, *STEPS[17][3:5])), "row 17 holds None"),
        (with_row(17, "row"), "row 17 is a str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(tmp_path, contents, cause):
    source = tmp_path / "old.pkl"
    if contents is not None:
        source.write_bytes(contents)
    result = run("convert", source)
    assert result.exit_code == 1
    assert result.stderr.count("error:") == 1 and "old.pkl" in result.stderr and cause in result.stderr
    assert [path for path in tmp_path.iterdir() if path != source] == []


def test_outputs_that_can_t_be_written(tmp_path):
    source = save(tmp_path, as_rows(STEPS))
    (tmp_path / "old.h5").write_text("precious")
    for arguments, cause in [((), "--force"), (("-o", tmp_path / "nowhere" / "out.h5"), "there is no folder")]:
        result = run("convert", source, *arguments)
        assert result.exit_code == 1 and cause in result.stderr
    assert (tmp_path / "old.h5").read_text() == "precious"


@pytest.mark.parametrize(
    ("names", "code", "cause"),
    [
        ("s,a,r", 1, "3 names, but there are 5 slots"),
        ("s,a,r,s2,r", 2, "rewards twice"),
        ("s,a=1", 2, "NAME=WHERE"),
        ("s,priority,a,s2,done", 1, "not one number a row"),
        ("s,x1,r,s2,done", 1, "which slot holds the actions"),
    ],
)
def test_a_bad_map(tmp_path, names, code, cause):
    result = run("convert", save(tmp_path, as_rows(STEPS)), "--map", names)
    assert result.exit_code == code and cause in result.stderr


def test_strict_fails_on_a_warning(tmp_path):
    source = save(tmp_path, [(*row, b"\0\xff") for row in as_rows(STEPS)])
    assert run("convert", source, "--strict").exit_code == 1 and not (tmp_path / "old.h5").exists()
    assert "slot 5 was not kept" in run("convert", source).stderr


def test_dtype_narrows_floats_but_never_overflows(tmp_path):
    assert run("convert", save(tmp_path, as_rows(STEPS))).exit_code == 0
    assert run("convert", tmp_path / "old.h5", "--dtype", "float32").exit_code == 0
    with replaycli.open(tmp_path / "old.convert.h5") as buffer:
        assert buffer.fields["observations"].dtype == np.float32 and len(buffer.metadata.history) == 2
    (tmp_path / "big.pkl").write_bytes(with_row(9, (*STEPS[9][:2], 1e300, *STEPS[9][3:5])))
    assert "rewards holds 1e+300 in row 9" in run("convert", tmp_path / "big.pkl", "--dtype", "float32").stderr
    assert not (tmp_path / "big.h5").exists()


def test_a_newer_format_is_refused(tmp_path):
    path = shutil.copy(ROOT / "sample_data" / "buffer.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["replaycli_format"] = 3
    result = run("convert", path)
    assert result.exit_code == 1 and "upgrade replaycli" in result.stderr


def test_the_sample_buffer_is_the_sample_pickle(tmp_path):
    written = replaycli.convert(ROOT / "sample_data" / "old.pkl", tmp_path / "buffer.h5").written
    with replaycli.open(written.path) as fresh, replaycli.open(ROOT / "sample_data" / "buffer.h5") as shipped:
        assert_same_rows(fresh[:], shipped[:])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", ["inspect", "heatmap", "sample --batch-size 4"])
def test_every_command_reads_a_pickle(tmp_path, command):
    result = run(*command.split(), save(tmp_path, as_rows(STEPS)))
    assert result.exit_code == 0 and "60 rows of 5 slots" in result.stderr
