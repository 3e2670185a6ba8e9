"""A buffer's values as columns of equal length, before anything is known about what they mean."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from replaycli.card import Card
from replaycli.parts import EVERY_AGENT
from replaycli.reporting import counted
from replaycli.schema import Array, Field, root_of
from replaycli.sources.columns import (
    NO_ROWS,
    Column,
    SelectedRows,
    Span,
    annotations_of,
    apply_view,
    known_flags,
    nan_counts,
    part_of,
    reshaped,
    rows_where,
    spans_of,
)
from replaycli.sources.facts import Fact, fact
from replaycli.sources.metadata import MOST_BYTES
from replaycli.sources.names import CAPACITY_NAMES, INFO_NAMES, bare_name, role_of, safe_name, unused_name
from replaycli.sources.ragged import comparable, open_shape
from replaycli.sources.reordering import in_lanes
from replaycli.sources.row_sets import common, union
from replaycli.sources.texts import as_metadata, metadata_bytes
from replaycli.sources.values import KeyPath
from replaycli.store.buffer import block_rows

NOTHING = "it holds no values"
PACKED = "packed"
MOST_AGENTS = 1024
MOST_SHOWN_VALUES, MOST_SECONDS = 4, 6e10


@dataclass(frozen=True, slots=True)
class Slot:
    """One position of a row, or one named column."""

    label: str
    parts: dict[str, Column] = field(default_factory=dict)
    """Its arrays by suffix: `""` for the only one, `/KEY` for each member of a dict or tuple."""
    after: Slot | None = None
    """The values one step later, where the source stores one more of them than it has steps."""
    missing: Array | None = None
    """True in rows that hold None. The arrays have zeros there."""
    boxed: bool = False
    """Whether single numbers came as arrays, as continuous actions do."""
    per_episode: bool = False
    """Whether the source has one value for each episode, which is repeated here."""
    unusable: str | None = None
    """Why it has no parts."""
    ragged: bool = False
    """Whether it is unusable because its rows disagree, rather than because it holds no numbers."""

    @property
    def is_scalar(self) -> bool:
        return list(self.parts) == [""] and self.width == 1 and not self.is_padded

    @property
    def is_number(self) -> bool:
        """Whether it is one number or time a row, rather than a code for text."""
        return self.is_scalar and not self.is_text

    @property
    def is_text(self) -> bool:
        return bool(self.parts) and all(annotations_of(part).labels is not None for part in self.parts.values())

    @property
    def is_time(self) -> bool:
        return self.is_scalar and annotations_of(self.column).times

    @property
    def is_joined(self) -> bool:
        """Whether it was made from several named columns."""
        return any(annotations_of(part).names for part in self.parts.values())

    @property
    def doubt(self) -> str | None:
        """Why some of its text may have been meant as numbers or dates."""
        return next(filter(None, (annotations_of(part).doubt for part in self.parts.values())), None)

    @property
    def column(self) -> Column:
        """Its only array, or the first."""
        return next(iter(self.parts.values()))

    @property
    def sorted_parts(self) -> list[Column]:
        """Its arrays in the order of their keys, so that they line up with another slot's."""
        return [one for key in sorted(self.parts) for one in comparable(self.parts[key])]

    @property
    def is_padded(self) -> bool:
        return any(annotations_of(part).lengths is not None for part in self.parts.values())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Row shapes without axes of length 1, and with -1 for a padded one, to compare with another slot's."""
        return {key: tuple(size for size in open_shape(part) if size != 1) for key, part in self.parts.items()}

    @property
    def members(self) -> tuple[str, ...]:
        """What its first level runs over: a dict's keys, or the positions in a tuple or along an axis of a few."""
        if "" not in self.parts:
            return tuple(dict.fromkeys(root_of(key[1:]) for key in self.parts if key != f"/{EVERY_AGENT}"))
        count = next(iter(self.shapes[""]), 0)
        return tuple(map(str, range(count))) if count <= MOST_AGENTS else ()

    @property
    def width(self) -> int:
        """How many numbers a row holds."""
        return sum(Field.of(part).size for part in self.parts.values())

    def values_at(self, rows: Array | list[int]) -> Array:
        """One or more rows by ascending numbers, as (rows, values)."""
        return np.hstack([SelectedRows(part, np.asarray(rows))[:].reshape(len(rows), -1) for part in self.sorted_parts])

    def keys(self, start: int, stop: int) -> Array:
        """One value for each of some rows, which is equal where the rows are."""
        parts = [np.ascontiguousarray(part[start:stop]).reshape(stop - start, -1) for part in self.parts.values()]
        if self.width == 1:
            return parts[0][:, 0]
        data = np.hstack([part.view(np.uint8) for part in parts])
        return data.view(f"S{data.shape[1]}")[:, 0]

    def changes(self) -> Array:
        """The rows that differ from the following one."""
        rows, step = self.column.shape[0], block_rows(map(Field.of, self.parts.values()))
        blocks = ((row, self.keys(row, min(row + step + 1, rows))) for row in range(0, rows, step))
        return np.concatenate([row + np.flatnonzero(keys[1:] != keys[:-1]) for row, keys in blocks])

    def absent_rows(self, *, nan: bool = False) -> Array:
        """The rows that hold None, or lack the value of a slot that has only one array. NaN counts if `nan`."""
        found = [NO_ROWS if self.missing is None else np.flatnonzero(self.missing)]
        for part in map(annotations_of, self.parts.values() if nan or list(self.parts) == [""] else ()):
            found += [] if part.absent is None else [rows_where(part.absent, np.asarray)]
            if nan and part.dtype.kind == "f":
                found.append(rows_where(part, lambda rows: nan_counts(rows) > 0))
        return union(*found)

    def empty_rows(self) -> Array:
        """The `absent_rows`, or of a group, those that lack all its members."""
        own = (replace(self, parts={"": part}).absent_rows() for part in self.parts.values())
        return reduce(common, own)

    def shown(self, row: int) -> str:
        """One row's values for a message."""
        words = []
        for part in map(annotations_of, self.parts.values()):
            for value in part[row : row + 1].reshape(-1)[:MOST_SHOWN_VALUES].tolist():
                is_date = part.times and abs(value) < MOST_SECONDS
                value = np.datetime64(round(value * 1e6), "us").item() if is_date else value
                words.append(str(value) if part.labels is None else repr(part.labels[value][:40]))
        return ", ".join(words)

    def with_view(self, view: Callable[[Column], Column]) -> Slot:
        """The slot with `view`, which picks or moves rows, applied to each of its arrays."""
        missing = None if self.missing is None else view(self.missing)[:]
        return replace(
            self,
            parts={key: apply_view(part, view) for key, part in self.parts.items()},
            after=self.after and self.after.with_view(view),
            missing=missing if missing is not None and missing.any() else None,
        )

    def with_following(self, spans: Sequence[Span]) -> Slot:
        """The rows in `spans`, with the row that follows each as `after`."""
        now = self.with_view(lambda column: spans_of(column, spans))
        after = self.with_view(lambda column: spans_of(column, [(start + 1, stop + 1) for start, stop in spans]))
        return replace(now, after=after if self.parts and not self.per_episode else None)

    def describe(self) -> str:
        if list(self.parts) == [""]:
            field, kind = Field.of(self.column), annotations_of(self.column).kind
            text = str(field) if kind == "numbers" else f"{kind} {field.shape or ''}".strip()
            return text + ", padded" * self.is_padded
        return "{" + ", ".join(key[1:] for key in self.parts) + "}" if self.parts else "no numbers"


