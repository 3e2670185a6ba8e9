"""Per-row values that a buffer object keeps beside its rows: priorities in a sum tree, flags, and the like."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaycli.schema import Array
from replaycli.sources.names import ALPHA_NAMES, bare_name, role_of
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.values import SEQUENCES, KeyPath, children, is_array, is_number, length_of, path_text, plain

# Trees that are updated by differences drift, most of all in float32.
DRIFT = 1e-3


def with_side_columns(table: Table, containers: Sequence[Container], positions: Array, places: int) -> Table:
    """Add the per-row values found beside a list of `places` items, of which those at `positions` hold the rows.

    `containers` are the objects around the list, nearest first.
    """
    table = with_priorities(table, containers, positions, places)
    for key, member in containers[0].members.items() if containers else ():
        where = (*containers[0].where, key)
        if where in table.used or (values := _numbers_in(member, max(places, 2))) is None:
            continue
        if len(values) in (places, containers[0].counters().capacity) or not values[places:].any():
            slot = Slot(f"beside_{key}" if key.isdigit() else key, {"": values[positions]})
            is_priority = role_of(key) == "priorities" and slot.is_scalar and not _has_priorities(table)
            table = table.with_slot(slot, "priorities" if is_priority else None, "its name; kept as stored")
            table = table.with_used(where)
    return table


def with_priorities(table: Table, containers: Sequence[Container], positions: Array, places: int) -> Table:
    """Recover raw priorities from a sum tree, whose leaves hold priority ** alpha."""
    for where, nodes, owners in _trees(table, containers, places):
        if not _is_sum_tree(nodes, positions):
            continue
        table, path, leaves = table.with_used(where), path_text(where), nodes[len(nodes) // 2 + positions]
        numbers = [owner.numbers() for owner in owners]
        alphas = [
            (key, n) for own in numbers for name in ALPHA_NAMES for key, n in own.items() if bare_name(key) == name
        ]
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
    searched = [(container, near) for container in near]
    for container in near:
        for key, member in container.members.items():
            if isinstance(inner := plain(member), Mapping):
                child = Container((*container.where, key), children(inner))
                searched.append((child, [child, *near]))
    for container, owners in searched:
        for key, member in container.members.items():
            where = (*container.where, key)
            if where in table.used or len(getattr(plain(member), "shape", ())) > 1:
                continue
            if (values := _numbers_in(member, places + 1)) is not None and values.size == len(values):
                yield where, values.reshape(-1).astype(np.float64), owners


def _numbers_in(member: Any, shortest: int) -> Array | None:
    """A member as one array, if it is a sequence of at least `shortest` numbers or arrays."""
    series = plain(member)
    if not (is_array(series) or isinstance(series, SEQUENCES)) or (length_of(series) or 0) < shortest:
        return None
    if not (is_array(series) or is_number(first := plain(series[0])) or is_array(first)):
        return None
    slot = series_slot("", series, [])
    return slot.column[:] if list(slot.parts) == [""] else None


def _is_sum_tree(nodes: Array, positions: Array) -> bool:
    """Whether each parent is the sum of its children, with the root first or, in an array of even length, second."""
    heap = nodes[1:] if len(nodes) % 2 == 0 else nodes
    parents = len(heap) // 2
    if parents < positions[-1] or not np.isfinite(heap).all() or not heap[0] > 0 or (heap[parents:] < 0).any():
        return False
    return bool(np.allclose(heap[:parents], heap[1::2] + heap[2::2], rtol=DRIFT, atol=DRIFT * heap[parents:].max()))
