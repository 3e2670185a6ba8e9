"""Turns a large array of strings in a file into a column, a piece at a time."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from replaycli.schema import Array
from replaycli.sources.columns import AnnotatedColumn, described
from replaycli.sources.files.batches import Batches
from replaycli.sources.files.spool import Spool
from replaycli.sources.texts import column_of_array
from replaycli.sources.values import UnusableColumn

# A file's first arrays of text stay as they are, up to this size in all, since they may be metadata.
MOST_PLAIN_BYTES = 1 << 24
PIECE_VALUES = 1 << 14


def spooled_texts(name: str, pieces: Iterable[Array], rows: int, spool: Spool) -> Any:
    """The column that these pieces make, with its codes in the spool; or an `UnusableColumn` of `rows` rows."""
    batches = Batches(spool)
    for piece in pieces:
        # Empty text may be an absent time or number, as the other pieces will show.
        is_empty = not any(piece.flat)
        batches.add({"text": None if is_empty else column_of_array(name, piece)}, len(piece))
        if batches.is_unusable("text"):
            break
    column = batches.frame()["text"]
    if isinstance(column, UnusableColumn):
        return replace(column, rows=rows)
    return described(column, absent=None) if isinstance(column, AnnotatedColumn) and column.labels else column
