import csv
import gzip
import io
import random
import subprocess
import sys
from contextlib import ExitStack
from datetime import datetime, timezone

import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.schema import REQUIRED_NAMES
from replaycli.sources.columns import annotations_of
from replaycli.sources.files import csv_files, csv_parsers, text_encodings
from replaycli.sources.files.change_detection import FileWatcher
from replaycli.sources.files.folders import UnknownFormatError, Unread
from replaycli.sources.files.formats import load
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.spool import Spool
from replaycli.spreadsheets import as_cell
from tests.support import run

ROWS = {"unit": ["a", "b", "a"], "temp": [1.5, -20.25, 3.0], "n": [1, 2, 3]}
CLEAN = "unit,temp,n\na,1.5,1\nb,-20.25,2\na,3,3\n"


def plain(node):
    """Lists of values or texts, with None where they are absent. A doubt stands for its column."""
    if isinstance(node, dict):
        return {name: plain(member) for name, member in node.items()}
    if not hasattr(node, "dtype"):
        return node
    column = annotations_of(node)
    values = (node[:] if column.labels is None else np.array(column.labels, object)[node[:]]).tolist()
    absent = [False] * len(values) if column.absent is None else column.absent[:]
    return column.doubt or [None if gone else value for value, gone in zip(values, absent, strict=True)]


@pytest.fixture
def table(tmp_path):
    """Gives a file's columns, and what was said of it."""

    def read(text, name="log.csv", /, **pins):
        if text is not None:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        with ExitStack() as open_files:
            loading = Loading(Spool(open_files, FileWatcher()), pins)
            return plain(load(tmp_path / name, loading)), "\n".join(map(str, loading.facts))

    return read


@pytest.fixture(params=["python", "pandas", "pyarrow"])
def small_blocks(request, monkeypatch):
    """Streams any file in blocks of a few lines, through one parser."""
    use_parser(request.param, monkeypatch)


def use_parser(name, monkeypatch, size=200):
    if name == "pyarrow":
        pytest.importorskip("pyarrow")
    monkeypatch.setattr(csv_files, "quick_parser", lambda: getattr(csv_parsers, f"_with_{name}", None))
    monkeypatch.setattr(csv_files, "QUICK_BYTES", 0)
    monkeypatch.setattr(csv_files, "FIRST_BLOCK_BYTES", size // 2)
    monkeypatch.setattr(text_encodings, "CHUNK_BYTES", size)


SAVED = {
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "spaces": (CLEAN.replace(",", "   "), ""),
    "bars": ("| unit | temp | n |\n|---|---|---|\n| a | 1.5 | 1 |\n| b | -20.25 | 2 |\n| a | 3 | 3 |\n", ""),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), "commas were read as decimal points"),
    "sep line": ("sep=!\n" + CLEAN.replace(",", "!"), ""),
    "CR": (CLEAN.replace("\n", "\r"), ""),
    "CR CR LF": (CLEAN.replace("\n", "\r\r\n"), ""),
    "quoted": ('"unit", "temp", "n"\n"a", "1.5", "1"\n"b", "-20.25", "2"\n"a", "3", "3"', ""),
    "single quotes": ("'unit','temp','n'\n'a',1.5,1\n'b',-20.25,2\n'a',3,3\n", ""),
    "titles": ("Kiln 4, west,,\nExported:,2024-01-01,\n,,\n" + CLEAN, "skipped 2 lines above the header"),
    "groups": ("what,measured,measured\n" + CLEAN, "skipped 1 line above the header"),
    "behind #": ("# made by a script\n# " + CLEAN, "skipped 1 line above the header"),
    "comments": (CLEAN.replace("b,", "# b,9,9\n\n , ,\n#it's \"odd\nb,"), "comments among the rows, first on line 3"),
    "trailing separators": (CLEAN.replace("\n", ",\n"), ""),
    "in the rows only": (CLEAN.replace("\n", ",\n").replace("n,\n", "n\n"), ""),
    "concatenated": (CLEAN.replace("b,", "\ufeffunit,temp,n\nb,"), "repeated, first on line 3"),
    "units": (CLEAN.replace("n\n", "n\n,°C,-\n"), "skipped line 2, which holds units"),
    "totals": (CLEAN + "Total,-15.75,6\n", "left out line 5 of log.csv, which seems to be totals"),
    "bare totals": (CLEAN + ",-15.75,6\n", "left out line 5 of log.csv, which seems to be totals"),
    "footer": (CLEAN + "\n(3 rows)\nSource: plant,,\n", "line 7 of log.csv, which seems to be a footer"),
    "gzip": (gzip.compress(CLEAN.encode()), ""),
    **{name: (CLEAN.encode(name), "") for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le")},
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving(table, way):
    columns, said = table(SAVED[way][0])
    assert columns == ROWS
    assert SAVED[way][1] in said and bool(said) == bool(SAVED[way][1])


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["Größe", "20 °C", "café"]),
        ("cp1251", ["открыть дверь", "повернуть налево", "ждать"]),
        ("cp1250", ["otwórz drzwi", "skręć w lewo", "włącz światło"]),
        ("cp932", ["ドアを開ける", "左に曲がる", "待つ"]),
        ("gb18030", ["打开房间的门", "向左转弯", "等待一下"]),
    ],
)
def test_a_guessed_encoding_is_shown(table, encoding, words):
    columns, said = table(
        "".join(f"{word},{n}\n" for n, word in zip("n123", ["task", *words], strict=True)).encode(encoding)
    )
    assert columns["task"] == words
    assert f"read as {encoding}, which gives {words[0]!r}" in said


