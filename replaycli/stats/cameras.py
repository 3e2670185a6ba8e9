"""Finds the fields that hold pictures, and turns their rows into plain grey or colour frames of bytes."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from replaycli.expressions.spelling import expression_for, name_index
from replaycli.images import is_camera, picture_axes
from replaycli.padding import lengths_name
from replaycli.parts import agents_in
from replaycli.reporting import Reporter
from replaycli.schema import Array, Field, is_next, next_partners
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.frames.stacks import CHANNELS, SAMPLED_ROWS, find_pools

# With such a name, or in bytes with channels, a picture may be tiny, or of another size than the rest.
_PICTURE_NAME = re.compile(r"image|img|pixel|rgb|camera|frame|depth|(?<![a-z])seg")
LEAST_NAMED_SIDE, LEAST_BYTES_SIDE = 2, 4
# Values that never get above this are ids or distances, and would be all black on a scale to 255.
DIM = 32


@dataclass(frozen=True)
class Camera:
    """One picture in each row of a field. Its frames are `shape`: (height, width), or (height, width, 3)."""

    field: str
    label: str
    """Such as `obs/wrist`."""
    shape: tuple[int, ...]
    axis: int
    """That of the height in a row, or in an agent's part of it."""
    agent: int | None = None
    first_plane: int = 0
    """Where the frame starts among all the channels of all the frames in a stack."""

    def pixels(self, rows: Array) -> Array:
        """(N, *shape) values in their own dtype, from the field's rows."""
        planes = _planes(rows if self.agent is None else rows[:, self.agent], self.axis)[..., self.first_plane :]
        return planes[..., 0] if len(self.shape) == 2 else planes[..., :CHANNELS]


def picture_fields(buffer: Buffer) -> dict[str, int]:
    """For each field of pictures, `next_` partners too, the axis of their height."""
    agents = len(agents_in(buffer.card))
    # A vector for each of many agents is no picture.
    fields = {name: own for name, own in buffer.fields.items() if len(own.shape) != 2 or own.shape[0] != agents}
    axes = picture_axes(fields)
    for name, field in fields.items():
        is_named = _PICTURE_NAME.search(name.lower()) and not field.names
        if name not in axes and (is_named or (field.dtype == np.uint8 and len(field.shape) > 2)):
            own = {one: fields[one] for one in (name, lengths_name(name)) if one in fields}
            axes |= picture_axes(own, LEAST_NAMED_SIDE if is_named else LEAST_BYTES_SIDE)
    return {name: axes[name] for name in fields if name in axes}


def cameras_of(buffer: Buffer, reporter: Reporter, fields: Iterable[str] | None = None) -> list[Camera]:
    """Those among some fields, by default all but the `next_` ones. The first rows show which are stacks."""
    axes, agents = picture_fields(buffer), agents_in(buffer.card)
    names = [name for name in axes if not is_next(name)] if fields is None else [one for one in fields if one in axes]
    return [camera for name in names for camera in _cameras_in(buffer, name, axes[name], agents, reporter)]


def _cameras_in(buffer: Buffer, name: str, axis: int, agents: tuple[str, ...], reporter: Reporter) -> Iterator[Camera]:
    field, label = buffer.fields[name], expression_for(name, buffer.fields)
    pair = [name, *filter(None, [next_partners(buffer.fields).get(name)])]
    rows = list(buffer.read(0, min(SAMPLED_ROWS, max(block_rows([field]), 2)), fields=pair).values())
    is_joint = axis > 0 and field.shape[0] == len(agents) and not set(agents) & set(name.split("/"))
    if is_joint:
        rows, axis = [own[:, 0] for own in rows], axis - 1
    first, channels, guess = _newest_frame(rows, axis)
    if field.dtype != np.uint8 and len(field.shape) == 2 and not _PICTURE_NAME.search(name.lower()):
        guess = f"a picture; --field '{label}[0]' draws its first line as numbers"
    if guess:
        reporter.note(f"guess: {label}, of shape {field.shape}, is {guess}")
    shape = rows[0].shape[axis + 1 : axis + 3] + (CHANNELS,) * (channels == CHANNELS)
    camera = Camera(name, label, shape, axis, first_plane=first)
    if not is_joint:
        yield camera
    for place, agent in enumerate(agents if is_joint else ()):
        yield replace(camera, label=label + name_index(agent), agent=place)


