"""Tianshou's buffers, pickled or in HDF5: one ring, or one for each environment laid end to end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.columns import Span
from replaycli.sources.files.hdf5_files import StoredPickle
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.beside import add_priorities
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Table
from replaycli.sources.values import Where, plain

# A vector buffer's `buffers` repeat `_meta`, and the rest only index it.
REPEATS = ("_meta", "buffers", "_indices", "_random_state", "weight")


def recognises(holder: Holder) -> bool:
    return holder.has("_meta", "maxsize", "last_index")


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    columns = _unpickled(holder.get("_meta"))
    if not isinstance(columns, Mapping) or not columns:
        raise InputError("the buffer is empty")
    table, _ = table_of_columns(columns)
    size = table.rows
    if "weight" in holder.members:
        owner = Holder(holder.where, {**holder.members, "weight": _unpickled(holder.get("weight")), "_meta": None})
        add_priorities(table, [owner], np.arange(size), size, used)
    used.update(holder.paths(*REPEATS))
    rings = _rings(holder, size)
    table.rearrange([spans for spans, _ in rings])
    if not table.rows:
        raise InputError("the buffer is empty")
    table.starts_lost = np.array([full for spans, full in rings if any(stop > start for start, stop in spans)])
    table.layout = f"a Tianshou buffer of {counted(table.rows, 'row')}"
    if len(rings) > 1:
        table.remarks.note(f"separated {len(rings):,} parallel environments, one after another")
    if any(full for _, full in rings):
        table.remarks.note("unrolled each full ring, oldest row first, from last_index")
    if holder.is_set("_save_only_last_obs"):
        table.remarks.note("the buffer kept only the last frame of each stacked observation")
    return table


def _unpickled(value: Any) -> Any:
    value = plain(value.load() if isinstance(value, StoredPickle) else value)
    return {key: _unpickled(member) for key, member in value.items()} if isinstance(value, Mapping) else value


def _rings(holder: Holder, size: int) -> list[tuple[list[Span], bool]]:
    """Each ring's rows in time order, and whether it is full."""
    if holder.has("_offset", "_lengths"):
        starts, lengths = holder.integers("_offset"), holder.integers("_lengths")
    else:
        starts, lengths = [0], [holder.integer("_size", 0, size)]
    newest, rings = holder.integers("last_index"), []
    if not len(starts) == len(lengths) == len(newest):
        raise InputError("the buffer's _offset, _lengths and last_index disagree about the number of environments")
    for start, stop, length, last in zip(starts, [*starts[1:], size], lengths, newest, strict=True):
        if not 0 <= start <= start + length <= stop <= size or (length and not start <= last < stop):
            raise InputError("the buffer's _offset, _lengths and last_index point outside its rows")
        if length == stop - start > 0:
            rings.append(([(last + 1, stop), (start, last + 1)], True))
        else:
            rings.append(([(start, start + length)], False))
    return rings
