"""The label by which shards that were written together are known as one set, and checks that a set is whole."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import h5py

from replaycli.errors import FormatError, InputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.store.hdf5 import member, open_hdf5, reading, subgroup
from replaycli.store.metadata import SHARD_ENTRY
from replaycli.store.paths import is_hdf5_name, is_shard_name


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
    """Make finished files, which are not yet in place, into a set. Its name is a hash of their checksums."""
    name = hashlib.sha256("".join(checksums).encode()).hexdigest()[:32]
    for number, path in enumerate(paths):
        raise_if_interrupted()
        with h5py.File(path, "r+", locking=False) as file:
            text = json.dumps(asdict(ShardLabel(name, number, len(paths))))
            file["metadata"].create_dataset(SHARD_ENTRY, data=text, track_times=False)


def read_label(file: h5py.File, path: Path) -> ShardLabel | None:
    """None for a file that is not a shard. A damaged label raises FormatError."""
    with reading(path):
        group = subgroup(file, "metadata", path)
        if group is None or SHARD_ENTRY not in group:
            return None
        entry = member(group, SHARD_ENTRY, path)
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            found = json.loads(entry[()] if entry.shape == () else "")
            label = ShardLabel(str(found["set"]), int(found["number"]), int(found["count"]))
            if 0 <= label.number < label.count:
                return label
    raise FormatError(f"{path}: metadata/{SHARD_ENTRY} is damaged: it does not give a set, a number and a count")


def label_at(path: Path) -> ShardLabel | None:
    """As `read_label`, but None for anything that is not a sound shard."""
    with suppress(InputError, OSError):
        if path.is_file() and h5py.is_hdf5(path):
            with open_hdf5(path) as file:
                return read_label(file, path)
    return None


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
    """Whether all are labels of the same set. It stops at the first that is not."""
    first = None
    return all(label is not None and label.set == (first := first or label.set) for label in labels)


def are_one_set(paths: Iterable[Path]) -> bool:
    """Whether these files are all shards that were written together."""
    return of_one_set(map(label_at, paths))


def would_join_set(target: Path) -> bool:
    """Whether a file at this resolved path would be read as a shard, in a folder that is a whole set of them."""
    if not _counts_as_shard(target):
        return False
    labels = []
    with suppress(OSError), os.scandir(target.parent) as entries:
        for file in filter(_counts_as_shard, map(Path, entries)):
            # The name is tested first, so that writing a file does not open every other file in its folder.
            if not is_shard_name(file) or (label := label_at(file)) is None:
                return False
            labels.append(label)
    return bool(labels) and missing_shards(labels) is None


def _counts_as_shard(path: Path) -> bool:
    return is_hdf5_name(path) and not path.name.startswith(".")
