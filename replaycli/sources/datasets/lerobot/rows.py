"""Reads a LeRobot dataset's Parquet files, but for their images, and finds the episodes in them.

The rows are those of the files, as they are for LeRobot. `meta/` only shows what is missing.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array
from replaycli.sources.columns import SelectedRows, reshaped
from replaycli.sources.datasets.lerobot.meta import MOVE_AWAY, Meta, why_absent
from replaycli.sources.files.arrow_columns import is_file, leaves_of
from replaycli.sources.files.arrow_files import coalesced, parquet_batches
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.records import Records
from replaycli.sources.lerobot_keys import EPISODE, INFO_PATH
from replaycli.sources.row_sets import union
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import bounds_of


@dataclass(frozen=True)
class Rows:
    """Episode `numbers[k]` is rows `bounds[k]` to `bounds[k + 1]`."""

    columns: Mapping[str, Any]
    images: Mapping[str, set[Path]]
    """The files that have each column of images."""
    files: Mapping[Path, int]
    """How many rows each has, in order."""
    bounds: Array
    numbers: Array
    misnamed: str | None
    """Why it is not sure which videos belong to which rows."""


@dataclass
class _Files:
    """Reads the files in turn, and notes what they hold."""

    meta: Meta
    loading: Loading
    rows: dict[Path, int] = field(default_factory=dict)
    images: dict[str, set[Path]] = field(default_factory=dict)
    strangers: list[str] = field(default_factory=list)

    def batches(self, path: Path) -> Iterator[Any]:
        import pyarrow.parquet

        spool, size = self.loading.spool, path.stat().st_size
        spool.read_bytes += size
        with self.meta.reading(path, MOVE_AWAY), spool.watch.loading(path):
            # Not `read_schema`, which leaves a cycle of references for each file.
            with pyarrow.parquet.ParquetFile(path) as file:
                schema = file.schema_arrow
            if {EPISODE, *self.meta.features}.isdisjoint(schema.names):
                self.strangers.append(self.meta.name_of(path))
                return
            images = [one.name for one in schema if self._holds_images(one)]
            for key in images:
                self.images.setdefault(key, set()).add(path)
            spool.watch.stamps += [FileStamp(path)] if images else []
            for batch, share in parquet_batches(path, [name for name in schema.names if name not in images]):
                self.rows[path] = self.rows.get(path, 0) + batch.num_rows
                self.loading.advance(batch.num_rows, int(size * share))
                yield batch

    def _holds_images(self, column: Any) -> bool:
        is_image = column.name in self.meta.cameras and column.name not in self.meta.videos
        return is_file(column.type) or (is_image and str(column.type).endswith(("binary", "string")))


def read_rows(meta: Meta, loading: Loading) -> Rows:
    named = meta.files("data_path")
    absent = {path: why for path in named if (why := why_absent(path))}
    paths = [path for path in named if path not in absent]
    cause = next((f"{meta.name_of(path)} {why}" for path, why in absent.items()), None)
    loading.total_bytes = sum(path.stat().st_size for path in paths)
    files, records = _Files(meta, loading), Records(loading)
    records.keep_as_text((key,) for key, one in meta.features.items() if one.get("dtype") == "string")
    # Thousands of small files would each leave a piece of every column.
    for _, alike in groupby((batch for path in paths for batch in files.batches(path)), lambda batch: batch.schema):
        for batch in coalesced(alike):
            pairs = zip(batch.schema, batch.columns, strict=True)
            records.add(
                (leaf for one, rows in pairs for leaf in leaves_of((one.name,), one, rows, records)), len(batch)
            )
    if files.strangers:
        loading.note("other_tables", count=len(files.strangers), first=files.strangers[0])
    if not records.rows:
        cause = cause or (paths and f"{meta.name_of(paths[0])} is empty, or has none of its features") or None
        raise InputError(f"it is a LeRobot dataset with no rows: {cause or 'no file fits ' + meta.info['data_path']}")
    columns = records.column(())
    bounds, numbers, misnamed = _episodes(columns.get(EPISODE), files.rows, named, meta)
    _compare_with_meta(dict(zip(numbers.tolist(), np.diff(bounds).tolist(), strict=True)), meta, loading, cause)
    return Rows(columns, files.images, files.rows, bounds, numbers, misnamed)


def _episodes(
    column: Any, rows: Mapping[Path, int], named: Mapping[Path, int | None], meta: Meta
) -> tuple[Array, Array, str | None]:
    """`bounds`, `numbers` and `misnamed`. Where each file is named for an episode, its name counts."""
    slot, paths, ends = series_slot(EPISODE, column, []), list(rows), bounds_of(list(rows.values()))
    by_name, misnamed = all(named[path] is not None for path in paths), None

    def file_at(row: int) -> str:
        return meta.name_of(paths[np.searchsorted(ends, row, "right") - 1])

    if not slot.is_number or len(slot.absent_rows(nan=True)):
        if not by_name:
            raise InputError(f"its Parquet files need a number in {EPISODE} for each row, to tell the episodes apart")
        return ends, np.array([named[path] for path in paths]), None
    bounds = union(slot.changes() + 1, ends if by_name else ends[[0, -1]])
    numbers = SelectedRows(reshaped(slot.column, ()), bounds[:-1])[:].astype(np.int64)
    if by_name:
        names = np.array([named[path] for path in paths])[np.searchsorted(ends, bounds[:-1], "right") - 1]
        if len(odd := np.flatnonzero(names != numbers)):
            misnamed = f"{file_at(bounds[odd[0]])} has rows whose {EPISODE} is {numbers[odd[0]]}"
        numbers = names if len(bounds) == len(ends) else numbers
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(twice := distinct[counts > 1]):
        first, second = bounds[:-1][numbers == twice[0]][:2]
        raise InputError(
            f"episode {twice[0]} has rows in {file_at(first)}, and again after others in {file_at(second)}; move away "
            "any file that is stale, or read the tables alone, by naming data/ with --pin library=none"
        )
    return bounds, numbers, misnamed


def _count(stated: Any) -> int | None:
    """None for what is no count, and so can't be compared."""
    return int(float(stated)) if re.fullmatch(r"\d{1,15}(\.0)?", str(stated)) else None


def _compare_with_meta(lengths: Mapping[int, int], meta: Meta, loading: Loading, cause: str | None) -> None:
    listed = {number: _count(length) for number, (length,) in meta.episodes(["length"])}
    total, rows = _count(meta.info.get("total_frames")), sum(lengths.values())
    lacking = [number for number, length in listed.items() if number not in lengths and length != 0]
    odd = [number for number, length in lengths.items() if listed.get(number, 0) not in (length, None)]
    if lacking:
        why = cause or "a Parquet file may be missing"
        loading.note("absent_episodes", count=len(lacking), first=lacking[0], why=why)
    elif cause or (total not in (rows, None) and not (listed and odd)):
        loading.note("unlike_meta", found=rows, stated=total, what=f"in all ({cause or INFO_PATH})")
    if listed and odd:
        others = f", and {len(odd) - 1:,} more episodes differ" * (len(odd) > 1)
        loading.note(
            "unlike_meta", found=lengths[odd[0]], stated=listed.get(odd[0], 0), what=f"in episode {odd[0]}{others}"
        )
