"""A camera as a column, whose frames can only be decoded from front to back."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.sources.columns import Spliced, constant, described
from replaycli.sources.datasets.lerobot.meta import MOVE_AWAY
from replaycli.sources.files.opened import Loading
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.tables.table import Slot

Frames = Generator[Array, None, None]
BY_COUNT = "; if each row simply has the following frame, --pin step=none pairs them so"


class NoFrameError(InputError):
    """A video has no frame at some time."""


class NoPictureError(InputError):
    """A cell is empty, or names a file that is not there."""


class FrameColumn:
    """`frames_from(row)` decodes from that row to the end. It is called anew only if a slice is out of turn.

    The last slice is kept, since observations and next observations overlap. So each frame is decoded once.
    """

    def __init__(self, frames_from: Callable[[int], Frames], frame: Field, rows: int) -> None:
        self._frames_from, self._frame = frames_from, frame
        self.shape, self.dtype = (rows, *frame.shape), frame.dtype
        self._frames: Frames | None = None
        self._start, self._kept = 0, frame.empty(0)

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if stop <= start:
            return self._frame.empty(0)
        if self._frames is None or not self._start <= start <= self._start + len(self._kept):
            self.close()
            self._frames, self._start, self._kept = self._frames_from(start), start, self._frame.empty(0)
        kept = self._kept[start - self._start :]
        if stop - start > len(kept):
            found = self._frame.empty(stop - start)
            found[: len(kept)] = kept
            # After an error, the next slice starts afresh.
            frames, self._frames = self._frames, None
            for row in range(len(kept), len(found)):
                found[row] = next(frames)
            found.flags.writeable = False
            self._frames, self._start, self._kept, kept = frames, start, found, found
        return np.asarray(kept[: stop - start])

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
            self._frames = None


def camera_slot(
    key: str,
    frames_from: Callable[[int], Frames],
    frame: Field,
    bounds: Array,
    absent: Array,
    why: str | None,
    loading: Loading,
) -> Slot:
    """`absent` has a flag for each stretch of rows between the `bounds`."""
    loading.spool.check_size(frame.row_bytes)
    column = loading.spool.open_files.enter_context(closing(FrameColumn(frames_from, frame, int(bounds[-1]))))
    if not absent.any():
        return Slot(key, {"": column})
    sizes = np.diff(bounds)
    loading.note("absent_frames", column=key, count=int(sizes[absent].sum()), why=why)
    flags = {flag: constant(flag, bool, column.shape[:1]) for flag in (False, True)}
    mask = Spliced([(flags[flag], 0, size) for flag, size in zip(absent.tolist(), sizes, strict=True)], np.dtype(bool))
    return Slot(key, {"": described(column, absent=mask, zeroed=True)})


def checked_frame(pixels: Array, frame: Field) -> Array:
    if (found := Field.of(pixels[None])) != frame:
        raise InputError(f"it has a frame of {found}, where the camera's first is {frame}")
    return pixels


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file's name to an error, and the way out."""
    try:
        yield
    except (UnsupportedError, NoPictureError):
        raise
    except InputError as error:
        error.args = (f"{path}: {error}{BY_COUNT * isinstance(error, NoFrameError)}{MOVE_AWAY}",)
        raise
