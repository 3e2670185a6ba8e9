"""The base class of every buffer: indexing, scans, episodes and statistics, wherever the rows are kept."""

from __future__ import annotations

import copy
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from replaycli.episodes.numbering import episode_bounds
from replaycli.episodes.table import EpisodeScanner
from replaycli.errors import RowIndexError, UsageError
from replaycli.expressions import Expression, resolve_name
from replaycli.interrupts import raise_if_interrupted
from replaycli.moments import FieldStats, Moments
from replaycli.public import public
from replaycli.reporting import counted, listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, Field, is_next, members, partition_rule_of
from replaycli.store.checksums import FieldChecksum, buffer_checksum
from replaycli.store.metadata import Metadata
from replaycli.store.tables import as_frame, free_name, pd

BLOCK_BYTES = 1 << 23
MOST_BLOCK_ROWS = 1 << 16
MOST_DEFAULT_COLUMNS = 1024


Gather: TypeAlias = Callable[[Array], Block]
"""Takes int64 row numbers of any shape S, which it does not check, and gives fresh arrays of shape (*S, *row shape)."""

_Self = TypeVar("_Self", bound="Buffer")


@public
class Buffer(ABC):
    """Rows of experience. Whatever is read from it is a fresh, writable array in a dict keyed by field name."""

    path: Path
    fields: Mapping[str, Field]
    """Each field's dtype and row shape. The parts of dict or tuple observations are named `observations/KEY`."""
    _bounds: Array | None = None
    # What the first of `shards` stood for when it was opened. Some old pickles don't say.
    _absolute_path: Path | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def metadata(self) -> Metadata:
        """The history, the checksums, the partition rule and the source's own values."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _read(self, start: int, stop: int, names: list[str]) -> Block:
        """Consecutive rows, which the caller has checked."""

    @abstractmethod
    def _gatherer(self, names: list[str]) -> Gather:
        """A function for scattered rows. Samplers ask once, so that nothing is looked up per batch."""

    def __getitem__(self, key: Any) -> Block:
        """Rows by number, slice, boolean mask, or an array of numbers in any order and shape, repeats included."""
        if isinstance(key, str):
            raise UsageError(f"a buffer is indexed by row; for a whole field, use buffer.read(fields=[{key!r}])")
        if isinstance(key, tuple):
            # In numpy, [2, 5] would be row 2, column 5.
            raise UsageError("a buffer has one axis, its rows; for several rows, give a list, as in buffer[[2, 5]]")
        names = list(self.fields)
        if isinstance(key, slice):
            start, stop, step = self._clipped(key)
            if step == 1:
                return self._read(start, max(start, stop), names)
            key = np.arange(start, stop, step)
        indices = self._checked(key)
        if indices.ndim == 0:
            return {name: rows[0] for name, rows in self[indices.reshape(1)].items()}
        return in_c_order(self._gatherer(names)(indices))

    def read(self, start: int = 0, stop: int | None = None, *, fields: Iterable[str] | None = None) -> Block:
        """Consecutive rows of some fields: by default, all of both. The range is clipped like a slice."""
        start, stop, _ = self._clipped(slice(start, stop))
        return self._read(start, max(start, stop), field_names(self, fields))

    def blocks(self, fields: Iterable[str] | None = None, *, rows: int | None = None) -> Iterator[Block]:
        """All rows in order, a few megabytes (or `rows` rows) at a time."""
        names = field_names(self, fields)
        if rows is not None and rows < 1:
            raise UsageError(f"a block needs at least one row, not {rows}")
        rows = rows or block_rows(self.fields[name] for name in names)
        for start in range(0, len(self), rows):
            yield self._read(start, min(start + rows, len(self)), names)

    def episode(self, number: int) -> Block:
        """The rows of the file's `number`th episode or fragment, counting from 0; -1 is the last."""
        _, rows = episode_rows(self, number)
        return self.read(rows.start, rows.stop)

    @property
    def shards(self) -> tuple[Path, ...]:
        """The files that hold the rows, in order."""
        return (self.path,)

    @property
    def card(self) -> Mapping[str, Any]:
        """What the dataset is, such as its `env_id`, its spaces and its reference scores."""
        return self.metadata.card

    @property
    def compression(self) -> str:
        """`jpeg`, `gzip`, `lzf`, `zstd` or `none`: that of the compressed field with the largest rows."""
        return "none"

    @property
    def store_once(self) -> bool:
        """Whether its frames are stored once, as format 2."""
        return False

    def episodes(self) -> pd.DataFrame:
        """A pandas table with a line for each episode or fragment, indexed by the number that `episode` takes.

        Its columns are `id`, `first_row`, `length`, `complete`, `terminated`, and where the buffer has rewards and
        costs, `total_reward` and `total_cost`. Parts have a column each, such as `total_reward_parts.agent_0`. Each
        field of text that never changes within an episode follows.
        """
        table = EpisodeTable(self)
        pieces = list(table.pieces())
        columns = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return as_frame(columns, table.fields).rename_axis("episode")

    def to_pandas(
        self, start: int = 0, stop: int | None = None, *, fields: Iterable[str] | None = None
    ) -> pd.DataFrame:
        """Consecutive rows as a pandas table, with a column for each value: `observations[0]`, ..., `rewards`.

        A named dimension is `observations.speed` or `observations["inlet temp"]`, and text is a Categorical.
        A field with more than 1,024 values in a row, such as an image, is refused unless `fields` names it.
        """
        names = field_names(self, fields)
        if fields is None and (wide := [name for name in names if self.fields[name].size > MOST_DEFAULT_COLUMNS]):
            sizes = listed(f"{name} ({self.fields[name].size:,} values)" for name in wide)
            raise UsageError(
                f"{self.path} has rows too wide for a table: {sizes}; choose what you want, "
                f"as in to_pandas(fields={[name for name in names if name not in wide][:3]})"
            )
        frame = as_frame(self.read(start, stop, fields=names), self.fields)
        first = slice(start, stop).indices(len(self))[0]
        return frame.set_axis(pd.RangeIndex(first, first + len(frame), name="row"))

    @property
    def violations(self) -> int:
        """How many rows have `costs > 0`."""
        return self._count(DEFAULT_PARTITION_RULE) if "costs" in self.fields else 0

    @property
    def partition_rule(self) -> str | None:
        """The expression that marks the partition's rows. A `partition` field wins over the stored rule."""
        return partition_rule_of(self.fields, self.metadata.partition_rule)

    @property
    def partition_rows(self) -> int:
        """How many rows are in the partition."""
        return 0 if self.partition_rule is None else self._count(self.partition_rule)

    @property
    def checksum(self) -> str:
        """One checksum for all the rows, from those that were stored for each field. A field without one is read."""
        stored = self.metadata.checksums
        checksums = {name: stored[name] if name in stored else compute_checksum(self, name) for name in self.fields}
        return buffer_checksum(self.fields, len(self), checksums)

    def stats(self, field: str) -> FieldStats:
        """The minimum, maximum, mean and standard deviation of each dimension of a field, in one pass over it.

        For text they are of its codes. `replaycli.inspect` counts the labels.
        """
        name, *others = field_names(self, [field])
        if others:
            raise UsageError(f"{field} is a group of fields; ask for one of {listed([name, *others])}")
        moments = Moments(self.fields[name])
        for block in self.blocks([name]):
            moments.add(block[name])
        return moments.result()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaycli buffer {str(self.path)!r}: {counted(len(self), 'row')} of {listed(self.fields, 12)}>"

    def _move_paths(self, folder: Path) -> None:
        self.path = folder / self.path

    def _frozen_copy(self) -> Buffer:
        return copy.deepcopy(self)

    def _episode_bounds(self) -> Array:
        """Each episode's first row, and then the number of rows. A buffer whose rows change must override this."""
        if self._bounds is None:
            self._bounds = self._scan_episode_bounds()
        return self._bounds

    def _scan_episode_bounds(self) -> Array:
        return episode_bounds(block["episode_ids"] for block in self.blocks(["episode_ids"]))

    def _count(self, condition: str) -> int:
        rule = Expression.rule(condition, self.fields)
        return sum(int(rule.evaluate(block).sum()) for block in self.blocks(rule.inputs or ["terminals"]))

    def _clipped(self, rows: slice) -> tuple[int, int, int]:
        try:
            return rows.indices(len(self))
        except (TypeError, ValueError):
            raise RowIndexError(f"a range of rows needs whole numbers and a step other than 0, not {rows}") from None

    def _checked(self, key: Any) -> Array:
        """A mask or some row numbers as int64 numbers from 0, all of which are in range."""
        try:
            indices, rows = np.asarray(key), len(self)
        except ValueError:
            raise RowIndexError("lists of row numbers must all have one length") from None
        if indices.dtype == bool:
            if indices.shape != (rows,):
                raise RowIndexError(f"a mask for {self.path} needs the shape ({rows},), not {indices.shape}")
            return np.flatnonzero(indices)
        if not indices.size:
            return indices.astype(np.int64)
        if indices.dtype.kind not in "iu":
            raise RowIndexError(f"row numbers must be integers, not {indices.dtype}")
        low, high = int(indices.min()), int(indices.max())
        if low < -rows or high >= rows:
            raise RowIndexError(f"{self.path} has no row {high if high >= rows else low}: it has {rows:,}")
        indices = indices.astype(np.int64, copy=False)
        return np.where(indices < 0, indices + rows, indices) if low < 0 else indices


