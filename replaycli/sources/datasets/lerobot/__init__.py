"""LeRobot's datasets, from 2.0 to 3.0: Parquet files with a row for each frame, beside videos and `meta/`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import STANDARD_NAMES, root_of
from replaycli.sources.columns import Column, Mapped, annotations_of, described, reshaped, slices
from replaycli.sources.datasets.dataset import Dataset, chosen
from replaycli.sources.datasets.key_roles import with_named_roles, with_successors
from replaycli.sources.datasets.lerobot.meta import Meta
from replaycli.sources.datasets.lerobot.pictures import image_slot
from replaycli.sources.datasets.lerobot.rows import Rows, read_rows
from replaycli.sources.datasets.lerobot.videos import video_slot
from replaycli.sources.descriptions import FIELDS_KEY, Descriptions
from replaycli.sources.files.opened import Loading, needed_library
from replaycli.sources.layout import CHAINED
from replaycli.sources.lerobot_keys import (
    DONE,
    EPISODE,
    INFO_PATH,
    TASK,
    TASK_INDEX,
    TIMESTAMP,
    usual_roles,
)
from replaycli.sources.names import (
    DONES,
    DROPPED,
    END_ROLES,
    EPISODE_LABELS,
    TERMINAL_ROLES,
    role_of,
    safe_name,
    unused_name,
)
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Slot, Table

PARTS = ("data", "meta", "videos", INFO_PATH)


def recognises(path: Path, depth: int) -> bool:
    return _is_dataset(path) or bool((depth and _datasets_in(path)) or _dataset_around(path))


def read(path: Path, loading: Loading) -> Dataset:
    if not _is_dataset(path):
        if folder := _dataset_around(path):
            alone = ", or pass --pin library=none to read these tables alone" * (path.name == "data")
            raise InputError(f"it is only a part of a LeRobot dataset; name the whole folder, {folder}{alone}")
        path /= chosen(dict.fromkeys(_datasets_in(path), "a LeRobot dataset"), "dataset", loading)
    elif wanted := loading.pins.get("select"):
        raise InputError(f"it is one LeRobot dataset, so it has no {wanted!r} to select")
    needed_library("pyarrow", "LeRobot datasets")
    meta = Meta(path)
    rows = read_rows(meta, loading)
    step = loading.pins.get("step", TIMESTAMP if TIMESTAMP in rows.columns else "")
    slots = _slots(meta, rows, loading, clock=rows.columns.get(TIMESTAMP) if step == TIMESTAMP else None)
    roles = usual_roles(meta.features | slots) | meta.exported_roles
    observed = {key: role.partition("/")[2] for key, role in roles.items() if root_of(role) == "observations"}
    if is_guess := not observed:
        observed = {key: safe_name(key) for key in slots if key in meta.cameras or role_of(key) == "observations"}
    # A camera that some episodes lack needs a flag, which only a member of a group can have.
    observed = {key: name or "camera" * _has_holes(slots[key]) for key, name in observed.items() if key in slots}
    description = f"a LeRobot {meta.version} dataset"
    table = Table(slots, rows.bounds, description, named=True, episodic=True, card={"fps": meta.fps})
    table = replace(_with_roles(table, roles, meta), library_layout={"order": CHAINED, "step": step})
    table = _with_others_names(table, observed, loading) if not meta.exported else table
    if (
        {role for role, _ in table.known_roles.values()} & {*END_ROLES} == {DONES}
        and DONE in table.known_roles
        and not loading.wanted
    ):
        loading.note("either_end", column=DONE)
    if isinstance(splits := meta.info.get("splits"), dict) and len(splits) > 1:
        loading.note("all_splits", splits=[f"{name} ({span})" for name, span in splits.items()], column=EPISODE)
    return Dataset(table.described_as(description), observed, is_guess, meta.values(loading))


def _with_others_names(table: Table, observed: Collection[str], loading: Loading) -> Table:
    """Converters from other formats bring keys such as `reward`, `is_terminal` and `next.observation.state`."""
    taken = {role for role, _ in table.known_roles.values()}
    taken |= {*TERMINAL_ROLES} if taken & {*TERMINAL_ROLES} else set()
    wanted = [role for role in ("rewards", "costs", "terminals", DONES, "timeouts") if role not in taken]
    later = {key: table.slots.get(f"next.{key}") for key in observed}
    if all(one and one.shapes == table.slots[key].shapes for key, one in later.items()):
        table = with_successors(table, {key: f"next.{key}" for key in observed}, loading)
    return with_named_roles(table, wanted, loading)


def _is_dataset(path: Path) -> bool:
    """Where `meta/info.json` is damaged, the names of the files still show it."""
    with suppress(OSError), (path / INFO_PATH).open("rb") as file:
        return b'"codebase_version"' in file.read(1 << 20) or any(path.glob("data/chunk-*/*.parquet"))
    return False


def _datasets_in(path: Path) -> list[str]:
    """The names in a folder that holds nothing but datasets, as LeRobot's cache does."""

    def entries() -> Iterator[Path]:
        return (entry for entry in path.iterdir() if entry.name[0] != "." and entry.suffix != ".md")

    with suppress(OSError):
        return sorted(entry.name for entry in entries()) if all(map(_is_dataset, entries())) else []
    return []


