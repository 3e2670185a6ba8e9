"""The Recorder stores what a plain loop over single environments sees."""

import copy
import gc
import signal
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pytest

import replaycli
from replaycli.spaces import parse_space
from tests.support import ROOT

gymnasium = pytest.importorskip("gymnasium")
spaces, wrappers, vector = gymnasium.spaces, gymnasium.wrappers, gymnasium.vector

from replaycli.gym import Recorder  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Unit(spaces.Box):
    """A subclass, as robotics suites have."""


SPACES = {
    "box": Unit(-1, 1, (3,)),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "discrete": spaces.Discrete(5, start=-2),
    "grid": spaces.MultiDiscrete([[3, 4], [5, 6]]),
    "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
    "text": spaces.Text(5, charset="ab ü"),
    "tuple": spaces.Tuple([spaces.Text(3), spaces.Discrete(4), spaces.MultiBinary(2)]),
    "dict": spaces.Dict(goal=spaces.Dict(at=spaces.Box(0, 1, (2,)), name=spaces.Text(4)), room=spaces.Discrete(9)),
}
MODES = list(vector.AutoresetMode)


class Dice(gymnasium.Env):
    """Random observations, rewards and ends, and infos whose keys come and go."""

    def __init__(self, kind="box", reuses=False):
        self.observation_space, self.action_space = copy.deepcopy(SPACES[kind]), copy.deepcopy(SPACES[kind])
        self.shared = np.zeros(3, np.float32) if reuses else None

    def observe(self):
        if self.shared is None:
            return self.observation_space.sample()
        self.shared[:] = self.observation_space.sample()
        return self.shared

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.time = 0
        return self.observe(), {"time": 0, "start": True}

    def step(self, action):
        self.time += 1
        reward, end, chance = self.np_random.random(3).tolist()
        observation, terminated, truncated = self.observe(), end < 0.2, self.time == 5
        info = {"time": self.time, "body": {"speed": np.full(2, reward) if self.shared is None else self.shared}}
        info |= {"hit": {"count": self.time, "what": f"wall {self.time}"}} if chance < 0.4 else {}
        info |= {"success": terminated} if terminated or truncated else {}
        return observation, reward, terminated, truncated, info


class Script(Dice):
    """Gives these infos in turn."""

    def __init__(self, infos):
        super().__init__()
        self.infos = iter(infos)

    def step(self, action):
        return self.observe(), 1.0, False, False, next(self.infos)


gymnasium.register("Dice-v0", Dice, disable_env_checker=True)


def flat(name, value):
    if not isinstance(value, dict | tuple):
        return {name: np.array(value).tolist()}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, part in parts for path, leaf in flat(f"{name}/{key}", part).items()}


class PlainLoop:
    """One environment, and the list of its transitions."""

    def __init__(self, env):
        self.env, self.rows, self.ended, self.time = env, [], False, 0

    def reset(self, seed=None):
        self.cut()
        self.state, self.ended, self.time = copy.deepcopy(self.env.reset(seed=seed)[0]), False, 0

    def step(self, action):
        after, reward, terminated, truncated, info = copy.deepcopy(self.env.step(action))
        row = {"rewards": reward, "terminals": terminated, "timeouts": truncated, "episode_steps": self.time}
        parts = {"observations": self.state, "actions": action, "next_observations": after, "infos": info}
        self.rows.append(row | {path: leaf for name, one in parts.items() for path, leaf in flat(name, one).items()})
        self.state, self.ended, self.time = after, terminated or truncated, self.time + 1

    def cut(self):
        if self.time and not self.ended:
            self.rows[-1]["timeouts"] = True
        return self.rows


def rows_of(path="run.h5"):
    """With text for codes, and without the infos that a row lacks."""
    with replaycli.open(path) as buffer:
        block, fields = buffer[:], buffer.fields
    rows = [{} for _ in block["terminals"]]
    for name, values in block.items():
        if name in ("episode_ids", "serial") or name.endswith("_known"):
            continue
        known = block.get(f"{name}_known", ~np.isnan(values.reshape(len(rows), -1)).all(1))
        for row in np.flatnonzero(known):
            labels = fields[name].labels
            rows[row][name] = values[row].tolist() if labels is None else labels[values[row]]
    return rows


def play(env, steps, seed=0):
    env.action_space.seed(seed)
    env.reset(seed=seed)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if not isinstance(env, vector.VectorEnv) and (terminated or truncated):
            env.reset()


