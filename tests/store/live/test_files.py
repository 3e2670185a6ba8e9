"""A live buffer's file: closing, resuming, and being read by others."""

import json
import multiprocessing
import pickle
import shutil

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store.metadata import Metadata
from tests.support import DATA, ROOT, assert_same_rows, make_rows, run, write_rows

ROWS = make_rows((7, 12, 5, 9))
ROW = {name: values[0] for name, values in ROWS.items() if not name.startswith("episode_")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def test_closing_gives_an_ordinary_file_that_remembers_its_rules(path):
    with replaycli.create(path, 40, partition="rewards > 0", partition_capacity=30, admit="costs < 5") as live:
        live.extend(**ROWS)
        with h5py.File(path) as file:
            assert set(file) == {"live", "metadata"}
    assert list(path.parent.iterdir()) == [path]
    with h5py.File(path) as file:
        assert_same_rows({name: file[name][:] for name in file if name != "metadata"}, ROWS)
    assert replaycli.open(path).partition_rule == "rewards > 0"
    with pytest.raises(replaycli.UsageError, match="closed"):
        live.add(**ROW)
    live.close()
    with replaycli.open(path, "a") as live:
        for _ in range(50):
            live.add(**ROW | {"rewards": -1})
            live.add(**ROW | {"rewards": 1, "costs": 9})
        rare = int((ROWS["rewards"] > 0).sum())
        assert (live.capacity, live.partition_rows, len(live)) == (40, rare, 40 + rare)
    assert [step["command"] for step in replaycli.open(path).metadata.history] == ["create", "append"]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("capacity", [10, 20])
def test_resuming_leaves_the_interrupted_episode_a_fragment(path, closed, capacity):
    live = replaycli.create(path, 10, resume=True)
    live.add(**ROW)
    live.add(**ROW)
    if closed:
        live.close()
    del live
    with pytest.raises(replaycli.OutputError, match="resume=True"):
        replaycli.create(path, 10)
    with pytest.raises(replaycli.UsageError, match="fields="):
        replaycli.create(path, resume=True, fields={"observations": "int8", "actions": "int8"})
    with replaycli.create(path, capacity, resume=True) as live:
        live.add(**ROW)
        assert (live.capacity, live.serials.tolist()) == (capacity, [0, 1, 2])
        assert (live[:]["episode_ids"].tolist(), live[:]["episode_steps"].tolist()) == ([0, 0, 2], [0, 1, 0])
    assert len(replaycli.create(path, force=True)) == 0


def test_a_buffer_that_never_had_a_row(path):
    with replaycli.create(path, 5, partition="rewards > 1", partition_capacity=2):
        assert run("inspect", path).exit_code == 0
    assert len(replaycli.open(path)) == 0
    with replaycli.open(path, "a") as live:
        live.add(**ROW | {"rewards": 2})
        assert (live.capacity, live.partition_rows) == (5, 1)


def test_a_converted_pickle_becomes_live(path):
    replaycli.convert(ROOT / "sample_data" / "old.pkl", path)
    rows, before = replaycli.open(path)[:], path.read_bytes()
    count = len(rows["terminals"])
    with pytest.raises(replaycli.UsageError, match="would lose some"):
        replaycli.open(path, "a", capacity=count - 1)
    assert path.read_bytes() == before
    with replaycli.open(path, "a", capacity=count) as live:
        assert_same_rows(live[:], rows)
        live.add(**{name: values[0] for name, values in rows.items() if not name.startswith("episode_")})
    assert_same_rows(replaycli.open(path)[:-1], {name: values[1:] for name, values in rows.items()})


def test_metadata_compression_and_a_foreign_serial_survive(path):
    metadata = Metadata(values={"source/alpha": 0.5}, attributes={"rewards": {"unit": "m"}, "/": {"lab": "x"}})
    write_rows(path, ROWS | {"serial": np.zeros(33, np.int64)}, metadata=metadata, compression="gzip")
    compression = replaycli.open(path).compression
    with replaycli.open(path, "a") as live:
        live.add(**ROW)
    closed = replaycli.open(path)
    assert (closed.metadata.values["source/alpha"], closed.metadata.attributes) == (0.5, metadata.attributes)
    assert (closed[:]["source_serial"].tolist(), closed.compression) == ([0] * 33 + [-1], compression)


def test_a_second_writer_is_refused(path):
    other = write_rows(path.with_name("other.h5"), ROWS)
    with replaycli.create(path, 50) as live:
        live.extend(**ROWS)
        with pytest.raises(replaycli.OutputError, match="another writer"):
            replaycli.open(path, "a")
        assert "another writer" in run("convert", other, "-o", path, "--force").stderr
        live.add(**ROW)
    assert len(replaycli.open(path)) == 34


def test_a_snapshot_outlasts_the_writer_s_changes_or_says_so(path):
    live = replaycli.create(path, 33)
    live.extend(**ROWS)
    copied, joined = replaycli.open(path), replaycli.open([path, write_rows(path.with_name("b.h5"), ROWS)])
    live.extend(**make_rows([100]))
    for snapshot in (copied, pickle.loads(pickle.dumps(copied)), joined):
        assert_same_rows(snapshot[:33], ROWS)
    del live
    in_place = replaycli.open(path)
    replaycli.open(path, "a").add(**ROW)
    with pytest.raises(replaycli.InputError, match="open it again"):
        in_place[:]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "command",
    [
        "inspect --episodes",
        "validate",
        "convert -o OUT.h5",
        "sample --batch-size 4 --window steps:3 -o OUT.npz",
        "subsample --size 5 -o OUT.h5",
        "noise --std 0.1 -o OUT.h5",
        "export --to npz -o OUT.npz",
    ],
)
def test_commands_read_a_live_file(path, command):
    name, *flags = command.split()
    with replaycli.create(path, 30) as live:
        live.extend(**ROWS)
        result = run(name, path, *(path.with_name(flag) if "OUT" in flag else flag for flag in flags))
    assert result.exit_code == 0, result.output


