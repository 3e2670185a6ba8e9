"""Dopamine's replay checkpoints: a gzipped npy file for each array of a ring, with zeros before each episode."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted, listed
from replaycli.schema import NUMERIC_KINDS, Array, Field
from replaycli.sources.columns import NO_ROWS, Column, slices, spliced
from replaycli.sources.datasets.dataset import Dataset, chosen
from replaycli.sources.datasets.places import beside, choice_name, folders_where, in_file, warn_of_unread
from replaycli.sources.datasets.streams import Marks, Streamed, Stretches
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.compression import open_decompressed
from replaycli.sources.files.formats import check_supported
from replaycli.sources.files.numpy_files import NPY_MAGIC, load_npy, read_header, rows_of
from replaycli.sources.files.opened import Loading
from replaycli.sources.names import EPISODE_ENDS
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.opcodes import HEAD_BYTES
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.values import children, plain

STORE = "$store$_"
ROLES = {"action": "actions", "reward": "rewards", "terminal": "terminals"}
_FILE = re.compile(r"(.+)_ckpt\.(\d+)\.gz")


def recognises(path: Path, depth: int) -> bool:
    return _holds_stores(path.parent, [path.name]) or any(folders_where(_holds_stores, path, depth))


def _holds_stores(_: Path, names: list[str]) -> bool:
    return any(name.startswith(STORE) and _FILE.fullmatch(name) for name in names)


def read(path: Path, loading: Loading) -> Dataset:
    files = _chosen_files(path, loading)
    loading.spool.watch.stamps += map(FileStamp, files.values())
    loading.spool.read_bytes += sum(file.stat().st_size for file in files.values())
    stores = {key.removeprefix(STORE): _Store(file) for key, file in files.items() if key.startswith(STORE)}
    values = {key: _value_in(file, loading) for key, file in files.items() if not key.startswith(STORE)}
    capacity = stores["observation"].rows
    if odd := next((store for store in stores.values() if store.rows != capacity), None):
        raise InputError(f"{odd.path.name} has {odd.rows:,} rows, where the observations have {capacity:,}")
    columns = {key: store.column() for key, store in stores.items()}
    loading.spool.check_size(capacity * Field.of(columns["observation"]).row_bytes)
    loading.total_bytes = capacity
    used = {key: _nonzero(column, loading if key == "observation" else None) for key, column in columns.items()}
    blank = ~np.logical_or.reduce(list(used.values()))
    added = _add_count(values, blank, loading)
    is_first_turn = added < capacity + ("add_count" in values)
    if added < capacity and "add_count" in values:
        # The last log of a run is saved with its cursor for a count.
        is_first_turn = not _are_steps(columns["terminal"][added:], used["observation"][added:])
        loading.note("unwritten" if is_first_turn else "last_log", key="add_count", value=added, count=capacity - added)
    written, oldest = min(added, capacity), added % capacity if added > capacity else 0

    def in_time(flags: Array) -> Array:
        return np.roll(flags[:written], -oldest)

    ended = used["terminal"].copy()
    ended[_episode_ends(values.pop("episode_end_indices", ()), capacity)] = True
    ended, blank = in_time(ended), in_time(blank)
    has_dark_steps = bool((in_time(~used["observation"]) & ~blank).any())
    width = _padding_width(values.pop("invalid_range", None), added, capacity)
    padding, restarts = _padding(blank, ended, width, has_dark_steps, loading)
    if oldest:
        loading.note("unrolled", key="add_count", value=added)
    ended[restarts] = True
    starts, stops = np.flatnonzero(np.diff(~padding, prepend=False, append=False)).reshape(-1, 2).T
    bounds = np.cumsum(np.append(0, stops - starts))

    def slot(key: str, older: Column, newer: Column) -> Slot:
        ring = spliced([(older, oldest, written), (newer, 0, oldest)])
        return Slot(key, {"": Stretches(ring, starts, bounds)})

    # Each side of the seam has a stream of its own, so that neither has to start again.
    slots = {key: slot(key, column, stores[key].column()) for key, column in columns.items()}
    roles = {key: (role, "its format") for key, role in ROLES.items()}
    table = Table(slots, np.array([0, bounds[-1]]), "", named=True, known_roles=roles)
    if (leaves := _priorities(values, capacity)) is not None:
        table = table.with_slot(slot("sum_tree", leaves, leaves), "priorities", "the tree's leaves")
    if (ended != in_time(used["terminal"])).any():
        ends = Slot("episode_end", {"": Marks(np.flatnonzero(ended[~padding]), table.rows)})
        table = table.with_slot(ends, EPISODE_ENDS, "episode_end_indices, and the padding")
    is_whole = bool(padding[:1].any()) or (is_first_turn and not width)
    table = replace(table, starts_lost=not is_whole).described_as("a Dopamine checkpoint")
    return Dataset(table, {"observation": ""}, values=values)


def _chosen_files(path: Path, loading: Loading) -> dict[str, Path]:
    """One checkpoint's files, by the attribute that each holds."""
    if not path.is_dir():
        raise InputError("it is one array of a Dopamine checkpoint; give the folder that holds it")
    folders, found = list(folders_where(_holds_stores, path)), dict[str, dict[str, Path]]()
    for folder in folders:
        matches = filter(None, (_FILE.fullmatch(file.name) for file in sorted(folder.iterdir())))
        for match in sorted(matches, key=lambda match: int(match[2])):
            if not match[0].startswith("."):
                found.setdefault(choice_name(match[2], folder, folders, path), {})[match[1]] = folder / match[0]
    lacks = {name: [key for key in ("observation", *ROLES) if STORE + key not in found[name]] for name in found}
    choices = {
        name: f"lacks {listed(lacks[name])}" if lacks[name] else counted(len(files), "file")
        for name, files in found.items()
    }
    if absent := lacks[name := chosen(choices, "checkpoint", loading)]:
        number = name.rpartition("/")[2]
        raise InputError(f"the checkpoint lacks {listed([f'{STORE}{key}_ckpt.{number}.gz' for key in absent])}")
    warn_of_unread(beside(found[name][f"{STORE}observation"].parent, path, folders), loading)
    return found[name]


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, bytes]]:
    """A file's unpacked stream and first bytes. Errors name it."""
    try:
        with open_decompressed(path) as (stream, _):
            check_supported(head := stream.read(HEAD_BYTES))
            stream.seek(0)
            yield stream, head
    except InputError as error:
        raise in_file(path.name, error) from error


