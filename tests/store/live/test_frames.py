"""A live buffer that stores its frames once has the rows of one that does not."""

import errno
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

import replaycli
from replaycli.store.live import rings
from tests.pixels import SIDE, frame, stack
from tests.support import assert_same_rows

FRAME_BYTES = SIDE * SIDE


def row(episode, step, *, last=False, observe=stack):
    return {
        "observations": observe(episode, step),
        "actions": np.array([episode, step]),
        "rewards": 1.0,
        "costs": float(step % 7 == 3),
        "next_observations": observe(episode, step + 1),
        "terminals": last,
    }


def unrelated(episode, step):
    return frame(episode, step, (4, SIDE, SIDE))


def check_whole(rows):
    for (episode, step), now, after in zip(
        rows["actions"], rows["observations"], rows["next_observations"], strict=True
    ):
        assert np.array_equal(now, stack(episode, step)) and np.array_equal(after, stack(episode, step + 1))


def many(rows):
    return {name: np.array([one[name] for one in rows]) for name in rows[0]}


class Streams:
    """The rows of some environments, whose episodes are of random lengths."""

    def __init__(self, count, mean_length, observe, rng):
        self._places, self._episodes = [[number, 0] for number in range(count)], count
        self._end, self._observe, self._rng = 1 / mean_length, observe, rng

    def next(self, number):
        place = self._places[number]
        found = row(*place, last=self._rng.random() < self._end, observe=self._observe)
        self._episodes += 1
        place[:] = [self._episodes, 0] if found["terminals"] else [place[0], place[1] + 1]
        return found


