"""Checksums of fields, of whole buffers, and of other tools' files."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import deflate
import numpy as np

from replaycli.schema import Array, Field

CRC_POLYNOMIAL = 0xEDB88320


class FieldChecksum:
    """CRC-32 over a field's rows as little-endian bytes, so that chunking and compression don't change it."""

    def __init__(self) -> None:
        self._value = 0

    def add(self, rows: Array) -> None:
        little_endian = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
        # The same sum as zlib's, several times as fast.
        self._value = deflate.crc32(little_endian.reshape(-1).view(np.uint8).data, self._value)

    def __str__(self) -> str:
        return f"crc32:{self._value:08x}"


def joined_checksum(first: str, second: object, second_bytes: int) -> str | None:
    """A field's checksum over two runs of rows, from that of each. None unless the second is a CRC-32 too."""
    if not isinstance(second, str) or not re.fullmatch("crc32:[0-9a-f]{8}", second):
        return None
    one, other = (int(checksum.removeprefix("crc32:"), 16) for checksum in (first, second))
    # A CRC is a remainder of polynomials, and each bit that follows the first run multiplies its own by x.
    return f"crc32:{_times(one, _power_of_x(8 * second_bytes)) ^ other:08x}"


@lru_cache(1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << (31 - exponent)
    half = _power_of_x(exponent // 2)
    return _times(_times(half, half), _power_of_x(exponent % 2))


def _times(one: int, other: int) -> int:
    """The product of two polynomials modulo CRC-32's. The highest bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        if one >> bit & 1:
            product ^= other
        other = (other >> 1) ^ (CRC_POLYNOMIAL if other & 1 else 0)
    return product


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
