"""Reads the fields of a pool as ordinary ones, and checks that a file's datasets fit its pools."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias

import h5py
import numpy as np

from replaycli.errors import InputError
from replaycli.images import decode_into
from replaycli.schema import Array, Block, Field
from replaycli.store.buffer import Gather
from replaycli.store.chunks import MappedRows, Spans
from replaycli.store.frames.pools import Pool, by_field, numbers_path
from replaycli.store.heaps import byte_strings

Fetch: TypeAlias = Callable[[Array], Array]
"""Takes the numbers of rows or frames, in any shape, and gives their values."""


class PoolReader:
    """A pool of `size` frames, which are read from a map or else by a function."""

    def __init__(self, pool: Pool, size: int, frames: MappedRows | Fetch, shown_as: str) -> None:
        self.pool, self._size, self._shown_as = pool, size, shown_as
        self.mapped: MappedRows | None = None if callable(frames) else frames
        self._fetch: Fetch = frames if callable(frames) else frames.gather

    def rows(self, numbers: Block) -> Block:
        """The rows that each field's (..., count) numbers stand for."""
        # Partners share most of their frames, which are then decoded once. And malloc keeps the room of one large
        # array for the next batch, where it would hand that of two back to the system.
        wanted = np.array([*numbers.values()])
        # Read as unsigned, a negative number is too large as well.
        if wanted.size and wanted.view(np.uint64).max() >= self._size:
            name = self.pool.names[0]
            raise InputError(f"{self._shown_as}: {name} is damaged: a row names a frame that the file lacks")
        return dict(zip(numbers, self.pool.joined(self._fetch(wanted)), strict=True))

    def spans(self, numbers: Fetch, rows: Array) -> tuple[Array, Array | int]:
        """For the `Prefetcher`: where the frames of some rows lie in the map."""
        assert self.mapped is not None
        return self.mapped.spans(numbers(rows).reshape(-1) % self._size)


def stored_paths(names: Iterable[str], pools: Iterable[Pool]) -> dict[str, str]:
    """For each field, the dataset that has a row for each of its rows."""
    pooled = by_field(pools)
    return {name: numbers_path(name) if name in pooled else name for name in names}


def with_frames(block: Block, readers: Iterable[PoolReader]) -> Block:
    """Put rows in the place of a block's numbers."""
    for reader in readers:
        block |= reader.rows({name: block[name] for name in reader.pool.names if name in block})
    return block


def through_pools(
    gather: Gather, spans: list[Spans], numbers: Mapping[str, Fetch], readers: list[PoolReader]
) -> tuple[Gather, list[Spans]]:
    """A gather of the `stored_paths` and its spans, taken on to the frames. `numbers` gathers each field's."""
    if not readers:
        return gather, spans
    mapped = [(reader, name) for reader in readers if reader.mapped for name in reader.pool.names if name in numbers]
    spans = [*spans, *(partial(reader.spans, numbers[name]) for reader, name in mapped)]
    return lambda indices: with_frames(gather(indices), readers), spans


def decoded_frames(dataset: h5py.Dataset, frame: Field, shown_as: str, numbers: Array, *, remember: bool) -> Array:
    """A `Fetch` for a pool of JPEG and PNG files, which decodes each once."""
    wanted, places = np.unique(numbers, return_inverse=True)
    frames = frame.empty(len(wanted))
    for number, target, data in zip(wanted, frames, byte_strings(dataset, wanted.tolist()), strict=True):
        try:
            decode_into(target, data, remember=remember)
        except InputError as error:
            raise InputError(f"{shown_as} is damaged at number {number}: {error}") from error
    return frames.take(places.reshape(numbers.shape), 0)


def pool_errors(pool: Pool, datasets: Mapping[str, h5py.Dataset]) -> list[str]:
    """Each way in which the datasets don't fit a pool, as a phrase."""
    wanted = dict.fromkeys(map(numbers_path, pool.names), pool.numbers) | {pool.frames_path: pool.frame}
    found = [f"{name} is missing" for name in wanted if name not in datasets]
    if pool.encoded and not found:
        files = datasets[pool.frames_path]
        del wanted[pool.frames_path]
        if len(files.shape) != 1 or h5py.check_vlen_dtype(files.dtype) != np.dtype(np.uint8):
            return [f"{pool.frames_path} is not a list of files"]
    return found or [f"{name} is not {field}" for name, field in wanted.items() if Field.of(datasets[name]) != field]
