"""A heatmap's CSV: its lines, and whether an existing one is as `heatmap` left it, so that replacing it loses nothing.

The CSV's format has no room for a mark. Its digest is kept in the picture's metadata, which survives copying, and in an
extended attribute of the CSV, which needs no picture. One with neither, as from an older release, is judged by form.
"""

import csv
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

from replaycli.errors import UsageError
from replaycli.inputs.comparison import csv_name, csv_text
from replaycli.plots.outputs import HEAD_BYTES, PICTURE_FORMATS, check_picture, check_replaceable, picture_metadata
from replaycli.plots.panels import Heatmap, Panel, has_several_files
from replaycli.schema import Array
from replaycli.spreadsheets import as_cell
from replaycli.store.atomic import atomic_outputs

ATTRIBUTE = "user.replaycli.csv"
DIGEST_PREFIX = "replaycli-csv-"
# The CSV is written just after its picture. One that is this much newer has been saved since.
MOST_SECONDS_APART = 10
_DIGEST = re.compile(DIGEST_PREFIX.encode() + rb"[0-9a-f]{64}")
_HEADER = re.compile(
    r"x,y,(count(,mean)?(,file)?(,group)?(,part)?(,slice)?|count_1,count_2(,mean_1,mean_2)?,difference)\n"
)


def csv_lines(heatmap: Heatmap) -> Iterator[str]:
    """One line a cell, by its lower edges or its labels, with every digit needed to get the same numbers back."""
    if heatmap.difference is not None:
        first, second = (_measures(panel) for panel in heatmap.panels)
        pairs = {f"{name}_{place}": own[name] for name in first for place, own in enumerate((first, second), 1)}
        tables = [({**pairs, "difference": heatmap.difference}, dict[str, str]())]
    else:
        tables = [(_measures(panel), _keys(panel, with_file=has_several_files(heatmap))) for panel in heatmap.panels]
    yield ",".join(["x", "y", *tables[0][0], *tables[0][1]]) + "\n"
    y_edges = _bin_cells(heatmap.y_edges, heatmap.y_labels)
    for measures, keys in tables:
        ending = "".join(f",{key}" for key in keys.values()) + "\n"
        for place, x_edge in enumerate(_bin_cells(heatmap.x_edges, heatmap.x_labels)):
            for line in zip(y_edges, *(_cells(measure[place]) for measure in measures.values()), strict=True):
                yield f"{x_edge},{','.join(line)}{ending}"


def check_outputs(picture: Path, table: Path, inputs: Sequence[Path], *, force: bool) -> None:
    """`check_replaceable` for a picture and its CSV."""
    if picture.resolve() == table.resolve():
        raise UsageError(f"the picture and the CSV can't both be {picture}")
    check_picture(picture, inputs, force=force)
    check_replaceable(table, "--csv", inputs, lambda: force or _is_our_csv(table, picture))


def write_outputs(picture: Path, drawing: bytes, table: Path, lines: Iterable[str]) -> None:
    """Write both files, or neither. Both are written in full before either takes its place."""
    with atomic_outputs([picture, table], force=True) as (picture_draft, csv_draft):
        picture_draft.write_bytes(drawing)
        with csv_draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        store_digest(csv_draft)


def digest_of(pieces: Iterable[bytes]) -> str:
    """The SHA-256 of a CSV with these contents, as one word that can be found in a picture's metadata."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return DIGEST_PREFIX + digest.hexdigest()


def store_digest(table: Path) -> None:
    """Store the CSV's digest on it, where the file system has extended attributes."""
    if sys.platform == "linux":
        with suppress(OSError), table.open("rb") as file:
            os.setxattr(table, ATTRIBUTE, digest_of(file).encode())


def _measures(panel: Panel) -> dict[str, Array]:
    return {"count": panel.counts} | ({} if panel.means is None else {"mean": panel.means})


def _keys(panel: Panel, *, with_file: bool) -> dict[str, str]:
    group = None if panel.group is None else csv_name(panel.group)
    keys = {
        "file": csv_name(panel.file) if with_file else None,
        "group": group,
        "part": panel.part,
        "slice": panel.slice,
    }
    return {name: str(key) for name, key in keys.items() if key is not None}


def _bin_cells(edges: Array, labels: Sequence[str] | None) -> list[str]:
    return _cells(edges[:-1]) if labels is None else [csv_text(as_cell(label)) for label in labels]


def _cells(numbers: Array) -> list[str]:
    return ["" if text == "nan" else text for text in map(repr, numbers.tolist())]


def _is_our_csv(table: Path, picture: Path) -> bool:
    """`picture` is the one that is about to be drawn with it, and need not exist."""
    with table.open("rb") as file:
        if not _HEADER.fullmatch(file.readline(HEAD_BYTES).decode("latin-1")):
            return False
        file.seek(0)
        own = digest_of(file)
    # map.png and map.pdf share map.csv.
    same_stem = list(filter(os.path.isfile, (table.parent / f"{table.stem}.{ending}" for ending in PICTURE_FORMATS)))
    digests = {digest for one in (picture, *same_stem) for digest in _digests_in(one)}
    if sys.platform == "linux":
        with suppress(OSError):
            digests.add(os.getxattr(table, ATTRIBUTE).decode("latin-1"))
    if digests:
        # Pictures of any name may have taken turns with one CSV.
        others = (other for ending in PICTURE_FORMATS for other in picture.parent.glob(f"*.{ending}"))
        return own in digests or any(own in _digests_in(other) for other in others)
    times = [one.stat().st_mtime for one in same_stem]
    return not (times and table.stat().st_mtime > max(times) + MOST_SECONDS_APART) and _has_our_form(table)


def _digests_in(picture: Path) -> list[str]:
    return [digest.decode() for digest in _DIGEST.findall(picture_metadata(picture))]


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
    if column in ("file", "group", "part"):
        return True
    if column.startswith(("count", "slice")):
        return text == str(int(text))
    return text == repr(float(text)) if text else column not in ("x", "y")
