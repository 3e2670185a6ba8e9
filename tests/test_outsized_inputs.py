"""Inputs past a limit are refused under a cap on memory and time, and the flag that the refusal names lifts it."""

import gzip
import io
import json
import pickle
import sys
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from tests.support import DATA, make_rows, run, write_rows

CAPPED_BYTES = 1 << 29
CAPPED_SECONDS = 10
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals")


def repeated(value, *counts):
    for count in counts:
        value = [value] * count
    return value


def rows_holding(state, count):
    return [(state, 0, 1.0, state, False)] * count


def pickled(value):
    return lambda path: path.write_bytes(pickle.dumps(value, 4))


def npy_header(shape, *, fortran=False):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": fortran, "shape": shape})
    return header.getvalue()


def empty_npz(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("observations.npy", npy_header((10**12,)))


def empty_memory_maps(path):
    path.mkdir()
    (path / "meta.json").write_text(json.dumps({"action": {"shape": [10**12], "dtype": "torch.float32"}}))
    (path / "action.memmap").write_bytes(bytes(8))


def unwritten_hdf5(shape):
    def write(path):
        with h5py.File(path, "w") as file:
            for name in COLUMNS:
                file.create_dataset(name, shape, "f4")

    return write


def with_groups(depth, *, names="a", ours):
    """A sound buffer, with a chain of groups, each of which has all the `names`."""

    def write(path):
        with h5py.File(write_rows(path, make_rows()), "r+") as file:
            group = file["metadata"]
            for _ in range(depth):
                inner = group.create_group(None)
                group.update(dict.fromkeys(names, inner))
                group = inner
            if not ours:
                del file.attrs["replaycli_format"]

    return write


def workbook(name, edits):
    """One of the sound ones, in whose parts some XML is replaced once."""

    def write(path):
        with zipfile.ZipFile(DATA / "workbooks" / name) as sound, zipfile.ZipFile(path, "w") as archive:
            for entry in sound.infolist():
                data = sound.read(entry)
                for old, new in edits.items():
                    data = data.replace(old, new, 1)
                archive.writestr(entry, data)

    return write


def dopamine_without_data(path):
    path.mkdir()
    for key in ("observation", "action", "reward", "terminal"):
        (path / f"$store$_{key}_ckpt.0.gz").write_bytes(gzip.compress(npy_header((10**12,))))


REPEATED_ROW = (
    b'<table:table-row table:number-rows-repeated="1000000"><table:table-cell table:number-columns-repeated="90" '
    b'office:value-type="float" office:value="1"/></table:table-row></table:table>'
)
SHARING_CELLS = b'<row r="99">' + b'<c t="s"><v>0</v></c>' * 50_000 + b"</row></sheetData>"
ONE_FULL_LINE = json.dumps({"obs": 1, "action": 1} | dict.fromkeys(map(str, range(20_000)), 1)) + "\n"
OUTSIZED = {
    "repeated cells": (workbook("log.ods", {b"</table:table>": REPEATED_ROW}), "expansion"),
    "cells that share a text": (
        workbook("log.xlsx", {b"</sheetData>": SHARING_CELLS, b"</t></si>": b"x" * 32_000 + b"</t></si>"}),
        "expansion",
    ),
    "JSON of empty objects": (lambda path: path.write_bytes(gzip.compress(b"[" + b"{}," * 20_000_000)), "expansion"),
    "one line with all the keys": (
        lambda path: path.write_text(ONE_FULL_LINE + '{"obs":1,"action":1}\n' * 20_000),
        "expansion",
    ),
    "Dopamine without data": (dopamine_without_data, "expansion"),
    "one row a billion times": (pickled(repeated(rows_holding(np.zeros(3), 1000), 1000, 1000)), "sharing"),
    "one number a billion times": (pickled(rows_holding(repeated(0.0, 1000, 1000, 1000), 5)), "sharing"),
    "pairs of pairs": (pickled(repeated(0.0, *[2] * 60)), "sharing"),
    "one array in every row": (pickled(rows_holding(np.zeros(100_000), 50_000)), "expansion"),
    "one episode again and again": (pickled([dict.fromkeys(COLUMNS, np.zeros(20_000))] * 20_000), "expansion"),
    "an npz without data": (empty_npz, "expansion"),
    "an npy without data": (lambda path: path.write_bytes(npy_header((10**12, 9))), None),
    "a Fortran npy without data": (lambda path: path.write_bytes(npy_header((10**12, 9), fortran=True)), None),
    "memory maps without data": (empty_memory_maps, None),
    "HDF5 without data": (unwritten_hdf5((10**11,)), "expansion"),
    "HDF5 rows of no width": (unwritten_hdf5((10**12, 0)), "expansion"),
    "links to links": (with_groups(40, names="ab", ours=False), "sharing"),
    "links to links in our file": (with_groups(40, names="ab", ours=True), "sharing"),
    "deep groups": (with_groups(120, ours=False), "nesting"),
    "deep groups in our file": (with_groups(120, ours=True), "nesting"),
}


@pytest.mark.sweep(2)
@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped in Linux's way")
@pytest.mark.parametrize("case", OUTSIZED)
def test_the_refusal_is_quick_and_names_the_limit(tmp_path, case):
    import resource

    from benchmarks.campaign.children import in_child

    def capped():
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, [held + CAPPED_BYTES] * 2)
        resource.setrlimit(resource.RLIMIT_CPU, [CAPPED_SECONDS] * 2)
        result = run("convert", path, "-o", tmp_path / "out.h5")
        return result.exit_code, result.stderr

    write, limit = OUTSIZED[case]
    write(path := tmp_path / "input")
    # Importing the readers once spares each child the time.
    assert replaycli.convert
    status, message = in_child(capped) or (None, "it ran out of time")
    assert (f"--limit {limit}=" if limit else "truncated") in message
    assert status == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("write", "limit"),
    [
        (with_groups(120, ours=True), "nesting=200"),
        (with_groups(5, names="ab", ours=True), "sharing=32"),
        (pickled({"buffer": make_rows(), "grid": repeated("", 300, 300, 300)}), "sharing=100"),
        (pickled({"buffer": make_rows(), "spare": repeated(np.zeros(50_000), 5000)}), "expansion=5000"),
    ],
)
def test_the_flag_raises_the_limit(tmp_path, write, limit):
    write(path := tmp_path / "input")
    assert f"--limit {limit.partition('=')[0]}=" in run("inspect", path).stderr
    assert json.loads(run("inspect", path, "--json", "--limit", limit).stdout)["rows"] == 33


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a" + " " * 500_000, "expected KEY = VALUE"),
        ("offsets = " + "a 1, " * 99 + "x", "write none"),
        ("#" * 2**21, "too long"),
    ],
    ids=["spaces", "offsets", "size"],
)
def test_an_outsized_layout(tmp_path, text, words):
    (layout := tmp_path / "layout").write_text(text)
    with pytest.raises(replaycli.UsageError, match=words):
        replaycli.convert(make_rows(), layout=layout, dry_run=True)


