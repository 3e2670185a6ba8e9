"""Rows of an episode may stand anywhere in a log, and its steps may be out of order, missing or repeated."""

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.sources import grouping, reordering
from replaycli.sources.reordering import Permutation, Scratch
from tests.sources.logs import assert_is_log, interleaved, plant_log, read_log, usual

LOG = plant_log()
LONG = plant_log([20, 25, 30, 15, 22, 28], seed=1)
NEXT = ("next_x", "next_y")
MAP = "obs=x+y,episode=unit,step=time"
BARE = LOG.drop(columns=[*NEXT, "done", "step"])


def shuffled(log):
    return log.sample(frac=1, random_state=0)


def in_order_of(first, log):
    """The log with its units in the order in which they first appear in another."""
    return pd.concat([log[log.unit == unit] for unit in first.unit.unique()])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("mix", [interleaved, shuffled, lambda log: log[::-1], lambda log: log])
@pytest.mark.parametrize("step", ["time", "step"])
def test_ids_group_rows_and_steps_order_them(tmp_path, mix, step):
    mixed = mix(LOG).drop(columns=[*NEXT, "done"])
    rows, fields, conversion = read_log(tmp_path, mixed, map=f"obs=x+y,episode=unit,step={step}", ends="terminal")
    assert_is_log(rows, expected := in_order_of(mixed, LOG))
    np.testing.assert_array_equal(rows["terminals"], expected.done)
    assert list(np.array(fields["unit"].labels)[rows["unit"]]) == list(expected.unit)
    assert list(np.array(fields["actions"].labels)[rows["actions"]]) == list(expected.action)
    assert not conversion.warnings


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "dropped", [(), NEXT, ("step",), ("done",), (*NEXT, "done"), (*NEXT, "step"), ("step", "done")]
)
def test_usual_names_need_no_map(tmp_path, dropped):
    rows, _, conversion = read_log(tmp_path, usual(interleaved(LONG), *dropped), no_guess=True)
    assert_is_log(rows, LONG)
    assert "episode groups rows that stood apart into 6 episodes" in conversion.notes


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dropped", [(), NEXT, ("step",), (*NEXT, "done"), (*NEXT, "step"), (*NEXT, "done", "step")])
@pytest.mark.parametrize("as_files", [False, True])
def test_ids_that_each_run_uses_again_stay_apart(tmp_path, dropped, as_files):
    runs = [LONG, plant_log([21, 19, 24, 26], seed=2)]
    logs = [usual(run, *dropped) for run in runs]
    rows, _, _ = read_log(tmp_path, logs if as_files else pd.concat(logs))
    assert_is_log(rows, pd.concat(runs))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", [{}, {"map": "episode=episode,step=step"}])
def test_each_file_may_interleave_its_own_ids(tmp_path, options):
    runs = [LONG, plant_log([21, 19, 24, 26], seed=2)]
    rows, _, _ = read_log(tmp_path, [usual(interleaved(run), *NEXT, "done") for run in runs], **options)
    assert_is_log(rows, pd.concat(runs))


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("mix", "dropped"),
    [
        (interleaved, NEXT),
        (shuffled, NEXT),
        (pd.DataFrame.copy, ("step", *NEXT)),
        (pd.DataFrame.copy, ("unit", "step")),
    ],
)
def test_episodes_run_across_files(tmp_path, mix, dropped):
    log = usual(mixed := mix(LONG), *dropped)
    rows, _, conversion = read_log(tmp_path, [log[start : start + 33] for start in range(0, len(log), 33)])
    assert_is_log(rows, in_order_of(mixed, LONG))
    assert "joined 5 parts of one table" in conversion.notes


def test_an_id_that_is_written_once_holds_for_the_rows_below_and_no_other_may_be_empty(tmp_path):
    log = usual(LONG, *NEXT, "done")
    assert_is_log(read_log(tmp_path, log.assign(episode=log.episode.where(log.step == 0)))[0], LONG)
    with pytest.raises(replaycli.LayoutError, match="episode labels: it has no value in 1 row, first in row 2"):
        read_log(tmp_path, log.assign(episode=log.episode.where(log.index != 2)))


