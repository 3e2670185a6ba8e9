"""What a file holds besides its rows: kept as metadata where it can be, and named where it can't."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.dtypes import stack_exactly
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.names import clashes, safe_name
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.texts import as_metadata, encoded, metadata_bytes
from replaycli.sources.values import SEQUENCES, KeyPath, children, is_array, is_number, path_text, plain

MOST_BYTES = 1 << 25
MOST_VALUES = 2000
MOST_DEPTH = 8
MOST_MEMBERS = 64
# Their state is of no use without the code that drew from them.
GENERATORS = ("numpy.random", "random.", "_random.", "torch._C.Generator")


def collect_metadata(root: Any, used: frozenset[KeyPath]) -> tuple[dict[str, Any], list[str]]:
    """Text, numbers and small arrays outside the `used` paths, by their own paths; and the paths of the rest."""
    collector = _Collector(used)
    collector.visit(root, ())
    return collector.values, collector.left_out


class _Collector:
    def __init__(self, used: frozenset[KeyPath]) -> None:
        self.values: dict[str, Any] = {}
        self.left_out: list[str] = []
        self._used = used
        self._leads_to_used = {where[:depth] for where in used for depth in range(len(where))}
        self._bytes = 0
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any, where: KeyPath) -> None:
        if where in self._used:
            return
        node, is_generator = plain(value), isinstance(value, Instance) and value.kind.startswith(GENERATORS)
        if node is None or isinstance(node, type) or is_generator:
            return
        holds_used = where in self._leads_to_used
        if not holds_used and (storable := _storable(node, MOST_BYTES - self._bytes)) is not None:
            self._store(where, storable)
        elif isinstance(node, (Mapping, *SEQUENCES)) and (holds_used or self._may_enter(value, node, where)):
            self._seen[id(value)] = value
            for key, member in children(node).items():
                self.visit(member, (*where, key))
        elif not isinstance(node, Instance) and id(value) not in self._seen:
            self.left_out.append(path_text(where))

    def _may_enter(self, value: Any, node: Any, where: KeyPath) -> bool:
        small = len(node) <= (MOST_VALUES if isinstance(node, Mapping) else MOST_MEMBERS)
        return small and len(where) < MOST_DEPTH and id(value) not in self._seen and len(self.values) < MOST_VALUES

    def _store(self, where: KeyPath, value: Any) -> None:
        # D4RL keeps its own under metadata/, which would otherwise come twice in the path.
        parts = where[1:] if len(where) > 1 and where[0] == "metadata" else where
        name = "/".join(map(safe_name, parts)) or "value"
        if clashes(name, self.values) or len(self.values) >= MOST_VALUES:
            self.left_out.append(path_text(where))
        else:
            self.values[name] = value
            self._bytes += len(value) if isinstance(value, str) else np.asarray(value).nbytes


def _storable(node: Any, room: int) -> Any:
    """The value as HDF5 can hold it, or None."""
    if isinstance(node, bytes | str):
        text = node.decode(errors="replace") if isinstance(node, bytes) else node.encode(errors="replace").decode()
        return text if "\0" not in text and len(text) <= room else None
    if isinstance(node, np.dtype):
        return str(node)
    if is_array(node):
        return as_metadata(node) if metadata_bytes(node) <= room else None
    if isinstance(node, np.ndarray) and node.dtype.kind in "SU" and node.nbytes <= room:
        return node if node.dtype.kind == "S" else encoded(node)
    if isinstance(node, np.datetime64):
        return str(node)
    if isinstance(node, SEQUENCES) and len(node) > MOST_MEMBERS and all(type(member) is str for member in node):
        return encoded(node) if 4 * len(node) * max(map(len, node)) <= room else None
    if isinstance(node, SEQUENCES) and node and 8 * len(node) <= room and is_number(plain(node[0])):
        numbers = [plain(member) for member in node]
        node = _exact_array(numbers) if all(map(is_number, numbers)) else None
    elif is_number(node):
        node = np.asarray(node)
    return node if isinstance(node, np.ndarray) and node.dtype.kind in NUMERIC_KINDS else None


def _exact_array(numbers: list[Any]) -> Any:
    try:
        array, rounds = stack_exactly(numbers)
    except OverflowError:
        return None
    return None if rounds else array
