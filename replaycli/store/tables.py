"""Rows as a table with a column for each value: its headings, and its pandas form."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from replaycli.expressions.spelling import name_index
from replaycli.labels import Labels, texts_of
from replaycli.parts import shown_names
from replaycli.schema import Array, Block, Field

__all__ = ["as_frame", "csv_headings", "flat_columns", "free_name", "headings_of", "named_headings", "pd"]

_POSITION = re.compile(r"(.*\[)?[\d, ]*", re.DOTALL)


class _LazyPandas:
    """Imports pandas on first use, which takes longer than most commands. Annotations can still be resolved."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module("pandas"), name)


if TYPE_CHECKING:
    import pandas as pd
else:
    pd = _LazyPandas()


def headings_of(name: str, field: Field) -> list[str]:
    """One for each value in a row, as an expression would index it: `pose[1][2]`, `observations.speed`."""
    if names := shown_names(name, field):
        return [name + name_index(own) for own in names]
    return [name + "".join(f"[{place}]" for place in index) for index in np.ndindex(field.shape)]


def named_headings(name: str, field: Field) -> list[str] | None:
    """A CSV's `observations[speed]`, which `convert` joins again. None if it would take a name for a position."""
    names = shown_names(name, field)
    return [f"{name}[{own}]" for own in names] if names and not any(map(_POSITION.fullmatch, names)) else None


def csv_headings(name: str, field: Field) -> list[str]:
    """`named_headings`, or else positions."""
    return named_headings(name, field) or headings_of(name, Field(field.dtype, field.shape))


def flat_columns(
    block: Block, fields: Mapping[str, Field], headings: Callable[[str, Field], list[str]] = headings_of
) -> Iterator[tuple[str, Array, Field]]:
    """A column for each value in a row, with its heading and its field."""
    for name, rows in block.items():
        field = fields[name]
        for heading, column in zip(headings(name, field), rows.reshape(len(rows), field.size).T, strict=True):
            # A field of the same name keeps it.
            yield heading if heading == name else free_name(heading, block), column, field


def free_name(name: str, taken: Container[str]) -> str:
    """The name, after as many underscores as set it apart."""
    return free_name(f"_{name}", taken) if name in taken else name


def as_frame(block: Block, fields: Mapping[str, Field]) -> pd.DataFrame:
    """The rows for pandas, with text as Categoricals whose codes are the file's."""
    columns = flat_columns(block, fields)
    return pd.DataFrame({heading: _with_text(values, field.labels) for heading, values, field in columns})


def _with_text(values: Array, labels: Labels | None) -> Any:
    if labels is None:
        return values
    if ((values < 0) | (values >= len(labels))).any():
        return pd.Categorical(texts_of(values, labels))
    return pd.Categorical.from_codes(values.astype(np.int64), pd.Index(labels))
