"""Estimates what storing its frames once would save of a file that has them in full."""

from dataclasses import dataclass

import deflate
import numpy as np

from replaycli.images import has_images
from replaycli.reporting import byte_size
from replaycli.schema import Array
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.codecs import NONE
from replaycli.store.field_writer import INDEX_BYTES_PER_AXIS
from replaycli.store.frames.matching import FrameIndex
from replaycli.store.frames.pools import by_field
from replaycli.store.frames.stacks import find_pools
from replaycli.store.frames.writer import FrameNumbering

SAMPLED_RUNS, RUN_ROWS = 4, 64
LEAST_SHARE, LEAST_BYTES = 1 / 3, 1 << 20


@dataclass(frozen=True)
class Saving:
    """A dataset's size in bytes, as it is and as it would be."""

    now: int
    stored_once: int

    def __str__(self) -> str:
        sizes = f"about {byte_size(self.stored_once)} in place of {byte_size(self.now)}"
        return f"its frames repeat: with --store-once, the same rows would take {sizes}"


def estimate_saving(buffer: Buffer, size: int) -> Saving | None:
    """From a few runs of rows, for a dataset of `size` bytes. None unless much would be saved."""
    fields = buffer.fields
    if buffer.store_once or size < LEAST_BYTES or len(buffer) < 2 or not has_images(fields):
        return None
    rows, new_bytes = min(max(min(block_rows(fields.values()), RUN_ROWS), 2), len(buffer)), 0
    pools = find_pools(fields, buffer.read(0, rows, fields=by_field(find_pools(fields))))
    for start in np.linspace(0, len(buffer) - rows, SAMPLED_RUNS, dtype=np.int64).tolist():
        block = buffer.read(start, start + rows, fields=by_field(pools))
        for pool in pools:
            numbering = FrameNumbering(pool, FrameIndex(rows * len(pool.names) * pool.count))
            # A run's first row has frames that earlier rows would have brought.
            numbering.numbered({name: values[:1] for name, values in block.items()})
            numbers, frames = numbering.numbered({name: values[1:] for name, values in block.items()})
            new_bytes += sum(own.nbytes for own in numbers.values())
            new_bytes += frames.nbytes if buffer.compression == NONE else sum(map(_compressed_size, frames))
    others = sum(field.row_bytes for name, field in fields.items() if name not in by_field(pools))
    once = round((new_bytes / (SAMPLED_RUNS * (rows - 1)) + others) * len(buffer))
    return Saving(size, once) if once <= (1 - LEAST_SHARE) * size else None


def _compressed_size(frame: Array) -> int:
    """Roughly, whatever the codec."""
    return len(deflate.zlib_compress(frame.tobytes())) + INDEX_BYTES_PER_AXIS