@dataclass(frozen=True)
class Counters:
    """An object's whole numbers by their keys, and its flag for a full buffer if it has one."""

    numbers: Mapping[str, int] = field(default_factory=dict)
    full: bool | None = None

    def named(self, names: Iterable[str]) -> dict[str, int]:
        """Those under any of these bare names, in the order of the names."""
        keys = {bare_name(key): key for key in self.numbers}
        return {keys[name]: self.numbers[keys[name]] for name in names if name in keys}

    @property
    def capacity(self) -> int | None:
        return next(iter(self.named(CAPACITY_NAMES).values()), None)


@dataclass(frozen=True)
class Table:
    """Slots with the same number of rows, and what the file's structure says about those rows."""

    slots: Mapping[str, Slot]
    bounds: Array
    """Piece k is rows `bounds[k]` to `bounds[k + 1]`."""
    description: str
    named: bool
    """Whether the labels are the source's own keys, rather than positions."""
    episodic: bool = False
    """Whether each piece is one episode, rather than one environment's rows over any number of episodes."""
    starts_lost: bool | Array = False
    """Whether the pieces, or which of them, may begin in the middle of an episode."""
    counters: Counters | None = None
    """The numbers beside data that could be preallocated or a ring. None where the container rules both out."""
    known_roles: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Roles that the structure gives: label to (role, reason)."""
    left_over: frozenset[str] = frozenset()
    """Parts of a vector that the user has left out of it. Alone, `obs_2` would pass for the next observations."""
    library_layout: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the layout that a library's format gives."""
    offsets: Mapping[str, int] = field(default_factory=dict)
    """How many rows late each of some flags is set."""
    values: Mapping[str, Array] = field(default_factory=dict)
    """What the structure holds that is not per row, for the metadata."""
    card: Card = field(default_factory=dict)
    """What a library's format says of the dataset."""
    used: frozenset[KeyPath] = frozenset()
    """The paths in the file that the table accounts for."""
    facts: tuple[Fact, ...] = ()
    headed: bool = False
    """Whether it comes from tables with a heading for each column, such as CSV files."""

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])

    @property
    def spans(self) -> list[Span]:
        return list(zip(self.bounds[:-1].tolist(), self.bounds[1:].tolist(), strict=True))

    @property
    def last_rows(self) -> Array:
        return self.bounds[1:] - 1

    @property
    def step_slots(self) -> list[Slot]:
        """The slots that hold numbers for each step."""
        return [slot for slot in self.slots.values() if slot.parts and not slot.per_episode]

    @property
    def items(self) -> int:
        """What a counter counts: the episodes, or each environment's rows."""
        return len(self.bounds) - 1 if self.episodic else int(np.diff(self.bounds).min())

    def slot(self, label: str, *, as_outcome: bool = False) -> Slot | None:
        """A slot, or a part of one: `4[0]`, `4/cost`, the same as `info/cost`, which may be each agent's.

        Where the dicts are one more than the steps, a part that is taken `as_outcome` comes from the later one.
        """
        if label in self.slots:
            return self.slots[label]
        root = label.partition("/")[0]
        for slot in self.slots.values():
            is_alias = root in INFO_NAMES and root not in self.slots and holds_infos(slot)
            rest = label.removeprefix(root if is_alias else slot.label)
            if rest != label and (parts := _parts_under(rest, slot.after if as_outcome and slot.after else slot)):
                return Slot(label, parts, per_episode=slot.per_episode)
            if not (index := re.fullmatch(r"\[(.+)\]", rest)) or rest == label or list(slot.parts) != [""]:
                continue
            names = annotations_of(slot.column).names or ()
            place = int(index[1]) if re.fullmatch(r"\d{1,9}", index[1]) else None
            if (place := names.index(index[1]) if index[1] in names else place) is not None and place < slot.width:
                return Slot(label, {"": part_of(reshaped(slot.column, (slot.width,)), place)})
        return None

    def view(self, view: Callable[[Column], Column], lengths: Sequence[int] | Array) -> Table:
        """The table with `view` applied to every column, and cut into pieces of these lengths."""
        slots = {label: slot.with_view(view) for label, slot in self.slots.items()}
        return replace(self, slots=slots, bounds=bounds_of(lengths))

    def rearranged(self, pieces: Sequence[Sequence[Span]]) -> Table:
        """A table whose piece k is made of the present rows in the spans `pieces[k]`."""
        spans = [span for piece in pieces for span in piece]
        lengths = [sum(stop - start for start, stop in piece) for piece in pieces]
        return self.view(lambda column: spans_of(column, spans), lengths)

    def in_turns(self, count: int) -> Table:
        """The table with a piece for each of `count` environments, whose rows take turns in each piece that it has."""
        lengths = [
            len(range(lane, rows, count)) for rows in np.diff(self.bounds).tolist() for lane in range(min(count, rows))
        ]
        return self.view(in_lanes(self.bounds, count), lengths)

    def with_slot(self, slot: Slot, role: str | None = None, reason: str = "") -> Table:
        """The table with a further column, found outside the rows. A label that is taken gains underscores."""
        slot = replace(slot, label=unused_name(slot.label, lambda label: label in self.slots))
        roles = {**self.known_roles, slot.label: (role, reason)} if role else self.known_roles
        return replace(self, slots={**self.slots, slot.label: slot}, known_roles=roles)

    def with_details(self, details: Slot) -> Table:
        """The table with values of which there is one for each episode, such as seeds, for the metadata."""
        parts = {f"episodes{suffix}": part for suffix, part in details.parts.items()}
        # A demonstration may carry its whole scene as text.
        large = [name for name, part in parts.items() if metadata_bytes(part) > MOST_BYTES]
        facts = [*self.facts, *(fact("not_kept", column=name, why="it is too large for metadata") for name in large)]
        parts = {name: part for name, part in parts.items() if name not in large}
        parts |= known_flags({name: (name, part) for name, part in parts.items()}, parts, facts, are_fields=False)
        values = {name: as_metadata(part) for name, part in parts.items()}
        return replace(self, values={**self.values, **values}, facts=tuple(facts))

    def described_as(self, source: str) -> Table:
        return replace(self, description=f"{source} of {counted(self.rows, 'row')}")

    def with_used(self, *paths: KeyPath) -> Table:
        """The table with these paths of the file accounted for, so that they are not kept as metadata too."""
        return replace(self, used=self.used | set(paths))

    def with_fact(self, kind: str, **data: Any) -> Table:
        return replace(self, facts=(*self.facts, fact(kind, **data)))


