"""JSON in pandas' orientations, and JSON lines by either parser, give the columns that were written."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.sources.columns import absent_mask, annotations_of
from replaycli.sources.files import json_files, json_text
from replaycli.sources.files.json_arrow import ArrowParser
from replaycli.sources.texts import item_in
from replaycli.sources.values import Frame, UnusableColumn
from tests.support import assert_same_rows

ROWS = 12
START = 1_704_067_200


def steps(count=ROWS):
    return [
        {"obs": [n / 2, n + 1.5], "action": n % 3, "reward": n / 4, "next_obs": [n / 2 + 0.5, n + 2.5], "done": False}
        for n in range(count)
    ]


def values_of(column):
    """Python's values, with None where a row is absent."""
    if isinstance(column, dict):
        return {key: values_of(member) for key, member in column.items()}
    if column is None or isinstance(column, UnusableColumn):
        return column
    if annotations_of(column).labels is not None and len(column.shape) == 1:
        return [item_in(column, row) for row in range(column.shape[0])]
    return [None if absent else row for row, absent in zip(column[:].tolist(), absent_mask(column)[:], strict=True)]


def as_lines(path, values, end="\n"):
    path.write_text("".join(json.dumps(value, ensure_ascii=False) + end for value in values), "utf-8")
    return path


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(json_text, "FIRST_CHUNK_BYTES", 500)
    monkeypatch.setattr(json_text, "CHUNK_BYTES", 500)


INDEXES = {
    "plain": range(ROWS),
    "shuffled": [7 * n % ROWS for n in range(ROWS)],
    "text": [f"row {chr(122 - n)}" for n in range(ROWS)],
    "repeated": [n % 5 for n in range(ROWS)],
}
ORIENTATIONS = [
    (orient, index)
    for orient in ("columns", "index", "records", "split", "table")
    for index in INDEXES
    if index != "repeated" or orient not in ("columns", "index")
]


@pytest.mark.sweep(6)
@pytest.mark.parametrize(("orient", "index"), ORIENTATIONS)
def test_orientations(tmp_path, read, orient, index):
    times = pd.to_datetime(START + np.arange(ROWS), unit="s")
    frame = pd.DataFrame(steps()).assign(mode=["b", None, "a"] * 4, when=times).set_axis(INDEXES[index])
    frame.to_json(tmp_path / "a", orient=orient, date_format="iso")
    table = read(tmp_path / "a")
    assert isinstance(table, Frame) and annotations_of(table["when"]).times
    expected = pd.DataFrame(steps()).to_dict("list") | {"mode": ["b", None, "a"] * 4}
    expected["when"] = list(range(START, START + ROWS))
    kept = orient in ("split", "table") or (index != "plain" and orient != "records")
    assert values_of(table) == expected | ({"index": list(INDEXES[index])} if kept else {})


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_the_states_say_when_the_index_is_the_order(tmp_path, read, orient):
    pd.DataFrame(steps()).sample(frac=1, random_state=0).to_json(tmp_path / "a", orient=orient)
    assert values_of(read(tmp_path / "a")["reward"]) == [n / 4 for n in range(ROWS)]


def test_keys_that_were_sorted_as_text_or_are_repeated(tmp_path, read):
    columns = {name: {str(n): n for n in range(ROWS)} for name in ("speed", "pedal")}
    (tmp_path / "a").write_text(
        json.dumps(columns | {"obs": columns["speed"], "act": columns["pedal"]}, sort_keys=True)
    )
    assert values_of(read(tmp_path / "a")["speed"]) == list(range(ROWS))
    (tmp_path / "a").write_text('{"obs": {"0": 1, "1": 2, "0": 3}, "action": {"0": 4, "1": 5, "0": 6}}')
    assert values_of(read(tmp_path / "a")) == {"obs": [1, 2, 3], "action": [4, 5, 6], "index": [0, 1, 0]}


@pytest.mark.parametrize(
    "value",
    [
        {"train": {"rate": 1, "size": 2}, "test": {"rate": 3, "size": 4}},
        {"obs": {"0": [1, 2], "1": [3]}, "action": {"0": [1, 0], "1": [1]}},
        {"0": {"obs": [1, 2, 3], "action": [0, 1]}, "1": {"obs": [1, 2], "action": [1]}},
        [{"name": "a", "sizes": {"x": 1}}, {"name": "b", "sizes": {"x": 2}}],
    ],
)
def test_other_values_are_no_tables(tmp_path, read, value):
    assert read(as_lines(tmp_path / "a", [value])) == value


