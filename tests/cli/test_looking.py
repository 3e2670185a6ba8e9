"""`replaycli inspect` and `replaycli heatmap` from the command line."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import replaycli
from replaycli.cli.views.map_preview import show_preview
from replaycli.cli.views.tables import number, share
from replaycli.plots.heatmap import Heatmap
from replaycli.store.metadata import Metadata, history_step
from tests.support import make_rows, run, write_rows


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    return write_rows("a.h5", make_rows())


def test_json_is_the_librarys_result():
    assert json.loads(run("inspect", "a.h5", "--json").stdout) == replaycli.inspect("a.h5")


def test_inspect_finds_the_only_buffer_and_fits_a_screen():
    result = run("inspect")
    assert "reading a.h5" in result.stderr
    for words in ("a.h5: 33 rows", "4 complete, 0 fragments", "2 terminals, 2 timeouts", "float32 3", "1. test"):
        assert words in result.stdout
    assert len(result.stdout.splitlines()) <= 30


def test_odd_names_and_histories_are_shown_as_text_within_80_columns():
    rows = make_rows() | {"[red]\x1b[2J" + "n" * 50: np.full((33, 2, 3), -1.234e-7), "bad": np.full(33, np.nan)}
    steps = [history_step("noise", {"std": 0.1, "why": "long " * 99}, [("\x1b[31m.pkl", "")], seed=3)] * 9
    write_rows("b.h5", rows, metadata=Metadata(history=(*steps, {"inputs": 3, "options": []})))
    shown = run("inspect", "b.h5").stdout
    assert "\x1b" not in shown
    for words in (r"[red]\x1b[2J", "33 in bad", r"1. noise \x1b[31m.pkl seed=3 std=0.1", "5 more steps", "10. ?"):
        assert words in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_inspect_shows_an_empty_buffer():
    write_rows("b.h5", {name: values[:0] for name, values in make_rows().items()})
    assert "0 complete, 0 fragments" in run("inspect", "b.h5").stdout


def test_pipes(source):
    assert json.loads(run("inspect", "-", "--json", stdin=source.read_bytes()).stdout)["file"] == "standard input"
    assert run("heatmap", "-", stdin=source.read_bytes()).exit_code == 0
    assert sorted(path.name for path in Path().iterdir()) == ["a.h5", "stdin.heatmap.csv", "stdin.heatmap.png"]


def test_heatmap_to_standard_output():
    assert run("heatmap", "a.h5", "-o", "-").stdout_bytes.startswith(b"\x89PNG")
    assert Path("a.heatmap.csv").exists()
    result = run("heatmap", "a.h5", "--x", "-1", "--y", "1", "--range", -2, 2, "--bins", 2, "--csv", "-")
    assert result.stdout == "x,y,count\n-2.0,-2.0,0\n-2.0,0.0,33\n0.0,-2.0,0\n0.0,0.0,0\n"


@pytest.mark.parametrize(
    ("arguments", "code", "words"), [(["--x", "obs[7]"], 2, "obs[7]"), (["--csv", "a.h5"], 1, "is the input")]
)
def test_heatmap_errors(arguments, code, words):
    result = run("heatmap", "a.h5", *arguments)
    assert result.exit_code == code
    assert words in result.stderr


@pytest.mark.parametrize("bins", [2, 3, 301])
def test_the_preview_has_y_up_and_fits_a_screen(bins):
    counts, edges = np.zeros((bins, bins), int), np.linspace(0, 1, bins + 1)
    counts[0, -1] = 9
    console = Console(file=io.StringIO(), color_system="truecolor", no_color=False, highlight=False, record=True)
    show_preview(console, Heatmap(Path(), Path(), "across", "up", counts, edges, edges, 0, 0), log=False)
    _, top, *_, bottom, axis = console.file.getvalue().splitlines()
    assert top.split("\x1b[")[1].startswith("38;2;253;231;36")
    assert "253;231;36" not in bottom
    assert axis.split() == ["0", "across", "1"]
    assert len(console.export_text().splitlines()) <= 27


def test_numbers_and_shares():
    values = [None, -0.0, 0.012345, 999.99, 123456, 1.5e7]
    assert [number(value) for value in values] == ["-", "0", "0.01235", "1,000", "123,456", "1.50e+07"]
    assert [share(part, 10**6) for part in (1, 125_000, 10**6 - 1, 10**6)] == ["<0.1%", "12.5%", ">99.9%", "100%"]
