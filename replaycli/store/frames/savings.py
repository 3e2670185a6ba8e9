"""Estimates what storing its frames once would save of a file that has them in full."""

from dataclasses import dataclass

import numpy as np

from replaycli.images import has_images
from replaycli.reporting import byte_size
from replaycli.store.buffer import Buffer, block_rows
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
    rows, pools, new_bytes = min(max(min(block_rows(fields.values()), RUN_ROWS), 2), len(buffer)), None, 0
    for start in np.linspace(0, len(buffer) - rows, SAMPLED_RUNS, dtype=np.int64).tolist():
        block = buffer.read(start, start + rows, fields=by_field(pools or find_pools(fields)))
        for pool in (pools := pools or find_pools(fields, block)):
            numbering = FrameNumbering(pool, FrameIndex(rows * len(pool.names) * pool.count))
            # A run's first row has frames that earlier rows would have brought.
            numbering.numbered({name: values[:1] for name, values in block.items()})
            numbers, frames = numbering.numbered({name: values[1:] for name, values in block.items()})
            new_bytes += frames.nbytes + sum(own.nbytes for own in numbers.values())
    others = sum(field.row_bytes for name, field in fields.items() if name not in by_field(pools or ()))
    share = (new_bytes / (SAMPLED_RUNS * (rows - 1)) + others) / sum(field.row_bytes for field in fields.values())
    return Saving(size, round(size * share)) if share <= 1 - LEAST_SHARE else None
