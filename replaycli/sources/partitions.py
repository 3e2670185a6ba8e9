"""Buffers that mark or set apart their rare rows: constraint violations, or goals."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.errors import LayoutError
from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.names import DONES
from replaycli.sources.roles.choices import refusal
from replaycli.sources.roles.role import CONSTRAINT, Role, Roles, slot_with
from replaycli.sources.tables.rows import filled_positions, table_of_rows
from replaycli.sources.tables.shapes import Shape, sample_of, shape_of
from replaycli.sources.tables.table import Pieces, Table, called
from replaycli.sources.values import SEQUENCES, children, plain

REWARD_SLOT = "2"
VIOLATION_WORDS = re.compile(r"violat|unsafe|constraint|danger|crash|collision|fail")
RARE_WORDS = re.compile(rf"goal|succe|positive|(?<![a-z])pos(?![a-z])|rare|good|important|{VIOLATION_WORDS.pattern}")
FLAG_WORDS = re.compile(rf"^beside_|pos_?idx|{VIOLATION_WORDS.pattern}")


def two_parts(node: Any) -> tuple[str, str] | None:
    """The keys of the ordinary and the rare rows, if a plain value holds two lists that could be those."""
    if not isinstance(node, Mapping) and not (isinstance(node, SEQUENCES) and len(node) == 2):
        return None
    lists = {key: rows for key, value in children(node).items() if isinstance(rows := plain(value), SEQUENCES)}
    if isinstance(node, Mapping):
        rare = [key for key in lists if RARE_WORDS.search(key.lower())]
        ordinary = [key for key in lists if key not in rare and shape_of(lists[key]) is Shape.ROWS]
        pairs = [(ordinary[0], key) for key in rare] if len(ordinary) == 1 else []
    else:
        pairs = [("0", "1")] if len(lists) == 2 else []
    fitting = [(one, other) for one, other in pairs if _hold_like_rows(lists[one], lists[other])]
    # An empty list of successes or failures may be a log, so prefer one that has rows.
    fitting = [pair for pair in fitting if lists[pair[1]]] or fitting
    return fitting[0] if len(fitting) == 1 else None


def _hold_like_rows(ordinary: Any, rare: Any) -> bool:
    samples = [sample_of(rows) for rows in (ordinary, rare)]
    filled = [rows for rows, sample in zip((ordinary, rare), samples, strict=True) if sample]
    if not filled or not all(shape_of([*rows[:64]]) is Shape.ROWS for rows in filled):
        return False
    widths = {len(children(sample[0])) for sample in samples if sample}
    return len(widths) == 1 and widths.pop() >= 3


def table_of_parts(node: Any, keys: tuple[str, str]) -> tuple[Table, Array]:
    """The ordinary rows and then the rare ones, and which rows are the rare ones."""
    held = [children(node)[key] for key in keys]
    lists = [plain(value) for value in held]
    table = table_of_rows(lists, Pieces.STREAMS)
    table.starts_lost = isinstance(held[0], deque) and len(held[0]) == held[0].maxlen
    rare = np.arange(table.rows) >= len(filled_positions(lists[0]))
    note_signal(table, rare)
    return table, rare


def note_signal(table: Table, rare: Array | None = None) -> None:
    """Note whether the reward's usual slot picks out the `rare` rows: by default, those flagged beside the rows."""
    scalars = (
        {label: slot.column[:].reshape(-1) for label, slot in table.slots.items() if slot.is_scalar}
        if not table.named
        else {}
    )
    if rare is None:
        rare = next((values != 0 for label, values in scalars.items() if FLAG_WORDS.search(label.lower())), None)
    values = scalars.get(REWARD_SLOT)
    if rare is not None and rare.any() and values is not None and values.dtype.kind != "b":
        # Flags may outlast the rows that they were set for.
        table.signal = REWARD_SLOT if (values > 0).any() and rare[values > 0].all() else None


def mark_parts(table: Table, roles: Roles, rare: Array, keys: tuple[str, str], *, named: bool) -> bool:
    """Record what the two parts are. False if they have no names and the rewards don't set them apart."""
    signal = _signal(table, roles)
    constraint = signal is not None and bool(((signal > 0) == rare).all() and (signal >= 0).all())
    set_apart = signal is not None and 0 < rare.sum() < len(rare) and signal[rare].min() > signal[~rare].max()
    if not (named or constraint or set_apart):
        return False
    table.rows_moved = True
    table.layout += f": {(~rare).sum():,} in {_part_name(keys[0])}, then {rare.sum():,} in {_part_name(keys[1])}"
    if constraint and (not named or VIOLATION_WORDS.search(keys[1].lower())):
        _rewards_are_costs(table, roles, "0 in every row of the first list, and above 0 in the second")
        flag = slot_with(DONES, table, roles)
        if rare.all() and flag and roles[flag.label].guessed and flag.column.dtype.kind == "f":
            raise LayoutError(refusal(table, f"all rows are violations, so {called(flag.label)} may be done or a mask"))
    else:
        table.add("the list", rare)
        roles["the list"] = Role("partition", f"true for the rows of {_part_name(keys[1])}")
    return True


def _part_name(key: str) -> str:
    return {"0": "the first list", "1": "the second"}.get(key, key)


def use_violation_flags(table: Table, roles: Roles) -> None:
    """Flags beside the rows that mark those with a positive reward show that the reward is a constraint signal."""
    signal = _signal(table, roles)
    for label, slot in list(table.slots.items()):
        if signal is None or label in roles or not slot.is_scalar or not FLAG_WORDS.search(label.lower()):
            continue
        flags = slot.column[:].reshape(-1)
        if table.named or not np.isin(flags, (0, 1)).all():
            continue
        if (signal < 0).any() or (flags[signal > 0] == 0).any() or (flags.any() and not signal.any()):
            table.remarks.warn(f"{called(label)} holds flags that do not match the rewards, so it is not read as costs")
            continue
        table.rows_moved = True
        _rewards_are_costs(table, roles, "above 0 where the violation flags beside the rows are set")
        if stale := int((flags[signal == 0] != 0).sum()):
            roles[label] = Role("violation_flags", "kept as it is")
            table.remarks.warn(
                f"the violation flags are set in {counted(stale, 'row')} with no violation, and may be stale"
            )
        else:
            del table.slots[label]
        return


def _signal(table: Table, roles: Roles) -> Array | None:
    slot = slot_with("rewards", table, roles)
    return None if slot is None else slot.column[:].reshape(-1)


def _rewards_are_costs(table: Table, roles: Roles, reason: str) -> None:
    slot = slot_with("rewards", table, roles)
    if slot is not None and slot_with("costs", table, roles) is None:
        roles[slot.label] = Role(CONSTRAINT, reason)
        table.remarks.note(f"{called(slot.label)} holds the constraint signal, so it goes to both rewards and costs")