def _parts_under(path: str, slot: Slot) -> dict[str, Column]:
    if path in slot.parts:
        return {"": slot.parts[path]}
    if role_of(name := path[1:]) != "costs":
        return {}
    return {key.removesuffix(f"/{name}"): part for key, part in slot.parts.items() if key.split("/")[2:] == [name]}


def holds_infos(slot: Slot) -> bool:
    """Whether a slot is called so, or has no name and holds a dict, or a list of them."""
    is_dict = any(not key.isdigit() for suffix in slot.parts for key in suffix.split("/")[1:3])
    return is_dict if slot.label[:1].isdigit() else bare_name(slot.label) in INFO_NAMES


def extra_name(slot: Slot) -> str:
    """What a column without a role is stored as, unless that name is taken."""
    if not slot.label[:1].isdigit():
        return "infos" if bare_name(slot.label) == "info" else safe_name(slot.label)
    is_dict = "" not in slot.parts and not any(suffix.split("/")[1].isdigit() for suffix in slot.parts)
    return "infos" if is_dict else "slot_" + slot.label.replace(":", "_")


def bounds_of(lengths: Sequence[int] | Array) -> Array:
    """The bounds of pieces with these lengths, without the empty ones."""
    return np.unique(np.cumsum([0, *lengths], dtype=np.int64))
