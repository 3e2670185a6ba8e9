"""Opens anyone's HDF5 file with care: clear errors, and nothing read from outside the file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from replaycli.errors import FormatError, InputError, ReplayError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.store.atomic import cause_of
from replaycli.store.codecs import load_filters

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
# Flags in a superblock of version 3, which a writer clears when it closes the file.
_WRITING, _WRITING_SWMR = 1, 4


def check_readable(path: Path) -> None:
    """Name the cause when a file is missing, empty or closed to us."""
    try:
        with path.open("rb") as file:
            empty = not file.read(1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"can't read {path}: {cause_of(error)}") from error
    if empty:
        raise InputError(f"{path} is empty")


def check_hdf5(path: Path) -> None:
    check_readable(path)
    if not h5py.is_hdf5(path):
        raise FormatError(f"{path} is not a replaycli file; make one from it with `replaycli convert`")


def open_hdf5(path: Path, *, chunk_cache_bytes: int = 0) -> h5py.File:
    check_readable(path)
    with reading(path):
        with path.open("rb") as file:
            head = file.read(12)
        flags = head[11] if len(head) == 12 and head.startswith(HDF5_MAGIC + b"\x03") else 0
        if flags & _WRITING_SWMR:
            # In this mode a writer orders its writes so that the file can be read at any moment.
            return h5py.File(path, "r", swmr=True, rdcc_nbytes=chunk_cache_bytes)
        try:
            return h5py.File(path, "r", rdcc_nbytes=chunk_cache_bytes)
        except BlockingIOError:
            raise InputError(f"{path} is open for writing in another program; close it there first") from None
        except OSError as error:
            if flags & _WRITING:
                raise InputError(
                    f"{path}: its writer has not closed it, so its last rows may be missing. If that program has "
                    "ended, run `h5clear -s` on a copy of the file, and use the copy"
                ) from error
            # NFS and some cluster file systems have no locks.
            if "lock" not in str(error).replace("block", ""):
                raise
            return h5py.File(path, "r", rdcc_nbytes=chunk_cache_bytes, locking=False)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever h5py raises on a damaged file into an InputError that names the file."""
    try:
        yield
    except ReplayError:
        raise
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
            found, wanted = map(int, sizes.groups())
            raise InputError(f"{path} is truncated: it has {found:,} of {wanted:,} bytes; copy it again") from error
        raise InputError(f"{path} is damaged and can't be read: {cause_of(error)}") from error


def datasets_in(group: h5py.Group, path: Path, *, skip: tuple[str, ...] = ()) -> dict[str, h5py.Dataset]:
    """Every dataset below `group` by its relative name, without the top-level members in `skip`."""
    found, visits = {}, Counter[Any]()
    pending: list[tuple[str, h5py.Group, tuple[Any, ...]]] = [("", group, (group.id,))]
    while pending:
        prefix, parent, ancestors = pending.pop()
        for key in parent:
            if not prefix and key in skip:
                continue
            item = member(parent, key, path)
            if isinstance(item, h5py.Dataset):
                found[prefix + key] = item
            elif isinstance(item, h5py.Group):
                if item.id in ancestors:
                    raise InputError(f"{path}: the group {prefix + key} contains itself")
                check_nesting(len(ancestors), path)
                # Each link to a group repeats all that is below it, so links to links multiply.
                visits[item.id] += 1
                if visits[item.id] > current_limits().sharing:
                    raise InputError(f"{path}: links repeat a group too often; {how_to_raise('sharing')}")
                pending.append((f"{prefix}{key}/", item, (*ancestors, item.id)))
    return found


def check_nesting(depth: int, path: Path) -> None:
    if depth > current_limits().nesting:
        raise InputError(f"{path}: its groups are nested {depth} deep or more; {how_to_raise('nesting')}")


def member(group: h5py.Group, key: str, path: Path) -> Any:
    """`group[key]`, refusing whatever could lead outside the file."""
    name = f"{group.name}/{key}".lstrip("/")
    if not isinstance(group.get(key, getlink=True), h5py.HardLink):
        raise InputError(f"{path}: {name} is a soft or external link, which is not followed; store the data itself")
    item = group[key]
    if isinstance(item, h5py.Dataset):
        creation = item.id.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise InputError(
                f"{path}: {name} is a virtual or external dataset, whose values lie in other files, which are not "
                "read; store the data itself"
            )
        load_filters(item, f"{path}: {name}")
    return item
