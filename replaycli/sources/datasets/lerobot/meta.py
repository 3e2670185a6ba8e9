"""Reads a LeRobot dataset's `meta/`: its features, paths, tasks and episodes."""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from replaycli.card import card_value
from replaycli.errors import InputError, cause_of
from replaycli.sources.descriptions import CARD_KEY
from replaycli.sources.dimension_names import as_names
from replaycli.sources.files.folders import files_in
from replaycli.sources.files.opened import LFS_MAGIC, Loading
from replaycli.sources.lerobot_keys import (
    EPISODE,
    EPISODES_FOLDER,
    EXPORT_PATH,
    INFO_PATH,
    TASK_INDEX,
    TASKS_PATH,
)
from replaycli.sources.names import DERIVED_KEY, HISTORY_KEY
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.store.paths import natural_key

# Not `str.format`, in which a template can look up attributes, and ask for any width.
PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
MOST_KEPT_BYTES, MOST_NAMED = 1 << 20, 100
MOVE_AWAY = "; move the file away to convert the rest"


def why_absent(path: Path) -> str | None:
    """Why a partial download lacks this file, if it does."""
    if not path.is_file():
        return "is missing"
    with path.open("rb") as file:
        return "is a Git LFS pointer, which git lfs pull replaces" if file.read(len(LFS_MAGIC)) == LFS_MAGIC else None


