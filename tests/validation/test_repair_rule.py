"""repair changes only what the evidence proves, and so does each command that validate advises."""

import shlex

import h5py
import numpy as np
import pytest

import replaycli
from tests import homemade, planting
from tests.faults import ENDS, changed, clean, numbered_by_flags, taken, write_foreign
from tests.support import DATA, assert_same_rows, run, write_rows

ROLLOUTS = DATA / "rollouts"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rollout(name):
    return dict(np.load(next(ROLLOUTS.glob(f"{name}_*.npz"))))


def findings(path):
    return {finding["check"]: finding for finding in replaycli.validate(path)["findings"]}


def repaired(path, **options):
    with replaycli.open(replaycli.repair(path, "repaired.h5", force=True, **options).path) as buffer:
        return buffer[:]


@pytest.mark.campaign
@pytest.mark.parametrize("case", planting.cases(ROLLOUTS, 120), ids=lambda case: "-".join([case[0].stem, *case[1:3]]))
def test_the_result_is_the_truth_or_the_input(tmp_path, case):
    assert set(planting.outcomes(tmp_path, *case)) <= {"truth", "input"}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("layout", planting.LAYOUTS)
@pytest.mark.parametrize(
    ("task", "plant"),
    [
        ("CartPole", "reset rows"),
        ("LunarLander", "reset rows"),
        ("Taxi", "reset rows"),
        ("MountainCar", "false timeout"),
        ("MountainCar", "no timeouts"),
        ("Hopper", "late"),
        ("Hopper", "early"),
    ],
)
def test_what_is_proved_is_mended(tmp_path, task, plant, layout):
    assert "truth" in planting.outcomes(tmp_path, next(ROLLOUTS.glob(f"{task}_*")), plant, layout, None, 0)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("without", [[], ["next_observations"]])
def test_reset_rows_go_and_every_final_observation_stays(without):
    truth = rollout("CartPole")
    faulty, _ = planting.PLANTS["reset rows"](truth, planting.random.Random(0))
    path = write_foreign("data.hdf5", faulty, without=without)
    assert findings(path)["reset_rows"]["count"] == truth["terminals"].sum()
    rows = repaired(path)
    assert rows.pop("next_known", np.ones(2, bool))[:-1].all()
    assert_same_rows(taken(rows, slice(-1)), taken(numbered_by_flags(truth), slice(-1)))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("layout", ["ours", "foreign"])
def test_reset_rows_are_dropped_after_rewards_were_shifted(tmp_path, layout):
    path = ROLLOUTS / "CartPole_random.npz"
    assert planting.outcomes(tmp_path, path, "shaped reset rows", layout, None, 0) == ["truth"]


def test_zeros_that_a_policy_really_plays_are_no_padding():
    rows = rollout("FrozenLake")
    rows["actions"] = rows["actions"] * (rows["observations"] != 0)
    assert len(repaired(write_foreign("data.hdf5", rows))["actions"]) == len(rows["actions"])


def test_leaps_that_the_next_observations_confirm_are_left():
    rows = clean((73, 120, 55, 140))
    rows["next_observations"][:-1] = rows["observations"][1:]
    path = write_foreign("data.hdf5", rows | dict.fromkeys(planting.FLAGS, rows["terminals"] & False))
    assert not repaired(path)["timeouts"].any()
    assert np.flatnonzero(repaired(path, mend="jumps")["timeouts"]).tolist() == [72, 192, 247]


def test_two_episodes_of_the_longest_length_are_no_time_limit():
    rows = clean((20, 31, 25, 40, 18, 40))
    rows |= {"terminals": rows["terminals"] | rows["timeouts"], "timeouts": rows["timeouts"] & False}
    doubled = rows | {"terminals": rows["terminals"] | np.roll(rows["terminals"], -1)}
    assert_same_rows(repaired(write_foreign("data.hdf5", doubled)), rows)


def test_late_flags_do_not_keep_convert_from_believing_their_name():
    rows = rollout("CartPole")
    short = taken(rows, numbered_by_flags(rows)["episode_steps"] < 9)
    short["terminals"] = np.arange(len(short["terminals"])) % 9 == 0
    path = replaycli.convert(write_foreign("data.hdf5", short, without=["next_observations"])).written.path
    with replaycli.open(path) as buffer:
        assert np.array_equal(buffer[:]["terminals"], short["terminals"])


