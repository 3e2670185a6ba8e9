"""Columns whose rows differ in length. They are padded with zeros, and annotated with each row's `lengths`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np

from replaycli.errors import InputError
from replaycli.labels import joined_labels
from replaycli.padding import LENGTH, check_padding, with_width
from replaycli.schema import Array, Field
from replaycli.sources.columns import (
    AnnotatedColumn,
    Column,
    Mapped,
    annotations_of,
    constant,
    described,
    rows_where,
    slices,
    with_nan,
    with_one_table,
)

TWO_AXES = "its values vary in length along more than one axis"
# With two lengths, this few changes between them, or this small a share of the rarer one, look like a fault.
FEW_CHANGES, FEW_ROWS = 4, 0.01
COMPARED_VALUES = 256


def padded(flat: Column, lengths: Array, row_name: Callable[[int], str]) -> Column:
    """Rows that take these many of another column's each. Raises InputError if they can't be padded."""
    if (values := annotations_of(with_nan(flat))).lengths is not None:
        raise InputError(TWO_AXES)
    shape = (*lengths.shape, width := int(lengths.max()), *flat.shape[1:])
    longest = row_name(int(lengths.argmax()) * len(lengths) // lengths.size)
    check_padding(Field(flat.dtype, shape[1:]), len(lengths), width, float(lengths.mean()), longest)
    labels = None if values.labels is None else joined_labels([values.labels, ("",)])
    rows = np.full(shape, 0 if labels is None else labels.index(""), values.dtype)
    rows[np.arange(width) < lengths[..., None]] = values[:]
    return described(values, values=rows, lengths=lengths.astype(LENGTH), labels=labels, absent=None, names=None)


def varying_axis(shapes: Collection[tuple[int, ...]]) -> int | None:
    """The one axis in which some shapes differ, if there is just one."""
    if len(set(map(len, shapes))) > 1:
        return None
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return axes[0] if len(axes) == 1 else None


def ragged_axis(columns: Iterable[Column]) -> int | None:
    """The one axis of their rows along which columns are padded, or differ, if there is just one."""
    return varying_axis({shape for column in columns for shape in (column.shape[1:], open_shape(column))})


def row_lengths(column: Column) -> Column:
    """How long each row of a padded column is."""
    lengths = annotations_of(column).lengths
    assert lengths is not None
    return lengths


def open_shape(column: Column) -> tuple[int, ...]:
    """The shape of a row, with -1 for the axis that is padded."""
    lengths, shape = column.lengths if isinstance(column, AnnotatedColumn) else None, column.shape
    return shape[1:] if lengths is None else (*lengths.shape[1:], -1, *shape[len(lengths.shape) + 1 :])


def with_one_width(columns: Sequence[Column]) -> list[Column]:
    """Columns that have a `ragged_axis`, padded to the longest row of all. Raises InputError if that takes too much."""
    if (axis := ragged_axis(columns)) is None:
        return list(columns)
    lengths = [_lengths_along(column, axis) for column in columns]
    blocks = [(block.max(), block.sum(), block.size) for own in lengths for _, block in slices(own)]
    width, (_, total, count) = max(1, *(int(block[0]) for block in blocks)), np.sum(blocks, axis=0)
    if annotations_of(columns[0]).labels is not None:
        # Text is padded with the empty label, so that must be code 0.
        columns = with_one_table([described(np.zeros(0, LENGTH), labels=("",)), *columns])[1:]
    found = [_with_width(column, own, width) for column, own in zip(columns, lengths, strict=True)]
    check_padding(Field.of(found[0]), sum(column.shape[0] for column in found), width, total / count)
    return found


def may_be_empty(pieces: Collection[Column]) -> bool:
    """Whether a further piece without values is one of empty lists: these are ragged, and lack no row."""
    known = list(map(annotations_of, pieces))
    return any(one.lengths is not None for one in known) and all(one.absent is None for one in known)


def comparable(column: Column) -> list[Column]:
    """A ragged column as its rows' starts and their lengths, which line up with another's whatever the longest is."""
    if (lengths := annotations_of(column).lengths) is None:
        return [column]
    width = max(COMPARED_VALUES * column.shape[len(lengths.shape)] // Field.of(column).size, 1)
    return [_with_width(column, lengths, width), lengths]


def odd_length(column: Column) -> str | None:
    """Which row has an unusual length, if the lengths vary so little that it is likelier to be a fault."""
    if (known := annotations_of(column)).lengths is None:
        return None
    lengths = known.lengths[:].reshape(column.shape[0], -1)
    rows = np.arange(len(lengths))
    if known.absent is not None:
        rows = np.delete(rows, rows_where(known.absent, np.asarray))
    levels, counts = np.unique(lengths := lengths[rows], return_counts=True)
    if len(levels) != 2:
        return None
    odd, usual = levels[np.argsort(counts, kind="stable")]
    if (lengths[1:] != lengths[:-1]).any(axis=1).sum() > FEW_CHANGES and counts.min() > FEW_ROWS * lengths.size:
        return None
    return f"row {rows[(lengths == odd).any(axis=1).argmax()]} has length {odd}, where most have {usual}"


def _lengths_along(column: Column, axis: int) -> Column:
    lengths = annotations_of(column).lengths
    return constant(column.shape[axis + 1], LENGTH, column.shape[: axis + 1]) if lengths is None else lengths


def _with_width(column: Column, lengths: Column, width: int) -> Column:
    values, axis = annotations_of(column).values, len(lengths.shape)
    values = values if values.shape[axis] == width else Mapped(values, partial(with_width, axis=axis, width=width))
    return described(column, values=values, lengths=lengths, names=None)
