"""Fields of text, named dimensions, and names that come from a table's headings."""

import pickle

import numpy as np
import pytest

from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.labels import texts_of
from replaycli.schema import Field

pytestmark = pytest.mark.filterwarnings("error")

NAMES = ("speed", "inlet temp", "class", "flow (m3/h)", "µ")
ODD = 'say "hi" #1\xa0`it\'s`'
ROWS = {
    "observations": (np.arange(15.0).reshape(3, 5), {"names": NAMES}),
    "next_observations": (np.arange(15.0).reshape(3, 5) * 2, {"names": NAMES}),
    "other": (np.ones((3, 5)), {"names": tuple("abcde")}),
    "rewards": (np.array([1.0, -1, 2]), {}),
    "task": (np.array([0, 1, 2], np.uint8), {"labels": ("open the door", "wait", ODD)}),
    "goal": (np.array([2, 1, 0], np.int32), {"labels": ("leave", "wait", "open the door")}),
    "hands": (np.array([[0, 1], [1, 1], [0, 0]]), {"labels": ("cup", "wait"), "names": ("left", "right")}),
    "damaged": (np.array([-1, 0, 1]), {"labels": ("wait",)}),
    "infos/speed": (np.array([7, 8, 9]), {}),
    **{name: (np.array([1, 2, 3]), {}) for name in ("yield", "wheel speed", "flow (m3/h)", "in")},
}
BLOCK = {name: rows for name, (rows, _) in ROWS.items()}
FIELDS = {name: Field(rows.dtype, rows.shape[1:], **more) for name, (rows, more) in ROWS.items()}


def result(text):
    expression = pickle.loads(pickle.dumps(Expression(text, FIELDS)))
    values, labels = expression.evaluate(BLOCK), expression.field.labels
    assert Field.of(values) == expression.field
    return (values if labels is None else texts_of(values, labels)).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('task == "open the door"', [1, 0, 0]),
        ("'wait' != task", [1, 0, 1]),
        ('task == "say \\"hi\\" #1\xa0`it\'s`"', [0, 0, 1]),
        ("task in ['wait', 'open the door']", [1, 1, 0]),
        ("task not in ('wait',)", [1, 0, 1]),
        ("task == goal", [1, 1, 0]),
        ("goal != task", [0, 0, 1]),
        ("task in hands", [0, 1, 0]),
        ("'cup' in hands", [1, 0, 1]),
        ("goal in [task, 'leave']", [1, 1, 1]),
        ("all(hands == 'cup')", [0, 0, 1]),
        ("int(goal) + 1", [3, 2, 1]),
        ("'new'", ["new"] * 3),
        ("goal", ["open the door", "wait", "leave"]),
        ("hands.right", ["wait", "wait", "cup"]),
        ("where(rewards > 0, 'a', 'b')", ["a", "b", "a"]),
        ("'other' if rewards < 0 else goal", ["open the door", "other", "leave"]),
        ("where(rewards > 1, goal, task)", ["open the door", "wait", "leave"]),
        ("[goal, 'x'][::-1][1]", ["open the door", "wait", "leave"]),
        ("obs.speed", [0, 5, 10]),
        ("next_obs.speed - obs['inlet temp']", [-1, 4, 9]),
        ("(next_obs - obs).class", [2, 7, 12]),
        ("obs.`flow (m3/h)` + obs.µ", [7, 17, 27]),
        ("obs['class', 'speed']", [[2, 0], [7, 5], [12, 10]]),
        ("obs[['class', 0]]", [[2, 0], [7, 5], [12, 10]]),
        ("infos.speed", [7, 8, 9]),
        ("yield * `wheel speed` + `flow (m3/h)` - `in`", [1, 4, 9]),
    ],
)
def test_values(text, expected):
    assert result(text) == expected
    assert Expression(text, FIELDS).warnings == ()


def test_a_field_keeps_its_codes_when_its_table_grows():
    assert Expression("where(rewards < 0, 'new', goal)", FIELDS).field.labels == (*FIELDS["goal"].labels, "new")


@pytest.mark.parametrize(
    ("text", "expected", "warning"),
    [
        ("task == 'Open teh door'", [0, 0, 0], "task is never 'Open teh door' here; did you mean 'open the door'?"),
        ("'x' != hands.left", [1, 1, 1], "hands.left is never 'x' here; its labels are 'cup', 'wait'"),
        ("damaged in ['wait', 'x']", [0, 1, 0], "damaged is never 'x' here; its labels are 'wait'"),
    ],
)
def test_a_text_that_the_table_lacks_equals_nothing(text, expected, warning):
    assert result(text) == expected
    assert Expression(text, FIELDS).warnings == (warning,)


def test_a_code_outside_its_table_never_becomes_a_label():
    assert result("where(rewards > 9, 'new', damaged)") == ["-1", "wait", "-1"]
    assert result("task == damaged") == result("damaged == task") == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        *[(text, NAMES) for text in ("obs", "next_obs - 2 * obs", "where(rewards > 0, obs, 0)", "clip(obs, 0, 1)")],
        ("float32(obs[1::-1])", ("inlet temp", "speed")),
        ("obs['µ', 'speed']", ("µ", "speed")),
        ("where(hands == 'cup', 'mug', hands)", ("left", "right")),
        *[(text, None) for text in ("obs + other", "obs[[0, 0]]", "obs[None]", "sum(obs)", "obs[:1] * [1, 2]")],
    ],
)
def test_names_stay_where_each_dimension_keeps_its_meaning(text, names):
    assert Expression(text, FIELDS).field.names == names


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        *[(text, "codes with int(task)") for text in ("task + 1", "-task", "task < 'wait'", "task == 1", "abs(task)")],
        *[(text, "task == 'open the door'") for text in ("not task", "float(task)", "task in (0, 1)")],
        ("rewards == 'wait'", "'wait' is text, not a number"),
        ("int('3')", "'3' is text, not a number"),
        ("where(rewards > 0, task, 0)", "can't be mixed"),
        ("task == goal == 'wait'", "chain"),
        ("'task' == 'wait'", "both sides"),
        ("task == wait", "put it in quotes"),
        ("task == open the door", "put 'open the door' in quotes"),
        ("'wheel speed' > 1", "write `wheel speed`"),
        ("wheel speed > 1", "write `wheel speed`"),
        ("1 + flow (m3/h)", "write `flow (m3/h)`"),
        ("obs.inlet temp", "write ['inlet temp']"),
        ("obs.sped", "only 'speed', 'inlet temp', 'class', 'flow (m3/h)', 'µ'; did you mean speed?"),
        ("`inlet temp`", "did you mean observations['inlet temp']?"),
        ("(obs + other).speed", "its dimensions have no names"),
        ("obs[task]", "take its codes with int(task)"),
    ],
)
def test_mistakes(text, problem):
    with pytest.raises(ExpressionError) as caught:
        Expression(text, FIELDS)
    assert problem in caught.value.problem


def test_text_is_one_value_but_no_number_or_condition():
    assert Expression.single("hands[:1]", FIELDS).field.labels == ("cup", "wait")
    for build in (Expression.number, Expression.condition):
        with pytest.raises(ExpressionError, match="but this is text"):
            build("task", FIELDS)
