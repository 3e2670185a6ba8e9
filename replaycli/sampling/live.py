"""The population of a live buffer, which follows it at a cost for each row that came or went."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from replaycli.errors import RowIndexError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.expression import LIVE
from replaycli.sampling.finished import FinishedPopulation
from replaycli.sampling.links import Links
from replaycli.sampling.population import Criteria, Group, Population
from replaycli.sampling.priorities import Priorities
from replaycli.sampling.succession import any_set
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.live.buffer import LiveBuffer, contents_of, is_writer, queue_priorities, save_priorities
from replaycli.store.live.contents import Contents, changes
from replaycli.store.live.state import PRIORITIZED, State

# Up to this many new rows, taking them in one by one is quicker than numpy.
FEW_ROWS = 8


def population_of(buffer: Buffer, criteria: Criteria, index: dict[str, Any] | None = None) -> Population:
    """The drawable rows of any buffer. `index` is what `Population.index` gave, and spares a pass over the rows."""
    own = index.get("own priorities") if index else None
    if not isinstance(buffer, LiveBuffer):
        if own is not None:
            warnings.warn(f"{buffer.path} is no longer live, so a follower's own priorities are not kept", stacklevel=2)
        return FinishedPopulation(buffer, criteria, index if own is None else None)
    if criteria.alpha is not None:
        # An update of no rows makes `priorities` a field.
        no_slots = np.empty(0, np.int64)
        queue_priorities(buffer, contents_of(buffer), no_slots, np.empty(0), no_slots)
        save_priorities(buffer)
    return LivePopulation(buffer, criteria).filled(own)


class LivePopulation(Population):
    """It learns of changes from the file alone, so it can follow a writer in another thread or process too."""

    buffer: LiveBuffer
    _succession: Links
    _top_priority = 0.0
    _last_batch: tuple[Contents, bytes, Array] | None = None
    """The state in which it was drawn, its indices and its slots. An update is usually for just these."""

    def __init__(self, buffer: LiveBuffer, criteria: Criteria) -> None:
        rings = contents_of(buffer).rings
        self._criteria, self._rings, self._contents = criteria, rings, Contents(rings, State())
        if criteria.fields is not None and criteria.gains_fields:
            criteria.fields = [name for name in buffer.fields if name in criteria.fields or name != "priorities"]
        # Until the first row there are no fields to check anything against.
        super().__init__(buffer, criteria if rings.settings.fields_known else Criteria(fields=[]), rings.gatherer)
        for expression in filter(None, (self._where, self._rule)):
            Expression.rule(expression.text, rings.types, LIVE)
        if rings.settings.fields_known and criteria.fields is None:
            # The batches gain the fields that rows bring later, but not `priorities` if that becomes one.
            criteria.fields, criteria.gains_fields = self._names, True
        restricted = self._where or self._next_flags or self._window or rings.settings.evicts_episodes
        self._tracks_slots = bool(restricted or criteria.partitioned or criteria.alpha is not None)
        size, side_count = sum(rings.sizes) if self._tracks_slots else 0, 1 + criteria.partitioned
        self._members = Membership(size, side_count, criteria.alpha)
        self._uniform, self.priorities = self._members.queues, self._members.priorities
        self._row_sides = np.full(size if self._window else 0, -1, np.int8)
        if self._window:
            self._succession = Links(size, self._needs, self._same, self._chain_flags)
        own_inputs = ["serial"] if self.priorities is None else ["serial", "priorities"]
        inputs = [*own_inputs, *self._side_inputs, *(self._chain_inputs if self._window else ())]
        self._gather_inputs = rings.gatherer(inputs := list(dict.fromkeys(inputs)))
        self._block_rows = block_rows(rings.types[name] for name in inputs)
        # The sizes of the tables that the rules were built with: not known yet.
        self._table_sizes = {name: -1 for name in self._side_inputs if rings.types[name].labels is not None}

    def refreshed(self) -> LivePopulation:
        now = contents_of(self.buffer)
        if now is self._contents:
            return self
        if now.rings is not self._rings:
            return self.rebuilt()
        self.overtaken = False
        if self._table_sizes:
            self._follow_labels()
        if self._tracks_slots:
            gone, new = changes(self._rings, self._contents.state, now.state)
            if len(gone) <= len(new) and 0 < len(new) <= FEW_ROWS and not self._needs.episodes:
                self._step_by_rows(gone.tolist(), new, now.state)
            else:
                self._evict(gone)
                for start in range(0, len(new), self._block_rows):
                    self._add(new[start : start + self._block_rows], now.state)
        else:
            self._uniform = [AllRows(now)]
        self._contents = now
        return self

    def rebuilt(self) -> LivePopulation:
        """From the file that the buffer has now, with this population's own priorities."""
        return LivePopulation(self.buffer, self._criteria).filled(self._by_serial())

    def index(self) -> dict[str, Any] | None:
        # A follower can't store its priorities in the file.
        return None if self.priorities is None or is_writer(self.buffer) else {"own priorities": self._by_serial()}

    def filled(self, own: tuple[Array, Array] | None) -> LivePopulation:
        """With the buffer's rows, and these priorities by serial number, which it does not store."""
        if own is None:
            return self.refreshed()
        self._top_priority = float(own[1].max(initial=0))
        filled = self.refreshed()
        slots, present = filled._contents.find(own[0])
        Population.prioritize(filled, slots[present], own[0][present], own[1][present])
        return filled

    def _by_serial(self) -> tuple[Array, Array] | None:
        used = np.flatnonzero(self._members.serials >= 0)
        return None if self.priorities is None else (self._members.serials.take(used), self.priorities.raw.take(used))

    def read(self, drawn: Array, generator: np.random.Generator) -> Block | None:
        batch, touched = self._gather(drawn, generator)
        batch["indices"] = indices = self.indices_of(drawn)
        if self._rings.overwritten(touched, self._contents.state) is not None:
            return None
        if self.priorities is not None:
            self._last_batch = self._contents, indices.tobytes(), drawn
        return batch

    def indices_of(self, slots: Array) -> Array:
        return self._rings.columns["serial"].take(slots)

    def slots_of(self, indices: Array) -> tuple[Array, Array | slice]:
        if (last := self._last_batch) and last[0] is self._contents and last[1] == indices.tobytes():
            return last[2], slice(None)
        slots, present = self._contents.find(indices)
        if np.count_nonzero(present) == len(present):
            return slots, slice(None)
        given = self._contents.state.next_serial
        if len(wrong := indices[(indices < 0) | (indices >= given)]):
            raise RowIndexError(f"{self.buffer.path} never had a row {wrong[0]}: it has been given {given:,}")
        return slots[present], present

    def all_slots(self) -> Array:
        return self._contents.all_slots()

    def check_saved(self, indices: Array) -> None:
        if len(indices) and indices.max() >= (given := self._contents.state.next_serial):
            raise UsageError(
                f"the state has a priority for row {indices.max()}, but {self.buffer.path} has had {given:,} rows"
            )

    def drawable(self, slots: Array) -> Array:
        return slots[self._members.sides.take(slots) >= 0] if self._tracks_slots else slots

    def prioritize(self, slots: Array, indices: Array, raw: Array) -> None:
        super().prioritize(slots, indices, raw)
        if len(raw) and not is_writer(self.buffer):
            self._top_priority = max(self._top_priority, raw.item(raw.argmax()))
        queue_priorities(self.buffer, self._contents, slots, raw, indices.copy())

    def save(self) -> None:
        save_priorities(self.buffer)

    def _reasons(self) -> list[str]:
        needs = [f"pass `{self._where.text}`"] if self._where else []
        needs += ["have a known next observation"] * bool(self._next_flags)
        needs += [f"have a window of {self._window}"] if self._window else []
        return [f"a row must {' and '.join(needs)}"] if needs else []

    def _least_new(self, state: State) -> float:
        """Unless the writer gives priorities, a follower's new rows get the largest of its own."""
        return 0.0 if state.flags & PRIORITIZED else self._top_priority

    def _follow_labels(self) -> None:
        """Build the rules again if their text has new labels. No earlier row has those, so all keep their sides."""
        types = self._rings.types
        if (sizes := {name: len(types[name].labels or ()) for name in self._table_sizes}) != self._table_sizes:
            self._where = self._where and Expression.condition(self._where.text, types)
            self._rule = self._rule and Expression.condition(self._rule.text, types)
            self._table_sizes = sizes

    def _step_by_rows(self, gone: list[int], new: Array, state: State) -> None:
        """The usual change between two batches: a few rows came, and perhaps as many went."""
        members, links = self._members, self._succession if self._window else None
        for slot in gone:
            members.leave_one(slot)
            for cut_off in links.evict_one(slot) if links else ():
                members.leave_one(cut_off)
        rows = self._gather_inputs(new)
        lost = self._rings.overwritten(new, state)
        self.overtaken = lost is not None
        # Rows of the two rings may have come in turn.
        for row in rows["serial"].argsort().tolist() if len(new) > 1 else (0,):
            if lost is not None and lost[row]:
                continue
            block, slot = (
                {name: values[row : row + 1] for name, values in rows.items()} if len(new) > 1 else rows,
                new.item(row),
            )
            if self.priorities is not None:
                self.priorities.raw[slot] = max(self._least_new(state), block["priorities"].item())
            side, members.serials[slot] = self._side_of_one(block), block["serial"].item()
            if links is None:
                members.enter_one(slot, side)
            else:
                self._row_sides[slot] = side
                if (valid := links.add_one(slot, block)) is not None:
                    members.enter_one(valid, self._row_sides.item(valid))
        members.flush()

    def _side_of_one(self, block: Block) -> int:
        """`_sides` for one row, without numpy's overhead."""
        if self._where and not self._where.evaluate_one(block):
            return -1
        if self._next_flags and not any_set(block, self._next_flags)[0]:
            return -1
        return int(self._rule is not None and self._rule.evaluate_one(block))

    def _evict(self, slots: Array) -> None:
        if not len(slots):
            return
        self._members.leave(slots)
        if self._window:
            self._row_sides[slots] = -1
            self._recheck(self._succession.evict(slots))

    def _add(self, slots: Array, state: State) -> None:
        block = self._gather_inputs(slots)
        if (lost := self._rings.overwritten(slots, state)) is not None:
            self.overtaken = True
            slots, block = slots[~lost], {name: values[~lost] for name, values in block.items()}
            if not len(slots):
                return
        sides = self._sides(block, len(slots))
        if self.priorities is not None:
            self.priorities.raw[slots] = np.maximum(self._least_new(state), block["priorities"])
        self._members.serials[slots] = block["serial"]
        if self._window:
            self._row_sides[slots] = sides
            touched = self._succession.add(slots, {name: block[name] for name in self._chain_inputs})
            self._recheck(np.concatenate([touched, slots]) if touched else slots)
        else:
            self._members.enter(slots, sides)

    def _recheck(self, touched: Array | list[int]) -> None:
        """Give slots the sides that their windows now allow."""
        if not len(touched):
            return
        slots = np.asarray(touched)
        sides = np.where(self._succession.valid(slots), self._row_sides.take(slots), np.int8(-1))
        changed = (sides != self._members.sides.take(slots)).nonzero()[0]
        if len(changed) > 1:
            changed = changed[np.unique(slots[changed], return_index=True)[1]]
        # A row's own side never changes, so each of these either leaves or enters.
        slots, sides = slots[changed], sides[changed]
        if len(leaving := slots[sides < 0]):
            self._members.leave(leaving)
        if len(leaving) < len(slots):
            self._members.enter(slots[sides >= 0], sides[sides >= 0])


