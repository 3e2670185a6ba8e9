"""Finds the table in one JSON value: a list of records, or a DataFrame in any of pandas' orientations."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.errors import InputError
from replaycli.sources import layout as layouts
from replaycli.sources.columns import annotations_of, described
from replaycli.sources.detection.nesting import nestings_of
from replaycli.sources.files.json_text import RepeatedKeys
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.records import Records
from replaycli.sources.metadata import MOST_MEMBERS
from replaycli.sources.names import role_of, unused_name
from replaycli.sources.values import NUMBERED_KEY, Frame, UnusableColumn, is_array

Row = dict[str, Any]

# The keys that pandas gives rows: numbers, dates, or the tuples of a MultiIndex.
_INDEX_KEY = re.compile(r"-?\d+(\.\d+)?|\d{4}-\d\d-\d\d.*|\(.*\)")
_CONTAINERS = (list, dict)
SAMPLED_CELLS = 1000


def are_steps(items: Sequence[Any], loading: Loading) -> bool:
    """Whether values are the rows of a table, and not episodes, or a few notes that go with one."""
    axes = loading.pins.get("axes", layouts.WHOLE_COLUMNS)
    if layouts.FIELDS not in axes or layouts.TIME not in axes[axes.index(layouts.FIELDS) :]:
        return False
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    nestings = [layout.axes for layout in nestings_of(list(items), loading.wanted)]
    if layouts.ROWS in nestings and loading.pins.get("axes") == layouts.WHOLE_COLUMNS:
        return True
    if nestings or len(items) > MOST_MEMBERS:
        return nestings in ([], [layouts.ROWS])
    return not loading.is_folder and all(map(_is_flat, items))


def _is_flat(record: Row) -> bool:
    """Whether its values are single ones or vectors, so that no buffer can lie within it."""
    cells = (cell for value in record.values() for cell in (value[:1] if isinstance(value, list) else [value]))
    return not any(isinstance(cell, _CONTAINERS) for cell in cells)


def frame_of_rows(rows: Sequence[Row], loading: Loading) -> Frame:
    records = Records(loading)
    records.add_rows(rows)
    return records.frame()


def table_in(value: Any, loading: Loading) -> Any:
    """The value as a `Frame` if it is a table of steps, as a list if it is one of other rows, and else as it is."""
    if not isinstance(value, dict):
        return _as_table(value, loading) if isinstance(value, list) else value
    columns, data, schema = value.get("columns"), value.get("data"), value.get("schema")
    if value.keys() <= {"columns", "index", "data"} and isinstance(columns, list) and isinstance(data, list):
        return _as_table(_split_rows(columns, value.get("index"), data), loading)
    if value.keys() == {"schema", "data"} and isinstance(schema, dict) and "fields" in schema and data:
        return _with_schema(data, schema, loading)
    members = _pairs(value)
    if len(members) < 2 or not all(isinstance(member, dict) for _, member in members):
        # A folder's files might not all be read alike.
        return value if loading.is_folder else _with_spelled_columns(value, loading)
    inner = [key for key, _ in _pairs(members[0][1])]
    outer = [key for key, _ in members]
    found = None
    if _is_index(inner, outer, loading):
        found = _from_columns(members, inner, loading)
    elif _is_index(outer, inner, loading):
        found = _by_index([row for _, row in members], outer, loading, sorts=True)
    return value if found is None else found


def _with_spelled_columns(members: dict[str, Any], loading: Loading) -> dict[str, Any]:
    """A dict of columns, alone or beside some settings, in which strings mean what they would in records."""
    lists = {key: member for key, member in members.items() if isinstance(member, list)}
    if len(groups := [member for member in members.values() if isinstance(member, dict)]) == 1:
        _with_spelled_columns(groups[0], loading)
    # A shorter list may name the dimensions.
    rows = max(map(len, lists.values()), default=0)
    for key, values in lists.items():
        if len(lists) > 1 and len(values) == rows and any(type(value) is str for value in values[:SAMPLED_CELLS]):
            (_, column), *others = Records(loading).leaves((key,), values)
            if not others and column is not None and not isinstance(column, UnusableColumn):
                is_text = (known := annotations_of(column)).labels is not None and not known.doubt
                members[key] = values if is_text else column
    return members


def _as_table(rows: list[Any], loading: Loading) -> Any:
    return frame_of_rows(rows, loading) if are_steps(rows, loading) else rows


def _pairs(members: dict[str, Any]) -> list[tuple[str, Any]]:
    return members.pairs if isinstance(members, RepeatedKeys) else list(members.items())


def _is_index(keys: list[str], others: list[str], loading: Loading) -> bool:
    """Whether `keys` label a table's rows, and `others` its columns."""

    def named(names: list[str]) -> bool:
        roles = {role_of(re.sub(r"[-_. \[]*\d+\]?$", "", name)) for name in names if len(name) > 1}
        return {"observations", "actions"} <= roles or len(loading.named(names)) > 1

    if not keys or named(keys) or named(others):
        return bool(keys) and not named(keys)
    are_numbered = [all(map(_INDEX_KEY.fullmatch, names)) for names in (keys, others)]
    return are_numbered == [True, False] or (
        are_numbered != [False, True] and len(keys) > max(len(others), MOST_MEMBERS)
    )


