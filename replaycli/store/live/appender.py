"""Puts rows into the rings. They are written to spare slots, and then one commit both counts them and evicts."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import UsageError
from replaycli.schema import Array, Block
from replaycli.store.atomic import atomic_output
from replaycli.store.live.declaring import inferred_types
from replaycli.store.live.eviction import EpisodeEviction
from replaycli.store.live.lanes import LANE_IDS, Environments, Lane, fresh_ids
from replaycli.store.live.lock import WriterLock
from replaycli.store.live.rings import OWN_COLUMNS, Rings, build_rings
from replaycli.store.live.state import MIXED, MOVED, PRIORITIZED, State
from replaycli.store.live.values import RowForm, as_numbers, checked_priorities, fitted, flattened


class Appender:
    """The one writer of a live file. What it is given, it may change."""

    def __init__(self, path: Path, rings: Rings, lock: WriterLock) -> None:
        self.path, self.lock = path, lock
        self._fresh_ids = fresh_ids(rings.columns["episode_ids"].take(rings.held(rings.state())))
        self._lane = Lane(self._fresh_ids.get(0, 0))
        self._environments: Environments | None = None
        self._attach(rings)

    def add(self, row: dict[str, Any]) -> None:
        if "episode_ids" in row or "episode_steps" in row:
            self.extend(_as_one_of_many(row))
            return
        if not self._fields_known:
            self._settle_fields(row, many=False)
        state = self.rings.state()
        if state.hi - state.lo == self._size:
            state = self._grow(1)
        columns, slot, flags = self.rings.columns, state.hi % self._size, state.flags
        if (given := row.pop("priorities", None)) is None:
            priority = state.top_priority or 1.0
        else:
            priority, flags = float(checked_priorities(given)), flags | PRIORITIZED
        self._form.write(row, slot)
        ended = columns["terminals"][slot] or columns["timeouts"][slot]
        columns["episode_ids"][slot], columns["episode_steps"][slot] = self._lane.take(ended)
        columns["priorities"][slot], columns["serial"][slot] = priority, state.next_serial
        marked = 0
        if self._admit or self._marks:
            staged = {name: columns[name][slot : slot + 1] for name in self._rule_inputs}
            if self._admit and not self._admit.holds_for_one(staged):
                return
            if self._marks and self._marks.holds_for_one(staged):
                marked, target = 1, self._size + state.marked_hi % self.rings.sizes[1]
                for column in columns.values():
                    column[target] = column[slot]
        self._commit(state, 1 - marked, marked, flags, priority)

    def extend(self, given: dict[str, Any]) -> None:
        numbering = {name: given.pop(name) for name in ("episode_ids", "episode_steps") if name in given}
        if numbering:
            # The rows come from another buffer, whose order of arrival this one's replaces.
            given.pop("serial", None)
        block = self._checked(given)
        ended = block["terminals"] | block["timeouts"]
        if len(numbering) == 1:
            raise UsageError("give both episode_ids and episode_steps, or neither; nothing was added")
        numbers = [fitted(name, value, OWN_COLUMNS[name], ended.shape) for name, value in numbering.items()]
        if len(ended):
            taken = self._lane.take_given(numbers[0], numbers[1], ended) if numbers else self._lane.take_many(ended)
            block["episode_ids"], block["episode_steps"] = taken
            self._append(block, None, 0)

    def add_step(self, given: dict[str, Any], *, resets_next_step: bool) -> None:
        block = self._checked(given)
        ended = block["terminals"] | block["timeouts"]
        if self._environments is None or not len(self._environments.episodes):
            self._environments = Environments(len(ended), self._fresh_ids)
        if len(ended) != (count := len(self._environments.episodes)):
            raise UsageError(f"add_step had rows from {count} environments, and now {len(ended)}; nothing was added")
        real, ids, steps = self._environments.take(ended, resets_next_step=resets_next_step)
        self._append(block | {"episode_ids": ids, "episode_steps": steps}, real, MIXED)

    def clear(self) -> None:
        state = self.rings.state()
        self.rings.commit(state._replace(lo=state.hi, marked_lo=state.marked_hi, holes=0))
        if self._eviction:
            self._eviction.forget_all()

    def prioritize(self, slots: Array, raw: Array) -> None:
        self.rings.columns["priorities"][slots] = raw
        state, top = self.rings.state(), float(raw[raw.argmax()]) if len(raw) else 0.0
        if top > state.top_priority or not state.flags & PRIORITIZED:
            self.rings.commit(
                state._replace(flags=state.flags | PRIORITIZED, top_priority=max(top, state.top_priority))
            )

    def _attach(self, rings: Rings) -> None:
        settings = rings.settings
        self.rings, self._size, self._fields_known = rings, rings.sizes[0], settings.fields_known
        self._capacity = settings.capacity or sys.maxsize
        self._marked_capacity = settings.partition_capacity or 0
        self._form = RowForm(rings.columns)
        rules = settings.rules(rings.types, rings.metadata.partition_rule) if settings.fields_known else (None, None)
        self._admit, self._marks = rules
        self._rule_inputs = {name for rule in rules if rule for name in rule.inputs}
        self._eviction = EpisodeEviction(rings) if settings.evicts_episodes else None

    def _is_running(self, episode: int) -> bool:
        lane, running = episode // LANE_IDS, () if self._environments is None else self._environments.episodes
        return bool(episode == (running[lane - 1] if 0 < lane <= len(running) else self._lane.episode))

    def _checked(self, given: dict[str, Any]) -> Block:
        if not self._fields_known:
            self._settle_fields(given, many=True)
        priorities = given.pop("priorities", None)
        block = self._form.block(given)
        if priorities is not None:
            block["priorities"] = checked_priorities(priorities, block["terminals"].shape)
        return block

    def _append(self, block: Block, kept: Array | None, flags: int) -> None:
        state, rows = self.rings.state(), len(block["terminals"])
        flags |= state.flags | (PRIORITIZED if "priorities" in block else 0)
        block.setdefault("priorities", np.full(rows, state.top_priority or 1.0))
        block["serial"] = state.next_serial + np.arange(rows)
        if self._admit:
            kept = self._admit.evaluate(block, rows) & (True if kept is None else kept)
        if kept is not None and not kept.all():
            rows = int(np.count_nonzero(kept))
            block = {name: values[kept] for name, values in block.items()} | {"serial": block["serial"][:rows]}
        marks = self._marks.evaluate(block, rows) if self._marks else None
        if self.rings.settings.capacity is None and state.hi - state.lo + rows > self._size:
            state = self._grow(rows)
        room = self._size if self.rings.settings.capacity is None else self._size - self._capacity
        if marks is not None and marks.any():
            room = min(room, self.rings.sizes[1] - self._marked_capacity)
        for start in range(0, rows, room):
            piece = {name: values[start : start + room] for name, values in block.items()}
            if marks is None or not (marked := marks[start : start + room]).any():
                counts = self._store(0, state.hi, piece), 0
            else:
                counts = (
                    self._store(0, state.hi, {name: values[~marked] for name, values in piece.items()}),
                    self._store(1, state.marked_hi, {name: values[marked] for name, values in piece.items()}),
                )
            state = self._commit(state, *counts, flags, float(piece["priorities"].max()))

    def _store(self, ring: int, counter: int, block: Block) -> int:
        rows = len(block["terminals"])
        slots = self.rings.slots(ring, counter, counter + rows)
        places = slice(slots[0], slots[-1] + 1) if rows and slots[0] <= slots[-1] else slots
        for name, column in self.rings.columns.items():
            column[places] = block[name]
        return rows

    def _commit(self, state: State, rows: int, marked: int, flags: int, priority: float) -> State:
        """Count rows that were stored in each ring's next slots, and evict what no longer fits."""
        lo, hi, marked_lo, marked_hi, serial, holes, holes_end, sweeps, _, top = state
        if self._eviction:
            self._eviction.admit(hi, self.rings.slots(0, hi, hi + rows))
            lo, holes, holes_end, sweeps = self._eviction.evict(state, hi + rows, self._capacity, self._is_running)
        elif hi + rows - lo > self._capacity:
            lo = hi + rows - self._capacity
        if marked:
            marked_hi += marked
            marked_lo = max(marked_lo, marked_hi - self._marked_capacity)
        top = priority if priority > top else top
        state = State(lo, hi + rows, marked_lo, marked_hi, serial + rows + marked, holes, holes_end, sweeps, flags, top)
        self.rings.commit(state)
        return state

    def _settle_fields(self, given: dict[str, Any], *, many: bool) -> None:
        types, settings = inferred_types(given, many=many), replace(self.rings.settings, fields_known=True)
        settings.rules(types, self.rings.metadata.partition_rule)
        if given.get("priorities") is not None:
            checked_priorities(given["priorities"], np.shape(given["terminals"]))
        # A first row that is refused must not leave its shapes behind.
        row = {name: value for name, value in given.items() if name not in OWN_COLUMNS}
        RowForm({name: field.empty(0) for name, field in types.items()}).block(row if many else _as_one_of_many(row))
        with self.lock.replacing(), atomic_output(self.path, force=True) as temporary:
            rings = build_rings(temporary, types, settings.ring_sizes(types), settings, self.rings.metadata)
            rings.commit(self.rings.state())
        self._move_to(rings)

    def _grow(self, more: int) -> State:
        """Growing in place would mean writing through HDF5, which a kill can interrupt."""
        old, state = self.rings, self.rings.state()
        sizes = old.settings.ring_sizes(old.types, state.hi - state.lo + more - 1)
        with self.lock.replacing(), atomic_output(self.path, force=True) as temporary:
            rings = build_rings(temporary, old.types, sizes, old.settings, old.metadata)
            for ring in (0, 1):
                list(old.copy_to(rings, ring, *state.span(ring)))
            rings.commit(state)
            rings.sync()
        self._move_to(rings)
        return state

    def _move_to(self, rings: Rings) -> None:
        old = self.rings
        self._attach(rings)
        old.commit(old.state()._replace(flags=old.state().flags | MOVED))


def _as_one_of_many(row: dict[str, Any]) -> dict[str, Any]:
    return {name: as_numbers(name, value)[None] for name, value in flattened(row).items()}
