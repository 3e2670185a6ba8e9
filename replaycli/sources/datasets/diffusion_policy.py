"""Diffusion Policy's zarr stores, which UMI and others write too: arrays in `data/`, cut by `meta/episode_ends`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted, listed
from replaycli.schema import Array, root_of
from replaycli.sources.columns import spans_of
from replaycli.sources.datasets.dataset import Dataset, chosen
from replaycli.sources.datasets.key_roles import with_guessed_roles, with_stated_roles
from replaycli.sources.datasets.places import MOST_DEPTH, beside, warn_of_unread
from replaycli.sources.descriptions import FIELDS_KEY, Descriptions, json_object
from replaycli.sources.facts import Fact, fact
from replaycli.sources.files.hdf5_files import Group
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.zarr_groups import FaultyArray, load_group, refusal
from replaycli.sources.files.zarr_stores import ENDS, KEYS_KEY, ZarrFiles, zipped_names
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Table, bounds_of
from replaycli.sources.values import UnusableColumn, is_array, is_text_or_times, length_of, nested


def recognises(path: Path, depth: int) -> bool:
    return bool(_stores_in(path, depth))


def read(path: Path, loading: Loading) -> Dataset:
    group = _load(path, loading)
    ends = _episode_ends(group["meta"].pop("episode_ends", None))
    data = group.pop("data") if isinstance(group.get("data"), Group) else Group()
    arrays, values = _arrays_in(Descriptions(group.pop(FIELDS_KEY, None)).applied(data), ("data",))
    if not arrays:
        raise InputError("it has no arrays in data/")
    for key, array in _arrays_in(group, ())[0].items():
        if isinstance(array, UnusableColumn):
            loading.note("not_kept", column=key, why=array.reason)
    columns, others = _split(arrays, ends, loading)
    facts: list[Fact] = []
    # A group is one slot, unless the user names some of its members.
    opened = set(map(root_of, loading.named(columns)))
    members = nested({key: one for key, one in columns.items() if root_of(key) not in opened})
    members |= {key: one for key, one in columns.items() if root_of(key) in opened}
    slots = {key: series_slot(key, members[key], facts) for key in sorted(members)}
    bounds = bounds_of(np.diff(ends, prepend=0))
    if empty := len(ends) + 1 - len(bounds):
        facts.append(fact("empty_episodes", count=empty))
    description = f"a Diffusion Policy zarr store of {counted(len(bounds) - 1, 'episode')}"
    table = Table(slots, bounds, description, named=True, episodic=True, facts=tuple(facts))
    stated = json_object(group.pop(KEYS_KEY, None))
    dataset = with_stated_roles(table, stated, loading) or with_guessed_roles(table, loading)
    return replace(dataset, values={**group, **nested(values | {f"data/{key}": one for key, one in others.items()})})


def _stores_in(path: Path, depth: int = MOST_DEPTH) -> dict[str, tuple[Path, str]]:
    """By the name that --select takes: the folder or zip archive that holds each store, and its folder in that."""
    if not os.path.isdir(path):  # noqa: PTH112
        roots = {name.partition(f"{ENDS}/")[0] for name in zipped_names(path) if f"/{ENDS}/" in f"/{name}"}
        return {root.rstrip("/"): (path, root) for root in sorted(roots) if not root.startswith("__MACOSX/")}
    if os.path.isdir(path / ENDS):  # noqa: PTH112
        return {"": (path, "")}
    if not depth or not os.access(path, os.R_OK):
        return {}
    with os.scandir(path) as entries:
        names = [one.name for one in entries if one.name[0] != "." and (one.is_dir() or one.name.endswith(".zarr.zip"))]
    found = {name: _stores_in(path / name, depth - 1) for name in sorted(names)}
    return {f"{name}/{inner}".rstrip("/"): store for name, own in found.items() for inner, store in own.items()}


def _load(path: Path, loading: Loading) -> Group:
    """The store that is meant. A warning names whatever else the source holds."""
    stores = _stores_in(path)
    name = chosen(dict.fromkeys(stores, "a Diffusion Policy zarr store"), "store", loading)
    place, root = stores[name]
    files = ZarrFiles(place)
    group, arrays = load_group(files, root, loading)
    if f"{root}{ENDS}/" not in arrays:
        raise InputError(f"{ENDS} has no .zarray or zarr.json; a copy may have left out the hidden files")
    inner = place.relative_to(path)
    unread = [(inner / stray).as_posix() for stray in files.strays(arrays)]
    unread += beside(place, path, [other for other, _ in stores.values()])
    warn_of_unread([one for one in unread if one.rstrip("/") not in stores], loading)
    for folder in arrays:
        # An array has no members, so its attributes lie beside it.
        if attributes := files.attributes(folder):
            group.setdefault("array_attributes", {})[folder.removeprefix(root).rstrip("/")] = attributes
    return group


def _episode_ends(stored: Any) -> Array:
    if isinstance(stored, UnusableColumn):
        raise InputError(f"{ENDS} can't be read: {stored.reason}")
    if not is_array(stored) or (values := stored[:]).size != len(values) or (values % 1 != 0).any():
        raise InputError(f"{ENDS} is not a list of whole numbers")
    ends: Array = values.reshape(-1).astype(np.int64)
    if len(falls := np.flatnonzero(np.diff(ends, prepend=0) < 0)):
        raise InputError(
            f"{ENDS} falls to {ends[falls[0]]:,} at episode {falls[0]:,}, but each end must count all the rows so far"
        )
    if not ends.any():
        raise InputError(f"it has no episodes: {ENDS} is {'all zeros' if len(ends) else 'empty'}")
    return ends


def _arrays_in(group: Mapping[str, Any], where: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays by their paths in the group; and the attributes and single values, by their paths from `where`."""
    arrays, values = dict[str, Any](), dict[str, Any]()
    for key, member in group.items():
        if isinstance(member, Mapping) and key not in getattr(group, "attributes", ()):
            inner, more = _arrays_in(member, (*where, key))
            arrays |= {f"{key}/{name}": array for name, array in inner.items()}
            values |= more
        elif isinstance(member, UnusableColumn) or is_array(member) or is_text_or_times(member):
            arrays[key] = member
        else:
            values["/".join((*where, key))] = member
    return arrays, values


