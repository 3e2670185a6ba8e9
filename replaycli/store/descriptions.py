"""Stores the fields' labels and the names of their dimensions, each as one JSON object under `metadata/`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import h5py

from replaycli.errors import FormatError
from replaycli.schema import Field
from replaycli.store.hdf5 import check_loadable, member, subgroup

NAMES_ENTRY = "dimension_names"
# By the attribute of `Field` that each holds.
ENTRIES = {"labels": "field_labels", "names": NAMES_ENTRY}


def read_descriptions(file: h5py.File, fields: Mapping[str, Field], path: Path) -> dict[str, Field]:
    """The fields with their labels and names.

    Release 0.1 copies these entries unchanged through its edits, so one that no longer fits its field is passed over.
    """
    described, group = dict(fields), subgroup(file, "metadata", path)
    for attribute, entry in ENTRIES.items():
        if group is None or entry not in group:
            continue
        if is_dataset := isinstance(dataset := member(group, entry, path), h5py.Dataset):
            check_loadable({entry: dataset}, path, file.id.get_filesize())
        if not (is_dataset and isinstance(text := dataset[()], bytes)) or (tables := _parsed(text)) is None:
            raise FormatError(f"{path}: metadata/{entry} is damaged: it is not a JSON object of lists of distinct text")
        for name in tables.keys() & fields.keys():
            field = described[name]
            if attribute == "labels" and field.dtype.kind in "iu":
                described[name] = replace(field, labels=tables[name])
            elif attribute == "names" and field.shape == (len(tables[name]),):
                described[name] = replace(field, names=tables[name])
    return described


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
