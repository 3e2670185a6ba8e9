"""Finds the summaries of many files, so that HDF5 need not open each: in their footers, or in the user's cache.

A summary is used only while its seal holds. Any other file is summarized anew, so nothing here needs a lock, and a
failure to read or to store one costs only time.
"""

from __future__ import annotations

import hashlib
import os
import stat
import struct
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from replaycli.interrupts import raise_if_interrupted
from replaycli.limiting import Limits, current_limits
from replaycli.store.file_buffer import Stamp, stamp_of
from replaycli.store.paths import is_hdf5_name
from replaycli.store.sharding.records import KIND, RecordReader, as_record
from replaycli.store.sharding.summaries import Summary, opened, summarize
from replaycli.store.temporary import scratch

# HDF5 opens fewer in about the time that a command takes to start.
LEAST_FILES = 32
# These bound the memory of the tables. For a file with more, HDF5 takes longer to list them than to open it.
MOST_CHUNKS, MOST_CHUNKS_A_FILE = 1 << 21, 1 << 12
MOST_INDEX_BYTES, MOST_CACHE_BYTES = 1 << 26, 1 << 28
INDEX_SUFFIX = ".replaycli-index"
FOOTER_MARK = b"\x89summary"
# What follows the record in a footer: its length, and the mark.
_TRAILER = struct.Struct(f"<Q{len(FOOTER_MARK)}s")
# What comes before a file's name and its record in the cache: their lengths.
_LENGTHS = struct.Struct("<II")


class Known(NamedTuple):
    """A summary, and the stamp that its file had when the seal held."""

    summary: Summary
    stamp: Stamp


class Index(dict[Path, Known]):
    """What is known of the files of one dataset, while it is being opened."""

    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._tried: set[Path] = set()
        self._reader = RecordReader()

    def add(self, paths: Iterable[Path]) -> None:
        """Look these files up, if they are many. Only sound, finished replaycli files become known."""
        files = [path for path in paths if path not in self._tried and is_hdf5_name(path)]
        if not self._enabled or not _is_indexed(len(files)):
            return
        self._tried.update(files)
        cache, most_chunks = _Cache(files), _most_chunks(len(files))
        try:
            for path in files:
                raise_if_interrupted()
                with suppress(OSError), opened(path) as descriptor:
                    if known := self._find(path, descriptor, cache, most_chunks):
                        self[path] = known
        finally:
            cache.save()

    def _find(self, path: Path, descriptor: int, cache: _Cache, most_chunks: int) -> Known | None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return None
        footer = _footer_of(descriptor, status.st_size)
        summary = self._sealed(footer, descriptor, status.st_size - len(footer) - _TRAILER.size)
        summary = summary or self._sealed(cache.get(path), descriptor, status.st_size)
        if summary is None and (fresh := summarize(path, descriptor, status.st_size, most_chunks)):
            cache.set(path, record := as_record(fresh))
            summary = self._reader.summary(record)
        return Known(summary, stamp_of(status)) if summary else None

    def _sealed(self, record: bytes, descriptor: int, size: int) -> Summary | None:
        summary = self._reader.summary(record) if record else None
        return summary if summary and summary.seal.size == size and summary.seal.holds(descriptor) else None


def add_footers(paths: Sequence[Path]) -> None:
    """Append its summary to each shard of a set that is not yet in place. HDF5 reads nothing past its own end."""
    for path in paths if _is_indexed(len(paths)) else ():
        raise_if_interrupted()
        with path.open("r+b") as file:
            if summary := summarize(path, file.fileno(), file.seek(0, os.SEEK_END), _most_chunks(len(paths))):
                record = as_record(summary)
                file.write(record + _TRAILER.pack(len(record), FOOTER_MARK))


def _is_indexed(files: int) -> bool:
    """Under other limits on what HDF5 files may hold, a file could be refused that a summary vouches for."""
    limits = [(one.nesting, one.expansion, one.sharing) for one in (current_limits(), Limits())]
    return files >= LEAST_FILES and sys.platform != "win32" and limits[0] == limits[1]


def _most_chunks(files: int) -> int:
    return min(MOST_CHUNKS // files, MOST_CHUNKS_A_FILE)


def _footer_of(descriptor: int, size: int) -> bytes:
    """The record at the end of a file, or nothing."""
    end = size - _TRAILER.size
    trailer = os.pread(descriptor, _TRAILER.size, max(end, 0))
    length, mark = _TRAILER.unpack(trailer.rjust(_TRAILER.size))
    has_footer = mark == FOOTER_MARK and length <= min(end, MOST_INDEX_BYTES)
    return os.pread(descriptor, length, end - length) if has_footer else b""


class _Cache:
    """The records of files without a sound footer, in one index for the folder that they are below."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._room = MOST_INDEX_BYTES // len(files)
        common = os.fsencode(os.path.commonprefix([*map(str, files)]))  # noqa: RUF071
        self._root = common[: common.rfind(b"/") + 1]
        self._fresh: dict[bytes, bytes] = {}

    def get(self, file: Path) -> bytes:
        return self._records.get(self._name_of(file), b"")

    def set(self, file: Path, record: bytes) -> None:
        if len(record) <= self._room:
            self._fresh[self._name_of(file)] = record

    def save(self) -> None:
        if not self._fresh:
            return
        # Another pattern may name other files of the folder.
        records = {name: record for name, record in self._records.items() if os.path.lexists(self._root + name)}
        with suppress(OSError):
            (path := self._path()).parent.mkdir(0o700, parents=True, exist_ok=True)
            with scratch(path.parent) as draft:
                draft.chmod(0o600)
                with draft.open("wb") as file:
                    for name, record in (records | self._fresh).items():
                        file.write(_LENGTHS.pack(len(name), len(record)) + name + record)
                draft.replace(path)
            _prune(path.parent)

    @cached_property
    def _records(self) -> dict[bytes, bytes]:
        records, start = {}, 0
        with suppress(OSError, struct.error):
            stored = self._path().read_bytes()
            while start < len(stored):
                name, record = _LENGTHS.unpack_from(stored, start)
                middle = start + _LENGTHS.size + name
                records[stored[middle - name : middle]] = stored[middle : middle + record]
                start = middle + record
        return records

    def _path(self) -> Path:
        return _cache_folder() / f"{hashlib.sha256(KIND + os.path.realpath(self._root)).hexdigest()[:32]}{INDEX_SUFFIX}"

    def _name_of(self, file: Path) -> bytes:
        return os.fsencode(file)[len(self._root) :]


def _cache_folder() -> Path:
    if named := os.environ.get("REPLAYCLI_CACHE"):
        return Path(named)
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):  # noqa: PTH111
        if Path(base).is_absolute():
            return Path(base, "replaycli")
    raise FileNotFoundError("this user has no home")


def _prune(folder: Path) -> None:
    """Remove the oldest indexes beyond `MOST_CACHE_BYTES`."""
    statuses = {path: path.stat() for path in folder.glob(f"*{INDEX_SUFFIX}")}
    total = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        if (total := total + statuses[path].st_size) > MOST_CACHE_BYTES:
            path.unlink()
