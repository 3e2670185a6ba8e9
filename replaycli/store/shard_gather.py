"""Gathers rows from many shards at once, through one map of them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from replaycli.schema import Array, Block, Field
from replaycli.store.buffer import Gather
from replaycli.store.chunks import Chunks, joined
from replaycli.store.codecs import NONE
from replaycli.store.decoded import DecodedRows
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.joint_map import JointMap
from replaycli.store.mapped import IrregularRows
from replaycli.store.prefetch import Prefetcher


class ShardMap:
    """Each shard is opened once for the fields that are wanted, to find their chunks, and never again."""

    def __init__(
        self,
        shards: Sequence[FileBuffer],
        starts: Array,
        opened: Callable[[int], FileBuffer],
        path: Path,
        *,
        mapped: bool,
    ) -> None:
        self._opened, self._path = opened, path
        self._numbers = [number for number, shard in enumerate(shards) if len(shard)]
        self._first_rows = starts[self._numbers].tolist()
        self._fields: dict[str, IrregularRows | DecodedRows | None] = {}
        self._joint: JointMap | None = None
        if mapped and self._numbers:
            with suppress(OSError, OverflowError):
                self._joint = JointMap([shards[number].file_size for number in self._numbers])
                self._prefetcher = Prefetcher(self._joint.memory)

    def gatherer(self, fields: Mapping[str, Field]) -> tuple[list[str], Gather]:
        """Those of the fields that can be read from the map, and the function that reads them."""
        if unseen := {name: field for name, field in fields.items() if name not in self._fields}:
            try:
                self._locate(unseen)
            except OSError:
                self._joint = None
        if self._joint is None:
            return [], lambda indices: {}
        found = {name: rows for name in fields if (rows := self._fields[name]) is not None}
        # Fields that are chunked alike share the search for their rows' chunks, which costs more than the rest.
        searches: dict[bytes, int] = {}
        steps = [
            (name, rows, searches.setdefault(rows.chunks.first_rows.tobytes(), len(searches)))
            if isinstance(rows, IrregularRows)
            else (name, rows, -1)
            for name, rows in found.items()
        ]
        searchers = {search: rows.chunks for _, rows, search in steps if isinstance(rows, IrregularRows)}

        def gather(indices: Array) -> Block:
            numbers = {search: chunks.holding(indices) for search, chunks in searchers.items()}
            return {
                name: rows.gather(indices, numbers[search]) if isinstance(rows, IrregularRows) else rows.gather(indices)
                for name, rows, search in steps
            }

        return list(found), self._prefetcher.around(gather, [rows.spans for rows in found.values()])

    def _locate(self, fields: Mapping[str, Field]) -> None:
        if self._joint is None:
            return
        parts: dict[str, list[Chunks | None]] = {name: [] for name in fields}
        for place, number in enumerate(self._numbers):
            shard = self._opened(number)
            if not self._fields:
                self._joint.place(place, shard.descriptor())
            for name, found in parts.items():
                # Only a flag such as `next_known` can be missing. Any bools will do, since the caller sets those rows.
                found.append(shard.chunks(name if name in shard.fields else "terminals"))
        for name, field in fields.items():
            whole = [chunks.merged(field.row_bytes) for chunks in parts.pop(name) if chunks is not None]
            if len(whole) < len(self._numbers) or len({chunks.compression for chunks in whole} - {NONE}) > 1:
                self._fields[name] = None
                continue
            chunks, memory = joined(whole, self._first_rows, self._joint.addresses), self._joint.memory
            self._fields[name] = (
                IrregularRows(memory, field, chunks)
                if chunks.compression == NONE
                else DecodedRows(memory, field, chunks, f"{self._path}: {name}")
            )
