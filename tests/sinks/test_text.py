"""Exports show text and names, and `convert` gives them back, with the card."""

import csv
import pickle
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.labels import texts_of
from replaycli.schema import Field
from replaycli.sources.files import hdf5_files, numpy_files
from replaycli.spaces import parse_space
from replaycli.store import buffer as buffers
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer
from tests.support import assert_same_rows, make_rows

PARQUET = pytest.param("parquet", marks=pytest.mark.skipif(not find_spec("pyarrow"), reason="needs pyarrow"))
ACTIONS, NAMES = ("wait", "open", "never used", "close"), ("speed [m/s]", "inlet, temp", "=x")
TASKS = ("=1+1", "", ' öffne, "die"\r\nTür; ', "007", "NaN", "'quoted")
CARD = {"env_id": "Walk-v9", "fps": 20, "observation_space": parse_space("Box(-inf, inf, (3,))"), "lab": {"room": [4]}}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffers, "MOST_BLOCK_ROWS", 16)


def written(tasks=TASKS, names=NAMES, card=CARD, **changes):
    steps = np.arange(33, dtype=np.int32)
    rows = make_rows() | {"actions": np.int32([0, 1, 3])[steps % 3], "task": steps % min(len(tasks), 33)}
    rows |= {"infos/tags": np.stack([steps % 2, steps % 3], 1)} | changes
    fields = {name: Field.of(values) for name, values in rows.items()}
    for name, labels in {"actions": ACTIONS, "task": tasks, "infos/tags": ("c", "b", "a")}.items():
        fields[name] = replace(fields[name], labels=labels)
    fields |= {name: replace(fields[name], names=names) for name in ("observations", "next_observations")}
    return write_buffer(Path("data.h5"), fields, [rows], Metadata(card=card), rows=33).path


def contents(path):
    with replaycli.open(path) as buffer:
        return buffer[:], {name: (one.labels, one.names) for name, one in buffer.fields.items()}, dict(buffer.card)


def texts(path, name):
    rows, tables, _ = contents(path)
    return texts_of(rows[name], tables[name][0]).tolist()


def assert_comes_back(source, to):
    back = replaycli.convert(replaycli.export(source, to=to).path, "back.h5").written.path
    assert_same_rows(contents(back)[0], contents(source)[0])
    assert contents(back)[1:] == contents(source)[1:]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("to", ["d4rl", "minari", "npz", PARQUET])
@pytest.mark.parametrize(
    "tasks",
    [TASKS, ("2024-01-02", "2024-01-01"), ("[1, 2]",), ("",), ("a\0", "\ud800"), tuple(f"t{n}" for n in range(9000))],
    ids=["odd", "dates", "vectors", "empty", "unwritable", "many"],
)
def test_codes_tables_names_and_card_come_back(to, tasks):
    assert_comes_back(written(tasks), to)


@pytest.mark.campaign
@pytest.mark.parametrize("to", ["d4rl", "minari", "npz"])
def test_large_arrays_of_text_come_back(to, monkeypatch):
    monkeypatch.setattr(hdf5_files, "MOST_PLAIN_BYTES", 0)
    monkeypatch.setattr(numpy_files, "MOST_PLAIN_BYTES", 0)
    assert_comes_back(written(), to)


def test_npz_needs_no_pickle_and_has_only_columns():
    with np.load(replaycli.export(written(), to="npz").path) as arrays:
        assert {len(array) for array in arrays.values()} == {33}
        assert all(arrays[name].tolist() == texts("data.h5", name) for name in ("task", "actions", "infos/tags"))


def test_chosen_columns_keep_their_tables():
    path = replaycli.export(written(), to="npz", map="obs=s,action=a,reward=r,next_obs=s2,done=d,task=goal").path
    _, tables, card = contents(replaycli.convert(path, "back.h5").written.path)
    assert (tables["actions"][0], tables["goal"][0], tables["observations"][1], card) == (ACTIONS, TASKS, NAMES, CARD)


def test_d4rl_has_codes_for_learners_and_text_for_the_rest():
    result = replaycli.export(written(), to="d4rl")
    assert any("text of actions is written as codes" in note for note in result.notes)
    with h5py.File(result.path) as file:
        assert file["actions"][:4].tolist() == [0, 1, 3, 0]
        assert file["task"].asstr()[:].tolist() == texts("data.h5", "task")


def test_damaged_tables_are_refused():
    with h5py.File(path := replaycli.export(written(), to="d4rl").path, "a") as file:
        file["actions"][5] = 4
    with pytest.raises(replaycli.InputError, match="actions does not hold codes of the 4 labels"):
        replaycli.convert(path, "back.h5")
    with h5py.File(path, "a") as file:
        file["metadata"].attrs["replaycli_fields"] = "{"
    with pytest.raises(replaycli.InputError, match="damaged"):
        replaycli.convert(path, "back.h5")


def test_a_card_that_was_emptied_stays_so():
    with h5py.File(written(card={}), "a") as file:
        file["metadata/source/env_id"] = "Wrong-v0"
    assert_comes_back("data.h5", "d4rl")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("layout", ["list", "episodes"])
def test_pickles_hold_strings(layout):
    path = replaycli.export(written((*TASKS, "\ud800")), to="pickle", layout=layout, map="action,task,info").path
    rows = pickle.loads(path.read_bytes())
    rows = rows if layout == "list" else [row for episode in rows for row in episode]
    actions, tasks, tags = (texts("data.h5", name) for name in ("actions", "task", "infos/tags"))
    assert rows == [(action, task, {"tags": own}) for action, task, own in zip(actions, tasks, tags, strict=True)]


def test_csv_shows_text_and_names_and_no_formula():
    with replaycli.export(written(), to="csv").path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:4] == [
        "observations[speed [m/s]]",
        "observations[inlet, temp]",
        "observations[=x]",
        "actions",
    ]
    assert [row["task"] for row in rows[:6]] == [f"'{task}" for task in TASKS]
    assert [(row["actions"], row["infos/tags[1]"]) for row in rows[:2]] == [("wait", "c"), ("open", "b")]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("to", "names", "kept"),
    [
        ("csv", NAMES, True),
        *(("csv", names, False) for names in [("2", "1", "0"), ("x", "03", "3"), ("x", "y", "z[7")]),
        ("pickle", NAMES, False),
    ],
)
def test_text_comes_back_without_a_table(to, names, kept):
    words = {"map": "obs=obs,action=action,next_obs=next_obs,done=done,task=task,info=info"} if to == "pickle" else {}
    back = replaycli.convert(replaycli.export(written(names=names), to=to, **words).path, "back.h5").written.path
    assert all(texts(back, name) == texts("data.h5", name) for name in ("actions", "task", "infos/tags"))
    np.testing.assert_array_equal(contents(back)[0]["observations"], make_rows()["observations"])
    assert contents(back)[1]["observations"][1] == (names if kept else None)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("to", ["d4rl", "minari", "npz", PARQUET, "csv", "pickle"])
def test_a_code_without_text_is_refused(to):
    source = written(task=np.full(33, -1, np.int32))
    with pytest.raises(replaycli.InputError, match="task holds the code -1"):
        replaycli.export(source, to=to, map="task" if to == "pickle" else None)
    assert [path.name for path in Path().iterdir()] == ["data.h5"]
