"""Minari's HDF5 storage: a folder with a group for each episode, which holds one more observation than steps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import OutputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import listed
from replaycli.schema import Array, Block, members, root_of
from replaycli.sinks.job import Job
from replaycli.sinks.spaces import holds_images, is_tuple, space_of
from replaycli.sinks.succession import differ
from replaycli.store.atomic import cause_of, check_parent
from replaycli.store.swapping import drafted_folder
from replaycli.store.unbuffered import create_hdf5

RENAMED = {"terminals": "terminations", "timeouts": "truncations"}
IMPLIED = ("episode_ids", "episode_steps", "next_known", "next_observations")
LOADED = ("observations", "actions", "rewards", "terminals", "timeouts", "infos")
CONTENTS = ("data", "data/main_data.hdf5", "data/metadata.json")
ENVIRONMENT_SPECS = ("source/data/metadata/env_spec", "source/metadata/env_spec")
# Minari reads only the versions that it knows, so the oldest is best. Before 0.5.4 it took all images for JPEG.
VERSION, VERSION_WITH_IMAGES = "0.5.0", "0.5.4"


def write_minari(folder: Path, job: Job) -> None:
    buffer, data = job.buffer, folder / "data"
    with_final = [*members("observations", buffer.fields), *_chained_infos(job)]
    finals = {f"next_{name}" for name in with_final}
    stored = [name for name in buffer.fields if root_of(name) not in IMPLIED and name not in finals]
    if unseen := [name for name in stored if root_of(name) not in LOADED]:
        job.reporter.note(
            f"Minari has no place for {listed(unseen)}: kept in each episode's group, where h5py and convert find them"
        )
    data.mkdir()
    with create_hdf5(data / "main_data.hdf5") as file:
        episodes = _Episodes(file, {name: _place_of(name, buffer.fields) for name in stored}, with_final)
        for block in job.blocks():
            episodes.add(block)
    spaces = {f"{name[:-1]}_space": space_of(name, buffer) for name in ("observations", "actions")}
    metadata = {
        "dataset_id": _dataset_id(job),
        "total_episodes": episodes.count,
        "total_steps": episodes.steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": VERSION_WITH_IMAGES if any(map(holds_images, spaces.values())) else VERSION,
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        **{name: json.dumps(space) for name, space in spaces.items()},
        "replaycli_history": json.dumps(job.history),
    }
    for name, value in buffer.metadata.values.items():
        if name in ENVIRONMENT_SPECS and isinstance(value, str):
            metadata["env_spec"] = value
    (data / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")


class _Episodes:
    """Writes rows whose every episode ends in a flag. One that goes on past its block gets datasets that can grow."""

    def __init__(self, file: h5py.File, places: Mapping[str, str], with_final: list[str]) -> None:
        self._file, self._places, self._with_final = file, places, with_final
        self.count = self.steps = 0

    def add(self, block: Block) -> None:
        ended = block["terminals"] | block["timeouts"]
        stops = np.union1d(np.flatnonzero(ended) + 1, [len(ended)]).tolist() if len(ended) else []
        for start, stop in zip([0, *stops], stops, strict=False):
            raise_if_interrupted()
            group = self._file.require_group(f"episode_{self.count}")
            for name, place in self._places.items():
                values = block[name][start:stop]
                if ended[stop - 1] and name in self._with_final:
                    values = np.concatenate([values, block[f"next_{name}"][stop - 1 : stop]])
                _append(group, place, values, last=bool(ended[stop - 1]))
            self.steps += stop - start
            if ended[stop - 1]:
                group.attrs.update(id=self.count, total_steps=len(group["rewards"]))
                self.count += 1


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


def _chained_infos(job: Job) -> list[str]:
    """The infos that had a value for each state, and were stored beside their `next_infos`."""
    names = [name for name in members("infos", job.buffer.fields) if f"next_{name}" in job.buffer.fields]
    previous: Block = {}
    for block in job.blocks("checking infos", [*names, *(f"next_{name}" for name in names)]) if names else ():
        rows = {name: np.concatenate([previous.get(name, values[:0]), values]) for name, values in block.items()}
        inner = ~(rows["terminals"] | rows["timeouts"])[:-1]
        names = [name for name in names if not (differ(rows[f"next_{name}"][:-1], rows[name][1:]) & inner).any()]
        previous = {name: values[-1:] for name, values in rows.items()}
    return names


def _dataset_id(job: Job) -> str:
    """Minari finds a dataset by its path below its own folder, and wants that to be the id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser().resolve()
    folder = job.output.resolve()
    name = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    dataset_id = re.sub(r"[^-\w/]", "_", name) + ("" if re.search(r".-v\d+$", name) else "-v0")
    if root / dataset_id == folder:
        job.reporter.note(f"minari.load_dataset({dataset_id!r}) loads it")
    else:
        job.reporter.note(
            f"minari.MinariDataset({str(job.output / 'data')!r}) loads it; "
            f"for minari.load_dataset({dataset_id!r}), move it to {root / dataset_id}"
        )
    return dataset_id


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
