"""Joins the files of a folder that are parts of one table, as their names or a manifest show."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from replaycli.errors import InputError
from replaycli.labels import TooManyLabelsError, Vocabulary
from replaycli.sources.columns import absent_like, annotations_of, apply_view, constant, joined
from replaycli.sources.files.batches import mismatch
from replaycli.sources.files.json_tables import are_steps, frame_of_rows
from replaycli.sources.files.opened import Loading
from replaycli.sources.names import role_of
from replaycli.sources.tables.columnar import episodes_in_columns
from replaycli.sources.values import Frame, UnusableColumn, is_array, length_of

UUID = r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
# These say that all the tables beside them are one. They hold no rows.
MARKERS = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|.*\.crc")
_N_OF_M = re.compile(r"(?P<table>.*?)[-_. ]?(?:part|shard|chunk)?[-_. ]?(?P<n>\d+)[-_ ]?of[-_ ]?(?P<m>\d+)(?:[-_.].*)?")
# The names of parts, without their suffixes. What comes before the number names the table.
_PART_NAMES = (
    _N_OF_M,
    re.compile(r"(?:(?P<table>.*)[-_. ])?(?:part|shard|chunk)[-_. ]?(?:[mr]-)?\d+(?:[-_.].*)?", re.IGNORECASE),
    # Dask's text files, pyarrow's, Ray's, and RLlib's JSON.
    re.compile(rf"(?P<table>)(?:\d+\.part|{UUID}-\d+|(?:[0-9a-f]+_)+\d{{6}}(?:-\d+)?|output-.*_worker-\d+_\d+)"),
)
# In a partition's folder, DuckDB's, Polars' and Hive's names count too.
_PARTITION_FILES = re.compile(rf"(data_)?(\d+(_\d+)?|{UUID})")
_FAULTS = {
    "_delta_log": "it is a Delta table, whose files may hold deleted rows too; write it out as plain Parquet",
    "_temporary": "the job that wrote it has not finished; to read the parts that are there, remove _temporary",
}
# RLlib cuts its files wherever they fill up, whatever it calls them.
RLLIB_COLUMNS = {"eps_id", "obs", "new_obs", "actions"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def table_named(name: str, *, in_partition: bool = False) -> str | None:
    """The name of the table of which a file is a part, which may be empty; or None if its name shows no such thing."""
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _PART_NAMES)), None)
    return (match["table"] or "") if match else "" if in_partition and _PARTITION_FILES.fullmatch(name) else None


def check_plain(entries: Sequence[Path]) -> None:
    """Refuse a folder whose parts are not simply its table."""
    if fault := next((_FAULTS[entry.name] for entry in entries if entry.name in _FAULTS), None):
        raise InputError(fault)


def check_complete(names: Sequence[str]) -> None:
    """Refuse a table's parts if they are called N-of-M, and are not just those M."""
    if not (matches := [match for name in names if (match := _N_OF_M.fullmatch(name))]):
        return
    numbers, totals = [int(match["n"]) for match in matches], sorted({int(match["m"]) for match in matches})
    if len(totals) > 1 or len(set(numbers)) < len(numbers):
        raise InputError(f"{matches[0][0]} and the parts beside it come from more than one run; remove the stale ones")
    if len(numbers) != (total := totals[0]):
        first = int(0 not in numbers and (total in numbers or not matches[0]["n"].startswith("0")))
        absent = next(number for number in range(first, first + len(numbers) + 1) if number not in numbers)
        start, stop = matches[0].span("n")
        name = f"{matches[0][0][:start]}{absent:0{stop - start}}{matches[0][0][stop:]}"
        raise InputError(f"it has {len(numbers):,} of a table's {total:,} parts: {name} is missing")


def by_job(paths: Sequence[Path]) -> list[Path]:
    """Parts in natural order, but with those of one UUID together: a job that appends counts from 0 again."""
    jobs: dict[str, list[Path]] = {}
    for path in paths:
        jobs.setdefault("".join(re.findall(UUID, path.name)), []).append(path)
    return [path for job in jobs.values() for path in job]