class Meta:
    """A dataset's folder, and what `meta/info.json` says of it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self.reading(folder / INFO_PATH) as file:
            self.info: dict[str, Any] = json.loads(file.read_bytes())
            self.version = str(self.info["codebase_version"]).removeprefix("v")
            if not re.fullmatch(r"2\.[01]|3\.0", self.version):
                raise UnsupportedError(
                    f"it is in LeRobot's format {self.version}; replaycli reads 2.0, 2.1 and 3.0, and with --pin "
                    "library=none, the tables of others"
                )
            if (storage := self.info.get("storage_format")) not in (None, "", "lerobot"):
                raise UnsupportedError(f"its rows are stored as {storage}; replaycli reads LeRobot's Parquet files")
            self.fps: float = card_value("fps", self.info["fps"])
            self._chunk_size = int(self.info.get("chunks_size") or 1000)
            self.features: dict[str, dict[str, Any]] = {key: {**one} for key, one in self.info["features"].items()}
        self.is_packed = self.version == "3.0"
        """Whether a file holds many episodes."""
        self.videos = [key for key, one in self.features.items() if one.get("dtype") == "video"]
        self.cameras = [key for key, one in self.features.items() if one.get("dtype") in ("video", "image")]
        self.exported: dict[str, Any] = {}
        self.exported_roles: dict[str, str] = {}
        self._exported_shapes: dict[str, tuple[int, ...]] = {}
        if (folder / EXPORT_PATH).exists():
            with self.reading(folder / EXPORT_PATH) as file:
                self.exported = json.loads(file.read_bytes())
                self.exported_roles = {key: str(role) for key, role in self.exported["roles"].items()}
                shapes = self.exported.get("shapes", {})
                self._exported_shapes = {key: tuple(map(int, shape)) for key, shape in shapes.items()}

    @contextmanager
    def reading(self, path: Path, way_out: str = "") -> Iterator[Path]:
        """Name the file in whatever goes wrong with it."""
        name = self.name_of(path)
        try:
            if why := why_absent(path):
                raise InputError(f"{name} {why}")
            if not path.stat().st_size:
                raise InputError(f"{name} is empty{way_out}")
            yield path
        except KeyError as error:
            raise InputError(f"{name} lacks {error}") from error
        except (ArithmeticError, AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{name} can't be read: {cause_of(error).rstrip('.')}{way_out}") from error

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def inside(self, name: str) -> Path:
        """A path that the dataset gives. Links are followed, since HuggingFace's cache is made of them."""
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise InputError(f"it gives the path {name!r}, which leads outside its folder")
        return self.folder / name

    def path(self, template: str, **values: Any) -> Path:
        """The file that `data_path` or `video_path` gives for these values."""
        if EPISODE in values:
            chunk = values[EPISODE] // self._chunk_size
            values |= {"episode_chunk": chunk, "chunk_index": chunk}

        def filled(match: re.Match[str]) -> str:
            if match[1] not in values:
                raise InputError(
                    f"{template} in {INFO_PATH} has {match[0]}, which LeRobot {self.version} does not fill"
                )
            return format(values[match[1]], match[2] or "")

        return self.inside(PLACEHOLDER.sub(filled, self._template(template)))

    def files(self, key: str, video_key: str = "") -> dict[Path, int | None]:
        """Those that fit `data_path` or `video_path`, in order, each with the episode that its name gives."""
        template = self._template(key)
        pattern = PLACEHOLDER.sub(
            lambda match: glob.escape(video_key) if match[1] == "video_key" else "[0-9]*", template
        )
        files = sorted(self.folder.glob(self.name_of(self.inside(pattern))), key=natural_key)
        is_named = f"{{{EPISODE}" in template.rpartition("/")[2]
        return {file: int(re.findall("[0-9]+", file.stem)[-1]) if is_named else None for file in files}

    def _template(self, key: str) -> str:
        if not isinstance(template := self.info.get(key), str) or not template:
            raise InputError(f"{INFO_PATH} has no {key}")
        return template

    def episodes(self, keys: Sequence[str]) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Each listed episode's number, and its values of these keys, which are None where it has none."""
        files = files_in(self.folder / EPISODES_FOLDER) if self.is_packed else [self.folder / "meta/episodes.jsonl"]
        for file in (file for file in files if file.suffix in (".parquet", ".jsonl") and _is_filled(file)):
            with self.reading(file):
                yield from ((int(one[EPISODE]), tuple(map(one.get, keys))) for one in _records(file, [EPISODE, *keys]))

    def tasks(self) -> dict[int, str]:
        """The text for each `task_index`, if the table is there."""
        files = (self.folder / name for name in (TASKS_PATH, "meta/tasks.jsonl"))
        if (file := next((file for file in files if _is_filled(file)), None)) is None:
            return {}
        with self.reading(file):
            # The text is pandas' index, which had no name at first.
            texts = ((one[TASK_INDEX], one.get("task", one.get("__index_level_0__"))) for one in _records(file))
            return {int(number): text for number, text in texts if isinstance(text, str)}

    def names(self, key: str) -> tuple[str, ...] | None:
        """A feature's names: a list, lists under headings such as `motors`, or each name with its position."""
        names = self.features.get(key, {}).get("names")
        if isinstance(names, dict):
            is_numbered = all(isinstance(place, int) for place in names.values())
            names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
        if isinstance(names, list) and all(isinstance(one, list) for one in names):
            names = [name for one in names for name in one]
        return as_names(names)

    def exported_shape(self, key: str) -> tuple[int, ...] | None:
        return self._exported_shapes.get(key)

    def is_derived(self, key: str) -> bool:
        """Whether one of our exports added this column for LeRobot's sake."""
        return key in self.exported.get(DERIVED_KEY, ())

    def values(self, loading: Loading) -> dict[str, Any]:
        """The small files of `meta/` and beside it as text, by name. A note names all others that aren't read."""
        own, left_out, tables = {}, list[str](), self.files("data_path")
        videos = str(self.info.get("video_path")).partition("/")[0]
        for entry in sorted(entry for entry in self.folder.iterdir() if entry.name[0] != "."):
            for file in entry.rglob("[!.]*") if entry.is_dir() else [entry]:
                name = self.name_of(file)
                is_video = entry.name == videos and any(key in name for key in self.videos)
                if is_video or file in tables or name == EXPORT_PATH or file.is_dir():
                    continue
                if (entry.name == "meta" or file == entry) and (text := _text_of(file)) is not None:
                    own[name.removeprefix("meta/")] = text
                elif len(left_out) < MOST_NAMED:
                    left_out.append(name)
        if left_out:
            loading.note("not_stored", paths=sorted(left_out))
        stated = {key: self.exported[key] for key in (HISTORY_KEY, CARD_KEY) if key in self.exported}
        return {"robot_type": self.info.get("robot_type"), "files": dict(sorted(own.items())), **stated}


def _is_filled(path: Path) -> bool:
    return not why_absent(path) and path.stat().st_size > 0


def _records(path: Path, keys: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    """The rows of a Parquet file or of JSON lines. Each episode's statistics are passed over unless `keys` has them."""
    if path.suffix != ".parquet":
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in lines if line.strip())
        return
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if (name in keys if keys else not name.startswith("stats/"))]
        for batch in file.iter_batches(4096, columns=names, use_threads=False):
            yield from batch.to_pylist()


def _text_of(path: Path) -> str | None:
    """A small file of text, or a small table as JSON lines."""
    with suppress(OSError, ValueError):
        if not why_absent(path) and path.stat().st_size <= MOST_KEPT_BYTES:
            if path.suffix == ".parquet":
                return "".join(json.dumps(record, default=str) + "\n" for record in _records(path))
            return path.read_bytes().decode()
    return None
