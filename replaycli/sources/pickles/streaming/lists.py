"""Lists whose items lie in columns. They give their items as any list does, or their parts as further such lists."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import Column
from replaycli.sources.pickles.stored import StoredList, gathered
from replaycli.sources.pickles.streaming.holes import (
    ITEM_MASK,
    KIND_SHIFT,
    Constant,
    Kinds,
    Made,
    NumberHole,
    PointerHole,
    by_kind,
    kinds_of,
)

_BLOCK_ROWS = 1 << 16
_OBJECTS_AT_ONCE = 1 << 15
# Stretches count lifted items from 0, and pointers to constants from here.
_CONSTANTS = 1 << 62


class LiftedList(StoredList):
    """`pointers` gives one for each of some row numbers, and none that points to a pointer."""

    def __init__(self, kinds: Kinds, size: int, pointers: Callable[[Array], Array]) -> None:
        self.kinds, self._size, self.pointers = kinds, size, pointers

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, rows: Any) -> Any:
        chosen = range(self._size)[rows]
        if isinstance(chosen, int):
            return self.take(np.array([chosen]))[0]
        return self.take(np.arange(chosen.start, chosen.stop, chosen.step))

    def __iter__(self) -> Iterator[Any]:
        # Many loops end at their first item.
        start, size = 0, 16
        while start < self._size:
            pointers = self.pointers(np.arange(start, min(start + size, self._size)))
            yield from self.kinds.values_at(pointers, {})
            heaviest = max(self.kinds.weight_of(kind) for kind, _ in by_kind(pointers))
            start, size = start + size, min(16 * size, 1 + _OBJECTS_AT_ONCE // heaviest)

    def take(self, rows: Array) -> list[Any]:
        return self.kinds.values_at(self.pointers(rows), {})

    def blocks(self) -> Iterator[Array]:
        """All its pointers, some at a time."""
        for start in range(0, self._size, _BLOCK_ROWS):
            yield self.pointers(np.arange(start, min(start + _BLOCK_ROWS, self._size)))

    @cached_property
    def counts(self) -> dict[int, int]:
        """How many items there are of each kind, in order of appearance."""
        counts: Counter[int] = Counter()
        for pointers in self.blocks():
            groups = sorted(by_kind(pointers), key=lambda group: 0 if isinstance(group[1], slice) else group[1][0])
            counts.update({kind: len(pointers[places]) for kind, places in groups})
        return counts

    @property
    def examples(self) -> list[Any]:
        """A value of each kind, in the order of `counts`. It may be a `Hole`, or hold some."""
        return [_example(self.kinds.trees[kind]) for kind in self.counts]

    def flags(self, test: Callable[[Any], bool]) -> Array:
        """Which items pass a test that looks no deeper than an example shows, but for the value of a bare number."""
        trees = {kind: self.kinds.trees[kind] for kind in self.counts}
        passed = {kind: test(_example(tree)) for kind, tree in trees.items() if not isinstance(tree, NumberHole)}
        if len(passed) == len(trees) and len(set(passed.values())) == 1:
            return np.full(self._size, next(iter(passed.values())))
        found = [np.empty(0, bool)]
        for pointers in self.blocks():
            found.append(np.empty(len(pointers), bool))
            for kind, places in by_kind(pointers):
                values = () if kind in passed else self.kinds.values_at(pointers[places], {})
                found[-1][places] = passed[kind] if kind in passed else list(map(test, values))
        return np.concatenate(found)

    def parts(self, pick: Callable[[Any], Any]) -> LiftedList:
        """A part of each item, which `pick` takes from an example without looking at any hole."""
        return self.flattened(lambda example: [pick(example)], 1)

    def flattened(self, pick: Callable[[Any], Iterable[Any]], width: int) -> LiftedList:
        """As `parts`, with `width` parts of each item, one after another."""
        kinds, own = self.kinds, np.array(sorted(self.counts))
        parts = [
            [_pointer(kinds, tree, part) for part in pick(_example(tree))] for tree in map(kinds.trees.__getitem__, own)
        ]
        heads, masks = np.array(parts, np.int64).reshape(len(own), width, 2).transpose(2, 0, 1)
        if width == 1 and (heads[:, 0] == own << KIND_SHIFT).all():
            return self
        is_direct = not any(isinstance(kinds.trees[head >> KIND_SHIFT], PointerHole) for head in heads.flat)

        def pointers(rows: Array) -> Array:
            outer, places = (rows, 0) if width == 1 else np.divmod(rows, width)
            found = self.pointers(outer)
            at = np.searchsorted(own, kinds_of(found)), places
            found = heads[at] | (found & masks[at])
            return found if is_direct else kinds.resolved(found)

        inner = LiftedList(kinds, self._size * width, pointers)
        if is_direct:
            inner.counts = counts = Counter[int]()
            for kind, count in self.counts.items():
                for head in heads[np.searchsorted(own, kind)].tolist():
                    counts[head >> KIND_SHIFT] += count
        return inner

    def distinct(self, most: int) -> tuple[list[Any], Column] | None:
        """Its distinct objects in order of appearance, and a column that says which each item is. None past `most`."""
        found: dict[int, None] = {}
        for pointers in self.blocks():
            found |= dict.fromkeys(pointers[np.sort(np.unique(pointers, return_index=True)[1])].tolist())
            if len(found) > most:
                return None
        distinct = np.array(list(found))
        return self.kinds.values_at(distinct, {}), _Places(self, distinct)

    def where(self, flags: Array) -> LiftedList:
        subset = Subset(flags)
        return LiftedList(self.kinds, len(subset), lambda rows: self.pointers(subset.rows_of(rows)))


class _Places:
    """Where each item of a list is among some pointers."""

    def __init__(self, values: LiftedList, pointers: Array) -> None:
        self._values, self._order, self._sorted = values, np.argsort(pointers), np.sort(pointers)
        self.dtype, self.shape = self._order.dtype, (len(values),)

    def __getitem__(self, rows: slice, /) -> Array:
        return self._order[
            np.searchsorted(self._sorted, self._values.pointers(np.arange(*rows.indices(self.shape[0]))))
        ]


def _example(tree: Any) -> Any:
    return tree.value if isinstance(tree, Constant) else tree


def _pointer(kinds: Kinds, tree: Any, part: Any) -> tuple[int, int]:
    """The pointer to a part of an example, without its item; and the mask of the item's number, if that matters."""
    if isinstance(tree, Constant) or isinstance(part, Constant) or part is None:
        return kinds.pointer_to(_example(part)), 0
    return kinds.kind_of(part) << KIND_SHIFT, ITEM_MASK


