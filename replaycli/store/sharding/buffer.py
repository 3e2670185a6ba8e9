"""Many finished files, read as one buffer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.episodes.numbering import ID_GAP
from replaycli.errors import InputError
from replaycli.labels import Recoder
from replaycli.public import public
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, Field, in_standard_order, known_flags
from replaycli.store.buffer import MOST_BLOCK_ROWS, Buffer, Gather, gatherer
from replaycli.store.codecs import NONE
from replaycli.store.descriptions import same_descriptions
from replaycli.store.file_buffer import FileBuffer, closed_file, identity_of, pools_of
from replaycli.store.joined_fields import kind_of, text_or_numbers, with_joined_labels, with_joined_names
from replaycli.store.joins import SOURCE_IDS, check_normalized_alike
from replaycli.store.metadata import Metadata
from replaycli.store.sharding.index import Index, Known
from replaycli.store.sharding.joint_map import ShardMap
from replaycli.store.sharding.labels import ShardLabel, missing_shards, of_one_set
from replaycli.store.sharding.metadata import (
    SourceNumbering,
    common_metadata,
    merged_metadata,
    number_sources,
    with_provenance,
)
from replaycli.store.sharding.summaries import Summary, place_of, read_rows

# Each takes two descriptors, and a process may be allowed as few as 256.
MOST_OPEN_SHARDS = 24
# What a buffer works out from its shards when it is first needed.
_CACHES = ("metadata", "_numberings", "_recoders", "_summaries")


@public
class ShardedBuffer(Buffer):
    """The rows of several files in turn. Few of them are open at any time.

    Episode ids are raised where they must be, so that they never decrease and skip between shards that are not known
    to follow each other. So are source ids, where they would collide. A shard without `next_known`, or without a
    field's `NAME_known`, has that value in every row. Codes of text are read as those of one table, in which the first
    file's keep their meaning.
    """

    # The default is for pickles from before source ids were raised.
    _source_shifts: Array | None = None

    def __init__(
        self,
        path: Path,
        files: Sequence[Path],
        *,
        mapped: bool,
        shown_as: Mapping[Path, Path],
        index: Mapping[Path, Known] | None = None,
    ) -> None:
        self.path, self._mapped = path, mapped
        self._shards: list[FileBuffer] = []
        self.labels: list[ShardLabel | None] = []
        self._open: dict[int, None] = {}
        self._map: ShardMap | None = None
        self._some_normalized = False
        id_ranges, summaries = [], {}
        for number, file in enumerate(files):
            if index and (known := index.get(file)):
                summaries[number] = summary = known.summary
                shard = closed_file(file, known.stamp, summary.outline, summary.metadata)
                label, ids, normalized = summary.label, summary.ids, summary.normalized
            else:
                with FileBuffer(file, mapped=mapped) as shard:
                    shard.path = shown_as.get(file, file)
                    label, ids, normalized = place_of(shard)
            shard.path = shown_as.get(file, file)
            self._shards.append(shard)
            _check_alike(self._shards[0], shard)
            self.labels.append(label)
            id_ranges.append(ids)
            self._some_normalized |= normalized
        vars(self)["_summaries"] = summaries
        self.fields = in_standard_order({name: field for own in self._field_sets() for name, field in own.items()})
        if not all(same_descriptions(self.fields, own) for own in self._field_sets()):
            self._join_descriptions()
        self._absolute_path = self._shards[0].path.absolute()
        self._starts = np.cumsum([0, *map(len, self._shards)], dtype=np.int64)
        self._id_shifts = _id_shifts(id_ranges, self.labels, path)
        if SOURCE_IDS in self.fields and not of_one_set(self.labels):
            shifts = [one.shift for one in self._numberings if one.in_rows]
            self._source_shifts = np.array(shifts, self.fields[SOURCE_IDS].dtype) if any(shifts) else None
            self.close()

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def shards(self) -> tuple[Path, ...]:
        return tuple(shard.path for shard in self._shards)

    @property
    def compression(self) -> str:
        return next((shard.compression for shard in self._shards if shard.compression != NONE), NONE)

    @property
    def store_once(self) -> bool:
        return any(shard.store_once for shard in self._shards)

    @cached_property
    def metadata(self) -> Metadata:
        """What the files agree on."""
        return self._with_provenance(common_metadata(self._with_metadata()))

    def join_metadata(self, reporter: Reporter, rule: str | None = None) -> None:
        """Keep all the files' metadata, with the checks and in the form of `merge`. `rule` overrides their own."""
        numberings = self._numberings
        warn_of_names(self, reporter)
        merged = merged_metadata(self._with_metadata(), self.fields, numberings, reporter, rule)
        vars(self)["metadata"] = self._with_provenance(merged)
        if self._source_shifts is not None:
            raised = (
                f"by {one.shift} in {path}" for one, path in zip(numberings, self.shards, strict=True) if one.shift
            )
            reporter.note(f"{SOURCE_IDS} would collide, and are raised {listed(raised, 4)}")

    def check_scales(self, reporter: Reporter) -> None:
        """Warn of files that were not normalized alike. Metadata is read only if some were normalized."""
        if self._some_normalized and not of_one_set(self.labels):
            check_normalized_alike({shard.path: shard.metadata for shard in self._with_metadata()}, reporter)

    def shard_bounds(self) -> list[int]:
        """Each shard's first row, and then the number of rows."""
        return [int(start) for start in self._starts]

    def open_shard(self, number: int) -> FileBuffer:
        """A shard to read from, with its ids as stored. The least recently used one is closed to make room."""
        self._open.pop(number, None)
        self._open[number] = None
        if len(self._open) > MOST_OPEN_SHARDS:
            oldest = next(iter(self._open))
            del self._open[oldest]
            self._shards[oldest].close()
        return self._shards[number]

    def excerpt(self, start: int, stop: int) -> ShardedBuffer:
        """A copy that can `read` this range of rows and no others, and knows only their shards, so it pickles small."""
        first = min(int(self._shard_of(np.array(start))), len(self._shards) - 1)
        own = slice(first, max(int(self._starts.searchsorted(stop)), first + 1))
        # `copy` would go through the pickled state, at a cost for every shard.
        part = object.__new__(ShardedBuffer)
        vars(part).update(vars(self), _open={}, _map=None, _bounds=None)
        part._shards, part.labels = [copy(shard) for shard in self._shards[own]], self.labels[own]
        part._starts, part._id_shifts = self._starts[first : own.stop + 1], self._id_shifts[own]
        part._source_shifts = None if self._source_shifts is None else self._source_shifts[own]
        for whole in _CACHES:
            vars(part).pop(whole, None)
        return part

    def close(self) -> None:
        for number in self._open:
            self._shards[number].close()
        self._open, self._map = {}, None

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _CACHES}
        return state | {"labels": [label and asdict(label) for label in self.labels], "_open": {}, "_map": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, labels=[label and ShardLabel(**label) for label in state["labels"]])
        # Some older pickles hold this cache.
        vars(self).pop("_numberings", None)

    def _move_paths(self, folder: Path) -> None:
        for buffer in (self, *self._shards):
            buffer.path = folder / buffer.path

    def _read(self, start: int, stop: int, names: list[str]) -> Block:
        block = {name: self.fields[name].empty(stop - start) for name in names}
        for number in range(int(self._shard_of(np.array(start))), int(self._starts.searchsorted(stop))):
            first = int(self._starts[number])
            low, high = max(start, first), min(stop, int(self._starts[number + 1]))
            rows = self._read_shard(number, low - first, high - first, self._stored(number, names))
            self._copy_rows(number, rows, block, slice(low - start, high - start))
        return block

    def _read_shard(self, number: int, start: int, stop: int, names: list[str]) -> Block:
        summary = self._summaries.get(number)
        rows = read_rows(self._shards[number], summary, range(start, stop), names) if summary else None
        return self.open_shard(number).read(start, stop, fields=names) if rows is None else rows

    def _gatherer(self, names: list[str]) -> Gather:
        if self._map is None:
            self._map = ShardMap(self._shards if self._mapped else (), self._summaries, self.open_shard, str(self.path))
        mapped, gather_mapped = self._map.gatherer({name: self.fields[name] for name in names})
        others = [name for name in names if name not in mapped]
        shifts = {name: by_shard for name, by_shard in self._shifts().items() if name in mapped}
        lacks = {name: np.array([name not in shard.fields for shard in self._shards]) for name in mapped}
        lacks = {name: by_shard for name, by_shard in lacks.items() if by_shard.any()}
        recoders = {name: recoder for name, recoder in self._recoders.items() if name in mapped}
        if not (others or shifts or lacks or recoders):
            return gather_mapped

        def gather(indices: Array) -> Block:
            block, numbers = gather_mapped(indices), self._shard_of(indices)
            for name, by_shard in shifts.items():
                block[name] += by_shard.take(numbers)
            for name, by_shard in lacks.items():
                block[name] |= by_shard.take(numbers)
            for name, recoder in recoders.items():
                block[name][...] = recoder.recoded(block[name], numbers)
            if not others:
                return block
            block |= self._gather_shard_by_shard(indices, others)
            return {name: block[name] for name in names}

        return gather

    def _gather_shard_by_shard(self, indices: Array, names: list[str]) -> Block:
        """For fields that some shard has in a layout that can't be mapped."""
        flat = indices.reshape(-1)
        numbers = self._shard_of(flat)
        block = {name: self.fields[name].empty(len(flat)) for name in names}
        # Those that are open go first, before the others push them out.
        for number in sorted(np.unique(numbers).tolist(), key=lambda number: number not in self._open):
            places = np.flatnonzero(numbers == number)
            gather = gatherer(self.open_shard(number), self._stored(number, names))
            self._copy_rows(number, gather(flat[places] - self._starts[number]), block, places)
        return {name: rows.reshape(indices.shape + self.fields[name].shape) for name, rows in block.items()}

    def _copy_rows(self, number: int, rows: Block, block: Block, places: Array | slice) -> None:
        """Put a shard's rows at these places of `block`, with ids shifted, text recoded, and absent flags set."""
        for name, target in block.items():
            if name in self._recoders:
                rows[name] = self._recoders[name].recoded(rows[name], number)
            shifts = self._id_shifts if name == "episode_ids" else self._source_shifts if name == SOURCE_IDS else None
            target[places] = rows.get(name, True) if shifts is None else rows[name] + shifts[number]

    def _shifts(self) -> dict[str, Array]:
        """What each shard adds to each field that does not read as it is stored."""
        shifts = {"episode_ids": self._id_shifts, SOURCE_IDS: self._source_shifts}
        return {name: by_shard for name, by_shard in shifts.items() if by_shard is not None and by_shard.any()}

    def _join_descriptions(self) -> None:
        """Give the fields one table each, and the names that the files agree on."""
        try:
            joined, orders = with_joined_names(self.fields, self._with_metadata(), Reporter())
        finally:
            self.close()
        joined, way_out = with_joined_labels(joined, self._shards), "if each file is an argument of its own"
        for shard, order in zip(self._shards, orders, strict=True):
            for name in order:
                raise InputError(
                    f"{shard.path} has the dimensions of {name} in another order than a file before it, as "
                    f"{listed(shard.fields[name].names or ())}; `replaycli merge` orders them by name, {way_out}"
                )
        for name, field in self.fields.items():
            if joined[name].dtype != field.dtype:
                raise InputError(
                    f"{name} has more labels in all of {self.path} than its {field.dtype} has codes; "
                    f"`replaycli merge` widens it, {way_out}"
                )
        self.fields = joined

    @cached_property
    def _recoders(self) -> dict[str, Recoder]:
        """For each field of text whose codes don't read as they are stored."""
        recoders = {}
        for name, field in self.fields.items():
            tables = [shard.fields[name].labels or () for shard in self._shards] if field.labels else []
            if field.labels and any(table is not field.labels for table in tables):
                recoders[name] = Recoder(tables, field.labels)
        return {name: recoder for name, recoder in recoders.items() if recoder.changes}

    @cached_property
    def _numberings(self) -> list[SourceNumbering]:
        return number_sources(map(self.open_shard, range(len(self._shards))), self._stored_source_ids, self.labels)

    def _stored_source_ids(self, number: int) -> Iterator[Block]:
        rows = len(self._shards[number])
        for start in range(0, rows, MOST_BLOCK_ROWS):
            yield self._read_shard(number, start, min(start + MOST_BLOCK_ROWS, rows), [SOURCE_IDS])

    @cached_property
    def _summaries(self) -> dict[int, Summary]:
        """By shard. They are looked up anew for a buffer that was pickled, as a DataLoader's workers get it."""
        index, identities = Index(enabled=self._mapped), [*map(identity_of, self._shards)]
        index.add(path for path, _ in identities)
        return {
            number: known.summary
            for number, (shard, (path, stamp)) in enumerate(zip(self._shards, identities, strict=True))
            if (known := index.get(path))
            and (known.stamp, *known.summary.outline[:3]) == (stamp, len(shard), shard.fields, pools_of(shard))
        }

    def _field_sets(self) -> list[Mapping[str, Field]]:
        """The shards' fields, once for all that share them."""
        return list({id(shard.fields): shard.fields for shard in self._shards}.values())

    def _with_metadata(self) -> list[FileBuffer]:
        """The shards, once each has read its metadata, which it keeps when it is closed."""
        for number, shard in enumerate(self._shards):
            if "metadata" not in vars(shard):
                _ = self.open_shard(number).metadata
        return self._shards

    def _with_provenance(self, metadata: Metadata) -> Metadata:
        in_order = all(label and label.follows(before) for before, label in pairwise(self.labels))
        whole_set = in_order and missing_shards(self.labels) is None
        return with_provenance(metadata, self._shards, self.fields, {*self._shifts(), *self._recoders}, whole_set)

    def _stored(self, number: int, names: list[str]) -> list[str]:
        return [name for name in names if name in self._shards[number].fields]

    def _shard_of(self, indices: Array) -> Array:
        return self._starts[1:].searchsorted(indices, "right")


