"""What an output takes from its inputs: its default name, and their records in its history."""

import os
import re
from pathlib import Path

from replaycli.arguments import checked_path
from replaycli.errors import UsageError
from replaycli.store.buffer import Buffer
from replaycli.store.live.rings import IN_MEMORY
from replaycli.store.paths import PathLike, Sources, dataset_name, is_glob, without_compression_suffix


def output_path(source: Sources, output: PathLike | None, ending: str, *, sharded: bool = False) -> Path:
    """The output that was named, or else STEM + `ending` (such as `.noise.h5`) beside the source.

    If it is `sharded`, that ends in `.shards` instead.
    """
    if output is not None:
        return checked_path(output, "the output")
    path = dataset_name(source)
    if path.name == IN_MEMORY.name and not path.exists():
        raise UsageError("a buffer in memory has no file to name the output after; give its path with output=")
    if is_glob(path):
        # Among the files, it would be taken for one of them the next time. The current folder is never left, though.
        folder = _plain_folder(path)
        path = folder if folder.name else folder / path.name
    ending = ending.removesuffix(".h5") + ".shards" if sharded else ending
    return (path.resolve() if path.name in ("", "..") else path).parent / (stem_of(path) + ending)


def converted_path(path: Path) -> Path:
    """The default output of `convert`: STEM.h5, or STEM.convert.h5 if the input ends in .h5 itself."""
    return output_path(path, None, ".convert.h5" if path.suffix == ".h5" else ".h5")


def stem_of(path: Path) -> str:
    """`old` for `runs/old.pkl.gz`."""
    if is_glob(path):
        # `part` for `part-*.h5`; where nothing comes before the wildcard, the folder's name.
        return re.split(r"[*?\[]", path.name)[0].rstrip("-_. ") or _plain_folder(path).resolve().name
    named = Path(path.resolve().name if path.name in ("", "..") else path.name)
    if path.is_dir():
        return named.name
    return without_compression_suffix(named).stem


def names_folder(output: PathLike) -> bool:
    """Whether an output ends in a slash, or is a folder already."""
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112


def input_record(buffer: Buffer) -> tuple[str, str]:
    """An input's name and checksum, for the history."""
    return buffer.path.absolute().name, buffer.checksum


def _plain_folder(pattern: Path) -> Path:
    """The deepest folder above a glob that is not a pattern itself."""
    return next(folder for folder in pattern.parents if not is_glob(folder))
