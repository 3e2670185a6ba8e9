"""Compressed files are recognised by content, read like plain ones, and never end early in silence."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import zipfile
import zlib

import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.sources.files.compression import open_decompressed
from replaycli.sources.pickles.loader import load_pickle

CODECS = {"gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zlib": zlib.compress}
CODECS["lzma"] = lambda data: lzma.compress(data, lzma.FORMAT_ALONE)
CONTENT = random.Random(0).randbytes(200_000)
MB = 1 << 20


@pytest.mark.sweep(3)
@pytest.mark.parametrize("codec", [*CODECS, None])
def test_pickles_follow_one_another(tmp_path, codec):
    path = tmp_path / "misnamed.gz"
    values = [[1, 2], CONTENT, "last"]
    path.write_bytes(b"".join(CODECS.get(codec, bytes)(pickle.dumps(value, 3)) for value in values))
    with open_decompressed(path) as (stream, found):
        assert found == codec
        for _pass in range(2):
            assert [load_pickle(stream) for _ in values] == values
            assert stream.read() == b""
            stream.seek(0)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("end", [30, 150_000, -2])
def test_truncation(tmp_path, codec, end):
    path = tmp_path / "cut"
    path.write_bytes(CODECS[codec](pickle.dumps(CONTENT))[:end])
    with pytest.raises(InputError, match=f"{codec} stream is truncated"), open_decompressed(path) as (stream, _):
        load_pickle(stream)
        stream.read()


@pytest.mark.sweep(4)
@pytest.mark.parametrize("codec", [codec for codec in CODECS if codec != "lzma"])  # it has no checksum
@pytest.mark.parametrize("position", [100_000, -3])
@pytest.mark.parametrize("members_before", [0, 1])
def test_corruption(tmp_path, codec, position, members_before):
    member = CODECS[codec](CONTENT)
    data = bytearray(member)
    data[position] ^= 0xFF
    path = tmp_path / "corrupt"
    path.write_bytes(member * members_before + data)
    with pytest.raises(InputError, match=f"{codec} stream is damaged"), open_decompressed(path) as (stream, _):
        stream.read()


@pytest.mark.parametrize("codec", CODECS)
def test_an_appended_member_with_a_damaged_start_is_not_skipped(tmp_path, codec):
    member = CODECS[codec](b"rows")
    path = tmp_path / "appended"
    path.write_bytes(member + b"?" + member[1:])
    with pytest.raises(InputError, match="damaged"), open_decompressed(path) as (stream, _):
        stream.read()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("codec", CODECS)
def test_seeking_in_a_padded_file(tmp_path, codec):
    path = tmp_path / "padded"
    path.write_bytes(CODECS[codec](bytes(500_000) + CONTENT) + bytes(8))
    with open_decompressed(path) as (stream, _):
        assert stream.seek(-5, io.SEEK_END) == 699_995 and stream.read() == CONTENT[-5:]
        assert stream.seek(500_001) == 500_001 and stream.read(2) == CONTENT[1:3]
        assert stream.seek(150_000, io.SEEK_CUR) == 650_003 and stream.read() == CONTENT[150_003:]


def test_text_that_starts_like_bz2(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"BZh9 is not enough")
    with open_decompressed(path) as (stream, codec):
        assert codec is None and stream.read(3) == b"BZh"


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match="can't be opened"), open_decompressed(tmp_path / "missing"):
        pass


def test_the_expansion_limit_can_be_raised(tmp_path):
    path = tmp_path / "zeros"
    path.write_bytes(bz2.compress(bytes(3 * MB)))
    refusal = pytest.raises(InputError, match="--limit expansion=")
    with replaycli.limits(expansion=2), open_decompressed(path) as (stream, _), refusal:
        stream.read()
    with replaycli.limits(expansion=3), open_decompressed(path) as (stream, _):
        assert len(stream.read()) == 3 * MB


def test_zstd_frames(tmp_path):
    frame = pytest.importorskip("zstandard").ZstdCompressor(write_checksum=True).compress(CONTENT)
    (path := tmp_path / "a").write_bytes(frame * 2)
    with open_decompressed(path) as (stream, codec):
        assert (codec, stream.read()) == ("zstd", CONTENT * 2)
    for fault, data in {"truncated": frame + frame[:-9], "damaged": frame[:-1] + bytes([frame[-1] ^ 1])}.items():
        path.write_bytes(data)
        with pytest.raises(InputError, match=f"zstd stream is {fault}"), open_decompressed(path) as (stream, _):
            stream.read()


@pytest.mark.parametrize(("names", "codec"), [(["log.csv"], "zip"), (["obs.npy"], None), (["a.csv", "b.csv"], None)])
def test_an_archive_of_one_table(tmp_path, names, codec):
    with zipfile.ZipFile(path := tmp_path / "a", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, b"obs,action\n")
    with open_decompressed(path) as (stream, found):
        assert (found, stream.read()) == (codec, b"obs,action\n" if codec else path.read_bytes())