@pytest.mark.campaign
def test_reset_rows_among_sparse_rewards_are_not_taken_for_early_flags():
    faulty, truth = planting.PLANTS["reset rows"](rollout("PointMaze"), planting.random.Random(0))
    path = write_foreign("data.hdf5", faulty, without=[name for name in faulty if name.startswith("next_")])
    assert [(check, finding["command"]) for check, finding in findings(path).items()] == [("reset_rows", None)]
    assert np.array_equal(repaired(path)["timeouts"], faulty["timeouts"])
    assert np.array_equal(repaired(path, mend="reset_rows")["timeouts"], truth["timeouts"])
    assert np.array_equal(repaired(path, mend="shifted_flags")["timeouts"][1:-1], faulty["timeouts"][:-2])


def test_infos_that_only_the_last_step_has_cost_no_rows(tmp_path):
    steps = homemade.rollout("walk", 500)
    rows = [(*step[:5], {"episode": {"r": 1.5, "l": 3}} if step[4] else {}) for step in steps]
    path = replaycli.convert(homemade.save(tmp_path, rows)).written.path
    assert findings(path) == {}
    assert len(repaired(path)["rewards"]) == len(repaired(path, mend="non_finite_extras")["rewards"]) == 500


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("value", "checks"), [(-np.inf, []), (np.nan, ["non_finite_extras"])])
def test_extra_values_drop_rows_only_when_asked(value, checks):
    rows = clean()
    rows["logits"] = np.where(np.arange(len(rows["rewards"])) % 5 == 0, value, 0.5)
    path = write_rows("data.h5", rows)
    assert replaycli.validate(path)["valid"]
    assert list(findings(path)) == checks
    assert_same_rows(repaired(path), rows)
    assert_same_rows(repaired(path, mend="non_finite_extras"), taken(rows, np.isfinite(rows["logits"])))


def test_noise_on_log_probabilities_is_not_noise_on_states():
    rows = changed(clean(), "timeouts", slice(-1), False)
    path = write_rows("data.h5", numbered_by_flags(rows | {"logprobs": rows["rewards"]}))
    assert "jumps" in findings(replaycli.noise(path, std=0.1, fields="logprobs", seed=0).path)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("without", [[], ["next_observations"]])
def test_a_goal_flag_that_stays_on_keeps_its_first_terminals(without):
    rows = clean((30,) * 8)
    step = rows["episode_steps"]
    rows |= {"terminals": step >= 12 + rows["episode_ids"], "timeouts": step < 0}
    path = write_foreign("data.hdf5", rows, without=without)
    assert replaycli.validate(path)["command"] is None
    assert "--drop-one-step" in findings(path)["terminal_runs"]["remedy"]
    assert np.array_equal(repaired(path)["terminals"], rows["terminals"])
    first = repaired(path, drop_one_step=True)
    assert first["episode_steps"][first["terminals"]].tolist() == list(range(12, 20))


def test_real_episodes_of_one_step_stay():
    rows = clean((1, 1, 2) * 30)
    rows |= {"terminals": rows["terminals"] | rows["timeouts"], "timeouts": rows["timeouts"] & False}
    path = write_foreign("data.hdf5", rows, without=["next_observations"])
    assert replaycli.validate(path)["command"] is None
    assert np.array_equal(repaired(path)["episode_ids"], rows["episode_ids"])


def test_environments_that_take_turns_are_recognised_and_left():
    rows = clean((25,) * 40)
    rows |= {"terminals": rows["terminals"] | rows["timeouts"], "timeouts": rows["timeouts"] & False}
    turns = taken(rows, np.arange(1000).reshape(4, -1).T.ravel())
    path = write_foreign("data.hdf5", turns, without=["next_observations"])
    ((check, finding),) = findings(path).items()
    assert (check, finding["command"]) == ("interleaved", None)
    assert np.array_equal(repaired(path)["terminals"], turns["terminals"])
    assert run("convert", path, *finding["remedy"].split()[-2:]).exit_code == 0
    with replaycli.open("data.h5") as buffer:
        assert np.array_equal(buffer[:]["observations"], rows["observations"])


