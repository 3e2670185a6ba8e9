"""Opens and creates HDF5 files with care, since an input may be anyone's.

Errors are clear, and nothing is read from outside the file. A dataset that declares far more than its file holds is
refused before any memory or time goes into it.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from replaycli.errors import FormatError, InputError, ReplayError, cause_of
from replaycli.limiting import current_limits, how_to_raise, most_expanded_bytes
from replaycli.store.codecs import filters_of, load_filters
from replaycli.store.heaps import check_heaps

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
# Flags in a superblock of version 3, which a writer clears when it closes the file.
_WRITING, _WRITING_SWMR = 1, 4
# HDF5 makes up whatever was never written from a fill value. A little of that is harmless.
MOST_UNWRITTEN_BYTES = 1 << 26
# To read one value, HDF5 decodes its whole chunk.
MOST_CHUNK_BYTES = 1 << 29
MOST_ROW_BYTES = MOST_CHUNK_BYTES
# Counting what is stored walks the whole index, which is spared a file whose size could well account for its fields.
PLAUSIBLE_RATIO = 64


def open_hdf5(path: Path, *, chunk_cache_bytes: int = 0) -> h5py.File:
    """Open a file to read, or raise InputError with the cause. It works on file systems without locks too."""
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


def create_hdf5(path: Path, *, alignment: int = 1, meta_block_size: int | None = None) -> h5py.File:
    """A new file without write buffers, so that a write fails where it is made.

    What HDF5 holds back, it writes as a dataset is dropped. A full disk is then only printed, or crashes the process.
    `path` is a temporary file. It is not locked: nobody else knows of it, and not every file system has locks.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
    access.set_file_locking(False, False)
    access.set_alignment(1, alignment)
    access.set_sieve_buf_size(0)
    elements, slots, _, preemption = access.get_cache()
    access.set_cache(elements, slots, 0, preemption)
    if meta_block_size is not None:
        access.set_meta_block_size(meta_block_size)
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    return h5py.File(h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, fapl=access, fcpl=creation))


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
    """As `check_readable`, for a file that has to be ours and so has to be HDF5."""
    check_readable(path)
    if not h5py.is_hdf5(path):
        raise not_replaycli_file(path)


def not_replaycli_file(path: Path) -> FormatError:
    return FormatError(f"{path} is not a replaycli file; make one from it with `replaycli convert`")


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


def member(group: h5py.Group, key: str, path: Path) -> Any:
    """`group[key]`, refusing whatever could lead outside the file."""
    name = f"{group.name}/{key}".lstrip("/")
    if not isinstance(group.get(key, getlink=True), h5py.HardLink):
        raise InputError(f"{path}: {name} is a soft or external link, which is not followed; store the data itself")
    check_inside(item := group[key], name, path)
    return item


def check_inside(item: Any, name: str, path: Path) -> None:
    """Refuse a dataset whose values lie in other files, and load the filters that any other needs."""
    if isinstance(item, h5py.Dataset):
        creation = item.id.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise InputError(
                f"{path}: {name} is a virtual or external dataset, whose values lie in other files, which are not "
                "read; store the data itself"
            )
        load_filters(item, f"{path}: {name}")


def subgroup(group: h5py.Group, key: str, path: Path) -> h5py.Group | None:
    """As `member`, but None unless there is a group of that name."""
    item = member(group, key, path) if key in group else None
    return item if isinstance(item, h5py.Group) else None


def check_nesting(depth: int, path: Path) -> None:
    """Refuse groups that are nested deeper than the limit."""
    if depth > current_limits().nesting:
        raise InputError(f"{path}: its groups are nested {depth} deep or more; {how_to_raise('nesting')}")


def check_written(
    datasets: Mapping[str, h5py.Dataset], path: Path, file_size: int, *, allowance: int | None = None
) -> int:
    """Raise InputError if much of the datasets was never written, or if a chunk of one is too large to decode.

    Other tools leave the ends of their rings unwritten, and get an `allowance` in bytes. The result is what was used.
    """
    filtered = {name for name, dataset in datasets.items() if filters_of(dataset)}
    for name in filtered:
        if (size := _bytes_in(datasets[name].chunks, datasets[name])) > MOST_CHUNK_BYTES:
            raise InputError(
                f"{path}: {name} declares compressed chunks of {size:,} bytes, where at most {MOST_CHUNK_BYTES:,} are "
                "read; if the file is sound, give it smaller chunks with h5repack"
            )
    declared = {name: _bytes_in(dataset.shape, dataset) for name, dataset in datasets.items()}
    least_size = sum(size // PLAUSIBLE_RATIO if name in filtered else size for name, size in declared.items())
    if least_size <= file_size:
        return 0
    held = {name: _held_bytes(dataset, file_size, filtered=name in filtered) for name, dataset in datasets.items()}
    unwritten = {name: max(declared[name] - held[name], 0) for name in datasets}
    if sum(unwritten.values()) > (MOST_UNWRITTEN_BYTES if allowance is None else allowance):
        name = max(unwritten, key=unwritten.__getitem__)
        raise InputError(
            f"{path}: {name} declares the shape {datasets[name].shape}, or {declared[name]:,} bytes, but the file "
            f"holds data for only {held[name]:,} of them; the rest was never written"
            + ("" if allowance is None else f"; {how_to_raise('expansion')}")
        )
    return sum(unwritten.values())


def check_loadable(datasets: Mapping[str, h5py.Dataset], path: Path, file_size: int) -> None:
    """`check_written` for datasets that are read whole, which must not expand without bound either."""
    check_written(datasets, path, file_size)
    size = sum(_bytes_in(dataset.shape, dataset) for dataset in datasets.values())
    if size > most_expanded_bytes(file_size):
        raise InputError(f"{path}: its metadata expands to {size:,} bytes; {how_to_raise('expansion')}")
    with reading(path):
        check_heaps(datasets.values())


def check_row_sizes(datasets: Mapping[str, h5py.Dataset], path: Path) -> None:
    """Refuse rows too large to allocate. Even a field without rows has room made for one."""
    for name, dataset in datasets.items():
        if (size := _bytes_in((dataset.shape or ())[1:], dataset)) > MOST_ROW_BYTES:
            raise InputError(
                f"{path}: {name} declares rows of {size:,} bytes each; at most {MOST_ROW_BYTES:,} are read"
            )


def _held_bytes(dataset: h5py.Dataset, file_size: int, *, filtered: bool) -> int:
    """What the parts that were written come to, once decoded."""
    if filtered:
        return int(dataset.id.get_num_chunks()) * _bytes_in(dataset.chunks, dataset)
    return min(int(dataset.id.get_storage_size()), file_size)


def _bytes_in(shape: tuple[int, ...] | None, dataset: h5py.Dataset) -> int:
    return 0 if shape is None else math.prod(shape) * int(dataset.id.get_type().get_size())
