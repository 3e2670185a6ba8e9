"""`replaycli inspect`, `heatmap` and `plot` from the command line."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import replaycli
from replaycli.cli.formatting import number, share
from replaycli.cli.views.heatmap import show_preview
from replaycli.plots.panels import Heatmap, Panel
from replaycli.store.metadata import Metadata, history_step
from tests.support import make_rows, run, write_rows


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    # What the pictures show plays no part here.
    monkeypatch.setattr("replaycli.plots.figures.DOTS_PER_INCH", 40)
    monkeypatch.setattr("replaycli.plots.heatmap_drawing.draw_maps", lambda figure, **_: figure.text(0, 0, "map"))
    return write_rows("a.h5", make_rows())


def test_json_is_the_librarys_result():
    assert json.loads(run("inspect", "a.h5", "--json").stdout) == replaycli.inspect("a.h5")


def test_inspect_finds_the_only_buffer_and_fits_a_screen():
    result = run("inspect")
    assert "reading a.h5" in result.stderr
    for words in (
        "a.h5: 33 rows",
        "4 complete, 0 fragments",
        "2 terminals, 2 timeouts",
        "float32 3",
        "replaycli test -o a.h5",
    ):
        assert words in result.stdout
    assert len(result.stdout.splitlines()) <= 30


def test_odd_names_and_histories_are_shown_as_text_within_80_columns():
    rows = make_rows() | {"[red]\x1b[2J" + "n" * 50: np.full((33, 2, 3), -1.234e-7), "bad": np.full(33, np.nan)}
    steps = [history_step("noise", {"std": 0.1, "why": "long " * 99}, [("\x1b[31m.pkl", "")], seed=3)] * 9
    write_rows("b.h5", rows, metadata=Metadata(history=(*steps, {"inputs": 3, "options": []})))
    shown = run("inspect", "b.h5").stdout
    assert "\x1b" not in shown
    for words in (r"[red]\x1b[2J", "33 in bad", r"replaycli noise $'\x1b[31m.pkl' --std 0.1", "replaycli '?'"):
        assert words in shown
    assert max(map(len, shown.partition("history")[0].splitlines())) <= 80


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
    panel = Panel("a.h5", None, None, None, counts, None, 0, 0)
    show_preview(console, Heatmap(Path(), Path(), "across", "up", edges, edges, (panel,)), log=False)
    _, top, *_, bottom, axis, bar = console.file.getvalue().splitlines()
    assert top.split("\x1b[")[1].startswith("38;2;253;231;36")
    assert "253;231;36" not in bottom
    assert axis.split() == ["0", "across", "1"]
    assert "9  rows in the cell" in bar
    assert len(console.export_text().splitlines()) <= 28


def test_numbers_and_shares():
    values = [None, -0.0, 0.012345, 999.99, 123456, 1.5e7]
    assert [number(value) for value in values] == ["-", "0", "0.01235", "1,000", "123,456", "1.50e+07"]
    assert [share(part, 10**6) for part in (1, 125_000, 10**6 - 1, 10**6)] == ["<0.1%", "12.5%", ">99.9%", "100%"]


@pytest.mark.campaign
def test_the_preview_shows_every_panel_within_80_columns():
    drawn = replaycli.heatmap("a.h5", slices=5)
    console = Console(file=io.StringIO(), width=80, color_system="256", no_color=False, record=True)
    show_preview(console, drawn, log=True)
    shown = console.export_text()
    assert all(panel.period in shown for panel in drawn.panels)
    assert all(len(line) <= 80 and line[9] == " " for line in shown.splitlines())


@pytest.mark.campaign
def test_several_files_make_one_table_that_wraps_at_80_columns():
    names = [write_rows(f"[b]\x1b run {seed}.h5", make_rows(seed=seed)) for seed in range(6)]
    shown = run("inspect", *names).stdout
    assert "\x1b" not in shown
    assert all(rf"[b]\x1b run {seed}.h5" in shown for seed in range(6))
    assert shown.count("state coverage") == 2
    assert max(map(len, shown.splitlines())) <= 80
    assert json.loads(run("inspect", *names, "--json").stdout) == replaycli.inspect(names)


def test_episodes_as_text_csv_and_json(monkeypatch):
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 4)
    with replaycli.open("a.h5") as buffer:
        expected = buffer.episodes().reset_index()
    table = pd.read_csv(io.StringIO(run("inspect", "a.h5", "--episodes", "--csv").stdout))
    pd.testing.assert_frame_equal(table, expected)
    assert json.loads(run("inspect", "a.h5", "--episodes", "--json").stdout) == expected.to_dict("records")
    header, *lines = run("inspect", "a.h5", "--episodes", "--head", 3).stdout.splitlines()
    assert header.split() == list(expected)
    assert [line.split()[3] for line in lines] == ["7", "12", "5"]


def test_head_as_text_csv_and_json():
    rows = make_rows() | {"image": np.zeros((33, 9, 9), np.uint8)}
    rows["rewards"][:2] = [np.nan, -np.inf]
    write_rows("b.h5", rows)
    shown = run("inspect", "b.h5", "--head", 2)
    assert max(map(len, shown.stdout.splitlines())) <= 80
    assert "obs[2]" in shown.stdout
    assert "4 of the 81 values in image" in shown.stderr
    listed = json.loads(run("inspect", "b.h5", "--head", 99, "--json").stdout)
    assert [row["observations"] for row in listed] == rows["observations"].tolist()
    assert [row["rewards"] for row in listed[:3]] == [None, None, rows["rewards"][2]]
    table = list(csv.DictReader(io.StringIO(run("inspect", "b.h5", "--head", 3, "--csv").stdout)))
    np.testing.assert_array_equal([float(line["rewards"]) for line in table], rows["rewards"][:3])
    assert table[2]["image[8][8]"] == "0"


def test_lists_of_no_rows():
    write_rows("b.h5", {name: values[:0] for name, values in make_rows().items()})
    for wanted in (["--episodes"], ["--head", 3]):
        assert run("inspect", "b.h5", *wanted).stdout.startswith("no ")
        assert json.loads(run("inspect", "b.h5", *wanted, "--json").stdout) == []
        assert len(run("inspect", "b.h5", *wanted, "--csv").stdout.splitlines()) == 1


def test_no_csv_cell_is_a_formula_or_an_escape_code():
    write_rows('=1+1,"x".h5', make_rows() | {"@SUM(1);=2": np.zeros(33), "\t-x\x1b": np.zeros(33)})
    for command in (["inspect", "--head", 1, "--csv"], ["inspect", "--episodes", "--csv"], ["heatmap", "--csv", "-"]):
        text = run(*command, "a.h5", '=1+1,"x".h5').stdout
        lines = list(csv.reader(io.StringIO(text)))
        assert len({len(line) for line in lines}) == 1
        assert '\'=1+1,"x".h5' in lines[-1]
        assert not [cell for line in lines for cell in line if cell.startswith(("=", "@", "+", "\t")) or ";=" in cell]
        assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--csv"], "--episodes"),
        (["--head", 1, "--csv", "--json"], "not both"),
        (["--episodes", "--csv", "e.csv"], "> e.csv"),
    ],
)
def test_csv_mistakes(arguments, words):
    result = run("inspect", "a.h5", *arguments)
    assert result.exit_code == 2
    assert words in result.stderr


def test_plot(source):
    assert "wrote a.plot.png" in run("plot").stderr
    assert run("plot", "-", "--kind", "cost-return", "-o", "-", stdin=source.read_bytes()).stdout_bytes[1:4] == b"PNG"
    assert run("plot", "a.h5", "--kind", "pie").exit_code == 2
