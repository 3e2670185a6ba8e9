"""All that a file holds besides its rows: history, checksums, the partition rule and the source's own values."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import h5py
import numpy as np

from replaycli.errors import FormatError, InputError
from replaycli.public import public
from replaycli.schema import FORMAT_VERSION, POOLED_VERSION, Field
from replaycli.store.descriptions import ADDED_ENTRY, ENTRIES, description_entries
from replaycli.store.frames.pools import POOLS_ENTRY, Pool, pools_text, read_pools
from replaycli.store.hdf5 import check_loadable, check_nesting, datasets_in, member, not_replaycli_file, subgroup
from replaycli.version import __version__

FORMAT_ATTRIBUTE = "replaycli_format"
SHARD_ENTRY = "shard"
ORIGINS_ENTRY = "joined_origins"
CARD_ENTRY = "dataset_card"
INPUTS_GROUP = "inputs"
"""The group in which joined datasets keep the values that they don't share."""
# Release 0.1 nested that group once more with each merge. This many such steps count as one level of nesting.
MERGES_PER_LEVEL = 10


@public
@dataclass(frozen=True)
class Metadata:
    """What is stored under `metadata/`, and any HDF5 attributes that users have added."""

    history: tuple[dict[str, Any], ...] = ()
    """The steps that made the file, oldest first."""
    checksums: Mapping[str, str] = field(default_factory=dict)
    """By field name. The writer fills these in."""
    partition_rule: str | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    """Text, numbers and arrays by their path under `metadata/`, such as `source/alpha`."""
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """HDF5 attributes by the name of their field or group, with `/` for the root."""
    origins: str | None = None
    """JSON that says which datasets were joined into this one, so that the next join can tell them apart."""
    card: Mapping[str, Any] = field(default_factory=dict)
    """What the dataset is, such as its `env_id`, its spaces and its reference scores."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 had no card.
        vars(self).update({"card": {}} | state)

    def after(self, step: dict[str, Any]) -> Metadata:
        """The metadata of a file that `step` makes from this one."""
        return replace(self, history=(*self.history, step), checksums={})


def read_metadata(file: h5py.File, path: Path, field_names: Iterable[str]) -> Metadata:
    """All of `metadata/`, and the attributes of the root, of these fields and of their groups."""
    group = subgroup(file, "metadata", path)
    datasets = {} if group is None else _datasets_under(group, path)
    check_loadable(datasets, path, file.id.get_filesize())
    # A shard's label and the pools are true of this file alone, and descriptions go with their fields.
    apart = (SHARD_ENTRY, ADDED_ENTRY, POOLS_ENTRY, *ENTRIES.values())
    values = {name: _value_of(dataset) for name, dataset in datasets.items() if name not in apart}
    history = _parse_json(values.pop("history", "[]"), list, "history", path)
    if not all(isinstance(step, dict) for step in history):
        raise FormatError(f"{path}: metadata/history is damaged: a step is not a JSON object")
    checksums = _parse_json(values.pop("checksums", "{}"), dict, "checksums", path)
    rule = values.pop("partition_rule", None)
    origins = values.pop(ORIGINS_ENTRY, None)
    card = _parse_json(values.pop(CARD_ENTRY, "{}"), dict, CARD_ENTRY, path)
    owners = with_groups([*field_names, *(f"metadata/{name}" for name in datasets)])
    attributes = {owner: _attributes_of(file[owner]) for owner in ("/", *owners) if owner in file}
    attributes["/"].pop(FORMAT_ATTRIBUTE, None)
    return Metadata(
        history=tuple(history),
        checksums=checksums,
        partition_rule=None if rule is None else str(rule),
        values=values,
        attributes={owner: found for owner, found in attributes.items() if found},
        origins=None if origins is None else str(origins),
        card=card,
    )


def write_metadata(
    file: h5py.File, metadata: Metadata, fields: Mapping[str, Field], pools: Sequence[Pool] = ()
) -> None:
    """Create `metadata/` and set the attributes, the format's version among them. The `fields` must exist by now."""
    group = file.create_group("metadata")
    entries = {
        **metadata.values,
        **description_entries(fields),
        "history": json.dumps(metadata.history, allow_nan=False),
        "checksums": json.dumps(dict(metadata.checksums)),
    }
    card = json.dumps(dict(metadata.card)) if metadata.card else None
    optional = {"partition_rule": metadata.partition_rule, ORIGINS_ENTRY: metadata.origins, CARD_ENTRY: card}
    optional[POOLS_ENTRY] = pools_text(pools) if pools else None
    entries |= {name: text for name, text in optional.items() if text is not None}
    for name, value in entries.items():
        group.create_dataset(name, data=value, track_times=False)
    for owner, attributes in metadata.attributes.items():
        if owner in file:
            file[owner].attrs.update(attributes)
    file.attrs[FORMAT_ATTRIBUTE] = POOLED_VERSION if pools else FORMAT_VERSION


