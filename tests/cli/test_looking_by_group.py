"""`--by` in `inspect`, `heatmap` and `plot`, against files that hold only one group's rows."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import replaycli
from replaycli.plots import figures
from replaycli.store import buffer
from tests.described import write_described
from tests.support import make_rows, run, write_rows

LENGTHS = (7, 12, 5, 9, 3, 20)
ROWS = make_rows(LENGTHS)
IDS, STEPS = ROWS["episode_ids"], ROWS["episode_steps"]
TASKS = np.array(["push", "lift", "push", "=open", "lift", "push"])[IDS]
# The second episode changes at the edge of a block, and the last one changes and changes back.
ROWS["level"] = np.array([0.1, -2, np.nan, 0.1, -0.0, 0], np.float32)[IDS]
ROWS["level"][[16, 17, 18, 45]] = np.nan
MEMBERS = {
    "task": {name: name == TASKS for name in ("=open", "lift", "push")},
    "level": {name: ROWS["level"] == np.float32(name) for name in ("-2", "0", "0.1")}
    | {"nan": np.isnan(ROWS["level"])},
    "costs > 0": {"false": ROWS["costs"] == 0, "true": ROWS["costs"] > 0},
}
RENDER = figures.render


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 8)
    monkeypatch.setattr(figures, "render", lambda *_: b"")
    write_described("a.h5", {"task": TASKS}, rows=ROWS)


def apart(by):
    return [
        write_described(f"{place}.h5", rows={name: values[own] for name, values in ROWS.items()})
        for place, own in enumerate(MEMBERS[by].values())
    ]


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: one for key, item in items for inner, one in flat(item, f"{path}.{key}").items()}


def names_of(source, by):
    return [own["group"] for own in replaycli.inspect(source, by=by)["groups"]]


@pytest.mark.parametrize("by", MEMBERS)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_group_is_inspected_as_a_file_of_its_rows(by, sharded):
    source = replaycli.convert("a.h5", "shards", shard_size=15).written.path if sharded else "a.h5"
    found, expected = replaycli.inspect(source, by=by), replaycli.inspect(apart(by))
    assert [own["group"] for own in found["groups"]] == list(MEMBERS[by])
    assert (found["by"], found["coverage"]) == (by, expected["coverage"])
    for group, file in zip(found["groups"], expected["files"], strict=True):
        wanted = flat({key: value for key, value in file.items() if key not in ("file", "bytes", "history")})
        assert {key: value for key, value in flat(group).items() if key in wanted} == pytest.approx(wanted)
    assert any("changes within some episodes" in note for note in found["notes"]) == (by != "task")


@pytest.mark.parametrize("by", MEMBERS)
def test_a_group_is_drawn_as_a_file_of_its_rows(by):
    paths, options = apart(by), {"by_partition": True, "value": "rewards", "bins": 4}
    found, expected = replaycli.heatmap("a.h5", by=by, **options), replaycli.heatmap(paths, **options)
    assert [panel.group for panel in found.panels[::2]] == list(MEMBERS[by])
    for one, other in zip(found.panels, expected.panels, strict=True):
        np.testing.assert_array_equal(one.counts, other.counts)
        np.testing.assert_allclose(one.means, other.means)
    for kind in ("returns", "fields", "cost-return"):
        found, expected = replaycli.plot("a.h5", by=by, kind=kind), replaycli.plot(paths, kind=kind)
        assert (found.groups, found.files) == (list(MEMBERS[by]), ["a.h5"] * len(paths))
        assert found.histograms.keys() == expected.histograms.keys()
        for name, (counts, edges) in expected.histograms.items():
            np.testing.assert_array_equal(found.histograms[name][0], counts)
            np.testing.assert_allclose(found.histograms[name][1], edges)
        for one, other in zip(found.points, expected.points, strict=True):
            np.testing.assert_allclose(one, other)


def test_slices_are_of_the_whole_file():
    panels = replaycli.heatmap("a.h5", by="task", slices=2).panels
    assert [panel.rows for panel in panels] == [
        half.sum() for own in MEMBERS["task"].values() for half in np.split(own, 2)
    ]


def test_a_change_at_the_edge_of_a_block_is_noticed():
    write_rows("b.h5", ROWS | {"late": np.arange(len(IDS)) >= 8, "gap": np.where(IDS == 1, np.nan, 0)})
    assert replaycli.inspect("b.h5", by="late")["notes"]
    assert not replaycli.inspect("b.h5", by="gap")["notes"]
    with pytest.raises(replaycli.InputError, match="no complete episode in any group of b"):
        replaycli.plot("b.h5", by="episode_steps > 0")


def test_the_screen_and_the_json():
    lines = [line.split() for line in run("inspect", "a.h5", "--by", "task").stdout.splitlines()]
    assert lines[:2] == [["task", "=open", "lift", "push"], ["rows", "9", "15", "32"]]
    groups = json.loads(run("inspect", "a.h5", "--by", "level", "--json").stdout)["groups"]
    assert [own["value"] for own in groups] == [-2, 0, pytest.approx(0.1), None]


def test_values_that_are_easily_confused():
    known = IDS != 1
    rows = ROWS | {"big": 2**62 + IDS % 2, "slot": IDS % 2 * known, "slot_known": known, "kind": IDS % 3}
    write_described("b.h5", rows=rows, tables={"kind": ("", "2")})
    assert names_of("b.h5", "big") == [str(2**62), str(2**62 + 1)]
    assert names_of("b.h5", "kind") == ["", "2", "(code 2)"]
    assert names_of("b.h5", "1") == ["1"]
    found = replaycli.inspect("b.h5", by="slot")["groups"]
    assert [(own["group"], own["rows"]) for own in found] == [("0", 15), ("1", 29), ("(absent)", 12)]


def test_several_files_have_their_own_groups():
    write_described("b.h5", {"task": np.where(IDS < 2, "wipe", "lift")}, rows=ROWS)
    write_described("c.h5", rows={name: values[:0] for name, values in ROWS.items()} | {"task": IDS[:0]})
    drawn = replaycli.plot(["a.h5", "c.h5", "b.h5"], by="task")
    assert (drawn.files, drawn.groups) == (["a.h5"] * 3 + ["b.h5"] * 2, ["=open", "lift", "push", "lift", "wipe"])
    assert drawn.warnings == ("nothing to group in c.h5: there are no rows",)
    assert "b.h5: wipe" in run("inspect", "a.h5", "b.h5", "--by", "task").stdout
    assert names_of([["a.h5", "b.h5"]], "task") == ["=open", "lift", "push", "wipe"]
    mapped = replaycli.heatmap(["a.h5", "b.h5"], by="task", where="episode_ids == 0")
    assert mapped.csv.read_text().startswith("x,y,count,file,group\n")
    with pytest.raises(replaycli.ExpressionError, match=r"^d\.h5: "):
        replaycli.inspect(["a.h5", write_rows("d.h5", ROWS)], by="task")


def test_the_csv_of_a_map_can_be_replaced():
    for by, names in (("level", ["-2", "0", "0.1", "nan"]), ("task", ["'=open", "lift", "push"])):
        assert run("heatmap", "a.h5", "--by", by, "--bins", 1).exit_code == 0
        lines = list(csv.DictReader(io.StringIO(Path("a.heatmap.csv").read_text())))
        assert [line["group"] for line in lines] == names
        assert [int(line["count"]) for line in lines] == [own.sum() for own in MEMBERS[by].values()]


def test_where_chooses_the_groups():
    drawn = replaycli.heatmap("a.h5", by="task", where="task != 'push'", diff=True)
    assert [(panel.group, panel.rows) for panel in drawn.panels] == [("=open", 9), ("lift", 15)]
    with pytest.raises(replaycli.UsageError, match="--by task makes 3 groups"):
        replaycli.heatmap("a.h5", by="task", diff=True)
    with pytest.raises(replaycli.InputError, match="no row has rewards > 99"):
        replaycli.heatmap("a.h5", by="task", where="rewards > 99")


@pytest.mark.parametrize("command", ["inspect", "heatmap", "plot"])
def test_the_limit(command):
    refused = run(command, "a.h5", "--by", "episode_ids", "--limit", "groups=5")
    assert refused.exit_code == 1 and "--limit groups=VALUE raises the limit from 5" in refused.stderr
    assert run(command, "a.h5", "--by", "episode_ids", "--limit", "groups=6").exit_code == 0


def test_the_limit_also_allows_more_maps():
    with pytest.raises(replaycli.UsageError, match=r"40 maps, and a picture holds 36; .*--limit groups"):
        replaycli.heatmap("a.h5", by="episode_steps", slices=2)
    with replaycli.limits(groups=40):
        assert len(replaycli.heatmap("a.h5", by="episode_steps", slices=2).panels) == 40


def test_lists():
    rows = json.loads(run("inspect", "a.h5", "--by", "level", "--head", 10, "--json").stdout)
    expected = [(name, row) for name, own in MEMBERS["level"].items() for row in np.flatnonzero(own)[:10]]
    assert [(own["group"], own["row"]) for own in rows] == expected
    assert [own["rewards"] for own in rows] == [ROWS["rewards"][row] for _, row in expected]
    lines = run("inspect", "a.h5", "--by", "level", "--episodes", "--csv").stdout.splitlines()
    assert [",".join(line.split(",")[:5]) for line in lines] == [
        "group,episode,id,first_row,length",
        "0,4,4,33,3",
        "0.1,0,0,0,7",
        "0.1,3,3,24,9",
        "nan,2,2,19,5",
        "(mixed),1,1,7,12",
        "(mixed),5,5,36,20",
    ]
    shown = run("inspect", "a.h5", "--by", "task", "--episodes", "--head", 1).stdout.splitlines()
    assert [line for line in shown if line in MEMBERS["task"]] == list(MEMBERS["task"])


def test_sources_are_named_through_merges_and_edits():
    for seed, name in enumerate(("x.h5", "y.h5", "z.h5")):
        write_rows(name, make_rows(seed=seed))
    replaycli.merge(["y.h5", "z.h5"], "inner.h5")
    replaycli.merge(["x.h5", "inner.h5"], "mix.h5")
    assert names_of("mix.h5", "source_ids") == ["x.h5", "y.h5", "z.h5"]
    assert names_of("mix.h5", "source_ids + 0") == ["0", "1", "2"]
    replaycli.filter("mix.h5", "rest", where="source_ids != 1", shard_size=20)
    assert [(own["group"], own["value"]) for own in replaycli.inspect("rest", by="source_ids")["groups"]] == [
        ("x.h5", 0),
        ("z.h5", 2),
    ]
    for flags, names in (
        (["other = source_ids == 1"], ["x.h5", "y.h5", "z.h5"]),
        (["source_ids = 2 - source_ids"], ["0", "1", "2"]),
        (["other = 2 - source_ids", "--drop", "source_ids", "--rename", "other=source_ids"], ["0", "1", "2"]),
    ):
        assert run("set", "mix.h5", *flags, "-o", "set.h5", "--force").exit_code == 0
        assert names_of("set.h5", "source_ids") == names


def test_sources_with_the_same_name_or_rows():
    Path("old").mkdir()
    shutil.copy("a.h5", "copy.h5")
    replaycli.merge(["a.h5", "copy.h5", shutil.copy("a.h5", "old")], "mix.h5")
    assert names_of("mix.h5", "source_ids") == ["a.h5 (0)", "copy.h5", "a.h5 (2)"]
    replaycli.merge(["mix.h5", "a.h5"], "more.h5")
    assert names_of("more.h5", "source_ids") == ["0", "1", "2", "3"]


@pytest.mark.parametrize(("sources", "names"), [(2, ["a.h5", "b.h5"]), (3, ["0", "1", "2"])])
def test_sources_of_a_merge_that_stored_only_its_inputs(sources, names):
    with replaycli.open(replaycli.merge(["a.h5", shutil.copy("a.h5", "b.h5")], "mix.h5").path) as merged:
        metadata = replace(merged.metadata, origins=None, checksums={})
    assert (
        names_of(write_rows("old.h5", ROWS | {"source_ids": IDS % sources}, metadata=metadata), "source_ids") == names
    )


@pytest.mark.campaign
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("draw", "options"),
    [(replaycli.heatmap, {}), (replaycli.plot, {"kind": "fields", "fields": ["rewards"]})],
)
def test_pictures_name_each_group_and_have_room_for_them(monkeypatch, draw, options):
    texts, save = [], Figure.savefig

    def saved(figure, *arguments, **keywords):
        save(figure, *arguments, **keywords)
        texts.extend(own.get_text() for own in figure.findobj(lambda own: hasattr(own, "get_text")))

    monkeypatch.setattr(figures, "render", RENDER)
    monkeypatch.setattr(Figure, "savefig", saved)
    draw("a.h5", "out.svg", by="episode_steps + 100", **options)
    assert "a.h5, by episode_steps + 100" in texts
    assert {str(100 + step) for step in STEPS} <= {text.split()[0] for text in texts if text}


@pytest.mark.campaign
def test_workers_find_the_same(monkeypatch):
    # Workers have the usual blocks, and sums are rounded by block.
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 1 << 16)
    pytest.importorskip("distributed")
    replaycli.convert("a.h5", "shards", shard_size=15)
    assert replaycli.inspect("shards", by="level", jobs=2) == replaycli.inspect("shards", by="level")
