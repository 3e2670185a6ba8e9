"""Minari's datasets: a group or a folder for each episode, with one more observation than steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from replaycli.card import SPACE_KEYS
from replaycli.errors import InputError
from replaycli.images import JPEG_MAGIC, decoded
from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.alike_episodes import AlikeEpisodes, StepValues
from replaycli.sources.columns import Column, reshaped, spans_of
from replaycli.sources.descriptions import EPISODE_FIELDS_KEY, Descriptions, as_text_column, json_object
from replaycli.sources.facts import fact
from replaycli.sources.files.hdf5_files import DeferredGroup, Group
from replaycli.sources.layout import ReadOptions
from replaycli.sources.libraries.exported import FIELDS, with_exact_roles
from replaycli.sources.names import HISTORY_KEY, SPARE_KEY
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_episodes
from replaycli.sources.tables.stacking import series_slot, stack_slot
from replaycli.sources.tables.table import Table, bounds_of
from replaycli.sources.values import children, is_array, is_integer, nested

Members: TypeAlias = dict[str, Any]

# These have a value for each step. In Arrow they are padded to the length of the observations.
PADDED = ("actions", "rewards", "terminations", "truncations")
# These follow from the rows.
DERIVED = ("id", "total_steps", "rewards_sum", "rewards_mean", "rewards_std", "rewards_min", "rewards_max")
EXPORTED_ROLES = {**{name: name for name in FIELDS}, "terminations": "terminals", "truncations": "timeouts"}


def recognises(saved: Container) -> bool:
    first = saved.child("main_data") if saved.has("main_data") else saved
    # Each episode's own metadata shows the padding too, if the dataset's is lost.
    episode = saved.child("0")
    has_episodes = episode.child("metadata").has("total_steps") and episode.child("table").has(*PADDED)
    in_arrow = has_episodes or (saved.child("metadata").has("observation_space") and saved.has("0"))
    in_hdf5 = isinstance(first.get("episode_0"), Group | DeferredGroup)
    return in_arrow or (in_hdf5 and first.child("episode_0").has("observations", *PADDED))


def read(saved: Container, options: ReadOptions) -> Table:
    metadata = saved.child("metadata")
    parent = saved.child("main_data") if saved.has("main_data") else saved
    keys = list(parent.numbered("episode_").values())
    if metadata.has("total_episodes") and metadata.get("total_episodes") != len(keys):
        raise InputError(f"metadata.json counts {metadata.get('total_episodes')} episodes, but {len(keys):,} are there")
    # Up to 0.4, the metadata are attributes of the HDF5 file.
    spaces = {name: json_object(metadata.get(key) or parent.get(key)) for name, key in SPACE_KEYS.items()}
    is_export = parent.has(SPARE_KEY) or metadata.has(HISTORY_KEY)
    spare, descriptions = json_object(parent.get(SPARE_KEY)), Descriptions(parent.get(EPISODE_FIELDS_KEY))
    jpeg: list[bool] = []

    def restored(columns: Members) -> Members:
        columns = {
            name: _restored(value, spaces.get(name, {}), jpeg) if name in spaces or not is_export else value
            for name, value in columns.items()
        }
        return _with_step_infos(descriptions.applied(columns), spare) if is_export else columns

    if found := _joined([parent.get(key) for key in keys], restored):
        table, details = found
    else:
        episodes, details = [], []
        for key in keys:
            columns, detail = _episode(parent.child(key), parent.get(key))
            episodes.append(restored(columns))
            details.append(detail)
        table = table_of_episodes(episodes)
    facts = [fact("jpeg")] if jpeg else []
    table = table.with_details(stack_slot("the episodes' metadata", details, facts))
    table = table.with_used(*parent.paths(*keys, SPARE_KEY, EPISODE_FIELDS_KEY))
    table = with_exact_roles(EXPORTED_ROLES, table, options) if is_export else table
    description = f"a Minari dataset of {counted(len(keys), 'episode')}"
    return replace(table, description=description, facts=(*table.facts, *facts))


def _joined(stored: list[Any], restored: Callable[[Members], Members]) -> tuple[Table, list[Members]] | None:
    """The episodes and their metadata. None if any is unusual, which `table_of_episodes` then deals with or names."""
    if not all(isinstance(one, DeferredGroup) for one in stored):
        return None
    alike, details = AlikeEpisodes(stored[0].spool), []
    for one in stored:
        columns, detail = _split(one.read_once())
        if columns.keys() - {"infos"} != {"observations", *PADDED} or not alike.add(restored(columns)):
            return None
        details.append(detail)
    # Episodes of single steps may be batches of one episode.
    return (_table_of(alike), details) if alike.spares.get("actions") == 0 and alike.lengths.max() > 1 else None


def _table_of(alike: AlikeEpisodes) -> Table:
    bounds, slots = bounds_of(alike.lengths), {}
    for key, value in alike.members().items():
        slot = replace(series_slot(key, value, []), per_episode=key not in alike.spares)
        if alike.spares.get(key):
            before, after = (slot.with_view(partial(StepValues, bounds, shift)) for shift in (0, 1))
            slot = replace(before, after=after)
        slots[key] = slot
    return Table(slots, bounds, "", named=True, episodic=True)


def _split(group: Group) -> tuple[Members, Members]:
    """The columns and the metadata of an episode in HDF5."""
    columns = {key: value for key, value in group.items() if key not in group.attributes}
    return columns, {key: group[key] for key in group.attributes if key not in DERIVED}


def _episode(episode: Container, stored: Any) -> tuple[Members, Members]:
    """An episode's columns and its metadata, from a group in HDF5 or a folder in Arrow."""
    if isinstance(stored, Group | DeferredGroup):
        return _split(stored if isinstance(stored, Group) else stored.group)
    parts = [children(value) for key, value in episode.members.items() if key != "metadata"]
    if len(parts) != 1 or not all(name in parts[0] for name in PADDED):
        raise InputError(f"episode {episode.where[-1]} does not hold exactly one data file")
    columns = {key: _without_last_row(value) if key in PADDED else value for key, value in parts[0].items()}
    return columns, {key: value for key, value in children(episode.get("metadata")).items() if key not in DERIVED}


