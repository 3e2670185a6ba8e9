"""Decodes a video's frames at given times, through the optional PyAV."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.sources.datasets.lerobot.frames import NoFrameError
from replaycli.sources.files.opened import needed_library

# As a share of the time between frames. A neighbour is never that near, and a rounded timestamp always is.
TOLERANCE = 0.25
# A longer way is skipped by seeking.
MOST_DECODED_SECONDS = 10
# Each thread holds frames of its own, and costs more than a small frame does.
THREADS, THREADED_PIXELS = 2, 1 << 17
DEPTH_FORMAT, DEPTH_LEVELS = "gray12le", 1 << 12


class Video:
    """An open video. With `counted`, frame n is taken to lie at n / fps, whatever time it states."""

    def __init__(self, container: Any, fps: float, *, counted: bool) -> None:
        self._container, self._stream, self._fps, self._counted = container, container.streams.video[0], fps, counted
        is_large = self._stream.height * self._stream.width >= THREADED_PIXELS
        self._stream.thread_type, self._stream.thread_count = "AUTO", THREADS if is_large else 1
        self.tolerance = TOLERANCE / (fps if counted else max(fps, float(self._stream.average_rate or 0)))
        self.count, self.rate = self._stream.frames, float(self._stream.average_rate or fps)
        self.has_sound = bool(container.streams.audio)
        layout = self._stream.format
        is_deep = len(layout.components) == 1 and layout.components[0].bits > 8
        self.format = layout.name if is_deep else "rgb24"
        shape = (self._stream.height, self._stream.width, 1 if is_deep else 3)
        self.frame = Field(np.dtype(np.uint16 if is_deep else np.uint8), shape)
        self._frames, self._time, self._current = self._timed(), -np.inf, None
        # One for all frames, since each would otherwise set up its own.
        self._reformatter = needed_library("av", "Videos").video.reformatter.VideoReformatter()

    def at(self, time: float) -> Array:
        """The frame at this many seconds. Rising times decode each frame once."""
        is_behind, is_far = time < self._time - self.tolerance, time > max(self._time, 0) + MOST_DECODED_SECONDS
        if np.isfinite(time) and (is_behind or (is_far and not self._counted)):
            self._seek(0 if self._counted else time)
        before = self._time
        while self._time < time - self.tolerance:
            before, (self._time, self._current) = self._time, next(self._frames, (np.inf, None))
        if self._current is None or not abs(self._time - time) <= self.tolerance:
            nearest = min(before, self._time, key=lambda one: abs(one - time))
            hint = f", and the nearest is at {nearest:.4f} s" if np.isfinite(nearest) else ""
            raise NoFrameError(f"it has no frame at {time:.4f} s{hint}")
        frame = self._reformatter.reformat(self._current, format=self.format)
        if self.format == DEPTH_FORMAT:  # which PyAV 14 can't make an array of
            return np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1, 1)[:, : frame.width]
        pixels: Array = frame.to_ndarray()
        return pixels.reshape(*pixels.shape[:2], -1)

    def close(self) -> None:
        """The generator refers back to this, so the decoder and its threads would wait for the garbage collector."""
        self._frames.close()

    def _seek(self, time: float) -> None:
        """To a key frame before `time`. Those in an open group of pictures may be shown after the time asked for."""
        for early in (time - 1, time - MOST_DECODED_SECONDS, 0):
            self._container.seek(int(max(early, 0) / self._stream.time_base), stream=self._stream)
            self._frames = self._timed()
            self._time, self._current = next(self._frames, (np.inf, None))
            if self._time <= time + self.tolerance:
                return

    def _timed(self) -> Generator[tuple[float, Any], None, None]:
        for number, frame in enumerate(self._container.decode(self._stream)):
            if frame.is_corrupt:
                raise InputError(f"its frame at {frame.time:.4f} s is damaged")
            if self._counted or frame.time is not None:
                yield number / self._fps if self._counted else frame.time, frame


@contextmanager
def open_video(path: Path, fps: float, *, counted: bool = False) -> Iterator[Video]:
    """Raises InputError, also from the body, if it can't be decoded."""
    av = needed_library("av", "Videos")
    try:
        # Other containers, such as playlists, can name further files and addresses to open.
        with path.open("rb") as file, av.open(file, options={"format_whitelist": "mov,matroska,avi"}) as container:
            if not container.streams.video or getattr(container.streams.video[0], "format", None) is None:
                raise InputError("it holds no pictures that can be decoded")
            with closing(Video(container, fps, counted=counted)) as video:
                yield video
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"it is truncated or damaged: {error.strerror}") from error
