"""Passes over the like items of one pickle's lists, and lifts their values a window at a time."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from replaycli.schema import NUMERIC_KINDS, Array
from replaycli.sources.pickles.dtypes import PickledDtype
from replaycli.sources.pickles.stored import GrowingColumn, gathered
from replaycli.sources.pickles.streaming.forms import Form, fetched_indexes
from replaycli.sources.pickles.streaming.holes import ITEM_MASK, KIND_SHIFT, Kinds, by_kind
from replaycli.sources.pickles.streaming.literals import indexes_in
from replaycli.sources.pickles.streaming.machine import GETS, MEMOIZE, Context, IrregularError, Machine
from replaycli.sources.pickles.streaming.patterns import Items, Pattern
from replaycli.sources.pickles.streaming.scanner import Scanner, Stretch

# What some steps cost, in opcodes that a machine could have run instead.
_BATCH_COST, _FORM_COST, _LIFT_COST = 500, 1000, 200
# Past so many forms of a pattern, its items are taken for episodes or ragged rows, whose arrays have any length.
_MOST_FORMS = 16


class Lifter:
    """`memo` has the values that lie outside the lifted items, and gains those that are fetched from them."""

    def __init__(self, context: Context, kinds: Kinds, scanner: Scanner, memo: dict[int, Any]) -> None:
        self.context, self.kinds, self._scanner, self._memo = context, kinds, scanner, memo
        self.copies: set[int] = set()
        """The ids of the values that were fetched from lifted items, which would not see them changed."""
        self.shared: set[int] = set()
        """The ids of the lists that were fetched, whose place no lifted one can take."""
        self.counts_puts = False
        self._waiting: list[tuple[Stretch, int]] = []
        self._next_item = self._first_item = kinds.items.shape[0]
        # For each item: its base, its position and its pattern's number. Each batch's first base is kept at hand.
        self._bases, self._places = GrowingColumn(kinds.spool, np.int64), GrowingColumn(kinds.spool, np.int64, (2,))
        self._batches: list[tuple[int, int]] = []
        self._deciding: dict[tuple[Pattern, bool], set[int]] = {}
        self._form_counts: Counter[Pattern] = Counter()
        self._forms: dict[tuple[object, ...], Form] = {}
        self._by_kind: dict[int, Form] = {}
        self._unpinned: set[int] = set()

    def add(self, stretch: Stretch, base: int) -> int:
        """Take some items, whose values are lifted later. Returns the first one's number in `Kinds.items`."""
        self._waiting.append((stretch, base))
        self._next_item += stretch.count
        return self._next_item - stretch.count

    def flush(self) -> None:
        """Lift the items that wait, before the scanner leaves their window."""
        if not self._waiting:
            return
        waiting, self._waiting, window = self._waiting, [], self._scanner.window
        starts, numbers, bases = self._scanner.items_in(*zip(*waiting, strict=True))
        self._scanner.spend(_BATCH_COST)
        self._batches.append((int(bases[0]), self._bases.shape[0]))
        self._bases.append(bases)
        self._places.append(np.stack([window.positions_of(starts), numbers], axis=1))
        pointers, found = np.empty(len(starts), np.int64), []
        for number, places in by_kind(numbers << KIND_SHIFT):
            pattern, rows = self._scanner.patterns[number], np.arange(len(starts))[places]
            items = pattern.locate(window, starts[places])
            self._check(pattern, items, bases[places])
            for form, own in self._forms_of(pattern, items, bases[places]):
                pointers[rows[own]] = form.numbered(len(rows[own]))
                found.append((form, items[own], bases[places][own]))
        self.kinds.items.append(pointers)
        for form, items, own_bases in found:
            self._scanner.spend(_LIFT_COST)
            form.lift(items, own_bases)

    def _check(self, pattern: Pattern, items: Items, bases: Array) -> None:
        """That puts are numbered in order, and that what was taken for a frame stood between two opcodes."""
        ordinals = [ordinal for ordinal, number in enumerate(pattern.puts) if pattern.codes[number] != MEMOIZE]
        self.counts_puts |= len(ordinals) < len(pattern.puts)
        for ordinal in ordinals:
            if (indexes_in(items, pattern.puts[ordinal]) != bases + ordinal).any():
                raise IrregularError
        cuts = np.array(items.window.cuts, np.int64)
        before = np.searchsorted(items.places(0), cuts, "right") - 1
        cuts, places = cuts[before >= 0], items[before[before >= 0]].places(slice(None))
        if ((cuts < items.window.arguments(places[-1])[2]) & (places != cuts).all(axis=0)).any():
            raise IrregularError

    def _forms_of(self, pattern: Pattern, items: Items, bases: Array) -> list[tuple[Form, Array | slice]]:
        """Each form among some items, with the rows that have it."""
        ragged = self._form_counts[pattern] > _MOST_FORMS
        deciding, found = self._deciding.setdefault((pattern, ragged), set()), []
        for key, rows in self._groups(pattern, sorted(deciding), items, bases):
            if (key := (*key, ragged)) not in self._forms:
                self._scanner.spend(_FORM_COST + 4 * len(pattern.codes))
                position = items.window.position_of(int(items.places(0)[rows][0]))
                form = Form(self, pattern, position, int(bases[rows][0]), ragged=ragged)
                self._form_counts[pattern] += 1
                if not form.deciding <= deciding or self._form_counts[pattern] == _MOST_FORMS + 1:
                    deciding |= form.deciding
                    return self._forms_of(pattern, items, bases)
                self._forms[key] = self._by_kind[form.kind] = form
            found.append((self._forms[key], rows))
        return found

    def _groups(
        self, pattern: Pattern, deciding: list[int], items: Items, bases: Array
    ) -> Iterator[tuple[tuple[object, ...], Array | slice]]:
        """The rows that agree in some opcodes, with a key that is the same in any window."""
        columns: dict[int, tuple[list[object], Array | None]] = {}
        for number in deciding:
            if pattern.codes[number] in GETS:
                columns[number] = self._meanings(pattern, number, items, bases)
            elif pattern.varies(number):
                columns[number] = _spellings(items, number)
        groups = np.zeros(len(items), np.int64)
        for meanings, codes in columns.values():
            if codes is not None:
                groups = np.unique(groups * len(meanings) + codes, return_inverse=True)[1]
        for _, rows in by_kind(groups << KIND_SHIFT):
            row = 0 if isinstance(rows, slice) else rows[0]
            own = (
                (number, meanings[0 if codes is None else codes[row]]) for number, (meanings, codes) in columns.items()
            )
            yield (pattern, *own), rows

    def _meanings(self, pattern: Pattern, number: int, items: Items, bases: Array) -> tuple[list[object], Array | None]:
        """What a deciding fetch gives, as `_factorized`. Equal keys and dtypes may be many objects."""
        if not pattern.varies(number) and (index := pattern.index_at(number)) < bases[0]:
            return [_meaning(self.fetch(index))], None
        indexes = fetched_indexes(items, number, bases)
        distinct, codes = np.unique(np.where(indexes < bases, indexes, bases - indexes - 1), return_inverse=True)
        meanings, merged = _factorized(one if one < 0 else _meaning(self.fetch(one)) for one in distinct.tolist())
        return meanings, None if merged is None else merged[codes]

    def _holders(self, indexes: Array) -> tuple[Array, Array]:
        """For each memo index: the last item that starts at or before it, and how far before. That is -1 for none."""
        bounds = [*(row for _, row in self._batches), self._bases.shape[0]]
        batches = np.searchsorted([base for base, _ in self._batches], indexes, "right") - 1
        rows, ordinals = np.zeros(len(indexes), np.int64), np.full(len(indexes), -1)
        for batch, own in by_kind(batches << KIND_SHIFT):
            if batch >= 0:
                bases = self._bases[bounds[batch] : bounds[batch + 1]]
                found = np.searchsorted(bases, indexes[own], "right") - 1
                rows[own], ordinals[own] = bounds[batch] + found, indexes[own] - bases[found]
        return rows, ordinals

    def fetch(self, index: int) -> Any:
        """The value that was put under an index. That of a lifted item is made from the file again."""
        if index not in self._memo:
            self.flush()
            (row,), (ordinal,) = (one.tolist() for one in self._holders(np.array([index])))
            if ordinal < 0:
                raise IrregularError
            position, number = self._places[row : row + 1][0].tolist()
            pattern = self._scanner.patterns[number]
            span = pattern.put_spans[ordinal]
            self._scanner.spend(_LIFT_COST + span.last)
            machine = Machine(self.context, index - ordinal + bisect_left(pattern.puts, span.first), self.fetch)
            for code, argument, _ in islice(self.context.reader.opcodes(position), span.first, span.last + 1):
                machine.step(code, argument)
            self._memo[index] = value = machine.stack[-1]
            self.copies.add(id(value))
            self._unpinned.add(index)
        if isinstance(value := self._memo[index], list | deque):
            self.shared.add(id(value))
        return value

    def fetch_to_keep(self, index: int) -> Any:
        """`fetch`, for a value that is kept. If it may be a row, its lifted item will give this very object."""
        value = self.fetch(index)
        if index in self._unpinned and isinstance(value, dict | tuple):
            self._unpinned.remove(index)
            self.kinds.pinned[int(self.pointers_to(np.array([index]))[0])] = value
        return value

    def pointers_to(self, indexes: Array) -> Array:
        """Pointers to the values that were put under some indexes."""
        rows, ordinals = self._holders(indexes)
        holders, pointers = gathered(self.kinds.items, self._first_item + rows), np.full(len(indexes), -1)
        for kind, own in by_kind(holders):
            form, places = self._by_kind[kind], np.arange(len(indexes))[own]
            places = places[(ordinals[own] >= 0) & (ordinals[own] < len(form.put_kinds))]
            if len(places):
                pointers[places] = form.put_kinds[ordinals[places]] << KIND_SHIFT | holders[places] & ITEM_MASK
        self.kinds.shared.update(kind for kind, _ in by_kind(pointers[pointers >= 0]))
        distinct, codes = np.unique(indexes[pointers < 0], return_inverse=True)
        self._scanner.spend(2 * len(distinct))
        pointers[pointers < 0] = np.array(
            [self.kinds.pointer_to(self.fetch(one)) for one in distinct.tolist()], np.int64
        )[codes]
        return pointers


def _spellings(items: Items, number: int) -> tuple[list[object], Array | None]:
    """An opcode with its argument, as `_factorized`."""
    places, (_, stops) = items.places(number), items.bounds(number)
    if (stops - places).max() >= 8:
        return _factorized(zip(items.codes(number).tolist(), items.arguments(number), strict=True))
    # A word with a bit set just after them, since a line may end in zeros.
    ends = np.uint64(1) << (8 * (stops - places)).astype(np.uint64)
    distinct, codes = np.unique(items.window.words[places] & (ends - np.uint64(1)) | ends, return_inverse=True)
    return distinct.tolist(), codes if len(distinct) > 1 else None


def _meaning(value: Any) -> object:
    if isinstance(value, PickledDtype) and value.resolved.kind in NUMERIC_KINDS:
        return PickledDtype, value.resolved.str
    return type(value), value if type(value) in (str, bytes) else id(value)


def _factorized(values: Iterable[object]) -> tuple[list[object], Array | None]:
    """The distinct values, and which of them each is, unless there is just one."""
    places: dict[object, int] = {}
    codes = [places.setdefault(value, len(places)) for value in values]
    return list(places), np.array(codes) if len(places) > 1 else None
