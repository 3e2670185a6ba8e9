"""Checksums of fields, of whole buffers, and of other tools' files."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from replaycli.schema import Array, Field


class FieldChecksum:
    """CRC-32 over a field's rows as little-endian bytes, so that chunking and compression don't change it."""

    def __init__(self) -> None:
        self._value = 0

    def add(self, rows: Array) -> None:
        little_endian = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
        self._value = zlib.crc32(little_endian.reshape(-1).view(np.uint8).data, self._value)

    def __str__(self) -> str:
        return f"crc32:{self._value:08x}"


def buffer_checksum(fields: Mapping[str, Field], rows: int, checksums: Mapping[str, str]) -> str:
    """One checksum for all of a buffer's rows, made from those of its fields."""
    digest = hashlib.sha256()
    for name in sorted(fields):
        shape = ",".join(map(str, (rows, *fields[name].shape)))
        digest.update(f"{name} {fields[name].dtype.name} {shape} {checksums.get(name)}\n".encode())
    return f"fields:{digest.hexdigest()[:32]}"


def file_checksum(paths: Iterable[Path]) -> str:
    """SHA-256 over the bytes of these files in turn. For one file, `sha256sum` gives the same."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 22):
                digest.update(piece)
    return f"sha256:{digest.hexdigest()}"
