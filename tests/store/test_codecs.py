"""Compressed files hold the same rows, and all but LZF are decoded from the map."""

import multiprocessing
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store import threads
from replaycli.store.chunks import DecodedRows, map_field, map_file
from tests.support import assert_same_rows, make_rows, write_rows

CODECS = ["gzip", "lzf", "zstd"]


def frame_rows(lengths=(150, 120)):
    """Mostly flat frames, and some of noise, which lzf stores as they are."""
    rows, rng = make_rows(lengths), np.random.default_rng(3)
    frames = rng.integers(256, size=(sum(lengths) + 1, 7, 7), dtype=np.uint8).repeat(12, 1).repeat(12, 2)
    frames[::40] = rng.integers(256, size=frames[::40].shape)
    return rows | {"observations": frames[:-1], "next_observations": frames[1:]}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("count_known", [True, False])
@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize(
    "rows", [frame_rows(), make_rows((9000, 1001)), make_rows((1,))], ids=["frames", "flat", "one"]
)
def test_the_rows_and_their_checksum_are_unchanged(tmp_path, rows, compression, count_known):
    count = len(rows["terminals"])
    path = write_rows(tmp_path / "a.h5", rows, compression=compression, rows=count if count_known else None)
    plain = replaycli.open(write_rows(tmp_path / "plain.h5", rows))
    indices = np.random.default_rng(0).integers(count, size=(50, 6))
    for mapped in (True, False):
        with replaycli.open(path, mapped=mapped) as buffer:
            assert (buffer.compression, buffer.checksum) == (compression, plain.checksum)
            assert buffer.metadata.history[-1]["options"] == {"compression": compression}
            for key in (indices, indices[:0, 0], [count - 1, 0], slice(None)):
                found = buffer[key]
                assert_same_rows(found, {name: values[key] for name, values in rows.items()})
                assert all(values.flags.writeable for values in found.values())


@pytest.mark.sweep(1)
@pytest.mark.parametrize("compression", CODECS)
def test_frames_get_a_chunk_each_and_small_fields_are_left_alone(tmp_path, compression):
    rows = frame_rows()
    path = write_rows(tmp_path / "a.h5", rows, compression=compression)
    assert path.stat().st_size < rows["observations"].nbytes / 2
    with h5py.File(path) as file:
        assert file["observations"].chunks == (1, 84, 84)
        assert file["rewards"].id.get_create_plist().get_nfilters() == 0
        reader = map_field(file["observations"], map_file(file))
        assert reader is None if compression == "lzf" else isinstance(reader, DecodedRows)
    again = write_rows(tmp_path / "b.h5", rows, compression=compression)
    assert again.read_bytes() == path.read_bytes()


def test_a_chunk_whose_filter_was_skipped_is_read_as_it_is(tmp_path):
    rows = frame_rows()
    path = write_rows(tmp_path / "a.h5", rows, compression="gzip")
    with h5py.File(path, "r+") as file:
        file["observations"].id.write_direct_chunk((5, 0, 0), rows["observations"][5].tobytes(), filter_mask=1)
    with h5py.File(path) as file:
        assert isinstance(map_field(file["observations"], map_file(file)), DecodedRows)
    np.testing.assert_array_equal(replaycli.open(path)[[4, 5, 6]]["observations"], rows["observations"][4:7])


def test_lzf_shards_are_scanned_and_gathered(tmp_path):
    rows, indices = frame_rows((30, 20, 41)), np.random.default_rng(0).integers(91, size=(9, 4))
    with replaycli.open(write_rows(tmp_path / "shards", rows, compression="lzf", shard_size=1)) as buffer:
        assert (buffer.compression, len(buffer.shards)) == ("lzf", 3)
        for key in (indices, slice(None)):
            assert_same_rows(buffer[key], {name: values[key] for name, values in rows.items()})


def test_no_rows(tmp_path):
    rows = {name: values[:0] for name, values in make_rows().items()}
    assert_same_rows(replaycli.open(write_rows(tmp_path / "a.h5", rows, compression="gzip"))[:], rows)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_give_the_same_rows_also_in_a_forked_child(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda: 4)
    rows = frame_rows()
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", rows, compression="zstd"))

    def check():
        for indices in np.random.default_rng(0).integers(len(buffer), size=(4, 256)):
            np.testing.assert_array_equal(buffer[indices]["observations"], rows["observations"][indices])

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.sweep(2)
@pytest.mark.parametrize("compression", CODECS)
def test_a_damaged_chunk_is_named(tmp_path, compression):
    path = write_rows(tmp_path / "a.h5", frame_rows(), compression=compression)
    with h5py.File(path) as file:
        chunk = file["observations"].id.get_chunk_info(201)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(b"\xff" * chunk.size)
    with pytest.raises(replaycli.InputError, match=r"a\.h5.* is damaged"):
        replaycli.open(path)[np.arange(270)]


@pytest.mark.parametrize("size", [10, 10**7])
def test_a_chunk_that_decodes_to_the_wrong_size(tmp_path, size):
    path = write_rows(tmp_path / "a.h5", frame_rows(), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["observations"].id.write_direct_chunk((5, 0, 0), zlib.compress(bytes(size)))
    with pytest.raises(replaycli.InputError, match="observations is damaged: the chunk with row 5"):
        replaycli.open(path)[[4, 5]]


def test_an_unknown_compression(tmp_path):
    with pytest.raises(replaycli.UsageError, match="gzip, lzf, zstd, jpeg, none"):
        write_rows(tmp_path / "a.h5", make_rows(), compression="zip")


@pytest.mark.campaign
def test_without_the_zstd_extra_the_error_says_what_to_install(tmp_path):
    code = """
import sys
sys.modules["hdf5plugin"] = None
import replaycli
for attempt in (lambda: replaycli.open("a.h5"), lambda: replaycli.convert("plain.h5", "b.h5", compression="zstd")):
    try:
        attempt()
    except replaycli.ReplayError as error:
        print(error)
"""
    write_rows(tmp_path / "a.h5", make_rows(), compression="zstd")
    write_rows(tmp_path / "plain.h5", make_rows())
    said = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert said.count('pip install "replaycli[zstd]"') == 2
    assert not (tmp_path / "b.h5").exists()
