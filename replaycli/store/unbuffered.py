"""Creates HDF5 files whose writes fail where they are made.

What HDF5 holds back, it writes as a dataset is dropped. A full disk is then only printed, or crashes the process.
"""

from __future__ import annotations

import os
from pathlib import Path

import h5py


def create_hdf5(path: Path, *, alignment: int = 1, meta_block_size: int | None = None) -> h5py.File:
    """`path` is a temporary file. It is not locked: nobody else knows of it, and not every file system has locks."""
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
