"""Turns a table whose roles are known into format-1 fields, block by block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replaycli.reporting import Assignment, counted
from replaycli.schema import (
    FIXED_DTYPES,
    RESERVED_NAMES,
    STANDARD_NAMES,
    Array,
    Block,
    Field,
    in_standard_order,
    members,
    root_of,
)
from replaycli.sources.boundaries import Boundaries, find_boundaries
from replaycli.sources.columns import Column, Mapped, reshaped, spans_of
from replaycli.sources.evidence import Parts
from replaycli.sources.names import (
    CONTINUES,
    DONES,
    EPISODE_ENDS,
    EPISODE_LABELS,
    EPISODE_STARTS,
    MASKS,
    safe_name,
    squashed,
)
from replaycli.sources.ordering import put_in_order
from replaycli.sources.roles.role import CONSTRAINT, DROPPED, Role, Roles
from replaycli.sources.source import ReadOptions, Source
from replaycli.sources.tables.stacking import filled_in
from replaycli.sources.tables.table import NOTHING, Slot, Table, called
from replaycli.store.buffer import block_rows

# How the mapping shows the roles that are not copied as they are.
FLAG_TARGETS = {
    "terminals": "terminals",
    "timeouts": "timeouts",
    DONES: "terminals",
    MASKS: "terminals (inverted)",
    EPISODE_STARTS: "episode starts",
    EPISODE_ENDS: "episode ends",
    CONTINUES: "episode ends (inverted)",
}


def assemble(table: Table, roles: Roles, values: Mapping[str, Any], options: ReadOptions) -> Source:
    put_in_order(table, roles)
    boundaries = find_boundaries(table, roles, options)
    plan = _Plan(table, roles, boundaries)
    fields = {name: Field.of(rows) for name, rows in plan.block(0, 1).items()}
    step = block_rows(fields.values())

    def blocks() -> Iterator[Block]:
        return (plan.block(start, min(start + step, table.rows)) for start in range(0, table.rows, step))

    return Source(
        table.layout, tuple(plan.mapping), in_standard_order(fields), table.rows, blocks, values, table.remarks
    )


class _Plan:
    """The column behind each field."""

    def __init__(self, table: Table, roles: Roles, boundaries: Boundaries) -> None:
        self._table, self._roles, self._boundaries = table, roles, boundaries
        self._columns: dict[str, Column] = {}
        self._next_missing: Array | None = None
        self._next_from_following = False
        found = {label: self._add_role(table.slots[label], role) for label, role in roles.items()}
        if not members("next_observations", self._columns):
            self._borrow_following_rows()
        # Extras come second, so that they are the ones to be renamed.
        found |= {label: self._add_extra(slot) for label, slot in table.slots.items() if label not in roles}
        self.mapping = [found[label] for label in table.slots]
        for name in members("observations", self._columns):
            if not table.numbered:
                self._columns[name] = _without_batch_axis(self._columns[name])
            self._columns[f"next_{name}"] = reshaped(self._columns[f"next_{name}"], self._columns[name].shape[1:])

    def block(self, start: int, stop: int) -> Block:
        block = {name: np.asarray(column[start:stop]) for name, column in self._columns.items()}
        block = self._boundaries.flags(start, stop) | block
        known = None
        if self._next_from_following:
            known = self._boundaries.followed(start, stop) & block.get("next_known", True)
        elif self._next_missing is not None:
            known = ~self._next_missing[start:stop]
        if known is not None:
            block["next_known"] = known
            # The placeholder is the row's own observation, and so never another episode's.
            for name in members("observations", self._columns) if not known.all() else ():
                following = block[f"next_{name}"] = block[f"next_{name}"].copy()
                following[~known] = block[name][~known]
        return block

    def _add_role(self, slot: Slot, role: Role) -> Assignment:
        target = role.name
        if role.name == DROPPED:
            target = "(left out)"
        elif role.name in FLAG_TARGETS:
            either = role.name == DONES and any(other.name in ("terminals", MASKS) for other in self._roles.values())
            target = FLAG_TARGETS[EPISODE_ENDS if either else role.name]
            if role.name == MASKS and slot.column.dtype.kind == "f" and 0 < float(slot.column[:].max()) < 1:
                target += ", " + self._keep("source_discounts", slot)
        elif role.name == CONSTRAINT:
            self._columns["rewards"] = self._columns["costs"] = reshaped(slot.column, ())
            target = "rewards, costs"
        elif role.name in ("rewards", "costs"):
            self._columns[role.name] = reshaped(slot.column, ())
        elif role.name in FIXED_DTYPES and (self._table.numbered or not role.name.startswith("episode_")):
            dtype = FIXED_DTYPES[role.name]
            self._columns[role.name] = Mapped(slot.column, lambda rows: rows.reshape(-1).astype(dtype))
        elif role.name in ("observations", "next_observations", "actions"):
            target = self._add_core(slot, role.name)
        else:
            target = self._keep(_own_name(slot.label) if role.name == EPISODE_LABELS else role.name, slot)
        return Assignment(called(slot.label), slot.describe(), target, role.reason, role.guessed)

    def _add_core(self, slot: Slot, name: str) -> str:
        self._put(name, slot.parts)
        if name == "actions":
            return name
        if slot.missing is not None and slot.missing.any():
            self._next_missing = slot.missing
            unknown = counted(int(slot.missing.sum()), "row")
            self._table.remarks.note(f"the source lacks the next observation of {unknown}: next_known is false there")
        if name == "observations" and slot.after and not members("next_observations", self._columns):
            self._put("next_observations", slot.after)
            return "observations, next_observations"
        return name

    def _borrow_following_rows(self) -> None:
        self._next_from_following = True
        rows = self._table.rows
        for name in members("observations", self._columns):
            self._columns[f"next_{name}"] = spans_of(self._columns[name], [(1, rows), (rows - 1, rows)])
        ends = len(self._boundaries.ends) or rows
        self._table.remarks.note(
            f"next observations come from the following row; next_known is false in the {counted(ends, 'row')} that "
            "no row continues"
        )

    def _add_extra(self, slot: Slot) -> Assignment:
        if not slot.parts:
            if slot.unusable != NOTHING:
                self._table.remarks.warn(f"{called(slot.label)} was not kept: {slot.unusable}")
            return Assignment(called(slot.label), slot.describe(), "(left out)", slot.unusable or "")
        is_dict = not any(suffix.split("/")[1].isdigit() for suffix in slot.parts if suffix) and "" not in slot.parts
        name = "infos" if is_dict and slot.label[0].isdigit() else _own_name(slot.label)
        reason = "kept as it is" + ("; --map can name it" if slot.label[0].isdigit() else "")
        return Assignment(called(slot.label), slot.describe(), self._keep(name, slot), reason)

    def _keep(self, name: str, slot: Slot) -> str:
        """Store a slot that format 1 gives no meaning, under a name that has none either."""
        wanted = name
        while root_of(name) in (*RESERVED_NAMES, *STANDARD_NAMES) or self._is_taken(name):
            name = f"source_{name}"
        if name != wanted:
            self._table.remarks.note(f"{called(slot.label)} is stored as {name}, since the name {wanted} is taken")
        slot = slot if slot.after else filled_in(slot, called(slot.label), self._table.remarks)
        self._put(name, slot.parts)
        if not slot.after:
            return name
        following = f"next_{name}"
        while self._is_taken(following) or following in self._table.slots:
            following += "_"
        self._put(following, slot.after)
        return f"{name}, {following}"

    def _is_taken(self, name: str) -> bool:
        return bool(members(name, self._columns)) or any(name.startswith(other + "/") for other in self._columns)

    def _put(self, name: str, parts: Parts) -> None:
        self._columns |= {name + suffix: part for suffix, part in parts.items()}


def _own_name(label: str) -> str:
    if label[:1].isdigit():
        return "slot_" + label.replace(":", "_")
    return "infos" if squashed(label) == "info" else safe_name(label)


def _without_batch_axis(column: Column) -> Column:
    """A vector that was stored ready for a network, as (1, n). An image's single channel stays."""
    return reshaped(column, column.shape[2:]) if len(column.shape) == 3 and column.shape[1] == 1 else column
