"""Signals and threads. A signal is sent at each point of a call in turn, so nothing here depends on timing."""

import itertools
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import replaycli
from replaycli.store.live import appender, buffer, fields, rings, state
from tests.store.live.support import finished_numbers, names_in, numbers_in, put, row
from tests.support import ROOT

PACKAGE = str(ROOT / "replaycli")


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 600)


@contextmanager
def signalled(point, handler, module=None):
    """Send SIGINT at the `point`th place where Python would look for signals, in a module or else in the package.

    Yields a list that says if it came. It may fail to come only because the block had fewer such places, but some.
    """
    sent, points, within = [], itertools.count(), PACKAGE if module is None else module.__file__

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(within) and next(points) == point:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, handler)
    sys.setprofile(profile)
    try:
        yield sent
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)
    assert sent or next(points), f"no signal was sent, since nothing ran in {within}"


def test_a_signal_for_a_module_that_never_runs_fails_its_test():
    with pytest.raises(AssertionError, match="no signal was sent"), signalled(0, signal.default_int_handler, appender):
        row(0)


def update(live, sampler):
    sampler.update(sampler.sample(4)["indices"], np.full(4, 9.0))


# The rows before the call, the call, and the step between the points that are tried.
CALLS = {
    "add": (3, lambda live, _: live.add(**row(3)), 2),
    "grow": (8, lambda live, _: live.add(**row(8)), 173),
    "gain": (3, lambda live, _: live.add(**row(3), infos={"lives": 2}), 307),
    "update": (3, update, 29),
    "close": (3, lambda live, _: live.close(), 191),
}


