"""Refuses datasets that declare far more than their file holds, before any memory or time goes into them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import h5py

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.store.codecs import filters_of

# HDF5 makes up whatever was never written from a fill value. A little of that is harmless.
MOST_UNWRITTEN_BYTES = 1 << 26
# To read one value, HDF5 decodes its whole chunk.
MOST_CHUNK_BYTES = 1 << 29
MOST_ROW_BYTES = MOST_CHUNK_BYTES
# Counting what is stored walks the whole index, which is spared a file whose size could well account for its fields.
PLAUSIBLE_RATIO = 64


def check_backed(
    datasets: Mapping[str, h5py.Dataset], path: Path, file_size: int, *, allowance: int | None = None
) -> int:
    """Raise InputError if much of the datasets was never written, or if a chunk of one is too large to decode.

    Other tools leave the ends of their rings unwritten, and get an `allowance` in bytes. The result is what was used.
    """
    filtered = {name for name, dataset in datasets.items() if filters_of(dataset)}
    for name in filtered:
        if (size := _bytes_in(datasets[name].chunks, datasets[name])) > MOST_CHUNK_BYTES:
            raise InputError(
                f"{path}: {name} declares compressed chunks of {size:,} bytes, where at most {MOST_CHUNK_BYTES:,} are "
                "read; if the file is sound, give it smaller chunks with h5repack"
            )
    declared = {name: _bytes_in(dataset.shape, dataset) for name, dataset in datasets.items()}
    least_size = sum(size // PLAUSIBLE_RATIO if name in filtered else size for name, size in declared.items())
    if least_size <= file_size:
        return 0
    held = {name: _held_bytes(dataset, file_size, filtered=name in filtered) for name, dataset in datasets.items()}
    unwritten = {name: max(declared[name] - held[name], 0) for name in datasets}
    if sum(unwritten.values()) > (MOST_UNWRITTEN_BYTES if allowance is None else allowance):
        name = max(unwritten, key=unwritten.__getitem__)
        raise InputError(
            f"{path}: {name} declares the shape {datasets[name].shape}, or {declared[name]:,} bytes, but the file "
            f"holds data for only {held[name]:,} of them; the rest was never written"
            + ("" if allowance is None else f"; {how_to_raise('expansion')}")
        )
    return sum(unwritten.values())


def check_loadable(datasets: Mapping[str, h5py.Dataset], path: Path, file_size: int) -> None:
    """`check_backed` for datasets that are read whole, which must not expand without bound either."""
    check_backed(datasets, path, file_size)
    if (size := sum(_bytes_in(dataset.shape, dataset) for dataset in datasets.values())) > most_expanded_bytes(
        file_size
    ):
        raise InputError(f"{path}: its metadata expands to {size:,} bytes; {how_to_raise('expansion')}")


def check_row_sizes(datasets: Mapping[str, h5py.Dataset], path: Path) -> None:
    """Even a field without rows has room made for one."""
    for name, dataset in datasets.items():
        if (size := _bytes_in((dataset.shape or ())[1:], dataset)) > MOST_ROW_BYTES:
            raise InputError(
                f"{path}: {name} declares rows of {size:,} bytes each; at most {MOST_ROW_BYTES:,} are read"
            )


def _held_bytes(dataset: h5py.Dataset, file_size: int, *, filtered: bool) -> int:
    """What the parts that were written come to, once decoded."""
    if filtered:
        return int(dataset.id.get_num_chunks()) * _bytes_in(dataset.chunks, dataset)
    return min(int(dataset.id.get_storage_size()), file_size)


def _bytes_in(shape: tuple[int, ...] | None, dataset: h5py.Dataset) -> int:
    return 0 if shape is None else math.prod(shape) * int(dataset.id.get_type().get_size())
