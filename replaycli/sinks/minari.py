"""Minari's HDF5 storage: a folder with a group for each episode, which holds one more observation than steps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.episodes.succession import ended, equal_rows, with_previous_row
from replaycli.errors import InputError, OutputError, UsageError
from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Field, absent_value, is_tuple, keys_of, members, next_partners, root_of
from replaycli.sinks.plan import ExportPlan
from replaycli.sources.names import HISTORY_KEY, SPARE_KEY
from replaycli.store.atomic import already_exists, check_parent, writing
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
    dataset_id = plan.dataset_id or _default_id(plan.output, values.get(_source_key(buffer, "dataset_id") or ""))
    _report_how_to_load(plan.output, dataset_id, plan.reporter)
    states, infos = members("observations", buffer.fields), _classify_infos(plan)
    left_out = [*(f"next_{name}" for name in infos.chained), *([] if plan.counts["placeholders"] else ["next_known"])]
    stored = [name for name in buffer.fields if root_of(name) not in NOT_STORED and name not in left_out]
    dtypes = {name: _stored_dtype(name, buffer.fields) for name in (*states, *infos.chained)}
    _report_places(plan, stored, infos, dtypes)
    data.mkdir()
    with create_hdf5(data / "main_data.hdf5") as file:
        episodes = _write_episodes(file, plan, stored, infos, dtypes)
        file.attrs[SPARE_KEY] = json.dumps({"first": infos.of_steps, "last": infos.of_states})
    spaces = {f"{name[:-1]}_space": _space_of(name, buffer) for name in ("observations", "actions")}
    metadata = {
        "dataset_id": dataset_id,
        "total_episodes": episodes,
        "total_steps": plan.rows,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": VERSION_WITH_IMAGES if any(map(_holds_images, spaces.values())) else VERSION,
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        **{name: json.dumps(space) for name, space in spaces.items()},
        HISTORY_KEY: json.dumps(plan.history),
    }
    if spec := _source_key(buffer, "env_spec"):
        metadata["env_spec"] = values[spec]
    (data / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")


def check_dataset_id(dataset_id: str) -> None:
    """An id is the dataset's path below Minari's root: `NAMESPACE/NAME-vN`, or `NAME-vN`."""
    if not isinstance(dataset_id, str) or not DATASET_ID.fullmatch(dataset_id):
        raise UsageError(f"--dataset-id takes an id such as walker-v0 or lab/walker-v0, not {dataset_id!r}")


def check_dataset_folder(path: Path, *, force: bool) -> None:
    """Only an empty folder or one that holds nothing but a dataset is ever replaced."""
    check_parent(path)
    with writing(path):
        if not path.exists():
            return
        if not path.is_dir() or path.samefile(Path.cwd()):
            raise OutputError(f"can't write a Minari dataset to {path}: name a new folder with -o, such as NAME-v0")
        if other := next((one for one in path.rglob("*") if one.relative_to(path).as_posix() not in CONTENTS), None):
            raise OutputError(
                f"can't write a Minari dataset to {path}: it holds {other.relative_to(path)}, which even --force "
                "won't remove; name a new folder with -o, such as NAME-v0"
            )
        if not force and any(path.iterdir()):
            raise already_exists(path)


def check_names(buffer: Buffer) -> None:
    """Refuse a field that has the name of one of Minari's flags."""
    for name in RENAMED.values():
        if members(name, buffer.fields):
            raise InputError(
                f"Minari has a flag called {name}, and {buffer.path} has another field of that name; leave it out, "
                f"with replaycli set FILE --drop {name}"
            )


def kept_metadata(buffer: Buffer) -> list[str]:
    """Minari has a place only for the environment's spec."""
    return [key] if (key := _source_key(buffer, "env_spec")) else []


def _source_key(buffer: Buffer, key: str) -> str | None:
    """The name under which the metadata has this text of a Minari source."""
    found = (name for name, value in buffer.metadata.values.items() if isinstance(value, str))
    return next((name for name in found if name.startswith("source/") and name.endswith(f"/{key}")), None)


def _report_places(plan: ExportPlan, stored: list[str], infos: _InfoKinds, dtypes: Mapping[str, np.dtype[Any]]) -> None:
    fields, note = plan.buffer.fields, plan.reporter.note
    if unseen := [name for name in stored if root_of(name) not in SHOWN_BY_LOADER]:
        note(
            f"Minari has no place for {listed(unseen)}: kept in each episode's group, where h5py and convert find them"
        )
    filler = "a filler of NaN, 0 or false"
    if infos.of_steps:
        note(
            f"Minari's infos start with the reset's, so in {listed(infos.of_steps)} step t is at t + 1, after {filler}"
        )
    if infos.of_states:
        note(f"Minari's infos end with the final state's, which is {filler} in {listed(infos.of_states)}")
    if widened := [name for name in dtypes if fields[name].dtype != fields[f"next_{name}"].dtype]:
        note(f"Minari has one array for {listed(widened)} and the next values, so both take a type that holds both")
    note("the spaces are inferred from the data, and may be narrower than the environment's")


