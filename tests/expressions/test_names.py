"""Field names in flags and on the left of an assignment."""

import numpy as np
import pytest

from replaycli.errors import ExpressionError
from replaycli.expressions import Expression, parse_assignment, resolve_name
from replaycli.schema import Field

NUMBER = Field(np.dtype(float))
FIELDS = dict.fromkeys(["observations/pos", "observations/0", "actions", "infos/TimeLimit.truncated"], NUMBER)
SPELLINGS = {
    "act": "actions",
    "obs/pos": "observations/pos",
    "obs.pos": "observations/pos",
    "observations['pos']": "observations/pos",
    'obs["pos"]': "observations/pos",
    "obs[0]": "observations/0",
    "infos/TimeLimit.truncated": "infos/TimeLimit.truncated",
}


@pytest.mark.parametrize(("typed", "name"), SPELLINGS.items())
def test_a_spelling_means_the_same_field_everywhere(typed, name):
    assert resolve_name(typed, FIELDS) == name
    assert parse_assignment(f" {typed} = act == 1 ") == (name, "act == 1")
    assert Expression(typed, FIELDS).inputs == (name,)


def test_a_group_can_be_named_and_a_field_can_be_new():
    assert resolve_name("obs", FIELDS) == "observations"
    assert parse_assignment("infos.new=1", fields=FIELDS) == ("infos/new", "1")
    assert parse_assignment("`a = b` = 1") == ("a = b", "1")


@pytest.mark.parametrize("name", ["obs", "pi", "norm", "length"])
def test_a_real_field_wins_over_a_built_in_name(name):
    fields = {**FIELDS, name: NUMBER}
    assert resolve_name(name, fields) == name
    assert Expression(f"norm({name})", fields).inputs == (name,)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ExpressionError, match="did you mean actions"):
        resolve_name("action", FIELDS)


@pytest.mark.parametrize("text", ["", "a", "a == 1", "a >= 1", "a -= 1", "a =", "= 1", "1 = a", "a b = 1", "a[:2] = 1"])
def test_a_malformed_assignment_is_refused(text):
    with pytest.raises(ExpressionError, match="NAME = EXPR"):
        parse_assignment(text)


@pytest.mark.parametrize(("text", "problem"), [("obs = 1", "is a group"), ("act[0] = 1", "set whole")])
def test_only_a_whole_field_can_be_set(text, problem):
    with pytest.raises(ExpressionError, match=problem):
        parse_assignment(text, fields=FIELDS)
