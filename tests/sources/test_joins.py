"""Columns are joined into vectors, by --map or by their names, which become the names of the dimensions."""

import numpy as np
import pytest

import replaycli
from tests.homemade import commands_in
from tests.sources.logs import assert_is_log, interleaved, plant_log, read_log, usual
from tests.support import run

LOG = plant_log()
PLANT = LOG.rename(columns={"x": "inlet temp", "y": "flow (m3/h)", "action": "setting", "reward": "yield"})[
    ["time", "unit", "inlet temp", "flow (m3/h)", "setting", "yield"]
]
STEPS = LOG[["action", "reward", "done"]]


def with_columns(*names):
    return STEPS.assign(**{name: np.sin(np.arange(len(LOG)) + place) for place, name in enumerate(names)})


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("columns", "target", "names"),
    [
        (["s_b", "t", "s_a"], "t+s_*", ("t", "s_b", "s_a")),
        (["obs_10", "obs_2", "obs_1"], "obs_*", ("obs_10", "obs_2", "obs_1")),
        (["obs_0", "obs_1", "obs_2"], "obs_2 + obs_0", ("obs_2", "obs_0")),
        (["obs_0", "obs_1", "obs_2", "obs_3"], "obs_0+obs_1", ("obs_0", "obs_1")),
        (["p_1", "p_0", "q"], "p+q", ("p_0", "p_1", "q")),
        (["a", "b", "a+b", "k"], "a+b+k", ("a+b", "k")),
        (["a", "b", "a+b"], '"a"+"b"', ("a", "b")),
        (["speed, m/s", "k"], '"speed, m/s"+k', ("speed, m/s", "k")),
        (["Inlet Temp", "SENSOR_A"], "inlet temp+sensor_*", ("Inlet Temp", "SENSOR_A")),
        (["k", "m"], "*", None),
        (["k1"], "k*", ("k1",)),
    ],
)
def test_targets(tmp_path, columns, target, names):
    log = with_columns(*columns)
    rows, fields, _ = read_log(tmp_path, log, map=f"obs={target},action=action,reward=reward,done=done")
    names = names or tuple(columns)
    assert fields["observations"].names == fields["next_observations"].names == names
    np.testing.assert_array_equal(rows["observations"], log[list(names)])
    assert [name for name in columns if name in rows] == [name for name in columns if name not in names]


@pytest.mark.campaign
def test_a_real_name_wins(tmp_path):
    rows, _, _ = read_log(tmp_path, log := with_columns("a", "b", "a+b"), map="obs=a+b")
    np.testing.assert_array_equal(rows["observations"], log["a+b"])


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("headings", "names"),
    [
        (("obs_0", "obs_1", "next_obs_0", "next_obs_1"), ("obs_0", "obs_1")),
        (("state.x", "state.y", "next_state.x", "next_state.y"), ("x", "y")),
        (("obs_x", "obs_y", "obs_x_next", "obs_y_next"), ("x", "y")),
        (("obs[x]", "obs[y]", "next_obs[x]", "next_obs[y]"), ("x", "y")),
        (("x", "y", "next_x", "next_y"), ("x", "y")),
        (("level", "flow", "level_next", "flow_next"), ("level", "flow")),
    ],
)
@pytest.mark.parametrize("next_reversed", [False, True])
def test_usual_names(tmp_path, headings, names, next_reversed):
    order = ["x", "y", *["next_x", "next_y"][:: -1 if next_reversed else 1], *STEPS]
    log = LOG[order].rename(columns=dict(zip(("x", "y", "next_x", "next_y"), headings, strict=True)))
    rows, fields, _ = read_log(tmp_path, log, no_guess=True, save_layout=(layout := tmp_path / "log.layout"))
    assert_is_log(rows, LOG)
    assert "next_known" not in rows and fields["observations"].names == fields["next_observations"].names == names
    again, fields, _ = read_log(tmp_path, log, layout=layout)
    assert again.keys() == rows.keys() and fields["observations"].names == names


@pytest.mark.campaign
def test_the_next_states_follow_a_choice_of_columns(tmp_path):
    rows, _, _ = read_log(tmp_path, usual(LOG).assign(obs_2=1.0, next_obs_2=1.0), map="obs=obs_0+obs_1")
    assert_is_log(rows, LOG)
    assert {"obs_2", "next_obs_2"} <= rows.keys() and "next_known" not in rows


def test_text_among_numbers_stands_beside_the_vector(tmp_path):
    rows, fields, _ = read_log(tmp_path, LOG, map="obs=x+unit+y")
    np.testing.assert_array_equal(rows["observations/values"], LOG[["x", "y"]])
    assert fields["observations/unit"].labels == fields["next_observations/unit"].labels == tuple(LOG.unit.unique())


