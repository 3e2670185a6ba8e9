"""Fills the rings of a new live file with the rows of any buffer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.episodes.numbering import id_increments
from replaycli.episodes.succession import next_episode, same_episode
from replaycli.errors import FormatError, InputError, UsageError
from replaycli.schema import Array, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.live.fields import with_own_columns
from replaycli.store.live.lanes import LANE_IDS
from replaycli.store.live.rings import INT64, NEVER, Rings, build_rings
from replaycli.store.live.rows import check_stored_priorities
from replaycli.store.live.settings import Settings
from replaycli.store.live.state import MIXED, PRIORITIZED, State
from replaycli.store.metadata import Metadata


def revive(source: Buffer, path: Path, settings: Settings, metadata: Metadata, stored: Mapping[str, Any]) -> Rings:
    """`stored` has the counters of the live buffer that the source once was, if any.

    With them, rows get back their serial numbers and their slots, so that a sampler's saved state still fits.
    """
    rows, next_serial = len(source), next_serial_in(stored)
    ids, continues = _episode_ids(source)
    serials = _serials(source, continues)
    # A field of that name which is not an order of arrival, as after a merge, makes way.
    names = {
        name: f"source_{name}" if serials is None and root_of(name) == "serial" else name for name in source.fields
    }
    if len(set(names.values())) < len(names):
        raise InputError(f"{source.path} has both serial and source_serial; drop one with `replaycli set --drop`")
    if serials is None:
        serials = np.arange(rows) + max(next_serial - rows, 0)
    types = with_own_columns({names[name]: field for name, field in source.fields.items()})
    _, rule = settings.rules(types, metadata.partition_rule)
    marked = np.zeros(rows, bool)
    if rule is not None and rows:
        marked = np.concatenate([rule.evaluate(block) for block in source.blocks(rule.inputs or ["terminals"])])
    arrival = np.argsort(serials, kind="stable")
    members = arrival[~marked[arrival]], arrival[marked[arrival]]
    _check_room(source, settings, len(members[0]), len(members[1]))

    rings = build_rings(path, types, settings.ring_sizes(types, len(members[0])), settings, metadata)
    slots, spans = np.empty(rows, np.int64), []
    ends = stored["ends"] if isinstance(stored.get("ends"), list) and len(stored["ends"]) == 2 else (0, 0)
    for ring, chosen in enumerate(members):
        hi = max(_counter(ends[ring]), len(chosen))
        slots[chosen] = rings.slots(ring, hi - len(chosen), hi)
        spans += [hi - len(chosen), hi]
    start = 0
    for block in source.blocks():
        stop = start + len(block["terminals"])
        for name, values in block.items():
            rings.columns[names[name]][slots[start:stop]] = values
        start = stop
    rings.columns["episode_ids"][slots], rings.columns["serial"][slots] = ids, serials
    if rings.retired is not None:
        rings.retired[slots[~marked]] = NEVER
    flags = (MIXED if (np.diff(serials) < 0).any() else 0) | (PRIORITIZED if "priorities" in source.fields else 0)
    top = _settle_priorities(source, rings, slots, stored.get("top_priority"))
    next_serial = max(next_serial, int(serials.max(initial=-1)) + 1)
    rings.commit(State(spans[0], spans[1], spans[2], spans[3], next_serial, flags=flags, top_priority=top))
    rings.run = run_in(stored)
    return rings


def run_in(stored: Mapping[str, Any]) -> int:
    """The number that tells a closed buffer from others; 0 if it has none."""
    return _counter(stored.get("run"))


def next_serial_in(stored: Mapping[str, Any]) -> int:
    return _counter(stored.get("next_serial"))


def _counter(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 1 << 62 else 0


def _episode_ids(source: Buffer) -> tuple[Array, Array]:
    """Ids that fit the first lane, and for each row after the first, whether its episode is that of the row before."""
    block = source.read(fields=["episode_ids", "episode_steps"])
    (ids, steps), continues = block.values(), same_episode(block)
    if len(wrong := np.flatnonzero((ids[1:] < ids[:-1]) | (continues & (steps[1:] <= steps[:-1])))):
        raise FormatError(f"{source.path}: row {wrong[0] + 1} is out of episode order; run `replaycli repair` first")
    if len(ids) and not 0 <= ids[0] <= ids[-1] < LANE_IDS // 2:
        ids = np.append(0, id_increments(continues, next_episode(block)).cumsum())
    return ids, continues


def _serials(source: Buffer, continues: Array) -> Array | None:
    if source.fields.get("serial") != INT64:
        return None
    serials = source.read(fields=["serial"])["serial"]
    distinct = len(np.unique(serials)) == len(serials) and ((serials >= 0) & (serials < 1 << 62)).all()
    return serials if distinct and (np.diff(serials)[continues] > 0).all() else None


def _check_room(source: Buffer, settings: Settings, rows: int, marked: int) -> None:
    outside = " outside the partition" if settings.partition_capacity else ""
    for name, count, where in (("capacity", rows, outside), ("partition_capacity", marked, " in the partition")):
        if (capacity := getattr(settings, name)) is not None and count > capacity:
            raise UsageError(
                f"{source.path} has {count:,} rows{where}, so a {name} of {capacity:,} would lose some; raise it, or "
                "extend a new buffer with the rows to keep"
            )


def _settle_priorities(source: Buffer, rings: Rings, slots: Array, stored_top: object) -> float:
    """The largest so far."""
    column = rings.columns["priorities"]
    if "priorities" not in source.fields:
        column[slots] = 1.0
        return 1.0 if len(slots) else 0.0
    priorities = column.take(slots)
    check_stored_priorities(priorities, source.path)
    top = stored_top if isinstance(stored_top, float) and 0 <= stored_top < np.inf else 0.0
    return float(priorities.max(initial=top))
