"""Checksums of fields, of whole buffers, and of other tools' files."""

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

    _value = 0

    def add(self, rows: Array) -> None:
        little_endian = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
        # The same sum as zlib's, several times as fast.
        self._value = deflate.crc32(little_endian.reshape(-1).view(np.uint8).data, self._value)

    def __str__(self) -> str:
        return _format_crc(self._value)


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


def joined_checksums(fields: Mapping[str, Field], parts: Iterable[tuple[int, Mapping[str, str]]]) -> dict[str, str]:
    """Each field's checksum over several runs of rows, from each run's length and checksums. No rows are read.

    A field is left out unless every run has a CRC-32 for it.
    """
    sums = dict.fromkeys(fields, 0)
    for rows, checksums in parts:
        # A CRC is a remainder of polynomials, and each bit that follows a run multiplies the run's own by x.
        sums = {
            name: _times(so_far, _power_of_x(8 * rows * fields[name].row_bytes)) ^ crc
            for name, so_far in sums.items()
            if (crc := _parse_crc(checksums.get(name))) is not None
        }
    return {name: _format_crc(crc) for name, crc in sums.items()}


def _format_crc(crc: int) -> str:
    return f"crc32:{crc:08x}"


def _parse_crc(text: object) -> int | None:
    match = re.fullmatch("crc32:([0-9a-f]{8})", text) if isinstance(text, str) else None
    return int(match[1], 16) if match else None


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
