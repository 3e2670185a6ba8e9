"""A value that a row lacks stays visible, and keys that keep changing don't make the file grow with the square."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import replaycli
from tests.homemade import columns_of, converted, episodes_of, rollout, save
from tests.support import run

EPISODES = episodes_of(rollout("walk"))
STEPS = [step for episode in EPISODES for step in episode]
ENDS = np.array([step[4] or step[5] for step in STEPS])
FIRSTS = np.cumsum([0, *map(len, EPISODES)])
NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def absences(folder):
    with replaycli.open(folder / "converted.h5") as buffer:
        facts = buffer.metadata.history[-1]["facts"]
    return {name: one["count"] for one in facts if one["kind"] == "absent" for name in one["fields"]}


def with_infos(infos, steps=STEPS):
    return [(*step[:5], info) for step, info in zip(steps, infos, strict=True)]


def as_dicts(extras):
    return [dict(zip(NAMES, step, strict=True)) | extra for step, extra in zip(STEPS, extras, strict=True)]


def test_absent_integers_and_flags_gain_a_flag(tmp_path):
    infos = [{"lives": np.int16(0), "won": False, "episode": {"r": 1.5, "l": 0}} if end else {} for end in ENDS]
    rows, said = converted(save(tmp_path, with_infos(infos)))
    for name, dtype in {"infos/lives": np.int16, "infos/won": bool, "infos/episode/l": np.int64}.items():
        assert rows[name].dtype == dtype
        assert not rows[name].any()
        np.testing.assert_array_equal(rows[f"{name}_known"], ENDS)
        assert f"{name}_known is false" in said
    np.testing.assert_array_equal(rows["infos/episode/r"], np.where(ENDS, 1.5, np.nan))
    assert "infos/episode/r_known" not in rows
    fields = ["infos/lives", "infos/won", "infos/episode/r", "infos/episode/l"]
    assert absences(tmp_path) == dict.fromkeys(fields, (~ENDS).sum())


def test_a_nan_that_the_source_holds_is_no_absence(tmp_path):
    converted(save(tmp_path, with_infos([{"loss": np.nan} for _ in STEPS])))
    assert absences(tmp_path) == {}


def test_a_flag_never_takes_a_name_that_is_in_use(tmp_path):
    extras = [{"level_known": 7} | ({"level": 3, "next": 1, "weights": 0.5} if end else {}) for end in ENDS]
    rows, said = converted(save(tmp_path, as_dicts(extras)))
    assert (rows["level_known"] == 7).all()
    np.testing.assert_array_equal(rows["level_known_"], ENDS)
    np.testing.assert_array_equal(rows["next_known_"], ENDS)
    assert "next_known" not in rows
    assert "level_known_ is false" in said
    assert set(absences(tmp_path)) == {"level", "next", "source_weights"}


def test_flags_follow_their_rows_round_a_ring(tmp_path):
    infos = [{"row": row} if row % 3 else {} for row in range(len(STEPS))]
    stored = with_infos(infos)
    ring = {"memory": stored[-30:] + stored[:-30], "position": 30, "capacity": len(stored)}
    rows, _ = converted(save(tmp_path, ring))
    np.testing.assert_array_equal(rows["infos/row"], [info.get("row", 0) for info in infos])
    np.testing.assert_array_equal(rows["infos/row_known"], [bool(info) for info in infos])


def test_the_flag_of_an_observation_is_no_part_of_it(tmp_path):
    def state(values):
        return {"x": values} | ({"item": 1} if values[0] > 0 else {})

    rows, _ = converted(save(tmp_path, [(state(s), a, r, state(n), d) for s, a, r, n, d, _ in STEPS]))
    assert {name for name in rows if name.startswith("observations/")} == {"observations/x", "observations/item"}
    np.testing.assert_array_equal(rows["observations_item_known"], rows["observations/x"][:, 0] > 0)
    np.testing.assert_array_equal(rows["next_observations_item_known"], rows["next_observations/x"][:, 0] > 0)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("form", ["column", "dict of columns", "dicts", "no infos", "one value"])
def test_episodes_that_lack_a_key(tmp_path, form):
    episodes = [columns_of(episode) for episode in EPISODES]
    for number, episode in enumerate(episodes):
        count, has = len(episode["actions"]), number == 1
        levels = {"level": np.full(count, 4)} if has else {}
        episode |= {
            "column": levels,
            "dict of columns": {"infos": {"x": np.ones(count), **levels}},
            "dicts": {"infos": [{"name": "text"} | ({"level": 4} if has else {})] * count},
            "no infos": {"infos": levels},
            "one value": {"level": 4} if has else {},
        }[form]
    rows, _ = converted(save(tmp_path, episodes))
    name, has = "level" if "level" in rows else "infos/level", np.isin(np.arange(len(STEPS)), range(*FIRSTS[1:3]))
    np.testing.assert_array_equal(rows[name], 4 * has)
    np.testing.assert_array_equal(rows[f"{name}_known"], has)
    assert absences(tmp_path) == {name: (~has).sum()}


def test_an_episode_that_lacks_its_rewards_is_refused(tmp_path):
    episodes = [columns_of(episode) for episode in EPISODES]
    del episodes[2]["rewards"]
    with pytest.raises(replaycli.InputError, match="episode 2 has 0 of them"):
        converted(save(tmp_path, episodes))


def test_values_beside_some_episodes(tmp_path):
    episodes = [{"steps": [step[:5] for step in one]} | ({"seed": 0} if n else {}) for n, one in enumerate(EPISODES)]
    with replaycli.open(replaycli.convert(save(tmp_path, episodes)).written.path) as buffer:
        assert buffer.metadata.values["source/episodes/seed_known"].tolist() == [False] + [True] * (len(EPISODES) - 1)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("container", ["json", "frame", "parquet"])
def test_nulls(tmp_path, container):
    columns = {name: values.tolist() for name, values in columns_of(STEPS).items()}
    extras = {"level": 0, "won": False, "score": 0.5, "cell": [0, 1]}
    columns |= {name: [value if end else None for end in ENDS] for name, value in extras.items()}
    path = tmp_path / "old"
    if container == "json":
        path.write_text(json.dumps(columns))
    elif container == "frame":
        frame = pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})
        path.write_bytes(pickle.dumps(frame.astype({"level": "Int64", "won": "boolean"})))
    else:
        pytest.importorskip("pyarrow.parquet").write_table(pytest.importorskip("pyarrow").table(columns), path)
    rows, _ = converted(path)
    for name in ("level", "won", "cell"):
        np.testing.assert_array_equal(rows[f"{name}_known"], ENDS)
    np.testing.assert_array_equal(rows["cell"], np.outer(ENDS, [0, 1]))
    assert absences(tmp_path) == dict.fromkeys(extras, (~ENDS).sum())


def changing_keys(form):
    """A new key in each row, beside statistics at each episode's end."""
    keys = [
        {f"group{row % 20}": {f"id{row}": 1.0}} if form == "nested" else {f"id{row}": 1.0} for row in range(len(STEPS))
    ]
    infos = [key | ({"score": 2.0} if end else {}) for key, end in zip(keys, ENDS, strict=True)]
    if form == "episodes":
        return [columns_of(one) | {"infos": infos[FIRSTS[n] : FIRSTS[n + 1]]} for n, one in enumerate(EPISODES)]
    return as_dicts(infos) if form == "dict rows" else with_infos(infos)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("form", ["infos", "dict rows", "nested", "episodes"])
def test_keys_that_keep_changing_are_bounded(tmp_path, form):
    conversion = replaycli.convert(path := save(tmp_path, changing_keys(form)), dry_run=True)
    assert len(conversion.fields) < 40
    assert any(name.endswith("score") for name in conversion.fields)
    assert len(conversion.notes) < 5
    [warning] = conversion.warnings
    assert "--limit sparse_keys=VALUE" in warning
    assert run("convert", path, "-o", tmp_path / "all.h5", "--limit", "sparse_keys=1K", "--strict").exit_code == 0
    with replaycli.open(tmp_path / "all.h5") as buffer:
        assert sum("id" in name.rpartition("/")[2][:2] for name in buffer.fields) == len(STEPS)
        assert len(buffer.metadata.history[-1]["notes"]) < 5


def test_any_number_of_statistics_on_last_steps_stay(tmp_path):
    statistics = {f"stat{number}": 1.0 for number in range(150)}
    conversion = replaycli.convert(save(tmp_path, with_infos([statistics if end else {} for end in ENDS])))
    assert {f"infos/{key}" for key in statistics} <= conversion.fields.keys()
    assert not conversion.warnings
    assert sum(note.startswith("150 columns are absent") for note in conversion.notes) == 1
