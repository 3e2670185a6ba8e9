"""One zarr array as a column: its codecs are checked before zarr sees them, and each chunk is decoded once."""

import importlib
import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, OutputError, cause_of
from replaycli.schema import Array
from replaycli.sources.columns import Column
from replaycli.sources.files.opened import needed_library
from replaycli.sources.files.spool import RawColumn, Spool
from replaycli.sources.files.zarr_stores import ARRAY, NODE, ZarrFiles
from replaycli.sources.pickles.stand_ins import UnsupportedError

# These only turn bytes into numbers or text. Others, such as pickle, may run what a store tells them to.
PLAIN_CODECS = {
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "zfpy", "pcodec"),
    *("delta", "fixedscaleoffset", "quantize", "bitround", "packbits", "shuffle", "astype"),
    *("crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"),
    *("bytes", "transpose", "sharding_indexed", "vlen-utf8", "vlen-bytes"),
}
IMAGE_CODECS = {
    f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegls", "jpegxl", "jpegxr", "png", "webp", "avif", "qoi")
}
HELD_BYTES = 1 << 23
"""The most that an array keeps in memory of chunks that hold the same rows. More go to a temporary file."""
# zarr 3 takes kilobytes for each chunk that it is asked for, however small.
MOST_AT_ONCE = 256
BLOSC_HEADER_BYTES = 16

_Piece = tuple[tuple[slice, ...], Column]
"""A part of the array, and its values."""


class ZarrColumn:
    """The array that the file `description` describes. It keeps the chunks of its last read, for the next one."""

    def __init__(self, files: ZarrFiles, description: str, spool: Spool) -> None:
        self._files, self._spool, self._zarr = files, spool, needed_library("zarr", "zarr stores")
        self._folder, self.format = description[: description.rfind("/") + 1], 3 if description.endswith(NODE) else 2
        self._is_zarr_2 = self._zarr.__version__.startswith("2.")
        if self._is_zarr_2 and self.format == 3:
            raise UnsupportedError(
                f"it is in zarr's format 3, which zarr {self._zarr.__version__} can't read; under Python 3.11 or "
                "later, run: pip install 'zarr>=3'"
            )
        _check_codecs(stated := files.json(description))
        self._description = {NODE if self.format == 3 else ARRAY: self._as_stored(files.read(description))}
        self._store = dict(self._description)
        try:
            # zarr warns of what other programs might not read.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._array = self._zarr.open_array(self._store, mode="r")
        except Exception as error:
            raise InputError(f"zarr can't open it ({type(error).__name__}: {error})") from error
        self.shape: tuple[int, ...] = self._array.shape
        self.chunks: tuple[int, ...] = self._array.chunks
        self.dtype: np.dtype[Any] = (
            self._array.dtype.newbyteorder("=") if self._array.dtype.kind != "T" else np.dtype("O")
        )
        self.fill_value = self._array.fill_value
        self._shards: tuple[int, ...] | None = getattr(self._array, "shards", None)
        self._separator = stated.get("dimension_separator") or "."
        self._held: list[_Piece] = []
        last = stated.get("compressor") or (stated.get("codecs") or [None])[-1]
        self._ends_in_blosc = isinstance(last, dict) and str(last.get("id") or last.get("name")).endswith("blosc")
        if 0 in self.chunks and 0 not in self.shape:
            raise InputError(f"{description} is damaged: its chunks are empty")

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    def keys(self, part: Sequence[slice] | None = None) -> Iterator[str]:
        """The files that hold a part of the array, or all of it."""
        part = [slice(0, size) for size in self.shape] if part is None else part
        for place in _places(part, self._shards or self.chunks):
            if self.format == 3:
                yield self._array.metadata.encode_chunk_key(place)
            else:
                yield self._separator.join(map(str, place)) or "0"

    def decoded(self, part: tuple[slice, ...]) -> Array:
        """A part of the array, with the fill value where it has no chunk."""
        read = self._files.mapped if self._shards else self._whole_chunk
        keys = [key for key in self.keys(part) if self._folder + key in self._files.names]
        self._store.update((key, self._as_stored(read(self._folder + key))) for key in keys)
        try:
            return np.asarray(self._array[part], self.dtype)
        except Exception as error:
            place = f"{self._folder}{keys[0] if keys else ''}" + f" to {keys[-1]}" * (len(keys) > 1) if keys else ""
            raise InputError(f"the chunk {place} is damaged ({type(error).__name__}: {error})") from error
        finally:
            for key in keys:
                del self._store[key]

    def _whole_chunk(self, name: str) -> bytes:
        """Blosc trusts the size in a chunk's header, and would read on past the end of one that was cut."""
        data = self._files.read(name)
        if self._ends_in_blosc and len(data) < max(int.from_bytes(data[12:16], "little"), BLOSC_HEADER_BYTES):
            raise InputError(f"the chunk {name} is damaged: it is shorter than its header says")
        return data

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        if not found.size:
            return found
        self._hold(start, stop)
        for (own, *across), values in self._held:
            first, last = max(start, own.start), min(stop, own.stop)
            found[(slice(first - start, last - start), *across)] = values[first - own.start : last - own.start]
        return found

    def _hold(self, start: int, stop: int) -> None:
        """Hold the chunks that these rows lie in, and no others."""
        self._held = [piece for piece in self._held if piece[0][0].start < stop and start < piece[0][0].stop]
        step, across = self.chunks[0], [slice(0, size) for size in self.shape[1:]]
        start, stop = start // step * step, min(-(-stop // step) * step, self.shape[0])
        held = [part[0] for part, _ in self._held] or [slice(stop, stop)]
        gaps = (start, min(rows.start for rows in held)), (max(rows.stop for rows in held), stop)
        is_large = min(step, self.shape[0]) * math.prod(self.shape[1:]) * self.dtype.itemsize > HELD_BYTES
        most = step * MOST_AT_ONCE
        for part in [
            (slice(row, min(row + most, end)), *across) for begin, end in gaps for row in range(begin, end, most)
        ]:
            if is_large and not self.dtype.hasobject:
                self._unpack(part)
            else:
                self._held.append((part, self.decoded(part)))

    def _unpack(self, part: tuple[slice, ...]) -> None:
        """Hold a part in temporary files, so that only one of its chunks is ever in memory."""
        in_use = {f"{rows.start // self.chunks[0]}" for (rows, *_), _ in self._held}
        try:
            for old in self._scratch.iterdir():
                if old.name not in in_use:
                    old.unlink()
            for place in _places(part, self.chunks):
                sides = zip(place, self.chunks, self.shape, strict=True)
                chunk = tuple(slice(index * step, min((index + 1) * step, size)) for index, step, size in sides)
                with (path := self._scratch / str(place[0])).open("ab") as file:
                    offset = file.tell()
                    self.decoded(chunk).tofile(file)
                shape = tuple(side.stop - side.start for side in chunk)
                self._held.append((chunk, RawColumn(path, offset, self.dtype, shape)))
        except OSError as error:
            raise OutputError(f"can't unpack into {self._scratch.parent}: {cause_of(error)}; set TMPDIR") from error

    @cached_property
    def _scratch(self) -> Path:
        (folder := self._spool.new_file()).mkdir()
        return folder

    def _as_stored(self, data: bytes | Array) -> Any:
        """Bytes as a store in memory has them."""
        return data if self._is_zarr_2 else self._zarr.core.buffer.cpu.Buffer.from_bytes(data)


