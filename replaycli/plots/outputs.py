"""A picture's file: its format, and which existing files it may replace. Earlier pictures go, and data never does."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import h5py

from replaycli.card import Card
from replaycli.errors import OutputError, UsageError
from replaycli.store.atomic import check_output, writing

PICTURE_FORMATS = ("png", "svg", "pdf")
MOVIE_FORMATS = ("gif", "mp4")
LEAST_FPS, MOST_FPS = 0.01, 1000
# PNG and SVG have their metadata at the start, and PDF before its table of objects at the end.
HEAD_BYTES, TAIL_BYTES = 1 << 12, 1 << 20
DEFAULT_ENDINGS = (".heatmap.png", ".plot.png")
DATA_SUFFIXES = (".h5", ".hdf5", ".pkl", ".pickle", ".npz", ".npy", ".pt", ".parquet", ".gz", ".bz2", ".xz")
# Pickles (binary, then protocols 0 and 1), zip, npy, Parquet, gzip, bzip2 and xz.
_DATA_START = re.compile(
    rb"\x80[\x02-\x05]|\(+[ld]p\d|[\]}]q|c[\w.]+\n\w+\n[pq]|PK\x03\x04|\x93NUMPY|PAR1|\x1f\x8b|BZh|\xfd7zXZ"
)
_TRANSITION_COLUMN = re.compile(rb"(?:^|[,;\t])\W*(?:obs|observation|state|action|reward)s?(?![a-z])", re.IGNORECASE)


def picture_format(path: Path, *, movies: bool = False) -> str:
    """The format that the name's extension asks for; PNG if it has none."""
    name = path.suffix.lower().removeprefix(".") or "png"
    if name not in PICTURE_FORMATS + MOVIE_FORMATS * movies:
        more = "; .gif and .mp4 are for plot --kind episode" * (name in MOVIE_FORMATS)
        more += ", and a movie's in .gif or .mp4" * movies
        raise UsageError(f"can't draw to {path}: a picture's name must end in .png, .svg or .pdf{more}")
    return name


def card_fps(card: Card) -> float | None:
    """The card's rate, if an episode can be played at it."""
    fps = card.get("fps")
    return fps if isinstance(fps, int | float) and LEAST_FPS <= fps <= MOST_FPS else None


def check_picture(picture: Path, inputs: Sequence[Path], *, force: bool) -> None:
    """`check_replaceable` for a picture. Any name but the default was the user's own choice, and needs no `force`."""
    is_free = force or not picture.name.endswith(DEFAULT_ENDINGS)
    # That matplotlib wrote it last is all that the pictures of every release have to tell by.
    check_replaceable(picture, "-o", inputs, lambda: is_free or b"Matplotlib" in picture_metadata(picture))


def check_replaceable(path: Path, flag: str, inputs: Sequence[Path], may_replace: Callable[[], bool]) -> None:
    """Refuse an output that can't be written or holds data. `may_replace` is asked of any other that is not empty."""
    check_output(path, force=True, flag=flag, inputs=inputs)
    with writing(path):
        if path.exists() and _holds_data(path):
            raise OutputError(f"can't write {path}: it is a data file; name another file with {flag}")
        if path.exists() and path.stat().st_size and not may_replace():
            raise OutputError(
                f"{path} already exists, and is not as replaycli wrote it; pass --force to replace it, or name "
                f"another file with {flag}"
            )


def picture_metadata(picture: Path) -> bytes:
    """The part of the file that holds its metadata; nothing if that can't be read."""
    with suppress(OSError):
        if picture.is_file():
            with picture.open("rb") as file:
                if not (head := file.read(HEAD_BYTES)).startswith(b"%PDF"):
                    return head
                file.seek(max(picture.stat().st_size - TAIL_BYTES, 0))
                return file.read()
    return b""


def _holds_data(path: Path) -> bool:
    if path.resolve().suffix.lower() in DATA_SUFFIXES or h5py.is_hdf5(path):
        return True
    with path.open("rb") as file:
        start = file.read(4096)
    return bool(_DATA_START.match(start) or _TRANSITION_COLUMN.search(start.partition(b"\n")[0]))
