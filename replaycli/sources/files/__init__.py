"""Loads a file, recognised by its content, as nested mappings, sequences and arrays."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from replaycli.errors import InputError
from replaycli.sources.compression import open_decompressed
from replaycli.sources.pickles import load_pickle, looks_like_pickle
from replaycli.store.hdf5 import check_readable


def load(path: Path, open_files: ExitStack) -> Any:
    check_readable(path)
    stream, _ = open_files.enter_context(open_decompressed(path))
    head = stream.read(512)
    stream.seek(0)
    if not looks_like_pickle(head):
        raise InputError(f"it is not a pickle, or any other format that replaycli reads; it begins with {head[:16]!r}")
    values = [load_pickle(stream)]
    while stream.peek(1):  # type: ignore[attr-defined]
        values.append(load_pickle(stream))
    return values[0] if len(values) == 1 else values
