"""Text and times in pickles, npz and HDF5 files become fields, and lists of names name dimensions."""

import datetime as dt
import pickle
from io import BytesIO
from zoneinfo import ZoneInfo

import h5py
import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.labels import texts_of
from replaycli.sources.columns import absent_mask, annotations_of
from replaycli.sources.files import hdf5_files, numpy_files
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.tables.stacking import fill_missing, series_slot

ROWS = 12
STATES = np.random.default_rng(0).normal(size=(ROWS + 1, 3))
WORDS = ["left", "réchts", "up"] * 4
COLUMNS = {
    "observations": STATES[:-1],
    "actions": np.arange(ROWS) % 3,
    "rewards": np.linspace(0, 1, ROWS),
    "next_observations": STATES[1:],
    "terminals": np.arange(ROWS) % 6 == 5,
}
EPISODES = [{key: values[start : start + 6] for key, values in COLUMNS.items()} for start in (0, 6)]
NOON = dt.datetime(2024, 7, 1, 12, 0, 0, 250000)
SECONDS = 1719835200.25


class Named:
    """Pickles as an enum member does in Python 3.11."""

    def __reduce__(self):
        return getattr, (Named, "LEFT")


def slot_of(value, protocol=4):
    return fill_missing(series_slot("note", load_pickle(BytesIO(pickle.dumps(value, protocol))), []))


def texts_in(column):
    return texts_of(column[:], annotations_of(column).labels).tolist()


def read(path, **options):
    """The rows, with text in place of codes; the fields; the source's values; and the warnings."""
    result = replaycli.convert(path, path.with_name("out.h5"), force=True, **options)
    with replaycli.open(result.written.path) as buffer:
        rows, fields = buffer[:], dict(buffer.fields)
        rows |= {name: texts_of(rows[name], one.labels).tolist() for name, one in fields.items() if one.labels}
        return rows, fields, buffer.metadata.values, result.warnings


def pickled(folder, value):
    (folder / "in.pkl").write_bytes(pickle.dumps(value))
    return folder / "in.pkl"


@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        np.char.encode,
        lambda words: [word.encode() for word in words],
        lambda words: np.array(words, object),
        lambda words: list(np.array(words)),
        lambda words: np.array(words, "T" if np.__version__ >= "2" else "U"),
        pd.Series,
        lambda words: pd.Series(words, dtype="category"),
    ],
)
def test_every_spelling_of_text_gives_the_same_labels(make):
    assert texts_in(slot_of(make(WORDS)).column) == WORDS


@pytest.mark.parametrize("make", [list, tuple, np.array])
def test_words_in_each_row_are_a_vector(make):
    assert texts_in(slot_of([make(["a", "b"]), make(["c", "a"])]).column) == [["a", "b"], ["c", "a"]]


def test_text_in_tuples_and_dicts_keeps_its_own_table():
    slot = slot_of([{"pair": ("x", 1), "why": "late"}, {"pair": ("y", 2)}])
    assert texts_in(slot.parts["/pair/0"]) == ["x", "y"]
    assert texts_in(slot.parts["/why"]) == ["late", ""]
    assert absent_mask(slot.parts["/why"])[:].tolist() == [False, True]


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_gap_among_text_is_absent(gap):
    column = slot_of(["b", gap, "a"]).column
    assert (texts_in(column), absent_mask(column)[:].tolist()) == (["b", "", "a"], [False, True, False])


