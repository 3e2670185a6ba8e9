"""Buffers in memory, and snapshots of any live buffer."""

import copy
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import replaycli
from tests.store.live.support import finished_numbers, names_in, numbers_in, put, row

OPTIONS = [
    {},
    {"capacity": 12},
    {"capacity": 12, "evict": "episodes"},
    {"capacity": 12, "admit": "actions != 28", "partition": "actions < 3", "partition_capacity": 2},
    {"capacity": 12, "fields": {"observations": ((3,), "float32"), "actions": int, "rewards": float}, "resume": True},
]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def assert_same(one, other):
    np.testing.assert_equal(one[:], other[:])
    assert one.card == other.card


@pytest.mark.sweep(2)
@pytest.mark.parametrize("options", OPTIONS)
def test_it_holds_what_a_file_would_and_so_do_its_snapshot_and_pickle(tmp_path, options):
    options = options | {"card": {"env_id": "Count-v0"}}
    memory, disk = (put(replaycli.create(path, **options), range(30)) for path in (None, tmp_path / "run.h5"))
    assert_same(memory, disk)
    loaded = pickle.loads(pickle.dumps(memory))
    assert_same(memory, loaded)
    assert loaded.serials.tolist() == memory.serials.tolist()
    assert numbers_in(put(loaded, range(30, 35))) == numbers_in(put(copy.deepcopy(memory), range(30, 35)))
    assert (numbers_in(loaded)[-1], numbers_in(memory)[-1], loaded.capacity) == (34, 29, memory.capacity)
    memory.snapshot(tmp_path / "memory.h5")
    disk.snapshot(tmp_path / "disk.h5")
    disk.close()
    assert len({replaycli.open(tmp_path / name).checksum for name in names_in(tmp_path)}) == 1
    assert names_in(tmp_path) == ["disk.h5", "memory.h5", "run.h5"]


def test_frames_are_stored_once_and_it_grows_and_gains_fields(tmp_path):
    frames = np.random.default_rng(0).integers(255, size=(205, 84, 84), dtype=np.uint8)
    live = replaycli.create(None, store_once=True)
    sampler = replaycli.UniformSampler(live, seed=0)
    for step in range(200):
        extras = {"task": f"task {step}"} if step > 150 else {}
        live.add(frames[step : step + 4], step, 0.0, frames[step + 1 : step + 5], False, **extras)
    batch = sampler.sample(16)
    assert (batch["observations"][:, 0] == frames[batch["actions"]]).all()
    live.snapshot(tmp_path / "now.h5")
    for other in (replaycli.open(tmp_path / "now.h5"), pickle.loads(pickle.dumps(live))):
        assert other.store_once
        assert other.fields["task"].labels[-1] == "task 199"
        assert_same(live, other)


def test_a_pickled_sampler_keeps_its_rows_and_priorities():
    sampler = replaycli.PrioritizedSampler(put(replaycli.create(None, 12), range(30)), seed=0)
    sampler.update([20, 21], [5.0, 9.0])
    pickled = pickle.dumps(sampler)
    assert b"replaycli.store" not in pickled
    np.testing.assert_equal(pickle.loads(pickled).sample(64), sampler.sample(64))


def test_a_pickle_from_before_the_first_row_keeps_the_rules():
    empty = replaycli.create(None, 3, partition="rewards > 0 and actions == 0", partition_capacity=1)
    assert numbers_in(put(pickle.loads(pickle.dumps(empty)), range(6))) == [0, 3, 4, 5]


@pytest.mark.parametrize("end", ["close", "suspend"])
def test_closing_ends_the_writing_and_keeps_the_rows(tmp_path, end):
    with put(replaycli.create(None), range(7)) as live:
        live.flush()
        getattr(live, end)()
    with pytest.raises(replaycli.UsageError, match="in memory is closed"):
        live.add(**row(7))
    live.snapshot(tmp_path / "end.h5")
    assert numbers_in(live) == finished_numbers(tmp_path / "end.h5") == list(range(7))
    assert "'<memory>': 7 rows" in repr(live)


def test_commands_read_it(tmp_path):
    live = put(replaycli.create(None), range(20))
    assert numbers_in(replaycli.open(live)) == list(range(20))
    assert replaycli.filter(live, tmp_path / "few.h5", where="actions < 5").rows == 5
    assert replaycli.inspect(live)["rows"] == 20
    with pytest.raises(replaycli.UsageError, match="snapshot"):
        replaycli.open([live, tmp_path / "few.h5"])


