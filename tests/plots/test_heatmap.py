"""`replaycli.heatmap`: its counts, its choice of axes, its picture, and the files that it must leave alone."""

import io
import pickle
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest

import replaycli
from replaycli.plots import heatmap_csv
from replaycli.store import atomic
from tests.support import ROOT, make_rows, write_rows

ROWS = make_rows()
X, Y, Z = ROWS["observations"].astype(float).T

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "a.h5", ROWS)


def with_states(folder, states):
    rows = {name: values for name, values in ROWS.items() if "observations" not in name}
    for key, values in states.items():
        rows[f"observations{key}"] = rows[f"next_observations{key}"] = values
    return write_rows(folder / "a.h5", rows)


@pytest.mark.usefixtures("any_picture")
def test_defaults_match_numpy_in_the_result_and_the_csv(source):
    drawn = replaycli.heatmap(source)
    counts, x_edges, y_edges = np.histogram2d(X, Y, 50)
    assert (drawn.picture, drawn.csv) == (source.with_name("a.heatmap.png"), source.with_name("a.heatmap.csv"))
    np.testing.assert_array_equal(drawn.counts, counts)
    header, *lines = drawn.csv.read_text().splitlines()
    assert header == "x,y,count"
    cells = [[x_edges[i], y_edges[j], counts[i, j]] for i, j in np.ndindex(50, 50)]
    assert [[float(cell) for cell in line.split(",")] for line in lines] == cells


@pytest.mark.usefixtures("any_picture")
def test_expressions_ranges_and_where(source):
    drawn = replaycli.heatmap(
        source, x="abs(obs[0])", y="obs[-1]", bins=5, range=(0, 2), y_range=(-9, 9), where="rewards > 0"
    )
    kept = ROWS["rewards"] > 0
    expected = np.histogram2d(abs(X[kept]), Z[kept], 5, [(0, 2), (-9, 9)])[0]
    np.testing.assert_array_equal(drawn.counts, expected)
    assert drawn.outside == kept.sum() - expected.sum() > 0


@pytest.mark.usefixtures("any_picture")
def test_rows_left_out_are_reported(tmp_path):
    states = np.full((33, 2), 0.5)
    states[:5] = [[np.nan, 0], [0, np.inf], [2, 0], [0, -1], [5, 5]]
    path, reporter = with_states(tmp_path, {"": states}), replaycli.Reporter()
    with pytest.raises(replaycli.StrictError):
        replaycli.heatmap(path, reporter=replaycli.Reporter(strict=True))
    assert list(tmp_path.iterdir()) == [path]
    drawn = replaycli.heatmap(path, range=(0, 1), reporter=reporter)
    assert (drawn.counts.sum(), drawn.outside, drawn.non_finite) == (28, 3, 2)
    assert "2 of 33" in reporter.warnings[0]
    assert "3 of 33" in reporter.notes[0]


def test_an_empty_range_warns(source):
    reporter = replaycli.Reporter()
    assert not replaycli.heatmap(source, range=(100, 101), log=True, reporter=reporter).counts.any()
    assert "the map is empty" in reporter.warnings[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("states", "x", "y", "shape"),
    [
        ({"": X}, "obs", None, (50, 1)),
        ({"": np.arange(33).reshape(33, 1) % 4}, "obs[0]", None, (4, 1)),
        ({"": np.full((33, 2), 0.25)}, "obs[0]", "obs[1]", (1, 1)),
        ({"": np.resize([1, 1, np.nextafter(1, 2)], (33, 2))}, "obs[0]", "obs[1]", (50, 50)),
        ({"/image": np.zeros((33, 4, 4), np.uint8), "/pos": ROWS["actions"]}, "obs/pos[0]", "obs/pos[1]", (50, 50)),
        ({"/0": X > 0, "/1": Y}, "obs/0", "obs/1", (2, 50)),
        ({"/a $b$ \x1b 位": ROWS["actions"]}, r"obs['a $b$ \x1b 位'][0]", r"obs['a $b$ \x1b 位'][1]", (50, 50)),
    ],
)
def test_default_axes_and_bins(tmp_path, states, x, y, shape):
    drawn = replaycli.heatmap(with_states(tmp_path, states))
    assert (drawn.x, drawn.y, drawn.counts.shape, drawn.counts.sum()) == (x, y, shape, 33)


@pytest.mark.usefixtures("any_picture")
def test_the_default_axis_is_not_the_given_one(source):
    assert replaycli.heatmap(source, x="obs[1]").y == "obs[0]"


