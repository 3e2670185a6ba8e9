"""The CRC-32s of a dataset's fields from those of its shards, in a few numpy calls however many shards there are."""

import re
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from replaycli.schema import Array, Field


def joined_crcs(
    fields: Mapping[str, Field], rows: Sequence[int], stored: Sequence[Mapping[str, str]]
) -> dict[str, str]:
    """Each field's checksum over shards with these rows and checksums. It is left out unless all have a CRC for it."""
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
    return {name: f"crc32:{crc:08x}" for name, crc in zip(parsed, np.bitwise_xor.reduce(crcs, 1).tolist(), strict=True)}


def _carried(crcs: Array, tables: Array) -> Array:
    """CRCs after some zeros, given what those make of each value of each of a CRC's four bytes."""
    parts = [table.take(crcs >> 8 * place & 255) for place, table in enumerate(tables)]
    carried: Array = parts[0] ^ parts[1] ^ parts[2] ^ parts[3]
    return carried
