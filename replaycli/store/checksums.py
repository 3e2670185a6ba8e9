"""Checksums of fields, of whole buffers, and of other tools' files."""

import hashlib
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import deflate
import numpy as np

from replaycli.schema import Array, Field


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


def joined_checksums(
    fields: Mapping[str, Field], rows: Sequence[int], stored: Sequence[Mapping[str, str]]
) -> dict[str, str]:
    """Each field's checksum over shards with these rows and checksums, in a few numpy calls however many there are.

    No rows are read. A field is left out unless every shard has a CRC-32 for it.
    """
    pattern, parsed = re.compile("crc32:[0-9a-f]{8}"), {}
    for name in fields:
        texts = [one.get(name) for one in stored]
        if all(isinstance(text, str) and pattern.fullmatch(text) for text in texts):
            parsed[name] = [int(str(text)[-8:], 16) for text in texts]
    crcs = np.array([*parsed.values()], np.uint32).reshape(-1, len(rows))
    # The CRC is linear: each shard adds its own, carried on through as many zeros as there are bytes after it.
    after = np.outer([fields[name].row_bytes for name in parsed], sum(rows) - np.cumsum(rows)).astype(np.int64)
    starts = [byte << shift for shift in (0, 8, 16, 24) for byte in range(256)]
    tables = np.array([zlib.crc32(b"\0", crc) ^ zlib.crc32(b"\0") for crc in starts], np.uint32).reshape(4, 256)
    while after.any():
        crcs = np.where(after & 1, _carried(crcs, tables), crcs)
        after, tables = after >> 1, _carried(tables, tables)
    return {name: _format_crc(crc) for name, crc in zip(parsed, np.bitwise_xor.reduce(crcs, 1).tolist(), strict=True)}


def _carried(crcs: Array, tables: Array) -> Array:
    """CRCs after some zeros, given what those make of each value of each of a CRC's four bytes."""
    parts = [table.take(crcs >> 8 * place & 255) for place, table in enumerate(tables)]
    carried: Array = parts[0] ^ parts[1] ^ parts[2] ^ parts[3]
    return carried


def _format_crc(crc: int) -> str:
    return f"crc32:{crc:08x}"
