"""Columns from lifted lists of numbers or arrays. They read a few rows at a time, and make no object for a row."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replaycli.dtypes import common_dtype
from replaycli.schema import NUMERIC_KINDS, Array
from replaycli.sources.columns import Column, annotate, slices
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.lazy_frames import frame_axis, joined_frames, members_of_stack
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.stored import gathered
from replaycli.sources.pickles.streaming.holes import (
    ITEM_MASK,
    ArrayHole,
    Constant,
    NumberHole,
    Numbers,
    PointerHole,
    RaggedHole,
    by_kind,
    vector_of,
)
from replaycli.sources.pickles.streaming.lists import LiftedList, Subset
from replaycli.sources.pickles.streaming.literals import NUMBER_TYPES


class _Leaf(NamedTuple):
    """The values of one kind."""

    shape: tuple[int, ...]
    read: Callable[[Array], Array]
    dtype: np.dtype[Any] | None = None
    """None for Python's numbers, which `read` gives as floats."""
    numbers: tuple[Numbers, slice] | None = None


class _Series:
    def __init__(
        self, values: LiftedList, leaves: dict[int, _Leaf], dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> None:
        self._values, self._leaves = values, leaves
        self.dtype, self.shape = dtype, (len(values), *shape)

    def __getitem__(self, rows: slice, /) -> Array:
        pointers = self._values.pointers(np.arange(*rows.indices(self.shape[0])))
        return _read(self._leaves, self.dtype, self.shape[1:], pointers)


def _read(leaves: dict[int, _Leaf], dtype: np.dtype[Any], shape: tuple[int, ...], pointers: Array) -> Array:
    found = np.empty((len(pointers), *shape), dtype)
    for kind, places in by_kind(pointers):
        own = leaves[kind].read(pointers[places] & ITEM_MASK).reshape(-1, *shape)
        if len(own) == len(found):
            return own.astype(dtype, copy=False)
        found[places] = own
    return found


def numeric_column(values: LiftedList) -> tuple[Column, bool] | None:
    """The values as `numpy.array` would stack them, and whether none is a bare number; or None if they don't stack.

    Shapes may differ in axes of length 1, and the commonest is taken.
    """
    found = dict(zip(values.counts, map(_leaf, values.examples), strict=True))
    leaves = {kind: leaf for kind, leaf in found.items() if leaf}
    if len(leaves) < len(found) or len({tuple(n for n in leaf.shape if n != 1) for leaf in leaves.values()}) > 1:
        return None
    shapes: Counter[tuple[int, ...]] = Counter()
    for kind, count in values.counts.items():
        shapes[leaves[kind].shape] += count
    shape, dtypes = shapes.most_common(1)[0][0], _dtypes(values, leaves)

    def values_of(dtype: np.dtype[Any]) -> Any:
        for pointers in values.blocks():
            for kind, places in by_kind(pointers):
                if (leaf := leaves[kind]).dtype is None or leaf.dtype == dtype:
                    yield _of_type(leaf, pointers[places] & ITEM_MASK, dtype)

    is_alike = len(dtypes) == len(shapes) == 1
    dtype, rounds = (dtypes[0], False) if is_alike else common_dtype(dtypes, values_of)
    return annotate(_Series(values, leaves, dtype, shape), rounded=rounds), () not in shapes


def _of_type(leaf: _Leaf, items: Array, dtype: np.dtype[Any]) -> Array:
    if leaf.numbers is None:
        return leaf.read(items)
    numbers, places = leaf.numbers
    kinds = [kind for kind in numbers.seen if np.dtype(NUMBER_TYPES[kind]) == dtype]
    return leaf.read(items)[np.isin(gathered(numbers.types, items)[:, places], kinds)].astype(dtype)


def _dtypes(values: LiftedList, leaves: dict[int, _Leaf]) -> list[np.dtype[Any]]:
    """A form's numbers may be of several types, and serve several lists, so only this one's rows can tell."""
    mixed = {kind: leaf.numbers for kind, leaf in leaves.items() if leaf.numbers and len(leaf.numbers[0].seen) > 1}
    seen = {min(leaf.numbers[0].seen) for kind, leaf in leaves.items() if leaf.numbers and kind not in mixed}
    for pointers in values.blocks() if mixed else ():
        for kind, own in by_kind(pointers):
            if kind in mixed:
                numbers, places = mixed[kind]
                types = gathered(numbers.types, pointers[own] & ITEM_MASK)[:, places]
                seen |= {one for one in numbers.seen - seen if (types == one).any()}
    dtypes = [leaf.dtype for leaf in leaves.values() if leaf.dtype is not None]
    return list(dict.fromkeys([*dtypes, *(np.dtype(NUMBER_TYPES[kind]) for kind in sorted(seen))]))


def _leaf(example: Any) -> _Leaf | None:
    if isinstance(example, ArrayHole):
        return _Leaf(example.layout.shape, example.rows, example.layout.dtype)
    if isinstance(example, Instance) and example.name == "LazyFrames":
        return _frame_stacks(example)
    if isinstance(example, NumberHole):
        return _numbers((), example.numbers, slice(example.place, example.place + 1))
    if numbers := vector_of(example):
        return _numbers((len(example),), numbers, slice(None))
    if isinstance(example, PickledArray) and example.dtype.kind in NUMERIC_KINDS and example.layout.length:
        return _Leaf(example.shape, lambda _: example.to_array(), example.dtype)
    members = example if type(example) in (list, tuple) and example else [example]
    if all(type(one) in (bool, float) or (type(one) is int and abs(one) < 2**53) for one in members):
        return _Leaf(np.shape(example), lambda _: np.array(example), np.array(example).dtype)
    return None


def _frame_stacks(example: Instance) -> _Leaf | None:
    """LazyFrames that are not compressed, and whose settings are the same in all rows."""
    members = members_of_stack(example) if all(type(key) is str for key in example.attributes) else {}
    if members.get("out") is not None:
        return _arrays(members["out"])
    if type(members.get("frames")) is not list or _only_value(members.get("lz4_compress", False)) is not False:
        return None
    frames = [leaf for frame in members["frames"] if (leaf := _arrays(frame))]
    if len(frames) < len(members["frames"]) or len({(leaf.shape, leaf.dtype) for leaf in frames}) != 1:
        return None
    shape, axis = frames[0].shape, _only_value(frame_axis(example, frames[0].shape))
    if axis is not None and not (type(axis) is int and -len(shape) <= axis < len(shape)):
        return None

    def read(items: Array) -> Array:
        return joined_frames([np.broadcast_to(leaf.read(items), (len(items), *shape)) for leaf in frames], axis)

    return _Leaf(joined_frames([np.empty((0, *shape))] * len(frames), axis).shape[1:], read, frames[0].dtype)


def _arrays(member: Any) -> _Leaf | None:
    """A member of an example, if it is an array of one dtype and shape in all rows."""
    if not isinstance(member, PointerHole):
        member = member.value if isinstance(member, Constant) else member
        return _leaf(member) if isinstance(member, ArrayHole | PickledArray) else None
    leaves = {kind: leaf for kind in member.targets if (leaf := _arrays(member.kinds.trees[kind]))}
    if len(leaves) < len(member.targets) or len(layouts := {(leaf.shape, leaf.dtype) for leaf in leaves.values()}) != 1:
        return None
    ((shape, dtype),) = layouts
    return _Leaf(shape, lambda items: _read(leaves, np.dtype(dtype), shape, gathered(member.column, items)), dtype)


def _only_value(member: Any) -> Any:
    """A member of an example as a number, if it is the same one in all rows."""
    if not isinstance(member, NumberHole) or len(member.numbers.seen) > 1:
        return member
    values = {value for _, rows in slices(member.numbers.values) for value in (rows.min(), rows.max())}
    return NUMBER_TYPES[min(member.numbers.seen)](values.pop()) if len(values) == 1 else member


def _numbers(shape: tuple[int, ...], numbers: Numbers, places: slice) -> _Leaf:
    return _Leaf(shape, lambda items: gathered(numbers.values, items)[:, places], numbers=(numbers, places))


class JoinedArrays:
    """The arrays of a list, such as one of each episode, end to end."""

    def __init__(self, values: LiftedList, arrays: dict[int, ArrayHole | RaggedHole | PickledArray]) -> None:
        self.values, self._arrays, first = values, arrays, next(iter(arrays.values())).layout
        self.sizes: Array = np.concatenate(list(map(self._lengths, values.blocks())))
        self._bounds = np.append(0, np.cumsum(self.sizes))
        self.dtype, self.shape = np.result_type(first.dtype), (int(self._bounds[-1]), *first.shape[1:])

    @classmethod
    def of(cls, values: LiftedList) -> "JoinedArrays | None":
        """None unless all are plain arrays of numbers, alike but for their lengths."""
        arrays = dict(zip(values.counts, values.examples, strict=True))
        if not all(type(one) in (ArrayHole, RaggedHole, PickledArray) and one.layout.shape for one in arrays.values()):
            return None
        (dtype, row_shape), *others = {(one.layout.dtype, one.layout.shape[1:]) for one in arrays.values()}
        return None if others or dtype.kind not in NUMERIC_KINDS or 0 in row_shape else cls(values, arrays)

    def _lengths(self, pointers: Array) -> Array:
        found = np.empty(len(pointers), np.int64)
        for kind, own in by_kind(pointers):
            array = self._arrays[kind]
            found[own] = (
                array.lengths(pointers[own] & ITEM_MASK) if type(array) is RaggedHole else array.layout.shape[0]
            )
        return found

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        items = np.arange(self._bounds.searchsorted(start, "right") - 1, self._bounds.searchsorted(stop))
        pointers = self.values.pointers(items)
        for kind, own in by_kind(pointers):
            array, firsts, sizes = self._arrays[kind], self._bounds[items[own]] - start, self.sizes[items[own]]
            if isinstance(array, PickledArray):  # which was not lifted, and may be of any size
                for first in firsts.tolist():
                    found[max(first, 0) : first + sizes[0]] = array.to_column()[max(-first, 0) : len(found) - first]
                continue
            places = np.arange(sizes.sum()) + np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes)
            inside = slice(*places.searchsorted([0, len(found)]))
            found[places[inside]] = array.rows(pointers[own] & ITEM_MASK).reshape(-1, *self.shape[1:])[inside]
        return found


class Scattered:
    """A column's rows in the places of a subset, with zeros between them."""

    def __init__(self, column: Column, subset: Subset) -> None:
        self._column, self._subset = column, subset
        self.dtype, self.shape = column.dtype, (len(subset.flags), *column.shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        flags, first = self._subset.flags[start:stop], self._subset.before(start)
        found = np.zeros((len(flags), *self.shape[1:]), self.dtype)
        found[flags] = self._column[first : first + np.count_nonzero(flags)]
        return found
