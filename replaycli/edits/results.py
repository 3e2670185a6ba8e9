"""What the function of `apply` returns, as arrays of the types that its first result had."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.dtypes import cast_checked
from replaycli.edits.descriptions import check_takes_text
from replaycli.edits.fields import outside_table
from replaycli.errors import UsageError
from replaycli.expressions.errors import type_of
from replaycli.expressions.names import expand
from replaycli.labels import CODE, Labels, Vocabulary, joined_labels, partner_groups
from replaycli.reporting import counted, listed
from replaycli.schema import FIXED_DTYPES, NUMERIC_KINDS, SCALAR_NAMES, Array, Block, Field, members


class ResultTypes:
    """`fields` has the type of each that is returned. Integers for a field of text are its codes."""

    def __init__(self, before: Mapping[str, Field], first: object, rows: int) -> None:
        self._before = before
        arrays = self._arrays(first, 0, rows)
        self.fields = {name: self._type_of(name, values) for name, values in arrays.items()}
        self._tables: dict[str, Vocabulary] = {}
        for group in partner_groups({**before, **self.fields}):
            types = [self.fields.get(name) or before[name] for name in group]
            if len(texts := [field.labels for field in types if field.labels is not None]) == len(group):
                self._tables |= dict.fromkeys(group, Vocabulary(joined_labels(texts)))
            elif texts:
                raise UsageError(f"of the partners {listed(group)}, one would be text and one numbers; return both")

    def checked(self, result: object, first_row: int, rows: int) -> Block:
        """Raises UsageError unless the result has these rows of the same fields, in types that lose nothing."""
        arrays, where = self._arrays(result, first_row, rows), f"from row {first_row:,}"
        if arrays.keys() != self.fields.keys():
            raise UsageError(f"the function gives {listed(arrays)} {where}, but gave {listed(self.fields)} at first")
        for name, field in self.fields.items():
            if (values := arrays[name]).dtype.hasobject and name in self._tables:
                values = self._tables[name].codes(values.flat).reshape(values.shape)
            elif name in self._tables and outside_table(values, len(self._tables[name])).any():
                raise UsageError(f"the function gives {name} a code that it has no label for, {where}; return text")
            if values.dtype.hasobject or values.shape[1:] != field.shape:
                found = type_of(self._type_of(name, values))
                raise UsageError(f"the function gives {name} as {found} {where}, but as {type_of(field)} at first")
            arrays[name], lost = cast_checked(values, field.dtype)
            if lost.any():
                raise UsageError(
                    f"the function gives {name} as {values[lost][0]} in row {first_row + np.argwhere(lost)[0, 0]:,}, "
                    f"which its {field.dtype} can't hold"
                    + "; return a wider type from the first call on"
                    * (name not in FIXED_DTYPES)
                )
        return arrays

    def tables(self, fields: Mapping[str, Field]) -> Iterator[tuple[str, Labels]]:
        """The labels that these fields have by now."""
        return ((name, table.labels) for name, table in self._tables.items() if name in fields)

    def _type_of(self, name: str, values: Array) -> Field:
        old, shape = self._before.get(name), values.shape[1:]
        like = old if old is not None and old.shape == shape else Field(values.dtype, shape)
        if values.dtype.hasobject:
            check_takes_text(name)
            return replace(like, dtype=CODE, labels=(old and old.labels) or ())
        # Learners do arithmetic on rewards and costs.
        dtype = np.promote_types(values.dtype, np.float32) if name in ("rewards", "costs") else values.dtype
        labels = like.labels if dtype.kind in "iu" else None
        return replace(like, dtype=FIXED_DTYPES.get(name, dtype.newbyteorder("=")), labels=labels)

    def _arrays(self, result: object, first_row: int, rows: int, group: str = "") -> Block:
        """By their full names. Text is an array of objects."""
        if not isinstance(result, Mapping) or not (result or group) or not all(isinstance(key, str) for key in result):
            raise UsageError(f"the function must return a dict of fields, as in {{'rewards': ...}}, not {result!r:.60}")
        arrays: Block = {}
        for key, value in result.items():
            name = expand(group + key, self._before)
            if members(name, arrays):
                raise UsageError(f"the function gives {name} twice")
            if isinstance(value, Mapping):
                arrays |= self._arrays(value, first_row, rows, f"{name}/")
            elif (values := _as_array(name, value)).shape[:1] != (rows,):
                found = counted(len(values), "row") if values.ndim else "one value"
                raise UsageError(f"the function gives {found} of {name} for the {rows:,} from row {first_row:,}")
            else:
                arrays[name] = values.reshape(rows) if name in SCALAR_NAMES and values.size == rows else values
        return arrays


def _as_array(name: str, value: Any) -> Array:
    if np.ma.is_masked(value):
        raise UsageError(f"the function's {name} has masked values; say what to store for them, with filled(...)")
    try:
        if hasattr(value, "detach"):
            # numpy has no bfloat16.
            value = (value.float() if "bfloat" in str(value.dtype) else value).detach().cpu()
        # A copy, since a function may fill the same array each time.
        values = np.asarray(value).copy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the function's {name} is not an array: {error}") from error
    if values.dtype.kind in NUMERIC_KINDS:
        return values
    texts = np.array(value, object)
    if others := [one for one in texts.flat if not isinstance(one, str)]:
        raise UsageError(f"the function's {name} must be all numbers or all text, and has {others[0]!r:.60}")
    return texts
