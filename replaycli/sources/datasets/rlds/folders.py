"""Finds a TFDS dataset's folder, the split that is meant, and those of its shards that are there."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaycli.errors import InputError
from replaycli.reporting import counted, listed
from replaycli.sources.datasets.dataset import chosen
from replaycli.sources.datasets.places import beside, choice_name, folders_where, warn_of_unread
from replaycli.sources.files.opened import LFS_CURE, LFS_MAGIC, Loading

FEATURES, INFO = "features.json", "dataset_info.json"
USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SHARD = re.compile(r"[^.].*-(?P<split>\w+)\.tfrecord-(?P<number>\d{1,9})(?:-of-(?P<count>\d{1,6}))?")
HEAD_BYTES = 1 << 12


@dataclass(frozen=True)
class Split:
    folder: Path
    shards: dict[Path, int | None]
    """All that it should have, in order, each with its number of episodes if that is stated."""


def recognises(path: Path, depth: int) -> bool:
    if path.is_dir():
        return any(folders_where(_is_dataset, path, depth))
    is_part = ".tfrecord" in path.name or path.name in (FEATURES, INFO)
    return is_part and _is_dataset(path.parent, [file.name for file in path.parent.iterdir()])


def _is_dataset(folder: Path, names: list[str]) -> bool:
    if {FEATURES, INFO}.isdisjoint(names):
        return False
    return any(map(_SHARD.fullmatch, names)) or b"tensorflow_datasets" in _head(folder / FEATURES)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)
    except OSError:
        return b""


def json_in(path: Path) -> dict[str, Any]:
    """The object in one of a dataset's files, which is empty if there is no such file."""
    if _head(path).startswith(LFS_MAGIC):
        raise InputError(f"{path.name} is a Git LFS pointer; {LFS_CURE}")
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path.name} can't be read: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path.name} holds no JSON object")
    return found


def chosen_split(path: Path, loading: Loading) -> Split:
    """The split that is selected or stands alone, or just the shard that `path` names."""
    if not path.is_dir():
        if path.name in (FEATURES, INFO):
            raise InputError("it only describes a dataset; give the folder that holds it")
        counts = (split.shards.get(path) for split in _splits(path.parent).values())
        return Split(path.parent, {path: next(filter(None, counts), None)})
    folders = list(folders_where(_is_dataset, path))
    splits = {choice_name(name, one, folders, path): split for one in folders for name, split in _splits(one).items()}
    if not splits:
        raise InputError(f"it has no shards, such as NAME-train.tfrecord-00000-of-00001, and no {INFO} lists any")
    split = splits[chosen({name: _summary(split) for name, split in splits.items()}, "split", loading)]
    warn_of_unread(beside(split.folder, path, folders), loading)
    return split


def _summary(split: Split) -> str:
    here = [count or 0 for shard, count in split.shards.items() if shard.exists()]
    shards = f"{len(here):,} of " * (len(here) < len(split.shards)) + counted(len(split.shards), "shard")
    return f"{counted(sum(here), 'episode')} in {shards}" if sum(here) else shards


def _splits(folder: Path) -> dict[str, Split]:
    """As the folder's description lists them, or where that names none of its files, as those are named."""
    info, found = json_in(folder / INFO), dict[str, list[re.Match[str]]]()
    if (kind := info.get("fileFormat") or "tfrecord") != "tfrecord":
        raise InputError(f"its shards are in the format {kind}; write them with: tfds convert_format, as tfrecord")
    splits = {str(split["name"]): _listed_shards(folder, info, split) for split in info.get("splits", ())}
    # A split's name may have hyphens, so a file's name does not show where it starts.
    unlisted = set(folder.iterdir()).difference(*splits.values())
    for match in filter(None, (_SHARD.fullmatch(file.name) for file in sorted(unlisted))):
        found.setdefault(match["split"], []).append(match)
    for name, matches in found.items():
        if not any(shard.exists() for shard in splits.get(name, ())):
            splits[name] = dict.fromkeys(folder / name for name in _named_shards(matches))
        # A writer that was stopped has not listed its newest shard.
        splits[name] |= {
            folder / one[0]: None for one in matches if not one["count"] and folder / one[0] not in splits[name]
        }
    return {name: Split(folder, shards) for name, shards in splits.items()}


def _listed_shards(folder: Path, info: dict[str, Any], split: dict[str, Any]) -> dict[Path, int | None]:
    lengths, shards = split.get("shardLengths", ()), dict[Path, int | None]()
    width = max(len(str(len(lengths))), 5)
    words = {"DATASET": info.get("name"), "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    words["NUM_SHARDS"] = f"{len(lengths):0{width}}"
    template = (split.get("filepathTemplate") or USUAL_TEMPLATE).replace("_X_OF_Y}", "_INDEX}-of-{NUM_SHARDS}")
    for number, length in enumerate(lengths):
        words["SHARD_INDEX"] = f"{number:0{width}}"
        name = Path(re.sub(r"\{(\w+)\}", lambda match: str(words.get(match[1])), template))
        if name.anchor or ".." in name.parts:
            raise InputError(f"{INFO} names a shard outside its folder: {name}")
        if not str(length).isdecimal():
            raise InputError(f"{INFO} says that {name} has {length!r} episodes")
        shards[folder / name] = int(length)
    return shards


def _named_shards(matches: list[re.Match[str]]) -> list[str]:
    """The files, and those that their names show to be missing."""
    names = {match[0] for match in matches}
    for match in {
        match[0][: match.start("number")] + match["count"]: match for match in matches if match["count"]
    }.values():
        start, width = match[0][: match.start("number")], len(match["number"])
        names |= {f"{start}{number:0{width}}-of-{match['count']}" for number in range(int(match["count"]))}
    return sorted(names)


def present_shards(split: Split, loading: Loading) -> list[Path]:
    """Those that hold their data. The others are named in a warning."""
    absent = [shard for shard in split.shards if not shard.exists()]
    pointers = [shard for shard in split.shards if _head(shard).startswith(LFS_MAGIC)]
    lost = {*absent, *pointers}
    if not (present := [shard for shard in split.shards if shard not in lost]):
        if pointers:
            raise InputError(f"{pointers[0].name} is a Git LFS pointer; {LFS_CURE}")
        raise InputError(
            f"none of the split's shards is there: {listed([one.name for one in absent]) or 'it lists none'}"
        )
    for kind, shards in {"absent_shards": absent, "pointer_shards": pointers}.items():
        if shards:
            loading.note(kind, count=len(shards), total=len(split.shards), names=[one.name for one in shards[:100]])
    return present
