"""The values that differ between like items, which lie in columns; and the pointers by which any value is found again.

A *kind* is one value of a form's tree, which may hold holes, or else a constant. A *pointer* is a kind, and which of
its form's items is meant.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import Column
from replaycli.sources.files.spool import Spool
from replaycli.sources.pickles.arrays import PickledArray, make_arrays
from replaycli.sources.pickles.dtypes import ArrayLayout, layout_of
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.stored import LARGE_BYTES, GrowingColumn, StoredBytes, gathered, stretches_of
from replaycli.sources.pickles.streaming.literals import NUMBER_TYPES
from replaycli.sources.pickles.streaming.machine import IrregularError

KIND_SHIFT = 40
ITEM_MASK = (1 << KIND_SHIFT) - 1
# Making one value again may take this many objects. More suggests references that multiply.
_MOST_WEIGHT = 1 << 17
_MOST_KINDS = 1 << 22
_BYTES_PER_OBJECT = 64


class Hole:
    """Takes the place of a value in a form's tree."""

    def values(self, items: Array, made: Made) -> list[Any]:
        raise NotImplementedError


Made = dict[int, Any]
"""The values that one reading has made so far, by pointer, so that what the file shares is made once."""


@dataclass(eq=False)
class Constant(Hole):
    """A value that is the same in all items, and must not be looked into."""

    value: Any

    def values(self, items: Array, made: Made) -> list[Any]:
        return [self.value] * len(items)


class Numbers:
    """The numbers of one vector, or one number, of each item."""

    def __init__(self, spool: Spool, width: int) -> None:
        self.values, self.types = GrowingColumn(spool, np.float64, (width,)), GrowingColumn(spool, np.uint8, (width,))
        self.seen: set[int] = set()

    def append(self, values: Array, types: Array) -> None:
        self.values.append(values)
        self.types.append(types)
        self.seen |= {kind for kind in range(int(types.min()), int(types.max()) + 1) if (types == kind).any()}

    def lists(self, items: Array, places: slice) -> list[list[Any]]:
        values = gathered(self.values, items)[:, places]
        if len(self.seen) == 1:
            return values.astype(NUMBER_TYPES[min(self.seen)]).tolist()  # type: ignore[no-any-return]
        objects, types = values.astype(object), gathered(self.types, items)[:, places]
        for kind in self.seen:
            objects[types == kind] = values[types == kind].astype(NUMBER_TYPES[kind]).astype(object)
        return objects.tolist()  # type: ignore[no-any-return]


@dataclass(eq=False)
class NumberHole(Hole):
    numbers: Numbers
    place: int

    def values(self, items: Array, made: Made) -> list[Any]:
        return [number for (number,) in self.numbers.lists(items, slice(self.place, self.place + 1))]


@dataclass(eq=False)
class ArrayHole(Hole):
    """`column` has each array's bytes, or if they are left in a `source`, their offset."""

    layout: ArrayLayout
    column: GrowingColumn
    source: Column | None = None

    def rows(self, items: Array) -> Array:
        found = gathered(self.column, items)
        data = found if self.source is None else gathered(self.source, found, self.layout.length)
        return data.view(self.layout.dtype).reshape(len(items), *self.layout.shape)

    def values(self, items: Array, made: Made) -> list[Any]:
        found, size = gathered(self.column, items), self.layout.length
        if self.source is not None:
            return make_arrays(self.layout, [StoredBytes(self.source, offset, size) for offset in found.tolist()])
        return make_arrays(self.layout, np.ascontiguousarray(found).view(f"V{size}")[:, 0].tolist())