def _from_columns(members: list[tuple[str, Row]], index: list[str], loading: Loading) -> Any:
    """pandas' default. None unless all columns have the same keys, and one holds single values."""
    columns = []
    for _, column in members:
        pairs = _pairs(column)
        if [key for key, _ in pairs] == index:
            columns.append([cell for _, cell in pairs])
        elif len(pairs) == len(column) == len(index) and column.keys() == set(index):
            columns.append([column[key] for key in index])
        else:
            return None
    if all(any(isinstance(cell, _CONTAINERS) for cell in column) for column in columns):
        return None
    rows = _split_rows([name for name, _ in members], None, list(zip(*columns, strict=True)))
    # A writer that sorts its keys puts row 10 before row 2.
    return _by_index(rows, index, loading, sorts=index == sorted(index)) or rows


def _by_index(rows: list[Any], keys: list[str], loading: Loading, *, sorts: bool) -> Frame | None:
    """Rows that were an object's members. Numbers as keys give the order if the states say so, or else if `sorts`."""
    if not are_steps(rows, loading):
        return None
    matches = [match for key in keys if (match := NUMBERED_KEY.fullmatch(key))]
    if len(matches) < len(keys) or len({(match[1], match[3]) for match in matches}) > 1:
        return frame_of_rows(_with_index(rows, keys), loading)
    numbers = [int(match[2]) for match in matches]

    def in_order(order: Sequence[int]) -> Frame:
        index, moved = [numbers[row] for row in order], [rows[row] for row in order]
        only_counts = index == list(range(index[0], index[0] + len(index)))
        return frame_of_rows(moved if only_counts else _with_index(moved, index), loading)

    stored, order = in_order(range(len(rows))), np.argsort(numbers)
    if numbers == sorted(numbers) or len(set(numbers)) < len(numbers):
        return stored
    is_better = (_links(stored, order), sorts) > (_links(stored, np.arange(len(rows))), False)
    return in_order(order.tolist()) if is_better else stored


def _links(frame: Frame, order: Any) -> int:
    """How many values of next states equal those of the following row's state, with the rows in this order."""
    found = []
    for role in ("observations", "next_observations"):
        keys = [key for key in frame if role_of(re.sub(r"[-_. ]\d+$", "", key)) == role and is_array(frame[key])]
        found.append([frame[key][:][order] for key in keys])
    pairs = [(now, after) for now, after in zip(*found, strict=False) if now.shape == after.shape]
    return sum(int(same_states(after[:-1], now[1:]).sum()) for now, after in pairs)


def _with_index(rows: list[Row], index: list[Any]) -> list[Row]:
    name = unused_name("index", rows[0].__contains__)
    return [{**row, name: label} for row, label in zip(rows, index, strict=True)]


def _split_rows(columns: list[Any], index: Any, data: list[Any]) -> list[Any]:
    """Rows as dicts; or as they are, where the columns only have numbers."""
    names = ["_".join(map(str, name)) if isinstance(name, list) else str(name) for name in columns]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two columns are called {twice[0]}")
    for number, row in enumerate(data):
        if not isinstance(row, list | tuple) or len(row) != len(names):
            raise InputError(f"row {number} of its data does not have a value for each of the {len(names)} columns")
    if names == list(map(str, range(len(names)))):
        return list(map(list, data))
    rows = [dict(zip(names, row, strict=True)) for row in data]
    return _with_index(rows, index) if rows and isinstance(index, list) and len(index) == len(rows) else rows


def _with_schema(data: Any, schema: dict[str, Any], loading: Loading) -> Any:
    """The orientation `table`, whose schema states the categories."""
    table = _as_table(data, loading)
    for field in schema["fields"] if isinstance(table, Frame) else ():
        column, categories = table.get(field.get("name")), field.get("constraints", {}).get("enum", ())
        if is_array(column) and annotations_of(column).labels and set(map(type, categories)) == {str}:
            table[field["name"]] = described(column, categories=tuple(categories))
    return table