class Membership:
    """The side of each slot, and the groups that follow from that: `queues`, or with an `alpha` the sum trees.

    A slot's raw priority and then its serial number are set before it enters. The methods for one slot spare a training
    loop numpy's overhead, and leave the trees to `flush`.
    """

    def __init__(self, size: int, side_count: int, alpha: float | None) -> None:
        self.serials = np.full(size, -1, np.int64)
        self.sides = np.full(size, -1, np.int8)
        self.queues = [SlotQueue() for _ in range(side_count)]
        self.priorities = None if alpha is None else Priorities(np.zeros(size), self.sides, side_count, alpha)
        self._pending: list[int] = []

    def enter(self, slots: Array, sides: Array) -> None:
        """For distinct slots that are on no side."""
        self.sides[slots] = sides
        if self.priorities is not None:
            self.priorities.reweigh(slots)
            return
        for side, queue in enumerate(self.queues):
            if len(own := slots[sides == side]):
                queue.insert(*self._by_serial(own))

    def leave(self, slots: Array) -> None:
        sides = self.sides.take(slots)
        self.sides[slots] = -1
        if self.priorities is not None:
            self.priorities.reweigh(slots)
            return
        for side, queue in enumerate(self.queues):
            if len(own := slots[sides == side]):
                queue.remove(self._by_serial(own)[0])

    def enter_one(self, slot: int, side: int) -> None:
        if side >= 0:
            self.sides[slot] = side
            if self.priorities is None:
                self.queues[side].insert_one(self.serials.item(slot), slot)
            else:
                self._pending.append(slot)

    def leave_one(self, slot: int) -> None:
        if (side := self.sides.item(slot)) >= 0:
            self.sides[slot] = -1
            if self.priorities is None:
                self.queues[side].remove_one(self.serials.item(slot))
            else:
                self._pending.append(slot)

    def flush(self) -> None:
        if self._pending and self.priorities is not None:
            self.priorities.reweigh(np.array(self._pending))
            self._pending.clear()

    def _by_serial(self, slots: Array) -> tuple[Array, Array]:
        serials = self.serials.take(slots)
        order = serials.argsort(kind="stable")
        return serials[order], slots[order]