def play_beside(envs, make, mode, resets=(), steps=40):
    """Step a vector environment, and a plain loop for each of its own. `resets` are the steps with a reset by hand."""
    loops, rng = [PlainLoop(make()) for _ in range(envs.num_envs)], np.random.default_rng(0)
    envs.action_space.seed(0)
    envs.reset(seed=10)
    for seed, loop in enumerate(loops, 10):
        loop.reset(seed)
    for step in range(steps):
        actions = envs.action_space.sample()
        envs.step(actions)
        for loop, action in zip(loops, vector.utils.iterate(envs.action_space, actions), strict=True):
            loop.reset() if loop.ended else loop.step(action)
            if loop.ended and mode is vector.AutoresetMode.SAME_STEP:
                loop.reset()
        mask = np.array([loop.ended and mode is vector.AutoresetMode.DISABLED for loop in loops])
        mask |= (rng.random(len(loops)) < 0.6) & (step in resets)
        if mask.any():
            envs.reset(options=None if mask.all() else {"reset_mask": mask})
        for env in np.flatnonzero(mask):
            loops[env].reset()
    envs.close()
    return [row for loop in loops for row in loop.cut()]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize(("kind", "reuses"), [*((kind, False) for kind in SPACES), ("box", True)])
def test_a_single_environment_with_early_resets(kind, reuses):
    loop = PlainLoop(Dice(kind, reuses))
    with Recorder(Dice(kind, reuses), "run.h5") as env:
        assert isinstance(env, gymnasium.Wrapper) and isinstance(env, Recorder)
        env.action_space.seed(0)
        for step in range(60):
            if step % 7 == 0 or loop.ended:
                env.reset(seed=step), loop.reset(step)
            action = env.action_space.sample()
            env.step(action), loop.step(action)
    assert rows_of() == loop.cut()
    with replaycli.open("run.h5") as buffer:
        assert buffer.card["observation_space"] == buffer.card["action_space"] == parse_space(SPACES[kind])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", SPACES)
def test_sync_environments_with_resets_by_hand(kind, mode):
    make = partial(Dice, kind)
    envs = Recorder(vector.SyncVectorEnv([make] * 3, copy=False, autoreset_mode=mode), "run.h5")
    assert isinstance(envs, vector.VectorWrapper)
    expected = play_beside(envs, make, mode, range(3, 40, 4))
    assert rows_of() == expected
    assert envs.closed


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "shared"), [("box", True), ("dict", False)])
def test_async_environments(kind, shared, mode):
    make = partial(Dice, kind)
    envs = Recorder(vector.AsyncVectorEnv([make] * 2, shared, copy=False, autoreset_mode=mode), "run.h5")
    expected = play_beside(envs, make, mode, range(3, 40, 4) if shared or mode is not MODES[0] else ())
    assert rows_of() == expected


def test_a_worker_that_resets_again_after_a_reset_by_hand_adds_no_row():
    with Recorder(vector.AsyncVectorEnv([Dice], shared_memory=False), "run.h5") as envs:
        envs.reset(seed=0)
        rewards = []
        for _ in range(30):
            _, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
            rewards += [reward[0]] if reward[0] else []
            if terminated[0] or truncated[0]:
                envs.reset()
    assert [row["rewards"] for row in rows_of()] == rewards


def test_a_vector_class_of_its_own_that_ignores_reset_masks():
    with Recorder(gymnasium.make_vec("CartPole-v1", 3), "run.h5") as envs:
        play(envs, 50)
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        envs.step(np.zeros(3, int))
    single = gymnasium.make("CartPole-v1").unwrapped
    for row in (rows := rows_of()):
        single.reset()
        single.state = np.array(row["observations"])
        assert np.allclose(single.step(row["actions"])[0], row["next_observations"], atol=1e-5)
    assert len(rows) > 140


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_statistics_of_a_vector_wrapper_go_with_each_episode_s_last_row(mode, as_list):
    envs = wrappers.vector.RecordEpisodeStatistics(vector.SyncVectorEnv([Dice] * 3, autoreset_mode=mode))
    envs = wrappers.vector.DictInfoToList(envs) if as_list else envs
    expected = play_beside(Recorder(envs, "run.h5"), Dice, mode)
    rows = rows_of()
    assert ["infos/episode/l" in row for row in rows] == ["infos/success" in row for row in expected]
    assert [{name: one for name, one in row.items() if "/episode/" not in name} for row in rows] == expected


