"""Tianshou's buffers, pickled or in HDF5: one ring, or one for each environment laid end to end."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array
from replaycli.sources.columns import Span
from replaycli.sources.files.hdf5_files import StoredPickle
from replaycli.sources.layout import ReadOptions
from replaycli.sources.tables.buffer_object import Container, with_priorities
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.table import Table
from replaycli.sources.values import LISTS, children, is_array, plain

# A vector buffer's `buffers` repeat `_meta`, and the rest only index it.
REPEATS = ("_meta", "buffers", "_indices", "_random_state", "weight", "_original_meta", "_altered_indices")


def recognises(saved: Container) -> bool:
    return saved.has("_meta", "maxsize", "last_index", "stack_num")


def read(saved: Container, options: ReadOptions) -> Table:
    columns = _unpickled(saved.get("_meta"))
    if not isinstance(columns, Mapping) or not columns:
        raise InputError("the buffer is empty")
    relabelled = 0
    for start, members in _sub_buffers(saved):
        if is_array(altered := plain(members.get("_altered_indices", ()))) and altered.dtype.kind in "iu":
            columns = _without_relabelling(columns, _unpickled(members.get("_original_meta")), start + altered[:])
            relabelled += len(np.unique(altered[:]))
    table = table_of_columns(columns, (*saved.where, "_meta"))
    size, table = table.rows, table.with_fact("relabelled", count=relabelled) if relabelled else table
    if "weight" in saved.members:
        owner = Container(saved.where, {**saved.members, "weight": _unpickled(saved.get("weight")), "_meta": None})
        table = with_priorities(table, [owner], np.arange(size), size)
    rings = [(spans, full) for spans, full in _rings(saved, size) if any(stop > start for start, stop in spans)]
    if not rings:
        raise InputError("the buffer is empty")
    table = replace(table.rearranged([spans for spans, _ in rings]), starts_lost=np.array([full for _, full in rings]))
    table = table.with_fact("environments", count=len(rings)) if len(rings) > 1 else table
    if any(full for _, full in rings):
        table = table.with_fact("unrolled", key="last_index", value=saved.integers("last_index")[0])
    table = table.with_fact("last_frames") if saved.is_set("_save_only_last_obs") else table
    return table.described_as("a Tianshou buffer").with_used(*saved.paths(*REPEATS))


def _sub_buffers(saved: Container) -> list[tuple[int, dict[str, Any]]]:
    """Each ring's first row and members. In HDF5 they are not needed, since saving undoes HER's relabelling."""
    if not isinstance(rings := saved.get("buffers"), LISTS):
        return [(0, saved.members)]
    return [(start, children(plain(ring))) for start, ring in zip(saved.integers("_offset"), rings, strict=True)]


def _without_relabelling(column: Any, original: Any, rows: Array) -> Any:
    """HER's `sample()` relabels rows in place, and keeps the true ones until its next call."""
    if isinstance(column, Mapping):
        return {key: _without_relabelling(one, children(original).get(key), rows) for key, one in column.items()}
    if not (is_array(column) and is_array(original)):
        return column
    column = np.array(column[:])
    column[rows] = original[:]
    return column


def _unpickled(value: Any) -> Any:
    value = plain(value.load() if isinstance(value, StoredPickle) else value)
    return {key: _unpickled(member) for key, member in value.items()} if isinstance(value, Mapping) else value


def _rings(saved: Container, size: int) -> list[tuple[list[Span], bool]]:
    """Each ring's rows in time order, and whether it is full."""
    if saved.has("_offset", "_lengths"):
        starts, lengths = saved.integers("_offset"), saved.integers("_lengths")
    else:
        starts, lengths = [0], [saved.integer("_size", 0, size)]
    newest, rings = saved.integers("last_index"), []
    cursor = saved.get("_insertion_idx" if saved.has("_insertion_idx") else "_index")
    if not len(starts) == len(lengths) == len(newest):
        raise InputError("the buffer's _offset, _lengths and last_index disagree about the number of environments")
    for start, stop, length, last in zip(starts, [*starts[1:], size], lengths, newest, strict=True):
        if not 0 <= start <= start + length <= stop <= size or (length and not start <= last < stop):
            raise InputError("the buffer's _offset, _lengths and last_index point outside its rows")
        # `from_data` fills a buffer without moving its indices.
        is_untouched = last == cursor == 0 and not saved.has("_offset")
        if length == stop - start > 0 and not is_untouched:
            rings.append(([(last + 1, stop), (start, last + 1)], True))
        else:
            rings.append(([(start, start + length)], False))
    return rings
