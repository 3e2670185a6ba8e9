"""Minari to replaycli to Minari keeps the spaces, the environment and the scores."""

import json
import sys

import numpy as np
import pytest

import replaycli
from replaycli.spaces import parse_space, space_text

minari = pytest.importorskip("minari")
gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces

# Minari asks for an author, a description and so on.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPACES = {
    "discrete": spaces.Discrete(600),
    "start": spaces.Discrete(600, start=-5),
    "box": spaces.Box(np.array([-3.0, 0.1]), np.array([np.pi, np.inf]), dtype=np.float64),
    "row": spaces.Box(-2, 2, (1, 3)),
    "scalar": spaces.Box(0, 9, ()),
    "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
    "grid": spaces.MultiDiscrete([[9, 8], [7, 60]], start=[[0, 1], [2, -3]]),
    "bits": spaces.MultiBinary([2, 3]),
    "text": spaces.Text(9, min_length=2, charset="ab ü=7"),
    "dict": spaces.Dict(z=spaces.Text(4), a=spaces.Tuple([spaces.Discrete(90), spaces.MultiBinary(3)])),
    "numbered": spaces.Dict({"0": spaces.Discrete(90), "1": spaces.Box(-1, 1, (2,))}),
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def samples(space, count):
    if isinstance(space, spaces.Dict):
        return {key: samples(part, count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(part, count) for part in space)
    return [space.sample() for _ in range(count)]


def made(states, actions, **options):
    states.seed(0), actions.seed(1)
    flags = {"terminations": [False] * 3 + [True], "truncations": [False] * 4, "rewards": [1.0] * 4}
    episodes = [
        minari.data_collector.EpisodeBuffer(observations=samples(states, 5), actions=samples(actions, 4), **flags)
        for _ in range(2)
    ]
    options |= {"observation_space": states, "action_space": actions, "jpeg_encoding": False}
    return minari.create_dataset_from_buffers("made-v0", episodes, **options)


def exported(**card):
    source = replaycli.convert("made-v0", "made.h5").written.path
    source = replaycli.set(source, "set.h5", meta=card).path if card else source
    result = replaycli.export(source, "again-v0", to="minari")
    return minari.load_dataset("again-v0"), result


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_our_json_and_text_are_the_same_space(space):
    stated = minari.serialization.serialize_space(space)
    assert parse_space(space_text(stated)) == parse_space(stated)
    if space is not SPACES["image"]:
        assert parse_space(stated) == json.loads(stated)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_spaces_and_values_come_back(space, data_format):
    first = made(space, space, data_format=data_format)
    again, result = exported()
    assert not result.warnings
    for key in ("observation_space", "action_space"):
        assert again.storage.read_raw_metadata("again-v0/data")[key] == minari.serialization.serialize_space(space)
    for one, other in zip(first, again, strict=True):
        np.testing.assert_equal((other.observations, other.actions), (one.observations, one.actions))


def test_the_environment_the_scores_and_the_credits_come_back():
    environment, evaluation = (gymnasium.make("CartPole-v1", max_episode_steps=steps) for steps in (18, 99))
    credits = {"author": "Ann Lee", "author_email": {"a@example.org"}, "algorithm_name": "PPO", "description": "Poles."}
    credits |= {"code_permalink": "here", "requirements": ["numpy>=1"], "ref_min_score": 2.0, "ref_max_score": 6.0}
    made(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), env=environment, eval_env=evaluation, **credits)
    again, _ = exported()
    before, after = (again.storage.read_raw_metadata(f"{name}-v0/data") for name in ("made", "again"))
    assert all(before[key] == after[key] for key in (*credits, "env_spec", "eval_env_spec"))
    assert [again.recover_environment(one).spec.max_episode_steps for one in (False, True)] == [18, 99]
    assert minari.get_normalized_score(again, np.array([5.0])) == [0.75]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("card", "steps"),
    [
        ({"env_id": "CartPole-v1"}, 500),
        ({"env_spec": {"id": "CartPole-v1", "max_episode_steps": 7}}, 7),
        ({"env_spec": {"id": "Pole", "entry_point": "gymnasium.envs.classic_control:CartPoleEnv"}}, None),
    ],
)
def test_a_little_on_the_card_makes_a_spec_that_works(card, steps):
    made(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))
    assert exported(**card)[0].recover_environment().spec.max_episode_steps == steps


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("card", "said"),
    [
        ({}, "--meta env_id=CartPole-v1"),
        ({"env_id": "this:Zen-v0"}, "has no spec for this:Zen-v0"),
        (
            {"env_spec": {"id": "Zen-v0", "entry_point": "this:s", "steps": 3}},
            "has steps, which gymnasium's specs lack",
        ),
    ],
)
def test_without_a_usable_environment_it_loads_all_the_same(card, said):
    made(spaces.Discrete(2), spaces.Discrete(2))
    again, result = exported(**card)
    assert (again.env_spec, "this" in sys.modules) == (None, False)
    assert said in "\n".join([*result.notes, *result.warnings])
