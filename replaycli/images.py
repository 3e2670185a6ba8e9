"""Frames as JPEG or PNG. A JPEG that was just decoded is remembered, so that a copy of its frame keeps its bytes."""

import io
import math
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import deflate
import numpy as np

from replaycli.errors import InputError
from replaycli.padding import lengths_name
from replaycli.schema import Array, Field, root_of

JPEG_MAGIC, PNG_MAGIC = b"\xff\xd8\xff", b"\x89PNG"
FORMATS = ("JPEG", "PNG")
JPEG_QUALITY = 90
LEAST_IMAGE_BYTES = 1024
LEAST_SIDE, MOST_SIDE = 16, 65_500
# A frame with no more colours is a mask or a drawing, which JPEG would spoil and PNG holds in less room.
MOST_FLAT_COLOURS = 32
_EXACT_NAME = re.compile(r"depth|mask|label|(?<![a-z])seg")
# Enough for the blocks that lie between a reader and a writer.
REMEMBERED_BYTES, MOST_REMEMBERED = 1 << 25, 1 << 16


def has_images(fields: Mapping[str, Field]) -> bool:
    """Whether some field's rows are as large as images."""
    return any(field.row_bytes >= LEAST_IMAGE_BYTES for field in fields.values())


def is_picture(frame: Field) -> bool:
    """Whether it is uint8 of (H, W), (H, W, 3) or (3, H, W), with any further axes of length 1."""
    shape = [size for size in frame.shape if size != 1]
    sides = shape if len(shape) != 3 else shape[:2] if shape[2] == 3 else shape[1:] if shape[0] == 3 else []
    fits = len(sides) == 2 and min(sides) >= LEAST_SIDE and max(sides) <= MOST_SIDE
    return fits and frame.dtype == np.uint8 and frame.labels is None


def picture_axes(fields: Mapping[str, Field], least_side: int = LEAST_SIDE) -> dict[str, int]:
    """For each field of pictures, the axis of their height, which that of their width follows."""
    axes, sides = dict[str, int](), dict[str, tuple[int, ...]]()
    for name, field in fields.items():
        pairs = [(axis, pair) for axis, pair in enumerate(pairwise(field.shape)) if min(pair) >= least_side]
        if pairs and field.labels is None and root_of(name) != "actions" and lengths_name(name) not in fields:
            # Many channels may outnumber a square picture's side.
            axes[name], sides[name] = max(pairs, key=lambda one: (one[1][0] == one[1][1], math.prod(one[1])))
    # Beside bytes, or what has the channels of a picture, a matrix is one only if it is as large, as a depth is.
    channels = {name: fields[name].size // math.prod(sides[name]) * (len(fields[name].shape) > 2) for name in axes}
    sure = {sides[name] for name in axes if fields[name].dtype == np.uint8 or channels[name] in (1, 3)}
    return {name: axis for name, axis in axes.items() if sides[name] in sure or not sure}


def is_camera(name: str) -> bool:
    """Whether a field's pictures may be blurred a little, as far as its name tells: not actions, ids or depths."""
    return root_of(name) != "actions" and not _EXACT_NAME.search(name.lower())


def encoded(frame: Array, *, lossy: bool) -> tuple[bytes, bool]:
    """A frame that `is_picture` as a file's bytes, and whether they give exactly that frame."""
    from PIL import Image

    pixels = np.ascontiguousarray(_channels_last(frame))
    original = _originals.find(pixels)
    if original and (original.startswith(JPEG_MAGIC) or not lossy) and np.array_equal(decoded(original), pixels):
        return original, True
    image, file = Image.fromarray(pixels), io.BytesIO()
    if lossy := lossy and image.getcolors(MOST_FLAT_COLOURS) is None:
        image.save(file, "JPEG", quality=JPEG_QUALITY)
    else:
        image.save(file, "PNG", compress_level=3)
    return file.getvalue(), not lossy


def decoded(data: bytes, *, remember: bool = False, formats: tuple[str, ...] = FORMATS) -> Array:
    """A JPEG or PNG file as (H, W) or (H, W, channels). A source should `remember` those that it streams."""
    return _pixels(_opened(data, formats), data, remember)


def size_of(data: bytes) -> tuple[int, int]:
    """The height and width of a JPEG or PNG file, which is not decoded."""
    image = _opened(data)
    return image.height, image.width


def decode_into(frame: Array, data: bytes, *, remember: bool = False) -> None:
    """The reverse of `encoded`. Raises InputError, before decoding, unless the picture has the frame's size."""
    image, target = _opened(data), _channels_last(frame)
    if (image.height, image.width, image.mode) != (*target.shape[:2], "L" if target.ndim == 2 else "RGB"):
        raise InputError(f"a frame is a picture of {image.height}x{image.width} in {image.mode}, unlike its field")
    target[...] = _pixels(image, data, remember)


def _channels_last(frame: Array) -> Array:
    pixels = frame.squeeze()
    return np.moveaxis(pixels, 0, 2) if pixels.ndim == 3 and pixels.shape[2] != 3 else pixels


def _opened(data: bytes, formats: tuple[str, ...] = FORMATS) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        raise InputError("a frame is neither a JPEG nor a PNG file") from None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"a frame can't be decoded: {error}") from error


def _pixels(image: Any, data: bytes, remember: bool) -> Array:
    try:
        pixels = np.asarray(image.convert() if image.mode == "P" else image)
    # Pillow reports a broken PNG as a SyntaxError.
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"a frame can't be decoded: {error}") from error
    if remember:
        _originals.add(pixels, data)
    return pixels


class _Originals:
    """The files that were decoded last, by a checksum of their pixels. So no edit has to pass them on."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._files: OrderedDict[int, bytes] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def add(self, pixels: Array, data: bytes) -> None:
        key = deflate.crc32(pixels.tobytes())
        with self._lock:
            self._size += len(data) - len(self._files.pop(key, b""))
            self._files[key] = data
            while len(self._files) > 1 and (self._size > REMEMBERED_BYTES or len(self._files) > MOST_REMEMBERED):
                self._size -= len(self._files.popitem(last=False)[1])

    def find(self, pixels: Array) -> bytes | None:
        return self._files.get(deflate.crc32(pixels.tobytes())) if self._files else None


_originals = _Originals()
if hasattr(os, "register_at_fork"):
    # Another thread may have held the lock.
    os.register_at_fork(after_in_child=_originals.clear)