def check_format(file: h5py.File, path: Path) -> int:
    """The file's version. Refuses a file that is not ours, or whose format is newer than this release."""
    version = file.attrs.get(FORMAT_ATTRIBUTE)
    if version is None:
        raise not_replaycli_file(path)
    if not isinstance(version, int | np.integer) or version < 1:
        raise FormatError(f"{path}: {FORMAT_ATTRIBUTE} is {version!r}, where a whole number from 1 up was expected")
    if version > POOLED_VERSION:
        raise FormatError(
            f"{path} has format {version}, and this release reads up to format {POOLED_VERSION}: upgrade replaycli"
        )
    return int(version)


def pools_in(file: h5py.File, path: Path) -> tuple[Pool, ...]:
    """The pools of a file that passes `check_format`. One of format 1 has none."""
    return read_pools(file, path) if check_format(file, path) == POOLED_VERSION else ()


def history_step(
    command: str, options: Mapping[str, Any], inputs: Iterable[tuple[str, str]], *, seed: int | None = None
) -> dict[str, Any]:
    """One entry of the history. `inputs` are (name, checksum); options that are None or False are left out.

    There is no time and no folder in it, so a file gives nothing away and can be made again byte for byte.
    """
    return {
        "command": command,
        "options": {
            name: value for name, value in _as_json(options).items() if value is not None and value is not False
        },
        "seed": seed,
        "version": __version__,
        "numpy": np.__version__,
        "inputs": [{"name": name, "checksum": checksum} for name, checksum in inputs],
    }


def amend_last_step(metadata: Metadata, **entries: Any) -> Metadata:
    """The metadata with these entries in the last step of its history, if it has one."""
    return replace(metadata, history=(*metadata.history[:-1], *(step | entries for step in metadata.history[-1:])))


def options_of(step: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options of a step, which another program may have written."""
    return options if isinstance(options := step.get("options"), dict) else {}


def inputs_of(step: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The name and checksum of each input of a step, which another program may have written."""
    records = step["inputs"] if isinstance(step.get("inputs"), list) else []
    return [(str(one.get("name")), str(one.get("checksum"))) for one in records if isinstance(one, dict)]


def same_value(one: Any, other: Any) -> bool:
    """Whether two metadata values or attributes have the same shape and contents. 30 and 30.0 do."""
    one, other = np.asarray(one), np.asarray(other)
    if one.dtype != other.dtype and one.shape == other.shape and {one.dtype.kind, other.dtype.kind} <= set("iuf"):
        # numpy would round a large integer to compare it with a float, and Python does not.
        return bool(np.all((one.astype(object) == other.astype(object)) | (np.isnan(one) & np.isnan(other))))
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    # Compared as bytes, NaN equals itself.
    return repr(one.tolist()) == repr(other.tolist()) if one.dtype.hasobject else one.tobytes() == other.tobytes()


def with_groups(names: Iterable[str]) -> list[str]:
    """The names, and those of the groups above them."""
    found: dict[str, None] = {}
    for name in names:
        new = []
        while name and name not in found:
            new.append(name)
            name = name.rpartition("/")[0]
        found |= dict.fromkeys(reversed(new))
    return list(found)


def _as_json(value: Any) -> Any:
    """An option as strict JSON holds it: a path becomes its last name, and an infinity or NaN becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, PurePath):
        return value.name
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _datasets_under(metadata: h5py.Group, path: Path) -> dict[str, h5py.Dataset]:
    """As `datasets_in`, where the nesting within each `inputs/K/` is counted afresh."""
    found: dict[str, h5py.Dataset] = {}
    seen, pending = {metadata.id}, [("", metadata, 0)]
    while pending:
        prefix, group, merges = pending.pop()
        check_nesting(merges // MERGES_PER_LEVEL, path)
        parent = subgroup(group, INPUTS_GROUP, path)
        inputs = {} if parent is None else {key: member(parent, key, path) for key in parent}
        if not all(isinstance(one, h5py.Group) for one in inputs.values()):
            inputs = {}
        for key, one in inputs.items():
            if one.id in seen:
                raise InputError(
                    f"{path}: metadata/{prefix}{INPUTS_GROUP}/{key} is a second link to a group; store a copy"
                )
            seen.add(one.id)
        own = datasets_in(group, path, skip=(INPUTS_GROUP,) if inputs else ())
        found |= {prefix + name: dataset for name, dataset in own.items()}
        pending += [(f"{prefix}{INPUTS_GROUP}/{key}/", one, merges + 1) for key, one in inputs.items()]
    return found


def _attributes_of(owner: h5py.HLObject) -> dict[str, Any]:
    # A reference is an address in this file. In a copy, it would point at something else.
    portable = (name for name in owner.attrs if not _holds_references(owner.attrs.get_id(name).dtype))
    return {name: owner.attrs[name] for name in portable}


def _holds_references(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return any(_holds_references(dtype[name]) for name in dtype.names)
    inner = h5py.check_vlen_dtype(dtype.base)
    return _holds_references(inner) if isinstance(inner, np.dtype) else h5py.check_ref_dtype(dtype.base) is not None


def _value_of(dataset: h5py.Dataset) -> Any:
    value = dataset[()]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _parse_json(text: Any, kind: type, name: str, path: Path) -> Any:
    try:
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise FormatError(f"{path}: metadata/{name} is damaged: it is not a JSON {kind.__name__}")
    return parsed