@pytest.mark.parametrize("has_final", [True, False])
def test_final_observations_without_a_mask_or_not_at_all(has_final):
    class Bare(vector.VectorWrapper):
        def step(self, actions):
            *results, infos = self.env.step(actions)
            finals, _ = infos.pop("final_obs", None), infos.pop("_final_obs", None)
            if has_final and finals is not None:
                infos["final_obs"] = np.array([np.zeros(3, np.float32) if one is None else one for one in finals])
            return *results, infos

    with Recorder(Bare(vector.SyncVectorEnv([Dice] * 3, autoreset_mode=MODES[1])), "run.h5") as envs:
        if has_final:
            expected = play_beside(envs, Dice, MODES[1])
            assert rows_of() == expected
        else:
            with pytest.raises(replaycli.UsageError, match="no final_obs"):
                play(envs, 10)


def test_a_final_observation_that_gymnasium_has_lost_gets_a_warning():
    envs = vector.SyncVectorEnv([partial(Dice, reuses=True)], autoreset_mode="SameStep")
    with Recorder(envs, "run.h5") as envs, pytest.warns(UserWarning, match="reuses its array"):
        play(envs, 6)


def test_the_autoreset_wrapper_s_reset_step_is_no_transition():
    loop = PlainLoop(Dice())
    with Recorder(wrappers.Autoreset(Dice()), "run.h5") as env:
        env.reset(seed=0), loop.reset(0)
        for action in np.random.default_rng(0).random((30, 3), np.float32):
            env.step(action), loop.reset() if loop.ended else loop.step(action)
    assert rows_of() == loop.cut()


def test_steps_past_an_end_are_left_out_with_a_warning():
    with Recorder(gymnasium.make("Pendulum-v1", max_episode_steps=2), "run.h5") as env:
        env.reset(seed=0)
        with pytest.warns(UserWarning, match="after an episode's end"):
            for _ in range(5):
                env.step([0.5])
    assert [row["timeouts"] for row in rows_of()] == [False, True]


def test_an_action_is_stored_as_it_was_before_the_environment_changed_it():
    env = wrappers.TransformAction(Dice(), lambda action: action.fill(0), None)
    with Recorder(env, "run.h5") as env:
        env.reset(seed=0)
        env.step(np.ones(3, np.float32))
    assert rows_of()[0]["actions"] == [1, 1, 1]


def recorded_infos(infos):
    """Each row's stored infos, and the warnings."""
    with warnings.catch_warnings(record=True) as caught, Recorder(Script(infos), "run.h5") as env:
        warnings.simplefilter("always")
        play(env, len(infos))
    rows = [{name[6:]: one for name, one in row.items() if name.startswith("infos/")} for row in rows_of()]
    return rows, [str(one.message) for one in caught]


def test_infos_that_can_t_be_stored_are_named_in_one_warning():
    odd = {"thing": object(), "ragged": [[1], [1, 2]], "": 1, "a//b": 2, "mixed": ["a", 1], "huge": 1 << 70}
    rows, said = recorded_infos([odd | {"good": 1, "nothing": None, "empty": [], 7: (1.5, "x")}] * 3)
    assert rows == [{"good": 1, "7/0": 1.5, "7/1": "x"}] * 3
    assert len(said) == 1 and all(f"infos/{key} " in said[0] for key in odd)


@pytest.mark.parametrize(
    ("first", "odd", "stored"),
    [
        ({"x": 0}, {"x": 0.5}, {"x_float": 0.5}),
        ({"x": True}, {"x": 3}, {"x_float": 3.0}),
        ({"x": 0.5}, {"x": (1 << 60) + 1}, {}),
        ({"x": 1}, {"x": "one"}, {}),
        ({"x": "one"}, {"x": 1}, {}),
        ({"x": [1, 2]}, {"x": [1, 2, 3]}, {}),
        ({"x": 1}, {"x": {"y": 1}}, {}),
        ({"x": 1}, {"x_known": 0.5}, {}),
    ],
)
def test_an_info_that_changes_its_kind_costs_no_other(first, odd, stored):
    rows, said = recorded_infos([one | {"good": 1} for one in (first, odd, odd, first)])
    assert rows == [one | {"good": 1} for one in (first, stored, stored, first)]
    assert len(said) == 1 and "infos/x" in said[0]


def test_infos_past_the_limits_are_left_out():
    with replaycli.limits(sparse_keys=3, labels=4):
        rows, said = recorded_infos([{"id": f"n{step}", f"key{step}": step, "good": 1} for step in range(8)])
    assert [row.get("id") for row in rows] == ["n0", "n1", "n2", *[None] * 5]
    assert all(row["good"] == 1 for row in rows) and rows[1]["key1"] == 1 and "key7" not in rows[7]
    assert "`labels`" in "".join(said) and "`sparse_keys`" in "".join(said)


