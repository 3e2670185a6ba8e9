"""Each window against a plain loop, on finished buffers and on live ones as they change."""

from itertools import cycle, product

import numpy as np
import pytest

import replaycli
from replaycli import Episodes, FrameStack, NStep, Steps
from replaycli.sampling.combining import parse_window
from tests.sampling.reference import (
    PLAIN,
    WINDOWS,
    assert_draws_every_window,
    assert_frequencies,
    expected_windows,
    feed,
    random_rows,
)
from tests.support import assert_same_rows, make_rows, write_rows

ALL = {"seed": 0, "replace": False, "allow_short": True}
LIVE = {
    "ring": {"capacity": 23},
    "one row": {"capacity": 1},
    "episodes": {"capacity": 30, "evict": "episodes"},
    "two rings": {"capacity": 20, "partition_capacity": 9},
    "everything": {"capacity": 25, "partition_capacity": 6, "evict": "episodes", "admit": "actions > 0 or costs > 0"},
    "growing": {"capacity": None},
}


def rows_with_gaps(rng):
    """With gaps, seams and lost starts."""
    rows = random_rows(rng, 150)
    starts = np.append(True, (rows["terminals"] | rows["timeouts"])[:-1] | (rng.random(149) < 0.03))
    rows["episode_ids"] = np.cumsum(starts * rng.choice([1, 1, 1, 1, 2], 150))
    rows["episode_steps"] = (np.arange(150) - np.maximum.accumulate(starts * np.arange(150))).astype(np.int32)
    kept = rng.random(150) < 0.96
    return {name: values[kept] for name, values in rows.items()}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("block_rows", [16, 1, 1 << 16])
def test_finished_buffers(tmp_path, monkeypatch, block_rows, seed):
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", block_rows)
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", rows_with_gaps(np.random.default_rng(seed))))
    for window in WINDOWS:
        assert assert_draws_every_window(replaycli.UniformSampler(buffer, window=window, **ALL), window)


@pytest.mark.campaign
@pytest.mark.parametrize("environments", [0, 3])
@pytest.mark.parametrize("kind", LIVE)
def test_live_buffers_as_they_change(tmp_path, monkeypatch, kind, environments):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 1000)
    rng, found = np.random.default_rng(0), 0
    with replaycli.create(tmp_path / "a.h5", **LIVE[kind]) as live:
        kinds = (replaycli.UniformSampler, replaycli.PrioritizedSampler, replaycli.PartitionedSampler)
        pairs = [*product(kinds, PLAIN), *zip(cycle(kinds), WINDOWS[len(PLAIN) :])]
        samplers = [(make(live, window=window, **ALL), window) for make, window in pairs]
        for turn in range(24 if kind == "growing" else 50):
            feed(live, rng, environments=environments)
            if turn == 17:
                live.clear()
            # Samplers catch up after one change, or after the ring has turned over.
            for sampler, window in samplers:
                if (chance := rng.random()) < 0.12:
                    found += assert_draws_every_window(sampler, window)
                elif chance < 0.7:
                    assert sampler.num_windows <= len(live)
    assert found > 20


@pytest.mark.campaign
@pytest.mark.parametrize("block_rows", [7, 1, 1 << 16])
@pytest.mark.parametrize("options", [{}, {"evict": "episodes"}, {"partition_capacity": 50}], ids=str)
def test_terminals_inside_episodes_end_windows_alike_finished_and_live(tmp_path, monkeypatch, options, block_rows):
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", block_rows)
    rng = np.random.default_rng(4)
    rows = rows_with_gaps(rng)
    rows["terminals"] |= rng.random(len(rows["task"])) < 0.12
    with replaycli.open(path := write_rows(tmp_path / "a.h5", rows)) as finished:
        counts = [assert_draws_every_window(replaycli.UniformSampler(finished, window=w, **ALL), w) for w in WINDOWS]
    with replaycli.open(path, "a", capacity=len(rows["task"]), **options) as live:
        assert_same_rows(live[:], rows)
        samplers = [(replaycli.UniformSampler(live, window=window, **ALL), window) for window in WINDOWS]
        assert [assert_draws_every_window(*pair) for pair in samplers] == counts
        # Until most of the file's rows are evicted, one at a time and several at once.
        while live.serials.min() < 100:
            feed(live, rng)
            now = live[:]
            for sampler, window in samplers:
                assert sampler.num_windows == len(expected_windows(now, window))
        assert all(assert_draws_every_window(*pair) for pair in samplers)


def test_episodes_are_adjacent_once_the_rows_after_an_end_are_evicted(tmp_path):
    rows = make_rows((5, 3))
    rows["terminals"][2], rows["costs"] = True, np.isin(np.arange(8), [3, 4]).astype(float)
    rare = {name: values[3] for name, values in rows.items() if not name.startswith("episode_")}
    with replaycli.open(write_rows(tmp_path / "a.h5", rows), "a", capacity=9, partition_capacity=2) as live:
        sampler = replaycli.UniformSampler(live, window=Episodes(2))
        for expected in (0, 1):
            live.add(**rare)
            assert sampler.num_windows == replaycli.UniformSampler(live, window=Episodes(2)).num_windows == expected


