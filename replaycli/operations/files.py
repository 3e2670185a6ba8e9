"""What all operations share about their inputs and outputs."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from replaycli.reporting import Reporter, counted
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.codecs import NONE
from replaycli.store.opening import PathLike, Sources, holds_shards, is_replaycli_file, open_shards
from replaycli.store.scratch import scratch
from replaycli.store.shard_paths import is_glob, name_of, named_paths
from replaycli.store.shard_sets import missing_shards

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")


@contextmanager
def open_input(path: Sources, reporter: Reporter, *, as_stored: bool = False) -> Iterator[Buffer]:
    """Open whatever `convert` reads, or a list, glob or folder as one dataset.

    Another tool's file is converted to a temporary one first.
    """
    paths = named_paths(path)
    with ExitStack() as stack:
        ours = list(paths)
        if foreign := [place for place, one in enumerate(paths) if not is_ours(one)]:
            folder = stack.enter_context(scratch(folder=True))
            for place in foreign:
                ours[place] = _converted(paths[place], folder, reporter, as_stored)
        if len(ours) == 1 and not ours[0].is_dir():
            buffer = stack.enter_context(opening.open(ours[0]))
            # Messages and the history should name what the user named.
            buffer.path = paths[0]
        else:
            buffer = stack.enter_context(open_shards(name_of(path), ours, shown_as=dict(zip(ours, paths, strict=True))))
            reporter.note(f"reading {buffer.path} as one dataset of {counted(len(buffer.shards), 'file')}")
            if lack := missing_shards(buffer.labels):
                reporter.warn(f"{buffer.path} {lack}")
        yield buffer


def is_ours(path: Path) -> bool:
    """Whether this is a replaycli file or a folder of them, and so needs no converting."""
    return is_replaycli_file(path) or holds_shards(path)


def _converted(path: Path, folder: Path, reporter: Reporter, as_stored: bool) -> Path:
    # Imported here, so that commands on our own files don't wait for every reader to load.
    from replaycli.operations.convert import convert_for_reading

    converted = Path(tempfile.mkdtemp(dir=folder)) / f"{stem_of(path)}.h5"
    convert_for_reading(path, converted, reporter, as_stored=as_stored)
    return converted


def kept_compression(*buffers: Buffer) -> str | None:
    """What an output is compressed with unless it is told otherwise: the same as its first compressed input."""
    return next((buffer.compression for buffer in buffers if buffer.compression != NONE), None)


def input_record(buffer: Buffer) -> tuple[str, str]:
    """An input's name and checksum, for the history."""
    return buffer.path.absolute().name, buffer.checksum


def stem_of(path: Path) -> str:
    """`old` for `runs/old.pkl.gz`."""
    if is_glob(path):
        # `part` for `part-*.h5`; where nothing comes before the wildcard, the folder's name.
        return _before_wildcard(path.name).rstrip("-_. ") or _plain_folder(path).resolve().name
    named = Path(path.resolve().name if path.name in ("", "..") else path.name)
    if path.is_dir():
        return named.name
    return (named.with_suffix("") if named.suffix in COMPRESSION_SUFFIXES else named).stem


def output_path(source: Sources, output: PathLike | None, ending: str, *, sharded: bool = False) -> Path:
    """The output that was named, or else STEM + `ending` (such as `.noise.h5`) beside the source.

    If it is `sharded`, that ends in `.shards` instead.
    """
    if output is not None:
        return Path(output)
    path = name_of(source)
    if is_glob(path):
        # Among the files, it would be taken for one of them the next time. The current folder is never left, though.
        folder = _plain_folder(path)
        path = folder if folder.name else folder / path.name
    ending = ending.removesuffix(".h5") + ".shards" if sharded else ending
    return (path.resolve() if path.name in ("", "..") else path).parent / (stem_of(path) + ending)


def names_folder(output: PathLike) -> bool:
    """Whether an output ends in a slash, or is a folder already."""
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112


def _before_wildcard(name: str) -> str:
    return re.split(r"[*?\[]", name)[0]


def _plain_folder(pattern: Path) -> Path:
    """The deepest folder above a glob that is not a pattern itself."""
    return next(folder for folder in pattern.parents if not is_glob(folder))
