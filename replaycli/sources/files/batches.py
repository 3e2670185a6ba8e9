"""Gathers a table's columns from batches of rows, in bounded memory. Every streaming loader ends here."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from replaycli.errors import InputError
from replaycli.labels import TooManyLabelsError, Vocabulary
from replaycli.sources.columns import AnnotatedColumn, Column, absent_like, described, joined, with_nan, zeros_like
from replaycli.sources.files.spool import Spool
from replaycli.sources.flat_columns import frame_of
from replaycli.sources.ragged import may_be_empty, open_shape, ragged_axis, with_one_width
from replaycli.sources.values import Frame, UnusableColumn


class Batches:
    """Takes batches of columns by name, keeps their values in the spool, and gives them back as one `Frame`.

    A column of a batch is an array or an annotated one: text comes as codes into labels of the batch's own. Batches
    may differ in their numbers' dtypes, and may lack a column, whose rows are then absent.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._columns: dict[str, _Pieces] = {}
        self.rows = 0

    def add(self, batch: Mapping[str, Column | UnusableColumn | None], rows: int) -> None:
        """A column that is None has no value in any of these rows."""
        for name, column in batch.items():
            if name not in self._columns:
                self._columns[name] = _Pieces(self._spool)
            if column is not None and rows:
                self._columns[name].add(column, self.rows)
        self.rows += rows

    def is_unusable(self, name: str) -> bool:
        """Whether a column has been given up, so that a loader need not parse it any more."""
        return name in self._columns and self._columns[name].unusable is not None

    def columns(self) -> dict[str, Column | UnusableColumn | None]:
        return {name: pieces.column(self.rows) for name, pieces in self._columns.items()}

    def frame(self) -> Frame:
        return frame_of(self.columns())


class _Pieces:
    """One column's pieces by their first rows."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._vocabulary = spool, Vocabulary()
        self._pieces: dict[int, Column] = {}
        self.unusable: UnusableColumn | None = None

    def add(self, column: Column | UnusableColumn, first_row: int) -> None:
        if self.unusable:
            return
        if isinstance(column, UnusableColumn):
            return self._give_up(column)
        if self._pieces and (fault := mismatch(next(iter(self._pieces.values())), column)):
            return self._give_up(UnusableColumn(0, f"from row {first_row} on {fault}", ragged=True))
        if not isinstance(piece := column, AnnotatedColumn):
            self._pieces[first_row] = self._spool.keep(column[:])
            return
        values = np.asarray(piece[:])
        if piece.labels is not None:
            try:
                values = self._vocabulary.codes(piece.labels).take(values)
            except TooManyLabelsError as error:
                return self._give_up(UnusableColumn(0, f"it {error}"))
        # The whole table takes the place of the batch's own at the end.
        piece = replace(piece, values=values, labels=None if piece.labels is None else ())
        self._pieces[first_row] = self._spool.keep_column(piece)

    def column(self, rows: int) -> Column | UnusableColumn | None:
        if self.unusable or not self._pieces:
            return self.unusable and replace(self.unusable, rows=rows)
        labels, stretches, row = self._vocabulary.labels, list[Column](), 0
        try:
            pieces = with_one_width([described(one, labels=labels) if labels else one for one in self._pieces.values()])
        except InputError as error:
            return UnusableColumn(rows, str(error), ragged=True)
        filler = zeros_like if may_be_empty(pieces) else absent_like
        for start, piece in zip(self._pieces, pieces, strict=True):
            stretches += [filler(piece, start - row), piece] if start > row else [piece]
            row = start + piece.shape[0]
        if rows > row:
            stretches.append(filler(stretches[-1], rows - row))
        # The 0 in the absent rows of a batch of integers would pass for a value among floats.
        has_floats = any(piece.dtype.kind == "f" for piece in stretches)
        return joined(list(map(with_nan, stretches)) if has_floats else stretches)

    def _give_up(self, unusable: UnusableColumn) -> None:
        self.unusable, self._pieces, self._vocabulary = unusable, {}, Vocabulary()


def mismatch(first: Column, later: Column) -> str | None:
    """Why a later piece can't follow the first."""
    kinds = [piece.kind if isinstance(piece, AnnotatedColumn) else "numbers" for piece in (first, later)]
    if kinds[0] != kinds[1]:
        return f"it holds {kinds[1]}, where earlier rows hold {kinds[0]}"
    if open_shape(first) != open_shape(later) and ragged_axis([first, later]) is None:
        return f"it is ragged: rows have the shape {later.shape[1:]}, where earlier ones have {first.shape[1:]}"
    return None
