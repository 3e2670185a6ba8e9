"""`open(path, "f")`, beside a writer in this process or in another."""

import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import replaycli
from tests.store.live.support import names_in, numbers_in, put, row
from tests.support import ROOT

WITH_PACKAGE = os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def test_it_follows_from_before_the_first_row_through_growth_and_copies_nothing(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 1)
    live = replaycli.create(path)
    follower = replaycli.open(path, "f")
    sampler = replaycli.UniformSampler(follower, window=replaycli.Steps(2), seed=0)
    assert not sampler.ready
    for stop in (5, 10, 40):
        put(live, range(len(live), stop))
        assert numbers_in(follower) == list(range(stop))
        assert sampler.num_windows == stop * 4 // 5
        assert all(after == first + 1 for first, after in numbers_in(sampler.sample(8)))
    live.add(**row(40), task="new")
    assert follower.fields["task"].labels == ("", "new")
    assert len(pickle.loads(pickle.dumps(follower))) == 41


def test_it_never_writes(path):
    live = put(replaycli.create(path, 10), range(10))
    before = path.read_bytes()
    with replaycli.open(path, "f") as follower:
        sampler = replaycli.PrioritizedSampler(follower, alpha=1.0, eps=0.0, seed=0)
        sampler.update(np.arange(10), np.eye(10)[7])
        assert set(numbers_in(sampler.sample(20))) == {7}
        pickle.dumps(sampler)
        follower.snapshot(path.with_name("now.h5"))
        for write in (lambda: follower.add(**row(0)), follower.clear, follower.flush):
            with pytest.raises(replaycli.UsageError, match="can only read"):
                write()
    assert path.read_bytes() == before
    # Its priorities outlast a rewrite.
    live.add(**row(10), bonus=1.0)
    assert set(numbers_in(sampler.sample(40))) == {7, 10}


@pytest.mark.parametrize("end", ["close", "suspend"])
@pytest.mark.parametrize("early", [True, False])
def test_it_keeps_the_rows_of_a_writer_that_stops_and_follows_the_next(path, end, early):
    live = put(replaycli.create(path, 10), range(3))
    follower = replaycli.open(path, "f") if early else None
    getattr(put(live, range(3, 15)), end)()
    follower = follower if early else replaycli.open(path, "f")
    assert numbers_in(follower) == follower.serials.tolist() == list(range(5, 15))
    live = put(replaycli.open(path, "a", capacity=11), range(15, 18))
    assert numbers_in(follower) == list(range(7, 18))


@pytest.mark.campaign
def test_it_outlasts_a_killed_writer(path):
    code = (
        "import sys, replaycli; from tests.store.live.support import put\n"
        "live = replaycli.create(sys.argv[1], 10)\n"
        "for line in sys.stdin: print(len(put(live, range(len(live), int(line)))), flush=True)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": WITH_PACKAGE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as writer:
        for stop in (2, 6):
            print(stop, file=writer.stdin, flush=True)
            writer.stdout.readline()
            if stop == 2:
                follower = replaycli.open(path, "f")
            assert numbers_in(follower) == list(range(stop))
        writer.kill()
    assert numbers_in(follower) == list(range(6))
    with put(replaycli.open(path, "a"), [6]):
        assert numbers_in(follower) == list(range(7))


def test_it_stays_with_its_own_run(path):
    put(replaycli.create(path), range(3)).close()
    follower = replaycli.open(path, "f")
    with put(replaycli.create(path, force=True), range(50, 60)):
        assert numbers_in(follower) == [0, 1, 2]


def test_what_cannot_be_followed(path):
    with pytest.raises(replaycli.InputError, match="no such file"):
        replaycli.open(path, "f")
    with pytest.raises(replaycli.UsageError, match="needs one file"):
        replaycli.open(path.parent, "f")
    with pytest.raises(replaycli.UsageError, match="need mode 'a'"):
        replaycli.open(path, "f", capacity=3)


@pytest.mark.campaign
def test_the_learner_of_the_example_learns_from_its_actors(tmp_path):
    command = [sys.executable, ROOT / "examples" / "actors.py", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True, env=WITH_PACKAGE).stdout
    assert output.splitlines() == ["policy: right right right right right", f"value of the start: {0.9**4:.3f}"]
    assert names_in(tmp_path) == ["actor0.h5", "actor1.h5", "actor2.h5"]
    assert len(replaycli.open(tmp_path)) >= 1500


@pytest.mark.parametrize("rows", [1, 20])
def test_new_rows_get_the_followers_largest_priority_until_the_writer_gives_its_own(path, rows):
    live = put(replaycli.create(path, 50), range(2))
    sampler = replaycli.PrioritizedSampler(replaycli.open(path, "f"), eps=0)
    sampler.update([0], [7.0])
    put(live, range(2, 2 + rows))
    assert sampler.priorities.tolist() == [7, 1] + [7] * rows
    live.add(**row(30), bonus=1.0)
    assert sampler.priorities[-1] == 7
    live.add(**row(31), priorities=2.0)
    assert sampler.priorities[-1] == 2