def _places(part: Sequence[slice], steps: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Where the chunks of a part lie in the grid of them."""
    sides = zip(part, steps, strict=True)
    return product(*(range(side.start // step, -(-side.stop // step)) if step else () for side, step in sides))


def _check_codecs(stated: dict[str, Any]) -> None:
    names = {name.removeprefix("numcodecs.") for name in _codecs_in(stated)}
    if others := sorted(names - PLAIN_CODECS - IMAGE_CODECS):
        raise UnsupportedError(
            f"it is stored with the codec {others[0]}, which is not known to be safe from running code; if you trust "
            "it, load it with zarr, and save it as numbers or text"
        )
    if images := sorted(names & IMAGE_CODECS):
        try:
            importlib.import_module("imagecodecs.numcodecs").register_codecs(images, verbose=False)
        except ImportError:
            raise UnsupportedError(f"its codec {images[0]} needs a library; run: pip install imagecodecs") from None


def _codecs_in(stated: dict[str, Any]) -> Iterator[str]:
    """The name of each codec, in either format's words, and of those within them."""
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        for codec in filter(None, stated[key] if isinstance(stated.get(key), list) else [stated.get(key)]):
            if not isinstance(codec, dict):
                yield str(codec)
                continue
            settings = codec["configuration"] if isinstance(codec.get("configuration"), dict) else {}
            yield from (str(one[word]) for one in (codec, settings) for word in ("id", "name") if word in one)
            yield from _codecs_in(settings)
