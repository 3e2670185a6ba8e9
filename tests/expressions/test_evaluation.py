"""Results, against a plain loop over rows."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.schema import Field

pytestmark = pytest.mark.filterwarnings("error")

ONE_ROW = {
    "obs[0]": lambda r: r.obs[0],
    " abs(obs[1] -\n obs[-1]) ": lambda r: abs(r.obs[1] - r.obs[-1]),
    "obs[::-1][:2]": lambda r: r.obs[::-1][:2],
    "obs[[2, 0]]": lambda r: [r.obs[2], r.obs[0]],
    "pixels[1, 2] + pixels[0][1]": lambda r: r.pixels[1, 2] + r.pixels[0, 1],
    "pixels[..., 0]": lambda r: r.pixels[:, 0],
    "obs[:, None] * next_obs": lambda r: np.outer(r.obs, r.next_observations),
    "obs * rewards": lambda r: r.obs * r.rewards,
    "pixels - obs + single": lambda r: r.pixels - r.obs + r.single,
    "norm(obs[:2] - [1, 0])": lambda r: math.hypot(r.obs[0] - 1, r.obs[1]),
    "[rewards, 1, act]": lambda r: [r.rewards, 1, r.actions],
    "pixels - 1": lambda r: r.pixels - 1,
    "-pixels * pixels": lambda r: -r.pixels * r.pixels,
    "terminals + timeouts + terminals": lambda r: 2 * r.terminals + r.timeouts,
    "(act - 2) // 2 + (act - 2) % 3 / 4": lambda r: (r.actions - 2) // 2 + (r.actions - 2) % 3 / 4,
    "2 ** -act": lambda r: 0.5**r.actions,
    "seeds % 7": lambda r: r.seeds % 7,
    "-1 < rewards <= obs[0] < 2": lambda r: -1 < r.rewards <= r.obs[0] < 2,
    "-1 < pixels < 300": lambda r: np.ones((2, 3)),
    "costs > 0 or not terminals and timeouts": lambda r: r.costs > 0 or (not r.terminals and r.timeouts),
    "(costs > 0) & ~terminals | timeouts": lambda r: (r.costs > 0 and not r.terminals) or r.timeouts,
    "obs if terminals else 0": lambda r: r.obs if r.terminals else np.zeros(3),
    "where(obs > 0, rewards, -pi)": lambda r: [r.rewards if x > 0 else -math.pi for x in r.obs],
    "act in (1, 2)": lambda r: r.actions in (1, 2),
    "pixels not in [0, act]": lambda r: ~np.isin(r.pixels, [0, r.actions]),
    "1 in pixels[0]": lambda r: 1 in r.pixels[0],
    "[min(obs), max(pixels), sum(pixels), mean(obs)]": lambda r: [
        min(r.obs),
        r.pixels.max(),
        r.pixels.sum(),
        r.obs.mean(),
    ],
    "[argmax(obs), argmin(pixels), sum(rewards)]": lambda r: [r.obs.argmax(), r.pixels.argmin(), r.rewards],
    "max(obs, rewards, 0) + min(act, 2)": lambda r: [max(x, r.rewards, 0) + min(r.actions, 2) for x in r.obs],
    "clip(obs, -0.5, [0, 1, 2])": lambda r: np.clip(r.obs, -0.5, [0, 1, 2]),
    "clip(pixels, -5, 100)": lambda r: np.minimum(r.pixels, 100),
    "[any(obs > 1), all(obs > -1)]": lambda r: [any(r.obs > 1), all(r.obs > -1)],
    "sqrt(pixels) + log(act + 1) * exp(rewards)": lambda r: r.pixels**0.5 + math.log(r.actions + 1) * np.exp(r.rewards),
    "[sin(rewards), cos(rewards), tanh(rewards)]": lambda r: [f(r.rewards) for f in (math.sin, math.cos, math.tanh)],
    "atan2(obs[1], obs[0])": lambda r: math.atan2(r.obs[1], r.obs[0]),
    "[floor(obs), ceil(obs), round(obs), round(obs, 1), sign(obs)]": lambda r: [
        np.floor(r.obs),
        np.ceil(r.obs),
        r.obs.round(),
        r.obs.round(1),
        np.sign(r.obs),
    ],
    "[isfinite(1 / costs), isnan(sqrt(rewards))]": lambda r: [r.costs != 0, r.rewards < 0],
    "int(rewards * 3) + bool(act)": lambda r: int(r.rewards * 3) + bool(r.actions),
    "infos['qpos'][0] + infos.qpos[1]": lambda r: sum(r.qpos),
    "2 * infos/qpos[0]**2 - infos/qpos[1]/2": lambda r: 2 * r.qpos[0] ** 2 - r.qpos[1] / 2,
    "rewards/single": lambda r: r.rewards / r.single,
    "not infos/TimeLimit.truncated": lambda r: not vars(r)["infos/TimeLimit.truncated"],
    "pair[0][1] + pair[-1] + pair/1/2": lambda r: vars(r)["pair/0"][1] + 1.5 * vars(r)["pair/1"],
    "`odd name` + 1": lambda r: vars(r)["odd name"] + 1,
    "[1, 2.5]": lambda r: [1, 2.5],
}


def rows_of(block):
    """Each row, with its numbers widened so that the loop neither wraps nor rounds."""
    for i in range(len(block["rewards"])):
        row = {name: np.array(array[i].tolist())[()] for name, array in block.items()}
        yield SimpleNamespace(**row, obs=row["observations"], qpos=row["infos/qpos"])


def evaluate(text, **arrays):
    return Expression(text, {name: Field.of(array) for name, array in arrays.items()}).evaluate(arrays)


@pytest.mark.parametrize("block", [3, 40], indirect=True)
@pytest.mark.parametrize("text", ONE_ROW)
def test_matches_a_loop_over_rows(text, block, fields):
    expression = Expression(text, fields)
    expected = np.array([ONE_ROW[text](row) for row in rows_of(block)], float)
    result = expression.evaluate({name: block[name] for name in expression.inputs}, len(expected))
    assert result.shape == expected.shape
    assert Field.of(result) == expression.field
    np.testing.assert_allclose(result.astype(float), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "texts"),
    {
        "float32": ["rewards - 1", "obs * 0.1 ** 2", "obs - [1, 0, 0.5]", "norm(obs)", "obs * terminals", "half * 2"],
        "float64": ["rewards + costs", "act / 2", "pixels * 0.5", "obs * float64(2)", "mean(pixels)", "act ** 2"],
        "int64": ["pixels - 1", "terminals + terminals", "abs(pair/1)", "max(pixels, 256)", "1 if terminals else 0"],
        "uint8": ["pixels[0]", "clip(pixels, 0, 9)", "uint8(pixels - 1)", "pixels if terminals else 0"],
        "bool": ["True", "terminals if timeouts else False", "max(terminals, timeouts)"],
    }.items(),
)
def test_dtypes(dtype, texts, block, fields):
    assert {text: Expression(text, fields).evaluate(block).dtype for text in texts} == dict.fromkeys(texts, dtype)


def test_a_constant_is_compared_in_the_fields_own_precision():
    assert evaluate("x == 0.1", x=np.array([0.1], np.float32)).all()
    assert evaluate("x == 9007199254740993", x=np.array([2**53, 2**53 + 1], np.uint64)).tolist() == [False, True]


def test_casts_saturate():
    x = np.array([-1e30, -1.9, 1.9, 300, np.inf, np.nan])
    assert evaluate("uint8(x)", x=x).tolist() == [0, 0, 1, 255, 255, 0]
    assert evaluate("int(x)", x=x).tolist() == [-(2**63), -1, 1, 300, 2**63 - 1, 0]
    assert evaluate("int8(x)", x=np.array([-999, 5, 999])).tolist() == [-128, 5, 127]


@pytest.mark.parametrize("text", ["x * x", "x + x", "-x - x - x", "sum([x, x])"])
def test_overflow_of_64_bits_is_refused(text):
    with pytest.raises(ExpressionError, match="overflows"):
        evaluate(text, x=np.array([1, 2**62]))


def test_a_long_block_gives_what_its_pieces_give():
    x = np.random.default_rng(0).normal(size=(3000, 500)).astype(np.float32)
    text = "norm(x) + sum(abs(x) ** 0.5)"
    pieces = [evaluate(text, x=x[start : start + 7]) for start in range(0, len(x), 7)]
    np.testing.assert_array_equal(evaluate(text, x=np.asfortranarray(x)), np.concatenate(pieces))


@pytest.mark.parametrize("text", ["obs", "obs[:2]", "floor(act)", "7"])
def test_the_result_is_a_new_array(text, block, fields):
    expression = Expression(text, fields)
    result = expression.evaluate(block)
    assert result.flags.writeable
    assert not any(np.shares_memory(result, array) for array in (*block.values(), expression.evaluate(block)))


def test_inputs_are_the_fields_read(fields):
    assert Expression("obs[0] + infos.qpos * obs[1] + pi", fields).inputs == ("observations", "infos/qpos")


def test_a_constant_fills_the_rows():
    assert Expression("1 + 1", {}).evaluate({}, rows=3).tolist() == [2, 2, 2]
    with pytest.raises(ExpressionError, match="rows="):
        Expression("1", {}).evaluate({})


def test_one_value_in_a_vector_counts_as_one_number_and_survives_pickling(block, fields):
    number = pickle.loads(pickle.dumps(Expression.number("single", fields)))
    condition = pickle.loads(pickle.dumps(Expression.condition("single > 0", fields)))
    assert number.evaluate(block).tolist() == block["single"][:, 0].tolist()
    assert condition.evaluate(block).tolist() == (block["single"][:, 0] > 0).tolist()
    assert Expression("single", fields).evaluate(block).shape == (3, 1)


@pytest.mark.parametrize("rows", [{}, {"observations": np.zeros((2, 4))}, {"observations": np.array([["a"] * 3])}])
def test_a_block_unlike_the_fields_is_refused(rows, fields):
    with pytest.raises(ExpressionError, match="observations"):
        Expression("obs[0]", fields).evaluate(rows)
