"""A Minari export takes the card's spaces where they hold the data, and otherwise says how to set them."""

import json
import shlex
from dataclasses import replace

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.schema import Field
from replaycli.spaces import parse_space, space_text
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer
from tests.support import make_rows, run

STATES = {"observation_space": parse_space("Box(-99, 99, (3,))")}
ACTIONS = np.arange(33) % 3
WORDS = ("go", "stop", "go back", "wait")


def exported(folder, actions, card, labels=None, values=None):
    rows = make_rows() | {"actions": actions}
    fields = {name: Field.of(values) for name, values in rows.items()}
    fields["actions"] = replace(fields["actions"], labels=labels)
    write_buffer(folder / "data.h5", fields, [rows], Metadata(card=card, values=values or {}), rows=33)
    result = replaycli.export(folder / "data.h5", to="minari")
    return result, json.loads((result.path / "data/metadata.json").read_text())


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("actions", "labels", "stated", "written", "warning"),
    [
        (ACTIONS, None, "Discrete(6)", "Discrete(6)", None),
        (ACTIONS[:, None], None, "Discrete(6)", "Discrete(6)", None),
        (ACTIONS, None, None, "Discrete(3)", "the card has no action_space"),
        (ACTIONS, None, "Discrete(2)", "Discrete(3)", "not used, since actions holds 2"),
        (ACTIONS * 1.5, None, "Discrete(6)", "Box(0, 3, (), float64)", "since actions is float64"),
        (ACTIONS > 0, None, None, "Box(False, True, (), bool)", "the card has no"),
        (ACTIONS, WORDS, None, "Discrete(4)", None),
        (np.stack([ACTIONS] * 2, 1), WORDS, None, "MultiDiscrete([4, 4])", None),
        (ACTIONS, WORDS, "Text(7, charset=' abcgkopst')", "Text(7, charset=' abcgkopst')", None),
        (ACTIONS, WORDS, "Text(7)", "Text(7, min_length=2, charset=' abcgikopstw')", "actions holds 'go back'"),
    ],
)
def test_the_action_space(tmp_path, actions, labels, stated, written, warning):
    card = STATES | ({"action_space": parse_space(stated)} if stated else {})
    result, metadata = exported(tmp_path, actions, card, labels)
    assert space_text(metadata["action_space"]) == written
    with h5py.File(result.path / "data/main_data.hdf5") as file:
        second = file["episode_0/actions"][1]
    assert second == b"stop" if "Text" in written else np.ravel(second)[0] == np.ravel(actions[1])[0]
    assert [warning in one for one in result.warnings] == [True] * bool(warning)
    if warning:
        flags = shlex.split(result.warnings[0].partition("replaycli set FILE")[2])
        assert run("set", tmp_path / "data.h5", *flags, "-o", tmp_path / "set.h5").exit_code == 0
        assert not replaycli.export(tmp_path / "set.h5", to="minari").warnings


def test_a_final_observation_must_lie_in_the_space_too(tmp_path):
    rows = make_rows()
    rows["next_observations"][-1] = 100
    fields = {name: Field.of(values) for name, values in rows.items()}
    write_buffer(tmp_path / "data.h5", fields, [rows], Metadata(card=STATES), rows=33)
    assert "observations holds 100" in replaycli.export(tmp_path / "data.h5", to="minari").warnings[0]


def test_what_release_0_1_kept_of_a_minari_source_serves_as_its_card(tmp_path):
    stated = {"env_spec": '{"id": "Walk-v0", "entry_point": "walks:Walk", "additional_wrappers": []}'}
    stated |= {"action_space": json.dumps(parse_space("Discrete(6)"))}
    values = {f"source/data/metadata/{key}": text for key, text in stated.items()}
    assert stated.items() <= exported(tmp_path, ACTIONS, {}, values=values)[1].items()


def test_a_spec_of_another_environment_is_not_used(tmp_path):
    card = {"env_id": "Run-v0", "env_spec": {"id": "Walk-v0", "entry_point": "walks:Walk"}}
    result, metadata = exported(tmp_path, ACTIONS, card)
    assert ("env_spec" in metadata, "it is of Walk-v0" in result.warnings[-1]) == (False, True)
