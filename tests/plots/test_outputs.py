"""Which existing files a picture and its CSV may replace."""

import os
import shutil
from pathlib import Path

import pytest

import replaycli
from replaycli.plots import figures, heatmap_csv, heatmap_drawing, outputs
from tests.support import make_rows, run, write_rows

EDITS = {
    "a count": lambda lines: [*lines[:-1], lines[-1][:-1] + "7\n"],
    "a note": lambda lines: [*lines, "# looks odd\n"],
    "a column": lambda lines: [line[:-1] + ",mine\n" for line in lines],
    "a line": lambda lines: lines[:2] + lines[3:],
    "a row of cells": lambda lines: lines[:5] + lines[9:],
    "the order": lambda lines: [lines[0], *lines[:0:-1]],
    "the digits": lambda lines: [lines[0], *(line.replace(",", "0,", 1) for line in lines[1:])],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("a.h5", make_rows())
    write_rows("b, too.h5", make_rows(seed=1))
    # What the picture shows plays no part here.
    monkeypatch.setattr(heatmap_drawing, "draw_maps", lambda figure, **_: figure.text(0, 0, "map"))


def draw_unmarked(monkeypatch, *arguments, **options):
    """As the first release did."""
    with monkeypatch.context() as patch:
        render = figures.render
        patch.setattr(figures, "render", lambda *arguments: render(*arguments[:-1]))
        patch.setattr(heatmap_csv, "store_digest", lambda path: None)
        return replaycli.heatmap(*arguments, **options)


def save(path, lines):
    """As an editor does that writes a new file."""
    Path("new").write_text("".join(lines))
    Path("new").replace(path)


def assert_refused(*arguments, **options):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(replaycli.OutputError, match="not as replaycli wrote it"):
        replaycli.heatmap("a.h5", *arguments, **options)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.sweep(1)
@pytest.mark.parametrize("text", ["pulse,pressure\n61,120\n", "x,y,count\n0,0,5\n", "x,y,count\n"])
def test_a_stranger_s_csv_stays_and_the_advice_works(text):
    Path("vitals.csv").write_text(text)
    assert_refused("vitals.png")
    assert_refused("map.png", csv="vitals.csv")
    refusal = run("heatmap", "a.h5", "-o", "vitals.png")
    assert (refusal.exit_code, "--force" in refusal.stderr, "--csv" in refusal.stderr) == (1, True, True)
    assert run("heatmap", "a.h5", "-o", "vitals.png", "--csv", "counts.csv").exit_code == 0
    assert_refused("vitals.png")
    assert run("heatmap", "a.h5", "-o", "vitals.png", "--force").exit_code == 0
    assert Path("vitals.csv").read_text() == Path("counts.csv").read_text()


@pytest.mark.sweep(1)
@pytest.mark.parametrize("ending", outputs.PICTURE_FORMATS)
def test_a_copied_pair_is_known_by_its_picture(ending):
    replaycli.heatmap("a.h5", f"first.{ending}", bins=4)
    shutil.copyfile(f"first.{ending}", f"map.{ending}")
    lines = Path("first.csv").read_text().splitlines(keepends=True)
    for edit in EDITS.values():
        save("map.csv", edit(lines))
        assert_refused(f"map.{ending}")
        assert_refused("map.png")
    save("map.csv", lines)
    assert replaycli.heatmap("b, too.h5", "map.png", bins=2).csv.read_text().count("\n") == 5


def test_pictures_may_take_turns_with_one_csv(monkeypatch):
    monkeypatch.setattr(heatmap_csv, "store_digest", lambda path: None)
    for bins, picture in enumerate(["one.png", "two.pdf", "one.png"], 2):
        assert replaycli.heatmap("a.h5", picture, csv="counts.csv", bins=bins).counts.shape == (bins, bins)


def test_a_csv_is_known_without_its_picture():
    try:
        os.setxattr("a.h5", "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    for bins, words in enumerate([[], ["-o", "-"], ["-o", "-"], ["--csv", "-"], [], ["-o", "a.heatmap.svg"], []], 2):
        assert run("heatmap", "a.h5", "--bins", bins, *words).exit_code == 0
    for picture in ("a.heatmap.png", "a.heatmap.svg"):
        Path(picture).unlink()
    table = Path("a.heatmap.csv")
    table.write_text("".join(EDITS["a count"](table.read_text().splitlines(keepends=True))))
    assert_refused()


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"x": "episode_ids", "y": "1", "bins": None},
        {"value": "rewards", "by_partition": True, "slices": 2},
        {"source": ["a.h5", "b, too.h5"], "value": "costs > 0"},
        {"source": ["a.h5", "b, too.h5"], "diff": True},
        {"slices": 2, "diff": True, "value": "rewards"},
    ],
    ids=str,
)
def test_an_unmarked_pair_is_replaced(monkeypatch, options):
    draw_unmarked(monkeypatch, **{"source": "a.h5", "output": "a.heatmap.png", "bins": 5} | options)
    assert replaycli.heatmap("a.h5", bins=2).csv.read_text().count("\n") == 5


@pytest.mark.sweep(2)
@pytest.mark.parametrize("change", EDITS)
def test_an_unmarked_csv_that_was_edited_stays(monkeypatch, change):
    table = draw_unmarked(monkeypatch, "a.h5", "map.png", bins=4).csv
    save(table, EDITS[change](table.read_text().splitlines(keepends=True)))
    if change == "a count":
        os.utime("map.png", (table.stat().st_mtime - 11,) * 2)
    assert_refused("map.png")


def test_a_csv_that_appears_meanwhile_stays(monkeypatch):
    def draw(figure, **_):
        figure.text(0, 0, "map")
        Path("map.csv").write_text("mine\n")

    monkeypatch.setattr(heatmap_drawing, "draw_maps", draw)
    with pytest.raises(replaycli.OutputError, match="--force"):
        replaycli.heatmap("a.h5", "map.png")
    assert Path("map.csv").read_text() == "mine\n"


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", ["heatmap", "plot"])
def test_a_stranger_under_the_default_name_stays(command):
    picture = Path(f"a.{command}.png")
    picture.write_text("mine")
    assert (run(command, "a.h5").exit_code, picture.read_text()) == (1, "mine")
    assert [run(command, "a.h5", *words).exit_code for words in (["--force"], [])] == [0, 0]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_empty_files_and_a_named_picture_are_replaced_but_data_never():
    Path("map.csv").touch()
    Path("map.png").write_text("old")
    assert replaycli.heatmap("a.h5", "map.png").picture.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(replaycli.OutputError, match="is a data file"):
        replaycli.heatmap("a.h5", csv="b, too.h5", force=True)
