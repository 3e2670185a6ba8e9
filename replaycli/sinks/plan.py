"""What a target's writer is given: the rows, and the slots or columns that they go into, in the words of --map."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.episodes.succession import ended
from replaycli.errors import InputError, UsageError
from replaycli.padding import LENGTHS, lengths_name, ragged_fields
from replaycli.reporting import Reporter, listed, with_progress
from replaycli.schema import END_FLAGS, Array, Block, Field, members
from replaycli.sinks.gaps import Requirements, RowCounts, exportable_blocks
from replaycli.sources.names import CONSTRAINT, DONES, DROPPED, EPISODE_ENDS, EPISODE_LABELS, EPISODE_STARTS, MASKS
from replaycli.sources.user_map import UserMap
from replaycli.store.buffer import Buffer

SAME_AS = {DONES: "terminals", EPISODE_LABELS: "episode_ids", CONSTRAINT: "costs", "info": "infos"}
# The fields behind each role that is worked out, and how.
DERIVED: dict[str, tuple[tuple[str, ...], Callable[[Block], Array]]] = {
    MASKS: (("terminals",), lambda block: (~block["terminals"]).astype(np.float64)),
    EPISODE_ENDS: (END_FLAGS, ended),
    EPISODE_STARTS: (("episode_steps",), lambda block: block["episode_steps"] == 0),
}


@dataclass(frozen=True)
class ExportPlan:
    """A buffer that has passed the target's checks, and all that is needed to write it."""

    buffer: Buffer
    output: Path
    """Where the result will be, rather than the temporary place that it is written to."""
    needs: Requirements
    counts: RowCounts
    slots: list[Slot]
    ragged: Mapping[str, str]
    """For each column whose rows are written at their own lengths, the field that has those."""
    layout: str | None
    keyed: bool
    """Whether a pickle's rows are dicts rather than tuples."""
    history: tuple[dict[str, Any], ...]
    reporter: Reporter
    dataset_id: str | None
    fps: float | None
    lossless: bool

    @property
    def rows(self) -> int:
        """How many will be written."""
        return len(self.buffer) - self.counts["dropped"]

    def blocks(self, label: str = "writing", fields: Iterable[str] | None = None) -> Iterator[Block]:
        """The rows with the buffer's own fields, ended or left out as `needs` asks."""
        names = list(self.buffer.fields if fields is None else fields)
        return with_progress(exportable_blocks(self.buffer, names, self.needs), self.reporter, label, self.rows)

    def columns(self) -> Iterator[Block]:
        """The rows as the slots name them."""
        return (slot_values(self.slots, block) for block in self.blocks())


@dataclass(frozen=True)
class Slot:
    """One column, or one place in a row: a field, a group of fields, a derived flag, or nothing."""

    key: str
    role: str
    inputs: tuple[str, ...]

    @property
    def is_derived(self) -> bool:
        """A field may have such a role's name, as `masks` does."""
        return self.role in DERIVED and self.inputs == DERIVED[self.role][0]

    def values(self, block: Block) -> Block:
        """The slot's arrays, by what follows its key in their names: "", or `/position` within a group."""
        if self.is_derived:
            return {"": DERIVED[self.role][1](block)}
        return {name.removeprefix(self.role): block[name] for name in self.inputs}

    @property
    def copied(self) -> dict[str, str]:
        """The field behind each of its columns, unless it is a derived flag."""
        return {self.key + name.removeprefix(self.role): name for name in self.inputs if not self.is_derived}


def slots_for(text: str | None, fields: Mapping[str, Field]) -> list[Slot]:
    """The slots of a --map. A bare name is its own key; `NAME=KEY` gives another, and `NAME=2` a position.

    Without a map, each field has a slot under its own name.
    """
    if text is None:
        return [Slot(name, name, (name,)) for name in fields]
    parsed = UserMap.parse(text)
    words = [entry.partition("=")[0].strip() for entry in text.split(",")]
    entries = list(zip(words, parsed.names, parsed.targets if parsed.keys else words, strict=True))
    if parsed.targets and not parsed.keys:
        if sorted(parsed.targets) != sorted(map(str, range(len(words)))):
            raise UsageError(f"for export, the positions in --map must run from 0 without a gap or a range: {text}")
        entries = [entries[parsed.targets.index(str(position))] for position in range(len(words))]
    if odd := [key for key in parsed.keys if not re.fullmatch(r"\w[\w.]*(/\w[\w.]*)*", key)]:
        raise UsageError(f"--map can't call a column {odd[0]!r}: use letters, digits and underscores")
    slots = [_slot(word, role, key, fields) for word, role, key in entries]
    if not any(slot.inputs for slot in slots):
        raise UsageError(f"--map names nothing to write: {text}")
    if nested := [(key, other) for key in parsed.keys for other in members(key, parsed.keys) if other != key]:
        raise UsageError("--map can't have both {} and {}: one would lie inside the other".format(*nested[0]))
    return slots


def with_lengths(slots: list[Slot], fields: Mapping[str, Field], unpadded: Collection[str]) -> list[Slot]:
    """With `lengths/COLUMN` beside each padded column, or its zeros would pass for values."""
    ragged, held = ragged_fields(fields), {name for slot in slots for name in (slot.key, *slot.inputs)}
    return slots + [
        Slot(lengths_name(column), ragged[name], (ragged[name],))
        for slot in slots
        for column, name in slot.copied.items()
        if name in ragged and name not in unpadded and held.isdisjoint((ragged[name], lengths_name(column), LENGTHS))
    ]


def slot_values(slots: Iterable[Slot], block: Block) -> Block:
    return {slot.key + suffix: values for slot in slots for suffix, values in slot.values(block).items()}


def slot_fields(slots: Iterable[Slot], fields: Mapping[str, Field]) -> dict[str, Field]:
    """The name and type of each column that these slots give, with its labels and names."""
    no_rows, found = {name: field.empty(0) for name, field in fields.items()}, {}
    for slot in slots:
        for suffix, values in slot.values(no_rows).items():
            found[slot.key + suffix] = Field.of(values) if slot.is_derived else fields[slot.role + suffix]
    return found


def _slot(word: str, role: str, key: str, fields: Mapping[str, Field]) -> Slot:
    # A field's own name wins over a synonym: `x` may well be an extra field.
    role = word if members(word, fields) else SAME_AS.get(role, role)
    if role in DERIVED:
        return Slot(key, role, DERIVED[role][0])
    if role != DROPPED and not members(role, fields):
        raise InputError(f"there is no {role} for the slot {word}; --map can name any of {listed(fields, 20)}")
    return Slot(key, role, tuple(members(role, fields)))