def varied(count):
    """Steps with every kind of value, some of which change their type or appear only late."""
    rows = steps(count)
    for n, row in enumerate(rows):
        row |= {"id": 2**62 + n, "note": f"a\u2028{n % 2}", "day": "2024-01-01", "flag": None if n % 7 else True}
        row |= {"info": {"deep": {"x": n}, **({"score": 1.5} if n % 5 == 4 else {})} if n % 9 else None}
        row |= {
            "gain": n if n < 20 else n + 0.5,
            "odd": [float("inf") if n in (0, 25) else 0.5, None if n == 33 else 1.0],
        }
        row |= {"big": 0.5 if n == 0 else 2**53 + 1 if n == 50 else 1, "tags": [1] * (1 + (n == 41))}
        row |= {"late": "x"} if n > 44 else {}
    return rows


@pytest.mark.parametrize("parser", ["python", "arrow"])
def test_lines_of_steps(tmp_path, read, small_chunks, monkeypatch, parser):
    parsed, parse = [], ArrowParser.parse
    monkeypatch.setattr(ArrowParser, "parse", lambda *given: parsed.append(parse(*given)) or parsed[-1])
    pytest.importorskip("pyarrow") if parser == "arrow" else monkeypatch.setitem(sys.modules, "pyarrow.json", None)
    rows = varied(60)
    table = read(as_lines(tmp_path / "a", rows))
    assert any(batch is not None for batch in parsed) == (parser == "arrow")
    found = values_of(table)
    for key in ("obs", "action", "done", "id", "note", "flag", "gain", "late"):
        assert found[key] == [row.get(key) for row in rows], key
    assert found["info"]["deep"]["x"] == [n if n % 9 else None for n in range(60)]
    assert found["info"]["score"] == [1.5 if n % 5 == 4 and n % 9 else None for n in range(60)]
    assert found["day"] == [START] * 60 and np.isnan(found["odd"][33][1]) and found["odd"][0][0] == np.inf
    assert annotations_of(table["big"]).rounded
    assert annotations_of(table["tags"]).lengths[:].tolist() == [len(row["tags"]) for row in rows]