def warn_of_names(buffer: ShardedBuffer, reporter: Reporter) -> None:
    """Warn of the names of dimensions that were dropped, since the files disagree on them."""
    if any(own.names and not buffer.fields[name].names for one in buffer._field_sets() for name, own in one.items()):
        with_joined_names(buffer.fields, buffer._with_metadata(), reporter)


def _check_alike(first: FileBuffer, other: FileBuffer) -> None:
    """Refuse shards with unlike fields. Only the flags from `known_flags` may be missing from some."""
    if first.fields is other.fields:
        return

    def describe(shard: FileBuffer, name: str) -> str:
        return f"{kind_of(shard.fields.get(name))} in {shard.path}"

    for name, field in first.fields.items():
        if (field.labels is None) != (other.fields.get(name, field).labels is None):
            raise InputError(f"{name} is {describe(first, name)} but {describe(other, name)}; {text_or_numbers(name)}")
    names = [name for name in {**first.fields, **other.fields} if first.fields.get(name) != other.fields.get(name)]
    both = first.fields.keys() & other.fields.keys()
    fields = {**first.fields, **other.fields}
    optional = {flag for flag in known_flags(fields) if not fields[flag].shape} - both if names else ()
    if found := [
        f"{name} is {describe(first, name)} but {describe(other, name)}" for name in names if name not in optional
    ]:
        raise InputError(
            f"shards must have the same fields: {'; '.join(found)}; `replaycli merge` joins unlike files, if each is "
            "an argument of its own"
        )


def _id_shifts(id_ranges: Sequence[tuple[int, int] | None], labels: Sequence[ShardLabel | None], path: Path) -> Array:
    """What to add to each shard's ids. Shards that follow each other in a set are shifted alike."""
    shifts, shift, highest, joined = [], 0, None, False
    for ids, label, before in zip(id_ranges, labels, [None, *labels], strict=False):
        joined = joined and label is not None and label.follows(before)
        if ids is not None:
            if highest is not None and not (joined and ids[0] + shift > highest):
                shift = max(highest + ID_GAP - ids[0], 0)
            highest, joined = ids[1] + shift, True
            if max(highest, shift) > np.iinfo(np.int64).max:
                raise InputError(f"{path}: the shards' episode ids are too large to be numbered in turn")
        shifts.append(shift)
    return np.array(shifts, np.int64)