def _dataset_around(path: Path) -> Path | None:
    whole = path.absolute()
    folders = (whole.parents[part.count("/")] for part in PARTS if whole.match(part))
    return next(filter(_is_dataset, folders), None)


def _slots(meta: Meta, rows: Rows, loading: Loading, clock: Column | None) -> dict[str, Slot]:
    """One for each feature and column, and one for the tasks' text."""
    slots, columns = {}, Descriptions(meta.exported.get(FIELDS_KEY)).applied(rows.columns)
    for key in dict.fromkeys([*meta.features, *columns, *rows.images]):
        if key in rows.images:
            slots[key] = image_slot(key, meta, rows, loading)
        # Where the rows have the pictures too, a video is only their lossy copy.
        if key in meta.videos and not (key in slots and slots[key].parts):
            slots[key] = video_slot(key, meta, rows, clock, loading)
        if key not in slots and key not in columns:
            slots[key] = Slot(key, unusable=f"{INFO_PATH} lists it, but the Parquet files have no such column")
        if key in columns:
            label = unused_name(key, slots.__contains__)
            slots[label] = series_slot(label, columns[key], loading.facts)
    slots = {key: _as_stated(slot, meta) for key, slot in slots.items()}
    tasks = meta.tasks()
    if TASK_INDEX in slots and slots[TASK_INDEX].is_number and (any(tasks.values()) or not meta.is_derived(TASK)):
        label = unused_name(TASK, slots.__contains__)
        slots[label] = _task_slot(label, slots[TASK_INDEX].column, tasks)
    return slots


def _as_stated(slot: Slot, meta: Meta) -> Slot:
    """With its feature's shape and names, where those fit its values."""
    if list(slot.parts) != [""] or slot.is_padded:
        return slot
    column, shape = slot.column, meta.exported_shape(slot.label)
    if shape is None and slot.width == 1:
        # Parquet has a vector of one value as a number.
        is_vector = column.dtype.kind == "f" and slot.label.startswith(("observation", "action", "state"))
        shape = (1,) if is_vector else ()
    if shape is not None and np.prod(shape) == slot.width:
        if slot.label in meta.cameras and shape[-1] != 3 == column.shape[-1]:
            column = described(column, values=Mapped(column, lambda frames: np.moveaxis(frames, -1, 1)))
        column = reshaped(column, shape)
    if (names := meta.names(slot.label)) and column.shape[1:] == (len(names),):
        column = described(column, names=names)
    return replace(slot, parts={"": column})


def _task_slot(label: str, indices: Column, tasks: Mapping[int, str]) -> Slot:
    """The tasks keep their order, since other columns may count them too."""
    used = {number for _, values in slices(indices) for number in np.unique(values).tolist()}
    if unknown := used - tasks.keys():
        return Slot(label, unusable=f"the tasks in meta/ have no text for the {TASK_INDEX} {min(unknown)}")
    numbers = sorted(tasks)
    places = {text: code for code, text in enumerate(dict.fromkeys(map(tasks.__getitem__, numbers)))}
    known, codes = np.array(numbers), np.array([places[tasks[number]] for number in numbers], np.int32)
    column = Mapped(indices, lambda values: codes[np.searchsorted(known, values)])
    return Slot(label, {"": described(column, labels=tuple(places), categories=tuple(places), verbatim=True)})


def _has_holes(slot: Slot) -> bool:
    return any(annotations_of(part).absent is not None and len(part.shape) > 2 for part in slot.parts.values())


def _with_roles(table: Table, roles: Mapping[str, str], meta: Meta) -> Table:
    """With the roles of all but the observations. Several keys of actions become one slot."""
    slots, why = dict(table.slots), "its format"
    roles = {key: role for key, role in roles.items() if key in slots and slots[key].parts}
    roles |= {EPISODE: EPISODE_LABELS} if EPISODE in slots and not len(slots[EPISODE].absent_rows(nan=True)) else {}
    roles |= {key: DROPPED for key in slots if meta.is_derived(key) and key != TASK}
    known = {
        key: (role, why)
        for key, role in roles.items()
        if root_of(role) not in ("observations", "actions") and (role != key or role in STANDARD_NAMES)
    }
    actions = {key: role.removeprefix("actions") for key, role in roles.items() if root_of(role) == "actions"}
    if any(actions.values()):
        parts = {path + end: part for key, path in actions.items() for end, part in slots.pop(key).parts.items()}
        label = unused_name("action", slots.__contains__)
        slots[label], actions = Slot(label, parts), {label: ""}
    return replace(table, slots=slots, known_roles=known | dict.fromkeys(actions, ("actions", why)))
