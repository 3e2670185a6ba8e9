"""Where a picture and its CSV may go, and writing the two together. Earlier ones of ours are replaced."""

from __future__ import annotations

import csv
import hashlib
import math
import numbers
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

import h5py

from replaycli.errors import OutputError, UsageError, cause_of
from replaycli.limiting import current_limits, how_to_raise
from replaycli.store.atomic import atomic_output, atomic_outputs, check_output

# JOINED: Whether an existing CSV is as `heatmap` left it, so that replacing it loses nothing of the user's.
# JOINED:
# JOINED: The CSV's format has no room for a mark. Its digest is kept in the picture's metadata, which survives copying,
# JOINED: extended attribute of the CSV, which needs no picture. One with neither, as from an older release, is judged b

PICTURE_FORMATS = ("png", "svg", "pdf")
ATTRIBUTE = "user.replaycli.csv"
MARK_START = "replaycli-csv-"
# PNG and SVG have their metadata at the start, and PDF before its table of objects at the end.
HEAD_BYTES, TAIL_BYTES = 1 << 12, 1 << 20
# The CSV is written just after its picture. One that is this much newer has been saved since.
MOST_SECONDS_APART = 10
_MARK = re.compile(MARK_START.encode() + rb"[0-9a-f]{64}")
_HEADER = re.compile(r"x,y,(count(,mean)?(,file)?(,part)?(,slice)?|count_1,count_2(,mean_1,mean_2)?,difference)\n")


def mark_of(pieces: Iterable[bytes]) -> str:
    """A word that stands for a CSV with these contents."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return MARK_START + digest.hexdigest()


def mark_file(table: Path) -> None:
    """Store the CSV's mark on it, where the file system has extended attributes."""
    if sys.platform == "linux":
        with suppress(OSError), table.open("rb") as file:
            os.setxattr(table, ATTRIBUTE, mark_of(file).encode())


def is_our_csv(table: Path, picture: Path) -> bool:
    """`picture` is the one that is about to be drawn with it, and need not exist."""
    with table.open("rb") as file:
        if not _HEADER.fullmatch(file.readline(HEAD_BYTES).decode("latin-1")):
            return False
        file.seek(0)
        own = mark_of(file)
    # map.png and map.pdf share map.csv.
    namesakes = list(filter(os.path.isfile, (table.parent / f"{table.stem}.{ending}" for ending in PICTURE_FORMATS)))
    marks = {mark for one in (picture, *namesakes) for mark in _marks_in(one)}
    if sys.platform == "linux":
        with suppress(OSError):
            marks.add(os.getxattr(table, ATTRIBUTE).decode("latin-1"))
    if marks:
        # Pictures of any name may have taken turns with one CSV.
        others = (other for ending in PICTURE_FORMATS for other in picture.parent.glob(f"*.{ending}"))
        return own in marks or any(own in _marks_in(other) for other in others)
    times = [one.stat().st_mtime for one in namesakes]
    return not (times and table.stat().st_mtime > max(times) + MOST_SECONDS_APART) and _has_our_form(table)


def is_drawing(picture: Path) -> bool:
    """Whether matplotlib wrote it last, which is all that the pictures of every release have to tell by."""
    return b"Matplotlib" in _metadata(picture)


def _marks_in(picture: Path) -> list[str]:
    return [mark.decode() for mark in _MARK.findall(_metadata(picture))]


def _metadata(picture: Path) -> bytes:
    """The part of the file that holds it; nothing if that can't be read."""
    with suppress(OSError):
        if picture.is_file():
            with picture.open("rb") as file:
                if not (head := file.read(HEAD_BYTES)).startswith(b"%PDF"):
                    return head
                file.seek(max(picture.stat().st_size - TAIL_BYTES, 0))
                return file.read()
    return b""


def _has_our_form(table: Path) -> bool:
    """Whether it has every cell of an even grid, in order and once for each map, with numbers spelled as we do."""
    cells = []
    try:
        with table.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file)
            header = next(rows)
            for row in rows:
                if not all(_is_our_cell(name, text) for name, text in zip(header, row, strict=True)):
                    return False
                cells.append((float(row[0]), float(row[1])))
    except (ValueError, csv.Error):
        return False
    axes = [sorted(set(edges)) for edges in zip(*cells, strict=True)]
    steps = [[high - low for low, high in pairwise(edges)] for edges in axes]
    # A line that was taken out doubles a step.
    if not cells or any(own and max(own) > 1.5 * min(own) for own in steps):
        return False
    maps, extra = divmod(len(cells), len(axes[0]) * len(axes[1]))
    return not extra and cells == list(product(*axes)) * maps


def _is_our_cell(column: str, text: str) -> bool:
    if column in ("file", "part"):
        return True
    if column.startswith(("count", "slice")):
        return text == str(int(text))
    return text == repr(float(text)) if text else column not in ("x", "y")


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
        check_output(path, force=True, flag=flag, inputs=sources)
        try:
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
