"""Parts, ragged values and absent agents in `inspect`, `plot` and the episode table."""

import json

import numpy as np
import pytest

import replaycli
from replaycli.plots import figures
from replaycli.store import buffer
from tests.described import write_described
from tests.support import make_rows, run, write_rows

RANDOM = np.random.default_rng(0)
ROWS = make_rows() | {"reward_parts": RANDOM.normal(size=(33, 2)), "cost_parts": RANDOM.integers(-1, 3, (33, 2))}
ROWS |= {"rewards": ROWS["reward_parts"].sum(axis=1), "costs": ROWS["cost_parts"].clip(0).sum(axis=1)}
NAMED = {"reward_parts": ("agent_0", "agent_1"), "cost_parts": ("speed", "energy")}
RETURNS = np.add.reduceat(ROWS["reward_parts"], [0, 7, 19, 24])
LENGTHS = RANDOM.integers(0, 4, 33)
REAL = np.arange(3) < LENGTHS[:, None]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 8)
    monkeypatch.setattr(figures, "render", lambda *_: b"")
    write_described("a.h5", rows=ROWS, named=NAMED)


def words_of(*arguments):
    return [line.split() for line in run("inspect", *arguments).stdout.splitlines()]


def test_parts_are_summarised():
    report = replaycli.inspect("a.h5")
    assert report["part_violations"] == (ROWS["cost_parts"] > 0).sum(axis=0).tolist()
    assert report["per_episode"]["total_reward_parts"]["per_dimension"]["mean"] == pytest.approx(RETURNS.mean(axis=0))
    lines = words_of("a.h5")
    in_rows, in_episodes = (line for line in lines if line[:1] == ["agent_1"])
    assert float(in_rows[2]) == pytest.approx(ROWS["reward_parts"][:, 1].max(), rel=1e-3)
    assert float(in_episodes[2]) == pytest.approx(RETURNS[:, 1].max(), rel=1e-3)
    assert ["by", "part", "speed", str(report["part_violations"][0])] in [line[:4] for line in lines]


def test_parts_without_names_or_with_more_axes():
    write_rows("b.h5", ROWS | {"cost_parts": np.ones((33, 2, 2)), "reward_parts": np.ones((33, 1))})
    assert replaycli.inspect("b.h5")["part_violations"] == [33] * 4
    assert ["[1,", "0]", "5", "12", "8.25"] in [line[:5] for line in words_of("b.h5")]
    assert "total_cost_parts[1][0]" in run("inspect", "b.h5", "--episodes").stdout


def test_files_with_other_parts_are_compared():
    write_described("b.h5", rows=ROWS, named=NAMED | {"reward_parts": ("agent_0", "red")})
    write_rows("c.h5", make_rows())
    lines = words_of("c.h5", "a.h5", "b.h5")
    start = next(place for place, line in enumerate(lines) if line[:2] == ["return", "mean"])
    assert [(line[0], line.count("-")) for line in lines[start + 1 : start + 4]] == [
        ("agent_0", 1),
        ("agent_1", 2),
        ("red", 2),
    ]
    assert replaycli.inspect("c.h5")["part_violations"] is None


def test_the_episode_table_has_the_parts():
    with replaycli.open("a.h5") as opened:
        np.testing.assert_allclose(opened.episodes()["total_reward_parts.agent_1"], RETURNS[:, 1])
    first = json.loads(run("inspect", "a.h5", "--episodes", "--json").stdout)[0]
    assert first["total_reward_parts"][1] == first["total_reward_parts.agent_1"] == pytest.approx(RETURNS[0, 1])
    assert "total_reward_parts[agent_0]," in run("inspect", "a.h5", "--episodes", "--csv").stdout
    assert "total_cost_parts.energy" in run("inspect", "a.h5", "--episodes").stdout
    best = replaycli.filter("a.h5", episodes_where=f"total_reward_parts.agent_0 > {np.sort(RETURNS[:, 0])[-2:].mean()}")
    assert best.rows == (7, 12, 5, 9)[RETURNS[:, 0].argmax()]


def test_plots_name_parts_and_read_them_only_if_asked(monkeypatch):
    drawn = replaycli.plot("a.h5", kind="fields", fields=["reward_parts", "cost_parts.speed * 2"])
    assert list(drawn.histograms) == ["reward_parts.agent_0", "reward_parts.agent_1", "cost_parts.speed * 2"]
    asked, read = set(), buffer.Buffer.read
    monkeypatch.setattr(buffer.Buffer, "read", lambda *own, fields: asked.update(fields) or read(*own, fields=fields))
    for kind in ("returns", "cost-return"):
        replaycli.plot("a.h5", kind=kind)
    assert "rewards" in asked and not asked & set(NAMED)


@pytest.mark.parametrize(
    ("shape", "dtype", "shown"), [((3, 2), "float32", "<=3x2"), ((3, 40), "uint8", "<=3x40"), ((3,), "int64", "<=3")]
)
def test_padding_is_not_counted(shape, dtype, shown):
    things = np.random.default_rng(1).integers(1, 9, (33, *shape)).astype(dtype)
    things[~REAL] = 0
    write_rows("b.h5", make_rows() | {"things": things, "lengths/things": LENGTHS})
    field, real = replaycli.inspect("b.h5")["fields"]["things"], things[REAL].astype(float)
    assert [field[key] for key in ("min", "mean", "std")] == pytest.approx([real.min(), real.mean(), real.std()])
    assert (field["non_finite"], field["fillers"]) == (0, things.size - real.size)
    assert field["ragged"] == {"axis": 0, "lengths": "lengths/things"}
    assert ["things", dtype, shown] in [line[:3] for line in words_of("b.h5")]
    histograms = replaycli.plot("b.h5", kind="fields", fields=["things"]).histograms.values()
    assert sum(counts.sum() for counts, _ in histograms) == real.size
    assert min(edges[0] for _, edges in histograms) > 0


