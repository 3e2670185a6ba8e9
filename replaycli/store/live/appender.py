"""Appends rows to the rings. They are written to spare slots, and then one commit both counts them and evicts."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.card import Card
from replaycli.errors import UsageError
from replaycli.limiting import current_limits
from replaycli.parts import agents_in
from replaycli.reporting import listed
from replaycli.schema import NUMBERING, Array, Block, Field
from replaycli.store.buffer import Buffer
from replaycli.store.descriptions import Added, with_added
from replaycli.store.frames.stacks import find_pools
from replaycli.store.live.eviction import EpisodeEviction
from replaycli.store.live.fields import (
    RowFormat,
    checked_priorities,
    completed_types,
    flattened,
    leading_shape,
    presence_masks,
    types_of,
)
from replaycli.store.live.frame_placer import FramePlacer
from replaycli.store.live.frame_rings import PoolSizes, first_sizes
from replaycli.store.live.joint import Gains, JointFormat
from replaycli.store.live.memory import MemoryFile
from replaycli.store.live.numbering import (
    ParallelNumbering,
    StreamNumbering,
    fresh_ids,
    undone_if_refused,
)
from replaycli.store.live.placeholders import with_next_known, with_placeholders
from replaycli.store.live.resets import ResetDetector
from replaycli.store.live.rewriting import rewritten
from replaycli.store.live.rings import IDS_PER_STREAM, OWN_COLUMNS, Rings
from replaycli.store.live.state import MIXED, PRIORITIZED, State
from replaycli.store.live.text import decoded
from replaycli.store.live.values import as_texts, as_values, checked_array
from replaycli.store.live.writer_file import WriterFile

NO_LABELS: Added = {}
NEVER_REFUSED = nullcontext()


class Appender:
    """The one writer of a live file, behind `LiveBuffer`'s methods. It may change the dicts that it is given."""

    _eviction: EpisodeEviction | None

    def __init__(self, file: WriterFile | MemoryFile, rings: Rings, declared: Mapping[str, Field]) -> None:
        self.file = file
        self._trusted_codes = {name: len(field.labels or ()) for name, field in declared.items()}
        """For each field, how many codes another buffer's rows may bring without a warning."""
        self._stream: StreamNumbering | None = None
        self._environments = ParallelNumbering()
        self._resets: ResetDetector | None = None
        self._field_rewrites = 0
        self._sparse: set[str] = set()
        """The fields that some rows have come without."""
        self._attach(rings)

    def add(self, row: dict[str, Any]) -> None:
        gains = None
        if not self._is_plain or row.get("next_observations") is None:
            row, gains = self._split(row, many=False)
        if "episode_ids" in row or "episode_steps" in row:
            rows = {name: as_values(name, value)[None] for name, value in flattened(row).items()}
            self._extend(rows, gains, None)
            return
        if (given := row.pop("priorities", None)) is not None:
            given = float(checked_priorities(given))
        if gains:
            row = self._completed(row, (), {}, gains)
        elif row.keys() != self._names or not row:
            row = self._format.defaults | row if self._fields_known else row
            if row.keys() != self._names and (row := flattened(row, self._names)).keys() != self._names:
                row = self._completed(row, (), {}, None)
        try:
            coded = self._with_codes(row) if self._has_text else row
            state = self.rings.state()
            if state.hi - state.lo == self._size:
                state = self._grow(1)
            if (frames := self._frames) and not frames.has_room(state):
                one = self._format.checked(coded, ()) | ({} if given is None else {"priorities": np.array(given)})
                return self._extend({name: value[None] for name, value in one.items()}, None, None)
            columns, slot, flags = self.rings.columns, state.hi % self._size, state.flags
            self._format.write(coded, columns | frames.staged if frames else columns, slot)
        except UsageError:
            # Looking for extras that are None only now spares all other rows the cost.
            if len(present := flattened(row, self._names)) == len(row):
                raise
            return self.add(present | {"priorities": given})
        if given is None:
            priority = state.top_priority or 1.0
        else:
            priority, flags = given, flags | PRIORITIZED
        ended = columns["terminals"][slot] or columns["timeouts"][slot]
        episode, step = (self._stream or self._begin_stream()).take(ended)
        columns["episode_ids"][slot], columns["episode_steps"][slot] = episode, step
        columns["priorities"][slot], columns["serial"][slot] = priority, state.next_serial
        marked = 0
        if self._admit or self._partition_rule:
            staged = {name: columns[name][slot : slot + 1] for name in self._rule_inputs}
            staged |= {name: own[slot][None] for name, own in frames.staged.items()} if frames else {}
            if self._admit and not self._admit.evaluate_one(staged):
                return
            if self._partition_rule and self._partition_rule.evaluate_one(staged):
                marked, target = 1, self._size + state.marked_hi % self.rings.sizes[1]
                for column in columns.values():
                    column[target] = column[slot]
        if frames:
            frames.place_staged(state, slot, marked, episode)
        self._commit(state, 1 - marked, marked, flags, priority)

    def extend(self, given: dict[str, Any], source: Buffer | None = None) -> None:
        """`source` is the buffer that the rows were read from, if that is known."""
        if source is None:
            return self._extend(*self._split(given, many=True), None)
        given = decoded(flattened(given, self._joint.unflattened, many=True), source.fields, self._joint.types)
        self._extend(*self._split(given, many=True, agents=agents_in(source.card)), source.fields)

    def extend_with_all(self, given: dict[str, Any], source: Buffer) -> None:
        """The program's own next row does not follow the last of another buffer."""
        self.extend(given, source)
        if self._stream and len(source):
            self._stream.set_aside()

    def _extend(self, given: dict[str, Any], gains: Gains | None, source: Mapping[str, Field] | None) -> None:
        numbering = {name: given.pop(name) for name in NUMBERING if name in given}
        if numbering:
            # The rows come from another buffer, whose order of arrival this one's replaces.
            given.pop("serial", None)
        if len(numbering) == 1:
            raise UsageError("give both episode_ids and episode_steps, or neither; nothing was added")
        rows = leading_shape(given)
        numbers = [checked_array(name, value, OWN_COLUMNS[name], rows) for name, value in numbering.items()]
        block, added = self._checked(given, rows, source or {}, gains, parallel=False)
        if numbering and source is None:
            self._warn_of_codes(given)
        ended = block["terminals"] | block["timeouts"]
        if len(ended):
            with undone_if_refused(stream := self._stream or self._begin_stream()):
                taken = stream.take_given(numbers[0], numbers[1], ended) if numbers else stream.take_many(ended)
                block["episode_ids"], block["episode_steps"] = taken
                self._append(block, added, None, 0)

    def add_step(self, given: dict[str, Any], env_ids: object, resets_next_step: bool | None) -> None:
        """With None for `resets_next_step`, the rows themselves show which of them only reset."""
        environments = self._environments
        if usual := self._usual_rows(given):
            rows, block, added = usual, given, NO_LABELS
            chosen = environments.chosen(env_ids, rows)
        else:
            flagged = "next_known" in given
            given, gains = self._split(given, many=True)
            if resets_next_step is None and not flagged and "next_known" in given:
                raise UsageError(
                    "without the final observation, add_step can't tell whether the next row only resets; pass "
                    "autoreset='next_step', 'same_step' or 'disabled'; nothing was added"
                )
            (rows,) = leading_shape(given)
            chosen = environments.chosen(env_ids, rows)
            block, added = self._checked(given, (rows,), {}, gains, parallel=True)
            if not rows:
                return
        environments.include(chosen, rows, self.rings)
        self._resets = self._resets or ResetDetector(block)
        ended, real = block["terminals"] | block["timeouts"], None
        with NEVER_REFUSED if usual else undone_if_refused(environments, self._resets):
            if resets_next_step is not False:
                real = self._resets.real(block, ended, environments, chosen, stated=bool(resets_next_step))
            block["episode_ids"], block["episode_steps"] = environments.take(chosen, ended, real)
            if usual and (real is None or np.count_nonzero(real) == rows):
                self._append_usual(block, rows)
            else:
                self._append(block, added, real, MIXED)

    def cut(self, env_ids: Array | None) -> None:
        """See `cut_episodes`."""
        if env_ids is not None:
            self._environments.cut(env_ids)
        elif self._stream:
            self._stream.set_aside()

    def clear(self) -> None:
        state = self.rings.state()
        self.rings.commit(state._replace(lo=state.hi, marked_lo=state.marked_hi, holes=0))
        if self._eviction:
            self._eviction = EpisodeEviction(self.rings)

    def prioritize(self, slots: Array, raw: Array) -> None:
        """Store the raw priorities of these slots, which also makes `priorities` a field."""
        self.rings.columns["priorities"][slots] = raw
        state, top = self.rings.state(), float(raw[raw.argmax()]) if len(raw) else 0.0
        if top > state.top_priority or not state.flags & PRIORITIZED:
            self.rings.commit(
                state._replace(flags=state.flags | PRIORITIZED, top_priority=max(top, state.top_priority))
            )

    def rewrite(
        self, types: Mapping[str, Field], more: int = 1, card: Card | None = None, pools: PoolSizes | None = None
    ) -> None:
        """Move to a new file with these fields, pools and further card keys, and room for `more` rows if it grows.

        Changing the file in place would mean writing through HDF5, which a kill can interrupt.
        """
        self.file.replace(
            self.rings, lambda draft: rewritten(self.rings, draft, types, more, card or {}, pools), self._attach
        )

    def _attach(self, rings: Rings) -> None:
        settings = rings.settings
        self.rings, self._size, self._fields_known = rings, rings.sizes[0], settings.fields_known
        self._capacity = settings.capacity or sys.maxsize
        self._marked_capacity = settings.partition_capacity or 0
        self._format = RowFormat(rings.types)
        self._names = self._format.names if settings.fields_known else frozenset()
        self._joint = JointFormat(self._format.types if settings.fields_known else {}, rings.metadata.card)
        self._is_plain = False
        self._has_text, self._labels_end = bool(self._format.text.types), 0
        self._build_rules()
        self._eviction = EpisodeEviction(rings) if settings.evicts_episodes else None
        self._evicting = False
        self._frames = FramePlacer(rings) if rings.pools else None
        self._room = self._size - (settings.capacity or 0)
        """The most rows that one commit can add to the main ring."""

    def _begin_stream(self) -> StreamNumbering:
        """Only now, since a buffer of parallel environments would be searched in vain for the last row of `add`."""
        self._stream = StreamNumbering(*fresh_ids(self.rings, range(1)))
        return self._stream

    def _build_rules(self) -> None:
        rings, settings = self.rings, self.rings.settings
        rules = settings.rules(rings.types, rings.metadata.partition_rule) if settings.fields_known else (None, None)
        self._admit, self._partition_rule = rules
        self._rule_inputs = {name for rule in rules if rule for name in rule.inputs}

    def _split(
        self, given: dict[str, Any], *, many: bool, agents: tuple[str, ...] = ()
    ) -> tuple[dict[str, Any], Gains | None]:
        """Joint rows as flat fields, and placeholders for None. A buffer whose first row was not joint stays plain."""
        first = not (self._is_plain or self.rings.state().next_serial)
        self._is_plain = not (first or self._joint.is_joint)
        (given, lacking), gains = with_placeholders(given, many=many), None
        if not self._is_plain:
            given, gains = self._joint.split(given, many=many, first=first, agents=agents if first else ())
        return given if lacking is None else with_next_known(given, lacking), gains

    def _encoded(self, given: dict[str, Any], rows: tuple[int, ...]) -> tuple[dict[str, Any], Added]:
        self._follow_labels()
        return self._format.text.encoded(given, rows)

    def _with_codes(self, row: dict[str, Any]) -> dict[str, Any]:
        """One row with codes for its text. New labels are stored, unless the row is refused."""
        row, added = self._encoded(row, ())
        if added:
            self._format.checked(row, ())
            self._store_labels(added)
        return row

    def _store_labels(self, added: Added) -> None:
        """Make new labels part of the file, which must come before the commit of a row that has their codes."""
        if not self.rings.labels.append(added):
            self.rewrite(with_added(self.rings.types, added))
        self._follow_labels()

    def _follow_labels(self) -> None:
        """Bring the tables and the rules up to the file, which alone says what is stored if Ctrl-C cut a call short."""
        if found := self.rings.labels.since(self._labels_end):
            end, added = found
            self._format.text.extend(added)
            if not self._rule_inputs.isdisjoint(added):
                self._build_rules()
            self._labels_end = end

    def _warn_of_codes(self, given: dict[str, Any]) -> None:
        """Rows with ids come from a buffer, whose codes may stand for other text, unless `fields=` gave its table."""
        for name in self._format.text.types.keys() & given.keys():
            trusted = self._trusted_codes.get(name, 0)
            if as_texts(name, given[name]) is None and (np.asarray(given[name]) >= trusted).any():
                warnings.warn(
                    f"{name} is text, and its codes in these rows are read by this buffer's labels; for rows of "
                    "another buffer, use live.extend(other, **rows), which reads them by that one's",
                    stacklevel=6,
                )
                self._trusted_codes[name] = sys.maxsize

    def _is_running(self, episode: int) -> bool:
        stream = episode // IDS_PER_STREAM
        running = self._environments.episodes
        if 0 < stream <= len(running):
            return bool(episode == running[stream - 1])
        return self._stream is not None and episode == self._stream.episode

    def _checked(
        self,
        given: dict[str, Any],
        rows: tuple[int, ...],
        source: Mapping[str, Field],
        gains: Gains | None,
        *,
        parallel: bool,
    ) -> tuple[Block, Added]:
        """The rows as a block, and the new labels that its codes count on."""
        priorities = given.pop("priorities", None)
        own = {} if priorities is None else {"priorities": checked_priorities(priorities, rows)}
        if gains or given.keys() != self._names or (parallel and self._format.has_extras):
            given = self._completed(flattened(given, self._names, many=True), rows, source, gains, parallel=parallel)
        given, added = self._encoded(given, rows) if self._has_text else (given, {})
        return self._format.checked(given, rows) | own, added

    def _append(self, block: Block, added: Added, kept: Array | None, flags: int) -> None:
        """Store the `kept` and admitted rows of a numbered block, with one commit each time the spare slots fill."""
        if added:
            self._store_labels(added)
        state, rows = self.rings.state(), len(block["terminals"])
        flags |= state.flags | (PRIORITIZED if "priorities" in block else 0)
        block.setdefault("priorities", np.full(rows, state.top_priority or 1.0))
        block["serial"] = state.next_serial + np.arange(rows)
        if self._admit:
            kept = self._admit.evaluate(block, rows) & (True if kept is None else kept)
        if kept is not None and not kept.all():
            rows = int(np.count_nonzero(kept))
            block = {name: values[kept] for name, values in block.items()} | {"serial": block["serial"][:rows]}
        in_partition = self._partition_rule.evaluate(block, rows) if self._partition_rule else None
        if self.rings.settings.capacity is None and state.hi - state.lo + rows > self._size:
            state = self._grow(rows)
        if self._frames and rows:
            block = self._with_frames_planned(block, in_partition)
        room = self._room
        if in_partition is not None and in_partition.any():
            room = min(room, self.rings.sizes[1] - self._marked_capacity)
        for start in range(0, rows, room):
            piece = {name: values[start : start + room] for name, values in block.items()}
            if in_partition is None or not (marked := in_partition[start : start + room]).any():
                counts = self._store(0, state.hi, piece), 0
            else:
                counts = (
                    self._store(0, state.hi, {name: values[~marked] for name, values in piece.items()}),
                    self._store(1, state.marked_hi, {name: values[marked] for name, values in piece.items()}),
                )
            state = self._commit(state, *counts, flags, float(piece["priorities"].max()))

    def _usual_rows(self, given: dict[str, Any]) -> int:
        """How many rows a step has if they can go as they are into spare slots that lie side by side; else 0."""
        if not self._is_plain or self._has_text or self._frames or self._admit or self._partition_rule:
            return 0
        # Once a key has been absent, gymnasium's masks say which environments have it.
        if self._sparse and self._format.has_extras:
            return 0
        rows, state, size = self._format.exact_rows(given), self.rings.state(), self._size
        fits = rows <= self._room and state.hi - state.lo + rows <= size and state.hi % size + rows <= size
        return rows if fits else 0

    def _append_usual(self, block: Block, rows: int) -> None:
        """`_append` for a numbered step of `_usual_rows`, all of which are kept."""
        state, columns = self.rings.state(), self.rings.columns
        first, priority = state.hi % self._size, state.top_priority or 1.0
        slots = slice(first, first + rows)
        for name, values in block.items():
            columns[name][slots] = values
        columns["priorities"][slots] = priority
        columns["serial"][slots] = np.arange(state.next_serial, state.next_serial + rows)
        self._commit(state, rows, 0, state.flags | MIXED, priority)

    def _with_frames_planned(self, block: Block, marked: Array | None) -> Block:
        """The block as the rings hold it, once the pools have room for it. The first rows show what is stacked."""
        if not self.rings.state().rows and (pools := find_pools(self.rings.types, block)) != tuple(self.rings.pools):
            self.rewrite(self.rings.types, len(block["terminals"]), pools=first_sizes(pools, self.rings.sizes))
        streams = 1 + len(self._environments.episodes)
        while True:
            assert self._frames is not None
            planned, larger = self._frames.planned(block, marked, self.rings.state(), streams)
            if larger is None:
                return planned
            self.rewrite(self.rings.types, len(block["terminals"]), pools=larger)

    def _store(self, ring: int, counter: int, block: Block) -> int:
        rows = len(block["terminals"])
        slots = self.rings.slots(ring, counter, counter + rows)
        places = slice(slots[0], slots[-1] + 1) if rows and slots[0] <= slots[-1] else slots
        if self._frames:
            self._frames.store(ring, block)
        for name, column in self.rings.columns.items():
            column[places] = block[name]
        return rows

    def _commit(self, state: State, rows: int, marked: int, flags: int, priority: float) -> State:
        """Count rows that were stored in each ring's next slots, and evict what no longer fits."""
        lo, hi, marked_lo, marked_hi, serial, holes, holes_end, sweeps, _, top = state
        if self._eviction:
            if self._evicting:
                # Ctrl-C has left it with rows that were never counted.
                self._eviction = EpisodeEviction(self.rings)
            self._evicting = True
            self._eviction.admit(hi, self.rings.slots(0, hi, hi + rows))
            lo, holes, holes_end, sweeps = self._eviction.evict(state, hi + rows, self._capacity, self._is_running)
        elif hi + rows - lo > self._capacity:
            lo = hi + rows - self._capacity
        if marked:
            marked_hi += marked
            marked_lo = max(marked_lo, marked_hi - self._marked_capacity)
        top = priority if priority > top else top
        counts = lo, hi + rows, marked_lo, marked_hi, serial + rows + marked, holes, holes_end, sweeps, flags, top
        # State's own constructor is written in Python, and would cost each row a call.
        self.rings.commit(state := tuple.__new__(State, counts))
        self._evicting = False
        return state

    def _completed(
        self,
        flat: dict[str, Any],
        rows: tuple[int, ...],
        source: Mapping[str, Field],
        gains: Gains | None,
        *,
        parallel: bool = False,
    ) -> dict[str, Any]:
        """The rows with exactly the buffer's fields. Unless they are refused, it first gains those that they need.

        These get their labels and names from `source`.
        """
        known, settings = self._fields_known, self.rings.settings
        first = not self.rings.state().next_serial
        self._sparse |= self._names - flat.keys() if first else self._names ^ flat.keys()
        present = presence_masks(flat, self._names, rows[0], self._sparse) if parallel else {}
        row_format, (joint, card) = self._format, gains or ({}, {})
        if gains or not known:
            types = self._format.types if known else types_of(flat, many=bool(rows))
            row_format = RowFormat(completed_types(types | joint))
        gained = row_format.gained(flat, present, many=bool(rows), first=first)
        if known and not (gained or gains):
            return row_format.completed(flat, present, rows)
        if gained and self._field_rewrites > (limit := current_limits().sparse_keys):
            raise UsageError(
                f"the rows keep bringing new keys, now {listed(gained)}, and each would fill every row; nothing was "
                f"added; `with replaycli.limits(sparse_keys=VALUE)` raises the limit from {limit}"
            )
        kept = {name: self.rings.types[name] for name in self._names - joint.keys()}
        new = {name: _like(field, source.get(name)) for name, field in (row_format.types | gained).items()}
        types = completed_types(new | kept, () if first else gained | joint)
        settings.rules(types, self.rings.metadata.partition_rule)
        row_format = RowFormat(types)
        complete = row_format.completed(flat, present, rows)
        row_format.checked(row_format.text.encoded(complete, rows)[0], rows)
        self.rewrite(types, card=card)
        # The agents bound the rewrites that are for them alone.
        self._field_rewrites += bool(gained or not known)
        return complete

    def _grow(self, more: int) -> State:
        self.rewrite(self.rings.types, more)
        return self.rings.state()


def _like(field: Field, source: Field | None) -> Field:
    """A new field, with the labels and names that it has in the buffer that its rows come from."""
    if source is None or source.shape != field.shape:
        return field
    return replace(field, labels=None if field.labels is None else source.labels or (), names=source.names)
