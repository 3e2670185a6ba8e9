"""What a training loop passes for one field, as an array of numbers or of text. No conversion may lose anything."""

import numpy as np

from replaycli.dtypes import cast_checked, is_large, stack_exactly
from replaycli.errors import UsageError
from replaycli.labels import CODE
from replaycli.padding import LENGTHS
from replaycli.parts import ALL_PARTS
from replaycli.schema import NUMERIC_KINDS, SCALAR_NAMES, Array, Field

PARTS_COME_FIRST = "; a buffer keeps parts only if its first row has a dict there, or a vector of two or more"


def as_values(name: str, value: object) -> Array:
    """`as_texts` for text, and otherwise `as_numbers`."""
    texts = as_texts(name, value)
    return as_numbers(name, value) if texts is None else texts


def type_of_values(name: str, value: object, *, many: bool) -> Field:
    """The field for one row's value, or with `many` for an array of rows. That of text has an empty table."""
    field = Field.of(as_values(name, value)[... if many else None])
    return Field(CODE, field.shape, labels=()) if field.dtype.hasobject else field


def as_texts(name: str, value: object) -> Array | None:
    """A field's value as an array of objects that are plain `str`, or None if it has no text."""
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    kind = getattr(getattr(first, "dtype", None), "kind", None)
    if not isinstance(first, str) and kind not in ("U", "T", "O"):
        return None
    try:
        # numpy's own strings would drop zero bytes from the end, and spell out any numbers among them.
        texts = np.array(value, object)
    except ValueError:
        return None
    items = texts.ravel().tolist()
    if others := [item for item in items if not isinstance(item, str)]:
        if len(others) == len(items):
            return None
        raise UsageError(f"{name} mixes text with {others[0]!r:.60}; nothing was added")
    # For a member of an enum, `str` would give its name.
    return np.array(list(map(str.__str__, items)), object).reshape(texts.shape)


def as_numbers(name: str, value: object) -> Array:
    """A field's value as a numeric array of any dtype and shape."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        advice = _how_to_pad(name) if isinstance(error, ValueError) else ""
        raise UsageError(f"{name} is not an array of numbers ({error}); nothing was added{advice}") from error
    if array.dtype.kind not in NUMERIC_KINDS:
        raise UsageError(
            f"{name} must hold numbers that numpy has a type for, not {value!r:.60}; nothing was added"
            + PARTS_COME_FIRST * (name in ALL_PARTS and isinstance(value, dict))
        )
    if array is value or not array.ndim or hasattr(value, "dtype") or array.dtype != np.float64 or not is_large(array):
        return array
    # numpy has joined the numbers of a list as floats, which may have rounded an integer among them.
    exact, rounds = stack_exactly(np.array(value, object).ravel().tolist())
    if rounds:
        raise UsageError(f"{name} mixes numbers that no one dtype holds exactly: {value!r:.60}; nothing was added")
    return exact.reshape(array.shape)


def checked_array(name: str, value: object, field: Field, rows: tuple[int, ...] = ()) -> Array:
    """The value as an array of the field's dtype, with `rows` before its shape. A cast that loses is refused."""
    array = as_numbers(name, value)
    check_shape(name, array, field, rows)
    if array.dtype == field.dtype:
        return array
    cast, changed = cast_checked(array, field.dtype)
    if np.count_nonzero(changed):
        raise UsageError(
            f"{name} is {field.dtype}, which can't hold {array[changed].flat[0]}; nothing was added "
            "(fields= in replaycli.create sets the types)"
        )
    return cast


def check_shape(name: str, array: Array, field: Field, rows: tuple[int, ...]) -> None:
    if array.shape != rows + field.shape:
        advice = ""
        if array.shape[: len(rows)] == rows:
            advice = (
                _how_to_pad(name) if array.ndim == len(rows + field.shape) else PARTS_COME_FIRST * (name in ALL_PARTS)
            )
        raise UsageError(
            f"{name} must have the shape {rows + field.shape}, not {array.shape}; nothing was added{advice}"
        )


def _how_to_pad(name: str) -> str:
    if name in SCALAR_NAMES:
        return ""
    return f'; if its length varies, pad it with zeros to the longest, and pass {LENGTHS}={{"{name}": n}}'