def field_names(buffer: Buffer, wanted: Iterable[str] | None) -> list[str]:
    """The fields that some names, short forms and groups stand for; all of them for None."""
    if wanted is None:
        return list(buffer.fields)
    names: list[str] = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if not isinstance(name, str):
            raise UsageError(f"fields are chosen by name, not by {name!r}")
        names += members(name, buffer.fields) or members(resolve_name(name, buffer.fields), buffer.fields)
    return list(dict.fromkeys(names))


def block_rows(fields: Iterable[Field]) -> int:
    """How many rows of these fields to stream at a time: a power of two, so that blocks line up with chunks."""
    fitting = BLOCK_BYTES // max(sum(field.row_bytes for field in fields), 1)
    return min(MOST_BLOCK_ROWS, 1 << (max(fitting, 1).bit_length() - 1))


def compute_checksum(buffer: Buffer, name: str) -> str:
    """A field's checksum from one pass over its rows, whatever is stored."""
    checksum = FieldChecksum()
    for block in buffer.blocks([name]):
        raise_if_interrupted()
        checksum.add(block[name])
    return str(checksum)


class EpisodeTable:
    """A line for each episode or fragment: the scanner's columns, and the text that all the episode's rows share.

    Finding that text takes a pass over it, which ends once every field has changed within some episode.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._columns = buffer, EpisodeScanner(buffer.fields).columns
        self._texts = {name: free_name(name, self._columns) for name in _steady_texts(buffer)}

    @property
    def fields(self) -> dict[str, Field]:
        """The type of each column."""
        return {**self._columns, **{column: self._buffer.fields[name] for name, column in self._texts.items()}}

    def pieces(self) -> Iterator[Block]:
        """The lines in order, in at least one piece."""
        gather = gatherer(self._buffer, list(self._texts)) if self._texts else None
        scanner = EpisodeScanner(self._buffer.fields)
        for piece in scanner.pieces(self._buffer.blocks(scanner.inputs)):
            texts = gather(piece["first_row"]) if gather else {}
            yield piece | {self._texts[name]: codes for name, codes in texts.items()}


def _steady_texts(buffer: Buffer) -> list[str]:
    names = [name for name, own in buffer.fields.items() if own.labels and not own.shape and not is_next(name)]
    start = 0
    while names and start < len(buffer):
        # Each block reaches one row into the next.
        block = buffer.read(start, start + MOST_BLOCK_ROWS + 1, fields=["episode_ids", *names])
        within = np.diff(block["episode_ids"]) == 0
        names = [name for name in names if not np.diff(block[name])[within].any()]
        start += MOST_BLOCK_ROWS
    return names


def partition_of(buffer: Buffer) -> Expression | None:
    """The buffer's partition rule as a condition, if it has one."""
    rule = buffer.partition_rule
    return None if rule is None else Expression.rule(rule, buffer.fields)


