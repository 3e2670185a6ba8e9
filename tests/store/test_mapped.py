"""The mapped gather gives h5py's rows however HDF5 has laid them out, and reads little of a cold file."""

import ctypes
import mmap
import os
import sys

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store import chunks
from replaycli.store.chunks import DecodedRows, EndToEndRows, ScatteredRows, map_field, map_file
from tests.support import assert_same_rows, make_rows, write_rows


def varied_rows(lengths=(400, 333, 270)):
    rows = make_rows(lengths)
    rng, count = np.random.default_rng(1), sum(lengths)
    rows["image"] = rng.integers(256, size=(count, 3, 5), dtype=np.uint8)
    rows["infos/half"] = rng.normal(size=(count, 2)).astype(np.float16)
    rows["infos/flags"] = rng.random((count, 3)) < 0.5
    return rows


def by_h5py(path, rows, store, **file_options):
    with h5py.File(path, "w", **file_options) as file:
        file.attrs["replaycli_format"] = 1
        for name, values in rows.items():
            store(file, name, values)


def chunked(per_chunk=48, **options):
    return lambda file, name, values: file.create_dataset(
        name, data=values, chunks=(per_chunk, *values.shape[1:]), **options
    )


def contiguous(file, name, values):
    file[name] = values


def backwards(file, name, values):
    dataset = file.create_dataset(name, values.shape, values.dtype, chunks=(48, *values.shape[1:]))
    for start in reversed(range(0, len(values), 48)):
        dataset[start : start + 48] = values[start : start + 48]
        file.flush()


def split_rows(file, name, values):
    file.create_dataset(name, data=values, chunks=(48, *(1 for _ in values.shape[1:])))


def big_endian(file, name, values):
    chunked()(file, name, values.astype(values.dtype.newbyteorder(">")))


def unaligned(file, name, values):
    """Each field starts at an odd address."""
    dataset = file.create_dataset(name, values.shape, values.dtype)
    padding = file.create_dataset(f"metadata/{name}", data=np.zeros(3001, np.uint8))
    if (padding.id.get_offset() + 3001) % 2 == 0:
        file.create_dataset(f"metadata/{name}_more", data=np.zeros(3001, np.uint8))
    dataset[...] = values


def growable(axis):
    def store(file, name, values):
        limits = tuple(None if number == axis else size for number, size in enumerate(values.shape))
        chunked(maxshape=limits)(file, name, values)

    return store


def compact(file, name, values):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_layout(h5py.h5d.COMPACT)
    file.create_dataset(name, data=values, dcpl=creation)


MAPPED, ANY = (EndToEndRows, ScatteredRows), object
THROUGH_H5PY = type(None)
LAYOUTS = {
    "chunked": (chunked(), {}, MAPPED),
    "one row a chunk": (chunked(1), {}, MAPPED),
    "scattered": (backwards, {}, ScatteredRows),
    "contiguous": (contiguous, {}, MAPPED),
    "unaligned": (unaligned, {}, ScatteredRows),
    "user block, chunked": (chunked(), {"userblock_size": 1024}, MAPPED),
    "user block, contiguous": (contiguous, {"userblock_size": 512}, MAPPED),
    "latest": (chunked(), {"libver": "latest"}, MAPPED),
    "latest, growable rows": (growable(0), {"libver": "latest"}, MAPPED),
    "latest, growable columns": (growable(1), {"libver": "latest"}, ANY),
    "compact": (compact, {}, THROUGH_H5PY),
    "shuffle": (chunked(shuffle=True), {}, THROUGH_H5PY),
    "fletcher32": (chunked(fletcher32=True), {}, THROUGH_H5PY),
    "gzip": (chunked(compression="gzip"), {}, DecodedRows),
    "gzip, user block": (chunked(compression="gzip"), {"userblock_size": 512}, DecodedRows),
    "lzf": (chunked(compression="lzf"), {}, THROUGH_H5PY),
    "gzip and shuffle": (chunked(compression="gzip", shuffle=True), {}, THROUGH_H5PY),
    "split rows": (split_rows, {}, THROUGH_H5PY),
    "big-endian": (big_endian, {}, THROUGH_H5PY),
}


def way_of_reading(path, name="observations"):
    with h5py.File(path) as file:
        return map_field(file[name], map_file(file))