@pytest.mark.campaign
def test_an_empty_cell_in_a_state_is_nan_with_a_warning(tmp_path):
    log = LOG.assign(x=LOG.step.astype("Int64").where(LOG.index != 3))[["x", "y", *STEPS]]
    rows, _, conversion = read_log(tmp_path, log, map="obs=x+y")
    assert np.argwhere(np.isnan(rows["observations"])).tolist() == [[3, 0]]
    assert "x+y has no value in 1 row, first in row 3" in conversion.warnings[0]


@pytest.mark.campaign
def test_a_pattern_that_takes_in_another_role_is_named(tmp_path):
    warnings = read_log(tmp_path, PLANT.rename(columns={"yield": "flown"}), map="obs=fl*,action=setting,reward=flown")[
        2
    ].warnings
    assert "fl* also matches flown" in warnings[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("target", ["inlet tmp+flow*", "inlet temp+sensor_*"])
def test_a_name_that_is_not_there(tmp_path, target):
    with pytest.raises(
        replaycli.LayoutError, match=r"no column (inlet tmp; did you mean inlet temp|sensor_\*).* setting"
    ):
        read_log(tmp_path, PLANT, map=f"obs={target},action=setting")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("log", [PLANT, LOG[["time", "unit", "x", "y", "action", "reward"]]])
def test_a_refusal_lists_the_columns_and_offers_a_map(tmp_path, log):
    interleaved(log.assign(step=LOG.step)).drop(columns="step").to_csv(source := tmp_path / "log.csv", index=False)
    refusal = run("convert", source, "-o", tmp_path / "a.h5", "--save-layout", tmp_path / "log.layout")
    assert refusal.exit_code == 1 and all(f"\n  {name} " in refusal.stderr for name in log)
    assert run(*commands_in(refusal.stderr)[0]).exit_code == 0
    assert run("convert", source, "-o", tmp_path / "b.h5", "--layout", tmp_path / "log.layout").exit_code == 0
    for name in ("a.h5", "b.h5"):
        with replaycli.open(tmp_path / name) as buffer:
            assert_is_log(buffer[:], LOG)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("columns", "target", "names"),
    [
        (["state_x", "state_y", "state_value", "state_logprob"], None, ("x", "y")),
        (["activity_mean", "actual_std", "action_prob"], "obs=*,action=action", ("activity_mean", "actual_std")),
        (["obs_x", "obs_y", "obs_t"], None, ("x", "y", "t")),
        (["Unnamed: 0", "p", "v", "next_p", "next_v", "timestamp"], "obs=*,action=action", ("p", "v")),
    ],
)
def test_a_prefix_or_a_star_takes_only_the_state_and_says_so(tmp_path, columns, target, names):
    rows, fields, conversion = read_log(tmp_path, with_columns(*columns), map=target)
    assert fields["observations"].names == names and rows["terminals"].tolist() == LOG.done.tolist()
    assert any(" joins " in note for note in conversion.notes)


def test_vectors_under_one_prefix_are_joined(tmp_path):
    log = STEPS.assign(**{"observation.pos": LOG[["x", "y"]].to_numpy().tolist(), "observation.speed": 1.5})
    assert read_log(tmp_path, log)[1]["observations"].names == ("pos[0]", "pos[1]", "speed")


def test_columns_without_names_are_joined_by_number(tmp_path):
    interleaved(LOG)[["unit", "x", "y", "action", "reward"]].to_json(path := tmp_path / "log.json", orient="values")
    with replaycli.open(replaycli.convert(path, map="episode=0,obs=1+2,action=3,reward=4").written.path) as buffer:
        np.testing.assert_allclose(buffer[:]["observations"], LOG[["x", "y"]], atol=1e-9)


def test_episodes_with_their_dimensions_in_other_orders_are_joined_by_name(tmp_path):
    episodes = []
    for (_, one), names in zip(LOG.groupby("unit"), [["x", "y"], ["y", "x"]] * 2, strict=True):
        states = {"obs": one[names].to_numpy(), "next_obs": one[[f"next_{name}" for name in names]].to_numpy()}
        episodes.append(states | {"obs_names": names} | {name: one[name].to_numpy() for name in STEPS})
    with replaycli.open(replaycli.convert(episodes, tmp_path / "log.h5").written.path) as buffer:
        assert_is_log(buffer[:], LOG)
        assert buffer.fields["observations"].names == ("x", "y") and "obs_names" not in buffer.fields
