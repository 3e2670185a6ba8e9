"""Per-row values that a buffer object keeps beside its rows: priorities in a sum tree, flags, and the like."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaycli.reporting import Reporter
from replaycli.schema import Array
from replaycli.sources.names import ALPHA_NAMES, role_of, squashed
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Table
from replaycli.sources.values import SEQUENCES, Where, children, is_array, is_number, path_text, plain

# Trees that are updated by differences drift, most of all in float32.
DRIFT = 1e-3


def add_neighbours(table: Table, holders: Sequence[Holder], positions: Array, slots: int, used: set[Where]) -> None:
    """Add what lies beside a list of `slots` places, of which `positions` hold the table's rows, in its order.

    `holders` go from the nearest outwards. What is taken is added to `used`.
    """
    if not holders:
        return
    add_priorities(table, holders, positions, slots, used)
    holder = holders[0]
    for key, member in holder.members.items():
        where, series = (*holder.where, key), plain(member)
        if where in used or not (is_array(series) or isinstance(series, SEQUENCES)):
            continue
        length = series.shape[0] if is_array(series) else len(series)
        if length < slots or length <= 1 or not _holds_numbers(series):
            continue
        slot = series_slot(key, series, Reporter())
        if list(slot.parts) != [""]:
            continue
        values = slot.column[:]
        if length in (slots, holder.capacity) or not values[slots:].any():
            is_priority = role_of(key) == "priorities" and slot.is_scalar and not _has_priorities(table)
            reason = "its name; kept as stored" if is_priority else ""
            table.add(
                key if not key.isdigit() else f"beside_{key}",
                values[positions],
                "priorities" if is_priority else None,
                reason,
            )
            used.add(where)


def add_priorities(table: Table, holders: Sequence[Holder], positions: Array, slots: int, used: set[Where]) -> None:
    """Recover raw priorities from a sum tree, whose leaves hold priority ** alpha."""
    for where, nodes, owners in _numeric_members(holders, slots):
        if where in used or not _is_sum_tree(nodes, positions):
            continue
        used.add(where)
        leaves = nodes[len(nodes) // 2 + positions]
        alphas = [item for owner in owners for item in owner.numbers(ALPHA_NAMES).items() if 0 < item[1] <= 1]
        if _has_priorities(table) or not alphas:
            table.add("sum_tree_leaves", leaves, "sum_tree_leaves", f"the leaves of {path_text(where)}")
            if not _has_priorities(table):
                table.remarks.warn(
                    f"{path_text(where)} is a sum tree, but the file holds no alpha, so its leaves are kept as they "
                    "are; make priorities with: replaycli set FILE 'priorities = sum_tree_leaves ** (1 / ALPHA)'"
                )
            return
        key, alpha = alphas[0]
        table.add(path_text(where), leaves ** (1 / float(alpha)), "priorities", "the leaves of a sum tree")
        table.remarks.note(
            f"priorities were recovered from the sum tree as leaf ** (1 / {key}), with {key} = {alpha:g}"
        )
        _pass_over_min_trees(holders, slots, len(nodes), used)
        return


def _has_priorities(table: Table) -> bool:
    return any(role == "priorities" for role, _ in table.settled.values())


def _pass_over_min_trees(holders: Sequence[Holder], slots: int, size: int, used: set[Where]) -> None:
    """A min tree repeats the sum tree's leaves, so leaving it out loses nothing."""
    for where, nodes, _ in _numeric_members(holders, slots):
        if len(nodes) == size and "min" in squashed("".join(where)):
            used.add(where)


def _numeric_members(holders: Sequence[Holder], slots: int) -> Iterator[tuple[Where, Array, list[Holder]]]:
    """Flat lists of numbers long enough to be a tree, in the two nearest objects and in those that they hold."""
    near = list(holders[:2])
    searched = [(holder, near) for holder in near]
    for holder in near:
        for key, member in holder.members.items():
            if isinstance(inner := plain(member), Mapping):
                child = Holder((*holder.where, key), children(inner))
                searched.append((child, [child, *near]))
    for holder, owners in searched:
        for key, member in holder.members.items():
            series = plain(member)
            flat = len(series.shape) == 1 if is_array(series) else isinstance(series, SEQUENCES)
            if flat and (series.shape[0] if is_array(series) else len(series)) > slots and _holds_numbers(series):
                slot = series_slot(key, series, Reporter())
                if slot.is_scalar:
                    yield (*holder.where, key), slot.column[:].reshape(-1).astype(np.float64), owners


def _holds_numbers(series: Any) -> bool:
    return is_array(series) or is_number(first := plain(series[0])) or is_array(first)


def _is_sum_tree(nodes: Array, positions: Array) -> bool:
    """Whether each parent is the sum of its children, with the root first or, in an array of even length, second."""
    heap = nodes[1:] if len(nodes) % 2 == 0 else nodes
    parents = len(heap) // 2
    if parents < positions[-1] or not np.isfinite(heap).all() or not heap[0] > 0 or (heap[parents:] < 0).any():
        return False
    return bool(np.allclose(heap[:parents], heap[1::2] + heap[2::2], rtol=DRIFT, atol=DRIFT * heap[parents:].max()))
