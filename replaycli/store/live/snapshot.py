"""A live file as the finished file that closing it now would give."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, in_standard_order
from replaycli.store.atomic import atomic_output
from replaycli.store.live.contents import Contents, RingBuffer
from replaycli.store.live.lanes import LANE_IDS
from replaycli.store.live.rings import INT64, Rings
from replaycli.store.live.settings import ENTRY
from replaycli.store.metadata import Metadata
from replaycli.store.writer import Writer, recording


class Snapshot(RingBuffer):
    """The rows in episode order, with the environments' ids run together, and `serial` unless it just counts up."""

    # Old pickles have none.
    _fingerprint: int | None = None

    def __init__(self, path: Path, rings: Rings, location: Path) -> None:
        self.path, self._location, self._identity = path, location.absolute(), rings.identity
        self._state = state = rings.state()
        self._open: Contents | None = Contents(rings, state)
        self.on_close: Callable[[], object] | None = None
        self._fingerprint = _fingerprint_of(self._open)
        fields = rings.fields(state)
        self._id_shifts, counts_up = self._survey(self._open)
        self.fields = fields if counts_up else in_standard_order(fields | {"serial": INT64})

    @property
    def metadata(self) -> Metadata:
        rings, state = self._contents().rings, self._state
        counters = {
            "next_serial": state.next_serial,
            "ends": [state.hi, state.marked_hi],
            "top_priority": state.top_priority,
        } | ({"run": rings.run} if rings.run else {})
        metadata = replace(rings.metadata, values={**rings.metadata.values, ENTRY: rings.settings.to_json(**counters)})
        default = DEFAULT_PARTITION_RULE if "costs" in self.fields else None
        rule = metadata.partition_rule if rings.settings.fields_known else None
        return replace(metadata, partition_rule=rule or default)

    def write(self, path: Path) -> None:
        """As a finished file, which replaces whatever is there."""
        with atomic_output(Path(path), force=True) as draft:
            write_finished(self, draft)

    def close(self) -> None:
        self._open = None
        if self.on_close is not None:
            self.on_close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": None, "on_close": None}

    def _contents(self) -> Contents:
        if self._open is None:
            rings = Rings(self._location, shown_as=self.path) if self._location.exists() else None
            same = rings is not None and rings.identity == self._identity and rings.state() == self._state
            if (
                rings is None
                or not same
                or self._fingerprint not in (None, _fingerprint_of(Contents(rings, self._state)))
            ):
                raise InputError(f"{self.path} has changed since it was opened; open it again")
            self._open = Contents(rings, self._state)
        return self._open

    def _read_slots(self, contents: Contents, slots: Array, names: list[str]) -> Block:
        block = super()._read_slots(contents, slots, names)
        if "episode_ids" in block and self._id_shifts is not None:
            block["episode_ids"] += self._id_shifts.take(block["episode_ids"] // LANE_IDS)
        return block

    def _survey(self, contents: Contents) -> tuple[Array | None, bool]:
        """What to add to each lane's ids, and whether the serial numbers count up to the last one that was given."""
        state, rows = contents.state, contents.state.rows
        if not rows:
            return None, True
        places = np.array([0, rows - 1]) if contents.in_arrival_order else np.arange(rows)
        block = RingBuffer._read_slots(self, contents, contents.slots_at(places), ["episode_ids", "serial"])
        counts_up = np.array_equal(block["serial"], places + (state.next_serial - rows))
        ids = block["episode_ids"]
        if ids[-1] < LANE_IDS:
            return None, counts_up
        lanes, firsts = np.unique(ids // LANE_IDS, return_index=True)
        lows, highs = ids[firsts], ids[np.append(firsts[1:], len(ids)) - 1]
        spans = highs - lows + 2
        shifts = np.zeros(lanes[-1] + 1, np.int64)
        shifts[lanes] = lows[0] % LANE_IDS + spans.cumsum() - spans - lows
        return shifts, counts_up


def write_finished(snapshot: Snapshot, draft: Path) -> str:
    """Fill a temporary file, and give its checksum. This starts no thread, so an exit handler can use it."""
    compression = snapshot._contents().rings.settings.compression
    with Writer(draft, snapshot.fields, rows=len(snapshot), compression=compression) as writer:
        for block in snapshot.blocks():
            writer.append(block)
        return writer.finish(recording(snapshot.metadata, compression, None))


def _fingerprint_of(contents: Contents) -> int:
    """Of the newest rows, since another run's file can get the inode of one that was deleted, and as many rows."""
    rings, (lo, hi) = contents.rings, contents.state.span(0)
    block = rings.gatherer([name for name in rings.types if name != "priorities"])(rings.slots(0, max(lo, hi - 4), hi))
    return zlib.crc32(b"".join(rows.tobytes() for rows in block.values()))