OBSERVERS = [
    stack,
    unrelated,
    lambda *place: stack(*place, axis=-1, shape=(SIDE, SIDE, 1)),
    lambda episode, step: stack(episode, step // 40),
]
OPTIONS = [
    {"capacity": 60},
    {"capacity": 3},
    {"capacity": None},
    {"capacity": 90, "evict": "episodes"},
    {"capacity": 50, "partition_capacity": 20},
    {"capacity": 70, "admit": "max(observations) > 0 and episode_steps % 5 != 1"},
]


@pytest.mark.sweep(6)
@pytest.mark.parametrize("seed", range(96))
def test_any_use_gives_the_rows_of_a_plain_buffer(tmp_path, seed):
    rng, paths = np.random.default_rng(seed), [tmp_path / "plain.h5", tmp_path / "once.h5"]
    options = OPTIONS[seed % len(OPTIONS)]
    streams = Streams(4, rng.choice([1.5, 30]), OBSERVERS[rng.integers(len(OBSERVERS))], rng)
    both = [replaycli.create(path, **options, store_once=path == paths[1]) for path in paths]
    for turn in range(150):
        action = rng.choice(
            ["add", "extend", "add_step", "suspend", "close", "clear"], p=[0.5, 0.1, 0.35, 0.02, 0.02, 0.01]
        )
        given = {}
        if action == "add":
            given = streams.next(0) | ({"late": np.arange(40.0)} if turn > 100 else {})
        elif action == "extend":
            given = many([streams.next(0) for _ in range(rng.choice([2, 9, 130]))])
        elif action == "add_step":
            given = many([streams.next(number) for number in (1, 2, 3)]) | {"autoreset": "disabled"}
        for live in both:
            getattr(live, action)(**given)
        if action in ("suspend", "close"):
            assert len({replaycli.open(path).checksum for path in paths}) == 1
            both = [replaycli.open(path, "a") for path in paths]
        if turn % 10 == 9 and len(both[0]):
            assert_same_rows(both[1][:], both[0][:])
            assert_same_rows(*(replaycli.UniformSampler(live, seed=0).sample(8) for live in both))
    assert [live.store_once for live in both] == [False, True]
    assert_same_rows(*(replaycli.open(path)[:] for path in paths))


@pytest.mark.parametrize("environments", [1, 16])
def test_a_row_takes_about_one_frame_and_the_file_is_never_rewritten(tmp_path, environments):
    path, streams = tmp_path / "a.h5", Streams(environments, 200, stack, np.random.default_rng(0))
    live, inodes = replaycli.create(path, 10_000 if environments > 1 else 1500, store_once=True), set()
    for _ in range(4000 // environments):
        live.add_step(**many(list(map(streams.next, range(environments)))), autoreset="disabled")
        inodes.add(path.stat().st_ino)
    assert len(inodes) == 1 and path.stat().st_size < (live.capacity + 1024) * (1.15 * FRAME_BYTES + 160)
    size = path.stat().st_size
    live.close()
    check_whole(replaycli.open(path, "a")[::50])
    assert path.stat().st_size < size + 10_000


def test_a_full_disk_refuses_the_row_whole(tmp_path, monkeypatch):
    def no_room(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    live, step = replaycli.create(tmp_path / "a.h5", 200, store_once=True), 0
    live.add(**row(0, 0))
    with monkeypatch.context() as patch, pytest.raises(replaycli.OutputError, match="space"):
        patch.setattr(rings, "reserve_space", no_room)
        for step in range(1, 200):
            live.add(**row(0, step, observe=unrelated))
    assert len(live) == step and sorted(path.name for path in tmp_path.iterdir()) == [".a.h5.lock", "a.h5"]
    live.add(**row(0, step, observe=unrelated))
    assert live[:]["episode_steps"].tolist() == list(range(step + 1))
    assert np.array_equal(live[1:]["observations"], [unrelated(0, one) for one in range(1, step + 1)])


def test_resuming_can_change_how_frames_are_stored(tmp_path):
    live = replaycli.create(path := tmp_path / "a.h5", 50, store_once=False)
    for turn, store_once in enumerate([True, False, True]):
        live.extend(**many([row(turn, step) for step in range(30)]))
        live.close() if turn % 2 else live.suspend()
        live = replaycli.create(path, resume=True, store_once=store_once)
        assert live.store_once == store_once
        check_whole(live[:])


def test_declared_fields_take_their_room_at_once_and_the_first_row_shows_the_stack(tmp_path):
    fields = {"observations": ((SIDE, SIDE, 3), "uint8"), "actions": ((2,), int), "rewards": float, "costs": float}
    live = replaycli.create(path := tmp_path / "a.h5", 2000, fields=fields, store_once=True)
    size = path.stat().st_size
    live.add(**row(0, 0, observe=lambda *place: stack(*place, count=3, axis=-1, shape=(SIDE, SIDE, 1))))
    assert 2000 * FRAME_BYTES < path.stat().st_size < size / 2 < 3000 * 2 * FRAME_BYTES


def write_forever(path, seed):
    live, rng = replaycli.open(path, "a"), np.random.default_rng(seed)
    streams = Streams(4, [2, 40][seed % 2], stack, rng)
    steps = [many([streams.next(number) for number in (1, 2, 3)]) for _ in range(40)]
    rows = [streams.next(0) for _ in range(200)]
    while True:
        for step in steps:
            live.add_step(**step, autoreset="disabled")
        for one in rows:
            live.add(**one)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", [{"partition_capacity": 20}, {"evict": "episodes"}, {}])
def test_readers_and_kills_never_find_a_torn_row(tmp_path, options):
    with replaycli.create(path := tmp_path / "a.h5", 150, store_once=True, **options) as live:
        live.add(**row(0, 0))
        live.suspend()
    sampler = replaycli.UniformSampler(live)
    for attempt in range(4):
        writer = multiprocessing.get_context("fork").Process(target=write_forever, args=(path, attempt))
        writer.start()
        try:
            while live.serials.max() <= 100 * (attempt + 1):
                assert writer.is_alive()
                time.sleep(0.02)
            check_whole(replaycli.open(path)[:])
            check_whole(sampler.sample(64))
        finally:
            os.kill(writer.pid, signal.SIGKILL)
            writer.join()
        check_whole(replaycli.open(path)[:])
    assert live.serials.max() > 300
