"""Expressions that are valid, but likely mistakes."""

import pickle

import pytest

from replaycli.expressions import Expression


@pytest.mark.parametrize("call", ["mean(rewards)", "sum(obs[0])", "norm(half)", "any(terminals)", "argmax(single)"])
def test_reducing_a_single_value_is_named_once(call, fields):
    (warning,) = pickle.loads(pickle.dumps(Expression(f"{call} + {call}", fields))).warnings
    assert warning.startswith(f"`{call}` reduces a single value")


@pytest.mark.parametrize(
    "text", ["mean(obs)", "max(rewards, 0)", "clip(rewards, 0, 1)", "norm(single)", "abs(rewards)"]
)
def test_other_calls_have_no_warning(text, fields):
    assert Expression(text, fields).warnings == ()
