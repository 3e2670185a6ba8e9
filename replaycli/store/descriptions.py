"""Stores the fields' labels and the names of their dimensions, each as one JSON object under `metadata/`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

import h5py

from replaycli.errors import FormatError
from replaycli.schema import Field
from replaycli.store.hdf5 import check_loadable, member, subgroup

NAMES_ENTRY = "dimension_names"
# By the attribute of `Field` that each holds.
ENTRIES = {"labels": "field_labels", "names": NAMES_ENTRY}
ADDED_ENTRY = "added_labels"
"""The labels that a live buffer has gained since it wrote its tables, as a JSON object on each line."""

Added: TypeAlias = dict[str, list[str]]
"""For some fields, the labels that follow those of their tables."""


def read_descriptions(
    file: h5py.File, fields: Mapping[str, Field], path: Path, added: bytes | None = None
) -> dict[str, Field]:
    """The fields with their labels and names. `added` is what `read_added` gave, if the caller has asked.

    Release 0.1 copies these entries unchanged through its edits, so one that no longer fits its field is passed over.
    """
    described, group = dict(fields), subgroup(file, "metadata", path)
    for attribute, entry in ENTRIES.items():
        if group is None or entry not in group:
            continue
        if (tables := _parsed(_stored_text(group, entry, path))) is None:
            raise _damaged(entry, path)
        for name in tables.keys() & fields.keys():
            field = described[name]
            if attribute == "labels" and field.dtype.kind in "iu":
                described[name] = replace(field, labels=tables[name])
            elif attribute == "names" and field.shape == (len(tables[name]),):
                described[name] = replace(field, names=tables[name])
    if any(field.labels is not None for field in described.values()) and (
        lines := read_added(file, path) if added is None else added
    ):
        described = with_added(described, parse_added(lines, path))
        if any(field.labels and len(set(field.labels)) < len(field.labels) for field in described.values()):
            raise _damaged(ADDED_ENTRY, path)
    return described


def read_added(file: h5py.File, path: Path) -> bytes:
    """The whole lines of `ADDED_ENTRY`, to which a writer may be adding."""
    if (group := subgroup(file, "metadata", path)) is None or ADDED_ENTRY not in group:
        return b""
    text = _stored_text(group, ADDED_ENTRY, path).partition(b"\0")[0]
    return text[: text.rfind(b"\n") + 1]


def parse_added(lines: bytes, path: Path) -> Added:
    """Raises FormatError unless each line is an object of lists of text."""
    added: Added = {}
    try:
        for line in json.loads(b"[" + b",".join(lines.splitlines()) + b"]"):
            for name, labels in line.items():
                added.setdefault(name, []).extend(map(str.__str__, labels))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _damaged(ADDED_ENTRY, path) from None
    return added


def with_added(fields: Mapping[str, Field], added: Added) -> dict[str, Field]:
    """The fields with longer tables."""
    return {
        name: replace(own, labels=own.labels + tuple(added[name])) if own.labels is not None and name in added else own
        for name, own in fields.items()
    }


def description_entries(fields: Mapping[str, Field]) -> dict[str, str]:
    """The text to store under `metadata/`, by entry. Fields with neither labels nor names need none."""
    entries: dict[str, str] = {}
    for attribute, entry in ENTRIES.items():
        tables = {name: table for name, field in fields.items() if (table := getattr(field, attribute)) is not None}
        entries |= {entry: json.dumps(tables, sort_keys=True)} if tables else {}
    return entries


def descriptions_checksum(fields: Mapping[str, Field]) -> str:
    """Tells apart datasets whose rows have one checksum, but stand for other things. Empty without labels and names."""
    text = "".join(description_entries(fields).values())
    return text and hashlib.sha256(text.encode()).hexdigest()[:16]


def same_descriptions(one: Mapping[str, Field], other: Mapping[str, Field]) -> bool:
    """Whether the fields that both have have the same labels and names."""
    shared = one.keys() & other.keys()
    return all((one[name].labels, one[name].names) == (other[name].labels, other[name].names) for name in shared)


def _stored_text(group: h5py.Group, entry: str, path: Path) -> bytes:
    if isinstance(dataset := member(group, entry, path), h5py.Dataset):
        check_loadable({entry: dataset}, path, group.file.id.get_filesize())
        if isinstance(text := dataset[()], bytes):
            return bytes(text)
    raise _damaged(entry, path)


def _damaged(entry: str, path: Path) -> FormatError:
    return FormatError(f"{path}: metadata/{entry} is damaged: it is not a JSON object of lists of distinct text")


# The shards of a set hold the same text, and then share one table.
@lru_cache(maxsize=2)
def _parsed(text: bytes) -> dict[str, tuple[str, ...]] | None:
    try:
        tables = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(tables, dict):
        return None
    for table in tables.values():
        if not isinstance(table, list) or not set(map(type, table)) <= {str} or len(set(table)) < len(table):
            return None
    return {name: tuple(table) for name, table in tables.items()}
