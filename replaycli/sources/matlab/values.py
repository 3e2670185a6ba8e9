"""MATLAB's values as both versions of its files give them: None if empty, text, dicts, lists and `Matrix`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import Column
from replaycli.sources.pickles.arrays import check_array_size
from replaycli.sources.pickles.stand_ins import Opaque, opaque

Shape: TypeAlias = tuple[int, ...]

DTYPES = {"double": "f8", "single": "f4", "logical": "?"}
DTYPES |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PREFIX = "MATLAB "


@dataclass(frozen=True, slots=True)
class Matrix:
    """An array of numbers, in memory or on disk. `read` takes a slice for each of MATLAB's axes."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[tuple[slice, ...]], Array]

    @property
    def sizes(self) -> Shape:
        """Its shape without axes of length 1."""
        return tuple(size for size in self.shape if size != 1)

    def arranged(self, moved: int = 0, dtype: Any = None) -> Column:
        """Without axes of length 1, and with the last `moved` of the others in front, the very last first."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1] or [0]
        cut = max(len(axes) - moved, 0)
        return _Arranged(self, [*reversed(axes[cut:]), *axes[:cut]], np.dtype(dtype or self.dtype))


class _Arranged:
    def __init__(self, matrix: Matrix, axes: list[int], dtype: np.dtype[Any]) -> None:
        self._matrix, self._order = matrix, axes + [axis for axis in range(len(matrix.shape)) if axis not in axes]
        self.shape, self.dtype = tuple(matrix.shape[axis] for axis in axes), dtype

    def __getitem__(self, rows: slice, /) -> Array:
        index = tuple(rows if axis == self._order[0] else slice(None) for axis in range(len(self._order)))
        values = self._matrix.read(index).transpose(self._order).astype(self.dtype, "C")
        return values.reshape(len(values), *self.shape[1:])


def matrix_of(flat: Array, shape: Shape, dtype: Any) -> Matrix:
    """From values in MATLAB's order, which a file may hold in a narrower type than their `dtype`."""
    return Matrix(shape, np.dtype(dtype), flat.reshape(shape, order="F").__getitem__)


def sparse_matrix(shape: Shape, rows: Array, starts: Array, values: Array, dtype: Any) -> Matrix:
    """From the row of each value, and the first value of each column."""
    check_array_size(shape, np.dtype(dtype), rows.nbytes + starts.nbytes + values.nbytes)
    counts, count = np.diff(starts.astype(np.int64)), int(starts[-1])
    if starts[0] or (counts < 0).any() or count > min(len(rows), len(values)) or (rows[:count] < 0).any():
        raise ValueError("a sparse matrix has impossible indices")
    dense = np.zeros(shape, dtype)
    dense[rows[:count], np.repeat(np.arange(shape[1]), counts.astype(np.intp))] = values[:count]
    return Matrix(shape, dense.dtype, dense.__getitem__)


def text_of(units: Array, shape: Shape, encoding: str) -> Any:
    """A row of characters as a str, and a matrix as one for each row, without the spaces that pad it."""
    if not units.size:
        return ""
    if len(shape) > 2:
        return unreadable("char array of three axes or more")
    lines = units.reshape((shape[0], -1), order="F").astype(units.dtype.newbyteorder("<"))
    texts = [line.tobytes().decode(encoding, "replace") for line in lines]
    return texts[0] if len(texts) == 1 else [text.rstrip(" \0") for text in texts]


def cells_of(items: list[Any], shape: Shape) -> Any:
    """Items in MATLAB's order as a list, or as a tuple for each row of a matrix. One cell is just its contents."""
    sizes = [size for size in shape if size != 1]
    if len(items) < 2 or len(sizes) < 2:
        return items if len(items) > 1 else next(iter(items), None)
    rest = tuple(sizes[1:])
    return [tuple(cells_of(items[row :: sizes[0]], rest)) for row in range(sizes[0])]


def structs_of(fields: Mapping[str, Sequence[Any]], shape: Shape) -> Any:
    """From each field's values in MATLAB's order. An element with nothing in it was only preallocated, and is None."""
    if not fields:
        return {} if math.prod(shape) == 1 else None
    rows = zip(*fields.values(), strict=True)
    records = [None if all(one is None for one in row) else dict(zip(fields, row, strict=True)) for row in rows]
    found = cells_of(records, shape)
    return [list(row) if isinstance(row, tuple) else row for row in found] if isinstance(found, list) else found


def unreadable(kind: str) -> Opaque:
    """Takes the place of a value of a class that is not read."""
    return opaque(_PREFIX + kind[:100])


def class_of(value: Opaque) -> str:
    return type(value).__name__.removeprefix(_PREFIX)
