"""Indices that differ from row to row, against a plain loop."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import replaycli
from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.schema import Field

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
# As many rows as agents and actions, so that mixed axes give wrong values and no error.
ROWS = {
    "actions": RANDOM.integers(0, 3, 3).astype(np.uint8),
    "boxed": RANDOM.integers(0, 3, (3, 1)),
    "joint": RANDOM.integers(0, 3, (3, 3)),
    "boxes": RANDOM.integers(0, 3, (3, 3, 1)).astype(np.float32),
    "pair": RANDOM.integers(0, 3, (3, 2)),
    "probs": RANDOM.random((3, 3)),
    "lone": RANDOM.random((3, 1, 3)),
    "q": RANDOM.random((3, 3, 3)).astype(np.float32),
    "cube": RANDOM.random((3, 3, 3, 4)),
    "items": RANDOM.integers(0, 2, (3, 3)).astype(np.int32),
}
FIELDS = {name: Field.of(values) for name, values in ROWS.items()}
FIELDS["items"] = replace(FIELDS["items"], labels=("cup", "key"))
FIELDS["joint"] = replace(FIELDS["joint"], names=("red", "green", "blue"))

ONE_ROW = {
    "probs[act]": lambda r: r.probs[r.actions],
    "probs[boxed]": lambda r: r.probs[r.boxed[0]],
    "probs[argmax(q[0])]": lambda r: r.probs[r.q[0].argmax()],
    "probs[joint[pair[0]]]": lambda r: r.probs[r.joint[r.pair[0]]],
    "probs[pair]": lambda r: r.probs[r.pair],
    "probs[boxes]": lambda r: r.probs[r.boxes[:, 0].astype(int)],
    "q[act]": lambda r: r.q[r.actions],
    "q[boxed]": lambda r: r.q[r.boxed[0]],
    "q[0, act]": lambda r: r.q[0, r.actions],
    "q[1:, boxed]": lambda r: r.q[1:, r.boxed[0]],
    "q[pair[0], pair[1]]": lambda r: r.q[r.pair[0], r.pair[1]],
    "cube[..., act, 1]": lambda r: r.cube[..., r.actions, 1],
    "cube[None, pair[0], ..., pair[1]]": lambda r: r.cube[r.pair[0], :, r.pair[1]][None],
    "q[joint]": lambda r: [r.q[agent, own] for agent, own in enumerate(r.joint)],
    "q[boxes]": lambda r: [r.q[agent, int(own)] for agent, own in enumerate(r.boxes[:, 0])],
    "q[joint].green": lambda r: r.q[1, r.joint[1]],
    "cube[joint]": lambda r: [r.cube[agent, own] for agent, own in enumerate(r.joint)],
    "lone[boxed]": lambda r: [r.lone[0, r.boxed[0]]],
    "[0.5, 2, 7][act]": lambda r: [0.5, 2.0, 7.0][r.actions],
    "[0.5, 2, 7][joint]": lambda r: np.array([0.5, 2, 7])[r.joint],
    "items[act] == 'key'": lambda r: r.items[r.actions] == 1,
    "['a', 'b', 'a'][act] == 'a'": lambda r: r.actions != 1,
}


@pytest.mark.parametrize("text", ONE_ROW)
def test_matches_a_loop(text):
    rows = [SimpleNamespace(**{name: values[row] for name, values in ROWS.items()}) for row in range(3)]
    expected = np.array(list(map(ONE_ROW[text], rows)))
    expression = pickle.loads(pickle.dumps(Expression(text, FIELDS)))
    assert expression.field == Field.of(expected)
    np.testing.assert_array_equal(expression.evaluate(ROWS), expected)
    assert not len(expression.evaluate({name: values[:0] for name, values in ROWS.items()}))


def test_text_stays_text_and_an_index_is_renamed():
    expression = Expression("items[act]", FIELDS)
    assert (expression.field.labels, expression.inputs) == (("cup", "key"), ("items", "actions"))
    assert expression.renamed({"actions": "choice"}) == "items[choice]"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("q[pair]", "one for each of the 3 along the first axis"),
        ("q[:, joint]", "must stand alone, as in q[joint]"),
        ("probs[act > 0]", "true or false, not a position"),
        ("probs[[act, 0]]", "constant integer"),
        ("probs[1.0]", "one integer"),
        ("act[act]", "takes no index"),
        ("probs[act, act]", "does not fit"),
    ],
)
def test_mistakes(text, problem):
    with pytest.raises(ExpressionError) as caught:
        Expression(text, FIELDS)
    assert problem in caught.value.problem


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (-1, "is -1 in a row, but probs takes 0 to 2"),
        (3, "clip(act, 0, 2)"),
        (np.uint64(2**64 - 1), "is 18446744073709551615 in a row"),
        (np.inf, "is inf in a row, but probs"),
        (1.5, "is 1.5 in a row, which is no whole number; int(act)"),
        (np.nan, "is nan in a row"),
    ],
)
def test_an_index_never_wraps_or_rounds(value, problem):
    row = {"probs": ROWS["probs"][:1], "actions": np.array([value])}
    condition = Expression.condition("probs[act] > 0", {name: Field.of(values) for name, values in row.items()})
    for evaluate in (condition.evaluate, condition.evaluate_one):
        with pytest.raises(ExpressionError) as caught:
            evaluate(row)
        assert problem in caught.value.problem
        assert str(caught.value).splitlines()[2] == "        ^^^"


def test_an_index_is_explained_where_casts_are_counted():
    with pytest.raises(ExpressionError, match="takes 0 to 2"):
        Expression("int(probs[act + 3])", FIELDS).count_cast_overflows(ROWS)


def test_a_live_rule(tmp_path):
    with replaycli.create(tmp_path / "run.h5", 10, admit="allowed[act]") as live:
        for action in (0, 1, 2):
            step = {"observations": [0.0], "next_observations": [0.0], "rewards": 0.0, "terminals": False}
            live.add(**step, actions=action, allowed=[True, False, True])
        with pytest.raises(ExpressionError, match="takes 0 to 2"):
            live.add(**step, actions=3, allowed=[True, True, True])
        assert live.read()["actions"].tolist() == [0, 2]
