"""Sources fill the card from what they hold besides their rows, and never with what is untrue of those."""

import json
import pickle

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.sources.card import card_in
from replaycli.spaces import space_text
from tests.support import DATA, make_rows

LIBRARIES = DATA / "libraries"
ROWS = {name: values for name, values in make_rows().items() if not name.startswith("episode")}
SPEC = {"id": "Walk-v2", "entry_point": "walks:Walk", "kwargs": {"description": "not the data's"}}


def converted(source, folder, **options):
    result = replaycli.convert(source, folder / "out.h5", force=True, **options)
    with replaycli.open(result.written.path) as buffer:
        return {key: space_text(one) if "space" in key else one for key, one in buffer.card.items()}, result.notes


def card_of(contents, folder, **options):
    (folder / "in.pkl").write_bytes(pickle.dumps(contents))
    return converted(folder / "in.pkl", folder, **options)[0]


@pytest.mark.parametrize(
    ("values", "card"),
    [
        (
            {"env_name": b"Walk-v2", "License": "MIT", "fps": np.int8(9)},
            {"env_id": "Walk-v2", "licence": "MIT", "fps": 9},
        ),
        (
            {"run": {"config": {"env": {"id": "Walk-v2"}, "algo": "SAC"}}},
            {"env_id": "Walk-v2", "algorithm_name": "SAC"},
        ),
        ({"env_args": '{"env_name": "Lift", "env_kwargs": {"control_freq": 20}}'}, {"env_id": "Lift", "fps": 20}),
        ({"env_name": "walk", "env_id": "Walk-v2", "args": {"env_id": "Run-v0"}}, {"env_id": "Walk-v2"}),
        ({"env_name": "walk", "env_spec": json.dumps(SPEC)}, {"env_id": "Walk-v2", "env_spec": SPEC}),
        ({"a": {"fps": 30}, "b": {"fps": 60}}, {}),
        ({"video": {"fps": 30}, "eval_config": {"env_id": "Run-v0"}, "policy": {"description": "an MLP"}}, {}),
        ({"env_id": 3, "fps": "fast", "description": "", "author": {"fps": 1}, "ref_min_score": np.nan}, {}),
    ],
)
def test_plain_values(values, card):
    assert card_in(values) == card


def test_values_that_contain_themselves():
    values = {"fps": 5}
    values["env"] = values["env_spec"] = values["author"] = values
    assert card_in(values) == {"fps": 5}


def test_another_dataset_of_the_file_says_nothing_of_this_one(tmp_path):
    contents = {
        "licence": "MIT",
        "walk": {"env_id": "Walk-v2", "fps": 5, "rows": ROWS},
        "run": {"fps": 9, "rows": ROWS},
    }
    assert card_of(contents, tmp_path, select="run/rows") == {"licence": "MIT", "fps": 9}
    rows = list(zip(*(ROWS[name] for name in ("observations", "actions", "rewards", "next_observations")), strict=True))
    assert card_of({"walk": ROWS | {"fps": 5}, "run": rows}, tmp_path, select="run") == {}


def test_an_env_id_in_every_row(tmp_path):
    assert card_of(ROWS | {"env_name": ["Walk-v2"] * 33}, tmp_path) == {"env_id": "Walk-v2"}
    assert card_of(ROWS | {"env_name": ["Walk-v2"] * 32 + ["Run-v0"]}, tmp_path) == {}


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("space", "actions", "why"),
    [
        ("Box(-1, 1, (2,), float32)", ROWS["actions"], None),
        ("Box(0, 1, (2,), float32)", ROWS["actions"], "actions holds -0."),
        ("Box(-1, 1, (3,), float32)", ROWS["actions"], "actions is float32 (2,)"),
        ("Discrete(2)", np.array(["up", "down", "down"] * 11), "the actions are text"),
    ],
)
def test_a_space_must_describe_its_field(tmp_path, space, actions, why):
    np.savez(tmp_path / "in.npz", **ROWS | {"actions": actions}, action_space=space)
    card, notes = converted(tmp_path / "in.npz", tmp_path)
    assert card == ({} if why else {"action_space": space})
    assert any(f"{space}, is left off the card, since {why}" in note for note in notes) == bool(why)


@pytest.mark.campaign
def test_minari_in_arrow(tmp_path):
    pytest.importorskip("pyarrow")
    card, _ = converted(LIBRARIES / "minari_arrow_dict_infos", tmp_path)
    assert card.pop("env_spec")["max_episode_steps"] == 25
    assert card == {
        "env_id": "Pendulum-v1",
        "description": "Seeded random policy.",
        "observation_space": "Dict(angvel=Box(-inf, inf, (1,), float32), state=Box(-inf, inf, (2,), float32))",
        "action_space": "Box(-2, 2, (1,), float32)",
        "algorithm_name": "random",
    }


def test_minari_0_4_has_attributes(tmp_path):
    text = {"type": "Text", "max_length": 3, "min_length": 1, "charset": "0123456789"}
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        file.attrs.update(env_spec=json.dumps(SPEC), ref_min_score=-1.5, ref_max_score=9.0, author="Ann")
        file.attrs.update(observation_space=json.dumps(text), action_space='{"type": "Discrete", "n": 6, "start": 0}')
        episode = {"observations": ["007", "7", "12"], "actions": [0, 2], "rewards": [0.0, 1.0]}
        file.create_group("episode_0").update(episode | {"terminations": [False, True], "truncations": [False] * 2})
    card, _ = converted(tmp_path / "main_data.hdf5", tmp_path)
    assert (card["env_spec"], card["action_space"], card["author"]) == (SPEC, "Discrete(6)", "Ann")
    assert (card["ref_min_score"], card["observation_space"]) == (-1.5, "Text(3, charset='0123456789')")
    with replaycli.open(tmp_path / "out.h5") as buffer:
        labels = buffer.fields["observations"].labels
        assert [labels[code] for code in buffer[:]["next_observations"]] == ["7", "12"]