@pytest.mark.parametrize(
    ("name", "options"),
    [("subsample", {"size": 2}), ("filter", {"where": "actions < 5"}), ("sample", {"batch_size": 2}), ("convert", {})],
)
def test_an_output_must_be_named(tmp_path, monkeypatch, name, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(replaycli.UsageError, match="in memory has no file to name the output after"):
        getattr(replaycli, name)(put(replaycli.create(None), range(20)), **options)
    assert names_in(tmp_path) == []


@linux
@pytest.mark.campaign
def test_a_kill_leaves_no_file(tmp_path):
    code = (
        "import os, replaycli; live = replaycli.create(None, 9); live.add(0, 0, 0, 1, False); os.kill(os.getpid(), 9)"
    )
    paths = {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(replaycli.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | paths, check=False)
    assert (done.returncode, names_in(tmp_path)) == (-signal.SIGKILL, [])


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux has it, and not in conda's Python")
def test_a_dropped_buffer_gives_its_memory_back():
    def held():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:replaycli")

    before = held()
    live = put(replaycli.create(None, 9), range(3))
    assert held() > before
    del live
    assert held() == before


@linux
def test_a_forked_copy_follows_through_rewrites_and_cannot_write():
    context = multiprocessing.get_context("fork")
    live, (here, there) = replaycli.create(None, 5), context.Pipe()

    def follow():
        there.recv()
        with pytest.raises(replaycli.UsageError, match="can only read"):
            live.add(**row(0))
        there.send(numbers_in(live))

    (child := context.Process(target=follow)).start()
    there.close()
    put(live, range(8)).add(**row(8), bonus=1.0)
    here.send("look")
    assert here.recv() == [4, 5, 6, 7, 8]
    child.join()


def test_a_system_without_memory_files(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert numbers_in(put(replaycli.create(None, 2), range(4))) == [2, 3]


def test_a_snapshot_replaces_only_by_force_and_never_its_own_file(tmp_path):
    live, path = put(replaycli.create(tmp_path / "run.h5"), range(3)), tmp_path / "now.h5"
    live.snapshot(path)
    with pytest.raises(replaycli.OutputError, match="already exists"):
        put(live, [3]).snapshot(path)
    assert finished_numbers(path) == [0, 1, 2]
    live.snapshot(path, force=True)
    assert finished_numbers(path) == [0, 1, 2, 3]
    with pytest.raises(replaycli.OutputError, match="it is the input"):
        live.snapshot(live.path, force=True)


def test_snapshots_beside_a_thread_that_adds_are_each_of_one_moment(tmp_path):
    live, done = put(replaycli.create(None, 50), range(50)), threading.Event()
    numbers = iter(range(50, 1 << 24))
    adder = threading.Thread(target=put, args=(live, iter(lambda: None if done.is_set() else next(numbers), None)))
    adder.start()
    try:
        for _ in range(2):
            live.snapshot(tmp_path / "now.h5", force=True)
            found = finished_numbers(tmp_path / "now.h5")
            assert found == list(range(found[0], found[0] + 50))
    finally:
        done.set()
        adder.join()


def test_a_finished_file_fills_a_new_buffer_and_stays_as_it_is(tmp_path):
    put(replaycli.create(path := tmp_path / "old.h5"), range(10)).close()
    before, live = path.read_bytes(), replaycli.create(None, 12)
    live.extend(replaycli.open(path))
    assert numbers_in(put(live, range(10, 15))) == list(range(3, 15))
    assert path.read_bytes() == before


def test_a_row_does_not_follow_another_buffer_s_last_unless_its_numbers_say_so():
    whole, halves = put(replaycli.create(None), range(4)), [replaycli.create(None), replaycli.create(None)]
    live = replaycli.create(None)
    for half, rows in zip(halves, (slice(2), slice(2, 4)), strict=True):
        half.extend(**whole[rows])
        live.extend(half)
    rows = put(live, [10, 11])[:]
    assert rows["episode_ids"].tolist() == [0, 0, 0, 0, 2, 2]
    assert rows["episode_steps"].tolist() == [0, 1, 2, 3, 0, 1]
