"""The scripts in sample_data/ make the files that are shipped."""

import importlib

import replaycli
from tests.support import ROOT, assert_same_rows

FOLDER = ROOT / "sample_data"


def test_the_readme_names_every_file():
    readme = (FOLDER / "README.md").read_text("utf-8")
    assert [path.name for path in FOLDER.glob("[!._]*.*") if path.name not in f"README.md {readme}"] == []


def test_the_cameras_can_be_made_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    importlib.import_module("make_cameras").main(tmp_path)
    with replaycli.open(tmp_path / "cameras.h5") as fresh, replaycli.open(FOLDER / "cameras.h5") as shipped:
        assert (fresh.fields, fresh.card) == (shipped.fields, shipped.card)
        assert_same_rows(fresh[:], shipped[:])
