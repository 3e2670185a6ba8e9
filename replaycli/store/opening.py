"""`replaycli.open`: from a path to the right kind of buffer."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import h5py

from replaycli.errors import FormatError
from replaycli.store.buffer import Buffer
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.hdf5 import check_readable, open_hdf5, reading
from replaycli.store.metadata import FORMAT_ATTRIBUTE

PathLike: TypeAlias = str | os.PathLike[str]


def open(path: PathLike, *, mapped: bool = True) -> Buffer:
    """Open a replaycli file without reading its rows. The buffer can be pickled, and is safe across a fork.

    `mapped=False` reads everything through h5py: slower, for file systems where memory maps misbehave.
    """
    path = Path(path)
    check_readable(path)
    if not h5py.is_hdf5(path):
        raise FormatError(f"{path} is not a replaycli file; make one from it with `replaycli convert`")
    return FileBuffer(path, mapped=mapped)


def is_replaycli_file(path: Path) -> bool:
    """Whether the file declares itself one of ours, of any version. A damaged HDF5 file raises InputError."""
    # Unlike `Path.is_file`, this is false for a name that is too long, or inside a folder that is closed to us.
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    check_readable(path)
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file, reading(path):
        return FORMAT_ATTRIBUTE in file.attrs
