"""Writing a set of shards: where a stream of blocks is cut, and the folder that the shards appear in together."""

import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain, groupby, permutations, takewhile
from operator import itemgetter
from pathlib import Path

import numpy as np

from replaycli.episodes.succession import episode_starts
from replaycli.errors import OutputError, UsageError
from replaycli.reporting import listed
from replaycli.schema import Block, Field
from replaycli.store.atomic import already_exists, atomic_folder, check_parent, writing
from replaycli.store.sharding.labels import label_at

BYTE_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# A shard up to this size is held until its rows are counted, so that it can be laid out for its very length.
MOST_HELD_BYTES = 1 << 25

_being_read: ContextVar[tuple[Path, ...]] = ContextVar("being_read", default=())


def cut_into_shards(
    blocks: Iterable[Block], size: int | str, fields: Mapping[str, Field]
) -> Iterator[tuple[Iterable[Block], int | None]]:
    """Each shard's blocks, and its number of rows if that is known. Use up each shard before taking the next.

    A shard ends with the episode in which it reaches `size`, uncompressed. No rows make one empty shard.
    """
    number, of_bytes = parse_shard_size(size)
    least_rows = max(number // max(sum(field.row_bytes for field in fields.values()), 1), 1) if of_bytes else number
    shard = None
    for _, shard in groupby(_numbered_pieces(blocks, least_rows), itemgetter(0)):
        yield _counted_if_small(map(itemgetter(1), shard))
    if shard is None:
        yield (), 0


def _numbered_pieces(blocks: Iterable[Block], least_rows: int) -> Iterator[tuple[int, Block]]:
    """The blocks, cut wherever a shard ends, each with the number of its shard."""
    shard, filled, previous_id = 0, 0, None
    for block in blocks:
        ids, start = block["episode_ids"], 0
        if not len(ids):
            continue
        starts = np.flatnonzero(episode_starts(ids, previous_id))
        previous_id = ids[-1]
        while True:
            later = starts[starts.searchsorted(min(start + least_rows - filled, len(ids))) :]
            stop = int(later[0]) if len(later) else len(ids)
            if stop > start:
                yield shard, {name: rows[start:stop] for name, rows in block.items()}
            filled += stop - start
            if not len(later):
                break
            shard, filled, start = shard + 1, 0, stop
            starts = later[1:]


def _counted_if_small(pieces: Iterator[Block]) -> tuple[Iterable[Block], int | None]:
    """A shard's blocks, and its number of rows unless it has more than `MOST_HELD_BYTES`."""
    held, held_bytes = [], 0
    for piece in pieces:
        # Whoever made the block may fill the same arrays again.
        held.append({name: rows.copy() for name, rows in piece.items()})
        held_bytes += sum(rows.nbytes for rows in piece.values())
        if held_bytes > MOST_HELD_BYTES:
            return chain(held, pieces), None
    return held, sum(len(piece["episode_ids"]) for piece in held)


def parse_shard_size(size: int | str) -> tuple[int, bool]:
    """The number in a count of rows or in a size such as `500MB`, and whether it is of bytes."""
    parts = re.fullmatch(r"(\d[\d,_]{0,24})|(\d{1,18}(?:\.\d+)?) ?([a-z]+)", str(size).lower())
    if isinstance(size, str | numbers.Integral) and parts and parts[3] in (None, *BYTE_UNITS):
        number = int(re.sub("[,_]", "", parts[1])) if parts[1] else int(float(parts[2]) * BYTE_UNITS[parts[3]])
        if number:
            return number, not parts[1]
    raise UsageError(f"--shard-size takes a number of rows from 1 up, or a size such as 500MB, not {size!r}")


def atomic_shard_folder(path: Path, *, force: bool) -> AbstractContextManager[Path]:
    """An empty folder to fill with shards, which takes the place of `path` only if the body finishes."""
    return atomic_folder(path, check_shard_folder, force=force)


@contextmanager
def atomic_shard_folders(paths: Sequence[Path], *, force: bool) -> Iterator[list[Path]]:
    """Several `atomic_shard_folder`s, which take their places in order, once all are written."""
    for outer, inner in permutations(paths, 2):
        if outer.resolve() in inner.resolve().parents:
            raise OutputError(f"can't write shards to {inner}: it is inside {outer}, which is written too")
    with ExitStack() as stack:
        yield [stack.enter_context(atomic_shard_folder(path, force=force)) for path in reversed(paths)][::-1]


def check_shard_folder(path: Path, *, force: bool) -> None:
    """Refuse a folder of shards that can't be written, so that callers can fail before they do the work."""
    check_parent(path)
    with writing(path):
        if not path.exists():
            return
        if not path.is_dir():
            raise OutputError(f"can't write shards to {path}: it is a file; name a folder with -o")
        if path.samefile(Path.cwd()):
            raise OutputError(f"can't write shards to {path}: it is the current folder; name a new one with -o")
        entries = sorted(path.iterdir())
    labels = list(filter(None, takewhile(bool, map(label_at, entries))))
    if len(labels) < len(entries):
        raise OutputError(
            f"can't write shards to {path}: it holds {entries[len(labels)].name}, which is not a shard that replaycli "
            "wrote, and even --force won't remove that; name another folder with -o"
        )
    if entries and not force:
        raise already_exists(path)
    if entries:
        read = {label for label in map(label_at, _being_read.get()) if label and label.set == labels[0].set}
        if read and (unread := [entry.name for entry, label in zip(entries, labels, strict=True) if label not in read]):
            raise OutputError(
                f"can't replace {path} with an edit of only some of its shards, since {listed(unread, 3)} would be "
                f"lost; give all of {path} as the input, or name another folder with -o"
            )


@contextmanager
def protecting_inputs(paths: Iterable[Path]) -> Iterator[None]:
    """Within the block, no output replaces a set of which these files are only a part."""
    token = _being_read.set((*_being_read.get(), *paths))
    try:
        yield
    finally:
        _being_read.reset(token)
