"""Spaces as text and as JSON, and whether they describe a field."""

import json
import math

import numpy as np
import pytest

from replaycli.schema import Field
from replaycli.spaces import misfit, parse_space, space_text

SIX = {"type": "Discrete", "dtype": "int64", "start": 0, "n": 6}


@pytest.mark.parametrize(
    "text",
    [
        "Discrete(6)",
        "Discrete(3, dtype='int32', start=-1)",
        "Box(-1, 1, (3,), float32)",
        "Box([-4.8, -inf], [4.8, inf], (2,), float64)",
        "Box(0, 255, (84, 84, 4), uint8)",
        "Box(-1e-05, 0.1, (), float32)",
        "Box(False, True, (2,), bool)",
        "Box(-9223372036854775808, 9223372036854775807, (1,), int64)",
        "MultiDiscrete([[2, 3], [4, 5]], start=[[0, 0], [1, 1]])",
        "MultiBinary([2, 3])",
        "Text(12, min_length=0, charset=' \\',\"(a')",
        "Dict(type=Discrete(2), 'a b'=Tuple(MultiBinary(4)))",
    ],
)
def test_text_and_json_give_the_same_space(text):
    space = parse_space(text)
    assert space_text(space) == text
    assert parse_space(json.dumps(space)) == space


def test_the_json_is_minari_s():
    box = {"type": "Box", "dtype": "float32", "shape": [2], "low": [0, 0], "high": [math.inf] * 2}
    assert parse_space("Tuple(Discrete(6), Box(0, inf, (2,)))") == {"type": "Tuple", "subspaces": [SIX, box]}


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("Box([-1. -1. -8.], [1. 1. 8.], (3,), float32)", "Box([-1, -1, -8], [1, 1, 8])"),
        ("gym.spaces.Box(low=-np.inf, high=np.inf, shape=(2,), dtype=np.float64)", "Box(-inf, inf, 2, float64)"),
        ("Box(0, inf, (2,), int8)", "Box(0, 127, (2,), int8)"),
        ("Dict('a': Discrete(2), 'b': MultiDiscrete([2 3]))", "Dict({'a': Discrete(2), 'b': MultiDiscrete([2, 3])})"),
        ("Tuple((Discrete(2), Discrete(n=3)))", "Tuple(Discrete(2), Discrete(3))"),
    ],
)
def test_gymnasium_s_spellings(text, same):
    assert parse_space(text) == parse_space(same)


@pytest.mark.parametrize(
    "bad",
    [
        *("", "6", "Discrete", "Discrete(0)", "Discrete(2.5)", "Discrete(6", "Discrete(6) x", "Graph(3)", "Dict(3)"),
        *("Box(1, -1, (3,))", "Box([0, 0], 1, (3,))", "Box(0, 300, (3,), uint8)", "Box(0, 1, (3,), object)"),
        *("Box(nan, 1)", "Tuple(" * 2000, "{}", None, {"type": "Discrete"}, [SIX]),
    ],
    ids=lambda bad: str(bad)[:30],
)
def test_what_is_no_space_is_refused(bad):
    with pytest.raises(ValueError, match=r"such as Discrete\(6\)"):
        parse_space(bad)


@pytest.mark.parametrize(
    ("text", "rows", "why"),
    [
        ("Discrete(3, start=-1)", [[-1], [1]], None),
        ("Discrete(3, start=-1)", [0, 2], "actions holds 2"),
        ("Discrete(3)", [0.0], "actions is float64"),
        ("Box(-3.14159265, 3.14159265, (1,))", [[3.14159265], [np.nan]], None),
        ("Box(-0.1, 0.1, (1,), float64)", np.float32([[0.1]]), None),
        ("Box([0, 0], [1, 9])", [[2.5, 2.0]], "actions holds 2.5"),
        ("Box(0, 1, (3,))", [[0.0, 0.0]], "actions is float64 (2,)"),
        ("MultiDiscrete([2, 5])", [[1, 4]], None),
        ("MultiBinary(2)", [[1, 4]], "actions holds 4"),
        ("Text(3)", [0], "actions holds numbers"),
        ("Tuple(Discrete(2))", [0], "the actions have other parts"),
    ],
)
def test_misfit(text, rows, why):
    rows = np.array(rows)
    assert misfit(parse_space(text), "actions", {"actions": Field.of(rows)}, lambda name: [rows]) == why


def test_gymnasiums_own_spaces_are_read_exactly():
    spaces = pytest.importorskip("gymnasium").spaces
    parts = [spaces.Discrete(3, start=1), spaces.Text(4, charset="ab"), spaces.MultiDiscrete([2, 3])]
    given = spaces.Dict(a=spaces.Box(-1, 1 / 3, (2,), "float64"), b=spaces.Tuple(parts))
    text = "Tuple(Discrete(3, start=1), Text(4, charset='ab'), MultiDiscrete([2, 3]))"
    assert parse_space(given) == parse_space(f"Dict(a=Box(-1, {1 / 3}, (2,), float64), b={text})")
