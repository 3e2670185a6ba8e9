"""Where a picture and its CSV may go, and writing the two together. Earlier ones of ours are replaced."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py

from replaycli.errors import OutputError, UsageError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.plots.ownership import PICTURE_FORMATS, is_drawing, is_our_csv, mark_file
from replaycli.store.atomic import atomic_output, atomic_outputs, cause_of, check_output

DEFAULT_ENDINGS = (".heatmap.png", ".plot.png")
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
    """Refuse a number of maps that a picture can't hold."""
    if given is not None and not (isinstance(given, numbers.Integral) and 1 <= given <= most):
        raise UsageError(f"{flag} must be a whole number from 1 to {most}, not {given!r}")


def check_bins(given: int | None, *, maps: int = 1) -> None:
    """Memory goes with the cells that are drawn, so several maps share those that one may have."""
    if given is None:
        return
    if not isinstance(given, numbers.Integral) or given < 1:
        raise UsageError(f"--bins must be a whole number from 1 up, not {given!r}")
    if given > (most := math.isqrt(current_limits().bins ** 2 // maps)):
        raise UsageError(f"{f'with {maps} maps, ' * (maps > 1)}--bins can be at most {most}; {how_to_raise('bins')}")


def check_outputs(picture: Path, csv: Path | None, sources: Sequence[Path], *, force: bool) -> None:
    """Refuse outputs that can't be written or would take the place of data, or without `force`, of a user's file."""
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
            if path.exists() and not force and not _is_replaceable(path, picture):
                raise OutputError(
                    f"{path} already exists, and is not as replaycli wrote it; pass --force to replace it, or name "
                    f"another file with {flag}"
                )
        except OSError as error:
            raise OutputError(f"can't write {path}: {cause_of(error)}") from error


def write_picture(picture: Path, drawing: bytes) -> None:
    with atomic_output(picture, force=True) as draft:
        draft.write_bytes(drawing)


def write_outputs(picture: Path, drawing: bytes, csv: Path, lines: Iterable[str]) -> None:
    """Write both files, or neither. Both are written in full before either takes its place."""
    with atomic_outputs([picture, csv], force=True) as (picture_draft, csv_draft):
        picture_draft.write_bytes(drawing)
        with csv_draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        mark_file(csv_draft)


def _is_replaceable(path: Path, picture: Path) -> bool:
    if not path.stat().st_size:
        return True
    if path == picture:
        # Any other name was the user's own choice.
        return not picture.name.endswith(DEFAULT_ENDINGS) or is_drawing(picture)
    return is_our_csv(path, picture)


def _holds_data(path: Path) -> bool:
    if path.resolve().suffix.lower() in DATA_SUFFIXES or h5py.is_hdf5(path):
        return True
    with path.open("rb") as file:
        start = file.read(4096)
    return bool(_DATA_START.match(start) or _TRANSITION_COLUMN.search(start.partition(b"\n")[0]))