class SlotQueue(Group):
    """Slots of a live buffer in order of their serial numbers. Changes near either end cost little."""

    def __init__(self) -> None:
        self._serials, self._slots = np.empty(0, np.int64), np.empty(0, np.int64)
        self._head = self.count = 0

    def at(self, positions: Array) -> Array:
        return self._slots[self._head :].take(positions)

    def insert(self, serials: Array, slots: Array) -> None:
        """Add rows that are not members, in ascending order."""
        if self._head + self.count + len(slots) > len(self._slots):
            self._make_room(len(slots))
        start = tail = self._head + self.count
        self.count += len(slots)
        if tail > self._head and serials[0] < self._serials[tail - 1]:
            start = self._head + int(self._serials[self._head : tail].searchsorted(serials[0]))
            serials = np.concatenate([self._serials[start:tail], serials])
            order = serials.argsort(kind="stable")
            serials, slots = serials[order], np.concatenate([self._slots[start:tail], slots])[order]
        self._serials[start : start + len(slots)] = serials
        self._slots[start : start + len(slots)] = slots

    def remove(self, serials: Array) -> None:
        """Take members out, in ascending order. The older ones close the holes."""
        head, gone = self._head, len(serials)
        if self._serials[head + gone - 1] != serials[-1]:
            places = self._serials[head : head + self.count].searchsorted(serials)
            first, stop = int(places[0]), int(places[-1]) + 1
            for values in (self._serials[head:], self._slots[head:]):
                if stop - first > gone:
                    values[first + gone : stop] = np.delete(values[first:stop], places - first)
                values[gone : gone + first] = values[:first]
        self._head += gone
        self.count -= gone

    def insert_one(self, serial: int, slot: int) -> None:
        tail = self._head + self.count
        if self.count and tail < len(self._slots) and serial > self._serials.item(tail - 1):
            self._serials[tail], self._slots[tail] = serial, slot
            self.count += 1
        else:
            self.insert(np.array([serial]), np.array([slot]))

    def remove_one(self, serial: int) -> None:
        if self._serials.item(self._head) == serial:
            self._head += 1
            self.count -= 1
        else:
            self.remove(np.array([serial]))

    def _make_room(self, more: int) -> None:
        members, spare = slice(self._head, self._head + self.count), np.empty(more + self.count // 4 + 64, np.int64)
        self._serials = np.concatenate([self._serials[members], spare])
        self._slots = np.concatenate([self._slots[members], spare])
        self._head = 0


class AllRows(Group):
    """Every row in the rings, for a sampler without restrictions. It takes no memory."""

    def __init__(self, contents: Contents) -> None:
        self._state, self._sizes, self.count = contents.state, contents.rings.sizes, contents.state.rows

    def at(self, positions: Array) -> Array:
        state, (main, marked) = self._state, self._sizes
        slots: Array = (positions + state.lo) % main
        if state.marked_hi == state.marked_lo:
            return slots
        beyond = positions - (state.hi - state.lo)
        return np.where(beyond < 0, slots, (beyond + state.marked_lo) % marked + main)
