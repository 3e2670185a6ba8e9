"""Text, names and the card in `inspect`, its lists, the pandas tables and a saved batch."""

import csv
import io
import json
import math

import numpy as np
import pytest

import replaycli
from replaycli.card_text import card_entries
from replaycli.expressions import Expression
from replaycli.spreadsheets import from_cell
from tests.described import NAMES, write_described
from tests.support import make_rows, run

ACTIONS = ["up"] * 20 + ["down"] * 10 + ["hold"] * 3
UNITS = ["north"] * 7 + ["=1+1"] * 12 + ["north"] * 5 + ["two\nlines, 12"] * 9
BOX = {"type": "Box", "dtype": "float32", "shape": [3], "low": [-math.inf] * 3, "high": [1.0, 2.5, math.inf]}
CARD = {"mine": [1], "ref_min_score": -10, "ref_max_score": 30, "observation_space": BOX, "env_id": "Plant-v0"}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 16)
    return write_described("a.h5", {"actions": ACTIONS, "unit": UNITS}, card=CARD)


def test_the_report_counts_labels_and_normalizes_returns():
    report = replaycli.inspect("a.h5")
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    actions, returns = report["fields"]["actions"], report["per_episode"]["total_reward"]
    assert (actions["labels"], actions["counts"], actions["mean"]) == (["down", "hold", "up"], [10, 3, 20], None)
    assert actions["commonest"][:2] == [{"label": "up", "count": 20}, {"label": "down", "count": 10}]
    assert report["fields"]["observations"]["names"] == list(NAMES)
    assert report["card"] == CARD | {"observation_space": BOX | {"low": [None] * 3, "high": [1.0, 2.5, None]}}
    expected = {key: 2.5 * (returns[key] + 10) for key in ("min", "max", "mean")}
    assert report["normalized_return"] == pytest.approx(expected | {"std": 2.5 * returns["std"], "non_finite": 0})


def test_the_screen():
    lines = [" ".join(line.split()) for line in run("inspect", "a.h5").stdout.splitlines()]
    assert lines[2:4] == ["env_id Plant-v0", "observation_space Box(-inf, [1, 2.5, inf], (3,), float32)"]
    assert {"actions text - - - -", 'actions 3 labels: "up" 60.6%, "down" 30.3%, "hold" 9.1%'} <= set(lines)
    (named,) = (line for line in lines if line.startswith("inlet temp"))
    assert float(named.split()[4]) == pytest.approx(make_rows()["observations"][:, 1].mean(), rel=1e-3)
    assert any(line.startswith("normalized return") for line in lines)


def test_spaces_and_specs_are_short():
    parts = [{"type": "Discrete", "n": 3, "start": 1}, {"type": "MultiDiscrete", "nvec": [2, 3], "start": [0, 0]}]
    card = {
        "env_spec": {"id": "A-v1", "max_episode_steps": 9, "kwargs": {"g": 2}, "additional_wrappers": [{"name": "W"}]},
        "observation_space": {"type": "Dict", "subspaces": {"a": {"type": "Tuple", "subspaces": parts}}},
        "action_space": {"type": "Graph"},
        "\x1b": "x" * 999,
    }
    *known, long = card_entries(card).items()
    assert dict(known) == {
        "env_spec": "A-v1(max_episode_steps=9, g=2) in W",
        "observation_space": "Dict(a=Tuple(Discrete(3, start=1), MultiDiscrete([2, 3])))",
        "action_space": '{"type": "Graph"}',
    }
    assert (long[0], len(long[1])) == (r"\x1b", 400)


@pytest.mark.parametrize(("size", "listed"), [(1000, True), (1001, False)])
def test_a_long_table_and_codes_without_labels(size, listed):
    rows = make_rows() | {"item": np.array([-1, size, size + 5, *range(30)])}
    write_described("b.h5", rows=rows, tables={"item": tuple(f"i{code}" for code in range(size))})
    report = replaycli.inspect("b.h5")
    item = report["fields"]["item"]
    assert (item["labels"] is not None, item["distinct"], len(item["commonest"])) == (listed, 30, 10)
    assert report["warnings"] == ["b.h5: item has codes without a label, 3 in all"]
    with replaycli.open("b.h5") as buffer:
        assert buffer.to_pandas(0, 4)["item"].tolist() == ["-1", str(size), str(size + 5), "i0"]


