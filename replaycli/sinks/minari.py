"""Minari's HDF5 storage: a folder with a group for each episode, which holds one more observation than steps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.episodes.succession import ended, equal_rows, with_previous_row
from replaycli.errors import InputError, UsageError
from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, absent_value, members, next_partners, root_of
from replaycli.sinks.folders import check_folder
from replaycli.sinks.gaps import PLAIN_TERMINALS
from replaycli.sinks.minari_metadata import card_entries, card_of, spaces_for, stored_dtype
from replaycli.sinks.plan import ExportPlan
from replaycli.sinks.text import Strings, as_strings
from replaycli.sources.descriptions import EPISODE_FIELDS_KEY, description_texts
from replaycli.sources.names import HISTORY_KEY, SPARE_KEY
from replaycli.spaces import Space, leaf_spaces, shape_of
from replaycli.store.buffer import Buffer
from replaycli.store.hdf5 import create_hdf5

DATASET_ID = re.compile(r"((?=[-\w/]{2,}/)([-\w]+/)+)?[-\w]+-v\d+")
"""Minari wants two characters or more in a namespace."""
USUAL_ROOT = (".minari", "datasets")
NAMESPACE_FILE = "namespace_metadata.json"
SAMPLE_ROWS = 32
RENAMED = {"terminals": "terminations", "timeouts": "truncations"}
NOT_STORED = ("episode_ids", "episode_steps", "next_observations")
SHOWN_BY_LOADER = ("observations", "actions", "rewards", "terminals", "timeouts", "infos")
CONTENTS = ("data", "data/main_data.hdf5", "data/metadata.json")
# Minari reads only the versions that it knows, so the oldest is best. Before 0.5.4 it took all images for JPEG.
VERSION, VERSION_WITH_IMAGES = "0.5.0", "0.5.4"


def write_minari(folder: Path, plan: ExportPlan) -> None:
    """Fill an empty folder with the dataset's `CONTENTS`."""
    buffer, data, values = plan.buffer, folder / "data", plan.buffer.metadata.values
    dataset_id = plan.dataset_id or _default_id(plan.output, values.get(_source_id_key(buffer) or ""))
    _report_how_to_load(plan.output, dataset_id, plan.reporter)
    states, infos = members("observations", buffer.fields), _classify_infos(plan)
    left_out = [*(f"next_{name}" for name in infos.chained), *([] if plan.counts["placeholders"] else ["next_known"])]
    stored = [name for name in buffer.fields if root_of(name) not in NOT_STORED and name not in left_out]
    dtypes = {name: stored_dtype(name, buffer.fields) for name in (*states, *infos.chained)}
    _report_places(plan, stored, infos, dtypes)
    spaces, fields = spaces_for(plan), {name: buffer.fields[name] for name in stored}
    entries = card_entries(plan, spaces)
    leaves = {path: leaf for name, space in spaces.items() for path, leaf in leaf_spaces(space, name).items()}
    stated = [name for name, leaf in leaves.items() if leaf["type"] == "Text"]
    strings = as_strings(fields, plan.reporter, for_learners=True, stated=stated)
    places = {name: RENAMED.get(name, name) for name in stored}
    places |= {path: place for name, space in spaces.items() for path, place in _places(space, name, name)}
    shapes = {name: shape_of(leaves[name]) if name in leaves else field.shape for name, field in fields.items()}
    data.mkdir()
    with create_hdf5(data / "main_data.hdf5") as file:
        episodes = _write_episodes(file, plan, _Columns(places, shapes, dtypes, strings), infos)
        file.attrs[SPARE_KEY] = json.dumps({"first": infos.of_steps, "last": infos.of_states})
        file.attrs.update(description_texts(fields, card_of(buffer), EPISODE_FIELDS_KEY, always=True))
    has_images = any(leaf.get("dtype") == "uint8" and len(leaf.get("shape", ())) in (2, 3) for leaf in leaves.values())
    metadata = {
        "dataset_id": dataset_id,
        "total_episodes": episodes,
        "total_steps": plan.rows,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": VERSION_WITH_IMAGES if has_images else VERSION,
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        **entries,
        HISTORY_KEY: json.dumps(plan.history),
    }
    (data / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")


def check_dataset_id(dataset_id: str) -> None:
    """An id is the dataset's path below Minari's root: `NAMESPACE/NAME-vN`, or `NAME-vN`."""
    if not isinstance(dataset_id, str) or not DATASET_ID.fullmatch(dataset_id):
        raise UsageError(f"--dataset-id takes an id such as walker-v0 or lab/walker-v0, not {dataset_id!r}")


def check_dataset_folder(path: Path, *, force: bool) -> None:
    check_folder(path, "a Minari dataset", "NAME-v0", CONTENTS.__contains__, force=force)


def check_names(buffer: Buffer) -> None:
    """Refuse a field that has the name of one of Minari's flags."""
    for name in RENAMED.values():
        if members(name, buffer.fields):
            raise InputError(
                f"Minari has a flag called {name}, and {buffer.path} has another field of that name; leave it out, "
                f"with replaycli set FILE --drop {name}"
            )


def kept_metadata(buffer: Buffer) -> list[str]:
    """Minari has a place only for the card, which has taken up these values of a source."""
    card = card_of(buffer)
    return [name for name in buffer.metadata.values if card.keys() & name.split("/")[-2:]]


def _source_id_key(buffer: Buffer) -> str | None:
    """The name under which the metadata has the id of a Minari source."""
    found = (name for name, value in buffer.metadata.values.items() if isinstance(value, str))
    return next((name for name in found if name.startswith("source/") and name.endswith("/dataset_id")), None)


def _report_places(plan: ExportPlan, stored: list[str], infos: _InfoKinds, dtypes: Mapping[str, np.dtype[Any]]) -> None:
    fields, note = plan.buffer.fields, plan.reporter.note
    if unseen := [name for name in stored if root_of(name) not in SHOWN_BY_LOADER]:
        note(
            f"Minari has no place for {listed(unseen)}: kept in each episode's group, where h5py and convert find them"
        )
    filler = "a filler of NaN, 0, false or empty text"
    if infos.of_steps:
        note(
            f"Minari's infos start with the reset's, so in {listed(infos.of_steps)} step t is at t + 1, after {filler}"
        )
    if infos.of_states:
        note(f"Minari's infos end with the final state's, which is {filler} in {listed(infos.of_states)}")
    if widened := [name for name in dtypes if fields[name].dtype != fields[f"next_{name}"].dtype]:
        note(f"Minari has one array for {listed(widened)} and the next values, so both take a type that holds both")
    if plan.counts["both"]:
        note(
            f"a terminal is a timeout too in {plan.counts.describe('both')}, which d3rlpy's get_minari will refuse; "
            f"{PLAIN_TERMINALS}"
        )


@dataclass(frozen=True)
class _Columns:
    """How the fields are stored in each episode's group."""

    places: Mapping[str, str]
    shapes: Mapping[str, tuple[int, ...]]
    """Of a row. A space may have axes of length 1 that its field lacks, or the reverse."""
    states: Mapping[str, np.dtype[Any]]
    """The types of those that get their last next value as an extra row."""
    strings: Strings

    def rows(self, name: str, values: Array) -> Array:
        values = values.astype(self.states.get(name, values.dtype), copy=False)
        return self.strings.of(name, values.reshape(len(values), *self.shapes[name]))


def _write_episodes(file: h5py.File, plan: ExportPlan, columns: _Columns, infos: _InfoKinds) -> int:
    """Write a group for each episode, which must end in a flag, and give their number."""
    filler_first, filler_last, number = set(infos.of_steps), set(infos.of_states), 0
    for block in plan.blocks():
        ends = ended(block)
        now = {name: columns.rows(name, block[name]) for name in columns.places}
        for start, stop in pairwise(np.union1d(np.flatnonzero(ends) + 1, [0, len(ends)]).tolist()):
            raise_if_interrupted()
            group, last = file.require_group(f"episode_{number}"), bool(ends[stop - 1])
            for name, place in columns.places.items():
                values = now[name][start:stop]
                if name in filler_first and place not in group:
                    values = np.concatenate([_filler(values), values])
                elif last and name in filler_last:
                    values = np.concatenate([values, _filler(values)])
                elif last and name in columns.states:
                    values = np.concatenate([values, columns.rows(name, block[f"next_{name}"][stop - 1 : stop])])
                _append(group, place, values, last=last)
            if last:
                group.attrs.update(id=number, total_steps=len(group["rewards"]))
                number += 1
    return number


def _filler(values: Array) -> Array:
    return np.full_like(values[:1], "" if values.dtype.hasobject else absent_value(values.dtype))


def _append(group: h5py.Group, name: str, values: Array, *, last: bool) -> None:
    """An episode that goes on past its block gets datasets that can grow."""
    if name in group:
        dataset = group[name]
        dataset.resize(len(dataset) + len(values), axis=0)
        dataset[-len(values) :] = values
    else:
        dtype = h5py.string_dtype() if values.dtype.hasobject else None
        most = None if last else (None, *values.shape[1:])
        group.create_dataset(name, data=values, dtype=dtype, maxshape=most, track_times=False)


def _places(space: Space, name: str, place: str) -> Iterator[tuple[str, str]]:
    """Each field of a space, with its path within an episode's group."""
    if (parts := space.get("subspaces")) is None:
        yield name, place
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts or ()):
        yield from _places(part, f"{name}/{key}", f"{place}/{'_index_' * isinstance(key, int)}{key}")


