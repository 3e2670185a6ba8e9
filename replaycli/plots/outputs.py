"""Where a picture and its CSV may go, and writing the two together. Unlike data files, they are simply replaced."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py

from replaycli.errors import OutputError, UsageError
from replaycli.store.atomic import atomic_output, cause_of, check_output

MOST_BINS = 1000
PICTURE_FORMATS = ("png", "svg", "pdf")
DATA_SUFFIXES = (".h5", ".hdf5", ".pkl", ".pickle", ".npz", ".npy", ".pt", ".parquet", ".gz", ".bz2", ".xz")
# Pickles (binary, then protocols 0 and 1), zip, npy, Parquet, gzip, bzip2 and xz.
_DATA_START = re.compile(
    rb"\x80[\x02-\x05]|\(+[ld]p\d|[\]}]q|c[\w.]+\n\w+\n[pq]|PK\x03\x04|\x93NUMPY|PAR1|\x1f\x8b|BZh|\xfd7zXZ"
)
_TRANSITION_COLUMN = re.compile(rb"(?:^|[,;\t])\W*(?:obs|observation|state|action|reward)s?(?![a-z])", re.IGNORECASE)


def picture_format(path: Path) -> str:
    """The format that the name's extension asks for; PNG if it has none."""
    name = path.suffix.lower().removeprefix(".") or "png"
    if name not in PICTURE_FORMATS:
        raise UsageError(f"can't draw to {path}: a picture's name must end in .png, .svg or .pdf")
    return name


def check_count(given: int | None, flag: str, most: int) -> None:
    """Refuse a number of bins or maps that a picture can't hold."""
    if given is not None and not (isinstance(given, numbers.Integral) and 1 <= given <= most):
        raise UsageError(f"{flag} must be a whole number from 1 to {most}, not {given!r}")


def check_outputs(picture: Path, csv: Path | None, sources: Sequence[Path]) -> None:
    """Refuse, before any work, outputs that can't be written or that would take the place of data."""
    if csv is not None and picture.resolve() == csv.resolve():
        raise UsageError(f"the picture and the CSV can't both be {picture}")
    for path, flag in [(picture, "-o"), *([] if csv is None else [(csv, "--csv")])]:
        try:
            if path.is_dir():
                raise OutputError(f"can't write {path}: it is a folder; name a file with {flag}")
            check_output(path, force=True)
            if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
                raise OutputError(f"can't write {path}: it is the input; name another file with {flag}")
            if path.exists() and _holds_data(path):
                raise OutputError(f"can't write {path}: it is a data file; name another file with {flag}")
        except OSError as error:
            raise OutputError(f"can't write {path}: {cause_of(error)}") from error


def write_picture(picture: Path, drawing: bytes) -> None:
    with atomic_output(picture, force=True) as draft:
        draft.write_bytes(drawing)


def write_outputs(picture: Path, drawing: bytes, csv: Path, lines: Iterable[str]) -> None:
    """Write both files, or neither. Both are written in full before either takes its place."""
    csv_is_placed = False
    try:
        with atomic_output(picture, force=True) as picture_draft:
            picture_draft.write_bytes(drawing)
            with atomic_output(csv, force=True) as csv_draft, csv_draft.open("w", encoding="utf-8", newline="") as file:
                file.writelines(lines)
            csv_is_placed = True
    except BaseException:
        if csv_is_placed:
            csv.resolve().unlink(missing_ok=True)
        raise


def _holds_data(path: Path) -> bool:
    if path.resolve().suffix.lower() in DATA_SUFFIXES or h5py.is_hdf5(path):
        return True
    with path.open("rb") as file:
        start = file.read(4096)
    return bool(_DATA_START.match(start) or _TRANSITION_COLUMN.search(start.partition(b"\n")[0]))
