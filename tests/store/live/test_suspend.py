"""`suspend` stops a live buffer where it is."""

import numpy as np
import pytest

import replaycli
from replaycli.store.live import eviction, numbering
from replaycli.store.live.appender import Appender
from replaycli.store.live.rings import Rings
from tests.store.live.support import finished_numbers, names_in, numbers_in, put, row


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def step(live, first):
    rows = [row(number) for number in (first, first + 1001)]
    live.add_step(**{name: np.array([one[name] for one in rows]) for name in rows[0]}, autoreset="disabled")


def test_neither_it_nor_resuming_rewrites_the_file(path):
    with put(replaycli.create(path, 10), range(13)) as live:
        inode = path.stat().st_ino
        live.suspend()
        live.suspend()
    assert numbers_in(replaycli.open(path)) == list(range(3, 13)) and names_in(path.parent) == ["run.h5"]
    with pytest.raises(replaycli.UsageError, match="suspended"):
        live.add(**row(0))
    with put(replaycli.create(path, 10, resume=True), [13]) as resumed:
        assert path.stat().st_ino == inode and numbers_in(live) == list(range(4, 14))
        assert resumed[:]["episode_ids"][-2:].tolist() == [2, 4]
    assert finished_numbers(path) == list(range(4, 14))


@pytest.mark.parametrize("evict", ["rows", "episodes"])
def test_resuming_looks_at_few_rows(path, monkeypatch, evict):
    live = replaycli.create(path, 3000, evict=evict)
    for number in range(1600):
        step(live, number)
    live.suspend()
    seen, slots = [], Rings.slots
    monkeypatch.setattr(Rings, "slots", lambda *given: seen.append(len(found := slots(*given))) or found)
    for module in (numbering, eviction):
        monkeypatch.setattr(module, "SCANNED_ROWS", 16)
    live = replaycli.open(path, "a")
    for number in range(1600, 1606):
        step(live, number)
    assert sum(seen) < 1400
    rows = live[:]
    assert len(np.unique(np.stack([rows["episode_ids"], rows["episode_steps"]]), axis=1).T) == len(live) > 2980
    assert evict == "rows" or not rows["episode_steps"][np.diff(rows["episode_ids"], prepend=-1) > 0].any()


def test_in_the_middle_of_a_write_the_row_is_kept(path, monkeypatch):
    live, commit = put(replaycli.create(path, 10), range(3)), Appender._commit

    def interrupted(*arguments):
        live.suspend()
        with pytest.raises(replaycli.OutputError):
            replaycli.open(path, "a")
        return commit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Appender, "_commit", interrupted)
        live.add(**row(3))
    assert numbers_in(put(replaycli.open(path, "a"), [4])) == list(range(5))


def test_a_deleted_file_is_written_again(path):
    live = put(replaycli.create(path, 10), range(3))
    path.unlink()
    live.suspend()
    assert numbers_in(replaycli.open(path)) == [0, 1, 2]