def test_bytes_are_never_replaced(table):
    with pytest.raises(InputError, match=r"line 6 is not valid utf-8; .* --pin encoding="):
        table(b"a,b\n" + "é,1\n".encode() * 4 + b"\xe9,2\n")
    assert table("a,b\nж,1\n".encode("koi8-r"), encoding="koi8-r") == ({"a": ["ж"], "b": [1]}, "")


def test_quotes_and_brackets(table):
    text = 'text,n\n"a, ""b""\r\nc",1\n5" pipe,2\n"say \\"hi\\", go",3\n"Hi" she said,4\n'
    assert table(text)[0]["text"] == ['a, "b"\nc', '5" pipe', 'say "hi", go', '"Hi" she said']
    columns, _ = table("s,t,info\n[1, 2],[1. 2.\n 3.],{'a': 1}\n[3, 4],[4. 5.\n 6.],{'a': 2, 'b': {'c': '0,7'}}\n")
    assert columns == {
        "s": [[1, 2], [3, 4]],
        "t": [[1, 2, 3], [4, 5, 6]],
        "info": {"a": [1, 2], "b": {"c": [None, "0,7"]}},
    }


@pytest.mark.parametrize("options", [{}, {"delimiter": ","}, {"delimiter": "\t", "header": "my results"}])
def test_bare_numbers_are_one_array(table, options):
    values = np.random.default_rng(0).normal(size=(5, 3))
    np.savetxt(file := io.BytesIO(), values, **options)
    assert table(file.getvalue(), "rows.txt")[0] == values.tolist()


def test_headings(table):
    assert table(",a\n0,5\n1,6\n")[0] == {"unnamed_0": [0, 1], "a": [5, 6]}
    assert table('"a" "b"\n"1" 5 6\n"2" 7 8\n', "r.txt")[0] == {"unnamed_0": [1, 2], "a": [5, 7], "b": [6, 8]}
    assert table("0,1\n0.5,1.5\n2.5,3.5\n")[0] == {"0": [0.5, 2.5], "1": [1.5, 3.5]}
    assert table("2023,2024\n5,6\n7,8\n", header=1)[0] == {"2023": [5, 7], "2024": [6, 8]}
    assert table("when,a,when\n1,2,3\n")[0] == {"when": [1], "a": [2], "when (column 3)": [3]}
    assert table("# u,v,x,y\na,b,,1\na,c,2,3\na,c,4,5\n")[0]["y"] == [1, 3, 5]
    assert table("who,what\nann,\n\nbob,left\ncy,right\n")[0]["who"] == ["ann", "bob", "cy"]
    assert table("a b!c\n1 2!3\n", separator="!")[0] == {"a b": ["1 2"], "c": [3]}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('a,b,c\n1,"x\ny",3\n\n4,5\n7,8,9\n', "line 5 has 2 cells, but the header on line 1 has 3"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cells"),
        ("a,b\n1,5,2,5\n2,5,3,5\n", "line 2 has 4 cells"),
        ("a,b\n1,2\nPart two\n3,4\n", "line 3 has 1 cell"),
        ("1,2\n3,4,5\n6,7,8\n9,9,9\n", "line 1 has 2 cells, but the table has 3"),
        ("obs,action,obs\n1,2,3\n", "two columns are called obs"),
        ("obs,action\n", "no rows"),
    ],
)
def test_refusals(table, text, error):
    with pytest.raises(InputError, match=error):
        table(text)