def _value_in(path: Path, loading: Loading) -> Any:
    with _opened(path) as (stream, head):
        value = load_npy(stream, None, loading.spool) if head.startswith(NPY_MAGIC) else load_pickle(stream)
        # The checksum is verified at the end.
        stream.read(1)
        return value


class _Store:
    """One of the ring's arrays, which is unpacked as its rows are read."""

    def __init__(self, path: Path) -> None:
        with _opened(path) as (stream, _):
            shape, is_fortran, dtype = read_header(stream)
            if is_fortran or not shape or 0 in shape or dtype.kind not in NUMERIC_KINDS:
                raise InputError(f"it holds {dtype} {shape}, not rows of numbers")
        self.path, self.rows, self._field = path, shape[0], Field(dtype, shape[1:])

    def column(self) -> Column:
        return Streamed(self._pieces, np.array([0, self.rows]), self._field)

    def _pieces(self, _: int) -> Iterator[Array]:
        with _opened(self.path) as (stream, _head):
            shape, _order, dtype = read_header(stream)
            left = self.rows
            for piece in rows_of(stream, dtype, shape):
                # No reader asks for a piece after the last, so the checksum is verified before that.
                if not (left := left - len(piece)) and stream.read(1):
                    raise InputError("it is damaged: more data follows its array")
                yield piece


