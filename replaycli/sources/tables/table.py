"""A buffer's values as columns of equal length, before anything is known about what they mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from replaycli.reporting import Reporter
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, Span, spans_of

NOTHING = "it holds no values"


@dataclass(frozen=True, slots=True)
class Slot:
    """One position of a row, or one named column."""

    label: str
    parts: dict[str, Column] = field(default_factory=dict)
    """Its arrays by suffix: `""` for the only one, `/KEY` for each member of a dict or tuple."""
    after: dict[str, Column] | None = None
    """The values one step later, where the source stores one more of them than it has steps."""
    missing: Array | None = None
    """True in rows that hold None (in `after`, where there is one). The arrays have zeros there."""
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
        return list(self.parts) == [""] and Field.of(self.column).size == 1

    @property
    def column(self) -> Column:
        """Its only array, or the first."""
        return next(iter(self.parts.values()))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Row shapes without axes of length 1, to compare with another slot's."""
        return {key: tuple(size for size in part.shape[1:] if size != 1) for key, part in self.parts.items()}

    @property
    def width(self) -> int:
        return sum(Field.of(part).size for part in self.parts.values())

    def through(self, view: Callable[[Column], Column]) -> Slot:
        """The slot with the same view of each of its arrays."""
        missing = None if self.missing is None else view(self.missing)[:]
        return replace(
            self,
            parts={key: view(part) for key, part in self.parts.items()},
            after=self.after and {key: view(part) for key, part in self.after.items()},
            missing=missing if missing is not None and missing.any() else None,
        )

    def describe(self) -> str:
        if not self.parts:
            return "no numbers"
        if list(self.parts) == [""]:
            return str(Field.of(self.column))
        return "{" + ", ".join(key[1:] for key in self.parts) + "}"


class Pieces(Enum):
    """What the stretches of a table are."""

    STREAMS = auto()
    """Each is one environment's rows in time order, over any number of episodes."""
    EPISODES = auto()
    """Each is one episode."""


@dataclass
class Table:
    """Slots with the same number of rows, and what the file's structure says about those rows."""

    slots: dict[str, Slot]
    bounds: Array
    """Piece k is rows `bounds[k]` to `bounds[k + 1]`."""
    layout: str
    named: bool
    pieces: Pieces = Pieces.STREAMS
    remarks: Reporter = field(default_factory=Reporter)
    settled: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Roles that the structure has already fixed: label to (role, reason)."""
    cursors: dict[str, int] = field(default_factory=dict)
    """Where a full ring may have its oldest row, by the attribute that says so; likeliest first."""
    other_counters: dict[str, int] = field(default_factory=dict)
    """Whole numbers whose names say nothing, of which one may still be the cursor."""
    signal: str | None = None
    """A slot that is above 0 in just the rows that the buffer marks as rare, and so is no flag."""
    may_have_wrapped: bool = False
    """Whether this could be a ring that was saved in slot order."""
    starts_lost: bool | Array = False
    """Whether the pieces, or which of them, may begin in the middle of an episode."""
    numbered: bool = False
    """Whether the slots are format 1's own fields, with the episodes' ids and steps among them."""
    rows_moved: bool = False
    """Whether the buffer dropped or moved rows, so that a break is a gap and not a reset."""
    possible_seams: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """Rows after which older data may follow."""
    values: dict[str, Array] = field(default_factory=dict)
    """What the structure holds that is not per row, for the metadata."""

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])

    @property
    def spans(self) -> list[Span]:
        return list(zip(self.bounds[:-1].tolist(), self.bounds[1:].tolist(), strict=True))

    def view(self, view: Callable[[Column], Column], lengths: Sequence[int] | Array) -> None:
        """Replace every column by a view of it, whose pieces have these lengths."""
        self.slots = {label: slot.through(view) for label, slot in self.slots.items()}
        self.bounds = bounds_of(lengths)

    def rearrange(self, pieces: Sequence[Sequence[Span]]) -> None:
        """Make each piece from the stretches of present rows that are listed for it."""
        spans = [span for piece in pieces for span in piece]
        lengths = [sum(stop - start for start, stop in piece) for piece in pieces]
        self.view(lambda column: spans_of(column, spans), lengths)

    def keep_for_episodes(self, details: Slot) -> None:
        """Keep values of which there is one for each episode, such as seeds."""
        self.values |= {f"episodes{suffix}": part[:] for suffix, part in details.parts.items()}

    def add(self, label: str, column: Column, role: str | None = None, reason: str = "") -> None:
        """Add a column that was found outside the rows."""
        while label in self.slots:
            label += "_"
        self.slots[label] = Slot(label, {"": column})
        if role is not None:
            self.settled[label] = (role, reason)


def called(label: str) -> str:
    """How messages call a slot."""
    return f"slot {label}" if label[:1].isdigit() else label


def bounds_of(lengths: Sequence[int] | Array) -> Array:
    """The bounds of pieces with these lengths, without the empty ones."""
    return np.unique(np.cumsum([0, *lengths], dtype=np.int64))
