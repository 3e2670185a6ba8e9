import sys
import zipfile

import pandas as pd
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.sources.values import InOrder
from tests.support import DATA

BOOKS = DATA / "workbooks"


@pytest.fixture
def calamine():
    pytest.importorskip("python_calamine")


def write_book(path, sheets):
    book = pytest.importorskip("openpyxl").Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def changed(path, old, new):
    with zipfile.ZipFile(BOOKS / "log.xlsx") as book, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in book.namelist():
            copy.writestr(name, book.read(name).replace(old, new))
    return path


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_a_sheet_as_people_lay_it_out(read, calamine, kind):
    table = read(BOOKS / f"log.{kind}")
    assert table["time"].times and table["unit"].labels == ("007", "b")
    assert {name: column[:].tolist() for name, column in table.items()} == {
        "time": [1706702400, 1706745600],
        "unit": [0, 1],
        "temp": [1.234, 2.345],
        "count": [3, 4],
        "on": [True, False],
        "state": [[1, 2], [3, 4]],
        "spelled": [1.5, 1000],
    }
    assert (table["count"].dtype, table["on"].dtype) == ("int64", bool)


@pytest.mark.campaign
def test_several_sheets(read, calamine, tmp_path):
    def run(start):
        return [["obs", "action", "reward"], *([start + step + 0.5, step % 2, 1.5] for step in range(5))]

    assert isinstance(read(write_book(tmp_path / "a.xlsx", {"one": run(0), "two": run(10)})), InOrder)
    with replaycli.open(replaycli.convert(tmp_path / "a.xlsx", select="two").written.path) as buffer:
        assert buffer[:2]["observations"].ravel().tolist() == [10.5, 11.5]
    errors = [["x", "y"], [1.5, "#DIV/0!"], [2.5, 0.5]]
    tables = read(write_book(tmp_path / "b.xlsx", {"log": run(0), "other": errors, "empty": []}))
    assert list(tables) == ["log", "other"] and tables["other"]["y"].absent[:].tolist() == [True, False]
    with pytest.raises(InputError, match="sheet two: two columns are called obs"):
        read(write_book(tmp_path / "c.xlsx", {"one": run(0), "two": [["obs", "obs", "action"], [1, 2, 3]]}))


def test_the_limit_on_expansion(read, tmp_path):
    with pytest.raises(InputError, match="--limit expansion"):
        read(changed(tmp_path / "far.xlsx", b'r="F8"', b'r="XFD1048576"'))
    with replaycli.limits(expansion=1), pytest.raises(InputError, match="--limit expansion"):
        read(changed(tmp_path / "padded.xlsx", b"<sheetData>", b"<sheetData>" + b" " * 2**20))


def test_a_workbook_without_its_library_or_its_end(read, tmp_path, monkeypatch):
    (tmp_path / "cut.xlsx").write_bytes((BOOKS / "log.xlsx").read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged workbook"):
        read(tmp_path / "cut.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"pip install 'replaycli\[formats\]'"):
        read(BOOKS / "log.xlsx")


def test_cells_that_are_merged_downwards_fill_their_rows(read, calamine, tmp_path):
    pytest.importorskip("openpyxl")
    log = pd.DataFrame({"task": list("aabb"), "unit": [7, 7, 7, 8], "step": [0, 1, 0, 0], "obs": [0.5, 1.5, 2.5, 3.5]})
    log.set_index(["task", "unit", "step"]).to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1)
    table = read(tmp_path / "a.xlsx")
    assert table["task"].labels == ("a", "b")
    assert [table[name][:].tolist() for name in ("task", "unit")] == [[0, 0, 1, 1], [7, 7, 7, 8]]


@pytest.mark.campaign
def test_like_sheets_are_joined_beside_one_of_settings(calamine, tmp_path):
    steps = [["obs", "action", "reward"], *([step + 0.5, step % 2, 1.5] for step in range(5))]
    sheets = {"Config": [["key", "value"], ["seed", 3], ["gamma", 0.9]], "one": steps, "two": steps}
    assert replaycli.convert(write_book(tmp_path / "a.xlsx", sheets)).written.rows == 10


def test_a_part_whose_name_is_damaged_is_not_done_without(read, tmp_path):
    before, _, after = (BOOKS / "log.xlsx").read_bytes().rpartition(b"xl/styles.xml")
    (tmp_path / "a").write_bytes(before + b"xl/stylez.xml" + after)
    with pytest.raises(InputError, match="damaged workbook"):
        read(tmp_path / "a")