@dataclass(frozen=True)
class _InfoKinds:
    """Minari has an info for each state, and format 1 one for each step. These kinds make up the difference."""

    chained: list[str]
    """Their `next_infos` are the following row's values, so the last of those ends each episode."""
    of_states: list[str]
    """They describe the row's observation. A filler stands for the final state's."""
    of_steps: list[str]
    """They came with the step's result, as Gymnasium's do. A filler stands for the reset's."""


def _classify_infos(plan: ExportPlan) -> _InfoKinds:
    names, partners = members("infos", plan.buffer.fields), next_partners(plan.buffer.fields)
    paired = [name for name in names if partners.get(name) == f"next_{name}"]
    chained = _chained_infos(paired, plan)
    before = {*paired, *_repeating_observations([name for name in names if name not in paired], plan.buffer)}
    of_states = [name for name in names if name in before and name not in chained]
    return _InfoKinds(chained, of_states, [name for name in names if name not in before])


def _chained_infos(names: list[str], plan: ExportPlan) -> list[str]:
    """Those whose next values are exactly the following row's, within every episode."""
    if not names:
        return []
    for block in with_previous_row(plan.blocks("checking infos", [*names, *(f"next_{name}" for name in names)])):
        inner = ~ended(block)[:-1]
        names = [name for name in names if equal_rows(block[f"next_{name}"][:-1], block[name][1:])[inner].all()]
    return names


