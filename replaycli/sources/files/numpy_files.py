"""Loads npy and npz files. Their object arrays are pickles, and go through the safe loader."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import NUMERIC_KINDS, Array
from replaycli.sources.descriptions import json_object, stated_in
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.folders import UnknownFormatError
from replaycli.sources.files.spool import RawColumn, Spool, join_exactly
from replaycli.sources.files.text_arrays import MOST_PLAIN_BYTES, spooled_texts
from replaycli.sources.pickles.arrays import check_text
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.stand_ins import UnsupportedError, opaque
from replaycli.sources.values import nested

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
PIECE_BYTES = 1 << 22
# numpy's own limit is too low for records with some hundreds of fields.
MOST_HEADER_BYTES = 1 << 18
ENCRYPTED = 1


def load_npy(stream: BinaryIO, path: Path | None, spool: Spool) -> Any:
    """The file's array, or a list where `numpy.save` was called on it several times."""
    if path is not None:
        spool.watch.stamps.append(FileStamp(path))
    arrays = [_load_array(stream, path, spool)]
    while stream.read(1):
        stream.seek(-1, io.SEEK_CUR)
        arrays.append(_load_array(stream, path, spool))
    return arrays[0] if len(arrays) == 1 else arrays


def load_npz(stream: BinaryIO, spool: Spool) -> dict[str, Any]:
    """The archive's arrays by name, nested at each slash. Numeric ones are unpacked into the spool."""
    members = {}
    try:
        with zipfile.ZipFile(stream) as archive:
            spool.check_size(sum(entry.file_size for entry in archive.infolist()))
            for entry in archive.infolist():
                if entry.is_dir():
                    continue
                if not entry.filename.endswith(".npy"):
                    raise UnknownFormatError(
                        f"it is a zip archive with {entry.filename} in it, not an npz; unpack it first"
                    )
                if entry.flag_bits & ENCRYPTED:
                    raise UnsupportedError("the zip archive is encrypted; unpack it first")
                with archive.open(entry) as member:
                    name = entry.filename.removesuffix(".npy")
                    members[name] = _load_array(member, None, spool, name)
                    # The checksum is verified at the end.
                    member.read(1)
            members |= stated_in(json_object(archive.comment))
    except NotImplementedError as error:
        raise UnsupportedError(f"the zip archive uses a feature that is not read ({error}); unpack it first") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"the zip archive is truncated or damaged: {error}") from error
    return nested(members)


def _load_array(stream: IO[bytes], path: Path | None, spool: Spool, name: str = "") -> Any:
    """The array at the stream's position. `path` is the file that holds these very bytes, if there is one."""
    shape, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        return load_pickle(stream)
    size = math.prod(shape) * dtype.itemsize
    if shape and size and not fortran and dtype.kind in NUMERIC_KINDS:
        if path is None:
            return spool.keep_bytes(_read_pieces(stream, size), dtype, shape)
        column = RawColumn(path, stream.tell(), dtype, shape)
        stream.seek(size, io.SEEK_CUR)
        return column
    if shape and size > MOST_PLAIN_BYTES and not fortran and dtype.kind in "SU":
        end = stream.tell() + size
        texts = spooled_texts(name, rows_of(stream, dtype, shape), shape[0], spool)
        stream.seek(end)
        return texts
    data = join_exactly(_read_pieces(stream, size), size)
    if not size:
        return np.empty(shape, dtype) if 0 in shape else opaque("column of empty values")
    return _checked(np.frombuffer(data, dtype)).reshape(shape, order="F" if fortran else "C")


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        with warnings.catch_warnings():
            # numpy remarks on headers that Python 2 wrote.
            warnings.simplefilter("ignore")
            version = np.lib.format.read_magic(stream)
            read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read(stream, MOST_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError, tokenize.TokenError) as error:
        raise InputError(f"an npy header is truncated or damaged: {str(error)[:120]}") from error
    if any(size < 0 for size in shape) or len(shape) > 32 or dtype.subdtype:
        raise InputError(f"an npy header is damaged: it gives the shape {shape}")
    return shape, fortran, dtype


def rows_of(stream: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Iterator[Array]:
    """An array in pieces of whole rows."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    step = max(PIECE_BYTES // row_bytes, 1)
    for row in range(0, shape[0], step):
        size = min(step, shape[0] - row) * row_bytes
        yield _checked(np.frombuffer(join_exactly(_read_pieces(stream, size), size), dtype).reshape(-1, *shape[1:]))


def _checked(array: Array) -> Array:
    try:
        check_text(array)
    except ValueError as error:
        raise InputError(f"an array is damaged: {error}") from error
    return array


def _read_pieces(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (piece := stream.read(min(size, PIECE_BYTES))):
        size -= len(piece)
        yield piece
