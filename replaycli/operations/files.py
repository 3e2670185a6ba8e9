"""What all operations share about their inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaycli.reporting import Reporter
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.opening import PathLike, is_replaycli_file
from replaycli.store.scratch import scratch

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")


@contextmanager
def open_input(path: PathLike, reporter: Reporter, *, as_stored: bool = False) -> Iterator[Buffer]:
    """Open whatever `convert` reads. Another tool's file is converted to a temporary one first."""
    path = Path(path)
    if is_replaycli_file(path):
        with opening.open(path) as buffer:
            yield buffer
        return
    # Imported here, so that commands on our own files don't wait for every reader to load.
    from replaycli.operations.convert import convert_for_reading

    with scratch(folder=True) as folder:
        converted = folder / f"{stem_of(path)}.h5"
        convert_for_reading(path, converted, reporter, as_stored=as_stored)
        with opening.open(converted) as buffer:
            # Messages and the history should name what the user named.
            buffer.path = path
            yield buffer


def input_record(buffer: Buffer) -> tuple[str, str]:
    """An input's name and checksum, for the history."""
    return buffer.path.absolute().name, buffer.checksum


def stem_of(path: Path) -> str:
    """`old` for `runs/old.pkl.gz`."""
    named = Path(path.resolve().name if path.name in ("", "..") else path.name)
    if path.is_dir():
        return named.name
    return (named.with_suffix("") if named.suffix in COMPRESSION_SUFFIXES else named).stem


def output_path(source: PathLike, output: PathLike | None, ending: str) -> Path:
    """The output that was named, or else STEM + `ending` (such as `.noise.h5`) beside the source."""
    if output is not None:
        return Path(output)
    path = Path(source)
    return (path.resolve() if path.name in ("", "..") else path).parent / (stem_of(path) + ending)
