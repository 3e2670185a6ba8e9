"""Minari's HDF5 storage: a folder with a group for each episode, which holds one more observation than steps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.episodes.succession import equal_rows
from replaycli.errors import InputError, OutputError, UsageError, cause_of
from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, absent_value, members, next_partners, root_of
from replaycli.sinks.job import Job
from replaycli.sinks.spaces import holds_images, is_tuple, space_of, stored_dtype
from replaycli.sources.export_keys import HISTORY_KEY, SPARE_KEY
from replaycli.store.atomic import check_parent, drafted_folder
from replaycli.store.buffer import Buffer
from replaycli.store.hdf5 import create_hdf5

# JOINED: A Minari dataset's id, which is its path below Minari's root: `NAMESPACE/NAME-vN`, or `NAME-vN`.

ID = re.compile(r"((?=[-\w/]{2,}/)([-\w]+/)+)?[-\w]+-v\d+")
"""Minari wants two characters or more in a namespace."""
USUAL_ROOT = (".minari", "datasets")
NAMESPACE_FILE = "namespace_metadata.json"


def check_dataset_id(dataset_id: str) -> None:
    if not isinstance(dataset_id, str) or not ID.fullmatch(dataset_id):
        raise UsageError(f"--dataset-id takes an id such as walker-v0 or lab/walker-v0, not {dataset_id!r}")


def dataset_id_for(output: Path, source_id: str | None) -> str:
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
    return f"{namespace}/{name}" if ID.fullmatch(f"{namespace}/{name}") else name


def tell_how_to_load(output: Path, dataset_id: str, reporter: Reporter) -> None:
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


# JOINED: Minari has an info for each state, and format 1 one for each step. This settles what makes up the difference.

SAMPLE_ROWS = 32


@dataclass(frozen=True)
class Infos:
    chained: list[str]
    """Their `next_infos` are the following row's values, so the last of those ends each episode."""
    of_states: list[str]
    """They describe the row's observation. A filler stands for the final state's."""
    of_steps: list[str]
    """They came with the step's result, as Gymnasium's do. A filler stands for the reset's."""


def sorted_infos(job: Job) -> Infos:
    names, partners = members("infos", job.buffer.fields), next_partners(job.buffer.fields)
    paired = [name for name in names if partners.get(name) == f"next_{name}"]
    chained = _chained(paired, job)
    before = {*paired, *_repeating_observations([name for name in names if name not in paired], job.buffer)}
    of_states = [name for name in names if name in before and name not in chained]
    return Infos(chained, of_states, [name for name in names if name not in before])


def _chained(names: list[str], job: Job) -> list[str]:
    previous: Block = {}
    for block in job.blocks("checking infos", [*names, *(f"next_{name}" for name in names)]) if names else ():
        rows = {name: np.concatenate([previous.get(name, values[:0]), values]) for name, values in block.items()}
        inner = ~(rows["terminals"] | rows["timeouts"])[:-1]
        names = [name for name in names if equal_rows(rows[f"next_{name}"][:-1], rows[name][1:])[inner].all()]
        previous = {name: values[-1:] for name, values in rows.items()}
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


RENAMED = {"terminals": "terminations", "timeouts": "truncations"}
IMPLIED = ("episode_ids", "episode_steps", "next_observations")
LOADED = ("observations", "actions", "rewards", "terminals", "timeouts", "infos")
CONTENTS = ("data", "data/main_data.hdf5", "data/metadata.json")
# Minari reads only the versions that it knows, so the oldest is best. Before 0.5.4 it took all images for JPEG.
VERSION, VERSION_WITH_IMAGES = "0.5.0", "0.5.4"


def check_names(buffer: Buffer) -> None:
    for name in RENAMED.values():
        if members(name, buffer.fields):
            raise InputError(
                f"Minari has a flag called {name}, and {buffer.path} has another field of that name; leave it out, "
                f"with replaycli set FILE --drop {name}"
            )


def source_entry(buffer: Buffer, key: str) -> str | None:
    """The name under which the metadata has this text of a Minari source."""
    found = (name for name, value in buffer.metadata.values.items() if isinstance(value, str))
    return next((name for name in found if name.startswith("source/") and name.endswith(f"/{key}")), None)