@pytest.mark.parametrize("end", ["\r\n", "\n\n \n", "", "\r"])
def test_whatever_lies_between_values(tmp_path, read, small_chunks, end):
    assert values_of(read(as_lines(tmp_path / "a", steps(30), end))["reward"]) == [n / 4 for n in range(30)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(tmp_path, read, small_chunks, encoding):
    path = as_lines(tmp_path / "a", [row | {"site": "Zürich"} for row in steps(30)], "\r\n")
    path.write_bytes(path.read_bytes().decode().encode(encoding))
    assert values_of(read(path)["site"]) == ["Zürich"] * 30


@pytest.mark.parametrize(("title", "end"), [("```json", "```"), ("// made today\n", "# end"), ("Run 7, hall B", "")])
def test_lines_around_the_values(tmp_path, read, title, end):
    path = as_lines(tmp_path / "a", steps(3))
    path.write_text(f"{title}\n{path.read_text()}{end}")
    assert values_of(read(path)) == pd.DataFrame(steps(3)).to_dict("list")


@pytest.mark.parametrize("form", ["lines", "columns", "columns beside settings"])
def test_values_that_were_saved_as_strings(tmp_path, read, form):
    columns = {"obs_0": ["0.5", "2"], "action": ["1", "2"], "reward": [1.5, "n/a"], "run_id": ["007", "7"]}
    columns |= {"day": ["01.01.2024", "13.01.2024"], "unclear": ["01/02/2024"] * 2, "obs_x": ["1.5", "2"]}
    values = {"lines": pd.DataFrame(columns).to_dict("records"), "columns": [columns]}
    table = read(as_lines(tmp_path / "a", values.get(form, [{"fps": 10, "data": columns}])))
    table = table.get("data", table)
    spelled = {"obs_0": [0.5, 2], "obs_x": [1.5, 2], "reward": [1.5, None], "day": [START, START + 12 * 86_400]}
    found = {key: one if isinstance(one, list) else values_of(one) for key, one in table.items()}
    assert found == columns | spelled
    assert "--pin dates=day-first" in table["unclear"].doubt


def test_values_that_span_lines_and_chunks(tmp_path, read, small_chunks):
    (tmp_path / "a").write_text("\n".join(json.dumps(row, indent=1) for row in steps(30)))
    assert values_of(read(tmp_path / "a")["obs"]) == [row["obs"] for row in steps(30)]
    (tmp_path / "a").write_text(json.dumps(steps(300), indent=1))
    assert values_of(read(tmp_path / "a")["obs"]) == [row["obs"] for row in steps(300)]


@pytest.mark.parametrize(
    ("line", "text", "fault"),
    [
        (40, '{"obs": [1.0, 2', "cut short in line 40"),
        (40, '{"obs": [1.0, 2.0], "act', "cut short in line 40"),
        (40, '{"done": fal', "cut short in line 40"),
        (25, "{'obs': 1}\n", "not go on as JSON in line 25"),
        (25, '{"obs": [1.0, 2.0], "act\n', "not go on as JSON in line 25"),
        (25, "[1, 2]\n", "line 25 is a list of 2 items"),
    ],
)
def test_a_bad_line_is_named(tmp_path, read, small_chunks, line, text, fault):
    lines = [json.dumps(row) + "\n" for row in steps(40)]
    lines[line - 1], lines[3] = text, "\n"
    (tmp_path / "a").write_text("".join(lines))
    with pytest.raises(InputError, match=fault):
        read(tmp_path / "a")


def test_keys_that_keep_changing_are_bounded(tmp_path, small_chunks):
    rows = [row | {"info": {f"id{n}": 1, "kept": n}} for n, row in enumerate(steps(60))]
    with replaycli.limits(sparse_keys=10):
        result = replaycli.convert(as_lines(tmp_path / "a", rows), tmp_path / "out.h5")
    assert "keeps gaining keys" in result.warnings[0]
    with replaycli.open(result.written.path) as buffer:
        assert buffer[:]["infos/kept"].tolist() == list(range(60)) and len(buffer.fields) < 35


def episodes():
    walks = [np.random.default_rng(n).normal(size=(35 + n, 3)).cumsum(axis=0).tolist() for n in range(6)]
    return [
        [
            {"obs": now, "action": t % 2, "reward": t / 3, "next_obs": after, "done": after is walk[-1]}
            | {"info": {"mode": "ab"[t % 2]}}
            for t, (now, after) in enumerate(zip(walk, walk[1:], strict=False))  # noqa: RUF007
        ]
        for walk in walks
    ]


LINES = {
    "tuples": lambda: [[*row.values(), {}][:5] for rows in episodes() for row in rows],
    "tuples with infos": lambda: [list(row.values()) for rows in episodes() for row in rows],
    "lists of steps": episodes,
    "lists of tuples": lambda: [[list(row.values()) for row in rows] for rows in episodes()],
    "steps inside": lambda: [{"seed": n, "steps": rows} for n, rows in enumerate(episodes())],
    "columns": lambda: [{"task": "walk", **pd.DataFrame(rows).to_dict("list")} for rows in episodes()],
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("form", LINES)
def test_many_lines_of_other_forms_are_read_as_a_few_are(tmp_path, monkeypatch, form):
    path = as_lines(tmp_path / "a", LINES[form]())
    replaycli.convert(path, tmp_path / "few.h5")
    monkeypatch.setattr(json_files, "MOST_HELD_BYTES", 0)
    replaycli.convert(path, tmp_path / "many.h5")
    with replaycli.open(tmp_path / "few.h5") as few, replaycli.open(tmp_path / "many.h5") as many:
        assert_same_rows(many[:], few[:])
        assert few[:]["observations"].tolist() == [row["obs"] for rows in episodes() for row in rows]


def test_a_layout_that_has_rows_still_fits(tmp_path, read):
    path = as_lines(tmp_path / "a", steps())
    assert replaycli.convert(path, tmp_path / "out.h5", pin=["axes=time, fields"]).written.rows == ROWS
