"""Many files open from their summaries, and a summary that is stale or damaged is never believed."""

import os
import pickle
import shutil
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.schema import Field
from replaycli.store.checksums import joined_checksums
from replaycli.store.chunks import PackedChunks
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.sharding import index
from replaycli.store.sharding.records import RecordReader, as_record
from tests.pixels import photo, pixel_rows, stack
from tests.support import ROOT, assert_same_rows, make_rows, run, write_blocks, write_rows

LENGTHS = (6, 6, 9, 6)
ROWS = make_rows(LENGTHS)


@pytest.fixture(autouse=True)
def few_files_are_many(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "LEAST_FILES", 3)
    monkeypatch.delenv("REPLAYCLI_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def opens(monkeypatch):
    """Grows with each file that HDF5 opens."""
    calls, real = [], h5py.h5f.open
    monkeypatch.setattr(h5py.h5f, "open", lambda *given, **named: calls.append(given[0]) or real(*given, **named))
    return calls


@pytest.fixture(params=["footers", "cache"])
def folder(request):
    """A set as it is written now, or as release 0.1 wrote it and once it has been opened."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "LEAST_FILES", 3 if request.param == "footers" else 99)
        path = write_rows("set", ROWS, shard_size=1)
    replaycli.open(path).close()
    assert bool(indexes()) == (request.param == "cache")
    return path


def indexes():
    return sorted(Path("cache").rglob("*-index"))


def shard(number):
    return Path(f"set/shard-{number:05}.h5")


def observed(source, **options):
    """All that a dataset gives by gathers and by scans, or why it is refused."""
    try:
        with replaycli.open(source, **options) as buffer:
            rows = [buffer[np.arange(len(buffer))], buffer.read(), buffer.read(4, 14)]
            described = {name: (one, one.labels, one.names) for name, one in buffer.fields.items()}
            found = [{name: values.tobytes() for name, values in block.items()} for block in rows]
            return found, described, buffer.checksum, buffer.compression, repr(buffer.metadata)
    except replaycli.InputError as error:
        return str(error)


def assert_as_hdf5_reads(source):
    expected = observed(source, mapped=False)
    # The second time, whatever the first has stored is used.
    assert [observed(source), observed(source)] == [expected] * 2
    return expected


def rewrite(path, contents):
    """In place, and without a trace in the file's times."""
    before = path.stat()
    path.write_bytes(contents)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def record_of(path):
    contents = path.read_bytes()
    length = int.from_bytes(contents[-16:-8], "little")
    return contents[: -16 - length], contents[-16 - length : -16]


def with_footer(body, record):
    return body + record + len(record).to_bytes(8, "little") + index.FOOTER_MARK


@pytest.mark.parametrize("source", ["set", "set/*.h5"])
@pytest.mark.parametrize("flags", [[], ["--window", "steps:2", "--where", "rewards > -9"]])
def test_a_command_draws_a_batch_without_hdf5_opening_each_shard(folder, opens, source, flags):
    write_rows("one.h5", ROWS)
    assert run("sample", source, "--batch-size", 64, "--seed", 0, "-o", "many.npz", *flags).exit_code == 0
    assert len(opens) <= 1
    run("sample", "one.h5", "--batch-size", 64, "--seed", 0, "-o", "one.npz", *flags)
    assert_same_rows(dict(np.load("many.npz")), dict(np.load("one.npz")))
    assert sorted(folder.iterdir()) == [*map(shard, range(4))]


def test_separate_files_are_opened_by_hdf5_once(opens):
    Path("runs").mkdir()
    Path("runs/notes.txt").write_text("seeds 0 to 3")
    for seed in range(4):
        rows = make_rows(seed=seed) | {"task": np.arange(33, dtype=np.int32) % 2, "source_ids": np.arange(33) // 20}
        fields = {name: Field.of(values) for name, values in rows.items()}
        fields["task"] = replace(fields["task"], labels=("push", f"pull {seed}"))
        metadata = Metadata(values={"seed": seed}, card={"fps": 30}).after(history_step("test", {"seed": seed}, []))
        write_blocks(Path(f"runs/{seed}.h5"), fields, [rows], metadata, compression="gzip" if seed % 2 else None)
    assert_as_hdf5_reads("runs")
    opens.clear()
    assert run("sample", "runs", "--batch-size", 8, "-o", "batch.npz").exit_code == 0
    assert len(opens) <= 1
    assert len(list(Path("runs").iterdir())) == 5


def test_a_pickled_buffer_finds_the_summaries_again(folder, opens):
    copy = pickle.loads(pickle.dumps(replaycli.open(folder)))
    assert_same_rows(copy[np.arange(27)], ROWS)
    assert not opens


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_footers_travel_with_copies_and_are_the_same_each_time(opens, copy):
    shutil.copytree(write_rows("set", ROWS, shard_size=1), "copied", copy_function=copy)
    again = write_rows("again", ROWS, shard_size=1)
    assert [path.read_bytes() for path in sorted(again.iterdir())] == [shard(k).read_bytes() for k in range(4)]
    opens.clear()
    assert_same_rows(replaycli.open("copied")[np.arange(27)], ROWS)
    assert not opens
    assert not indexes()


def edited(change):
    def edit():
        with h5py.File(shutil.copy(shard(1), "edited.h5"), "r+") as file:
            change(file)
        # With what is left of the old file, so that its footer survives.
        new = Path("edited.h5").read_bytes()
        rewrite(shard(1), new + shard(1).read_bytes()[len(new) :])

    return edit


def replaced_dataset(file):
    values = file["rewards"][:]
    file.move("rewards", "metadata/old")
    file["rewards"] = values + 1


def swapped_datasets(file):
    for old, new in (("rewards", "spare"), ("costs", "rewards"), ("spare", "costs")):
        file.move(old, new)


def swapped_files():
    first, second = shard(0).read_bytes(), shard(1).read_bytes()
    rewrite(shard(0), second)
    rewrite(shard(1), first)


def other_set():
    return write_rows("other", make_rows(LENGTHS, seed=1), shard_size=1)


def made_live():
    with replaycli.create("live.h5") as live:
        live.extend(**ROWS)
        shutil.copy("live.h5", shard(1))


CHANGES = {
    "values": edited(lambda file: file["rewards"].__setitem__(2, 7.0)),
    "last id": edited(lambda file: file["episode_ids"].__setitem__(5, 3)),
    "dataset replaced": edited(replaced_dataset),
    "datasets swapped": edited(swapped_datasets),
    "field removed": edited(lambda file: file.pop("costs")),
    "attribute": edited(lambda file: file.attrs.create("replaycli_format", 9)),
    "history": edited(lambda file: file["metadata/history"].__setitem__((), "[1]")),
    "label removed": edited(lambda file: file.pop("metadata/shard")),
    "rewritten": lambda: rewrite(shard(1), (other_set() / shard(1).name).read_bytes()),
    "renamed over": lambda: write_rows("new.h5", make_rows((3,))).replace(shard(1)),
    "truncated": lambda: rewrite(shard(1), shard(1).read_bytes()[:9000]),
    "last byte lost": lambda: rewrite(shard(1), shard(1).read_bytes()[:-1]),
    "emptied": lambda: rewrite(shard(1), b""),
    "added": lambda: shutil.copy(shard(1), shard(4)),
    "removed": lambda: shard(1).unlink(),
    "renamed": lambda: shard(1).rename(shard(7)),
    "reordered": swapped_files,
    "live": made_live,
}


@pytest.mark.sweep(12)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_set_reads_as_hdf5_reads_it(folder, change):
    CHANGES[change]()
    assert_as_hdf5_reads("set")
    assert_as_hdf5_reads("set/*.h5")


@pytest.mark.sweep(4)
@pytest.mark.parametrize("change", ["datasets swapped", "dataset replaced", "truncated", "removed", "renamed over"])
def test_a_change_after_opening_gives_the_new_rows_or_an_error(folder, change):
    buffers = [replaycli.open(folder, mapped=mapped) for mapped in (True, False)]
    CHANGES[change]()
    for key in (np.arange(27), slice(None)):
        try:
            expected = buffers[1][key]
        except replaycli.InputError:
            with pytest.raises(replaycli.InputError, match="shard-00001"):
                buffers[0][key]
        else:
            assert_same_rows(buffers[0][key], expected)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_summary_is_passed_over(folder, seed):
    expected, rng = observed(folder), np.random.default_rng(seed)
    path = indexes()[0] if indexes() else shard(2)
    contents = bytearray(path.read_bytes())
    place = rng.integers(0 if indexes() else len(record_of(path)[0]), len(contents))
    contents[place] ^= 1 << rng.integers(8)
    rewrite(path, contents[: place if seed % 4 == 3 else None])
    assert assert_as_hdf5_reads(folder) == expected


def test_another_files_footer_is_passed_over():
    expected = observed(write_rows("set", ROWS, shard_size=1))
    for other in (shard(0), other_set() / shard(1).name):
        rewrite(shard(1), with_footer(record_of(shard(1))[0], record_of(other)[1]))
        assert assert_as_hdf5_reads("set") == expected


@pytest.mark.parametrize("table", [(1 << 40, 48), (-8, 48), (), (0, 48) * 2, (800, 47)])
def test_chunks_that_do_not_fit_their_file_are_not_used(table):
    body, record = record_of(write_rows("set", ROWS, shard_size=1) / shard(1).name)
    summary = RecordReader().summary(record)
    chunks = {**summary.chunks, "rewards": PackedChunks("none", 6, np.array(table, np.int64).tobytes())}
    rewrite(shard(1), with_footer(body, as_record(replace(summary, chunks=chunks))))
    assert_same_rows(replaycli.open("set")[np.arange(27)], ROWS)
    assert_same_rows(replaycli.open("set").read(), ROWS)


def test_a_shard_that_is_open_for_writing_is_refused(folder):
    code = f"import h5py; file = h5py.File({str(shard(1))!r}, 'r+'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        refusal = observed(folder)
        writer.communicate(b"\n")
    assert "open for writing in another program" in refusal


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("observe", "options"),
    [(stack, {"compression": name}) for name in ("gzip", "lzf", "zstd")]
    + [(stack, {"store_once": True}), (stack, {"store_once": True, "compression": "gzip"})]
    + [(photo, {"compression": "jpeg"})],
)
def test_every_storage_reads_as_hdf5_reads_it(observe, options):
    pytest.importorskip("hdf5plugin") if options.get("compression") == "zstd" else None
    folder = write_rows("set", pixel_rows(observe, (30, 1, 25, 9)), shard_size=1, **options)
    assert not isinstance(assert_as_hdf5_reads(folder), str)
    assert not indexes()


def test_a_file_with_many_chunks_has_them_listed_by_hdf5(monkeypatch):
    monkeypatch.setattr(index, "MOST_CHUNKS_A_FILE", 12)
    folder = write_rows("set", pixel_rows(stack, (30, 1, 25, 2)), shard_size=1, compression="gzip")
    assert [bool(RecordReader().summary(record_of(shard(k))[1]).chunks) for k in range(4)] == [False, True] * 2
    assert not isinstance(assert_as_hdf5_reads(folder), str)


@pytest.mark.parametrize("rare", [{}, {"pair": np.zeros(2, "i2,f4")}])
def test_metadata_keeps_its_values_and_their_types(rare):
    values = {"text": "é\n", "number": 3, "flag": True, "nan": np.float32("nan"), "none": np.zeros((0, 2), ">i2")}
    values |= {"words": ["a", "bc"], "fixed": np.array([b"ab", b"c"]), "bytes": np.bytes_(b"ab"), **rare}
    metadata = Metadata(values=values, attributes={"/": values, "rewards": {"unit": "m"}}, card={"fps": 1.5})
    write_rows("set", ROWS, shard_size=1, metadata=metadata)
    assert (RecordReader().summary(record_of(shard(0))[1]).metadata is None) == bool(rare)
    found, expected = (replaycli.open("set", mapped=mapped).metadata for mapped in (True, False))
    assert repr(found) == repr(expected)
    for own, other in ((found.values, expected.values), (found.attributes["/"], expected.attributes["/"])):
        kinds = [[np.asarray(value).dtype.metadata for value in one.values()] for one in (own, other)]
        assert kinds[0] == kinds[1]


def test_a_cache_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    expected = observed(folder)
    monkeypatch.setenv("REPLAYCLI_CACHE", os.devnull)
    assert observed(folder) == expected


def test_the_cache_forgets_the_oldest_and_keeps_other_patterns(monkeypatch, opens):
    Path("runs").mkdir()
    for name in ("a1", "a2", "a3", "b1", "b2", "b3"):
        write_rows(f"runs/{name}.h5", ROWS)
    for pattern in ("runs/a*", "runs/b*"):
        replaycli.open(pattern)
    opens.clear()
    replaycli.open("runs/*")
    assert not opens
    (older,) = indexes()
    os.utime(older, (0, 0))
    monkeypatch.setattr(index, "MOST_CACHE_BYTES", older.stat().st_size + 1)
    replaycli.open(shutil.copytree("runs", "copied"))
    assert len(indexes()) == 1
    assert not older.exists()


def test_a_stricter_limit_holds_for_a_file_with_a_summary():
    write_rows("set", ROWS | {"infos/a/b": ROWS["rewards"]}, shard_size=1)
    with replaycli.limits(nesting=1), pytest.raises(replaycli.InputError, match="nested"):
        replaycli.open("set")


@pytest.mark.campaign
def test_processes_that_index_at_once_draw_the_same(monkeypatch):
    monkeypatch.setattr(index, "LEAST_FILES", 99)
    write_rows("set", make_rows((3,) * 40), shard_size=1)
    command = [sys.executable, "-m", "replaycli", "sample", "set", "--batch-size", "64", "--seed", "0", "-q", "-o"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [subprocess.Popen([*command, f"{number}.npz"], env=environment) for number in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    subprocess.run([*command, "3.npz"], env=environment, check=True)
    assert len({Path(f"{number}.npz").read_bytes() for number in range(4)}) == 1
    assert [path.suffix for path in Path("cache/replaycli").iterdir()] == [index.INDEX_SUFFIX]


def test_joined_checksums_are_those_of_the_joined_bytes():
    rng = np.random.default_rng(0)
    rows = [0, *rng.integers(3000, size=20).tolist(), 0]
    parts = [rng.bytes(count * 12) for count in rows]
    stored = [{"a": f"crc32:{zlib.crc32(part):08x}", "b": "crc32:0", "c": 5} for part in parts]
    fields = dict.fromkeys("abcd", Field(np.dtype("f4"), (3,)))
    assert joined_checksums(fields, rows, stored) == {"a": f"crc32:{zlib.crc32(b''.join(parts)):08x}"}
    assert joined_checksums({}, rows, stored) == {}