def write_minari(folder: Path, job: Job) -> None:
    buffer, data, values = job.buffer, folder / "data", job.buffer.metadata.values
    dataset_id = job.dataset_id or dataset_id_for(job.output, values.get(source_entry(buffer, "dataset_id") or ""))
    tell_how_to_load(job.output, dataset_id, job.reporter)
    states, infos = members("observations", buffer.fields), sorted_infos(job)
    left_out = [*(f"next_{name}" for name in infos.chained), *([] if _has_placeholders(buffer) else ["next_known"])]
    stored = [name for name in buffer.fields if root_of(name) not in IMPLIED and name not in left_out]
    dtypes = {name: stored_dtype(name, buffer.fields) for name in (*states, *infos.chained)}
    _tell_places(job, stored, infos, dtypes)
    data.mkdir()
    with create_hdf5(data / "main_data.hdf5") as file:
        places = {name: _place_of(name, buffer.fields) for name in stored}
        episodes = _Episodes(file, places, list(dtypes), infos)
        for block in job.blocks():
            episodes.add(block | {name: block[name].astype(dtype, copy=False) for name, dtype in dtypes.items()})
        file.attrs[SPARE_KEY] = json.dumps({"first": infos.of_steps, "last": infos.of_states})
    spaces = {f"{name[:-1]}_space": space_of(name, buffer) for name in ("observations", "actions")}
    metadata = {
        "dataset_id": dataset_id,
        "total_episodes": episodes.count,
        "total_steps": episodes.steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": VERSION_WITH_IMAGES if any(map(holds_images, spaces.values())) else VERSION,
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        **{name: json.dumps(space) for name, space in spaces.items()},
        HISTORY_KEY: json.dumps(job.history),
    }
    if spec := source_entry(buffer, "env_spec"):
        metadata["env_spec"] = values[spec]
    (data / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")


def _tell_places(job: Job, stored: list[str], infos: Infos, dtypes: Mapping[str, np.dtype[Any]]) -> None:
    fields, note = job.buffer.fields, job.reporter.note
    if unseen := [name for name in stored if root_of(name) not in LOADED]:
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


def _has_placeholders(buffer: Buffer) -> bool:
    blocks = buffer.blocks(["next_known", "terminals"]) if "next_known" in buffer.fields else ()
    return any((block["terminals"] & ~block["next_known"]).any() for block in blocks)


class _Episodes:
    """Writes rows whose every episode ends in a flag. One that goes on past its block gets datasets that can grow."""

    def __init__(self, file: h5py.File, places: Mapping[str, str], with_final: list[str], infos: Infos) -> None:
        self._file, self._places, self._with_final = file, places, set(with_final)
        self._filler_first, self._filler_last = set(infos.of_steps), set(infos.of_states)
        self.count = self.steps = 0

    def add(self, block: Block) -> None:
        ended = block["terminals"] | block["timeouts"]
        stops = np.union1d(np.flatnonzero(ended) + 1, [len(ended)]).tolist()
        for start, stop in zip([0, *stops], stops, strict=False):
            raise_if_interrupted()
            group = self._file.require_group(f"episode_{self.count}")
            for name, place in self._places.items():
                values = block[name][start:stop]
                if name in self._filler_first and place not in group:
                    values = np.concatenate([_filler(values), values])
                elif ended[stop - 1] and name in self._filler_last:
                    values = np.concatenate([values, _filler(values)])
                elif ended[stop - 1] and name in self._with_final:
                    values = np.concatenate([values, block[f"next_{name}"][stop - 1 : stop]])
                _append(group, place, values, last=bool(ended[stop - 1]))
            self.steps += stop - start
            if ended[stop - 1]:
                group.attrs.update(id=self.count, total_steps=len(group["rewards"]))
                self.count += 1


def _filler(values: Array) -> Array:
    return np.full_like(values[:1], absent_value(values.dtype))


def _append(group: h5py.Group, name: str, values: Array, *, last: bool) -> None:
    if name in group:
        dataset = group[name]
        dataset.resize(len(dataset) + len(values), axis=0)
        dataset[-len(values) :] = values
    else:
        group.create_dataset(name, data=values, maxshape=None if last else (None, *values.shape[1:]), track_times=False)


def _place_of(name: str, fields: Mapping[str, Any]) -> str:
    root, *parts = name.split("/")
    if root not in ("observations", "actions"):
        return RENAMED.get(name, name)
    tuples = [is_tuple("/".join([root, *parts[:depth]]), fields) for depth in range(len(parts))]
    return "/".join([root, *(f"_index_{part}" if one else part for part, one in zip(parts, tuples, strict=True))])


def check_dataset_folder(path: Path, *, force: bool) -> None:
    """Only an empty folder or one that holds nothing but a dataset is ever replaced."""
    check_parent(path)
    try:
        if not path.exists():
            return
        if not path.is_dir() or path.samefile(Path.cwd()):
            raise OutputError(f"can't write a Minari dataset to {path}: name a new folder with -o, such as NAME-v0")
        if stranger := next((one for one in path.rglob("*") if one.relative_to(path).as_posix() not in CONTENTS), None):
            raise OutputError(
                f"can't write a Minari dataset to {path}: it holds {stranger.relative_to(path)}, which even --force "
                "won't remove; name a new folder with -o, such as NAME-v0"
            )
        if not force and any(path.iterdir()):
            raise OutputError(f"{path} already exists; pass --force to replace it, or name another output with -o")
    except OSError as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error


def dataset_folder(path: Path, *, force: bool) -> AbstractContextManager[Path]:
    """An empty folder to fill with a dataset, which takes the place of `path` only if the body finishes."""
    return drafted_folder(path, check_dataset_folder, force=force)
