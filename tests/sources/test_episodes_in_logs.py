"""A log's episodes and their order, where no usual heading gives them."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest

import replaycli
from tests.homemade import commands_in
from tests.sources.logs import assert_is_log, interleaved, plant_log, read_log, usual
from tests.support import run

LOG = plant_log([20, 25, 30, 15, 22, 28], seed=1)
NEXT = ("next_x", "next_y")
NUMBERS = LOG.unit.str[-1].astype(int)
TIMES = pd.date_range("2024-03-01", periods=len(LOG), freq="h")
RECORDS = usual(LOG).to_dict("records")


def rows_of(source, output, **options):
    with replaycli.open(replaycli.convert(source, output, **options).written.path) as buffer:
        return buffer[:]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dropped", [NEXT, ("step",), (*NEXT, "done"), (*NEXT, "step")])
@pytest.mark.parametrize("ids", [{"sessionId": LOG.unit}, {"seed": NUMBERS // 2, "episode": NUMBERS % 2}])
def test_ids_are_found_by_the_steps_that_they_link(tmp_path, ids, dropped):
    log = usual(interleaved(LOG), "unit", *dropped).assign(item_id=np.arange(len(LOG)) % 7, **ids)
    rows, fields, conversion = read_log(tmp_path, log)
    assert_is_log(rows, LOG)
    assert fields.keys() >= ids.keys() and not conversion.warnings


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dropped", [NEXT, (*NEXT, "unit"), (*NEXT, "unit", "step")])
def test_ids_that_change_within_episodes_cut_none(tmp_path, dropped):
    rows, _, conversion = read_log(tmp_path, usual(LOG, *dropped).assign(room_id=np.arange(len(LOG)) // 9))
    assert_is_log(rows, LOG)
    assert not conversion.warnings


def test_a_counter_that_starts_again_needs_no_ids(tmp_path):
    assert_is_log(read_log(tmp_path, usual(LOG, *NEXT, "unit", "done"))[0], LOG)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", [{}, {"map": "episode=episode,step=time"}])
def test_times_of_day_pass_midnight(tmp_path, options):
    times = (LOG.time - pd.Timedelta("10min")).dt.strftime("%H:%M")
    rows, _, conversion = read_log(tmp_path, usual(LOG, *NEXT, "step").assign(time=times), **options)
    assert_is_log(rows, LOG)
    assert not conversion.warnings


@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", [{}, {"map": "episode=episode,step=date+time"}])
def test_a_date_and_a_time_order_the_rows_together(tmp_path, options):
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(5 * LOG.step, "h")
    log = usual(LOG, *NEXT, "step").assign(date=times.dt.date, time=times.dt.time)
    assert_is_log(read_log(tmp_path, log.sort_values(["episode", "time"]), **options)[0], LOG)


def test_dates_as_numbers_have_no_gaps_at_the_end_of_a_month(tmp_path):
    days = (pd.Timestamp("2024-02-20") + pd.to_timedelta(LOG.step, "D")).dt.strftime("%Y%m%d")
    assert_is_log(read_log(tmp_path, usual(LOG, *NEXT, "step").assign(date=days))[0], LOG)


def test_dates_that_would_make_the_states_jump_order_nothing(tmp_path):
    log = plant_log([300, 400])
    dates = np.datetime64("1990-01-01") + np.random.default_rng(0).integers(10_000, size=len(log)) ** 2 // 1000
    assert_is_log(read_log(tmp_path, usual(log, *NEXT, "step").assign(released=dates))[0], log)


def test_lines_of_settings_and_summaries_are_no_steps(tmp_path):
    lines = [{"seed": 3}, *(one for row in RECORDS for one in [row, *[{"return": 1.5}] * row["done"]])]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert_is_log(rows_of(tmp_path / "log.jsonl", tmp_path / "log.h5"), LOG)


def test_an_episode_may_say_how_it_ended_beside_its_steps(tmp_path):
    steps = [one[["x", "action", "reward"]].to_dict("records") for _, one in LOG.groupby("unit")]
    episodes = [{"terminated": number % 2 == 0, "steps": one} for number, one in enumerate(steps)]
    rows = rows_of(episodes, tmp_path / "log.h5")
    assert rows["terminals"].tolist() == (LOG.done & (NUMBERS % 2 == 0)).tolist()


def test_episodes_under_names_are_offered_as_one(tmp_path):
    named = {name: [row for row in RECORDS if row["episode"] == f"unit-{n}"] for n, name in enumerate("abcdef")}
    (path := tmp_path / "log.json").write_text(json.dumps(named))
    *_, together = commands_in(run("convert", path).stderr)
    assert run(*together).exit_code == 0
    with replaycli.open(tmp_path / "log.h5") as buffer:
        assert_is_log(buffer[:], LOG)


def test_the_files_of_a_folder_are_each_other_s_evidence(tmp_path):
    first, second = (usual(one, "step") for _, one in list(LOG.groupby("unit"))[:2])
    days = [first.assign(day="01/02/2024", answer="no"), second.assign(day="13/02/2024", answer="maybe")]
    rows, fields, _ = read_log(tmp_path, days, save_layout=tmp_path / "days.layout")
    assert read_log(tmp_path, days, layout=tmp_path / "days.layout")[1] == fields
    assert fields["answer"].labels == ("maybe", "no") and np.ptp(rows["day"]) == 12 * 86_400


def test_no_clock_is_taken_for_an_action_that_is_missing(tmp_path):
    with pytest.raises(replaycli.LayoutError, match="action=COLUMN"):
        read_log(tmp_path, usual(LOG, *NEXT, "action").assign(time=LOG.time))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("column", [{"time": (LOG.step + 15) % 24}, {"T": np.sin(np.arange(len(LOG)))}])
def test_rows_that_are_in_order_stay_so(tmp_path, column):
    log = LOG[LOG.step < 15].assign(done=lambda log: log.step == 14)
    kept = {name: np.asarray(values)[LOG.step < 15] for name, values in column.items()}
    assert_is_log(read_log(tmp_path, usual(log, *NEXT, "step", "done").assign(**kept))[0], log)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "times",
    [{"timestamp": TIMES}, {"timestamp": 1_709_251_200 + LOG.index}, {"date": TIMES.date, "time": TIMES.time}],
)
def test_a_log_that_is_newest_first_is_turned_round(tmp_path, times):
    assert_is_log(read_log(tmp_path, usual(LOG, "unit", "step").assign(**times)[::-1])[0], LOG)


def test_states_that_describe_an_item_don_t_make_it_the_episode(tmp_path):
    items = np.random.default_rng(0).integers(5, size=len(LOG))
    log = usual(LOG, *NEXT, "unit", "step").assign(item_id=items, obs_0=np.sin(items), obs_1=np.cos(items))
    assert read_log(tmp_path, log)[0]["item_id"].tolist() == items.tolist()


def test_an_id_that_is_a_vector_in_the_source_is_stored(tmp_path):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(obs=LOG[["x", "y"]], action=LOG.step, key=np.stack([NUMBERS // 2, NUMBERS % 2], axis=1))
        file["key"].attrs["names"] = ["site", "line"]
    rows = rows_of(tmp_path / "log.hdf5", tmp_path / "log.h5", map="obs=obs,action=action,episode=key")
    assert (rows["key"] @ [2, 1]).tolist() == rows["episode_ids"].tolist() == NUMBERS.tolist()


def test_a_count_of_hours_is_not_added_to_a_date_as_seconds(tmp_path):
    log = usual(LOG, "step").assign(date="2024-03-01", hour=LOG.step)
    with pytest.raises(replaycli.LayoutError, match="can't be the step"):
        read_log(tmp_path, log, map="episode=episode,step=date+hour")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["phase", "room_id"])
def test_a_missing_step_is_no_reason_to_divide_episodes(tmp_path, name):
    log = usual(LOG, *NEXT).assign(**{name: (LOG.step > 7) * 1})[LOG.step != 7]
    rows, _, conversion = read_log(tmp_path, log)
    assert rows["episode_ids"].max() == 5 and "6 missing steps" in conversion.warnings[0]


def test_players_who_take_turns_stay_in_one_episode(tmp_path):
    log = usual(LOG, *NEXT, "step").assign(player=LOG.step % 2, turn=LOG.step // 2)
    rows, _, conversion = read_log(tmp_path, log)
    assert_is_log(rows, LOG)
    assert "another player" in conversion.warnings[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("column", [{"hour": (LOG.step + 15) % 30}, {"time": 400 - LOG.step}])
def test_a_regular_clock_orders_nothing_by_itself(tmp_path, column):
    log = usual(LOG, *NEXT, "step", "done").assign(obs_0=LOG.reward, obs_1=-LOG.reward, **column)
    np.testing.assert_array_equal(read_log(tmp_path, log)[0]["rewards"], LOG.reward)


def test_elapsed_seconds_start_again_and_pass_no_midnight(tmp_path):
    log = usual(LOG, *NEXT, "step", "done").assign(episode=NUMBERS // 2, time=LOG.step * 2900.0 + 0.0)
    assert_is_log(read_log(tmp_path, log[NUMBERS < 3], map="episode=episode,step=time")[0], LOG[NUMBERS < 3])


def test_a_line_that_only_ends_an_episode_is_not_left_out(tmp_path):
    steps = [{key: row[key] for key in ("obs_0", "obs_1", "reward")} | {"action": 1} for row in RECORDS]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, [*steps[:20], {"done": True}, *steps[20:]])))
    with pytest.raises(replaycli.LayoutError, match="no value in 1 row"):
        replaycli.convert(tmp_path / "log.jsonl")


def test_a_file_of_a_sensor_s_errors_makes_no_text_of_its_readings(tmp_path):
    first, second = (usual(one, *NEXT) for _, one in list(LOG.groupby("unit"))[:2])
    with pytest.raises(replaycli.InputError, match="holds text"):
        read_log(tmp_path, [first, second.assign(obs_1="Bad Input")])
