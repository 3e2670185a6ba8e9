"""Files that are not in memory, and files that only claim to be large."""

import os
import resource
import sys

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store import mapped
from tests.support import make_rows, write_rows


def evict(path):
    for file in path.iterdir() if path.is_dir() else [path]:
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def bytes_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


@pytest.mark.sweep(1)
@pytest.mark.skipif(sys.platform != "linux", reason="needs a way to empty the page cache")
@pytest.mark.parametrize("options", [{}, {"rows": None}, {"shard_size": 1000}, {"compression": "zstd"}], ids=str)
def test_a_cold_file_is_read_only_where_the_batch_is(tmp_path, options):
    rows = make_rows((1000,) * 4, width=1000)
    path = write_rows(tmp_path / "a", rows, **options)
    evict(path)
    start = bytes_read()
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=0, fields=["observations", "rewards"])
    sampler.sample(1)
    opened = bytes_read()
    if opened == start:
        pytest.skip("this file system keeps its files in memory")
    assert opened - start < rows["observations"].nbytes / 3
    for _ in range(3):
        batch = sampler.sample(32)
        np.testing.assert_array_equal(batch["observations"], rows["observations"][batch["indices"]])
    assert bytes_read() - opened < 3 * 32 * 4 * 4096


def test_pages_are_asked_for_only_while_they_are_missing(tmp_path, monkeypatch):
    asked, pages = [], [0]
    monkeypatch.setattr(mapped, "SLOW_SECONDS", 0)
    monkeypatch.setattr(mapped, "_pages_read", lambda: pages[0])
    monkeypatch.setattr(mapped, "_request_pages", lambda *arguments: asked.append(True))
    sampler = replaycli.UniformSampler(replaycli.open(write_rows(tmp_path / "a.h5", make_rows())), seed=0)

    def askings(batches, pages_a_batch):
        asked.clear()
        for _ in range(batches):
            pages[0] += pages_a_batch
            sampler.sample(32)
        return len(asked)

    assert [askings(20, 0), askings(20, 50), askings(20, 0)] == [1, 19, mapped.QUIET_BATCHES]


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("attributes", [{"replaycli_format": 1}, {}], ids=["ours", "another tool's"])
def test_rows_with_no_data_behind_them(tmp_path, options, attributes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs.update(attributes)
        for name, values in make_rows().items():
            file.create_dataset(name, (10**12, *values.shape[1:]), values.dtype, **options)
    with pytest.raises(replaycli.InputError, match=r"a\.h5: \w+ declares the shape \(1000000000000.* only 0 of"):
        replaycli.inspect(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("extra", {"shape": (33, 10**9)}, "extra declares the shape"),
        ("extra", {"shape": (33,), "maxshape": (None,), "chunks": (10**9,), "compression": "gzip"}, "chunks of 1,000,"),
        ("extra", {"shape": (0, 10**12)}, "rows of 1,000,000,000,000 bytes"),
        ("metadata/extra", {"shape": (10**12,)}, "extra declares the shape"),
    ],
)
def test_one_dataset_that_claims_to_be_huge(tmp_path, name, options, words):
    path = write_rows(tmp_path / "a.h5", make_rows())
    with h5py.File(path, "r+") as file:
        file.create_dataset(name, dtype=np.uint8, **options)
    with pytest.raises(replaycli.InputError, match=words):
        _ = replaycli.open(path).metadata


def test_metadata_that_expands_past_the_limit(tmp_path):
    path = write_rows(tmp_path / "a.h5", make_rows())
    with h5py.File(path, "r+") as file:
        file.create_dataset("metadata/extra", data=np.zeros(3 << 20, np.uint8), compression="gzip")
    assert len(replaycli.open(path).metadata.values["extra"]) == 3 << 20
    with replaycli.limits(expansion=2), pytest.raises(replaycli.InputError, match="--limit expansion"):
        _ = replaycli.open(path).metadata


def test_a_file_that_really_compresses_a_thousandfold_is_read(tmp_path):
    rows = make_rows() | {"blank": np.zeros((33, 3 << 20), np.uint8)}
    assert not replaycli.open(write_rows(tmp_path / "a.h5", rows, compression="zstd"))[[32]]["blank"].any()
