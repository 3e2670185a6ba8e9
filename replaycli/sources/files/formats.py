"""Loads a file or folder through the table of file formats, each recognised by its first bytes."""

import io
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from replaycli.sources.descriptions import with_descriptions
from replaycli.sources.files import arrow_files, csv_files, excel_files, json_files, matlab_files, pickle_files
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.compression import open_decompressed
from replaycli.sources.files.expansion import check_expansion
from replaycli.sources.files.folders import EmptyFileError, UnknownFormatError, files_in, load_folder
from replaycli.sources.files.hdf5_files import load_hdf5
from replaycli.sources.files.numpy_files import NPY_MAGIC, ZIP_MAGICS, load_npy, load_npz
from replaycli.sources.files.opened import LFS_CURE, LFS_MAGIC, File, Loading
from replaycli.sources.files.zarr_groups import load_zarr
from replaycli.sources.files.zarr_stores import is_zarr
from replaycli.sources.pickles.opcodes import HEAD_BYTES, looks_like_pickle
from replaycli.sources.pickles.torch_files import is_torch_file
from replaycli.store.hdf5 import HDF5_MAGIC, check_readable

_AS_NPZ = "load it in Python, and save its arrays with numpy.savez"
_UNPACK = "unpack it first"
# Formats that are not read, so that a sound file of one is never taken for a damaged file of another. By the file's
# first bytes: what it is, and the way out.
_UNSUPPORTED = {
    LFS_MAGIC: ("a Git LFS pointer", LFS_CURE),
    rb"\x02\x21\x4c\x18": ("compressed in lz4's legacy format", "unpack it first, with: lz4 -d"),
    rb"\x1f\x8b\x08|\xfd7zXZ\0|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd": ("compressed twice", _UNPACK),
    rb".{257}ustar(\x0000|  \0)": ("a tar archive", _UNPACK),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    rb"PARE.\0": ("an encrypted Parquet file", "save it without encryption"),
    rb"SQLite format 3\0": ("an SQLite database", "export its table as CSV or Parquet"),
    rb"...\0{5}\{\s*\"": ("a safetensors file", _AS_NPZ),
    rb"...\0{5}.{4}\x0a.{1,5}\x0a": (
        "a TFRecord file with no features.json beside it",
        "if it is a shard of an RLDS dataset, put the dataset's there",
    ),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", _AS_NPZ),
    rb"ZF0x[0-9a-f]+ ": ("a compressed file of joblib 0.9 or older", "save it with a newer joblib"),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|\0\0\0.ftyp": ("a picture or a video", "give the file that holds the steps"),
}


class Format(NamedTuple):
    name: str
    recognises: Callable[[File], object]
    load: Callable[[File], Any]


def load(path: Path, loading: Loading) -> Any:
    """What a file or folder holds. Its large arrays stay on disk, and can be read until the spool's files close."""
    spool = loading.spool
    with loading.until_loaded:
        if is_zarr(path):
            contents, read_bytes = with_descriptions(load_zarr(path, loading)), spool.read_bytes
        elif path.is_dir():
            maps = [file for file in path.rglob("*.memmap") if file.is_file()]
            spool.watch.stamps += map(FileStamp, maps)
            loading.is_folder = True
            loading.total_bytes = sum(file.stat().st_size for file in files_in(path))
            contents = _load_folder(path, loading)
            read_bytes = spool.read_bytes + sum(file.stat().st_size for file in maps)
        else:
            check_readable(path)
            loading.total_bytes = path.stat().st_size
            contents, read_bytes = _load_file(path, loading), spool.read_bytes
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    check_expansion(contents, read_bytes)
    return contents


def _load_folder(path: Path, loading: Loading) -> Any:
    """A second time, if some of its text tables show how the others are meant."""
    contents = load_folder(path, lambda file: _load_file(file, loading), loading)
    if not (pins := loading.spellings.pins()):
        return contents
    loading.pins = {**loading.pins, **pins, "text": (*loading.pins.get("text", ()), *pins.get("text", ()))}
    loading.facts.clear()
    for name in pins.get("text", ()):
        loading.note("made_text", column=name)
    return load_folder(path, lambda file: _load_file(file, loading), loading)


def _load_file(path: Path, loading: Loading) -> Any:
    spool = loading.spool
    with open_decompressed(path) as (stream, codec):
        file = File(path, stream, codec is not None, stream.read(HEAD_BYTES), loading)
        check_supported(file.head)
        for _, recognises, read in FORMATS:
            stream.seek(0)
            if recognises(file):
                stream.seek(0)
                spool.read_bytes += (stored := path.stat().st_size)
                # HDF5 is watched for as long as it is open, and in SWMR mode it may change.
                with nullcontext() if recognises is _is_hdf5 and not codec else spool.watch.loading(path):
                    contents = read(file)
                if isinstance(stream, io.BufferedReader) and file.compressed:
                    # A reader may have closed the stream, but its raw side still knows how much was unpacked.
                    spool.read_bytes += max(stream.raw.tell() - stored, 0)
                return with_descriptions(contents)
    if not file.head:
        raise EmptyFileError("it is empty")
    *others, last = sorted((one.name for one in FORMATS), key=lambda name: (name != "pickle", name.lower()))
    raise UnknownFormatError(f"it is not a {', '.join(others)} or {last} file; it begins with {file.head[:16]!r}")


def check_supported(head: bytes) -> None:
    """Raises UnknownFormatError if a file's first bytes are those of a format that is not read."""
    for magic, (name, advice) in _UNSUPPORTED.items():
        if re.match(magic, head, re.DOTALL):
            raise UnknownFormatError(f"it is {name}, which replaycli does not read; {advice}")


def _is_hdf5(file: File) -> bool:
    return file.head.startswith(HDF5_MAGIC) or (not file.compressed and h5py.is_hdf5(file.path))


# In order: torch files are zip archives or pickles too, and text has no magic number.
FORMATS = (
    Format(
        "npy",
        lambda file: file.head.startswith(NPY_MAGIC),
        lambda file: load_npy(file.stream, None if file.compressed else file.path, file.spool),
    ),
    # Its version 7.3 is HDF5, but would be misread as that.
    Format("MATLAB", matlab_files.recognises, matlab_files.load),
    Format("HDF5", _is_hdf5, lambda file: load_hdf5(file.on_disk(), file.spool)),
    Format("Parquet", arrow_files.is_parquet, arrow_files.load),
    Format("Arrow", arrow_files.is_arrow, arrow_files.load),
    Format("Excel", excel_files.recognises, excel_files.load),
    Format("torch", lambda file: is_torch_file(file.stream), pickle_files.load_torch_file),
    Format("npz", lambda file: file.head.startswith(ZIP_MAGICS), lambda file: load_npz(file.stream, file.spool)),
    Format("JSON", json_files.recognises, json_files.load),
    Format("pickle", lambda file: looks_like_pickle(file.head), pickle_files.load_pickle_file),
    Format("CSV", csv_files.recognises, csv_files.load),
)