@pytest.mark.parametrize("mode", [None, *MODES[:2]])
def test_without_infos(mode):
    env = Dice() if mode is None else vector.SyncVectorEnv([Dice] * 2, autoreset_mode=mode)
    with Recorder(env, "run.h5", infos=False) as env:
        play(env, 20)
        assert len(env.buffer) > 15 and not any(name.startswith("infos") for name in env.buffer.fields)


@pytest.mark.parametrize("store_once", [False, True])
def test_a_recording_grows(store_once):
    def make():
        return wrappers.FrameStackObservation(Dice("image"), 2)

    envs = Recorder(vector.SyncVectorEnv([make] * 2), "run.h5", store_once=store_once)
    # The file starts with 4 MB.
    expected = play_beside(envs, make, MODES[0], steps=200)
    assert rows_of() == expected


def test_a_file_is_replaced_or_added_to_only_when_asked(tmp_path):
    def record(steps, name="CartPole-v1", **options):
        with Recorder(gymnasium.make(name), "run.h5", **options) as env:
            play(env, steps)
        return len(rows_of())

    assert record(5) == 5
    before = (tmp_path / "run.h5").read_bytes()
    with pytest.raises(replaycli.OutputError, match="force=True"):
        record(3)
    with pytest.raises(replaycli.UsageError, match="True or False"):
        record(3, force="no")
    with pytest.raises(replaycli.UsageError, match="recording of CartPole-v1"):
        record(3, "Acrobot-v1", resume=True)
    assert (tmp_path / "run.h5").read_bytes() == before
    replaycli.open("run.h5", "a", capacity=6, admit="rewards < 0").close()
    assert record(30, resume=True) == 35
    assert record(2, force=True) == 2


def test_mistakes_are_refused_before_anything_is_lost(tmp_path):
    odd, silent = Dice(), gymnasium.make_vec("CartPole-v1", 2)
    odd.observation_space, silent.metadata = spaces.Sequence(spaces.Discrete(2)), {}
    for env, words in (("CartPole-v1", "gymnasium.make"), (odd, "Sequence"), (silent, "autoreset_mode")):
        with pytest.raises(replaycli.UsageError, match=words):
            Recorder(env, "run.h5")
    assert not list(tmp_path.iterdir())
    with Recorder(gymnasium.make("CartPole-v1"), "run.h5") as env:
        with pytest.raises(replaycli.UsageError, match="call reset"):
            env.step(0)
        play(env, 2)
        with pytest.raises(replaycli.UsageError, match=r"can't hold 0\.5"):
            env.step(0.5)
        env.step(1)
    env.close()
    with pytest.raises(replaycli.UsageError, match="is closed"):
        env.reset()
    assert [row["timeouts"] for row in rows_of()] == [False, False, True]


def test_text_observations_past_the_limit_stop_the_run_and_keep_its_rows():
    refused = pytest.raises(replaycli.UsageError, match="labels=VALUE")
    with refused, replaycli.limits(labels=20), Recorder(Dice("text"), "run.h5") as env:
        play(env, 50)
    with replaycli.open("run.h5") as buffer:
        assert isinstance(buffer, replaycli.FileBuffer) and 5 < len(buffer) < 50


@pytest.mark.parametrize("stored", [False, True])
def test_ctrl_c_during_a_write_neither_loses_nor_repeats_that_row(monkeypatch, stored):
    add = replaycli.LiveBuffer.add

    def interrupted(live, **row):
        monkeypatch.setattr(replaycli.LiveBuffer, "add", add)
        if stored:
            add(live, **row)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Recorder(gymnasium.make("CartPole-v1"), "run.h5") as env:
        play(env, 3)
        monkeypatch.setattr(replaycli.LiveBuffer, "add", interrupted)
        env.step(0)
    assert [row["episode_steps"] for row in rows_of()] == [0, 1, 2]


def test_a_recorder_that_is_dropped_finishes_its_file():
    play(Recorder(gymnasium.make("CartPole-v1"), "run.h5"), 3)
    gc.collect()
    assert [row["timeouts"] for row in rows_of()] == [False, False, True]


def run_child(code):
    start = "import os, sys; sys.path.insert(0, sys.argv[1]); from tests.interop.test_recorder import *\n"
    return subprocess.run([sys.executable, "-c", start + code, ROOT], check=False).returncode


