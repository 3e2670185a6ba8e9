"""Whether an existing CSV is as `heatmap` left it, so that replacing it loses nothing of the user's.

The CSV's format has no room for a mark. Its digest is kept in the picture's metadata, which survives copying, and in an
extended attribute of the CSV, which needs no picture. One with neither, as from an older release, is judged by form.
"""

from __future__ import annotations

import csv
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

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
