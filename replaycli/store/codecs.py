"""The compressions that replaycli writes: how to ask HDF5 for each, and how to decode a chunk without HDF5."""

import math
from array import array
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import deflate
import h5py

from replaycli.errors import InputError, OutputError, UsageError
from replaycli.optional import installed
from replaycli.reporting import listed

NONE, JPEG = "none", "jpeg"
FILTERS = {"gzip": 1, "lzf": 32000, "zstd": 32015}
"""HDF5's registered number for each."""
COMPRESSIONS = (*FILTERS, JPEG, NONE)
# Frames come out a tenth smaller than at the default level, and decode a sixth faster.
ZSTD_LEVEL = 6
MOST_OBJECTS_VISITED = 1000
INSTALL_ZSTD = 'pip install "replaycli[zstd]"'

Decode: TypeAlias = Callable[[list[bytes], list[int]], Iterable[Any]]
"""Takes stored chunks and their true sizes, and never gives more than that. Each thread needs its own."""


def check_compression(compression: str | None) -> None:
    """Refuse a compression that can't be written, so that callers can fail before they do the work."""
    if compression is not None and compression not in COMPRESSIONS:
        raise UsageError(f"--compression takes {listed(COMPRESSIONS)}, not {compression!r}")
    if compression == "zstd" and not _import_optional("hdf5plugin"):
        raise OutputError(f"zstd needs hdf5plugin; install it with {INSTALL_ZSTD}, or pass --compression gzip")


def creation_options(compression: str) -> dict[str, Any]:
    """Arguments for h5py's `create_dataset`."""
    return dict(import_module("hdf5plugin").Zstd(ZSTD_LEVEL)) if compression == "zstd" else {"compression": compression}


def filters_of(dataset: h5py.Dataset) -> list[int]:
    """The numbers of the dataset's HDF5 filters."""
    creation = dataset.id.get_create_plist()
    return [creation.get_filter(position)[0] for position in range(creation.get_nfilters())]


def compression_of(dataset: h5py.Dataset) -> str:
    """Which of our compressions is among the dataset's filters."""
    filters = filters_of(dataset)
    return next((name for name, number in FILTERS.items() if number in filters), NONE)


def largest_compression(datasets: Iterable[h5py.Dataset]) -> str:
    """The compression of the compressed dataset with the largest rows."""
    sizes = {
        (math.prod(dataset.shape[1:]) * dataset.dtype.itemsize, found)
        for dataset in datasets
        if (found := compression_of(dataset)) != NONE
    }
    return max(sizes, default=(0, NONE))[1]


def compression_in(file: h5py.File) -> str:
    """The compression of the first compressed dataset among the first objects of another tool's file."""
    remaining = iter(range(MOST_OBJECTS_VISITED))

    def visit(name: str, item: object) -> str | None:
        found = compression_of(item) if isinstance(item, h5py.Dataset) else NONE
        return found if found != NONE or next(remaining, None) is None else None

    return str(file.visititems(visit) or NONE)


def load_filters(dataset: h5py.Dataset, shown_as: str) -> None:
    """Make sure that h5py can read the dataset, or say what to install."""
    for number in filters_of(dataset):
        if not h5py.h5z.filter_avail(number) and not _import_optional("hdf5plugin"):
            kind = "zstd" if number == FILTERS["zstd"] else f"HDF5's filter {number}"
            raise InputError(f"{shown_as} is compressed with {kind}, which needs hdf5plugin; run {INSTALL_ZSTD}")


def decoder(compression: str) -> Decode | None:
    """A new decoder that releases the interpreter's lock, or None where only HDF5 can decode, as for LZF."""
    if compression == "gzip":
        return partial(map, deflate.zlib_decompress)
    if compression != "zstd" or (zstandard := _import_optional("zstandard")) is None:
        return None
    context, declared_size = zstandard.ZstdDecompressor(), zstandard.frame_content_size
    if "multi_decompress_to_buffer" in zstandard.backend_features:
        # One call for all: threads that took the interpreter's lock back after each frame would mostly wait for it.
        return lambda stored, sizes: context.multi_decompress_to_buffer(stored, array("Q", sizes).tobytes())
    # The library would allocate whatever size a frame declares.
    return partial(map, lambda one, size: context.decompress(one, size) if declared_size(one) <= size else b"")


# A failed import searches the path each time. Importing hdf5plugin registers its filters with HDF5.
_import_optional = cache(installed)