@pytest.mark.parametrize(
    "text",
    [
        "A policy, trained with SAC.\nThe state, action and reward are logged.\nSee the paper, page 3.\n",
        "2024-01-01 10:00:00,123 INFO start\n2024-01-01 10:00:01,456 INFO go on\n2024-01-01 10:00:02,456 WARN no\n",
        "epoch 1 loss 0.5\nepoch 2 loss 0.4\nepoch 3 loss 0.3\n",
        "lr: 0.001\ngamma: 0.99\nsteps: 1000\nseed: 1\n",
        "for state, action in pairs:\n    add(state, action)\n    print(1, 2)\n",
        "1.2\n",
    ],
)
def test_other_text_is_not_claimed(table, text):
    with pytest.raises(UnknownFormatError):
        table(text, "notes.txt")


def test_a_table_beside_other_steps_stays_unread(table, tmp_path):
    (tmp_path / "progress.csv").write_text("loss,fps\n1,2\n3\n4,5\n")
    (tmp_path / "plant.csv").write_text(CLEAN)
    np.savez(tmp_path / "steps.npz", obs=np.zeros(3), action=np.zeros(3))
    members, said = table(None, "")
    assert isinstance(members["progress"], Unread) and isinstance(members["plant"], Unread) and not said
    assert table(None, "", select="plant")[0]["plant"] == ROWS
    (tmp_path / "steps.npz").unlink()
    (tmp_path / "progress.csv").unlink()
    assert table(None, "")[0] == {"plant": ROWS}


def test_what_is_ambiguous_names_its_pin(table):
    text = "day;flow;n\n02/02/2024;7;1\n01/02/2024;1.234;abc\n03/02/2024;2.000;3\n"
    columns, _ = table(text)
    assert columns["day"].startswith("line 3 has '01/02/2024'") and "--pin dates=day-first" in columns["day"]
    assert columns["flow"].startswith("line 3 has '1.234'") and "--pin decimal=comma" in columns["flow"]
    assert columns["n"] == "line 3 has 'abc' among numbers; correct the file, or pass --pin text=n if it is text"
    columns, _ = table(text, dates="month-first", decimal="comma", text=("N",))
    assert columns == {"day": [1706832000, 1704153600, 1709337600], "flow": [7, 1234, 2000], "n": ["1", "abc", "3"]}
    assert "in a, '1.234' was read as 1234" in table("a;b\n1.234;0,5\n")[1]
    assert table("a,b\n1.234,1\n2.345,1\n")[0]["a"] == [1.234, 2.345]
    assert "where other columns have decimal points" in table('at,r\n"3,4",0.5\n"3,10",1\n')[0]["at"]


def test_columns_that_are_not_what_they_seem(table):
    columns, said = table("id,hour,move,gap,s,ragged\n007,07,none,NA,[1 ... 2],[1]\n7,12,None,n/a,[1 ... 2],[1 2]\n")
    assert "printed with ... in place" in columns.pop("s") and "line 3 has '[1 2]', of shape (2,)" in columns.pop(
        "ragged"
    )
    assert columns == {"id": ["007", "7"], "hour": [7, 12], "move": ["none", "None"], "gap": None}
    assert "--pin text=hour keeps them" in said and "both 'none' and 'None'" in said
    assert "line 3 of log.csv may hold totals" in table("kind,n\npart,1\ntotal,2\npart,5\n")[1]


def test_late_evidence_settles_earlier_rows(table, small_blocks):
    early, late = "01/02/2024;1.234;5;NA;7;1;1\n" * 40, "13/02/2024;7;0,5;left;x;true;9007199254740993\n"
    columns, _ = table("day;flow;temp;move;n;on;big\n" + early + late + early)
    assert columns.pop("n").startswith("line 42 has 'x' among numbers")
    assert {name: values[39:41] for name, values in columns.items()} == {
        "day": [1706745600, 1707782400],
        "flow": [1234, 7],
        "temp": [5, 0.5],
        "move": ["NA", "left"],
        "on": [True, True],
        "big": [1, 2**53 + 1],
    }


@pytest.mark.campaign
def test_aligned_columns_and_spaces_after_separators(table, small_blocks):
    expected = {"a": [0.5, -10.5] * 40, "b": ["x y", "z"] * 40, "c": [None, 2.5] * 40}
    assert table("a b c\n" + '  0.5   "x y" NA \r\n-10.5 z\t2.5\n' * 40)[0] == expected
    assert table("a, b, c\n" + "0.5, x y, \n-10.5, z, 2.5\n" * 40)[0] == expected


@pytest.mark.campaign
def test_a_short_line_far_down_is_named(table, small_blocks):
    with pytest.raises(InputError, match="line 122 has 2 cells"):
        table("a,b,c\n" + '0.5,"x\ny",z\n\n' * 40 + "0.5,x\n" + "0.5,x,z\n" * 40)


