"""Titles, labels and sizes, the user's matplotlib settings, and the figure in a result."""

import pickle
import re
from itertools import combinations
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_hex
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from PIL import Image

import replaycli
from replaycli.plots import figures, style
from replaycli.plots.look import Drawn
from tests.described import write_described
from tests.support import run

FILES, COLUMN = ["a.h5", "b.h5"], (3.3, 2.5)
LONG = ["behaviour cloning on the medium-replay data", "conservative Q-learning with a long name"]

# A new pyparsing warns of the names that an old matplotlib calls.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning", "ignore:.* deprecated.* use '")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in FILES:
        write_described(path, {"task": ["lift the red block"] * 19 + ["open it"] * 14}, names=("x", "inlet temp", "z"))


def texts_in(path):
    return re.findall(r">([^<>]+)</text>", Path(path).read_text("utf-8"))


def test_given_texts_replace_the_picture_s_own_and_not_the_data_s():
    flags = ["--title", "From $5 to $6", "--label", "BC", "--label", "CQL", "--xlabel", "across", "--x", "obs[2]"]
    assert run("heatmap", *FILES, *flags, "--y", "obs[0]", "-o", "map.svg").exit_code == 0
    assert {"From $5 to $6", "BC", "CQL", "across", "obs.x"} <= set(texts_in("map.svg"))
    assert "a.h5" not in texts_in("map.svg")
    assert Path("map.csv").read_text("utf-8").count("a.h5") == 2500


@pytest.mark.campaign
@pytest.mark.parametrize("kind", ["returns", "cost-return", "fields"])
def test_each_kind_takes_the_texts(kind):
    drawn = replaycli.plot(FILES, "p.svg", kind=kind, title="T", labels=["BC", "CQL"], xlabel="X", ylabel="Y")
    assert {"T", "X", "Y", "BC", "CQL"} <= {text.split(" (")[0] for text in texts_in("p.svg")}
    assert drawn.files == FILES


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("command", "options"),
    [
        (replaycli.heatmap, {"diff": True}),
        (replaycli.heatmap, {"by_partition": True, "log": True}),
        (replaycli.heatmap, {"x": "task", "y": "task"}),
        (replaycli.plot, {"ylabel": "the share of all complete episodes"}),
        (replaycli.plot, {"kind": "fields"}),
        (replaycli.plot, {"kind": "cost-return", "cost_limit": 1}),
        (replaycli.plot, {"kind": "episode", "source": "a.h5", "labels": LONG[:1]}),
    ],
)
def test_in_a_column_nothing_overlaps_or_is_cut_off(monkeypatch, command, options):
    monkeypatch.setattr(figures, "DOTS_PER_INCH", 200)
    drawn = command(**{"source": FILES, "labels": LONG, "title": "Two policies", "size": COLUMN} | options)
    assert Image.open(drawn.picture).size == (660, 500)
    written, draw = {}, Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text() and isinstance(renderer, RendererAgg):
            written[text] = text.get_window_extent(renderer).padded(-1.5)
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", record)
    drawn.figure.savefig("again.png")
    assert len(written) > 8
    assert min(text.get_fontsize() for text in written) >= 5
    assert Bbox.union([drawn.figure.bbox, *written.values()]).bounds == drawn.figure.bbox.bounds
    assert [(a, b) for a, b in combinations(written, 2) if written[a].overlaps(written[b])] == []


@pytest.mark.campaign
def test_hostile_settings_leave_the_size_and_the_text():
    hostile = {"text.usetex": True, "pdf.fonttype": 3, "savefig.bbox": "tight", "figure.autolayout": True}
    with matplotlib.rc_context(hostile | {"font.family": "No Such Font"}):
        drawn = replaycli.plot("a.h5", "a.pdf", kind="cost-return", size=COLUMN, title=r"$\pi_\theta$")
        assert matplotlib.rcParams["pdf.fonttype"] == 3
    drawn.figure.savefig("again.pdf")
    for data in (Path(name).read_bytes() for name in ("a.pdf", "again.pdf")):
        assert b"/MediaBox [ 0 0 237.6 180 ]" in data
        assert b"/FontFile2" in data
        assert b"/Type3" not in data
    assert all(words in " ".join(drawn.notes) for words in ("text.usetex", "No Such Font"))


