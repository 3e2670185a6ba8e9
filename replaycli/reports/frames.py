"""An episode's frames for the page: strips of PNG or JPEG, made smaller and then fewer until they fit."""

import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from replaycli.interrupts import raise_if_interrupted
from replaycli.reports.packing import BASE64_GROWTH, as_base64, packed
from replaycli.schema import Array
from replaycli.stats.episode import Camera, Episode

JPEG_QUALITY = 80
# The longer side. The page shows no more than the first, and below the second, fewer frames say more than smaller ones.
MOST_SIDE, LEAST_SIDE = 640, 128
SHRINKAGE = 0.8
# A strip is frames from top to bottom. They share a file's header, and a browser decodes one between two frames.
STRIP_PIXELS, STRIP_HEIGHT = 1 << 20, 8192
# No block of a JPEG then holds parts of two frames.
JPEG_BLOCK = 16
PROBED_FRAMES = 8
SMALL_BYTES = 100_000


class Form(NamedTuple):
    """How frames are stored: as `png` or `jpeg`, in this size."""

    format: str
    width: int
    height: int

    @property
    def pitch(self) -> int:
        """From the top of one frame in a strip to that of the next."""
        return self.height + (-self.height % JPEG_BLOCK) * (self.format == "jpeg")


def packed_frames(
    episode: Episode, camera: Camera, places: Array, room: float, *, exact: bool, may_thin: bool
) -> dict[str, Any] | None:
    """The frames of these rows in about `room` bytes, or None if that needs thinning, which is not allowed.

    They are lossless if that fits, and is asked for with `exact` or costs little more.
    """
    middle = max((len(places) - PROBED_FRAMES) // 2, 0)
    probe = places[middle : middle + min(PROBED_FRAMES, episode.frame_rows([camera]))]
    frames = episode.frames(camera, probe)

    def size(form: Form) -> float:
        return len(_encoded(_scaled(frames, form), form)) * BASE64_GROWTH * len(places) / len(probe)

    form, *smaller = _lossy_forms(camera)
    needed, lossless = size(form), Form("png", camera.shape[1], camera.shape[0])
    plain = size(lossless) if exact or form[1:] == lossless[1:] else math.inf
    if plain <= (room if exact else min(room, max(2 * needed, SMALL_BYTES))):
        form, needed = lossless, plain
    if needed > room and not may_thin:
        return None
    for other in smaller:
        # Of the smallest, only as many are tried as it takes to keep the first frame and the last.
        if needed * (1 if max(other.width, other.height) >= LEAST_SIDE else 2 / len(places)) <= room:
            break
        form, needed = other, size(other)
    kept = every(math.ceil(needed / max(room, 1)), len(places))
    count = max(min(STRIP_PIXELS // (form.width * form.pitch), STRIP_HEIGHT // form.pitch), 1)
    strips, present = zip(*_strips(episode, camera, places[kept], form, count), strict=True)
    return {
        **form._asdict(),
        "pitch": form.pitch,
        "frames": len(kept),
        "perStrip": count,
        "strips": strips,
        "indices": packed(kept),
        "present": packed(np.concatenate(present)),
    }


def every(step: int, count: int) -> Array:
    """Every `step`th of `count` places, and the last."""
    return np.union1d(np.arange(0, count, max(min(step, count), 1)), [count - 1])


def _lossy_forms(camera: Camera) -> Iterator[Form]:
    """From the largest to the smallest."""
    height, width = camera.shape[:2]
    scale = min(MOST_SIDE / max(height, width), 1)
    while True:
        yield Form("jpeg", max(round(width * scale), 1), max(round(height * scale), 1))
        if (scale := scale * SHRINKAGE) * max(height, width) < JPEG_BLOCK:
            return


def _strips(episode: Episode, camera: Camera, places: Array, form: Form, count: int) -> Iterator[tuple[str, Array]]:
    """Each strip of `count` frames, and flags for those of them that are no fillers."""
    size = episode.frame_rows([camera])
    for start in range(0, len(places), count):
        raise_if_interrupted()
        own = places[start : start + count]
        pieces = [own[first : first + size] for first in range(0, len(own), size)]
        frames = np.concatenate([_scaled(episode.frames(camera, piece), form) for piece in pieces])
        yield as_base64(_encoded(frames, form)), np.concatenate([episode.has_frames(camera, piece) for piece in pieces])


def _scaled(frames: Array, form: Form) -> Array:
    if frames.shape[1:3] == (form.height, form.width):
        return frames
    size, method = (form.width, form.height), Image.HAMMING  # type: ignore[attr-defined]
    return np.stack([np.asarray(Image.fromarray(own).resize(size, method)) for own in frames])


def _encoded(frames: Array, form: Form) -> bytes:
    padding = [(0, 0), (0, form.pitch - form.height), *[(0, 0)] * (frames.ndim - 2)]
    strip, file = Image.fromarray(np.concatenate(np.pad(frames, padding, "edge"))), io.BytesIO()
    strip.save(file, form.format, **({"quality": JPEG_QUALITY, "optimize": True} if form.format == "jpeg" else {}))
    return file.getvalue()