@pytest.mark.parametrize("jobs", [None, pytest.param(2, marks=pytest.mark.campaign)])
def test_shards_give_the_same_counts(jobs):
    if jobs:
        pytest.importorskip("distributed")
    write_described("cut", {"actions": ACTIONS, "unit": UNITS}, card=CARD, shard_size=10)
    found, whole = replaycli.inspect("cut", jobs=jobs), replaycli.inspect("a.h5")
    assert (found["fields"]["unit"], found["card"]) == (whole["fields"]["unit"], whole["card"])
    assert found["fields"]["observations"]["names"] == list(NAMES)


def test_lists_show_text_and_names():
    rows = list(csv.DictReader(io.StringIO(run("inspect", "a.h5", "--head", 33, "--csv").stdout)))
    assert ([from_cell(row["unit"]) for row in rows], rows[7]["unit"]) == (UNITS, "'=1+1")
    assert np.float32(rows[0]["observations[inlet temp]"]) == make_rows()["observations"][0, 1]
    (first,) = json.loads(run("inspect", "a.h5", "--head", 1, "--json").stdout)
    assert (first["actions"], first["observations.speed"]) == ("up", first["observations"][0])
    header, line = run("inspect", "a.h5", "--head", 1).stdout.splitlines()[:2]
    assert header.startswith('row  obs.speed  obs["inlet temp"]  obs["温度"]  act')
    assert line.index("up") == header.index("act") + 2


def test_episodes_show_the_text_that_their_rows_share():
    # `late` changes just where one block ends and the next begins.
    write_described("b.h5", {"unit": UNITS, "id": UNITS, "late": ["a"] * 16 + ["b"] * 17})
    lines = json.loads(run("inspect", "b.h5", "--episodes", "--json").stdout)
    units = ["north", "=1+1", "north", "two\nlines, 12"]
    assert [(line["id"], line["_id"], line["unit"]) for line in lines] == list(zip(range(4), units, units, strict=True))
    with replaycli.open("b.h5") as buffer:
        table = buffer.episodes()
    assert (table["unit"].tolist(), table["unit"].dtype, "late" in table) == (units, "category", False)


@pytest.mark.parametrize("flags", [[], ["--head", 1], ["--head", 1, "--csv"], ["--episodes"], ["--json"]])
def test_no_text_reaches_the_terminal_as_a_code(flags):
    nasty = "[red]x\x1b[2J\x9b\r\ud800"
    write_described("b.h5", {"unit": [nasty] * 33}, names=(nasty, "b", "c"), card={nasty: nasty})
    shown = run("inspect", "b.h5", *flags).stdout
    assert "[red]x" in shown
    assert shown.replace("\n", "").isprintable()


def test_every_pandas_heading_is_an_expression():
    names = ("speed", "inlet temp", "class", "it's", 'a "b"', "\\'\"", "\N{MICRO SIGN}m", "a\n", "max", "0")
    write_described("b.h5", {"actions": ACTIONS}, names=names, rows=make_rows(width=len(names)))
    with replaycli.open("b.h5") as buffer:
        frame, rows = buffer.to_pandas(), buffer.read()
        assert list(frame)[:2] == ["observations.speed", 'observations["inlet temp"]']
        for heading in list(frame)[: len(names)]:
            np.testing.assert_array_equal(Expression(heading, buffer.fields).evaluate(rows), frame[heading])
    assert frame["actions"].tolist() == ACTIONS
    np.testing.assert_array_equal(frame["actions"].cat.codes, rows["actions"])


def test_names_that_only_count_keep_the_old_headings():
    write_described("b.h5", names=("obs_0", "obs_1", "obs_2"))
    assert run("inspect", "b.h5", "--head", 1, "--csv").stdout.startswith("row,observations[0],")
    assert replaycli.sample("b.h5", batch_size=1).fields["observations"].names is None


def test_a_batch_takes_its_tables_along():
    written = replaycli.sample("a.h5", batch_size=9, seed=0, fields=["obs", "unit"])
    with np.load(written.path) as batch:
        labels, names = json.loads(batch["replaycli_fields"].item()).values()
        assert names == {"observations": list(NAMES)}
        assert [labels["unit"][code] for code in batch["unit"]] == [UNITS[row] for row in batch["indices"]]
    assert labels == {"unit": list(written.fields["unit"].labels)}
    with np.load(replaycli.sample("a.h5", "plain.npz", batch_size=9, fields=["obs"]).path) as batch:
        assert batch.files == ["observations", "indices"]
