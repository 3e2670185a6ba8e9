"""Loads the rows of any buffer into the rings of a new live file, as resuming does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from replaycli.episodes.numbering import id_increments
from replaycli.episodes.succession import next_episode, out_of_order, same_episode
from replaycli.errors import FormatError, InputError, UsageError
from replaycli.schema import Array, root_of
from replaycli.store.buffer import Buffer, block_rows, gatherer
from replaycli.store.frames.pools import by_field
from replaycli.store.frames.stacks import find_pools
from replaycli.store.live.fields import check_stored_priorities, with_own_columns
from replaycli.store.live.frame_placer import FramePlacer
from replaycli.store.live.frame_rings import PoolSizes, first_sizes
from replaycli.store.live.rings import IDS_PER_STREAM, INT64, NEVER, Rings, build_rings
from replaycli.store.live.settings import MOST_SERIALS, Settings, StoredCounters
from replaycli.store.live.state import MIXED, PRIORITIZED, State
from replaycli.store.metadata import Metadata


def load_rings(
    source: Buffer, path: Path | None, settings: Settings, metadata: Metadata, counters: StoredCounters
) -> Rings:
    """Write a live file with the source's rows at `path`. Raises UsageError if they don't fit the capacities.

    If the source was once live, its `counters` give rows back their serial numbers and their slots, so that a sampler's
    saved state still fits.
    """
    rows = len(source)
    ids, continues = _episode_ids(source)
    serials = _serials(source, continues)
    # A field of that name which is not an order of arrival, as after a merge, makes way.
    names = {
        name: f"source_{name}" if serials is None and root_of(name) == "serial" else name for name in source.fields
    }
    if len(set(names.values())) < len(names):
        raise InputError(f"{source.path} has both serial and source_serial; drop one with `replaycli set --drop`")
    if serials is None:
        serials = np.arange(rows) + max(counters.next_serial - rows, 0)
    types = with_own_columns({names[name]: field for name, field in source.fields.items()})
    rule = settings.rules(types, metadata.partition_rule)[1] if settings.fields_known else None
    marked = np.zeros(rows, bool)
    if rule is not None and rows:
        marked = np.concatenate([rule.evaluate(block) for block in source.blocks(rule.inputs or ["terminals"])])
    arrival = np.argsort(serials, kind="stable")
    members = arrival[~marked[arrival]], arrival[marked[arrival]]
    _check_room(source, settings, len(members[0]), len(members[1]))

    sizes = settings.ring_sizes(types, len(members[0]))
    los = [max(end - len(chosen), 0) for end, chosen in zip(counters.ends, members, strict=True)]
    wide = {name: field for name, field in source.fields.items() if settings.store_once and name in types}
    first = source.read(0, block_rows(types.values()), fields=by_field(find_pools(wide)))
    pools: PoolSizes | None = first_sizes(find_pools(wide, first), sizes)
    # Parallel environments took turns.
    streams = int(np.median(np.diff(serials)[continues])) if pools and continues.any() else 1
    while pools is not None:
        if path is not None:
            path.unlink(missing_ok=True)
        rings = build_rings(path, types, sizes, pools, settings, metadata)
        pools = _load_frames(source, rings, members, los, streams) if pools else None
    slots, spans = np.empty(rows, np.int64), []
    for ring, (lo, chosen) in enumerate(zip(los, members, strict=True)):
        slots[chosen] = rings.slots(ring, lo, lo + len(chosen))
        spans += [lo, lo + len(chosen)]
    start = 0
    for block in source.blocks(source.fields.keys() - by_field(rings.pools)):
        stop = start + len(block["terminals"])
        for name, values in block.items():
            rings.columns[names[name]][slots[start:stop]] = values
        start = stop
    rings.columns["episode_ids"][slots], rings.columns["serial"][slots] = ids, serials
    if rings.retired is not None:
        rings.retired[slots[~marked]] = NEVER
    flags = (MIXED if (np.diff(serials) < 0).any() else 0) | (PRIORITIZED if "priorities" in source.fields else 0)
    top = _load_priorities(source, rings, slots, counters.top_priority)
    next_serial = max(counters.next_serial, int(serials.max(initial=-1)) + 1)
    rings.commit(State(spans[0], spans[1], spans[2], spans[3], next_serial, flags=flags, top_priority=top))
    rings.run = counters.run
    return rings


def _load_frames(
    source: Buffer, rings: Rings, members: Sequence[Array], los: Sequence[int], streams: int
) -> PoolSizes | None:
    """Store the pools' fields of each ring's `members`, in order of arrival. If they don't fit, gives larger sizes."""
    placer, gather = FramePlacer(rings), gatherer(source, [*by_field(rings.pools), "episode_ids"])
    step = block_rows(rings.types.values())
    for ring, (lo, chosen) in enumerate(zip(los, members, strict=True)):
        for start in range(0, len(chosen), step):
            rows, hi = chosen[start : start + step], lo + start
            planned, larger = placer.planned(
                gather(rows), np.full(len(rows), bool(ring)), State(lo, hi, lo, hi), streams
            )
            if larger:
                return larger
            placer.store(ring, planned)
            for name in planned.keys() & rings.columns.keys():
                rings.columns[name][rings.slots(ring, hi, hi + len(rows))] = planned[name]
    return None


def _episode_ids(source: Buffer) -> tuple[Array, Array]:
    """Ids that fit stream 0, and (N - 1,) flags for the pairs of consecutive rows that share an episode."""
    block = source.read(fields=["episode_ids", "episode_steps"])
    ids, continues = block["episode_ids"], same_episode(block)
    if len(wrong := np.flatnonzero(out_of_order(block))):
        raise FormatError(f"{source.path}: row {wrong[0] + 1} is out of episode order; run `replaycli repair` first")
    if len(ids) and not 0 <= ids[0] <= ids[-1] < IDS_PER_STREAM // 2:
        ids = np.append(0, id_increments(continues, next_episode(block)).cumsum())
    return ids, continues


def _serials(source: Buffer, continues: Array) -> Array | None:
    """The source's `serial` field, or None unless that is an order of arrival."""
    if source.fields.get("serial") != INT64:
        return None
    serials = source.read(fields=["serial"])["serial"]
    distinct = len(np.unique(serials)) == len(serials) and ((serials >= 0) & (serials < MOST_SERIALS)).all()
    return serials if distinct and (np.diff(serials)[continues] > 0).all() else None


def _check_room(source: Buffer, settings: Settings, rows: int, marked: int) -> None:
    outside = " outside the partition" if settings.partition_capacity else ""
    for name, count, where in (("capacity", rows, outside), ("partition_capacity", marked, " in the partition")):
        if (capacity := getattr(settings, name)) is not None and count > capacity:
            raise UsageError(
                f"{source.path} has {count:,} rows{where}, so a {name} of {capacity:,} would lose some; raise it, or "
                "extend a new buffer with the rows to keep"
            )


def _load_priorities(source: Buffer, rings: Rings, slots: Array, top: float) -> float:
    """Check the loaded priorities, or set them to 1 if there are none. Gives the largest that there has been."""
    column = rings.columns["priorities"]
    if "priorities" not in source.fields:
        column[slots] = 1.0
        return 1.0 if len(slots) else 0.0
    priorities = column.take(slots)
    check_stored_priorities(priorities, source.path)
    return float(priorities.max(initial=top))
