"""What an export stores beside its columns, so that they come back whole: tables of labels, names, and the card."""

import json
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.card import Card
from replaycli.errors import InputError
from replaycli.labels import Labels
from replaycli.schema import Field
from replaycli.sources.columns import Column, annotations_of, described, slices, text_column
from replaycli.sources.values import is_array

CARD_KEY = "replaycli_card"
FIELDS_KEY = "replaycli_fields"
"""As JSON: the `labels` and the `names` of the columns beside it, or for one in `metadata/`, of those above."""
EPISODE_FIELDS_KEY = "replaycli_episode_fields"
"""In Minari's HDF5 file: the same, of each episode's columns."""


def description_texts(
    fields: Mapping[str, Field], card: Card, key: str = FIELDS_KEY, *, always: bool = False
) -> dict[str, str]:
    """The JSON for an export to store, by key. There is none for plain numbers without a card.

    `always` stores an empty card too, for a target with other metadata that would be taken for one.
    """
    tables = {
        kind: {name: table for name, field in fields.items() if (table := getattr(field, kind)) is not None}
        for kind in ("labels", "names")
    }
    entries = {CARD_KEY: dict(card), key: tables if any(tables.values()) else {}}
    return {name: json.dumps(value) for name, value in entries.items() if value or (always and name == CARD_KEY)}


def json_object(text: Any) -> dict[str, Any]:
    """The object that a text holds, or an empty one."""
    try:
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def json_object_in(path: Path) -> dict[str, Any]:
    """As `json_object`, for a file that may be missing."""
    try:
        return json_object(path.read_bytes())
    except OSError:
        return {}


def stated_in(notes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a file's notes that an export's `description_texts` gave."""
    return {key: notes[key] for key in (CARD_KEY, FIELDS_KEY) if key in notes}


class Descriptions:
    """The labels and names that one file states. Damaged ones are refused, or codes would pass for quantities."""

    def __init__(self, text: Any) -> None:
        stated = {"labels": {}, "names": {}} if text is None else json_object(text)
        self.labels, self.names = _tables(stated.get("labels")), _tables(stated.get("names"))

    def applied(self, group: Any, prefix: str = "") -> Any:
        """A copy of some nested columns, with their labels and names."""
        found = copy(group)
        for key, value in group.items():
            if isinstance(value, dict):
                found[key] = self.applied(value, f"{prefix}{key}/")
            elif (name := f"{prefix}{key}") in self.labels:
                found[key] = value = _with_table(name, value, self.labels[name])
            if is_array(value) and value.shape[1:] == (len(names := self.names.get(f"{prefix}{key}", ())),):
                found[key] = described(value, names=names)
        return found


def with_descriptions(contents: Any) -> Any:
    """What one file holds, with the labels and names that it states if it is an export."""
    for owner in (contents, contents.get("metadata")) if isinstance(contents, dict) else ():
        if isinstance(owner, dict) and FIELDS_KEY in owner:
            return Descriptions(np.asarray(owner.pop(FIELDS_KEY)).tolist()).applied(contents)
    return contents


def as_text_column(value: Any) -> Any:
    """An array of strings as a column of text, whatever they spell. Anything else stays as it is."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "SU":
        return value
    texts = value.ravel().tolist()
    return text_column(texts if value.dtype.kind == "U" else map(bytes.decode, texts), value.shape)


def _tables(stated: Any) -> dict[str, Labels]:
    if not isinstance(stated, dict) or not all(
        isinstance(table, list) and set(map(type, table)) <= {str} and len(set(table)) == len(table)
        for table in stated.values()
    ):
        raise InputError("the labels and names that it states are damaged: they are not lists of distinct text")
    return {name: tuple(table) for name, table in stated.items()}


def _with_table(name: str, value: Any, table: Labels) -> Any:
    """Text, or codes into the table, as text that keeps the table's codes."""
    column: Column = as_text_column(value)
    if not is_array(column):
        return value
    if annotations_of(column).labels is None:
        if column.dtype.kind not in "iu" or any(
            ((rows < 0) | (rows >= len(table))).any() for _, rows in slices(column)
        ):
            raise InputError(f"{name} does not hold codes of the {len(table):,} labels that the file states for it")
        column = described(column, labels=table)
    return described(column, categories=table, verbatim=True, absent=None)
