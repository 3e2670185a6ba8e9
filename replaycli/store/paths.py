"""From a list, a glob or a folder to the files that it stands for."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from replaycli.errors import InputError, UsageError, cause_of
from replaycli.store.buffer import Buffer, base_folder

PathLike: TypeAlias = str | os.PathLike[str]
OneSource: TypeAlias = PathLike | Buffer
Sources: TypeAlias = OneSource | Sequence[OneSource]
"""One dataset: a file, a glob, a folder, an open buffer, or a list of these."""
ONE_SOURCE = (str, os.PathLike, Buffer)

HDF5_SUFFIXES = (".h5", ".hdf5")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")
VIEW_ENDINGS = (".report.html", ".heatmap.png", ".heatmap.csv", ".plot.png")
"""What commands write beside a dataset to show it. These hold no rows, so a glob passes over them."""


def named_paths(sources: Sources) -> list[Path]:
    """The files and folders that are named, with each glob expanded in natural order.

    A list keeps its order, unless the names differ only in their numbers: a shell puts part10.h5 before part2.h5.
    """
    single = isinstance(sources, ONE_SOURCE) or not isinstance(sources, Iterable)
    items: list[object] = [sources] if single else list(sources)  # type: ignore[arg-type]
    if not items:
        raise UsageError("the list of files is empty")
    paths: list[Path] = []
    for item in items:
        if isinstance(item, Buffer):
            paths += map(base_folder(item).joinpath, item.shards)
        elif isinstance(item, str | os.PathLike):
            paths += _matches(Path(item)) if is_glob(Path(item)) else [Path(item)]
        else:
            raise UsageError(f"a dataset is a path, an open buffer or a list of these, not {type(item).__name__}")
    numbered = len({re.sub("[0-9]+", "0", str(path)) for path in paths}) == 1
    return sorted(paths, key=natural_key) if numbered else paths


def is_glob(path: Path) -> bool:
    """Whether the path is a pattern. A file that is really named `run[1].h5` is not one."""
    return bool(re.search(r"[*?]|\[.+\]", str(path))) and not os.path.lexists(path)


def visible_files(folder: Path) -> list[Path]:
    """The visible files in a folder and its subfolders, in natural order.

    Links to folders are not followed. A set of shards has only its HDF5 files: nothing else is a part of it.
    """
    try:
        with os.scandir(folder) as listing:
            entries = [(folder / one.name, _is_folder(one)) for one in listing if not one.name.startswith(".")]
    except OSError as error:
        raise InputError(f"can't read {folder}: {cause_of(error)}") from error
    found, folders = ([path for path, is_folder in entries if is_folder == kind] for kind in (False, True))
    if any(map(is_shard_name, found)):
        return sorted(filter(is_hdf5_name, found), key=natural_key)
    found += [file for inner in folders if not inner.is_symlink() for file in visible_files(inner)]
    return sorted(found, key=natural_key)


def hdf5_files_in(folder: Path) -> list[Path]:
    """The `visible_files` that are named as HDF5 files."""
    return list(filter(is_hdf5_name, visible_files(folder)))


def is_hdf5_name(path: Path) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES


def is_shard_name(path: Path) -> bool:
    return re.fullmatch(r"shard-[0-9]{5,}\.h5", path.name) is not None


def without_compression_suffix(path: Path) -> Path:
    """`old.pkl` for `old.pkl.gz`."""
    return path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path


def format_suffix(path: Path) -> str:
    """`.pkl` for `old.PKL.gz`."""
    return without_compression_suffix(path).suffix.lower()


def natural_key(path: Path) -> tuple[list[tuple[str | int, ...]], str]:
    """Sorts part2 before part10."""
    return [*map(_natural_pieces, path.parts)], str(path)


def dataset_name(sources: Sources) -> Path:
    """What messages call a dataset: the path or glob that was given, or for a list, a pattern that fits its files."""
    if isinstance(sources, str | os.PathLike):
        return Path(sources)
    if isinstance(sources, Buffer):
        return base_folder(sources) / sources.path
    names = sorted({str(path) for path in named_paths(sources)})
    if len(names) == 1:
        return Path(names[0])
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    suffixes = {Path(name).suffix for name in names}
    return Path(f"{start}*{suffixes.pop() if len(suffixes) == 1 else ''}")


def given_names(sources: Sources) -> list[str]:
    """Each file, folder or glob as it was named."""
    given = [sources] if isinstance(sources, ONE_SOURCE) else sources
    return [os.fspath(dataset_name(one) if isinstance(one, Buffer) else one) for one in given]


def as_arguments(sources: Sources) -> list[str]:
    """`given_names` for a command line, where one that starts with a dash would be read as a flag."""
    return [f"./{name}" if name.startswith("-") else name for name in given_names(sources)]


def bytes_on_disk(sources: Sources) -> int:
    """The size of all the files that are named, or that lie below a folder that is."""
    files = (file for path in named_paths(sources) for file in (path.rglob("*") if path.is_dir() else [path]))
    return sum(file.stat().st_size for file in files if file.is_file())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A listing says this of all but links, with no call to the system for each."""
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


# A dataset's files are sorted several times, and share their folders.
@lru_cache(1 << 12)
def _natural_pieces(name: str) -> tuple[str | int, ...]:
    return tuple(int(piece) if odd % 2 else piece for odd, piece in enumerate(re.split(r"([0-9]+)", name)))


def _matches(pattern: Path) -> list[Path]:
    if found := glob.glob(str(pattern), recursive=True):  # noqa: PTH207
        data = [name for name in found if not name.endswith(VIEW_ENDINGS)]
        return sorted(map(Path, data or found), key=natural_key)
    raise InputError(f"{pattern}: no such file, and no file matches it as a pattern")