class Subset:
    """The rows that have a flag, numbered without a number for each."""

    def __init__(self, flags: Array) -> None:
        self.flags = flags
        counts = [np.count_nonzero(flags[start : start + _BLOCK_ROWS]) for start in range(0, len(flags), _BLOCK_ROWS)]
        self._before = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, place: int) -> int:
        return int(self.rows_of(np.array([place]))[0])

    def before(self, row: int) -> int:
        """How many of them come before a row."""
        block = row // _BLOCK_ROWS
        return int(self._before[block]) + int(np.count_nonzero(self.flags[block * _BLOCK_ROWS : row]))

    def rows_of(self, places: Array) -> Array:
        blocks, rows = np.searchsorted(self._before, places, "right") - 1, np.empty(len(places), np.int64)
        for block, own in by_kind(blocks << KIND_SHIFT):
            flagged = np.flatnonzero(self.flags[block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS])
            rows[own] = flagged[places[own] - self._before[block]] + block * _BLOCK_ROWS
        return rows


class Stretches(LiftedList):
    """Items as the file has them: stretches of lifted ones, and any others between those."""

    def __init__(self, kinds: Kinds, origin: int = 0) -> None:
        super().__init__(kinds, 0, self._pointers)
        self.origin = origin
        """The position of its first lifted item."""
        self._firsts: list[int] = []
        self._ends: list[int] = []

    def add_stretch(self, first: int, count: int) -> None:
        if not self._firsts or first != self._firsts[-1] + self._size:
            self._firsts.append(first - self._size)  # so that a row's number is added to it
            self._ends.append(0)
        self._ends[-1] = self._size = self._size + count
        vars(self).pop("_table", None)

    def extend(self, values: Iterable[Any]) -> None:
        if isinstance(values, Stretches) and values.kinds is self.kinds:
            for shift, start, stop in zip(values._firsts, [0, *values._ends], values._ends, strict=False):
                self.add_stretch(shift + start, stop - start)
            return
        for value in values:
            self.add_stretch(_CONSTANTS + self.kinds.pointer_to(value), 1)

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        return np.array(self._firsts), np.array(self._ends)

    def _pointers(self, rows: Array) -> Array:
        shifts, ends = self._table
        numbers = rows + shifts[np.searchsorted(ends, rows, "right") if len(ends) > 1 else 0]
        if (is_lifted := numbers < _CONSTANTS).all():
            return self.kinds.resolved(gathered(self.kinds.items, numbers))
        pointers: Array = numbers - _CONSTANTS
        if is_lifted.any():
            pointers[is_lifted] = self.kinds.resolved(gathered(self.kinds.items, numbers[is_lifted]))
        return pointers


class PickledList(Stretches):
    pass


class PickledTuple(Stretches):
    def __getitem__(self, rows: Any) -> Any:
        return tuple(super().__getitem__(rows)) if isinstance(rows, slice) else super().__getitem__(rows)


class PickledDeque(PickledList):
    def __init__(self, kinds: Kinds, origin: int, maxlen: int | None) -> None:
        super().__init__(kinds, origin)
        self.maxlen = maxlen


DEQUES = (deque, PickledDeque)


def heads(lists: Sequence[Any], count: int, length: int) -> list[Any]:
    """The first `length` items of the first `count` lists. What is one object in the file is one object in these."""
    made: Made = {}

    def head(items: Any, size: int) -> Any:
        if not isinstance(items, LiftedList):
            return items[:size] if isinstance(items, list | tuple) else items
        found = items.kinds.values_at(items.pointers(np.arange(min(size, len(items)))), made)
        return tuple(found) if isinstance(items, PickledTuple) else found

    return [items if isinstance(items, DEQUES) else head(items, length) for items in head(lists, count)]


def concatenated(lists: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """The items of several sequences as one, which stays on disk if some of them are."""
    if len(lists) == 1:
        return lists[0]
    stored = next((one for one in lists if isinstance(one, Stretches)), None)
    whole: Any = [] if stored is None else PickledList(stored.kinds)
    for one in lists:
        whole.extend(one)
    return whole  # type: ignore[no-any-return]