@dataclass(eq=False)
class RaggedHole(Hole):
    """Arrays that are as `layout` but for their first axis. `column` has each one's offset in `source`, and length."""

    layout: ArrayLayout
    column: GrowingColumn
    source: Column

    @property
    def row_bytes(self) -> int:
        return self.layout.length // self.layout.shape[0]

    def rows(self, items: Array) -> Array:
        """Those of all the arrays, end to end."""
        offsets, lengths = gathered(self.column, items).T
        data = b"".join(stretches_of(self.source, offsets, lengths * self.row_bytes))
        return np.frombuffer(data, self.layout.dtype).reshape(-1, *self.layout.shape[1:])

    def lengths(self, items: Array) -> Array:
        return gathered(self.column, items)[:, 1]

    def values(self, items: Array, made: Made) -> list[Any]:
        offsets, lengths = gathered(self.column, items).T
        sizes, (_, *inner) = lengths * self.row_bytes, self.layout.shape
        small = map(bytes, stretches_of(self.source, offsets[sizes < LARGE_BYTES], sizes[sizes < LARGE_BYTES]))
        layouts = {one: layout_of(self.layout.dtype, (one, *inner), False) for one in set(lengths.tolist())}
        return [
            PickledArray(layouts[length], next(small) if size < LARGE_BYTES else StoredBytes(self.source, offset, size))
            for offset, length, size in zip(offsets.tolist(), lengths.tolist(), sizes.tolist(), strict=True)
        ]


@dataclass(eq=False)
class AtomHole(Hole):
    """The distinct texts, byte strings or long integers of a file."""

    atoms: list[Any] = field(default_factory=list)
    places: dict[Any, int] = field(default_factory=dict)

    def values(self, items: Array, made: Made) -> list[Any]:
        return list(map(self.atoms.__getitem__, items.tolist()))


@dataclass(eq=False)
class PointerHole(Hole):
    """A value that lies elsewhere, such as a state that was the previous row's next state."""

    kinds: Kinds
    column: GrowingColumn
    targets: set[int] = field(default_factory=set)

    def append(self, pointers: Array) -> None:
        self.column.append(pointers)
        self.targets.update(kind for kind, _ in by_kind(pointers))

    def values(self, items: Array, made: Made) -> list[Any]:
        return self.kinds.values_at(gathered(self.column, items), made)


def kinds_of(pointers: Array) -> Array | int:
    """The kind of each, or just one where all have it, as is usual."""
    if len(pointers) and (first := int(pointers.min()) >> KIND_SHIFT) == int(pointers.max()) >> KIND_SHIFT:
        return first
    return pointers >> KIND_SHIFT


def by_kind(pointers: Array) -> list[tuple[int, Array | slice]]:
    """Each kind among some pointers, with the places of those that have it."""
    if isinstance(kinds := kinds_of(pointers), int):
        return [(kinds, slice(None))]
    if not len(kinds):
        return []
    order = np.argsort(kinds, kind="stable")
    return [(int(kinds[own[0]]), own) for own in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)]


def vector_of(value: Any) -> Numbers | None:
    """The numbers of a list or a tuple that holds nothing else."""
    if type(value) in (list, tuple) and value and isinstance(first := value[0], NumberHole):
        return first.numbers if first.numbers.values.shape[1] == len(value) else None
    return None


def members_of(value: Any) -> list[Any]:
    """What a container of a form's tree holds."""
    if isinstance(value, Instance):
        return [value.args, value.state, value.items, value.entries]
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | deque) else ())


def rebuilt(container: Any, members: Sequence[Any]) -> Any:
    """A container like this one, with other members. Anything else comes back as it is."""
    if isinstance(container, list | tuple):
        return type(container)(members)
    if isinstance(container, dict):
        return type(container)(zip(container, members, strict=True))
    if isinstance(container, deque):
        return type(container)(members, container.maxlen)
    return container.with_contents(*members) if isinstance(container, Instance) else container


