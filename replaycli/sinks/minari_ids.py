"""A Minari dataset's id, which is its path below Minari's root: `NAMESPACE/NAME-vN`, or `NAME-vN`."""

from __future__ import annotations

import os
import re
from itertools import takewhile
from pathlib import Path

from replaycli.errors import UsageError
from replaycli.reporting import Reporter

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
