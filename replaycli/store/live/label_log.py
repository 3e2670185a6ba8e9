"""The labels that a live file gains: lines of JSON, which the writer appends through the map to a string with room.

The string is under `metadata/`, so release 0.1 carries it into whatever it makes of the file, and no text is lost.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path

import h5py

from replaycli.schema import Field
from replaycli.store.descriptions import (
    ADDED_ENTRY,
    Added,
    description_entries,
    parse_added,
    read_added,
    read_descriptions,
    with_added,
)
from replaycli.store.live.state import REORDERS, fence

LEAST_ROOM = 1 << 16
MOST_SPARE_ROOM = 1 << 22


class LabelLog:
    """A live file's fields, with the tables that they have now. Any thread or process may read it beside the writer.

    The lines end at the first zero byte. A line's first byte is stored last, so a kill leaves all of it or nothing.
    """

    def __init__(self, file: h5py.File, fields: Mapping[str, Field], path: Path) -> None:
        self.memory: mmap.mmap | None = None
        self._path, lines = path, read_added(file, path)
        self._known = len(lines), read_descriptions(file, fields, path, lines)
        self._start = self._room = 0
        self._end = len(lines)
        dataset = file.get(f"metadata/{ADDED_ENTRY}")
        # Release 0.1 copies it as a string without room.
        if isinstance(dataset, h5py.Dataset) and dataset.dtype.kind == "S" and (offset := dataset.id.get_offset()):
            self._start, self._room = offset, dataset.dtype.itemsize

    def fields(self) -> dict[str, Field]:
        """The very same object for as long as no label is added. It has the text of any row that was seen before."""
        end, fields = self._known
        if self._room and (found := self.since(end)):
            end, fields = self._known = found[0], with_added(fields, found[1])
        return fields

    def since(self, start: int) -> tuple[int, Added] | None:
        """Where the lines end, and the labels from the byte `start` on; None if there are none."""
        memory, first = self.memory, self._start + start
        if memory is None or start >= self._room or not memory[first]:
            return None
        if REORDERS:
            fence()
        lines = memory[first : self._start + self._first_free(memory, start)]
        return start + len(lines), parse_added(lines, self._path)

    def append(self, added: Added) -> bool:
        """Store labels, before any row that has their codes. False if there is no room."""
        assert self.memory is not None
        # The zero ends the lines again, in case a killed writer has left part of a longer one.
        line, self._end = json.dumps(added).encode() + b"\n\0", self._first_free(self.memory, self._end)
        if self._end + len(line) > self._room:
            return False
        first = self._start + self._end
        self.memory[first + 1 : first + len(line)] = line[1:]
        if REORDERS:
            fence()
        self.memory[first] = line[0]
        return True

    def catch_up(self, fields: Mapping[str, Field]) -> bool:
        """`append` what the tables of these fields have gained since this file was laid out from them."""
        own = {name: len(field.labels) for name, field in self.fields().items() if field.labels is not None}
        added = {name: list(new) for name, size in own.items() if (new := (fields[name].labels or ())[size:])}
        return not added or self.append(added)

    def _first_free(self, memory: mmap.mmap, start: int) -> int:
        found = memory.find(b"\0", self._start + start, self._start + self._room)
        return self._room if found < 0 else found - self._start


def make_room(file: h5py.File, fields: Mapping[str, Field], ring_bytes: int) -> None:
    """Give a new live file with text its empty log.

    A full one costs a rewrite of the file, so the room grows with the file and with the tables.
    """
    if texts := {name: field for name, field in fields.items() if field.labels is not None}:
        table_bytes = sum(map(len, description_entries(texts).values()))
        kind = h5py.h5t.C_S1.copy()
        kind.set_size(max(LEAST_ROOM, 3 * table_bytes, min(ring_bytes // 16, MOST_SPARE_ROOM)))
        file["metadata"].create_dataset(ADDED_ENTRY, (), h5py.Datatype(kind), track_times=False)[()] = b""