class Kinds:
    """The kinds of all the pickles of one source, so that their lists can be joined."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.items = GrowingColumn(spool, np.int64)
        """A pointer to each item that was lifted, in the order of the files."""
        self.trees: list[Any] = []
        """By kind. A constant is in a `Constant`."""
        self.shared: set[int] = set()
        """The kinds of which some value is fetched again."""
        self.pinned: Made = {}
        """The values that are also held outside their items."""
        self._numbers: dict[int, int] = {}
        self._constants: dict[int, Constant] = {}
        self._atoms: dict[type, AtomHole] = {}
        self._pools: dict[ArrayLayout, ArrayHole] = {}
        self._weights: dict[int, int | None] = {}

    def kind_of(self, tree: Any) -> int:
        if (kind := self._numbers.setdefault(id(tree), len(self.trees))) == len(self.trees):
            self.trees.append(tree)
        if kind > _MOST_KINDS:
            raise IrregularError
        return kind

    def pointer_to(self, value: Any) -> int:
        """A pointer to a value that is at hand."""
        if type(value) in (str, bytes):
            return int(self.atoms([value])[0])
        if id(value) not in self._constants:
            self._constants[id(value)] = Constant(value)
        return self.kind_of(self._constants[id(value)]) << KIND_SHIFT

    def atoms(self, values: list[Any]) -> Array:
        """Pointers to texts, byte strings or integers of one type."""
        hole = self._atoms.setdefault(type(values[0]), AtomHole())
        # Integers can be chosen to collide in a dict.
        keys = values if type(values[0]) is not int else list(map(hex, values))
        for key, value in dict(zip(keys, values, strict=True)).items():
            if hole.places.setdefault(key, len(hole.atoms)) == len(hole.atoms):
                hole.atoms.append(value)
        return np.fromiter(map(hole.places.__getitem__, keys), np.int64) | self.kind_of(hole) << KIND_SHIFT

    def pooled(self, layout: ArrayLayout, data: list[bytes]) -> Array:
        """Pointers to arrays with these bytes, which are added to the spool."""
        if layout not in self._pools:
            self._pools[layout] = ArrayHole(layout, GrowingColumn(self.spool, np.uint8, (layout.length,)))
        first = (hole := self._pools[layout]).column.shape[0]
        hole.column.append(np.frombuffer(b"".join(data), np.uint8).reshape(len(data), -1))
        return np.arange(first, first + len(data)) | self.kind_of(hole) << KIND_SHIFT

    def resolved(self, pointers: Array) -> Array:
        """The pointers, with those to pointers followed."""
        for kind, places in by_kind(pointers):
            if isinstance(hole := self.trees[kind], PointerHole):
                pointers = pointers.copy()
                pointers[places] = self.resolved(gathered(hole.column, pointers[places] & ITEM_MASK))
        return pointers

    def values_at(self, pointers: Array, made: Made) -> list[Any]:
        """The values themselves, as the plain path would have loaded them."""
        wanted = pointers.tolist()
        if self.pinned:
            made.update((pointer, self.pinned[pointer]) for pointer in wanted if pointer in self.pinned)
        if new := [pointer for pointer in dict.fromkeys(wanted) if pointer not in made]:
            for kind, places in by_kind(pointers := np.array(new)):
                own = pointers[places]
                made.update(zip(own.tolist(), self._values(self.trees[kind], own & ITEM_MASK, made), strict=True))
        return list(map(made.__getitem__, wanted))

    def _values(self, tree: Any, items: Array, made: Made) -> list[Any]:
        if isinstance(tree, Hole):
            return tree.values(items, made)
        if numbers := vector_of(tree):
            return list(map(type(tree), numbers.lists(items, slice(None))))
        if not (columns := [self._member(member, items, made) for member in members_of(tree)]):
            return [rebuilt(tree, ())] * len(items)
        rows = zip(*columns, strict=True)
        return list(rows if type(tree) is tuple else map(partial(rebuilt, tree), rows))

    def _member(self, tree: Any, items: Array, made: Made) -> list[Any]:
        if isinstance(tree, dict | tuple) and tree and (kind := self.kind_of(tree)) in self.shared:
            return self.values_at(items | kind << KIND_SHIFT, made)
        return self._values(tree, items, made)

    def check_weights(self, first: int) -> None:
        """Weigh the kinds from `first` on afresh, since their holes have gained items."""
        for kind in range(first, len(self.trees)):
            self._weights.pop(kind, None)
        for kind in range(first, len(self.trees)):
            self.weight_of(kind)

    def weight_of(self, kind: int) -> int:
        """About how many objects a value of a kind takes. Raises IrregularError for one that leads back to its like."""
        if kind not in self._weights:
            self._weights[kind] = None
            self._weights[kind] = self._weight(self.trees[kind])
        if (weight := self._weights[kind]) is None or weight > _MOST_WEIGHT:
            raise IrregularError
        return weight

    def _weight(self, tree: Any) -> int:
        if isinstance(tree, PointerHole):
            return 1 + max(map(self.weight_of, tree.targets), default=0)
        if isinstance(tree, ArrayHole) and tree.source is None:
            return 1 + tree.layout.length // _BYTES_PER_OBJECT
        if isinstance(tree, RaggedHole):
            return 1 + LARGE_BYTES // _BYTES_PER_OBJECT
        return 1 + sum(map(self._weight, members_of(tree)))
