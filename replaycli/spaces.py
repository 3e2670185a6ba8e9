"""Gymnasium's spaces, without gymnasium: as the JSON that a card and Minari hold, and as text such as `Discrete(6)`."""

import ast
import inspect
import json
import math
import re
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from replaycli.schema import Array, Field, members

Space: TypeAlias = dict[str, Any]

EXAMPLES = "Discrete(6), Box(-1, 1, (3,)) or Dict(goal=MultiBinary(4), room=Discrete(9))"
CHARSET = "".join(sorted(string.ascii_letters + string.digits))
# Over more values than this, as in an image, a bound that all share is held once.
MOST_REPEATED_BOUNDS = 1024
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\w]+|[^\s,]""")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def parse_space(value: Any) -> Space:
    """A checked space, from gymnasium's own, its JSON, or text as it is made or printed. Raises ValueError."""
    try:
        if isinstance(value, str) and not value.lstrip().startswith("{"):
            tokens = _TOKEN.findall(value)[::-1]
            value = _parsed(tokens)
            value = None if tokens else value
        return _checked(json.loads(value) if isinstance(value, str) else value)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        raise ValueError(f"a space, such as {EXAMPLES}") from None


def space_text(value: Any) -> str:
    """The text that `parse_space` reads back. What is not a space shows as its JSON."""
    try:
        return _text(parse_space(value))
    except ValueError:
        return json.dumps(value)


def leaf_spaces(space: Space, name: str) -> dict[str, Space]:
    """The spaces within Dicts and Tuples, by the fields that hold their values. `name` is that of the whole."""
    if (inner := space.get("subspaces")) is None:
        return {name: space}
    parts = inner.items() if isinstance(inner, dict) else enumerate(inner)
    return {path: leaf for key, part in parts for path, leaf in leaf_spaces(part, f"{name}/{key}").items()}


def shape_of(leaf: Space) -> tuple[int, ...]:
    """The shape of one value."""
    if leaf["type"] == "MultiBinary":
        return tuple(np.ravel(leaf["n"]).tolist())
    return tuple(leaf.get("shape", np.shape(leaf.get("nvec", 0))))


def misfit(
    space: Space, name: str, fields: Mapping[str, Field], values: Callable[[str], Iterable[Array]] | None = None
) -> str | None:
    """Why a space does not describe the field or group `name`, as a clause; None if it does.

    Axes of length 1 and the widths of types don't matter. `values` gives a field's rows, or just its extremes, to
    compare with the bounds. It is not asked where the field's type can't pass them.
    """
    leaves = leaf_spaces(space, name)
    if leaves.keys() != set(members(name, fields)):
        return f"the {name} have other parts"
    for path, leaf in leaves.items():
        field, is_text = fields[path], leaf["type"] == "Text"
        is_whole = np.dtype(leaf.get("dtype", int)).kind != "f"
        if is_text != (field.labels is not None) and leaf["type"] not in ("Discrete", "MultiDiscrete"):
            return f"{path} holds {'numbers' if is_text else 'text'}"
        shapes = {tuple(size for size in shape if size != 1) for shape in (field.shape, shape_of(leaf))}
        if len(shapes) > 1 or (is_whole and field.dtype.kind == "f"):
            return f"{path} is {field}"
        if values and not is_text and (stray := _first_stray(leaf, field, values(path))) is not None:
            return f"{path} holds {stray:g}"
    return None


def _first_stray(leaf: Space, field: Field, blocks: Iterable[Array]) -> float | None:
    low, high = (np.ravel(bound) for bound in bounds_of(leaf))
    least, most = _range_of(field.dtype)
    for rows in blocks if (low > least).any() or (high < most).any() else ():
        flat = rows.reshape(len(rows), -1)
        # A bound such as pi may be rounded one way in the space, and another in the data.
        floats = [dtype for dtype in (low.dtype, field.dtype) if dtype.kind == "f"]
        with np.errstate(over="ignore"):
            flat, low, high = (one.astype(min(floats)) if len(floats) > 1 else one for one in (flat, low, high))
        if len(strays := flat[(flat < low) | (flat > high)]):
            return float(strays[0])
    return None


def bounds_of(leaf: Space) -> tuple[Any, Any]:
    if leaf["type"] == "Box":
        return np.array(leaf["low"], leaf["dtype"]), np.array(leaf["high"], leaf["dtype"])
    if leaf["type"] == "MultiBinary":
        return 0, 1
    return leaf["start"], np.add(leaf["start"], _size_of(leaf)) - 1


def _size_of(leaf: Space) -> Any:
    return next(leaf[key] for key in ("n", "nvec", "max_length") if key in leaf)


def _range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)


def _box(low: Any = -math.inf, high: Any = math.inf, shape: Any = None, dtype: Any = "float32") -> Space:
    dtype = _dtype(dtype, "biuf")
    sizes = (np.broadcast_shapes(np.shape(low), np.shape(high)) or (1,)) if shape is None else _counts(shape).ravel()
    shape, bounds = [int(size) for size in sizes], []
    for given, limit in zip((low, high), _range_of(dtype), strict=True):
        # Whole numbers have no infinity, and gymnasium takes their type's limit for it.
        bound = np.array(given, object)
        bound = np.where(np.isinf(bound.astype(float)) & (dtype.kind != "f"), limit, bound)
        with np.errstate(over="ignore"):
            bounds.append(bound.astype(dtype))
        # numpy 1 wraps a whole number that is out of range.
        _require(dtype.kind not in "iu" or (abs(bounds[-1].astype(float) - bound.astype(float)) < 1).all())
    _require({bound.shape for bound in bounds} <= {(), tuple(shape)} and (bounds[0] <= bounds[1]).all())
    is_large = math.prod(shape) > MOST_REPEATED_BOUNDS
    low, high = ((_shared(bound) if is_large else np.broadcast_to(bound, shape)).tolist() for bound in bounds)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}