def test_x_runs_across_and_y_up_and_unvisited_cells_are_grey(tmp_path):
    path = with_states(tmp_path, {"": np.array([[1, 0]] * 32 + [[0, 1]])})
    pixels = np.round(matplotlib.image.imread(replaycli.heatmap(path).picture)[..., :3] * 255)
    busiest, rarest, unvisited = (
        np.argwhere(abs(pixels - colour).max(axis=-1) <= 1) for colour in ([253, 231, 36], [68, 1, 84], [238] * 3)
    )
    assert (np.median(busiest, axis=0) > np.median(rarest, axis=0)).all()
    assert len(unvisited) > 1.5 * len(rarest)


@pytest.mark.campaign
@pytest.mark.usefixtures("any_picture")
def test_vector_formats_and_the_csv_beside_them(source):
    odd_name = shutil.copy(source, source.with_name("$\\x$\x1b.h5"))
    svg = replaycli.heatmap(odd_name, source.with_name("map.svg"))
    assert ElementTree.parse(svg.picture).getroot().tag.endswith("svg")
    assert svg.csv == source.with_name("map.csv")
    assert replaycli.heatmap(source, source.with_name("map.PDF")).picture.read_bytes().startswith(b"%PDF")


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"bins": 0}, replaycli.UsageError, "--bins"),
        ({"bins": True}, replaycli.UsageError, "--bins must be a whole number from 1 up"),
        ({"bins": 10**6}, replaycli.UsageError, "--bins"),
        ({"range": (4, 0)}, replaycli.UsageError, "the lower first"),
        ({"y_range": (0, np.inf)}, replaycli.UsageError, "--y-range"),
        ({"output": "map.gif"}, replaycli.UsageError, ".svg"),
        ({"output": "map.png", "csv": "map.png"}, replaycli.UsageError, "both"),
        ({"csv": "missing/map.csv"}, replaycli.OutputError, "no folder"),
        ({"csv": "a.h5"}, replaycli.OutputError, "is the input"),
        ({"diff": True}, replaycli.UsageError, "two maps, not 1"),
        ({"pca": True, "x": "rewards"}, replaycli.UsageError, "--pca chooses"),
        ({"slices": 0}, replaycli.UsageError, "--slices"),
        ({"slices": 34}, replaycli.InputError, "too few"),
        ({"slices": 8, "bins": 1000}, replaycli.UsageError, "at most 353"),
        ({"x": "obs"}, replaycli.ExpressionError, "one number a row"),
        ({"x": "log(-abs(obs[0]))"}, replaycli.InputError, "in every row"),
        ({"x": "sign(rewards) * 1e308"}, replaycli.InputError, "--x-range"),
        ({"where": "costs > 5"}, replaycli.InputError, "no row has costs > 5"),
    ],
)
def test_refusals_leave_nothing(source, monkeypatch, options, error, words):
    monkeypatch.chdir(source.parent)
    with pytest.raises(error, match=words):
        replaycli.heatmap(source, **options)
    assert list(source.parent.iterdir()) == [source]


def npz_bytes():
    file = io.BytesIO()
    np.savez(file, a=X)
    return file.getvalue()


@pytest.mark.parametrize(
    "data", [None, *(pickle.dumps([1], protocol) for protocol in (0, 1, 4)), npz_bytes(), b"t,obs_0,action\n1,2,3\n"]
)
def test_data_is_never_replaced_whatever_its_name(source, data):
    data = data or source.read_bytes()
    target = source.with_name("a.heatmap.csv")
    target.write_bytes(data)
    with pytest.raises(replaycli.OutputError, match="is a data file"):
        replaycli.heatmap(source)
    assert target.read_bytes() == data


@pytest.mark.usefixtures("any_picture")
def test_earlier_outputs_are_replaced(source):
    replaycli.heatmap(source, bins=3)
    assert len(replaycli.heatmap(source, bins=2).csv.read_text().splitlines()) == 5


@pytest.mark.parametrize("failing", [b"picture", b"table"])
def test_a_failed_write_leaves_neither_file(tmp_path, monkeypatch, failing):
    def sync(path):
        if path.is_file() and path.read_bytes() == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(atomic, "sync", sync)
    with pytest.raises(replaycli.OutputError, match="no space"):
        heatmap_csv.write_outputs(tmp_path / "a.png", b"picture", tmp_path / "a.csv", ["table"])
    assert not list(tmp_path.iterdir())


def test_matplotlib_waits_until_there_is_something_to_draw():
    code = "import sys; from replaycli import Heatmap, heatmap, plot; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
