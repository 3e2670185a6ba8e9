"""Joins the files of a folder that are parts of one table, as their names or a manifest show."""

import re
from collections.abc import Callable, Mapping, Sequence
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
from replaycli.sources.ragged import with_one_width
from replaycli.sources.tables.columnar import episodes_in_columns
from replaycli.sources.values import LISTS, Frame, UnusableColumn, is_array, length_of

UUID = r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
# These say that all the tables beside them are one. They hold no rows.
MARKERS = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|.*\.crc")
# What writers add to a part's number: ids, counters and codecs.
_TAIL = r"(?:[-_.](?:[0-9a-f]+|tid|snappy|gz|gzip|zstd|lz4|lz4hadoop|lzo|br|brotli))*"
_N_OF_M = re.compile(rf"(?P<table>.*?)[-_. ]?(?:part|shard|chunk)?[-_. ]?(?P<n>\d+)[-_ ]?of[-_ ]?(?P<m>\d+){_TAIL}")
# The names of parts, without their suffixes. What comes before the number names the table.
_PART_NAMES = (
    _N_OF_M,
    re.compile(rf"(?:(?P<table>.*)[-_. ])?(?:part|shard|chunk)[-_. ]?(?:[mr]-)?\d+{_TAIL}", re.IGNORECASE),
    # Dask's text files, pyarrow's, and RLlib's JSON.
    re.compile(r"(?P<table>)(?:\d+\.part|[0-9a-f]{32}-\d+|output-.*_worker-\d+_\d+)"),
    # Ray's, which must not take in a date and a time.
    re.compile(r"(?P<table>)(?:\d{1,5}_\d{6}|(?:\d+_)?[0-9a-f]{32}(?:_\d{6})?)_\d{6}(?:-\d+)?"),
)
_EPISODE_WORD = re.compile(r"(.*[-_. ])?(episode|ep|trajectory|traj|rollout|demo|trial|run|game)", re.IGNORECASE)
# In a partition's folder, DuckDB's, Polars' and Hive's names count too.
_PARTITION_FILES = re.compile(rf"(data_)?(\d+(_\d+)?|{UUID})")
_FAULTS = {
    "_delta_log": "it is a Delta table, whose files may hold deleted rows too; write it out as plain Parquet",
    "_temporary": "the job that wrote it has not finished; to read the parts that are there, remove _temporary",
}
# RLlib cuts its files wherever they fill up, whatever it calls them.
RLLIB_COLUMNS = {"eps_id", "obs", "new_obs", "actions"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_KEY_TYPES: dict[str, Callable[[str], Any]] = {
    r"-?\d{1,19}": int,
    r"-?\d+(\.\d+)?([eE][-+]?\d+)?": float,
    r"(?i)true|false": lambda text: text.lower() == "true",
}


def table_named(name: str, *, in_partition: bool = False) -> str | None:
    """The name of the table of which a file is a part, which may be empty; or None if its name shows no such thing."""
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _PART_NAMES)), None)
    if match is None:
        return "" if in_partition and _PARTITION_FILES.fullmatch(name) else None
    # episode_3_of_10 is no part.
    return (
        None
        if match.re is _N_OF_M and _EPISODE_WORD.fullmatch(name[: match.start("n")].rstrip("-_. "))
        else match["table"] or ""
    )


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
    if not all(isinstance(part, (dict, *LISTS)) or is_array(part) for part in parts):
        raise InputError("one of its parts is no table")
    parts = [[part] if type(part) is dict else part for part in parts if type(part) is dict or length_of(part)]
    items = [item for part in parts if isinstance(part, LISTS) for item in part]
    frames, arrays = [part for part in parts if isinstance(part, Frame)], list(filter(is_array, parts))
    if len(parts) == 1 and not items:
        return parts[0]
    if arrays and len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
        return joined(arrays)
    if arrays or (frames and not all(isinstance(item, dict) for item in items)):
        raise InputError("its parts don't all have a header, or the same number of columns")
    if not frames:
        return frame_of_rows(items, loading) if are_steps(items, loading) else items
    # A part whose episodes happen to have one length looks like a table of steps.
    actions = [one for frame in frames for key, one in frame.items() if role_of(key) == "actions" and is_array(one)]
    widths = {one.shape[1] for one in actions if len(one.shape) > 1}
    if (len(widths) > 1 and all(map(_has_lists_of_rewards, frames))) or (
        widths and items and not are_steps(items, loading)
    ):
        return [one for part in parts for one in (part if isinstance(part, LISTS) else episodes_in_columns(part, ()))]
    frames = [part if isinstance(part, Frame) else frame_of_rows(part, loading) for part in parts]
    return Frame(_joined_column(frames, [length_of(frame) or 0 for frame in frames]))


def _has_lists_of_rewards(frame: Frame) -> bool:
    return any(role_of(key) == "rewards" and is_array(one) and len(one.shape) > 1 for key, one in frame.items())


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
            cause = next((f": {doubt}" for one in present if (doubt := annotations_of(one).doubt)), "")
            return UnusableColumn(rows, f"from row {row} on {fault}{cause}", ragged=True)
    try:
        Vocabulary().codes({text for piece in present for text in annotations_of(piece).labels or ()})
        alike = iter(present := with_one_width(present))
    except TooManyLabelsError as error:
        return UnusableColumn(rows, f"it {error}")
    except InputError as error:
        return UnusableColumn(rows, str(error), ragged=True)
    filled = zip(pieces, lengths, strict=True)
    return joined([absent_like(present[0], n) if one is None else next(alike) for one, n in filled])


def with_partition_keys(partitions: Mapping[tuple[str, ...], Any], loading: Loading) -> Any:
    """One table from those in hive partitions, which are given by their folders' names, such as `episode=3`."""
    places = [dict(name.split("=", 1) for name in names) for names in partitions]
    keys = dict.fromkeys(key for place in places for key in place)
    typed = {unquote(key): _typed([unquote(place.get(key, _NULL_PARTITION)) for place in places]) for key in keys}
    columns = frame_of_rows([dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)], loading)
    parts: list[Any] = []
    for number, table in enumerate(partitions.values()):
        if isinstance(table, Frame):
            rows = length_of(table) or 0
            own = {key: _repeated(column, number, rows) for key, column in columns.items() if key not in table}
            parts.append(Frame(table | own))
        elif is_array(table):
            raise InputError("its parts have no header, so the keys of their folders can't be added as columns")
        else:
            own = {key: values[number] for key, values in typed.items()}
            parts.append([own | row if isinstance(row, dict) else row for row in table])
    return joined_parts(parts, loading)


def _typed(texts: list[str]) -> list[Any]:
    """A partition key's values: numbers or flags if all are, and else text."""
    present = [text for text in texts if text != _NULL_PARTITION]
    kinds = (kind for pattern, kind in _KEY_TYPES.items() if all(re.fullmatch(pattern, text) for text in present))
    parse = next(kinds, str)
    # 7 and 007 would become one.
    parse = parse if len(set(map(parse, present))) == len(set(present)) else str
    return [None if text == _NULL_PARTITION else parse(text) for text in texts]


def _repeated(column: Any, row: int, count: int) -> Any:
    if not is_array(column):
        return column
    return apply_view(column, lambda one: constant(one[row : row + 1][0], one.dtype, (count, *one.shape[1:])))