def test_a_forked_child_follows_but_cannot_write(path, monkeypatch):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 5000)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        sampler.update([0], [99])
        for write in (lambda: live.add(**ROW), live.clear, live.flush):
            with pytest.raises(replaycli.UsageError, match="can only read"):
                write()
        live.close()
        theirs.send(theirs.recv() and (sampler.num_windows, sampler.priorities[0]))

    with replaycli.create(path) as live:
        live.extend(**ROWS)
        sampler = replaycli.PrioritizedSampler(live, eps=0)
        worker = context.Process(target=child)
        worker.start()
        live.extend(**make_rows([100]))
        ours.send(True)
        worker.join()
        assert worker.exitcode == 0
        assert ours.recv() == (133, 99)
        with pytest.raises(replaycli.OutputError, match="another writer"):
            replaycli.open(path, "a")
        live.add(**ROW)
    assert replaycli.open(path)[:]["priorities"].tolist() == [1] * 134


def test_a_failed_close_leaves_the_file_live(path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    live = replaycli.create(path, 40)
    live.extend(**ROWS)
    monkeypatch.setattr("replaycli.store.writer.FieldWriter.append", fail)
    with pytest.raises(replaycli.OutputError, match="no space"):
        live.close()
    assert_same_rows(replaycli.open(path, "a")[:], ROWS)


def test_the_frozen_live_file(path):
    """It was left by a killed writer, with wrapped rings, two environments, holes and priorities."""
    expected = json.loads((DATA / "live" / "expected.json").read_text())
    shutil.copy(DATA / "live" / "killed.h5", path)
    assert {name: values.tolist() for name, values in replaycli.open(path)[:].items()} == expected
    with replaycli.open(path, "a") as live:
        assert (live.capacity, live.serials.tolist()) == (9, expected["serial"])
    assert {name: values.tolist() for name, values in replaycli.open(path)[:].items()} == expected


def test_damage_is_reported(path):
    shutil.copy(DATA / "live" / "killed.h5", path)
    with h5py.File(path, "r+") as file:
        file["live/state"][8:] = 0x7F
        file["live/state"][8:16] = file["live/state"][128:136] = 0
    with pytest.raises(replaycli.FormatError, match="state record"):
        replaycli.open(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(replaycli.InputError, match="truncated"):
        replaycli.open(path, "a")


def test_a_rule_takes_the_place_of_a_partition_field_that_it_agrees_with(tmp_path):
    def add(live, reward, **flag):
        live.add([reward], 0, reward, [reward], True, **flag)

    with replaycli.create(path := tmp_path / "goals.h5") as live:
        for reward in (0.0, 0.5, 2.0):
            add(live, reward, partition=reward > 1)
    before = path.read_bytes()
    with pytest.raises(replaycli.UsageError, match="differ in 1 row;"):
        replaycli.open(path, "a", capacity=2, partition="rewards > 0", partition_capacity=2)
    assert path.read_bytes() == before
    for rewards in ((3.0, 0.25), (0.75,)):
        with replaycli.open(path, "a", capacity=2, partition="rewards > 1", partition_capacity=2) as live:
            for reward in rewards:
                add(live, reward)
    closed = replaycli.open(path)
    assert (closed[:]["rewards"].tolist(), closed.partition_rows) == ([2.0, 3.0, 0.25, 0.75], 2)
