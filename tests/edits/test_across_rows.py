"""The functions that look beyond one row give what a plain loop gives, however the rows are cut."""

import pickle

import numpy as np
import pytest

import replaycli
from replaycli import ExpressionError, Field
from replaycli.quantiles import quantile
from tests.edits.support import edit, edit_in_full, read
from tests.support import assert_same_rows, make_rows, run

pytestmark = pytest.mark.usefixtures("rows")


def to_go(values, gamma=1):
    found, total = [], 0
    for value in values[::-1]:
        found.append(total := value + gamma * total)
    return np.array(found[::-1])


def previous(values):
    return np.concatenate([values[:1], values[:-1]])


def following(values):
    return np.concatenate([values[1:], values[-1:]])


LOOPS = {
    "to_go(x)": to_go,
    "to_go(x, 0.9)": lambda x: to_go(x, 0.9),
    "to_go(x, 0)": lambda x: x,
    "so_far(x)": lambda x: x.cumsum(0),
    "product_so_far(x)": lambda x: x.cumprod(0),
    "previous(x)": previous,
    "following(x)": following,
    "previous(x, 7)": lambda x: np.concatenate([x[:1] * 0 + 7, x[:-1]]),
    "following(x, -x)": lambda x: np.concatenate([x[1:], -x[-1:]]),
    "episode_sum(x)": lambda x: x.sum(0),
    "episode_product(x)": lambda x: x.prod(0),
    "episode_mean(x)": lambda x: x.mean(0),
    "episode_min(x)": lambda x: x.min(0),
    "episode_max(x)": lambda x: x.max(0),
    "episode_any(x > 1.3)": lambda x: (x > 1.3).any(0),
    "episode_all(x > 0.6)": lambda x: (x > 0.6).all(0),
    "episode_first(x)": lambda x: x[0],
    "episode_last(x)": lambda x: x[-1],
    "so_far(x > 1)": lambda x: (x > 1).cumsum(0),
    "x / length": lambda x: x / len(x),
    "so_far(to_go(previous(previous(x)), 0.5))": lambda x: to_go(previous(previous(x)), 0.5).cumsum(0),
    "to_go(following(so_far(x)) - episode_mean(x))": lambda x: to_go(following(x.cumsum(0)) - x.mean(0)),
}


def random_rows(seed):
    """Episodes of one row, of less than a block, and of several."""
    rng = np.random.default_rng(seed)
    rows = make_rows(rng.choice([1, 2, 7, 31, 32, 33, 64, 150], rng.integers(1, 9)), seed=seed)
    return rows | {"x": rng.uniform(0.5, 1.5, (len(rows["actions"]), *[(), (3,), (2, 2)][seed % 3]))}


def by_episode(loop, rows, name="x"):
    parts = np.split(rows[name], np.flatnonzero(np.diff(rows["episode_ids"])) + 1)
    return np.concatenate([np.broadcast_to(loop(part), part.shape) for part in parts])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", range(12))
def test_each_function_gives_what_a_loop_gives(seed):
    rows = random_rows(seed)
    assignments = [f"y{number} = {text}" for number, text in enumerate(LOOPS)]
    found, _, reporter = edit_in_full("set", rows, assignments=assignments)
    for number, (text, loop) in enumerate(LOOPS.items()):
        np.testing.assert_allclose(found[f"y{number}"], by_episode(loop, rows), rtol=1e-12, atol=1e-9, err_msg=text)
    assert not reporter.warnings


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(6))
def test_shards_give_the_very_same_values(seed):
    assignments = ["a = to_go(x, 0.99)", "b = so_far(a - dataset_mean(a))", "c = episode_mean(following(b))"]
    expected = edit("set", random_rows(seed), assignments=assignments)
    replaycli.convert("given.h5", "shards", shard_size=20)
    assert_same_rows(read(replaycli.set("shards", "out/", assignments=assignments).path), expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("seed", range(9))
def test_the_dataset_s_statistics(seed):
    rows = random_rows(seed)
    rows["x"] = (rows["x"] - 1).round(seed).astype([np.float64, np.float32][seed % 2])
    rows["x"][1::5] = np.nan
    names = {"mean": (), "std": (), "min": (), "max": (), "quantile": (seed / 8,)}
    found = edit(
        "set", rows, assignments=[f"v_{n} = dataset_{n}(x, {', '.join(map(str, q))})" for n, q in names.items()]
    )
    for name, more in names.items():
        expected = getattr(np, f"nan{name}")(rows["x"].astype(float), *more, axis=0)
        np.testing.assert_allclose(found[f"v_{name}"], np.broadcast_to(expected, rows["x"].shape), 1e-6, 1e-12)


@pytest.mark.parametrize("size", [1, 5000])
def test_quantiles_are_exact_for_any_magnitudes(size):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(41, size)) * 10.0 ** rng.integers(-30, 30, (41, size))).astype(np.float32)
    found = quantile(lambda: np.array_split(values, 2), Field.of(values), 0.25)
    np.testing.assert_array_equal(found, np.sort(values, axis=0)[10])
    assert np.isnan(quantile(lambda: [values * np.nan], Field.of(values), 0.25)).all()