def assert_reads_back(path, rows):
    count, rng = len(rows["terminals"]), np.random.default_rng(2)
    keys = [
        rng.permutation(count),
        rng.integers(-count, count, (7, 5)),
        [count - 1, 0, count - 1],
        np.array([], int),
        slice(count // 3, None),
        slice(None, None, -7),
    ]
    for mapped in (True, False):
        with replaycli.open(path, mapped=mapped) as buffer:
            for key in keys:
                found = buffer[key]
                assert_same_rows(found, {name: values[key] for name, values in rows.items()})
                assert all(values.flags.writeable and values.flags.aligned for values in found.values())
                assert all(values.shape == rows[name][key].shape for name, values in found.items())


@pytest.mark.sweep(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_made_by_h5py(tmp_path, layout):
    store, file_options, expected_way = LAYOUTS[layout]
    rows, path = varied_rows(), tmp_path / "a.h5"
    by_h5py(path, rows, store, **file_options)
    assert isinstance(way_of_reading(path), expected_way)
    assert_reads_back(path, rows)


@pytest.mark.parametrize("chunks", [None, (48, 3)])
def test_unallocated_rows_read_as_the_fill_value(tmp_path, chunks):
    rows, path = varied_rows(), tmp_path / "a.h5"
    by_h5py(path, rows, contiguous)
    rows["sparse"] = np.full((1003, 3), 7.0, np.float32)
    with h5py.File(path, "r+") as file:
        dataset = file.create_dataset("sparse", (1003, 3), np.float32, chunks=chunks, fillvalue=7)
        if chunks:
            dataset[500:600] = rows["sparse"][500:600] = rows["observations"][500:600]
    assert way_of_reading(path, "sparse") is None
    assert_reads_back(path, rows)


def test_an_integer_with_unused_bits_is_not_mapped(tmp_path):
    rows, path = varied_rows(), tmp_path / "a.h5"
    by_h5py(path, rows, contiguous)
    rows["narrow"] = np.arange(-500, 503, dtype=np.int16)
    with h5py.File(path, "r+") as file:
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        h5py.h5d.create(file.id, b"narrow", twelve_bits, h5py.h5s.create_simple((1003,)))
        file["narrow"][...] = rows["narrow"]
    assert_reads_back(path, rows)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("count", [1, 63, 64, 65, 1003, 20_000])
def test_a_known_row_count_lays_every_field_end_to_end(tmp_path, count):
    rows = varied_rows([count])
    path = write_rows(tmp_path / "a.h5", rows)
    assert all(isinstance(way_of_reading(path, name), EndToEndRows) for name in rows)
    assert_reads_back(path, rows)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("count", [1, 1003, 8192, 20_000])
def test_a_stream_of_unknown_length_is_still_mapped(tmp_path, count):
    rows = varied_rows([count])
    path = write_rows(tmp_path / "a.h5", rows, rows=None)
    assert all(isinstance(way_of_reading(path, name), MAPPED) for name in rows)
    assert bool(getattr(way_of_reading(path, "rewards"), "slots", None)) == (count > 8192)
    assert_reads_back(path, rows)


def test_a_system_without_maps_reads_through_h5py(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("no maps here")

    rows = varied_rows()
    path = write_rows(tmp_path / "a.h5", rows)
    monkeypatch.setattr("replaycli.store.chunks.mmap.mmap", refuse)
    assert_reads_back(path, rows)


def files_of(path):
    return list(path.iterdir()) if path.is_dir() else [path]


def evict(path):
    for file in files_of(path):
        descriptor = os.open(file, os.O_RDONLY)
        # Pages that are not yet on the disk would stay.
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def bytes_cached(path):
    """Of these files alone: a count of all that the process reads would include the libraries that it loads."""
    total = 0
    for file in files_of(path):
        memory = np.memmap(file, np.uint8, "r")
        pages = np.zeros(-(-memory.size // mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mincore(memory.ctypes, ctypes.c_size_t(memory.size), pages.ctypes) == 0
        total += int((pages & 1).sum()) * mmap.PAGESIZE
    return total


@pytest.mark.sweep(1)
@pytest.mark.skipif(sys.platform != "linux", reason="needs a way to empty the page cache")
@pytest.mark.parametrize("options", [{}, {"rows": None}, {"shard_size": 1000}, {"compression": "zstd"}], ids=str)
def test_a_cold_file_is_read_only_where_the_batch_is(tmp_path, options):
    rows = make_rows((1000,) * 4, width=1000)
    path = write_rows(tmp_path / "a", rows, **options)
    evict(path)
    if bytes_cached(path):
        pytest.skip("this file system keeps its files in memory")
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=0, fields=["observations", "rewards"])
    sampler.sample(1)
    opened = bytes_cached(path)
    assert opened < rows["observations"].nbytes / 3
    for _ in range(3):
        batch = sampler.sample(32)
        np.testing.assert_array_equal(batch["observations"], rows["observations"][batch["indices"]])
    assert bytes_cached(path) - opened < 3 * 32 * 4 * mmap.PAGESIZE


def test_pages_are_asked_for_only_while_they_are_missing(tmp_path, monkeypatch):
    asked, pages = [], [0]
    monkeypatch.setattr(chunks, "SLOW_SECONDS", 0)
    monkeypatch.setattr(chunks, "_pages_read", lambda: pages[0])
    monkeypatch.setattr(chunks, "_request_pages", lambda *arguments: asked.append(True))
    sampler = replaycli.UniformSampler(replaycli.open(write_rows(tmp_path / "a.h5", make_rows())), seed=0)

    def askings(batches, pages_a_batch):
        asked.clear()
        for _ in range(batches):
            pages[0] += pages_a_batch
            sampler.sample(32)
        return len(asked)

    assert [askings(20, 0), askings(20, 50), askings(20, 0)] == [1, 19, chunks.QUIET_BATCHES]