def test_an_id_of_several_columns(tmp_path):
    log = interleaved(
        LOG.assign(site=LOG.unit.str[-1].astype(int) // 2, line=LOG.unit.map(lambda u: "ab"[int(u[-1]) % 2]))
    )
    assert_is_log(read_log(tmp_path, log.drop(columns="unit"), map="obs=x+y,episode=site+line")[0], LOG)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dropped", [NEXT, ()])
def test_missing_steps_leave_gaps(tmp_path, dropped):
    log = LOG.drop(index=[2, 9, 10]).drop(columns=list(dropped))
    rows, _, conversion = read_log(tmp_path, interleaved(log), map=MAP)
    np.testing.assert_array_equal(rows["episode_steps"], log.step)
    assert len(set(rows["episode_ids"])) == 4 and not rows["timeouts"].any()
    if dropped:
        assert list(np.flatnonzero(~rows["next_known"] & ~rows["terminals"])) == [1, 7]
    (warning,) = conversion.warnings
    assert "3 missing steps, first after time 2024-03-01 00:01:00 of unit 'unit-0'" in warning


def test_a_repeated_step_is_kept_and_never_linked_to_itself(tmp_path):
    rows, _, conversion = read_log(tmp_path, pd.concat([BARE, BARE[2:3]]), map=MAP)
    assert list(rows["episode_steps"][:7]) == [0, 1, 2, 4, 5, 6, 7] and not rows["next_known"][2]
    assert "time is repeated in 1 row" in conversion.warnings[0]


@pytest.mark.campaign
def test_a_first_step_that_is_missing_makes_a_fragment(tmp_path):
    rows, _, conversion = read_log(tmp_path, usual(LOG.drop(index=6)))
    assert rows["episode_steps"][6] == 1 and "first steps are missing in 1 episode" in conversion.warnings[0]


@pytest.mark.campaign
def test_steps_that_start_again_start_an_episode(tmp_path):
    log = LOG.assign(unit=LOG.unit.str[-1].astype(int) // 2).drop(columns=[*NEXT, "done"])
    rows, _, conversion = read_log(tmp_path, log, map="obs=x+y,episode=unit,step=step")
    assert_is_log(rows, LOG)
    assert "step starts again in 2 places" in conversion.warnings[0]


@pytest.mark.campaign
def test_uneven_times_show_no_gaps(tmp_path):
    pauses = pd.to_timedelta(np.random.default_rng(0).exponential(60, len(LOG)).cumsum().round(3), "s")
    rows, _, conversion = read_log(tmp_path, BARE.assign(time=pd.Timestamp("2024-03-01") + pauses), map=MAP)
    assert_is_log(rows, LOG)
    assert not conversion.warnings and any("not evenly spaced" in note for note in conversion.notes)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("column", ["time", "t"])
def test_a_duration_or_a_countdown_orders_nothing(tmp_path, column):
    values = np.random.default_rng(0).random(len(LONG)) if column == "time" else 40 - LONG.step
    assert_is_log(read_log(tmp_path, usual(LONG, "step", *NEXT).assign(**{column: values}))[0], LONG)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": "2024-03-01"}, "time can't be the step: it repeats in 23 rows"),
        ({"time": "soon"}, "time can't be the step: it is not one number or time a row"),
        ({"unit": [np.nan, *range(26)]}, "unit can't be the episode: it has no value in 1 row, first in row 0"),
    ],
)
def test_what_can_not_group_or_order_is_refused(tmp_path, change, message):
    with pytest.raises(replaycli.LayoutError, match=message):
        read_log(tmp_path, BARE.assign(**change), map=MAP)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("late", [(), ("reward", "done"), ("action", "reward", "done")])
def test_a_row_for_each_final_state(tmp_path, late):
    episodes = []
    for _, one in LOG.groupby("unit"):
        states = pd.concat([one[["unit", "x", "y"]], one[-1:][["unit", *NEXT]].set_axis(["unit", "x", "y"], axis=1)])
        values = {
            name: [None, *one[name]] if name in late else [*one[name], None] for name in ("action", "reward", "done")
        }
        episodes.append(states.assign(step=range(len(states)), **values))
    rows, _, _ = read_log(tmp_path, interleaved(pd.concat(episodes)), map="obs=x+y,episode=unit,step=step")
    assert_is_log(rows, LOG)
    np.testing.assert_array_equal(rows["next_observations"], LOG[list(NEXT)])
    np.testing.assert_array_equal(rows["terminals"], LOG.done)


@pytest.mark.campaign
def test_a_saved_layout_groups_another_file(tmp_path):
    read_log(tmp_path, BARE, map=MAP, save_layout=tmp_path / "log.layout")
    mixed = shuffled(LONG).drop(columns=[*NEXT, "done", "step"])
    assert_is_log(read_log(tmp_path, mixed, layout=tmp_path / "log.layout")[0], in_order_of(mixed, LONG))


@pytest.fixture
def _small_blocks(monkeypatch):
    for module, name, value in [
        (grouping, "BLOCK_BITS", 4),
        (grouping, "BLOCK_ROWS", 16),
        (reordering, "MEMORY_BYTES", 0),
        (reordering, "BUCKET_BYTES", 100),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("_small_blocks")
def test_rows_are_moved_on_disk(tmp_path):
    mixed = shuffled(LONG)
    assert_is_log(read_log(tmp_path, mixed, map=MAP)[0], in_order_of(mixed, LONG))


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("shape", [(1,), (257,), (64, 3), (50, 4, 9)])
def test_any_permutation(shape):
    rng = np.random.default_rng(0)
    values, destinations = rng.normal(size=shape), rng.permutation(shape[0])
    np.testing.assert_array_equal(Permutation(destinations, Scratch())(values)[:][destinations], values)
