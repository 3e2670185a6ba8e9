"""Reads runs of rows straight from the file, in half of HDF5's time and without holding its lock or Python's."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array, Field
from replaycli.store.chunks import Chunks
from replaycli.store.codecs import NONE


@dataclass(frozen=True)
class DirectRows:
    """A field that lies in the file as one uncompressed array."""

    descriptor: int
    field: Field
    offset: int

    @classmethod
    def of(cls, descriptor: int, field: Field, chunks: Chunks | None) -> DirectRows | None:
        """None if the field lies otherwise, or the system can't read at an offset."""
        if chunks is None or chunks.compression != NONE or not hasattr(os, "preadv"):
            return None
        offsets = chunks.merged(field.row_bytes).offsets
        return cls(descriptor, field, int(offsets[0])) if len(offsets) == 1 else None

    def read(self, start: int, stop: int) -> Array:
        rows = self.field.empty(stop - start)
        unfilled, offset = rows.reshape(-1).view(np.uint8).data, self.offset + start * self.field.row_bytes
        while unfilled:
            # Some systems refuse a read of 2 GB or more.
            count = os.preadv(self.descriptor, [unfilled[: 1 << 30]], offset)
            if not count:
                raise OSError("it has become shorter since it was opened")
            unfilled, offset = unfilled[count:], offset + count
        return rows