@pytest.mark.parametrize("count", [1, 3])
def test_a_kill_loses_only_the_newest_step_of_a_running_episode(count):
    made = "Dice()" if count == 1 else f"vector.SyncVectorEnv([Dice] * {count})"
    code = f"env = Recorder({made}, 'PATH'); play(env, 43)\n"
    assert run_child(code.replace("PATH", "whole.h5")) == 0
    assert run_child(code.replace("PATH", "run.h5") + "os.kill(os.getpid(), 9)") == -signal.SIGKILL
    whole = rows_of("whole.h5")
    kept = [row for row in whole if not row["timeouts"] or "infos/success" in row]
    assert rows_of() == kept and 0 < len(whole) - len(kept) <= count
    with Recorder(Dice(), "run.h5", resume=True) as env:
        play(env, 4)
    assert len(rows_of()) == len(kept) + 4


def test_the_import_says_how_to_get_gymnasium():
    code = "import sys; sys.modules['gymnasium'] = None; import replaycli; import replaycli.gym"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert 'pip install "replaycli[gym]"' in result.stderr


def exported():
    minari = pytest.importorskip("minari")
    replaycli.export("run.h5", "run-v0", to="minari")
    return minari.load_dataset("run-v0")


def wrapped(env):
    return wrappers.ClipReward(wrappers.FrameStackObservation(env, 2), -1.0, 1.0)


def pendulum():
    return wrapped(gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=7))


MAKE_VEC = partial(gymnasium.make_vec, "Pendulum-v1", 2, g=3.0, max_episode_steps=7)


@pytest.mark.parametrize(
    ("make", "single"),
    [
        (pendulum, pendulum),
        (lambda: vector.SyncVectorEnv([pendulum] * 2, autoreset_mode="SameStep"), pendulum),
        (lambda: wrappers.vector.RecordEpisodeStatistics(vector.AsyncVectorEnv([pendulum] * 2)), pendulum),
        (lambda: MAKE_VEC("async", wrappers=[wrapped]), pendulum),
        (lambda: MAKE_VEC("async"), lambda: pendulum().env.env),
        (
            lambda: gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=7, sutton_barto_reward=True),
            lambda: gymnasium.make("CartPole-v1", max_episode_steps=7, sutton_barto_reward=True),
        ),
    ],
)
def test_minari_recovers_the_environment(make, single):
    with Recorder(make(), "run.h5", card={"description": "random"}) as env:
        play(env, 20)
        assert env.buffer.card["env_id"] == single().spec.id and env.buffer.card["description"] == "random"
    dataset = exported()
    recovered = dataset.recover_environment()
    assert recovered.spec == single().spec and str(recovered) == str(single())
    assert dataset.observation_space == recovered.observation_space and dataset.action_space == recovered.action_space
    assert dataset.total_steps == len(rows_of())
    if "Pendulum" in recovered.spec.id:
        episode = dataset[0]
        states = [recovered.reset(seed=0)[0], *(recovered.step(action)[0] for action in episode.actions)]
        assert np.array_equal(states, episode.observations)


@pytest.mark.parametrize("kind", SPACES)
def test_minari_gets_every_space_and_a_class_as_the_entry_point(kind):
    with Recorder(gymnasium.make("Dice-v0", kind=kind), "run.h5") as env:
        play(env, 20)
    dataset = exported()
    assert dataset.observation_space == SPACES[kind] or kind == "box"
    assert np.concatenate([one.rewards for one in dataset]).tolist() == [row["rewards"] for row in rows_of()]
    assert dataset[0].infos["time"][1:].tolist() == list(range(1, len(dataset[0]) + 1))
    assert dataset.env_spec.entry_point == f"{__name__}:Dice" and dataset.env_spec.kwargs == {"kind": kind}


def test_the_recorder_is_in_no_spec():
    with wrapped(Recorder(gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=7), "run.h5")) as env:
        assert env.spec == pendulum().spec


def doubled():
    return wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 2 * reward)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (doubled, "TransformReward"),
        (lambda: vector.AsyncVectorEnv([doubled]), "TransformReward"),
        (lambda: wrappers.vector.NormalizeReward(gymnasium.make_vec("CartPole-v1", 2)), "NormalizeReward"),
        (lambda: vector.SyncVectorEnv([partial(gymnasium.make, "Pendulum-v1", g=g) for g in (1, 2)]), "differ"),
        (lambda: gymnasium.make("Dice-v0", reuses=object()), "arguments of Dice-v0"),
    ],
)
def test_an_environment_that_no_spec_makes_is_not_taken_for_another(make, words):
    with pytest.warns(UserWarning, match=words):
        env = Recorder(make(), "run.h5")
    with env:
        play(env, 5)
    with pytest.raises(ValueError, match=r"cannot be (recreated|recovered)"):
        exported().recover_environment()