def test_the_user_s_settings_apply():
    settings = {"font.size": 14, "font.family": "serif", "axes.prop_cycle": "cycler(color=['#123456'])"}
    with matplotlib.rc_context(settings | {"savefig.dpi": 30, "figure.figsize": (6, 5)}):
        drawn = replaycli.plot("a.h5", kind="cost-return")
    (axes,) = drawn.figure.axes
    assert (axes.xaxis.label.get_fontsize(), axes.xaxis.label.get_fontfamily()[0]) == (14, "serif")
    assert to_hex(axes.collections[0].get_facecolor()[0]) == "#123456"
    assert Image.open(drawn.picture).size == (180, 150)


def test_a_matplotlibrc_may_ask_for_matplotlib_s_own_default():
    Path("matplotlibrc").write_text("# axes.linewidth: 2\nsvg.fonttype : path\n")
    found = style.settings(replaycli.Reporter(), 200)
    assert (found["svg.fonttype"], found["axes.linewidth"]) == ("path", 0.6)


def test_cells_take_the_user_s_colours_and_unvisited_ones_stay_apart():
    with matplotlib.rc_context({"image.cmap": "Greys"}):
        colours = replaycli.heatmap("a.h5").figure.axes[0].collections[0].cmap
    assert colours.name == "Greys"
    assert np.ptp(colours.get_bad()[:3]) > 0.2


def test_a_map_s_given_title_is_all_of_it_unless_rows_are_left_out():
    whole, cut = (replaycli.heatmap("a.h5", title="T", x_range=own).figure.axes[0] for own in (None, (0, 0.5)))
    assert whole.get_title() == "T"
    assert re.fullmatch(r"T\n\d+ rows, \d+ out of range", cut.get_title())


def test_maths_that_a_program_adds_is_drawn_and_dollars_in_the_data_stay():
    write_described("$c$.h5")
    figure = replaycli.plot("$c$.h5", kind="cost-return").figure
    figure.axes[0].set_ylabel(r"$\alpha$")
    figure.savefig("again.svg")
    assert "\N{GREEK SMALL LETTER ALPHA}" in Path("again.svg").read_text("utf-8")
    assert "$c$.h5 (4 episodes)" in texts_in("again.svg")


def test_in_a_column_bars_keep_their_labels_and_whole_numbers_their_scale():
    drawn = replaycli.plot(
        "a.h5", "p.svg", kind="fields", fields=["costs", "rewards", "task"], size=COLUMN, labels=[""]
    )
    assert {"lift the red block", "33 rows"} <= set(texts_in(drawn.picture))
    ticks = figures.WholeTicks(1)
    assert {0, 1} <= set(ticks.tick_values(-0.6, 1.6))
    assert all(tick % 1 == 0 for tick in ticks.tick_values(2.5, 3.5))


def test_a_low_figure_starts_with_the_text_of_a_caption():
    (axes,) = replaycli.plot("a.h5", kind="cost-return", size=(6.75, 2)).figure.axes
    assert axes.xaxis.label.get_fontsize() == 8


def test_the_figure_saves_as_it_was_drawn_and_stays_out_of_a_pickle():
    drawn = replaycli.heatmap("a.h5")
    drawn.figure.savefig("again.png")
    np.testing.assert_array_equal(Image.open("again.png"), Image.open(drawn.picture))
    assert Drawn(figure=drawn.figure) == Drawn()
    assert b"matplotlib" not in (data := pickle.dumps(drawn))
    assert (pickle.loads(data).figure, pickle.loads(data).x) == (None, "obs.x")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": ["one"]}, "1 label for 2 files"),
        ({"size": (800, 600)}, "in inches"),
        ({"size": 3}, "a width and a height"),
        ({"title": 3}, "--title takes text"),
        ({"xlabel": r"$\nosuch$"}, r"can't draw the maths .*: Unknown symbol: \\nosuch$"),
        ({"xlabel": "$a^$"}, "and _ have a value$"),
        ({"output": "map.gif"}, "--kind episode"),
        pytest.param({"size": (0.5, 0.5)}, "give a larger --size", marks=pytest.mark.campaign),
    ],
)
def test_refusals_leave_nothing(options, words):
    with pytest.raises(replaycli.UsageError, match=words):
        replaycli.heatmap(FILES, **options)
    assert sorted(path.name for path in Path().iterdir()) == FILES