def _repeating_observations(names: list[str], buffer: Buffer) -> list[str]:
    """The infos with a dimension that is also one of the row's observation, as D4RL's `qpos` and `qvel` have.

    Infos are recorded together, so the others go with them, unless one repeats the next observation.
    """

    def dimensions(fields: list[str]) -> set[bytes]:
        found = set[bytes]()
        # Images repeat no info, and float32 is what D4RL rounds its observations to.
        for name in (name for name in fields if buffer.fields[name].dtype.kind == "f"):
            with np.errstate(over="ignore"):
                rows = buffer.read(0, SAMPLE_ROWS, fields=[name])[name].astype(np.float32)
            series = rows.reshape(len(rows), -1).T
            # One that seldom changes could match by chance.
            changes = (series[:, 1:] != series[:, :-1]).sum(axis=1)
            found.update(one.tobytes() for one in series[2 * changes > len(rows)])
        return found

    if not names:
        return []
    now, after = (dimensions(members(group, buffer.fields)) for group in ("observations", "next_observations"))
    own = {name: dimensions([name]) for name in names}
    # Stacked frames hold a value twice, a step apart.
    before = [name for name in names if own[name] & now and not own[name] & after]
    return names if before and not any(one & after for one in own.values()) else before


def _default_id(output: Path, source_id: str | None) -> str:
    """The folder's name, in the namespace that the folders above it show, or else in that of the data's source."""
    folder = output.resolve()
    marked = list(takewhile(lambda parent: os.path.isfile(parent / NAMESPACE_FILE), folder.parents))  # noqa: PTH113
    roots = (parent for parent in folder.parents if parent == _root() or parent.parts[-2:] == USUAL_ROOT)
    if root := next(roots, marked[-1].parent if marked else None):
        namespace = folder.relative_to(root).as_posix().rpartition("/")[0]
    else:
        namespace = (source_id or "").rpartition("/")[0]
    namespace, name = (re.sub(r"[^-\w/]", "_", part) for part in (namespace, folder.name))
    name += "" if re.search(r".-v\d+$", name) else "-v0"
    return f"{namespace}/{name}" if DATASET_ID.fullmatch(f"{namespace}/{name}") else name


def _report_how_to_load(output: Path, dataset_id: str, reporter: Reporter) -> None:
    folder, place = output.resolve(), _root() / dataset_id
    if place == folder:
        reporter.note(f"minari.load_dataset({dataset_id!r}) loads it")
        return
    if os.path.exists(place):  # noqa: PTH110
        way = f"its id {dataset_id} is taken in {_root()}, and --dataset-id gives it another"
    else:
        way = f"for minari.load_dataset({dataset_id!r}), move it to {place}"
        way += "" if os.path.isdir(place.parent) else ", after making the folder above that"  # noqa: PTH112
    if _root() in folder.parents:
        reporter.warn(f"Minari can't list a dataset whose path below its root is not its id; {way}")
    else:
        reporter.note(f"minari.MinariDataset({str(output / 'data')!r}) loads it; {way}")


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path("~", *USUAL_ROOT)).expanduser().resolve()
