"""The object around a buffer's rows: its counters, and the per-row values beside them, such as a sum tree's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, SelectedRows, annotations_of
from replaycli.sources.dimension_names import names_under
from replaycli.sources.names import ALPHA_NAMES, FULL_NAMES, bare_name, role_of
from replaycli.sources.tables.stacking import fill_missing, series_slot
from replaycli.sources.tables.table import Counters, Slot, Table
from replaycli.sources.values import (
    NUMBERS,
    SEQUENCES,
    KeyPath,
    children,
    is_array,
    is_integer,
    is_number,
    length_of,
    path_text,
    plain,
)

# Trees that are updated by differences drift, most of all in float32.
DRIFT = 1e-3
SINGLE_VALUES = (*NUMBERS, str, np.datetime64)


@dataclass(frozen=True)
class Container:
    """The members of a mapping or object, and where it is in the file."""

    where: KeyPath
    members: dict[str, Any]

    def has(self, *keys: str) -> bool:
        return all(key in self.members for key in keys)

    def get(self, key: str) -> Any:
        """A member as a plain value, or None."""
        return plain(self.members.get(key))

    def is_set(self, key: str) -> bool:
        value = self.get(key)
        return is_number(value) and bool(value)

    def child(self, key: str) -> Container:
        """A member that is a mapping or object itself. It is empty if there is no such member."""
        member = self.get(key)
        return Container((*self.where, key), children(member) if isinstance(member, Mapping) else {})

    def numbered(self, prefix: str) -> dict[int, str]:
        """The keys that are a number, after `prefix` or alone, by that number and in its order."""
        found = {int(digits): key for key in self.members if (digits := key.removeprefix(prefix)).isdecimal()}
        return dict(sorted(found.items()))

    def paths(self, *keys: str) -> list[KeyPath]:
        return [(*self.where, key) for key in keys]

    def integer(self, key: str, low: int, high: float = math.inf) -> int:
        """A member that must be a whole number from `low` to `high`, both included. Raises InputError otherwise."""
        value = self.get(key)
        if not is_integer(value) or not low <= value <= high:
            raise InputError(f"the buffer's {key} is not a whole number from {low} to {high}")
        return int(value)

    def integers(self, key: str) -> list[int]:
        values = self.get(key)
        if not is_array(values) or values.dtype.kind not in "iu":
            raise InputError(f"the buffer's {key} is not an array of whole numbers")
        return [int(value) for value in values[:].reshape(-1)]

    def numbers(self) -> dict[str, Any]:
        """The members that hold one number."""
        found = {key: plain(value) for key, value in self.members.items()}
        found |= {key: value[:][0] for key, value in found.items() if is_array(value) and value.shape == (1,)}
        return {key: value for key, value in found.items() if is_number(value)}

    def counters(self) -> Counters:
        numbers = self.numbers()
        flags = {key: bool(value) for key, value in numbers.items() if isinstance(value, bool | np.bool_)}
        whole = {key: int(n) for key, n in numbers.items() if key not in flags and 0 <= n < 2**63 and n == int(n)}
        return Counters(whole, next((flag for key, flag in flags.items() if bare_name(key) in FULL_NAMES), None))


def with_side_columns(table: Table, containers: Sequence[Container], positions: Array | range, places: int) -> Table:
    """Add the per-row values found beside a list of `places` items, of which those at `positions` hold the rows.

    `containers` are the objects around the list, nearest first.
    """
    table = with_priorities(table, containers, positions, places)
    for key, member in containers[0].members.items() if containers else ():
        where = (*containers[0].where, key)
        if where in table.used or (column := _column_in(key, member, max(places, 2))) is None:
            continue
        is_blank_beyond = annotations_of(column).kind == "numbers" and not column[places:].any()
        if column.shape[0] in (places, containers[0].counters().capacity) or is_blank_beyond:
            slot = Slot(f"beside_{key}" if key.isdigit() else key, {"": column})
            slot = slot.with_view(lambda values: SelectedRows(values, positions))
            is_priority = role_of(key) == "priorities" and slot.is_scalar and not _has_priorities(table)
            table = table.with_slot(slot, "priorities" if is_priority else None, "its name; kept as stored")
            table = table.with_used(where)
    return table


def with_priorities(table: Table, containers: Sequence[Container], positions: Array | range, places: int) -> Table:
    """Recover raw priorities from a sum tree, whose leaves hold priority ** alpha."""
    for where, nodes, owners in _trees(table, containers, places):
        if not _is_sum_tree(nodes, positions := np.asarray(positions)):
            continue
        table, path, leaves = table.with_used(where), path_text(where), nodes[len(nodes) // 2 + positions]
        numbers = [owner.numbers() for owner in owners]
        alphas = [(key, own[key]) for own in numbers for name in ALPHA_NAMES for key in own if bare_name(key) == name]
        alphas = [(key, float(alpha)) for key, alpha in alphas if 0 < alpha <= 1]
        if _has_priorities(table) or not alphas:
            table = table if _has_priorities(table) else table.with_fact("no_alpha", path=path)
            return table.with_slot(Slot("sum_tree_leaves", {"": leaves}), "sum_tree_leaves", f"the leaves of {path}")
        key, alpha = alphas[0]
        table = table.with_slot(Slot(path, {"": leaves ** (1 / alpha)}), "priorities", "the leaves of a sum tree")
        # A min tree repeats the sum tree's leaves, so leaving it out loses nothing.
        others = [other for other, values, _ in _trees(table, containers, places) if len(values) == len(nodes)]
        table = table.with_used(*(other for other in others if "min" in bare_name("".join(other))))
        return table.with_fact("priorities", key=key, alpha=alpha)
    return table


def _has_priorities(table: Table) -> bool:
    return any(role == "priorities" for role, _ in table.known_roles.values())


def _trees(
    table: Table, containers: Sequence[Container], places: int
) -> Iterator[tuple[KeyPath, Array, list[Container]]]:
    """Flat lists of numbers long enough to be a tree, in the two nearest objects and in those that they hold."""
    near = list(containers[:2])
    held = [container.child(key) for container in near for key in container.members]
    searched = [(one, near) for one in near] + [(one, [one, *near]) for one in held]
    for container, owners in searched:
        for key, member in container.members.items():
            where = (*container.where, key)
            if where in table.used or len(getattr(plain(member), "shape", ())) > 1:
                continue
            column = _column_in(key, member, places + 1)
            if column is not None and annotations_of(column).kind == "numbers" and Field.of(column).size == 1:
                yield where, column[:].reshape(-1).astype(np.float64), owners


def _column_in(key: str, member: Any, shortest: int) -> Column | None:
    """A member as one column, if it is a sequence of at least `shortest` numbers, arrays, texts or times."""
    series = plain(member)
    if isinstance(series, Mapping) or (length_of(series) or 0) < shortest or names_under(key, series):
        return None
    if isinstance(series, SEQUENCES) and not (isinstance(first := plain(series[0]), SINGLE_VALUES) or is_array(first)):
        return None
    slot = series_slot(key, series, [])
    if list(slot.parts) != [""]:
        return None
    return slot.column if annotations_of(slot.column).kind == "numbers" else fill_missing(slot).column


def _is_sum_tree(nodes: Array, positions: Array) -> bool:
    """Whether each parent is the sum of its children, with the root first or, in an array of even length, second."""
    heap = nodes[1:] if len(nodes) % 2 == 0 else nodes
    parents = len(heap) // 2
    if parents < positions[-1] or not np.isfinite(heap).all() or not heap[0] > 0 or (heap[parents:] < 0).any():
        return False
    return bool(np.allclose(heap[:parents], heap[1::2] + heap[2::2], rtol=DRIFT, atol=DRIFT * heap[parents:].max()))
