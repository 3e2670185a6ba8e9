"""Cuts a stream of blocks into shards, between episodes."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter

import numpy as np

from replaycli.errors import UsageError
from replaycli.schema import Block, Field

BYTE_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# A shard up to this size is held until its rows are counted, so that it can be laid out for its very length.
MOST_HELD_BYTES = 1 << 25


def parse_shard_size(size: int | str) -> tuple[int, bool]:
    """The number in a count of rows or in a size such as `500MB`, and whether it is of bytes."""
    parts = re.fullmatch(r"(\d[\d,_]{0,24})|(\d{1,18}(?:\.\d+)?) ?([a-z]+)", str(size).lower())
    if isinstance(size, str | numbers.Integral) and parts and parts[3] in (None, *BYTE_UNITS):
        number = int(re.sub("[,_]", "", parts[1])) if parts[1] else int(float(parts[2]) * BYTE_UNITS[parts[3]])
        if number:
            return number, not parts[1]
    raise UsageError(f"--shard-size takes a number of rows from 1 up, or a size such as 500MB, not {size!r}")


def shard_rows(size: int | str, fields: Mapping[str, Field]) -> int:
    number, of_bytes = parse_shard_size(size)
    return max(number // max(sum(field.row_bytes for field in fields.values()), 1), 1) if of_bytes else number


def cut_into_shards(blocks: Iterable[Block], least_rows: int) -> Iterator[tuple[Iterable[Block], int | None]]:
    """Each shard's blocks, and its number of rows if that is known. Use up each shard before taking the next.

    A shard ends with the episode in which it reaches `least_rows`. No rows make one empty shard.
    """
    shards = 0
    for _, numbered in groupby(_numbered_pieces(blocks, least_rows), itemgetter(0)):
        shards += 1
        yield _counted_if_small(map(itemgetter(1), numbered))
    if not shards:
        yield (), 0


def _numbered_pieces(blocks: Iterable[Block], least_rows: int) -> Iterator[tuple[int, Block]]:
    shard, filled, previous_id = 0, 0, None
    for block in blocks:
        ids, start = block["episode_ids"], 0
        if not len(ids):
            continue
        beginnings = np.flatnonzero(np.append(ids[0] != previous_id, ids[1:] != ids[:-1]))
        previous_id = ids[-1]
        while True:
            later = beginnings[beginnings.searchsorted(min(start + least_rows - filled, len(ids))) :]
            stop = int(later[0]) if len(later) else len(ids)
            if stop > start:
                yield shard, {name: rows[start:stop] for name, rows in block.items()}
            filled += stop - start
            if not len(later):
                break
            shard, filled, start = shard + 1, 0, stop
            beginnings = later[1:]


def _counted_if_small(pieces: Iterator[Block]) -> tuple[Iterable[Block], int | None]:
    held, held_bytes = [], 0
    for piece in pieces:
        # Whoever made the block may fill the same arrays again.
        held.append({name: rows.copy() for name, rows in piece.items()})
        held_bytes += sum(rows.nbytes for rows in piece.values())
        if held_bytes > MOST_HELD_BYTES:
            return chain(held, pieces), None
    return held, sum(len(piece["episode_ids"]) for piece in held)