@pytest.mark.parametrize("protocol", [2, 4])
def test_an_enum_member_is_its_name(protocol):
    assert texts_in(slot_of([Named(), Named()], protocol).column) == ["LEFT", "LEFT"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (["a", 1], "row 0 holds text, where others hold numbers"),
        (["a", NOON], "row 1 holds a datetime64, where the first holds text"),
        ([b"\xff\xd8", b"ok"], "binary data"),
        ([b"\0\1", b"ok"], "binary data"),
        ([bytes(range(256)).decode("latin1")], "binary data"),
        (list("abcd"), "--limit labels="),
    ],
)
def test_text_that_cannot_be_kept_says_why(values, reason):
    with replaycli.limits(labels=3):
        assert reason in slot_of(values).unusable


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "time",
    [
        NOON,
        NOON.isoformat(),
        np.datetime64(NOON, "ns"),
        pd.Timestamp(NOON),
        pd.Timestamp(NOON, tz="UTC").tz_convert(dt.timezone(dt.timedelta(hours=9))),
        NOON.replace(hour=14, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        NOON.replace(hour=14, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
)
def test_times_are_seconds_since_1970(time, protocol):
    column = slot_of([time, None], protocol).column
    np.testing.assert_array_equal(column[:], [SECONDS, np.nan])
    assert column.times


def test_dates_and_durations():
    assert slot_of([dt.date(1970, 1, 2)]).column[:].tolist() == [86400]
    assert slot_of([dt.timedelta(seconds=1.5), pd.Timedelta("2min")]).column[:].tolist() == [1.5, 120]
    assert absent_mask(slot_of(np.array(["2020", "NaT"], "M8[D]")).column)[:].tolist() == [False, True]


def test_times_in_records_that_hold_objects():
    slot = slot_of(np.array([(NOON, "a")], [("when", "M8[us]"), ("what", object)]))
    assert (slot.parts["/when"][:].tolist(), texts_in(slot.parts["/what"])) == ([SECONDS], ["a"])


def test_episodes_with_other_words_share_one_table(tmp_path):
    own = [{"task": "open", "mode": ["b"] * 6}, {"task": "shut it", "mode": np.array(["a", "b"] * 3)}]
    episodes = [episode | more | {"obs_names": ["x", "y", "z"]} for episode, more in zip(EPISODES, own, strict=True)]
    rows, fields, _, warnings = read(pickled(tmp_path, episodes))
    assert rows["task"] == ["open"] * 6 + ["shut it"] * 6
    assert rows["mode"] == ["b"] * 6 + ["a", "b"] * 3
    assert (fields["observations"].names, "obs_names" in fields, warnings) == (("x", "y", "z"), False, ())


@pytest.mark.campaign
def test_text_in_one_episode_and_numbers_in_another_is_left_out(tmp_path):
    episodes = [EPISODES[0] | {"mode": ["a"] * 6}, EPISODES[1] | {"mode": [1] * 6}]
    rows, _, _, warnings = read(pickled(tmp_path, episodes))
    assert "mode" not in rows
    assert warnings == ("mode was not kept: episode 1 holds numbers, where episode 0 holds text",)


@pytest.mark.campaign
def test_a_task_for_each_episode_of_whole_columns(tmp_path):
    rows, _, values, _ = read(pickled(tmp_path, COLUMNS | {"lengths": [6, 6], "task": ["a", "b"], "by": ["c", "d"]}))
    assert (rows["task"], values["source/by/1"]) == (["a"] * 6 + ["b"] * 6, "d")


@pytest.mark.campaign
def test_text_beside_a_list_of_rows(tmp_path):
    steps = list(zip(*COLUMNS.values(), strict=True))
    rows = read(pickled(tmp_path, {"memory": steps, "source": WORDS}), map="obs,action,reward,next_obs,done")[0]
    assert rows["source"] == WORDS


def test_a_frame_keeps_its_categories_codes(tmp_path):
    frame = pd.DataFrame({key: list(values) for key, values in COLUMNS.items()})
    frame["mode"] = pd.Categorical(WORDS, ["up", "unused", "réchts", "left"])
    frame["when"] = pd.Timestamp(NOON, tz="UTC")
    rows, fields, _, _ = read(pickled(tmp_path, frame))
    assert (rows["mode"], fields["mode"].labels) == (WORDS, ("up", "unused", "réchts", "left"))
    assert rows["when"].tolist() == [SECONDS] * ROWS


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.campaign
def test_strings_in_npz_and_hdf5(tmp_path, monkeypatch, large):
    for module in (hdf5_files, numpy_files) if large else ():
        monkeypatch.setattr(module, "MOST_PLAIN_BYTES", 40)
        monkeypatch.setattr(module, "PIECE_BYTES", 48)
    words = [""] * 6 + WORDS[:6]
    np.savez(tmp_path / "in.npz", **COLUMNS, mode=words, state=["x", "y"], env_id="Walk-v0")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.update(COLUMNS | {"state": ["x", "y"], "env_id": "Walk-v0", "mode": words})
    for name in ("in.npz", "in.h5"):
        rows, fields, values, _ = read(tmp_path / name)
        assert (rows["mode"], values["source/state"].tolist()) == (words, [b"x", b"y"])
        assert not {"state", "env_id", "mode_known"} & fields.keys()


@pytest.mark.campaign
def test_text_over_the_limit_stays_metadata_unless_it_has_a_role(tmp_path):
    np.savez(tmp_path / "in.npz", **COLUMNS, mode=WORDS)
    with replaycli.limits(labels=2):
        rows, _, values, warnings = read(tmp_path / "in.npz")
        assert ("mode" in rows, len(values["source/mode"]), "labels=" in warnings[0]) == (False, ROWS, True)
        with pytest.raises(InputError, match="mode can't be the actions: it has too much distinct text"):
            read(tmp_path / "in.npz", map="action=mode")


@pytest.mark.campaign
def test_text_in_records(tmp_path):
    dtype = [(key, values.dtype, values.shape[1:]) for key, values in COLUMNS.items()]
    records = np.array(list(zip(*COLUMNS.values(), np.char.encode(WORDS), strict=True)), [*dtype, ("mode", "S9")])
    np.save(tmp_path / "in.npy", records)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["steps"] = records
    assert [read(tmp_path / name)[0]["mode"] for name in ("in.npy", "in.h5")] == [WORDS, WORDS]


@pytest.mark.parametrize("key", ["feature_names", "observation_names", "state_columns", "obsNames"])
@pytest.mark.sweep(1)
def test_a_list_of_names_names_the_dimensions(tmp_path, key):
    fields = read(pickled(tmp_path, COLUMNS | {key: ["x", "y", "z"], "action_names": ["a", "b", "c"]}))[1]
    assert fields["observations"].names == fields["next_observations"].names == ("x", "y", "z")
    assert fields["actions"].names is None


@pytest.mark.campaign
def test_as_many_names_as_rows_are_no_field(tmp_path):
    np.savez(tmp_path / "in.npz", **{key: values[:3] for key, values in COLUMNS.items()}, obs_names=["x", "y", "z"])
    fields = read(tmp_path / "in.npz")[1]
    assert ("obs_names" in fields, fields["observations"].names) == (False, ("x", "y", "z"))


@pytest.mark.campaign
def test_an_attribute_names_the_dimensions(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.update(COLUMNS | {"extra": STATES[1:]})
        file["observations"].attrs["columns"] = ["x", "y", "z"]
        file["extra"].attrs["names"] = ["too", "few"]
    fields = read(tmp_path / "in.h5")[1]
    assert (fields["next_observations"].names, fields["extra"].names) == (("x", "y", "z"), None)