@pytest.mark.campaign
@pytest.mark.parametrize("exits", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_a_handler_closes_the_file_wherever_it_lands(tmp_path, name, exits):
    rows, call, step = CALLS[name]
    for point in itertools.count(0, step):
        live = put(replaycli.create(path := tmp_path / "a.h5", force=True), range(rows))
        sampler, added, seen = replaycli.PrioritizedSampler(live, seed=0), None, []

        def handler(*_, live=live, sampler=sampler, seen=seen, path=path):
            sampler.state_dict()
            live.close()
            seen.append(finished_numbers(path))
            if exits:
                sys.exit(143)

        with signalled(point, handler) as sent, suppress(SystemExit):
            try:
                call(live, sampler)
                added = name not in ("update", "close")
            except replaycli.UsageError:
                added = False
        if not sent:
            break
        assert seen == [finished_numbers(path)]
        assert seen[0] in [list(range(rows + more)) for more in ((0, 1) if added is None else (added,))]
        assert names_in(tmp_path) == ["a.h5"]
    assert point > 2 * step


@pytest.mark.campaign
@pytest.mark.parametrize("name", ["add", "grow", "close"])
def test_after_ctrl_c_a_buffer_carries_on(tmp_path, name):
    rows, call, step = CALLS[name]
    for point in itertools.count(0, step):
        live = put(replaycli.create(tmp_path / f"{point}.h5"), range(rows))
        with signalled(point, signal.default_int_handler) as sent, suppress(KeyboardInterrupt):
            call(live, None)
        if name != "close":
            put(live, [50])
        live.close()
        assert [number for number in finished_numbers(live.path) if number not in (rows, 50)] == list(range(rows))
        assert (50 in finished_numbers(live.path)) == (name != "close")
        if not sent:
            break
    assert point > 2 * step
    assert not list(tmp_path.glob("*recovered*"))


def test_ctrl_c_in_an_eviction_of_episodes(tmp_path):
    many = {name: np.array([row(number)[name] for number in range(12, 21)]) for name in row(0)}
    live = replaycli.create(tmp_path / "a.h5", 12, evict="episodes")
    for point in itertools.count():
        put(live, range(12))
        with signalled(point, signal.default_int_handler, appender) as sent, suppress(KeyboardInterrupt):
            live.extend(**many)
        for number in range(100, 120):
            put(live, [number])
            assert len(live) == len(numbers_in(live)) <= 12
            assert number < 111 or numbers_in(live)[-7:] == list(range(number - 6, number + 1))
        if not sent:
            break
    assert point > 20


@pytest.mark.sweep(1)
@pytest.mark.parametrize("window", [replaycli.Steps(3), replaycli.Episodes(1)], ids=str)
@pytest.mark.parametrize("kind", [replaycli.UniformSampler, replaycli.PrioritizedSampler])
def test_after_ctrl_c_a_sampler_has_all_its_windows(tmp_path, kind, window):
    options = {"window": window, "replace": False, "allow_short": True, "seed": 0}
    live, numbers = replaycli.create(tmp_path / "a.h5", 17), itertools.count()
    sampler = kind(put(live, itertools.islice(numbers, 20)), **options)
    for point in range(120):
        sampler.sample(1)
        put(live, itertools.islice(numbers, 1 + point % 3))
        with signalled(point // 2, signal.default_int_handler) as sent, suppress(KeyboardInterrupt):
            sampler.sample(2)
        assert sent
        put(live, [next(numbers)])
        assert sorted(numbers_in(sampler.sample(99))) == sorted(numbers_in(kind(live, **options).sample(99)))


@pytest.mark.campaign
def test_after_ctrl_c_the_sums_of_a_finished_buffer_are_right(tmp_path):
    put(replaycli.create(tmp_path / "a.h5", 100), range(100)).close()
    file = replaycli.open(tmp_path / "a.h5")
    for point in itertools.count(0, 2):
        sampler = replaycli.PrioritizedSampler(file, replace=False, seed=0)
        sampler.sample(3)
        with signalled(point, signal.default_int_handler) as sent, suppress(KeyboardInterrupt):
            sampler.update([1, 2], [1e9, 1e-3])
            sampler.sample(3)
        copy, fresh = pickle.loads(pickle.dumps(sampler)), replaycli.PrioritizedSampler(file, replace=False)
        fresh.load_state_dict(sampler.state_dict())
        first, *others = (one.sample(3) for one in (fresh, sampler, copy))
        assert all((batch[name] == first[name]).all() for batch in others for name in ("indices", "weights"))
        if not sent:
            break


def test_a_handler_cannot_add_in_the_middle_of_an_add(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 9) as live:
        put(live, [0])
        with signalled(0, lambda *_: put(live, [7]), fields), pytest.raises(replaycli.UsageError, match="handler"):
            put(live, [1])
        assert numbers_in(put(live, [2])) == [0, 2]


@pytest.mark.campaign
def test_an_exit_handler_can_close(tmp_path):
    program = (
        "import atexit, sys, replaycli; from tests.store.live.support import put; "
        "live = replaycli.create(sys.argv[1], 9); atexit.register(live.close); put(live, range(4))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.h5"], cwd=ROOT, check=True)
    assert finished_numbers(tmp_path / "a.h5") == [0, 1, 2, 3]


def test_an_add_that_waits_for_close_is_refused(tmp_path, monkeypatch):
    live, errors, write = put(replaycli.create(tmp_path / "a.h5", 9), range(3)), [], buffer.write_finished

    def add():
        with pytest.raises(replaycli.UsageError, match="closed") as error:
            put(live, [3])
        errors.append(error)

    actor = threading.Thread(target=add)
    monkeypatch.setattr(buffer, "write_finished", lambda *given: (actor.start(), write(*given))[1])
    live.close()
    actor.join()
    assert (len(errors), finished_numbers(live.path)) == (1, [0, 1, 2])


def meanwhile(monkeypatch, owner, name, action):
    """Do something once, just before the next call of a function."""
    function = getattr(owner, name)

    def first_call(*arguments):
        monkeypatch.setattr(owner, name, function)
        action()
        return function(*arguments)

    monkeypatch.setattr(owner, name, first_call)


def test_threads_that_share_a_sampler_get_whole_rows(tmp_path, monkeypatch):
    """A second thread must not move the sampler on between the first one's reading rows and its checking them."""
    live = put(replaycli.create(tmp_path / "a.h5", 4), range(4))
    sampler = replaycli.UniformSampler(live, seed=0)
    other = threading.Thread(target=sampler.sample, args=(1,))

    def overtake():
        put(live, range(4, 14))
        other.start()
        other.join(0.1)

    meanwhile(monkeypatch, sampler._population, "indices_of", overtake)
    batch = sampler.sample(8)
    other.join()
    assert numbers_in(batch) == batch["indices"].tolist()


@pytest.mark.parametrize("capacity", [4, None])
def test_an_update_that_races_the_writer_reaches_its_own_rows(tmp_path, monkeypatch, capacity):
    live = put(replaycli.create(tmp_path / "a.h5", capacity), range(4))
    sampler = replaycli.PrioritizedSampler(live, eps=0)
    meanwhile(monkeypatch, sampler._population, "prioritize", lambda: put(live, range(4, 12)))
    sampler.update([1], [0.25])
    assert live[:]["priorities"].tolist() == [0.25 if number == 1 else 1 for number in numbers_in(live)]


def test_a_read_of_several_steps_sees_one_moment(tmp_path, monkeypatch):
    live = put(replaycli.create(tmp_path / "a.h5", 20), range(20))
    follower = pickle.loads(pickle.dumps(live))
    meanwhile(monkeypatch, replaycli.Buffer, "_clipped", lambda: put(live, [20, 21]))
    assert numbers_in(follower.episode(2)) == [10, 11, 12, 13, 14]
    scanned = []
    for block in follower.blocks(rows=4):
        scanned += numbers_in(block)
        put(live, [100 + len(scanned)])
    assert scanned == list(range(2, 22))
    blocks = follower.blocks(rows=4)
    next(blocks)
    put(live, range(200, 205))
    with pytest.raises(replaycli.InputError, match="evicted"):
        next(blocks)


def test_where_stores_are_reordered_fences_stand_around_the_turn(tmp_path, monkeypatch):
    live = put(replaycli.create(tmp_path / "a.h5", 9), [0])
    follower, fence, seen = pickle.loads(pickle.dumps(live)), state.fence, []
    turn = buffer.contents_of(live).rings._record._turn
    for module in (state, rings):
        monkeypatch.setattr(module, "REORDERS", True)
        monkeypatch.setattr(module, "fence", lambda: seen.append(fence() or turn[0]))
    before = turn[0]
    put(live, [1])
    assert seen == [before, before + 1]
    assert numbers_in(follower) == [0, 1]
    # Two around the state, and one after the rows.
    assert len(seen) == 5


def test_a_closed_buffer_is_sampled_without_opening_its_file(tmp_path, monkeypatch):
    """A daemon thread that is inside HDF5 at exit hangs the process."""
    live = put(replaycli.create(tmp_path / "a.h5", 9), [3])
    sampler = replaycli.PrioritizedSampler(live)
    live.close()
    monkeypatch.delattr("replaycli.store.live.tracker.open_finished_or_live")
    assert numbers_in(sampler.sample(2)) == [3, 3]


def test_a_handler_saves_a_sampler_whose_update_waits_for_the_add(tmp_path, monkeypatch):
    live = put(replaycli.create(tmp_path / "a.h5", 9), range(2))
    sampler, saved, updating = replaycli.PrioritizedSampler(live, eps=0), [], threading.Event()
    learner = threading.Thread(target=sampler.update, args=([1], [5.0]))
    meanwhile(monkeypatch, sampler._population, "prioritize", updating.set)

    def handler(*_):
        learner.start()
        assert updating.wait(10) and sampler._lock.acquire(timeout=10)
        sampler._lock.release()
        saved.extend(sampler.state_dict()["priorities"])

    with signalled(0, handler, fields):
        put(live, [2])
    learner.join()
    assert (saved, live[:]["priorities"].tolist()) == ([1, 5], [1, 5, 1])


@pytest.mark.parametrize("rows", [1, 4])
def test_a_sampler_that_the_writer_overtakes_looks_again(tmp_path, monkeypatch, rows):
    live = replaycli.create(tmp_path / "a.h5", 4)
    sampler = replaycli.PrioritizedSampler(put(live, [0]), replace=False)
    put(live, range(1, 1 + rows))
    meanwhile(monkeypatch, sampler._population, "_gather_inputs", lambda: put(live, range(10, 14)))
    assert sorted(numbers_in(sampler.sample(4))) == [10, 11, 12, 13]
