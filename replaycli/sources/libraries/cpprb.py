"""cpprb's `save_transitions`: a ring in slot order, saved without its cursor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.layout import ReadOptions
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.table import Counters, Table
from replaycli.sources.user_map import UserMap
from replaycli.sources.values import children, plain, plain_members


def recognises(saved: Container) -> bool:
    return saved.has("safe", "data", "Nstep", "cache", "next_of") and isinstance(saved.get("data"), Mapping)


def read(saved: Container, options: ReadOptions) -> Table:
    columns = plain_members(saved.get("data"))
    if not saved.is_set("safe"):
        columns = _expanded(columns, saved)
    table = table_of_columns(columns, (*saved.where, "data"), UserMap.parse(options.map).keys)
    table = replace(table.described_as("a cpprb buffer"), counters=Counters())
    return (table.with_fact("summed") if saved.is_set("Nstep") else table).with_used(*saved.paths("cache", "next_of"))


def _expanded(columns: dict[str, Any], saved: Container) -> dict[str, Any]:
    """Adds the columns that `next_of` left out: each is the following row's value, except for the rows in `cache`."""
    shared = saved.get("next_of")
    names = [str(name) for name in np.ravel(shared)] if isinstance(shared, np.ndarray | str | list) else []
    if not all(isinstance(columns.get(name), np.ndarray) for name in names):
        raise InputError("next_of names a column that the data does not have")
    columns = {key: np.array(value) if isinstance(value, np.ndarray) else value for key, value in columns.items()}
    columns |= {f"next_{name}": np.roll(columns[name], -1, axis=0) for name in names}
    try:
        for row, values in children(saved.get("cache")).items():
            for key, value in plain_members(plain(values)).items():
                columns[key][int(row)] = value
    except (LookupError, ValueError, TypeError, OverflowError) as error:
        raise InputError("the buffer's cache does not fit its data") from error
    return columns