def random_file(rng):
    """Columns of every kind, with rare cells and lines of other kinds."""
    start = datetime(2024, 1, 1, tzinfo=timezone.utc).timestamp()

    def time():
        return datetime.fromtimestamp(start + rng.random() * 1e7, timezone.utc)

    kinds = [
        lambda: repr(rng.gauss(0, 1) * 10 ** rng.randint(-20, 12)),
        lambda: f"{rng.uniform(1, 900):.3f}",
        lambda: f"{rng.uniform(-9, 9):.2f}".replace(".", ","),
        lambda: str(rng.randint(-50, 50)),
        lambda: str(rng.randint(0, 1)),
        lambda: rng.choice(["True", "False"]),
        lambda: rng.choice(["left", "turn, right", 'say "hi"', "two\nlines", "é"]),
        lambda: time().isoformat(),
        lambda: f"{time():%Y-%m-%d %H:%M:%S}",
        lambda: f"{time():%d/%m/%Y}",
        lambda: str([rng.randint(0, 9), rng.random()]),
    ]
    odd = [
        "",
        "",
        " ",
        "NA",
        "nan",
        "inf",
        "abc",
        "007",
        "0x1F",
        "+5",
        "1e400",
        str(2**63 + 1),
        " 4 ",
        "1_0",
        "true",
        "-",
    ]
    columns, separator = rng.choices(kinds, k=rng.randint(2, 5)), rng.choice(",;\t")
    names, ending = [f"c{letter}" for letter in "abcde"[: len(columns)]], rng.choice(["\n", "\r\n"])
    lines = [
        "",
        "  ",
        separator * (len(names) - 1),
        "# a note",
        separator.join(names),
        "Total" + f"{separator}1" * (len(names) - 1),
    ]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=rng.choice([0, 0, csv.QUOTE_ALL]))
    writer.writerow(names)
    for row in range(150):
        writer.writerow([rng.choice(odd) if row > 5 and rng.random() < 0.004 else kind() for kind in columns])
        file.write(rng.choice(lines) + ending if rng.random() < (0.02 if row < 149 else 0.5) else "")
    return file.getvalue()


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(150))
@pytest.mark.parametrize("parser", ["pandas", "pyarrow", "python"])
def test_blocks_and_parsers_change_nothing(table, monkeypatch, parser, seed):
    text = random_file(random.Random(seed))
    whole = table(text)[0]
    use_parser(parser, monkeypatch, 600)
    assert repr(table(text)[0]) == repr(whole)


def test_our_own_text_comes_back_as_it_was(table):
    texts = [
        "",
        "007",
        "true",
        "=1+1",
        "2024-01-01",
        "Jan 5",
        " a ",
        "'",
        "NA",
        "none",
        "[1]",
        "a\r\nb",
        "e\u0301",
        "#",
    ]
    texts += ["PT1S", "wahr", "Total", "missing", "tensor(1)", "May 5 2024", "a\0", "-", "1", "nan", "np.True_"]
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    header = [*(f"{text}!{place}" for place, text in enumerate(texts)), *REQUIRED_NAMES]
    # Before Python 3.11, the csv module can't write a NUL.
    writer.writerow(as_cell(text).replace("\0", "NUL") for text in header)
    writer.writerows([[as_cell(text).replace("\0", "NUL") for text in texts] + [1] * len(REQUIRED_NAMES)] * 2)
    columns, said = table(file.getvalue().replace("NUL", "\0"))
    assert [columns[f"{text}!{place}"] for place, text in enumerate(texts)] == [[text] * 2 for text in texts]
    assert not said


def test_a_doubt_is_refused_with_a_way_out(tmp_path):
    lines = [f"{step}.234;{step % 2};{step + 1}.234;0" for step in range(1, 9)]
    (source := tmp_path / "log.csv").write_text("\n".join(["obs;action;next_obs;done", *lines]))
    refusal = run("convert", source, "-o", tmp_path / "a.h5")
    assert refusal.exit_code == 1 and "line 2 has '1.234'" in refusal.stderr
    assert run("convert", source, "-o", tmp_path / "a.h5", "--pin", "decimal=comma").exit_code == 0
    with replaycli.open(tmp_path / "a.h5") as buffer:
        assert buffer[:2]["observations"].ravel().tolist() == [1234, 2234]


@pytest.mark.campaign
def test_pandas_is_not_imported_beside_pyarrow(tmp_path):
    pytest.importorskip("pyarrow")
    lines = (f"{row / 7},{row % 30},left,2024-01-01,{row % 9 or ''}\n" for row in range(20_000))
    (tmp_path / "log.csv").write_text("obs,reward,action,day,n\n" + "".join(lines))
    code = "import sys, replaycli; replaycli.convert(sys.argv[1]); assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "log.csv"], check=True)