def test_compressed_members_of_an_npz_are_bounded(tmp_path):
    np.savez_compressed(path := tmp_path / "zeros.npz", **make_rows(), spare=np.zeros(3 << 20, np.uint8))
    assert "--limit expansion=" in run("inspect", path, "--limit", "expansion=2").stderr
    assert run("inspect", path).exit_code == 0


def test_compression_is_not_taken_for_sharing(tmp_path):
    contents = {name: values.tolist() for name, values in make_rows().items()} | {"log": [""] * 1_200_000}
    (path := tmp_path / "old.json.gz").write_bytes(gzip.compress(json.dumps(contents).encode(), 1))
    assert run("convert", path, "--dry-run", "--limit", "sharing=1").exit_code == 0


def test_ordinary_sharing_is_within_the_limits(tmp_path):
    agents = [{"number": number} for number in range(15)]
    for agent in agents:
        agent.update({f"neighbour {other['number']}": other for other in agents})
    # Were its first member typical, the log would be far past the limit.
    log = [np.zeros(1_000_000), *["step"] * 100_000]
    pickled({"buffer": make_rows(), "world": agents, "log": log})(path := tmp_path / "checkpoint.pkl")
    assert replaycli.convert(path, select="buffer").rows == 33


def test_shared_frames_are_not_stacked_all_at_once(tmp_path):
    pickled(rows_holding(np.zeros(100_000, np.uint8), 4000))(path := tmp_path / "frames.pkl")
    tracemalloc.start()
    rows = replaycli.convert(path, dry_run=True, map="obs,action,reward,next_obs,done").rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 4000 and peak < 4000 * 100_000 / 2


@pytest.mark.parametrize("command", ["heatmap", "plot"])
def test_bins(tmp_path, command):
    words = command, write_rows(tmp_path / "in.h5", make_rows()), "-o", tmp_path / "out.png"
    refused = run(*words, "--bins", 10**9)
    assert (refused.exit_code, "--limit bins=" in refused.stderr) == (2, True)
    assert "at most 2000" in run(*words, "--bins", 2001, "--limit", "bins=2K").stderr


def test_expression_length(tmp_path):
    words = "filter", write_rows(tmp_path / "in.h5", make_rows()), "--where", f"rewards {' ' * 4000} > 0"
    assert "--limit expression_length=" in run(*words).stderr
    assert run(*words, "--limit", "expression_length=5K").exit_code == 0