def joined_parts(parts: Sequence[Any], loading: Loading) -> Any:
    """Parts that are each a `Frame`, an array, a list of rows or episodes, or a JSON file's only row, as one."""
    parts = [[part] if type(part) is dict else part for part in parts if length_of(part) or type(part) is dict]
    if parts and all(map(is_array, parts)):
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError("its parts have no headers, and unlike numbers of columns")
        return joined(parts)
    items = [item for part in parts if isinstance(part, list) for item in part]
    frames = [part for part in parts if isinstance(part, Frame)]
    if not frames and not any(map(is_array, parts)):
        return frame_of_rows(items, loading) if are_steps(items, loading) else items
    # A part whose episodes happen to have one length looks like a table of steps.
    actions = {
        one.shape[1:2] for frame in frames for key, one in frame.items() if role_of(key) == "actions" and is_array(one)
    }
    if len(actions - {()}) > 1 or (items and actions - {()} and not are_steps(items, loading)):
        return [one for part in parts for one in (part if isinstance(part, list) else episodes_in_columns(part, ()))]
    if any(map(is_array, parts)) or not all(isinstance(item, dict) for item in items):
        raise InputError("some of its parts have named columns, and others do not")
    frames = [part if isinstance(part, Frame) else frame_of_rows(part, loading) for part in parts]
    return Frame(_joined_column(frames, [length_of(frame) or 0 for frame in frames]))


def _joined_column(pieces: Sequence[Any], lengths: Sequence[int]) -> Any:
    """A column, or a mapping of columns, from each part's piece of it. The rows of parts that lack it are absent."""
    present, rows = [piece for piece in pieces if piece is not None], sum(lengths)
    if not present:
        return None
    if all(isinstance(piece, dict) for piece in present):
        keys = dict.fromkeys(key for piece in present for key in piece)
        return {key: _joined_column([piece and piece.get(key) for piece in pieces], lengths) for key in keys}
    if unusable := next((piece for piece in present if isinstance(piece, UnusableColumn)), None):
        return UnusableColumn(rows, unusable.reason, unusable.ragged)
    if not all(map(is_array, present)):
        return UnusableColumn(rows, "it does not hold numbers or text in all parts", ragged=any(map(is_array, present)))
    for row, piece in zip(np.cumsum([0, *lengths]), pieces, strict=False):
        if piece is not None and (fault := mismatch(present[0], piece)):
            return UnusableColumn(rows, f"from row {row} on {fault}", ragged=True)
    try:
        Vocabulary().codes({text for piece in present for text in annotations_of(piece).labels or ()})
    except TooManyLabelsError as error:
        return UnusableColumn(rows, f"it {error}")
    return joined([absent_like(present[0], n) if one is None else one for one, n in zip(pieces, lengths, strict=True)])


def with_partition_keys(partitions: Mapping[tuple[str, ...], Any], loading: Loading) -> Any:
    """One table from those in hive partitions, which are given by their folders' names, such as `episode=3`."""
    keys = [
        {unquote(key): unquote(text) for key, _, text in (one.partition("=") for one in names)} for names in partitions
    ]
    typed = {
        key: _typed([one.get(key, _NULL_PARTITION) for one in keys]) for key in {k: None for one in keys for k in one}
    }
    columns = frame_of_rows([dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)], loading)
    parts: list[Any] = []
    for number, table in enumerate(partitions.values()):
        if isinstance(table, Frame):
            own = {
                key: _repeated(one, number, length_of(table) or 0) for key, one in columns.items() if key not in table
            }
            parts.append(Frame(table | own))
        else:
            own = {key: values[number] for key, values in typed.items()}
            parts.append([own | row if isinstance(row, dict) else row for row in table])
    return joined_parts(parts, loading)


def _typed(texts: list[str]) -> list[Any]:
    """A partition key's values: numbers or flags if all are, and else text."""
    present = [text for text in texts if text != _NULL_PARTITION]
    kinds = {r"-?\d{1,19}": int, r"-?\d+(\.\d+)?([eE][-+]?\d+)?": float, "(?i)true|false": lambda text: text[0] in "tT"}
    parse = next((kind for pattern, kind in kinds.items() if all(re.fullmatch(pattern, one) for one in present)), str)
    # 7 and 007 would become one.
    parse = parse if len(set(map(parse, present))) == len(set(present)) else str  # type: ignore[call-overload]
    return [None if text == _NULL_PARTITION else parse(text) for text in texts]  # type: ignore[operator]


def _repeated(column: Any, row: int, count: int) -> Any:
    if not is_array(column):
        return column
    return apply_view(column, lambda one: constant(one[row : row + 1][0], one.dtype, (count, *one.shape[1:])))
