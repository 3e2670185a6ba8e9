"""`convert` takes data that is in memory, and gives the rows that the same data would give from a file."""

import datetime as dt
import enum
import itertools
import re
import tracemalloc
from collections import deque, namedtuple
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.errors import InputError, LayoutError, OutputError, UsageError
from replaycli.labels import texts_of
from tests.homemade import episodes_of, rollout

NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
FIELDS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
STEPS = [step for episode in episodes_of(rollout("balance")) for step in episode]
COLUMNS = {name: np.array(values) for name, values in zip(NAMES, zip(*STEPS, strict=True), strict=True)}
for _values in COLUMNS.values():
    _values.flags.writeable = False
ROWS = len(STEPS)
ENDS = np.flatnonzero(COLUMNS["terminated"] | COLUMNS["truncated"]) + 1
WORDS = ["b", "a", None] * (ROWS // 3) + ["b"] * (ROWS % 3)


def frame():
    return pd.DataFrame({name: list(values) for name, values in COLUMNS.items()})


def reusing_one_array():
    row = SimpleNamespace(obs=STEPS[0][0].copy())
    for step in STEPS:
        row.obs[:] = step[0]
        vars(row).update(zip(NAMES[1:], step[1:], strict=True))
        yield row


def tensors():
    torch = pytest.importorskip("torch")
    return {name: torch.tensor(values, requires_grad=values.dtype.kind == "f") for name, values in COLUMNS.items()}


def table_of(library, maker):
    return getattr(pytest.importorskip(library), maker)({name: values.tolist() for name, values in COLUMNS.items()})


FORMS = {
    "arrays": lambda: COLUMNS,
    "lists": lambda: {name: values.tolist() for name, values in COLUMNS.items()},
    "nested": lambda: {"agent": {"buffer": COLUMNS, "policy": print}},
    "tuples": lambda: STEPS,
    "deque": lambda: deque(STEPS),
    "dicts": lambda: frame().to_dict("records"),
    "namedtuples": lambda: list(map(namedtuple("Step", NAMES)._make, STEPS)),
    "dataclasses": lambda: [kind(*step) for kind in [make_dataclass("Step", NAMES, slots=True)] for step in STEPS],
    "episodes": lambda: [{name: values[a:b] for name, values in COLUMNS.items()} for a, b in zip([0, *ENDS], ENDS)],  # noqa: B905
    "object": lambda: SimpleNamespace(memory=STEPS, position=0, ids=itertools.count()),
    "records": lambda: np.array(STEPS, [(name, values.dtype, values.shape[1:]) for name, values in COLUMNS.items()]),
    "objects": lambda: np.array(STEPS, object),
    "frame": frame,
    "nullable": lambda: frame().astype({"action": "Int64", "reward": "Float64", "terminated": "boolean"}),
    "iterrows": lambda: (row for _, row in frame().iterrows()),
    "generator": reusing_one_array,
    "torch": pytest.param(tensors, marks=pytest.mark.campaign),
    "pyarrow": pytest.param(lambda: table_of("pyarrow", "table"), marks=pytest.mark.campaign),
    "polars": pytest.param(lambda: table_of("polars", "DataFrame"), marks=pytest.mark.campaign),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(data, **options):
    replaycli.convert(data, "out.h5", force=True, **options)
    with replaycli.open("out.h5") as buffer:
        rows = buffer[:]
        return rows | {name: texts_of(rows[name], one.labels) for name, one in buffer.fields.items() if one.labels}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
@pytest.mark.sweep(3)
def test_every_form_gives_the_same_rows(make):
    rows = read(make())
    for field, values in zip(FIELDS, COLUMNS.values(), strict=True):
        np.testing.assert_allclose(rows[field], values, rtol=1e-6)


def test_a_frame_of_many_types():
    data = frame().assign(
        mode=pd.Categorical(WORDS, ["b", "a"]),
        note=pd.array(WORDS, "string"),
        level=pd.array([None, *range(1, ROWS)], "Int16"),
        when=pd.date_range("1970-01-01 09:00", periods=ROWS, freq="s", tz=dt.timezone(dt.timedelta(hours=9))),
        band=pd.cut([0.5] * ROWS, [0, 1]),
    )
    data.index = pd.MultiIndex.from_arrays([["x"] * ROWS, range(ROWS)], names=["plant", None])
    before, rows = data.copy(), read(data)
    assert rows["mode"].tolist() == rows["note"].tolist() == [word or "" for word in WORDS]
    assert (rows["level"].tolist(), rows["level_known"].sum()) == (list(range(ROWS)), ROWS - 1)
    assert (rows["when"].tolist(), set(rows["plant"]), set(rows["band"])) == (list(range(ROWS)), {"x"}, {"(0, 1]"})
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.campaign
def test_levels_of_headings_are_groups():
    columns = {
        ("obs", "x"): COLUMNS["obs"][:, 0],
        ("obs", "y"): COLUMNS["obs"][:, 1],
        ("action", ""): COLUMNS["action"],
    }
    np.testing.assert_array_equal(read(pd.DataFrame(columns))["observations/y"], COLUMNS["obs"][:, 1])


@pytest.mark.campaign
def test_python_s_own_values():
    move, level = enum.Enum("Move", "LEFT"), enum.IntEnum("Level", "LOW")
    extras = {"move": move.LEFT, "level": level.LOW, "day": dt.date(1970, 1, 2), "file": Path("a.png")}
    rows = read(COLUMNS | {name: [value] * ROWS for name, value in extras.items()})
    assert [rows[name][0] for name in extras] == ["LEFT", 1, 86400, "a.png"]


def test_the_history_has_a_name_and_the_checksum_of_the_rows():
    result = replaycli.convert(COLUMNS, "out.h5")
    with replaycli.open(result.written.path) as buffer:
        assert buffer.metadata.history[-1]["inputs"] == [{"name": "<dict in memory>", "checksum": buffer.checksum}]


@pytest.mark.campaign
def test_an_output_is_needed_and_no_row_is_used_up_before_that_is_known():
    rows = iter(STEPS)
    with pytest.raises(UsageError, match=r"the iterator has no file to name the output after"):
        replaycli.convert(rows)
    Path("taken.h5").touch()
    with pytest.raises(OutputError):
        replaycli.convert(rows, "taken.h5")
    assert replaycli.convert(rows, dry_run=True, save_layout="saved.txt").rows == ROWS
    assert replaycli.convert(STEPS, "shards", layout="saved.txt", shard_size=ROWS // 2, dtype="float16").rows == ROWS


@pytest.mark.campaign
def test_a_refusal_offers_keywords_that_work():
    data = {"first": STEPS, "second": STEPS[:20]}
    with pytest.raises(LayoutError, match=r"(?s)^the dict: it holds 2 buffers.*\n  select='first'"):
        read(data)
    unclear = [(step[0], step[2], step[2] + 1, step[3]) for step in STEPS]
    with pytest.raises(LayoutError) as refusal:
        read(unclear, no_guess=True)
    assert "replaycli convert" not in str(refusal.value)
    assert len(read(unclear, map=re.search(r"\n  map='(.*?)'", str(refusal.value))[1])["actions"]) == ROWS


@pytest.mark.campaign
def test_paths_still_name_files():
    replaycli.convert(COLUMNS, "a.h5")
    replaycli.convert(COLUMNS | {"reward": COLUMNS["reward"] + 1}, "b.h5")
    for paths in (np.array(["a.h5", "b.h5"]), {Path("a.h5"), Path("b.h5")}, Path().glob("?.h5")):
        assert replaycli.convert(paths, dry_run=True).rows == 2 * ROWS
    with pytest.raises(UsageError, match="convert_many takes files"):
        replaycli.convert_many(COLUMNS)


def test_what_is_no_buffer_is_refused():
    loop = []
    loop.append(loop)
    for data, reason in (({"a": 1}, "not a replay buffer"), (iter([]), "empty"), (loop, "contain themselves")):
        with pytest.raises(InputError, match=reason):
            read(data)


@pytest.mark.campaign
def test_large_arrays_are_not_copied():
    frames = np.random.default_rng(0).integers(0, 255, (20_000, 100, 100), np.uint8)
    tracemalloc.start()
    try:
        replaycli.convert({"obs": frames, "action": np.arange(len(frames)) % 3}, dry_run=True)
        assert tracemalloc.get_traced_memory()[1] < frames.nbytes / 2
    finally:
        tracemalloc.stop()