def _discrete(n: Any, start: Any = 0, dtype: Any = "int64") -> Space:
    return {
        "type": "Discrete",
        "dtype": _dtype(dtype, "iu").name,
        "start": _whole(start).item(),
        "n": _counts(n).item(),
    }


def _multi_discrete(nvec: Any, dtype: Any = "int64", start: Any = 0) -> Space:
    nvec = np.atleast_1d(_counts(nvec))
    start = np.broadcast_to(_whole(start), nvec.shape).tolist()
    return {"type": "MultiDiscrete", "dtype": _dtype(dtype, "iu").name, "nvec": nvec.tolist(), "start": start}


def _multi_binary(n: Any) -> Space:
    _require(np.ndim(n) < 2)
    return {"type": "MultiBinary", "n": _counts(n).tolist()}


def _text_space(max_length: Any, min_length: Any = 1, charset: Any = CHARSET) -> Space:
    least, most = _whole(min_length).item(), _whole(max_length).item()
    _require(0 <= least <= most and isinstance(charset, str))
    return {"type": "Text", "max_length": most, "min_length": least, "charset": charset}


def _dict(subspaces: Any) -> Space:
    return {"type": "Dict", "subspaces": {key: _checked(part) for key, part in subspaces.items()}}


def _tuple(subspaces: Any) -> Space:
    return {"type": "Tuple", "subspaces": [_checked(part) for part in subspaces]}


# Each takes the keys of its JSON, and by position what gymnasium's class does.
_MAKERS: dict[str, Callable[..., Space]] = {
    "Box": _box,
    "Discrete": _discrete,
    "MultiDiscrete": _multi_discrete,
    "MultiBinary": _multi_binary,
    "Text": _text_space,
    "Dict": _dict,
    "Tuple": _tuple,
}


def _checked(space: Any) -> Space:
    if hasattr(space, "sample"):
        # One of gymnasium's own, whose attributes are named as the keys of its JSON, but for two.
        maker = _MAKERS[next((kind.__name__ for kind in type(space).__mro__ if kind.__name__ in _MAKERS), "")]
        attributes = {"subspaces": "spaces", "charset": "characters"}
        given = {key: getattr(space, attributes.get(key, key)) for key in inspect.signature(maker).parameters}
        return maker(**{key: str(value) if key == "dtype" else value for key, value in given.items()})
    return _MAKERS[space["type"]](**{key: value for key, value in space.items() if key != "type"})


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError


def _dtype(name: Any, kinds: str) -> np.dtype[Any]:
    _require(re.fullmatch(r"bool_?|(u?int|float)\d*", name) and np.dtype(name).kind in kinds)
    return np.dtype(str(name))


def _whole(value: Any) -> Array:
    _require(np.asarray(value).dtype.kind in "iu" or not np.size(value))
    return np.asarray(value)


def _counts(value: Any) -> Array:
    _require((_whole(value) > 0).all())
    return np.asarray(value)


def _shared(values: Array) -> Array:
    """The one value that all are, or else all of them."""
    return np.array(values.flat[0]) if (values == values.flat[0]).all() else values


def _parsed(tokens: list[str]) -> Any:
    """Take one value from the end of the reversed tokens. Commas are no tokens, since numpy prints none."""
    token = tokens.pop()
    if token in _CLOSERS:
        items, named = _items(tokens, _CLOSERS[token])
        return named or items
    if token[0] in "'\"":
        return ast.literal_eval(token)
    word = re.sub(r"([a-z]+\.)+(?=[A-Za-z])", "", token)
    if word in _MAKERS:
        _require(tokens.pop() == "(")
        items, named = _items(tokens, ")")
        if word not in ("Dict", "Tuple"):
            return _MAKERS[word](*items, **named)
        _require(not (items and named))
        is_wrapped = len(items) == 1 and (word == "Dict" or isinstance(items[0], list))
        return _MAKERS[word](items[0] if is_wrapped else named or items)
    if re.fullmatch(r"[-+]?\d+", word):
        return int(word)
    return float(word) if re.fullmatch(r"[-+]?(inf|[\d.].*)", word) else {"True": True, "False": False}.get(word, word)


def _items(tokens: list[str], closer: str) -> tuple[list[Any], dict[str, Any]]:
    items, named = [], {}
    while tokens[-1] != closer:
        if tokens[-2] in "=:":
            key, _ = tokens.pop(), tokens.pop()
            named[ast.literal_eval(key) if key[0] in "'\"" else key] = _parsed(tokens)
        else:
            items.append(_parsed(tokens))
    tokens.pop()
    return items, named


def _text(space: Space) -> str:
    kind, parts = space["type"], space.get("subspaces", [])
    if kind == "Box":
        words = [*(_numbers(_shared(bound)) for bound in bounds_of(space)), str(shape_of(space)), space["dtype"]]
    elif kind == "Dict":
        words = [f"{key if key.isidentifier() else repr(key)}={_text(part)}" for key, part in parts.items()]
    elif kind == "Tuple":
        words = list(map(_text, parts))
    else:
        size = _size_of(space)
        usual = _MAKERS[kind](size, *([min(size, 1)] if kind == "Text" else []))
        words = [str(size), *(f"{key}={value!r}" for key, value in space.items() if value != usual[key])]
    return f"{kind}({', '.join(words)})"


def _numbers(values: Array) -> str:
    """With the fewest digits that give the same value in its own type."""
    return f"[{', '.join(map(_numbers, values))}]" if values.ndim else str(values[()]).removesuffix(".0")