# The rest of the package reaches a buffer's hooks through these functions, which keeps them off the public class.


def gatherer(buffer: Buffer, names: list[str]) -> Gather:
    """The quickest way to read scattered rows of these fields. Ask once and keep it; it can't be pickled."""
    return buffer._gatherer(names)


def episode_rows(buffer: Buffer, number: int) -> tuple[int, range]:
    """An episode's number from 0, though it may be given from the end, and its rows."""
    bounds = buffer._episode_bounds()
    first = episode_number(buffer, number, len(bounds) - 1)
    return first, range(int(bounds[first]), int(bounds[first + 1]))


def episode_number(buffer: Buffer, number: int, total: int) -> int:
    """From 0, for one of `total` episodes that may be given from the end."""
    if not isinstance(number, numbers.Integral) or not -total <= number < total:
        raise RowIndexError(f"{buffer.path} has no episode {number!r}: it has {counted(total, 'episode')}")
    return int(number) % total


def in_c_order(block: Block) -> Block:
    """A gather may leave the frames of a stack apart, though they lie along its last axis. This interleaves them."""
    for name, rows in block.items():
        if not rows.flags.c_contiguous:
            block[name] = np.empty(rows.shape, rows.dtype)
            # numpy copies along the last axis, so one call would move a few bytes at a time.
            for place in range(rows.shape[-1]):
                block[name][..., place] = rows[..., place]
    return block


def frozen_copy(buffer: Buffer) -> Buffer:
    """A buffer of the rows that this one has now. It does not change, and closing it leaves this one open."""
    frozen = buffer._frozen_copy()
    frozen._move_paths(base_folder(buffer))
    return frozen


def base_folder(buffer: Buffer) -> Path:
    """Where the buffer's relative paths start: `Path()`, unless the program has changed its folder since."""
    given, absolute = buffer.shards[0], buffer._absolute_path
    if absolute is None or absolute == given.absolute() or absolute.parts[-len(given.parts) :] != given.parts:
        return Path()
    return absolute.parents[len(given.parts) - 1]