def test_a_timeout_where_the_states_go_on_is_cleared_only_by_its_command():
    faulty = numbered_by_flags(changed(clean(), "timeouts", 30, True))
    path = write_rows("data.h5", faulty)
    finding = findings(path)["false_timeouts"]
    assert finding["rows"] == [30]
    assert_same_rows(repaired(path), faulty)
    assert run(*shlex.split(finding["command"])[1:]).exit_code == 0
    with replaycli.open("data.repair.h5") as buffer:
        rows = buffer[:]
    rows["episode_ids"] = np.unique(rows["episode_ids"], return_inverse=True)[1]
    assert_same_rows(rows, clean())


def test_rewards_that_no_sampler_draws_are_found_and_the_advice_frees_them():
    rows = clean()
    rows |= {"rewards": rows["timeouts"] * 1.0}
    path = replaycli.convert(write_foreign("data.hdf5", rows, without=["next_observations"])).written.path
    finding = findings(path)["undrawn_rewards"]
    assert finding["rows"] == ENDS[1::2].tolist()
    words = shlex.split(finding["remedy"].partition("replaycli ")[2])[:3]
    assert run(*words, "-o", "freed.h5").exit_code == 0
    for name, most in ((path, 0), ("freed.h5", 1)):
        with replaycli.open(name) as buffer:
            assert replaycli.UniformSampler(buffer, seed=0).sample(2000)["rewards"].max() == most
    assert replaycli.validate("freed.h5")["command"] is None


def test_a_lost_row_is_a_gap_and_no_timeout():
    rows = taken(rollout("Pendulum"), np.arange(1200) != 450)
    assert np.array_equal((mended := repaired(write_foreign("data.hdf5", rows)))["timeouts"], rows["timeouts"])
    assert not homemade.follows(mended)[449]


def test_a_terminal_on_the_last_step_outlives_the_advised_cuts():
    rows = clean((30,) * 12)
    rows |= {"terminals": np.arange(360) == 119, "timeouts": np.zeros(360, bool)}
    # One reset lands where the last episode stopped.
    rows["observations"][210:240] += rows["observations"][209] - rows["observations"][210]
    path = write_foreign("data.hdf5", rows, without=["next_observations"])
    assert findings(path)["jumps"]["command"].endswith("--time-limit 30 --keep-terminals")
    assert not repaired(path)["timeouts"].any()
    mended = repaired(path, time_limit=30, keep_terminals=True)
    assert np.array_equal(mended["terminals"], rows["terminals"])
    assert np.array_equal(mended["episode_steps"], rows["episode_steps"])


def test_a_checksum_that_failed_is_on_record():
    with h5py.File(write_rows("data.h5", clean()), "r+") as file:
        file["rewards"][3] += 1
    with replaycli.open(replaycli.repair("data.h5").path) as buffer:
        assert buffer.metadata.history[-1]["mismatches"] == [{"name": "data.h5", "fields": ["rewards"]}]
    assert "# data.h5 did not match its checksums for rewards" in run("inspect", "data.repair.h5").stdout


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", ["false_timeouts", "undrawn_rewards"])
def test_convert_warns_of_odd_ends_too_and_its_advice_works(kind):
    rows = clean()
    if kind == "false_timeouts":
        path = write_foreign("data.hdf5", changed(rows, "timeouts", 30, True))
    else:
        path = write_foreign("data.hdf5", rows | {"rewards": rows["timeouts"] * 1.0}, without=["next_observations"])
    (warning,) = replaycli.convert(path).warnings
    words = shlex.split(warning.partition("replaycli ")[2].replace("FILE", "data.h5"))
    assert run(*words[: 3 + (kind == "false_timeouts")], "-o", "mended.h5").exit_code == 0
    assert kind in findings("data.h5").keys() - findings("mended.h5").keys()


@pytest.mark.parametrize("flags", [["--mend", "everything"], ["--keep-terminals"]])
def test_a_flag_that_means_nothing_is_refused(flags):
    assert run("repair", write_rows("data.h5", clean()), *flags).exit_code == 2