@pytest.mark.sweep(1)
@pytest.mark.parametrize("window", [Steps(3), FrameStack(3), Episodes(2)], ids=repr)
def test_a_draw_is_uniform_over_windows_not_episodes(tmp_path, window):
    rows = rows_with_gaps(np.random.default_rng(1))
    sampler = replaycli.UniformSampler(replaycli.open(write_rows(tmp_path / "a.h5", rows)), seed=0, window=window)
    valid = np.isin(np.arange(len(rows["task"])), list(expected_windows(rows, window)))
    assert_frequencies(sampler.sample(30_000)["indices"], valid)


def test_a_ring_s_seam(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 10) as live:
        live.extend(**make_rows((9, 9)))
        sampler = replaycli.UniformSampler(live, window=Steps(4), **ALL)
        assert sorted(sampler.sample(99)["indices"]) == [9, 10, 11, 12, 13, 14]


def test_n_steps_stop_at_an_end_and_at_the_newest_row(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 5) as live:
        for step in range(7):
            live.add(observations=step, actions=0, rewards=1, next_observations=step + 1, terminals=step == 3)
        batch = replaycli.UniformSampler(live, window=NStep(3, gamma=0.5), **ALL).sample(5)
    batch = {name: values[batch["indices"].argsort()].tolist() for name, values in batch.items()}
    assert batch["rewards"] == [1.5, 1, 1.75, 1.5, 1]
    assert batch["discounts"] == [0.25, 0.5, 0.125, 0.25, 0.5]
    assert batch["next_observations"] == [4, 4, 7, 7, 7]
    assert batch["terminals"] == [True, True, False, False, False]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("window", PLAIN[1:], ids=repr)
def test_next_fields_go_with_their_partners(tmp_path, window, is_live):
    rng = np.random.default_rng(2)
    rows = random_rows(rng, 60)
    of_first = ["memory", "infos/h", "state/c", "context_next_x", "observations/at", "observations/next_waypoint"]
    of_last = ["next_memory", "infos/next_h", "next_state/c", "next_alone"]
    of_last += ["next_observations/at", "next_observations/next_waypoint"]
    rows = {name: values for name, values in rows.items() if "observations" not in name}
    live = replaycli.create(tmp_path / "a.h5", 99)
    live.extend(**rows, **{name: rng.normal(size=(60, 2)) for name in of_first + of_last})
    if not is_live:
        live.close()
    with live if is_live else replaycli.open(tmp_path / "a.h5") as buffer:
        rows, batch = buffer[:], replaycli.UniformSampler(buffer, window=window, **ALL).sample(99)
        alone = replaycli.UniformSampler(buffer, window=window, fields=["next_memory", "next_observations"], **ALL)
        assert np.array_equal(alone.sample(99)["next_memory"], batch["next_memory"])
    windows = expected_windows(rows, window)
    for place, drawn in enumerate(batch["indices"]):
        found = windows[drawn]
        if isinstance(window, Steps | NStep):
            found = range(drawn, found.stop)[: window.n if isinstance(window, NStep) else window.length]
        for name in of_first + of_last:
            got = batch[name][place]
            if isinstance(window, NStep):
                expected = rows[name][found[-1] if name in of_last else found[0]]
            elif isinstance(window, FrameStack):
                got, expected = got[-1] if "observations/" in name else got, rows[name][drawn]
            else:
                got, expected = (
                    got[batch["mask"][place]] if "mask" in batch else got,
                    rows[name][np.hstack(list(found))],
                )
            assert np.array_equal(got, expected), name


def test_a_window_longer_than_every_episode(tmp_path):
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", make_rows()))
    for window in (Steps(13), Episodes(5)):
        with pytest.raises(replaycli.SamplingError, match=type(window).__name__):
            replaycli.UniformSampler(buffer, window=window).sample(1)


@pytest.mark.parametrize("alpha", [None, 1])
def test_where_and_the_partition_follow_a_live_buffer(tmp_path, alpha):
    rng = np.random.default_rng(0)
    with replaycli.create(tmp_path / "a.h5", 15, partition_capacity=4) as live:
        sampler = replaycli.PartitionedSampler(live, where="obs[0] < 1", partition="rewards > 0", alpha=alpha, **ALL)
        for _ in range(80):
            feed(live, rng)
            rows = live[:]
            drawable = (rows["observations"][:, 0] < 1) & (rows["next_known"] | rows["terminals"])
            if drawable.any():
                batch = sampler.sample(99)
                assert sorted(batch["indices"]) == live.serials[drawable].tolist()
                assert (batch["in_partition"] == (batch["rewards"] > 0)).all()


def test_min_rows_counts_rows_not_windows(tmp_path):
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", make_rows()))
    assert [replaycli.UniformSampler(buffer, window=Episodes(), min_rows=n).ready for n in (33, 34)] == [True, False]


def test_windows_as_text():
    assert parse_window("steps:32") == Steps(32)
    assert parse_window("steps:8,pad,same=task") == Steps(8, pad=True, same="task")
    assert parse_window("nstep:3,gamma=0.9") == NStep(3, gamma=0.9)
    assert parse_window("frames:4") == parse_window("FrameStack:4") == FrameStack(4)
    assert parse_window("episodes:5,same=task") == Episodes(5, same="task")
    for text in ("", "steps", "steps:0", "steps:x", "rows:3", "frames:4,pad", "steps:3,pad=no", "nstep:3,gamma=2"):
        with pytest.raises(replaycli.UsageError):
            parse_window(text)
