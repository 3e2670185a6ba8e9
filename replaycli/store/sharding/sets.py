"""The label by which shards that were written together know each other, and the folder that they appear in."""

from __future__ import annotations

import hashlib
import json
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from itertools import chain, groupby, permutations, takewhile
from operator import itemgetter
from pathlib import Path

import h5py
import numpy as np

from replaycli.episodes.succession import episode_starts
from replaycli.errors import FormatError, InputError, OutputError, UsageError, cause_of
from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import listed
from replaycli.schema import Block, Field
from replaycli.store.atomic import check_parent, drafted_folder
from replaycli.store.hdf5 import member, open_hdf5, reading
from replaycli.store.metadata import SHARD_ENTRY
from replaycli.store.paths import is_hdf5_name, is_shard_name

_being_read: ContextVar[tuple[Path, ...]] = ContextVar("being_read", default=())


@dataclass(frozen=True)
class ShardLabel:
    """Shard `number`, from 0, of the `count` that make up `set`."""

    set: str
    number: int
    count: int

    def follows(self, other: ShardLabel | None) -> bool:
        return other is not None and (self.set, self.number) == (other.set, other.number + 1)


def shard_name(number: int) -> str:
    return f"shard-{number:05}.h5"


def label_shards(paths: Sequence[Path], checksums: Iterable[str]) -> None:
    """Make finished files, which are not yet in place, into a set. Its name follows from their rows."""
    name = hashlib.sha256("".join(checksums).encode()).hexdigest()[:32]
    for number, path in enumerate(paths):
        raise_if_interrupted()
        with h5py.File(path, "r+", locking=False) as file:
            text = json.dumps(asdict(ShardLabel(name, number, len(paths))))
            file["metadata"].create_dataset(SHARD_ENTRY, data=text, track_times=False)


def read_label(file: h5py.File, path: Path) -> ShardLabel | None:
    with reading(path):
        group = member(file, "metadata", path) if "metadata" in file else None
        if not isinstance(group, h5py.Group) or SHARD_ENTRY not in group:
            return None
        entry = member(group, SHARD_ENTRY, path)
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            found = json.loads(entry[()] if entry.shape == () else "")
            label = ShardLabel(str(found["set"]), int(found["number"]), int(found["count"]))
            if 0 <= label.number < label.count:
                return label
    raise FormatError(f"{path}: metadata/{SHARD_ENTRY} is damaged: it does not give a set, a number and a count")


def missing_shards(labels: Iterable[ShardLabel | None]) -> str | None:
    """A phrase for what the first incomplete set lacks, or None if all are whole."""
    present: dict[tuple[str, int], set[int]] = {}
    for label in filter(None, labels):
        present.setdefault((label.set, label.count), set()).add(label.number)
    for (_, count), found in present.items():
        if len(found) < count:
            first = next(number for number in range(count) if number not in found)
            others = count - len(found) - 1
            return f"lacks {shard_name(first)}{f' and {others:,} more' * bool(others)} of a set of {count:,} shards"
    return None


def of_one_set(labels: Iterable[ShardLabel | None]) -> bool:
    first = None
    return all(label is not None and label.set == (first := first or label.set) for label in labels)


def are_one_set(paths: Iterable[Path]) -> bool:
    """Whether these files are all shards that were written together."""
    return of_one_set(map(label_at, paths))


@contextmanager
def being_read(paths: Iterable[Path]) -> Iterator[None]:
    """Within the block, no output replaces a set of which these files are only a part."""
    token = _being_read.set((*_being_read.get(), *paths))
    try:
        yield
    finally:
        _being_read.reset(token)


def check_outside_sets(path: Path) -> None:
    """Refuse an HDF5 file in a folder that is a whole set of shards, which could not be opened afterwards."""
    target, labels = path.resolve(), []
    if not _counts_as_shard(target):
        return
    with suppress(OSError), os.scandir(target.parent) as entries:
        for file in filter(_counts_as_shard, map(Path, entries)):
            # The name is asked first, so that writing a file does not open whatever lies beside it.
            if not is_shard_name(file) or (label := label_at(file)) is None:
                return
            labels.append(label)
    if labels and missing_shards(labels) is None:
        folder = path.parent if path.parent.name and path.parent.resolve() == target.parent else target.parent
        raise OutputError(
            f"can't write {path}: its folder is a set of shards, which that would break; name an output outside "
            f"{folder} with -o"
        )


def check_folder_output(path: Path, *, force: bool) -> None:
    """Refuse a folder of shards that can't be written, so that callers can fail before they do the work."""
    check_parent(path)
    try:
        if not path.exists():
            return
        if not path.is_dir():
            raise OutputError(f"can't write shards to {path}: it is a file; name a folder with -o")
        if path.samefile(Path.cwd()):
            raise OutputError(f"can't write shards to {path}: it is the current folder; name a new one with -o")
        entries = sorted(path.iterdir())
    except OSError as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error
    labels = list(filter(None, takewhile(bool, map(label_at, entries))))
    if len(labels) < len(entries):
        raise OutputError(
            f"can't write shards to {path}: it holds {entries[len(labels)].name}, which is not a shard that replaycli "
            "wrote, and even --force won't remove that; name another folder with -o"
        )
    if entries and not force:
        raise OutputError(f"{path} already exists; pass --force to replace it, or name another output with -o")
    if entries:
        own = {label for label in map(label_at, _being_read.get()) if label and label.set == labels[0].set}
        if own and (unread := [entry.name for entry, label in zip(entries, labels, strict=True) if label not in own]):
            raise OutputError(
                f"can't replace {path} with an edit of only some of its shards, since {listed(unread, 3)} would be "
                f"lost; give all of {path} as the input, or name another folder with -o"
            )


def atomic_folder(path: Path, *, force: bool) -> AbstractContextManager[Path]:
    """An empty folder to fill with shards, which takes the place of `path` only if the body finishes."""
    return drafted_folder(path, check_folder_output, force=force)


@contextmanager
def atomic_folders(paths: Sequence[Path], *, force: bool) -> Iterator[list[Path]]:
    """Several `atomic_folder`s, which take their places in order, once all are written."""
    for outer, inner in permutations(paths, 2):
        if outer.resolve() in inner.resolve().parents:
            raise OutputError(f"can't write shards to {inner}: it is inside {outer}, which is written too")
    with ExitStack() as stack:
        yield [stack.enter_context(atomic_folder(path, force=force)) for path in reversed(paths)][::-1]


def _counts_as_shard(path: Path) -> bool:
    return is_hdf5_name(path) and not path.name.startswith(".")


def label_at(path: Path) -> ShardLabel | None:
    """None for anything but a sound shard."""
    try:
        if not path.is_file() or not h5py.is_hdf5(path):
            return None
        with open_hdf5(path) as file:
            return read_label(file, path)
    except (InputError, OSError):
        return None


# JOINED: Cuts a stream of blocks into shards, between episodes.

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
        beginnings = np.flatnonzero(episode_starts(ids, previous_id))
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
