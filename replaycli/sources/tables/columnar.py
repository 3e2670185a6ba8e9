"""Tables from whole columns: a mapping or tuple of arrays or lists with one value a row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array
from replaycli.sources.columns import spans_of
from replaycli.sources.names import roles_of, squashed, stem
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Pieces, Slot, Table, bounds_of
from replaycli.sources.values import children, is_array, length_of, plain

PER_ROW_ROLES = ("observations", "next_observations", "actions", "rewards", "costs")
NOT_COLUMNS = ("metadata", "observationspace", "actionspace", "obsshape", "config", "args", "options")
INDEX_WORDS = ("len", "end", "start", "indice", "index", "idx", "split", "boundar", "offset")


def table_of_columns(node: Any, wanted: Iterable[str] = ()) -> tuple[Table, list[str]]:
    """The table, and the keys that went into it. `wanted` are keys that the user has named as columns."""
    remarks = Reporter()
    named = isinstance(node, Mapping)
    members = {
        key: _unwrapped(plain(value)) for key, value in children(node).items() if squashed(key) not in NOT_COLUMNS
    }
    sizes = {key: size for key, value in members.items() if (size := length_of(value))}
    roles = {role: keys[0] for role, keys in roles_of(sizes).items()}
    rows = _row_count(sizes, roles, wanted)
    lengths, index_key = _episode_lengths(members, sizes, rows)
    episodes = 1 if lengths is None else len(lengths)
    bounds = bounds_of([rows] if lengths is None else lengths)

    slots, taken = {}, [index_key] if index_key else []
    for key, size in sizes.items():
        if size in (rows, rows + episodes):
            slot = series_slot(key, members[key], remarks)
            slots[key] = slot if size == rows else _with_following(slot, bounds)
        elif lengths is not None and size == episodes and roles.get("terminals", roles.get("dones")) == key:
            flags = np.zeros(rows, bool)
            flags[bounds[1:] - 1] = series_slot(key, members[key], remarks).column[:].reshape(-1)[lengths > 0] != 0
            slots[key] = Slot(key, {"": flags})
        elif roles.get("rewards") == key and 4 * size <= rows:
            remarks.warn(
                f"{key} has {counted(size, 'value')} for {rows:,} rows, so it is kept as metadata, not as rewards"
            )
        elif any(roles.get(role) == key for role in (*PER_ROW_ROLES, "terminals", "dones", "timeouts")):
            raise InputError(f"the columns are ragged: {key} has {counted(size, 'row')}, where others have {rows:,}")
    layout = f"{counted(len(slots), 'column')} of {counted(rows, 'row')}"
    table = Table(slots, bounds, layout, named, Pieces.STREAMS if lengths is None else Pieces.EPISODES, remarks)
    if index_key:
        remarks.note(f"{index_key} divides the rows into {counted(episodes, 'episode')}")
    return table, [*taken, *slots]


def _unwrapped(column: Any) -> Any:
    """The values of a column that is a small ring object of its own, as in keras-rl and OpenAI's DDPG."""
    if not isinstance(column, Mapping) or "maxlen" not in column or "data" not in column:
        return column
    ring = Holder((), children(column))
    data = ring.get("data")
    if not ring.has("start", "length") or not (size := length_of(data)):
        return data
    start, length = ring.integer("start", 0, size), ring.integer("length", 0, size)
    return np.roll(data[:], -start, axis=0)[:length] if is_array(data) else [*data[start:], *data[:start]][:length]


def _row_count(sizes: dict[str, int], roles: dict[str, str], wanted: Iterable[str]) -> int:
    if named := [sizes[key] for key in wanted if key in sizes]:
        return min(named)
    if "actions" in roles:
        return sizes[roles["actions"]]
    if not sizes:
        raise InputError("the buffer is empty")
    counts = Counter(sizes.values())
    usual = max(counts, key=lambda size: (counts[size] + counts[size + 1], size))
    return usual - 1 if counts[usual - 1] and counts[usual] == 1 else usual


def _episode_lengths(members: dict[str, Any], sizes: dict[str, int], rows: int) -> tuple[Array | None, str | None]:
    """The episodes that a short column of lengths, starts, ends or split points describes."""
    for key, size in sizes.items():
        if size >= rows or not any(word in stem(key) for word in INDEX_WORDS):
            continue
        slot = series_slot(key, members[key], Reporter())
        if not slot.is_scalar or slot.column.dtype.kind not in "iu" or not (size > 1 or is_array(members[key])):
            continue
        numbers = slot.column[:].reshape(-1).astype(np.int64)
        if "len" in stem(key):
            if numbers.sum() == rows and (numbers >= 0).all():
                return numbers, key
        elif (np.diff(numbers) > 0).all() and numbers[0] >= 0 and numbers[-1] <= rows:
            # Ends may name an episode's last row, or the one after it.
            cuts = numbers + 1 if "end" in stem(key) and numbers[-1] == rows - 1 else numbers
            lengths = np.diff(np.unique([0, *cuts, rows]))
            borne_out = rows + len(lengths) in sizes.values() and len(lengths) > 1
            if borne_out or (size > 1 and (cuts[-1] == rows or (cuts[0] == 0 and "start" in stem(key)))):
                return lengths, key
    return None, None


def _with_following(slot: Slot, bounds: Array) -> Slot:
    """Split a column that has one more value than steps in each piece into the values now and those after."""
    spans = [(int(bounds[piece]) + piece, int(bounds[piece + 1]) + piece) for piece in range(len(bounds) - 1)]
    now = slot.through(lambda column: spans_of(column, spans))
    after = slot.through(lambda column: spans_of(column, [(start + 1, stop + 1) for start, stop in spans]))
    return replace(now, after=after.parts or None, missing=after.missing)
