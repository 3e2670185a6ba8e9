"""Text and names on the axes of maps and plots."""

import csv
import io
from collections import Counter

import numpy as np
import pytest
from matplotlib.figure import Figure
from rich.console import Console

import replaycli
from replaycli.cli.views.heatmap import show_preview
from replaycli.plots import figures, fonts, heatmap_drawing
from replaycli.reporting import Recorder, Reporter
from replaycli.stats.text import LabelBins, LabelCounts
from tests.described import write_described
from tests.support import make_rows

FIRST = ["up"] * 20 + ["down"] * 13
SECOND = ["$5 to $6"] * 3 + ["up"] * 10 + ["=left"] * 20
TICKS = ("$5 to $6", "=left", "down", "up")
SCORES = {"ref_min_score": -10, "ref_max_score": 30}


@pytest.fixture(autouse=True)
def drawings(tmp_path, monkeypatch):
    """Two files whose tables differ, and in place of each picture, the function that would draw it."""
    monkeypatch.chdir(tmp_path)
    write_described("a.h5", {"actions": FIRST}, card=SCORES)
    write_described("b.h5", {"actions": SECOND}, card=SCORES, names=("inlet temp", "speed", "温度"))
    kept = []
    monkeypatch.setattr(figures, "render", lambda draw, *_: kept.append(draw) or b"Matplotlib")
    monkeypatch.setattr(fonts, "_installed", list)
    return kept


def test_a_label_has_one_bin_in_all_files():
    drawn = replaycli.heatmap(["a.h5", "b.h5"], x="act", y="costs", bins=2, range=(0, 1))
    assert (drawn.x_labels, drawn.y_labels) == (TICKS, None)
    with drawn.csv.open(encoding="utf-8") as file:
        counts = {(row["file"], row["x"], row["y"]): int(row["count"]) for row in csv.DictReader(file)}
    cells = {"$5 to $6": "'$5 to $6", "=left": "'=left"}
    expected = Counter(
        (file, cells.get(text, text), str(cost / 2))
        for file, texts in (("a.h5", FIRST), ("b.h5", SECOND))
        for text, cost in zip(texts, make_rows()["costs"], strict=True)
    )
    assert +Counter(counts) == expected


def test_dimensions_are_matched_by_name():
    drawn = replaycli.heatmap(["a.h5", "b.h5"], bins=4, range=(-9, 9))
    assert (drawn.x, drawn.y, drawn.warnings) == ("obs.speed", 'obs["inlet temp"]', ())
    np.testing.assert_array_equal(drawn.panels[0].counts, drawn.panels[1].counts.T)
    histograms = replaycli.plot(["a.h5", "b.h5"], kind="fields", fields=["obs"]).histograms
    counts, edges = histograms["obs.speed"]
    for own, values in zip(counts, make_rows()["observations"].T.astype(float), strict=False):
        np.testing.assert_array_equal(own, np.histogram(values, edges)[0])


def test_unlike_names_are_matched_by_position_with_a_warning():
    write_described("c.h5", names=("x", "y", "z"))
    drawn = replaycli.heatmap(["a.h5", "c.h5"])
    assert (drawn.x, drawn.y) == ("obs[0]", "obs[1]")
    assert "matched by position" in drawn.warnings[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("x", ["obs[1]", "observations['inlet temp']"])
def test_the_default_axis_is_never_the_given_one(x):
    assert replaycli.heatmap("a.h5", x=x).y == "obs.speed"


@pytest.mark.parametrize(
    ("codes", "ticks", "places"),
    [
        ([4, 4, 0, 2], ("a", "c", "e"), [2, 2, 0, 1]),
        ([4, 4, 3, 3, 0, 1], ("d", "e", "(2 others)"), [1, 1, 0, 0, 2, 2]),
        ([1, -1, 5], ("b", "(no label)"), [0, 1, 1]),
    ],
)
def test_too_many_labels_share_the_last_bin(codes, ticks, places):
    seen = LabelCounts(tuple("abcde"))
    seen.add(np.array(codes))
    bins = LabelBins(tuple("abcde"), seen, 3)
    assert (bins.ticks, bins.place(np.array(codes)).tolist()) == (ticks, places)


def test_mistakes_with_text():
    write_described("c.h5", rows=make_rows() | {"actions": np.zeros(33, int)})
    with pytest.raises(replaycli.UsageError, match="""--value 'act == "down"'"""):
        replaycli.heatmap("a.h5", value="act")
    with pytest.raises(replaycli.UsageError, match="text, which takes no --x-range"):
        replaycli.heatmap("a.h5", x="act", x_range=(0, 1))
    with pytest.raises(replaycli.InputError, match="text in some of these files and numbers in others"):
        replaycli.heatmap(["a.h5", "c.h5"], x="act")


def test_text_in_observations_is_no_quantity():
    rows = make_rows()
    rows |= {f"{name}/pos": rows.pop(name) for name in ("observations", "next_observations")}
    for path, texts in (("c.h5", FIRST), ("d.h5", [text.upper() for text in FIRST])):
        write_described(path, dict.fromkeys(["observations/mode", "next_observations/mode"], texts), rows=rows)
    first, second = (report["coverage"] for report in replaycli.inspect(["c.h5", "d.h5"])["files"])
    assert first["alone"] == first["cells"] == second["alone"]
    drawn = replaycli.heatmap("c.h5", pca=True)
    assert drawn.notes == ("the components leave out the text in observations/mode",)
    np.testing.assert_array_equal(drawn.counts, replaycli.heatmap("a.h5", pca=True).counts)


def test_bars_of_text():
    drawn = replaycli.plot(["a.h5", "b.h5"], kind="fields", fields=["actions"])
    assert drawn.labels == {"act": TICKS}
    assert drawn.histograms["act"][0].tolist() == [[0, 0, 13, 20], [3, 20, 0, 10]]


def test_the_preview_names_each_label():
    console = Console(file=io.StringIO(), width=80, color_system="truecolor", no_color=False, record=True)
    show_preview(console, replaycli.heatmap(["a.h5", "b.h5"], x="act", y="act"), log=False)
    lines = console.export_text().splitlines()
    assert [line[:10].strip() for line in lines[3:7]] == list(TICKS)
    assert lines[7].split() == list("abcd") * 2
    assert lines[8].strip() == "act (a) $5 to $6 (b) =left (c) down (d) up"


def test_characters_without_a_font_are_spelled_out():
    recorder = Recorder(Reporter())
    fonts.with_fonts(print, ["naïve", "温"], recorder)
    assert "no installed font has 温" in recorder.notes[0]
    assert figures.text_ticks(["naïve\n温\x1b"]) == {0: r"naïve \u6e29?"}


@pytest.mark.campaign
def test_the_pictures_have_the_labels_and_the_normalized_scale(drawings):
    replaycli.plot(["a.h5", "b.h5"], kind="fields", log=True)
    replaycli.plot(["a.h5", "b.h5"])
    bars, returns, cells = (Figure(layout="compressed") for _ in range(3))
    drawings[0](bars)
    drawings[1](returns)
    heatmap_drawing.draw_maps(cells, replaycli.heatmap(["a.h5", "b.h5"], x="act"), log=False)
    assert tuple(tick.get_text() for tick in bars.axes[-1].get_yticklabels()) == TICKS
    assert tuple(tick.get_text() for tick in cells.axes[0].get_xticklabels()) == TICKS
    returns.draw_without_rendering()
    (scale,) = returns.axes[0].child_axes
    np.testing.assert_allclose(scale.get_xlim(), 2.5 * (np.array(returns.axes[0].get_xlim()) + 10))
