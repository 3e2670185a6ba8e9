"""What a bad expression is told, and that no text does anything worse than raise ExpressionError."""

import contextlib
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaycli.errors import ExpressionError
from replaycli.expressions import Expression, parse_assignment, resolve_name
from replaycli.expressions.terms import FUNCTIONS
from replaycli.limiting import Limits
from replaycli.schema import Field

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("text", "problem", "place"),
    [
        ("  1 + reward", "did you mean rewards?", "reward"),
        ("`odd name` + é + 1", "unknown name", "é"),
        ("qpos[0]", "did you mean infos/qpos?", "qpos"),
        ("2 * infos/qpso", "did you mean qpos?", "infos/qpso"),
        ("infos['é'] + 1", "no key", "'é'"),
        ("infos + 1", "is a group", "infos"),
        ("obs['pos']", "not a group", "'pos'"),
        ("to_go(rewards, 1.5)", "from 0 to 1", "to_go(rewards, 1.5)"),
        ("priorities > 1", "has no priorities", "priorities"),
        ("obs[3]", "shape (3,)", "3"),
        ("obs[0, 0]", "shape (3,)", "0, 0"),
        ("obs[5:]", "selects nothing", "5:"),
        ("obs[:act]", "constant integer", "act"),
        ("rewards[0]", "takes no index", "0"),
        ("1 + obs * infos/qpos", "(3,) and (2,)", "obs * infos/qpos"),
        ("nrom(obs)", "did you mean norm?", "nrom"),
        ("np.abs(obs)", "abs(x)", "np.abs"),
        ("clip(obs, 1)", "clip(x, low, high)", "clip(obs, 1)"),
        ("clip(obs, 1, 0)", "low bound", "clip(obs, 1, 0)"),
        ("costs = 1", "write ==", "="),
        ("not costs", "costs != 0", "costs"),
        ("costs > 0 & terminals", "parentheses", "0"),
        ("rewards ^ 2", "**", "rewards ^ 2"),
        ("(costs > 0", "never closed", "("),
        ("costs # note", "comment", "#"),
        ("open('file')", "unknown function", "open"),
        ("obs.__class__", "not a group", "obs.__class__"),
        ("[x for x in obs]", "not part of", "[x for x in obs]"),
    ],
)
def test_the_message_names_the_problem_and_points_at_it(text, problem, place, fields):
    with pytest.raises(ExpressionError) as caught:
        Expression(text, fields)
    said, shown, carets, listing = str(caught.value).split("\n", 3)
    assert problem in said
    assert caught.value.problem == said
    assert shown[carets.index("^") : len(carets)] == place
    assert "observations (3,)" in listing


@pytest.mark.parametrize(
    ("build", "text", "hint"),
    [
        (Expression.condition, "obs > 0", r"any\(...\) or all"),
        (Expression.condition, "costs", "use a comparison"),
        (Expression.number, "obs", "pick one with an index"),
    ],
)
def test_a_result_of_the_wrong_type_gets_a_hint(build, text, hint, fields):
    with pytest.raises(ExpressionError, match=hint):
        build(text, fields)


def test_a_row_field_among_episode_names():
    fields = dict.fromkeys(["total_reward", "length", "terminated"], Field(np.dtype(float)))
    with pytest.raises(ExpressionError, match="per-row field"):
        Expression("rewards > 0", fields)
    with pytest.raises(ExpressionError, match="has no total_cost"):
        Expression("total_cost > 0", fields)


HOSTILE = {
    "too long": "1" + " " * Limits.expression_length,
    "signs": "-" * (Limits.expression_length - 1) + "1",
    "brackets": "(" * 1000 + "1" + ")" * 1000,
    "long sum": "1" + "+1" * 1900,
    "powers": "2" + "**2" * 1300,
    "long integer": "9" * 3000,
    "axes": "obs[" + "None," * 25 + "]",
    "broadcast": "*".join(f"obs[:{',None' * axes}]" for axes in range(15)),
    "escape": r"infos['\d']",
    "control codes": "\x1b[31m\0",
    "surrogate": "\ud800",
}


@pytest.mark.parametrize("text", HOSTILE.values(), ids=HOSTILE)
def test_hostile_text_is_refused_briefly_and_quietly(text, fields):
    with warnings.catch_warnings(record=True) as warned, pytest.raises(ExpressionError) as caught:
        warnings.simplefilter("always")
        Expression(text, fields)
    assert not warned
    assert len(str(caught.value)) < 800
    assert str(caught.value).replace("\n", "").isprintable()


def test_costly_looking_text_is_cheap(block, fields):
    assert np.isinf(Expression("9**9**9", fields).evaluate(block)).all()
    assert Expression("-1 < (" * 60 + "act" + ") < 9" * 60, fields).evaluate(block).all()
    assert Expression("act" + "+1" * 95, fields).evaluate(block).tolist() == (block["actions"] + 95).tolist()


ATOMS = [
    *("obs", "act", "rewards", "terminals", "pixels", "single", "half", "seeds", "infos/qpos", "pair/1", "pair"),
    *("0", "1", "-1", "300", "0.5", "1e300", "nan", "inf", "True", "9223372036854775807", "9223372036854775808"),
]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<", "==", ">=", "and", "or", "&", "in", "not in"]
INDICES = ["0", "-1", ":2", "::-1", "None", "..., 0", ":, None", "[0, 0]", "[]", "()", "::0", "9223372036854775807"]


def combine(inner):
    return st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds(
            "{}({})".format, st.sampled_from(list(FUNCTIONS)), inner | st.lists(inner, max_size=3).map(", ".join)
        ),
        st.builds("({})[{}]".format, inner, st.sampled_from(INDICES) | inner),
        st.builds("({} if {} > 0 else {})".format, inner, inner, inner),
        st.builds("[{}, {}]".format, inner, inner),
        st.builds("(-{})".format, inner),
    )


FORMULAS = st.recursive(st.sampled_from(ATOMS), combine, max_leaves=5)
SCRAPS = st.lists(st.sampled_from([*ATOMS, *OPERATORS, *"()[],.:'\"`\\=\n é"]), max_size=8).map("".join)


@pytest.mark.campaign
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(text=FORMULAS)
def test_a_block_gives_what_each_of_its_rows_gives_alone(text, block, fields):
    with contextlib.suppress(ExpressionError):
        expression = Expression(text, fields)
        result = expression.evaluate(block)
        assert Field.of(result) == expression.field
        for rows in (slice(0, 0), slice(0, 1), slice(1, 2), slice(2, 3)):
            alone = expression.evaluate({name: array[rows] for name, array in block.items()})
            np.testing.assert_array_equal(alone, result[rows], strict=True)


@pytest.mark.campaign
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(text=st.text(max_size=20) | SCRAPS)
def test_any_text_gives_a_result_or_an_expression_error(text, block, fields):
    with contextlib.suppress(ExpressionError):
        assert len(Expression(text, fields).evaluate(block)) == 3
    with contextlib.suppress(ExpressionError):
        assert all(parse_assignment(text, fields=fields))
    with contextlib.suppress(ExpressionError):
        assert resolve_name(text, fields)