def _nonzero(column: Column, loading: Loading | None) -> Array:
    """Flags for the rows that are not all zeros. Progress is reported if there is a `loading`."""
    found = np.empty(column.shape[0], bool)
    for start, rows in slices(column):
        found[start : start + len(rows)] = rows.reshape(len(rows), -1).any(axis=1)
        if loading:
            loading.advance(len(rows), len(rows))
    return found


def _add_count(values: dict[str, Any], blank: Array, loading: Loading) -> int:
    """How many rows were ever added, padding included. Without the counter: those up to the last that holds data."""
    if "add_count" not in values:
        in_use = 0 if blank.all() else len(blank) - int(np.argmin(blank[::-1]))
        loading.note("no_add_count", count=in_use, capacity=len(blank))
        return in_use
    count = np.asarray(plain(values["add_count"]))
    if count.shape or count.dtype.kind not in "iu" or count < 0:
        raise InputError("its add_count is not a count")
    return int(count)


def _are_steps(terminals: Array, has_frame: Array) -> bool:
    """Whether rows look written. Dopamine does not clear its arrays, so the others may hold stray bytes."""
    return bool(terminals.max(initial=0) == 1 and has_frame.mean() > 0.5)


def _episode_ends(indices: Any, capacity: int) -> Array:
    rows = np.array([plain(one) for one in plain(indices)]) if indices else NO_ROWS
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= capacity)).any():
        raise InputError(f"its episode_end_indices are not all among its {capacity:,} rows")
    return rows


def _padding_width(invalid_range: Any, added: int, capacity: int) -> int | None:
    """`stack_size - 1`, if the range shows it. That runs from `update_horizon` before the cursor to a stack after."""
    rows = NO_ROWS if invalid_range is None else np.ravel(invalid_range[:])
    places = np.flatnonzero(rows == added % capacity)
    return len(rows) - int(places[0]) - 1 if len(places) == 1 else None


def _padding(
    blank: Array, ended: Array, width: int | None, has_dark_steps: bool, loading: Loading
) -> tuple[Array, Array]:
    """Flags for the padding among rows in time order, and the rows before it where nothing else marks an end."""
    # A row that ends an episode was added by the agent.
    starts, stops = np.flatnonzero(np.diff(blank & ~ended, prepend=False, append=False)).reshape(-1, 2).T
    lengths, follows_end = stops - starts, (starts > 0) & ended[starts - 1]
    if is_guess := width is None:
        after_ends = lengths[follows_end] if follows_end.sum() == ended[:-1].sum() else NO_ROWS
        evidence = after_ends if ended[:-1].any() else lengths[starts == 0]
        width = int(evidence.min()) if len(evidence) else 0
    assert width is not None
    # Where real steps have black frames, zeros alone don't show a reset.
    is_restart = (lengths == width) & (starts > 0) & ~follows_end & (not has_dark_steps)
    # The ring's seam may cut the first padding short.
    pads = (follows_end & (lengths >= width)) | is_restart | (starts == 0)
    padding = np.zeros(len(blank), bool)
    for start, length in zip(starts[pads].tolist(), lengths[pads].tolist(), strict=True):
        padding[start : start + min(length, width)] = True
    if count := int(padding.sum()):
        loading.note("guessed_padding" if is_guess else "stack_padding", count=count, stack=width + 1)
    if is_restart.any():
        loading.note("resets", count=int(is_restart.sum()), ending="timeout")
    return padding, starts[is_restart] - 1


def _priorities(values: dict[str, Any], capacity: int) -> Array | None:
    """The leaves of a prioritized buffer's tree, which is then taken out of the values."""
    levels = list(children(plain(children(plain(values.get("sum_tree"))).get("nodes"))).values())
    if not levels or not isinstance(leaves := plain(levels[-1]), np.ndarray) or leaves.size < capacity:
        return None
    del values["sum_tree"]
    return leaves.reshape(-1)[:capacity]