def test_each_agent_has_its_own_length_and_a_real_nan_still_counts():
    lengths = np.stack([LENGTHS, np.zeros(33, int)], axis=1)
    things = np.stack([REAL * 2.0, REAL * 0.0], axis=1)
    things[LENGTHS.argmax(), 0, 0] = np.nan
    write_rows("b.h5", make_rows() | {"things": things, "lengths/things": lengths})
    dimensions = replaycli.inspect("b.h5")["fields"]["things"]["per_dimension"]
    assert (dimensions["mean"], dimensions["non_finite"]) == ([2, 2, 2, None, None, None], [1, 0, 0, 0, 0, 0])
    assert "float64 2x<=3" in run("inspect", "b.h5").stdout


def test_ragged_text():
    write_described("b.h5", {"items": np.where(REAL, "key", "cup")}, rows=make_rows() | {"lengths/items": LENGTHS})
    assert '1 label: "key" 100%' in run("inspect", "b.h5").stdout


def test_an_absent_agent_is_left_out_but_placeholders_count():
    known = LENGTHS > 0
    rows = make_rows() | {"actions/red": known * 3, "pose": known[:, None] * [2.0, 4.0], "level": known * 3}
    rows |= {"goal": np.where(known, 1.0, 5.0), "next_observations": rows["next_observations"] * known[:, None]}
    rows |= dict.fromkeys(("actions_red_known", "pose_known", "level_known", "goal_known", "next_known"), known)
    rows["next_pose"] = rows["pose"]
    del rows["actions"]
    fields = replaycli.inspect(write_rows("b.h5", rows))["fields"]
    assert [fields[name]["mean"] for name in ("actions/red", "pose", "next_pose", "level")] == [3, 3, 3, 3]
    assert fields["pose"]["fillers"] == 2 * (~known).sum()
    for name in ("goal", "next_observations"):
        assert fields[name]["mean"] == pytest.approx(rows[name].mean())


def test_alike_agents_are_absent_one_by_one():
    write_rows("b.h5", make_rows() | {"actions": REAL[:, :, None] * [2.0, 4.0], "actions_known": REAL})
    field = replaycli.inspect("b.h5")["fields"]["actions"]
    assert (field["per_dimension"]["mean"], field["fillers"]) == ([2, 4] * 3, 2 * (~REAL).sum())


@pytest.mark.parametrize("marks", [{"lengths/things": LENGTHS}, {"things_known": REAL}])
def test_pictures_leave_out_the_fillers_in_a_piece_of_a_field(marks):
    write_rows("b.h5", make_rows() | {"things": REAL * 2.0, **marks})
    drawn = replaycli.plot("b.h5", kind="fields", fields=["things[1:][0]", "sum(things)"])
    assert [counts.sum() for counts, _ in drawn.histograms.values()] == [REAL[:, 1].sum(), 33]
    early = ROWS["episode_steps"] < 6
    mapped = replaycli.heatmap("b.h5", x="things[0]", value="things[1]", where="episode_steps < 6")
    assert (mapped.counts.sum(), mapped.x_edges.tolist()) == ((REAL[:, 1] & early).sum(), [1.5, 2.5])
    assert f"left out {(~REAL[:, 1] & early).sum()} rows, where things[0] or" in mapped.notes[0]
    with pytest.raises(replaycli.InputError, match="padding or absent in every row"):
        replaycli.heatmap("b.h5", x="things[2]", where="things[2] == 0")


def test_a_partition_by_one_part():
    rule, speeding = "cost_parts.speed > 0", ROWS["cost_parts"][:, 0] > 0
    assert speeding.sum() < (ROWS["costs"] > 0).sum()
    replaycli.set("a.h5", "b.h5", partition=rule)
    assert replaycli.inspect("b.h5")["partition"] == {"rule": rule, "rows": speeding.sum()}
    assert replaycli.heatmap("b.h5", by_partition=True).panels[1].rows == speeding.sum()
    for path, options in (("a.h5", {"partition": rule}), ("b.h5", {})):
        with replaycli.open(path) as opened:
            batch = replaycli.PartitionedSampler(opened, fraction=0.25, seed=0, **options).sample(40)
        assert (batch["cost_parts"][:, 0] > 0).tolist() == batch["in_partition"].tolist()
        assert batch["in_partition"].sum() == 10
    kept = replaycli.subsample("b.h5", size=8, strategy="partitioned", partition_fraction=0.75, seed=0)
    with replaycli.open(kept.path) as opened:
        assert (opened.read()["cost_parts"][:, 0] > 0).sum() == 6


def test_a_live_ring_for_one_part():
    with replaycli.create("live.h5", 20, partition="cost_parts[0] > 0", partition_capacity=18) as live:
        live.extend(**ROWS)
        assert live.partition_rows == min((ROWS["cost_parts"][:, 0] > 0).sum(), 18)