@pytest.mark.usefixtures("large_blocks")
@pytest.mark.parametrize("gamma", [0.001, 0.9999])
def test_a_discount_is_stable_in_a_long_episode(gamma):
    rows = make_rows([70_000, 3], width=1)
    rows["rewards"] = np.append(np.ones(70_000), [np.inf, 1e300, np.nan]).astype(np.float64)
    found = edit("set", rows, assignments=f"y = to_go(rewards, {gamma})")["y"][:70_000]
    np.testing.assert_allclose(found, (1 - gamma ** np.arange(70_000, 0, -1)) / (1 - gamma), rtol=1e-11)


def test_types(rows):
    texts = ["task = 'go' if rewards > 0 else 'stop'", "before = previous(task, 'none')", "flat = concat(infos, row)"]
    kinds = {
        "to_go(obs)": "f4",
        "so_far(terminals)": "i8",
        "episode_mean(row)": "f8",
        "episode_max(episode_steps)": "i4",
    }
    found = edit("set", assignments=[*texts, *(f"y{n} = {text}" for n, text in enumerate(kinds))])
    assert [found[f"y{number}"].dtype for number in range(4)] == list(kinds.values())
    assert np.array_equal(found["flat"], np.column_stack([rows["infos/next_x"], rows["infos/x"], rows["row"]]))
    table = replaycli.open("out.h5").to_pandas(fields=["task", "before"])
    assert list(table.before[:8]) == ["none", *table.task[:6], "none"]
    with pytest.raises(ExpressionError, match="overflows"):
        edit("set", assignments="y = so_far(row + 4000000000000000000)")


def test_a_call_sees_the_assignments_before_it(rows):
    assignments = ["rewards = 2", "costs = to_go(rewards)", "rewards = to_go(rewards) - dataset_max(costs)"]
    found = edit("set", assignments=assignments, where="so_far(1) > 3")
    late = rows["episode_steps"] >= 3
    summed = by_episode(to_go, rows | {"x": np.where(late, 2, rows["rewards"])})
    np.testing.assert_allclose(found["costs"], np.where(late, summed, rows["costs"]))
    np.testing.assert_allclose(found["rewards"], np.where(late, summed - found["costs"].max(), rows["rewards"]))


def test_episode_names_in_a_row(rows):
    found = edit("set", assignments=["a = total_reward", "b = total_cost", "c = length", "d = terminated"])
    table = replaycli.open("a.h5").episodes().loc[rows["episode_ids"]]
    for name, column in zip("abcd", ["total_reward", "total_cost", "length", "terminated"], strict=True):
        np.testing.assert_allclose(found[name], table[column])
    assert (edit("set", rows | {"length": rows["row"]}, assignments="c = length")["c"] == rows["row"]).all()


@pytest.mark.parametrize(
    ("rule", "ids"),
    [
        ("id % 4 == 1", [1, 5, 9]),
        ("episode_max(row) < 30 and length > 5", [0, 1]),
        ("episode_any(row == 52) or episode_first(to_go(id)) == 12", [1, 4]),
        # Of the episodes, 10 rows is the mean length. Of the rows, 49.5 is the mean number.
        ("length > dataset_mean(length)", [1, 4, 6, 8]),
        ("episode_last(row) < dataset_mean(row)", [0, 1, 2, 3]),
    ],
)
def test_episodes_where(rule, ids):
    assert np.unique(edit("filter", episodes_where=rule)["episode_ids"]).tolist() == ids