def _with_step_infos(columns: Members, spare: Mapping[str, Any]) -> Members:
    """An exported episode whose `infos` and `next_infos` have one value a step, as they had before."""
    groups = ("infos", "next_infos")
    infos, steps = _flattened({key: columns[key] for key in groups if key in columns}), columns["rewards"].shape[0]
    for name, column in list(infos.items()):
        # Release 0.1 wrote some infos without a spare value.
        if is_array(column) and column.shape[0] == steps + 1:
            before, after = spans_of(column, [(0, steps)]), spans_of(column, [(1, steps + 1)])
            infos[name] = after if name in spare.get("first", ()) else before
            if not any(name in names for names in spare.values()):
                infos[f"next_{name}"] = after
    return {key: value for key, value in columns.items() if key not in groups} | nested(infos)


def _flattened(group: Mapping[str, Any], prefix: str = "") -> Members:
    found: Members = {}
    for key, value in group.items():
        found |= _flattened(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {prefix + key: value}
    return found


def _without_last_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_last_row(member) for key, member in value.items()}
    return spans_of(value, [(0, value.shape[0] - 1)]) if is_array(value) else value


def _restored(value: Any, space: Members, jpeg: list[bool]) -> Any:
    """A column with its space's shape and dtype, and its images decoded, which is noted in `jpeg`."""
    if isinstance(value, Mapping):
        inner = children(space.get("subspaces"))
        members = {key.removeprefix("_index_"): member for key, member in value.items()}
        return {key: _restored(member, inner.get(key, {}), jpeg) for key, member in members.items()}
    if space.get("type") == "Text":
        return as_text_column(value)
    if _is_jpeg(value):
        jpeg.append(True)
        value = _Frames(value)
    shape = list(np.shape(space["nvec"])) if "nvec" in space else space.get("shape", space.get("n"))
    if is_array(value) and isinstance(shape, list) and all(map(is_integer, shape)):
        return reshaped(value, tuple(shape)) if math.prod(shape) == math.prod(value.shape[1:]) else value
    return value


def _is_jpeg(value: Any) -> bool:
    """The metadata can't be trusted on this, so look at the bytes."""
    shape, dtype = getattr(value, "shape", ()), getattr(value, "dtype", None)
    ragged = len(shape) == 1 and dtype == np.dtype(object)
    if not shape or not shape[0] or not (ragged or (len(shape) == 2 and shape[1] > 100 and dtype == np.uint8)):
        return False
    first = value[0:1][0]
    return isinstance(first, np.ndarray) and first[:3].tobytes() == JPEG_MAGIC


class _Frames:
    """JPEG frames, decoded as they are read."""

    def __init__(self, encoded: Column) -> None:
        self._encoded = encoded
        first = decoded(encoded[0:1][0].tobytes())
        self.shape, self.dtype = (encoded.shape[0], *first.shape), first.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        frames = [decoded(frame.tobytes(), remember=True) for frame in self._encoded[rows]]
        if any(frame.shape != self.shape[1:] for frame in frames):
            raise InputError("the JPEG frames of an episode have unlike sizes")
        return np.array(frames, self.dtype).reshape(-1, *self.shape[1:])
