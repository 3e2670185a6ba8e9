"""subsample, noise, filter, split, normalize and set."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import InputError, OutputError, Reporter, UsageError
from replaycli.edits import output
from replaycli.store import atomic
from replaycli.store import buffer as buffer_module
from tests.support import assert_same_rows, make_rows, write_rows

LENGTHS = (7, 12, 5, 9, 20, 3, 14, 10, 11, 9)


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = make_rows(LENGTHS) | {"row": np.arange(100), "priorities": np.arange(100.0)}
    write_rows("a.h5", rows)
    return rows


def read(path):
    with replaycli.open(path) as buffer:
        return buffer.read()


def edit(command, source="a.h5", **options):
    if isinstance(source, dict):
        source = write_rows("given.h5", source, force=True)
    return read(getattr(replaycli, command)(source, "out.h5", force=True, **options).path)


def taken(rows, places):
    return {name: values[places] for name, values in rows.items()}


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("subsample", {"size": 40, "seed": 1}),
        ("subsample", {"size": 4, "by": "episodes", "seed": 1}),
        ("subsample", {"size": 40, "strategy": "prioritized", "seed": 1}),
        ("noise", {"std": 1, "seed": 1, "linked": True, "rate": 0.5}),
        ("noise", {"uniform": 1, "seed": 1, "fields": ["rewards", "act"]}),
        ("filter", {"top": 0.5, "where": "rewards > 0"}),
        ("set", {"assignments": "x = obs[0] * 2"}),
    ],
)
def test_neither_the_block_size_nor_pickling_the_plan_changes_a_result(command, options, monkeypatch):
    expected, applied = edit(command, **options), output._applied
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 7)
    monkeypatch.setattr(output, "_applied", lambda plan, *rest: applied(pickle.loads(pickle.dumps(plan)), *rest))
    assert_same_rows(edit(command, **options), expected)


def test_subsamples_are_exact_ordered_and_nested(rows):
    small, large = edit("subsample", fraction=0.29, seed=3), edit("subsample", size=60, seed=3)
    assert (len(small["row"]), len(large["row"])) == (29, 60)
    assert set(small["row"]) < set(large["row"])
    assert_same_rows(large, taken(rows, np.unique(large["row"])))
    episodes = edit("subsample", size=3, by="episodes", seed=0)
    ids = np.unique(episodes["episode_ids"])
    assert len(ids) == 3
    assert_same_rows(episodes, taken(rows, np.isin(rows["episode_ids"], ids)))
    assert_same_rows(edit("subsample", size=101, reporter=(reporter := Reporter())), rows)
    assert "keeping them all" in reporter.warnings[0]


def test_subsample_by_partition(rows):
    violations = int(rows["costs"].sum())
    capped = edit("subsample", size=violations + 5, per_partition=True)
    assert (capped["costs"].sum(), len(capped["costs"])) == (violations, 2 * violations + 5)
    quota = edit("subsample", size=21, strategy="partitioned", partition_fraction=0.5)
    assert (quota["costs"].sum(), len(quota["costs"])) == (10, 21)


def test_a_prioritized_subsample_has_the_sampler_s_chances():
    rows = make_rows([3000]) | {"priorities": np.tile([0.0, 1.0, 9.0], 1000)}
    kept = edit("subsample", rows, size=900, strategy="prioritized", alpha=0.5, seed=0)["priorities"]
    with replaycli.open("given.h5") as buffer:
        drawn = replaycli.PrioritizedSampler(buffer, alpha=0.5, replace=False, seed=0).sample(900)["priorities"]
    assert len(kept) == np.count_nonzero(kept) == 900
    assert abs(np.mean(kept == 9) - np.mean(drawn == 9)) < 3 * np.sqrt(2 * 0.25 / 900)
    with pytest.raises(InputError, match="only 2,000"):
        edit("subsample", rows, size=2001, strategy="prioritized")


def test_noise_touches_only_the_observations():
    rows = make_rows([70_000])
    noised = edit("noise", rows, std=0.5, mean=2, seed=0)
    added = noised["observations"] - rows["observations"]
    assert (added.mean(), added.std()) == pytest.approx((2, 0.5), abs=4 * 0.5 / np.sqrt(added.size))
    assert len(np.unique(added, axis=0)) == len(added)
    assert_same_rows(noised | {"observations": rows["observations"]}, rows)


@pytest.mark.parametrize("rate", [None, 0.3])
def test_linked_noise_chains_and_keeps_placeholders(rows, rate):
    rows["next_known"] = ~rows["timeouts"]
    rows["next_observations"][rows["timeouts"]] = rows["observations"][rows["timeouts"]]
    noised = edit("noise", rows, std=1, linked=True, relative=True, rate=rate, seed=0)
    now, after, inside = noised["observations"], noised["next_observations"], np.diff(rows["episode_ids"]) == 0
    assert np.array_equal(after[:-1][inside], now[1:][inside])
    assert np.array_equal(after[rows["timeouts"]], now[rows["timeouts"]])
    changed = ((now != rows["observations"]) | (after != rows["next_observations"])).any(axis=1)
    assert np.array_equal(changed, noised.get("corrupted", np.ones(100, bool)))


def test_corruption_replaces_and_clips(rows):
    noised = edit("noise", uniform=30, fields="rewards", mode="replace", rate=0.3, clip=(-20, np.inf), seed=0)
    assert np.array_equal(noised["corrupted"], noised["rewards"] != rows["rewards"])
    assert noised["corrupted"].sum() == 30
    assert noised["rewards"].min() == -20
    assert 10 < noised["rewards"].max() <= 30


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64])
@pytest.mark.parametrize("shift", [2.6, -2.6, 1e30])
def test_integers_round_and_saturate(rows, dtype, shift):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 5, high - 5, high] * 25
    noised = edit("noise", rows | {"n": np.array(values, dtype)}, std=0, mean=shift, fields="n")["n"]
    assert noised.dtype == dtype
    assert noised.tolist() == [min(max(value + round(shift), low), high) for value in values]


def test_filter_by_episode_leaves_out_fragments(rows):
    rows = taken(rows, slice(1, None))
    ids = rows["episode_ids"]
    ranked = sorted(range(1, 10), key=lambda number: -rows["rewards"][ids == number].sum())
    assert_same_rows(edit("filter", rows, top=0.34), taken(rows, np.isin(ids, ranked[:3])))
    fitting = np.cumsum([LENGTHS[number] for number in ranked]) <= 93 // 2
    assert set(edit("filter", rows, top=0.5, top_by="rows")["episode_ids"]) == set(np.array(ranked)[fitting])
    assert set(edit("filter", rows, episodes_where="length < 8")["episode_ids"]) == {2, 5}


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("options", "unit", "count"),
    [({}, "episode_ids", 7), ({"by": "rows"}, "row", 70), ({"group": "task"}, "task", 3)],
)
@pytest.mark.parametrize("contiguous", [False, True])
def test_split_is_disjoint_and_complete(rows, options, unit, count, contiguous):
    rows["task"] = rows["episode_ids"] % 4
    parts = replaycli.split(write_rows("b.h5", rows), fraction=0.7, contiguous=contiguous, seed=2, **options)
    first, rest = (read(part.path) for part in parts)
    assert len(set(first[unit])) == count
    assert not set(first[unit]) & set(rest[unit])
    assert sorted([*first["row"], *rest["row"]]) == list(range(100))
    assert not contiguous or first[unit].max() < rest[unit].min()


@pytest.mark.parametrize("existing", [False, True])
def test_split_writes_both_or_neither(monkeypatch, existing):
    if existing:
        Path("x.h5").write_text("old")
    before, replace = sorted(Path().iterdir()), Path.replace

    def failing(path, target):
        if Path(target) == Path("y.h5").resolve():
            raise OSError(28, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(atomic.Path, "replace", failing)
    with pytest.raises(OutputError, match="no space"):
        replaycli.split("a.h5", "x.h5", "y.h5", fraction=0.5, force=True)
    assert sorted(Path().iterdir()) == before
    assert not existing or Path("x.h5").read_text() == "old"


def test_normalize_stores_and_lends_its_statistics(rows):
    states = rows["observations"].astype(float)
    mean, std = states.mean(axis=0), states.std(axis=0)
    own = replaycli.normalize("a.h5").path
    np.testing.assert_allclose(read(own)["next_observations"], (rows["next_observations"] - mean) / std, atol=1e-5)
    with replaycli.open(replaycli.normalize(own).path) as twice:
        np.testing.assert_allclose(twice.metadata.values["normalization/observations/mean"], mean, atol=1e-5)
    for lender in ("a.h5", own):
        assert_same_rows(edit("normalize", taken(rows, slice(7)), stats_from=lender), taken(read(own), slice(7)))


def test_set(rows):
    texts = ["rewards = rewards - 1", "costs = norm(obs[:2]) < 3", "act = 0", "n = uint8(row)", "n = n + 1"]
    expected = rows | {
        "rewards": rows["rewards"] - 1,
        "costs": (np.linalg.norm(rows["observations"][:, :2], axis=1) < 3).astype(float),
        "actions": np.zeros_like(rows["actions"]),
        "n": (rows["row"] + 1).astype(np.uint8),
    }
    expected.pop("row")
    assert_same_rows(edit("set", assignments=texts, drop="row", partition="n > 90"), expected)
    with replaycli.open(replaycli.noise("out.h5", std=1).path) as buffer:
        assert buffer.partition_rows == 10


@pytest.mark.parametrize(
    ("command", "options", "error", "words"),
    [
        ("filter", {"where": "rewards > 99"}, InputError, "--where `rewards > 99` matches no row"),
        ("filter", {"episodes_where": "length > 99"}, InputError, "--episodes-where `length > 99` matches none"),
        ("filter", {"where": "reward > 0"}, UsageError, "Fields: observations"),
        ("subsample", {"fraction": 0.001}, InputError, "would be empty"),
        ("split", {"fraction": 0.99}, InputError, "--rest would be empty"),
        ("split", {"fraction": 0.5, "group": "row"}, InputError, "within an episode in row 1,"),
        ("noise", {"std": 1, "fields": "terminals"}, UsageError, "flags or ids"),
        ("noise", {"std": 1, "fields": "episode_ids"}, UsageError, "flags or ids"),
        ("noise", {"std": 1, "uniform": 1}, UsageError, "either"),
        ("set", {"assignments": "priorities = -1"}, InputError, "not negative"),
        ("set", {"assignments": ["n = uint8(row)", "n = n * 3"]}, InputError, "258 in row 86"),
        ("set", {"drop": "actions"}, UsageError, "actions is missing"),
        ("set", {"assignments": "terminals = costs > 0"}, replaycli.StrictError, "middle of an episode"),
        ("set", {"assignments": "x = log(rewards)"}, replaycli.StrictError, "NaN or infinite"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(command, options, error, words):
    with pytest.raises(error, match=words):
        edit(command, reporter=Reporter(strict=True), **options)
    assert [path.name for path in Path().iterdir()] == ["a.h5"]
