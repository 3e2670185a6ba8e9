"""An edit leaves no file that contradicts itself: partitions, partners, statistics, marks and overflow."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import InputError, Reporter, StrictError
from replaycli.store import buffer as buffer_module
from tests.support import make_rows, run, write_rows


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 16)
    rows = make_rows((7, 12, 5, 9, 20, 3, 14, 10, 11, 9))
    for now, after in ("memory", "next_memory"), ("infos/x", "infos/next_x"):
        rows[now], rows[after] = (rows[name][:, :2] * 2 + 5 for name in ("observations", "next_observations"))
    write_rows("a.h5", rows)
    return rows


def edit(command, source="a.h5", output="out.h5", **options):
    """The output's rows, its metadata's values, and the reporter."""
    if isinstance(source, dict):
        source = write_rows("given.h5", source, force=True)
    options.setdefault("reporter", Reporter())
    with replaycli.open(getattr(replaycli, command)(source, output, force=True, **options).path) as buffer:
        return buffer.read(), buffer.metadata.values, options["reporter"]


def follow(message, file, output):
    """Run the command that a message ends with."""
    words = shlex.split(message.partition("replaycli ")[2].replace("FILE", file))
    assert run(*words, "-o", output, "--strict").exit_code == 0


def moves(was, now):
    return f"goes from {was.sum()} rows to {now.sum()}: {(now & ~was).sum()} in and {(was & ~now).sum()} out"


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("command", "options", "storage", "output"),
    [
        ("normalize", {}, {}, "out.h5"),
        ("normalize", {"shard_size": 30}, {}, "out"),
        ("noise", {"std": 3, "seed": 0}, {"shard_size": 30}, "out/"),
        ("set", {"assignments": ["obs = obs - 2", "next_obs = next_obs - 2"]}, {"shard_size": 30}, "out/"),
    ],
)
def test_a_moved_partition_gets_one_warning_with_the_counts(rows, command, options, storage, output):
    source = replaycli.set("a.h5", "p", partition="obs[0] > 3", **storage).path
    with pytest.raises(StrictError, match="the partition"):
        edit(command, source, output, reporter=Reporter(strict=True), **options)
    assert not Path(output).exists()
    made, _, said = edit(command, source, output, **options)
    (warning,) = said.warnings
    was = rows["observations"][:, 0] > 3
    assert moves(was, made["observations"][:, 0] > 3) in warning
    follow(warning, "p", "marked.h5")
    made, _, said = edit(command, "marked.h5", "kept", **options)
    assert np.array_equal(made["partition"], was) and not said.warnings


def test_rows_that_swap_sides_are_a_move(rows):
    _, _, said = edit("set", rows | {"costs": np.arange(100) % 2.0}, assignments="costs = 1 - costs")
    assert "goes from 50 rows to 50: 50 in and 50 out" in said.warnings[0]


def test_violations_are_watched_beside_another_partition(rows):
    made, _, said = edit("noise", replaycli.set("a.h5", partition="obs[0] > 1").path, std=0.01, fields="costs", seed=0)
    assert said.warnings == [f"the set of violations (`costs > 0`) {moves(rows['costs'] > 0, made['costs'] > 0)}"]


def test_a_merge_that_leaves_out_the_partition_field_moves_it(rows):
    marked = write_rows("b.h5", make_rows(seed=1) | {"partition": np.ones(33, bool)})
    made, _, said = edit("merge", ["a.h5", marked], common_fields=True)
    assert moves(np.append(rows["costs"] > 0, np.ones(33, bool)), made["costs"] > 0) in said.warnings[-1]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("set", {"partition": "rewards > 0"}),
        ("set", {"assignments": "partition = rewards > 0"}),
        ("set", {"assignments": "costs = obs[0] > 0"}),
        ("set", {"assignments": "costs = costs * 2"}),
        ("set", {"assignments": "costs = costs + 1", "partition": "costs > 0"}),
        ("set", {"drop": "costs"}),
        ("filter", {"where": "costs == 0"}),
        ("subsample", {"size": 10}),
        ("normalize", {"fields": "costs"}),
        ("noise", {"std": 1}),
    ],
)
def test_no_warning_where_the_partition_stays_or_is_set_on_purpose(command, options):
    assert not edit(command, **options)[2].warnings


@pytest.mark.parametrize(("now", "after"), [("memory", "next_memory"), ("infos/x", "infos/next_x")])
@pytest.mark.parametrize("side", [0, 1])
def test_partners_still_chain_after_normalize_and_linked_noise(rows, now, after, side):
    inside, named = np.diff(rows["episode_ids"]) == 0, (now, after)[side]
    scaled, values, _ = edit("normalize", fields=named)
    np.testing.assert_allclose(scaled[after], (rows[after] - rows[now].mean(0)) / rows[now].std(0), atol=1e-5)
    assert set(values) == {f"normalization/{now}/mean", f"normalization/{now}/std"}
    noised, _, _ = edit("noise", fields=named, std=1, linked=True, relative=True, rate=0.5, seed=0)
    for made in scaled, noised:
        assert np.array_equal(made[after][:-1][inside], made[now][1:][inside])
        assert not np.array_equal(made[after], rows[after])


def test_set_keeps_partners_together_or_warns(rows):
    assert "next_memory stays" in edit("set", assignments="memory = memory * 2")[2].warnings[0]
    assert "next_memory stays" in edit("set", assignments="memory = memory[:1]")[2].warnings[0]
    assert not edit("set", assignments=["memory = memory * 2", "next_memory = next_memory * 2"])[2].warnings
    assert not edit("set", assignments="memory = float64(memory)")[2].warnings
    assert rows.keys() - edit("set", drop="memory")[0].keys() == {"memory", "next_memory"}
    assert rows.keys() - edit("set", drop="next_memory")[0].keys() == {"next_memory"}
    renamed, _, said = edit("set", assignments="h = memory", drop="memory")
    assert "next_memory" in renamed and "next_memory stays" in said.warnings[0]
    assert not edit("set", assignments=["h = memory", "next_h = next_memory"], drop=["memory", "next_memory"])[
        2
    ].warnings


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("command", "options", "lost"),
    [
        ("set", {"assignments": "rewards = rewards - 1"}, "rewards"),
        ("set", {"assignments": "next_memory = next_memory * 2"}, "memory"),
        ("set", {"drop": "memory"}, "memory"),
        ("noise", {"fields": "rewards", "uniform": 9, "mode": "replace"}, "rewards"),
        ("noise", {"fields": "rewards", "std": 0.1}, None),
        ("set", {"assignments": ["rewards = float16(rewards)", "x = memory * 2"]}, None),
    ],
)
def test_statistics_stay_only_while_they_are_true(command, options, lost):
    _, stored, _ = edit("normalize", output="n.h5", fields=["rewards", "memory"])
    _, values, said = edit(command, "n.h5", **options)
    places = {key: key.replace(f"normalization/{lost}/", f"former_scales/{lost}/") for key in stored}
    assert set(values) == set(places.values())
    assert all(np.array_equal(values[place], stored[key]) for key, place in places.items())
    assert bool(said.warnings) == (lost is not None and "drop" not in options)


def test_only_rows_that_change_are_marked_as_corrupted(rows):
    rows |= {"pixels": np.full((100, 2), 9, np.uint8), "gap": np.full(100, np.nan)}
    for name in "pixels", "gap":
        made, _, said = edit("noise", rows, fields=name, std=0.05, rate=0.5, seed=0)
        assert not made["corrupted"].any() and f"changes no value of {name}" in said.warnings[0]
    made, _, said = edit("noise", rows, fields="pixels", std=0.4, rate=0.5, seed=0)
    assert np.array_equal(made["corrupted"], (made["pixels"] != 9).any(axis=1))
    assert 0 < made["corrupted"].sum() < 50 and not said.warnings
    assert not edit("noise", std=0)[2].warnings and not edit("noise", std=1, rate=0)[2].warnings


def test_fillers_get_no_noise_and_are_not_measured(rows):
    known = np.arange(100) % 2 == 0
    rows |= {"level": np.where(known, 100 + np.arange(100) % 4, 0), "level_known": known}
    assert edit("normalize", rows, fields="level")[1]["normalization/level/mean"] == 101
    assert np.array_equal(edit("noise", rows, fields="level", std=0, mean=1)[0]["level"], rows["level"] + known)


@pytest.mark.parametrize("dtype", [int, float])
def test_real_values_beside_a_user_s_own_flag_are_no_fillers(rows, dtype):
    rows |= {"goal": np.arange(1, 101, dtype=dtype), "goal_known": np.arange(100) < 5}
    assert edit("normalize", rows, fields="goal")[1]["normalization/goal/mean"] == 50.5
    assert np.array_equal(edit("noise", rows, fields="goal", std=0, mean=1)[0]["goal"], rows["goal"] + 1)
    floats = write_rows("floats.h5", rows | {"goal": np.zeros(100)})
    assert np.array_equal(edit("merge", ["given.h5", floats])[0]["goal"][:100], rows["goal"])


@pytest.mark.parametrize(
    ("command", "options", "warned"),
    [
        ("filter", {"where": "lives < 3"}, True),
        ("filter", {"where": "lives > 1"}, False),
        ("filter", {"where": "lives < 3 and lives_known"}, False),
        ("set", {"assignments": ["bonus = 2", "rewards = lives + bonus"]}, True),
        ("set", {"assignments": "rewards = lives"}, True),
        ("set", {"assignments": "rewards = where(lives_known, lives, 3)"}, False),
    ],
)
def test_taking_fillers_for_zeros_gets_a_warning(rows, command, options, warned):
    known = np.arange(100) >= 30
    warnings = edit(command, rows | {"lives": 2 * known, "lives_known": known}, **options)[2].warnings
    assert ["lives as 0 in 30 rows" in one for one in warnings] == [True] * warned


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_spread_within_rounding_counts_as_none(rows, dtype):
    steps = (np.arange(100) % 2)[:, None] * np.finfo(dtype).eps * np.array([1, 3, 8])
    rows["observations"] = rows["next_observations"] = (1 + steps).astype(dtype)
    std = edit("normalize", rows)[1]["normalization/observations/std"]
    assert std[0] == std[1] == 1 and std[2] == pytest.approx(4 * np.finfo(dtype).eps, rel=0.2, abs=0)


def test_normalize_never_overflows_in_silence(rows):
    rows["observations"] = (rows["observations"] / 1000).astype(np.float16)
    rows["next_observations"] = rows["observations"].copy()
    rows["next_observations"][40] = 1000
    with pytest.raises(InputError, match="in row 40, which its float16 can't hold") as refusal:
        edit("normalize", rows)
    follow(str(refusal.value), "given.h5", "wide.h5")
    made, _, said = edit("normalize", "wide.h5")
    assert np.isfinite(made["next_observations"]).all()
    assert "10,000 standard deviations from the mean in 1 row" in said.warnings[0]
    with pytest.raises(InputError, match="spread of rewards overflows"):
        edit("normalize", rows | {"rewards": rows["rewards"] * 1e200}, fields="rewards")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8, np.int64])
def test_noise_stops_at_the_limits_and_says_so(rows, dtype):
    floats = np.dtype(dtype).kind == "f"
    most = (np.finfo if floats else np.iinfo)(dtype).max
    rows["x"] = np.array([most] * 7 + [0] * 93, dtype)
    made, _, said = edit("noise", rows, fields="x", std=0, mean=float(most) / 2)
    assert (made["x"][:7] == most).all()
    assert any("7 values of x would overflow" in text for text in (said.warnings if floats else said.notes))


def test_a_cast_that_cannot_hold_a_value_warns(rows):
    rows["n"] = np.arange(100) * 3
    assert "can't hold 14 values" in edit("set", rows, assignments="n = uint8(n)")[2].warnings[0]
    assert not edit("set", rows, assignments=["m = uint8(clip(n, 0, 255))", "k = uint8(n / 297 * 255.9)"])[2].warnings


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "words",
    [
        ["set", "rewards = rewards - mean(rewards)"],
        ["set", "--partition", "rewards > mean(rewards)"],
        ["heatmap", "--value", "rewards - mean(rewards)"],
        ["plot", "--kind", "fields", "--field", "rewards - mean(rewards)"],
        ["filter", "--where", "rewards >= max(rewards)"],
        ["filter", "--episodes-where", "length >= mean(length)"],
        ["sample", "--batch-size", 2, "--where", "rewards >= min(rewards)"],
        ["sample", "--batch-size", 2, "--partition", "any(terminals)"],
    ],
)
def test_reducing_a_single_value_warns(words):
    result = run(words[0], "a.h5", *words[1:])
    assert result.exit_code == 0 and result.stderr.count("reduces a single value") == 1


def test_inspect_gives_the_number_to_write_in():
    mean = json.loads(run("inspect", "a.h5", "--json").stdout)["fields"]["rewards"]["mean"]
    made, _, said = edit("set", assignments=f"rewards = rewards - {mean}")
    assert made["rewards"].mean() == pytest.approx(0) and made["rewards"].any() and not said.warnings