def test_samplers_and_plots(rows):
    rule, wanted = "to_go(1) <= 2", by_episode(to_go, rows | {"x": np.ones(100)}) <= 2
    assert np.array_equal(edit("filter", where=rule)["row"], rows["row"][wanted])
    sampler = pickle.loads(pickle.dumps(replaycli.UniformSampler(replaycli.open("a.h5"), where=rule, replace=False)))
    assert sorted(sampler.sample(20)["row"]) == rows["row"][wanted].tolist()
    assert [one["rows"] for one in replaycli.inspect("a.h5", by=rule)["groups"]] == [80, 20]


@pytest.mark.campaign
def test_plots(rows):
    drawn = replaycli.heatmap("a.h5", x="to_go(1)", y="row - dataset_mean(row)", where="length > 10", by="terminated")
    assert [panel.counts.sum() for panel in drawn.panels] == [12, 45]
    counts, edges = replaycli.plot("a.h5", kind="fields", fields=["so_far(1)"]).histograms["so_far(1)"]
    assert (counts[0, 0], edges[0]) == (10, 0.5)


@pytest.mark.parametrize(
    ("kept", "text", "words"),
    [
        ("row != 3", "previous(row)", "1 gap"),
        ("row != 6", "to_go(row)", "1 episode with no end"),
        ("row != 99", "total_reward", "1 episode with no end"),
        ("row != 0 and row != 7", "so_far(row)", "2 episodes with no start"),
        ("row != 0", "to_go(row)", None),
        ("row != 6", "so_far(row) - dataset_mean(row)", None),
    ],
)
def test_a_fragment_gets_a_warning_where_it_matters(kept, text, words):
    replaycli.filter("a.h5", "cut.h5", where=kept)
    for command in (["set", f"y = {text}"], ["sample", "--batch-size", 1, "--where", f"{text} > 0"]):
        said = " ".join(run(command[0], "cut.h5", *command[1:]).stderr.split())
        assert said.count(f"cut.h5 has {words}, where") == bool(words) and ("warning" in said) == bool(words)


def test_refusals(rows):
    with pytest.raises(ExpressionError, match="marks them in a field"):
        edit("set", partition="total_cost > 0")
    with pytest.raises(ExpressionError, match="has a value for each row"):
        edit("filter", episodes_where="to_go(rewards) > 0")
    with pytest.raises(ExpressionError, match="live buffer are still to come"):
        replaycli.open("a.h5", "a", admit="to_go(rewards) > 0")
    with replaycli.open("a.h5", "a") as live, pytest.raises(ExpressionError, match="live buffer are still to come"):
        replaycli.UniformSampler(live, where="rewards > dataset_mean(rewards)")


def test_an_episode_s_total_equals_itself_inside_a_call():
    assert len(edit("filter", episodes_where="total_reward == episode_sum(rewards)")["row"]) == 100
    assert len({*edit("filter", episodes_where="total_reward == dataset_max(total_reward)")["episode_ids"]}) == 1


def test_episodes_where_warns_of_placeholders(rows):
    given = rows | {"next_known": ~rows["timeouts"]}
    assert (
        "placeholders" in edit_in_full("filter", given, episodes_where="episode_last(next_obs[0]) < 99")[2].warnings[0]
    )


def test_statistics_leave_out_padding(rows):
    lengths = rows["row"].astype(np.int32) % 3 + 1
    given = rows | {"x": np.where(np.arange(3) < lengths[:, None], 5, 0), "lengths/x": lengths}
    found = edit(
        "set", given, assignments=["a = dataset_mean(x)", "b = dataset_min(x[2])", "c = dataset_quantile(x, 0)"]
    )
    assert all((found[name] == 5).all() for name in "abc")


@pytest.mark.campaign
@pytest.mark.usefixtures("large_blocks")
def test_a_long_chain_of_assignments_ends(rows):
    found, expected = edit("set", assignments=["rewards = (previous(rewards) + following(rewards)) / 2"] * 25), rows
    for _ in range(25):
        expected = expected | {"rewards": by_episode(lambda x: (previous(x) + following(x)) / 2, expected, "rewards")}
    np.testing.assert_allclose(found["rewards"], expected["rewards"])