def _write_episodes(
    file: h5py.File, plan: ExportPlan, stored: list[str], infos: _InfoKinds, dtypes: Mapping[str, np.dtype[Any]]
) -> int:
    """Write a group for each episode, which must end in a flag, and give their number.

    The fields in `dtypes` are states: each gets its last next value as an extra row.
    """
    places = {name: _place_of(name, plan.buffer.fields) for name in stored}
    filler_first, filler_last, number = set(infos.of_steps), set(infos.of_states), 0
    for block in plan.blocks():
        block |= {name: block[name].astype(dtype, copy=False) for name, dtype in dtypes.items()}
        ends = ended(block)
        for start, stop in pairwise(np.union1d(np.flatnonzero(ends) + 1, [0, len(ends)]).tolist()):
            raise_if_interrupted()
            group, last = file.require_group(f"episode_{number}"), bool(ends[stop - 1])
            for name, place in places.items():
                values = block[name][start:stop]
                if name in filler_first and place not in group:
                    values = np.concatenate([_filler(values), values])
                elif last and name in filler_last:
                    values = np.concatenate([values, _filler(values)])
                elif last and name in dtypes:
                    values = np.concatenate([values, block[f"next_{name}"][stop - 1 : stop]])
                _append(group, place, values, last=last)
            if last:
                group.attrs.update(id=number, total_steps=len(group["rewards"]))
                number += 1
    return number


def _filler(values: Array) -> Array:
    return np.full_like(values[:1], absent_value(values.dtype))


def _append(group: h5py.Group, name: str, values: Array, *, last: bool) -> None:
    """An episode that goes on past its block gets datasets that can grow."""
    if name in group:
        dataset = group[name]
        dataset.resize(len(dataset) + len(values), axis=0)
        dataset[-len(values) :] = values
    else:
        group.create_dataset(name, data=values, maxshape=None if last else (None, *values.shape[1:]), track_times=False)


def _place_of(name: str, fields: Mapping[str, Any]) -> str:
    """A field's path within an episode's group."""
    root, *parts = name.split("/")
    if root not in ("observations", "actions"):
        return RENAMED.get(name, name)
    tuples = [is_tuple("/".join([root, *parts[:depth]]), fields) for depth in range(len(parts))]
    return "/".join([root, *(f"_index_{part}" if one else part for part, one in zip(parts, tuples, strict=True))])


def _stored_dtype(name: str, fields: Mapping[str, Field]) -> np.dtype[Any]:
    """The type of one array for a field and its next values."""
    return np.result_type(fields[name].dtype, fields[f"next_{name}"].dtype)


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


def _space_of(name: str, buffer: Buffer) -> dict[str, Any]:
    """A Gymnasium space, as Minari writes it in JSON. Format 1 holds none, so it is inferred from the fields.

    Whole numbers are Discrete, up to the largest seen. Actions lie within 1, or else within what is seen.
    """
    if name not in buffer.fields:
        spaces = {key: _space_of(f"{name}/{key}", buffer) for key in keys_of(name, buffer.fields)}
        if is_tuple(name, buffer.fields):
            return {"type": "Tuple", "subspaces": [spaces[str(index)] for index in range(len(spaces))]}
        return {"type": "Dict", "subspaces": spaces}
    field = buffer.fields[name]
    if not name.startswith("actions"):
        field = Field(_stored_dtype(name, buffer.fields), field.shape)
    low: Any
    high: Any
    if field.dtype.kind in "iu" and not field.shape:
        seen = [buffer.stats(one) for one in (name, f"next_{name}") if one in buffer.fields]
        low, high = min(0, *(int(stats.min) for stats in seen)), max(int(stats.max) for stats in seen)
        return {"type": "Discrete", "dtype": "int64", "start": low, "n": high - low + 1}
    if field.dtype.kind == "b":
        low, high = False, True
    elif name.startswith("actions"):
        stats = buffer.stats(name)
        low, high = np.nan_to_num(stats.min), np.nan_to_num(stats.max)
        if field.dtype.kind == "f" and low.min() >= -1 and high.max() <= 1:
            low, high = -1, 1
    elif field.dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
    low, high = (np.full(field.shape, bound, field.dtype).tolist() for bound in (low, high))
    return {"type": "Box", "dtype": field.dtype.name, "shape": list(field.shape), "low": low, "high": high}


def _holds_images(space: dict[str, Any]) -> bool:
    inner = space.get("subspaces", [])
    own = space.get("dtype") == "uint8" and len(space["shape"]) in (2, 3)
    return own or any(map(_holds_images, inner.values() if isinstance(inner, dict) else inner))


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