def _planes(rows: Array, axis: int) -> Array:
    """(N, height, width, planes), with each frame's channels side by side."""
    moved = np.moveaxis(rows, (axis + 1, axis + 2), (1, 2))
    others = [size for size in moved.shape[3:] if size != 1]
    moved = moved.reshape(*moved.shape[:3], *others)
    if len(others) == 2 and others[0] == CHANNELS != others[1] and axis == 0:
        moved = moved.swapaxes(3, 4)
    return moved.reshape(*moved.shape[:3], math.prod(others))


def _newest_frame(rows: list[Array], axis: int) -> tuple[int, int, str | None]:
    """Its first plane, its channels, and what of that is a guess. `rows` are a field's, and then any partner's."""
    planes = [_planes(own, axis) for own in rows]
    total = planes[0].shape[-1]
    named = dict(zip(("observations", "next_observations"), planes, strict=False))
    fields: Mapping[str, Field] = {name: Field.of(own) for name, own in named.items()}
    count = next((pool.count for pool in find_pools(fields, named) if pool.axis), 1)
    before, after = planes if len(planes) == 2 else (planes[0][:-1], planes[0][1:])
    for step in dict.fromkeys([total // count, 1, CHANNELS]):
        if step < total and not total % step:
            still = _distance(before, after)
            onward = _distance(before[..., step:], after[..., :-step])
            backward = _distance(before[..., :-step], after[..., step:])
            # Only the store's own test allows for noise. Otherwise the frames must recur exactly.
            if min(onward, backward) < still / 2 and (step == total // count or not min(onward, backward)):
                return total - step if onward <= backward else 0, CHANNELS if step >= CHANNELS else 1, None
    if total in (1, CHANNELS):
        return 0, total, None
    alpha = planes[0][..., -1]
    if total == CHANNELS + 1 and alpha.size and alpha.min() == alpha.max() > 0:
        return 0, CHANNELS, "a colour picture with an alpha channel"
    channels = 1 if total % CHANNELS else CHANNELS
    kind = "grey" if channels == 1 else "colour"
    return total - channels, channels, f"a stack of {total // channels} {kind} frames, of which the last is shown"


def _distance(one: Array, other: Array) -> float:
    with np.errstate(all="ignore"):
        squares = (np.square(np.subtract(*pair, dtype=np.float32)) for pair in zip(one, other, strict=True))
        return sum(float(np.nan_to_num(own, posinf=0).mean()) for own in squares)


def value_scale(camera: Camera, frames: Iterable[Array], reporter: Reporter) -> tuple[float, float]:
    """The values that are black and white, from blocks of `Camera.pixels`. Of usual bytes, only the first is read."""
    low, high, is_photo, is_float = math.inf, -math.inf, is_camera(camera.field), False
    for block in frames:
        is_float = block.dtype.kind == "f"
        if (finite := block[np.isfinite(block)] if is_float else block).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        if block.dtype == np.uint8 and high > DIM:
            return 0, 255
    if low > high or low == high == 0:
        return 0, 1
    if is_photo and low >= 0 and DIM < high <= 255:
        low, high = 0, 255
    elif is_photo and is_float and low >= -1 and high <= 1:
        low, high = -(low < 0), 1
    elif low == high:
        low, high = min(low, 0), max(high, 0)
    reporter.note(f"guess: {camera.label} runs from {low:g} for black to {high:g} for white")
    return low, high


def as_bytes(pixels: Array, scale: tuple[float, float]) -> Array:
    """uint8 frames on a `value_scale`. NaN is black, and infinities are its ends."""
    if pixels.dtype == np.uint8 and scale == (0, 255):
        return np.ascontiguousarray(pixels)
    low, high = scale
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((pixels.astype(np.float64) - low) / (high - low))
    return np.ascontiguousarray(np.rint(255 * shares.clip(0, 1)), np.uint8)