def _split(arrays: dict[str, Any], ends: Array, loading: Loading) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays that have a value for each row, and those with one for each episode. Any other is refused."""
    rows, columns, others = int(ends[-1]), dict[str, Any](), {}
    lengths = {key: length_of(array) or 0 for key, array in arrays.items() if not isinstance(array, FaultyArray)}
    episodes, is_cut = len({0, *ends.tolist()}) - 1, loading.pins.get("written", "").isdecimal()
    if is_cut and (spare := max([rows, *lengths.values()]) - rows):
        loading.note("unwritten", key="the last episode's end", value=rows, count=spare)
    # A recording that stopped within an episode has such rows, and so has a store whose ends mean something else.
    cut = f"; if the rest belong to no episode, --pin written={episodes} keeps only its {counted(episodes, 'episode')}"
    if lengths and rows not in lengths.values() and not (is_cut and max(lengths.values()) > rows):
        sizes = listed(f"{key} has {length:,}" for key, length in lengths.items())
        raise InputError(f"{ENDS} counts {counted(rows, 'row')}, but {sizes}{cut * (min(lengths.values()) > rows)}")
    for key, array in arrays.items():
        length = lengths.get(key, rows)
        if length == len(ends) != rows:
            others[key] = array
        elif length == rows or (is_cut and length > rows):
            columns[key] = (
                array if length == rows or isinstance(array, UnusableColumn) else spans_of(array, [(0, rows)])
            )
        else:
            reason = f"it has {counted(length, 'row')}, where {ENDS} counts {rows:,}{cut * (length > rows)}"
            columns[key] = FaultyArray(length, reason)
        if isinstance(columns.get(key), FaultyArray) and not loading.named([key]):
            raise refusal(f"data/{key}", key, columns[key])
    return columns, others
