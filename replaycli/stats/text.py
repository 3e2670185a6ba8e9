"""Counts the labels of text, and gives each label a bin, in one file or in several whose tables differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from replaycli.errors import InputError
from replaycli.expressions import Expression
from replaycli.labels import Labels, joined_labels, recodings
from replaycli.reporting import Reporter
from replaycli.schema import Array, Field


class LabelCounts:
    """How often each code of a table occurs. The last of `counts` is of the codes that the table lacks."""

    def __init__(self, labels: Labels) -> None:
        self.counts = np.zeros(len(labels) + 1, np.int64)

    def add(self, codes: Array) -> None:
        self.counts += np.bincount(_within(codes.reshape(-1), len(self.counts) - 1), minlength=len(self.counts))

    def merge(self, other: LabelCounts) -> None:
        self.counts += other.counts

    @property
    def is_empty(self) -> bool:
        return not self.counts.any()

    def commonest(self, most: int) -> Array:
        """The codes of at most so many labels that occur, from the commonest down."""
        order = np.argsort(-self.counts[:-1], kind="stable")[:most]
        return order[self.counts[order] > 0]


def shared_table(expressions: Sequence[Expression]) -> Labels | None:
    """One table for what an expression gives in each of several files; None for numbers. Sorted tables stay sorted."""
    tables = [own.field.labels for own in expressions if own.field.labels is not None]
    if not tables:
        return None
    if len(tables) < len(expressions):
        raise InputError(f"{expressions[0].text} is text in some of these files and numbers in others")
    joined = joined_labels(tables)
    return tuple(sorted(joined)) if all(list(table) == sorted(table) for table in tables) else joined


def recoder(field: Field, shared: Labels | None) -> Callable[[Array], Array]:
    """What turns a field's codes into those of a shared table, as `LabelCounts` takes them. Numbers stay."""
    if field.labels is None or shared is None:
        return np.asarray
    (changes,) = recodings([field.labels], shared)
    return partial(_look_up, np.append(np.arange(len(field.labels)) if changes is None else changes, [len(shared)]))


class LabelBins:
    """A bin for each label, in the table's order, centred on 0, 1, 2 and so on. `ticks` has each bin's text.

    Of more than `most` labels, only the commonest that occur get their own, and a last bin takes all other values.
    """

    def __init__(self, labels: Labels, seen: LabelCounts, most: int) -> None:
        own = np.arange(len(labels))
        if len(labels) > most:
            own = seen.commonest(most + 1)
            own = np.sort(own if len(own) <= most else own[: most - 1])
        self._bins = np.full(len(labels) + 1, len(own), np.float64)
        self._bins[own] = np.arange(len(own))
        self.ticks = tuple(labels[code] for code in own)
        self._pooled = int(np.count_nonzero(seen.counts[:-1]) - np.count_nonzero(seen.counts[own]))
        self._unlabelled = int(seen.counts[-1])
        if self._pooled or self._unlabelled:
            rest = f"({self._pooled:,} others)" if self._pooled else "(no label)"
            while rest in self.ticks:
                rest = f"({rest})"
            self.ticks += (rest,)
        self.edges = np.arange(len(self.ticks) + 1) - 0.5

    def place(self, codes: Array) -> Array:
        """The middle of each code's bin."""
        return _look_up(self._bins, codes)

    def reported(self, text: str, reporter: Reporter) -> LabelBins:
        """Itself, once the reporter has heard what the last bin holds. `text` is the axis's expression."""
        if self._pooled:
            own = len(self.ticks) - 1
            reporter.note(
                f"{text} has {own + self._pooled:,} labels, so all but the {own:,} commonest share a bin; "
                "--bins N allows N bins"
            )
        if self._unlabelled:
            reporter.warn(f"{text} has codes without a label, {self._unlabelled:,} in all; they are in the last bin")
        return self


def _look_up(entries: Array, codes: Array) -> Array:
    """Each code's entry. The last entry is for the codes that have no label."""
    return entries.take(_within(codes, len(entries) - 1))


def _within(codes: Array, size: int) -> Array:
    """Codes as indices, with `size` for any that a table of that size lacks."""
    indices = codes.astype(np.intp)
    indices[(indices < 0) | (indices > size)] = size
    return indices
