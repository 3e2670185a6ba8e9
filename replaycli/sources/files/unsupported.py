"""Names the formats that are not read, so that a sound file of one is never taken for a damaged file of another."""

from __future__ import annotations

import re
from typing import NoReturn

from replaycli.sources.pickles.stand_ins import UnsupportedError

_AS_NPZ = "load it in Python, and save its arrays with numpy.savez"
_UNPACK = "unpack it first"
# By the file's first bytes: what it is, and the way out.
_UNSUPPORTED = {
    rb"version https://git-lfs": ("a Git LFS pointer", "fetch the data with: git lfs pull"),
    rb"\x28\xb5\x2f\xfd": ("compressed with zstd", "unpack it first, with: zstd -d"),
    rb"\x02\x21\x4c\x18": ("compressed in lz4's legacy format", "unpack it first, with: lz4 -d"),
    rb"\x1f\x8b\x08|\xfd7zXZ\0|BZh[1-9]1AY&SY": ("compressed twice", _UNPACK),
    rb".{257}ustar(\x0000|  \0)": ("a tar archive", _UNPACK),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    # Version 7.3 is HDF5, but would be misread as that: its axes are reversed.
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB file", _AS_NPZ),
    rb"\xff\xff\xff\xff..\0\0": ("in Arrow's stream form", "save it as Parquet, or in Arrow's file form"),
    rb"FEA1\0": ("a Feather file of version 1", "save it as Parquet"),
    rb"PARE.\0": ("an encrypted Parquet file", "save it without encryption"),
    rb"SQLite format 3\0": ("an SQLite database", "export its table as CSV or Parquet"),
    rb"...\0{5}\{\s*\"": ("a safetensors file", _AS_NPZ),
    rb"...\0{5}.{4}\x0a.{1,5}\x0a": ("a TFRecord file", _AS_NPZ),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", _AS_NPZ),
    rb"ZF0x[0-9a-f]+ ": ("a compressed file of joblib 0.9 or older", "save it with a newer joblib"),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|\0\0\0.ftyp": ("a picture or a video", "give the file that holds the steps"),
}


class UnknownFormatError(UnsupportedError):
    """A file is of no format that replaycli reads. In a folder, that alone does not stop the load."""


def refuse_unsupported(head: bytes) -> None:
    """Raise `UnknownFormatError` if a file starts with the magic number of a format that is not read."""
    for magic, (name, advice) in _UNSUPPORTED.items():
        if re.match(magic, head, re.DOTALL):
            raise UnknownFormatError(f"it is {name}, which replaycli does not read; {advice}")


def refuse_unknown(head: bytes) -> NoReturn:
    """Raise `UnknownFormatError` for a file that no format recognised."""
    raise UnknownFormatError(
        "it is not a pickle, torch, npy, npz, HDF5, Arrow, Parquet or JSON file, nor a CSV with columns such as obs "
        f"and action; it begins with {head[:16]!r}"
        if head
        else "it is empty"
    )
