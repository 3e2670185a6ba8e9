"""The quick way through JSON lines of steps: pyarrow's parser, held to the types that Python's has already seen."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from replaycli.dtypes import is_large
from replaycli.sources.files.arrow_columns import numbers_in

BLOCK_BYTES = 1 << 19
MOST_FAILURES = 4
MOST_CELLS = 1 << 24
_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string", type(None): "null"}


class ArrowParser:
    """Parses a chunk only where the result is sure to be that of Python's parser, which takes all other chunks."""

    def __init__(self) -> None:
        self._types: Any = type(None)
        self._unseen: Sequence[dict[str, Any]] = ()
        self._options: Any = None
        self._is_usable, self._failures = True, 0

    def learn(self, rows: Sequence[dict[str, Any]]) -> None:
        """Allow the keys and types of rows that Python has parsed."""
        self._unseen = rows if self._is_usable else ()

    def parse(self, chunk: bytes) -> Any:
        """A batch with a row for each line, or None."""
        # In some files it fails on every chunk, so it is tried ever less often.
        self._failures += 1
        if self._failures > MOST_FAILURES and self._failures & (self._failures - 1):
            return None
        if self._unseen:
            self._update()
        if not self._is_usable or not chunk.startswith(b"{") or (batch := self._parsed(chunk)) is None:
            return None
        self._failures = 0
        return batch

    def _parsed(self, chunk: bytes) -> Any:
        import pyarrow.json

        # A block must hold a whole line.
        blocks = pyarrow.json.ReadOptions(block_size=max(BLOCK_BYTES, 4 * chunk.find(b"\n")))
        with suppress(pyarrow.ArrowException):
            # The default pool keeps tens of megabytes for each thread.
            table = pyarrow.json.read_json(
                pyarrow.BufferReader(chunk), blocks, self._options, pyarrow.system_memory_pool()
            )
            table.validate(full=True)
            if _has_one_object_a_line(chunk, table.num_rows):
                batch = table.combine_chunks().to_batches()[0]
                return batch if all(map(_is_exact, batch.columns)) else None
        return None

    def _update(self) -> None:
        try:
            import pyarrow.json

            self._types = _widened(self._types, self._unseen)
            schema = pyarrow.schema(list(_arrow_type(self._types)))
            self._options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        except (ImportError, TypeError, ValueError):
            self._is_usable = False
        self._unseen = ()


def _widened(known: Any, values: Sequence[Any], *, in_list: bool = False) -> Any:
    """A type that holds the `known` one and these values: a Python type, or a dict or a list of one of those.

    Raises TypeError where Arrow has none, or would give other columns.
    """
    kinds = {*map(type, values), known if isinstance(known, type) else type(known)} - {type(None)}
    if kinds == {dict} and not in_list:
        records, members = [value for value in values if value], known if isinstance(known, dict) else {}
        if len(keys := dict.fromkeys(chain(members, *records))) * len(records) > MOST_CELLS:
            raise TypeError
        return {key: _widened(members.get(key, type(None)), [one.get(key) for one in records]) for key in keys}
    if kinds == {list}:
        inner = known[0] if isinstance(known, list) else type(None)
        return [_widened(inner, list(chain.from_iterable(filter(None, values))), in_list=True)]
    kind = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else None if kinds else type(None)
    if kind not in _TYPES or (in_list and kind is str):
        raise TypeError
    return kind


def _arrow_type(kind: Any) -> Any:
    import pyarrow

    if isinstance(kind, dict):
        return pyarrow.struct([(key, _arrow_type(member)) for key, member in kind.items()])
    return pyarrow.list_(_arrow_type(kind[0])) if isinstance(kind, list) else pyarrow.type_for_alias(_TYPES[kind])


def _has_one_object_a_line(chunk: bytes, rows: int) -> bool:
    data = np.frombuffer(chunk, np.uint8)
    starts = np.flatnonzero(data[:-1] == ord("\n")) + 1
    return len(starts) + 1 == rows and bool((data[starts] == ord("{")).all())


def _is_exact(values: Any) -> bool:
    """Whether no integer can have been rounded to a float, and no list holds a null."""
    from pyarrow import types

    if types.is_struct(values.type):
        return all(map(_is_exact, values.flatten()))
    if types.is_list(values.type):
        return not values.values.null_count and _is_exact(values.values)
    if not types.is_floating(values.type) or not is_large(numbers := numbers_in(values)):
        return True
    return not is_large(numbers[np.isfinite(numbers)])
