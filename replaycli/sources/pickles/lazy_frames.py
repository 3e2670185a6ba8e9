"""Reads LazyFrames: a stack of frames that keeps each by reference, so that neighbouring states share them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.dtypes import common_dtype
from replaycli.sources.pickles.arrays import ComputedArray, PickledArray
from replaycli.sources.pickles.stand_ins import Instance, UnsupportedError

# These libraries' LazyFrames join their frames along an axis that only their code gives.
_FRAME_AXES = {"baselines": -1, "stable_baselines": -1, "ptan": 0}


def members_of_stack(stack: Instance) -> dict[str, Any]:
    return {name.lstrip("_"): value for name, value in stack.attributes.items()}


def frame_stack(stack: Instance) -> Any:
    """What `numpy.asarray` gives of a LazyFrames, as far as the file shows it."""
    members = members_of_stack(stack)
    if members.get("out") is not None:
        return members["out"]
    frames = list(members["frames"])
    if members.get("lz4_compress"):
        # gym's older releases have the shape of one frame as `shape`.
        layout = members["dtype"].layout(members.get("frame_shape", members["shape"]))
        frames = [
            ComputedArray(layout.dtype, layout.shape, len(frame), partial(_decompress_frame, frame, layout))
            for frame in frames
        ]
    shape = list(frames[0].shape)
    if len({frame.shape for frame in frames}) > 1:
        raise ValueError("its frames differ in shape")
    if (axis := frame_axis(stack, shape)) is None:
        shape.insert(0, len(frames))
    else:
        shape[axis] *= len(frames)
    dtype, rounds = common_dtype(
        {frame.dtype for frame in frames}, lambda dtype: (one.to_array() for one in frames if one.dtype == dtype)
    )
    if rounds:
        raise ValueError("no dtype holds the values of all its frames")
    return ComputedArray(dtype, tuple(shape), frames[0].layout.length, partial(_join_frames, frames, axis, dtype))


def frame_axis(stack: Instance, shape: Sequence[int]) -> Any:
    """The axis along which frames of this shape are joined, or None for a new one."""
    # Copies of the class join along their frames' one channel. Where that is unclear, a new axis loses nothing.
    channels, members = [axis for axis in (0, -1) if len(shape) > 1 and shape[axis] == 1], members_of_stack(stack)
    usual = _FRAME_AXES.get(stack.library, channels[0] if len(channels) == 1 else None)
    return None if "lz4_compress" in members else members.get("stack_axis", usual)


def joined_frames(frames: list[NDArray[Any]], axis: int | None) -> NDArray[Any]:
    """Stacks from their first frames, their second and so on. All arrays have an axis for the stacks in front."""
    return np.stack(frames, 1) if axis is None else np.concatenate(frames, axis + (axis >= 0))


def _join_frames(frames: list[PickledArray], axis: int | None, dtype: np.dtype[Any]) -> NDArray[Any]:
    stacks = joined_frames([frame.to_array().astype(dtype, copy=False)[None] for frame in frames], axis)
    return stacks.reshape(stacks.shape[1:])


def _decompress_frame(frame: bytes, layout: Any) -> NDArray[Any]:
    try:
        import lz4.block
    except ImportError:
        raise UnsupportedError("its LazyFrames are compressed with lz4; install that with: pip install lz4") from None
    try:
        # The first four bytes declare a size, which is not trusted.
        data = lz4.block.decompress(frame[4:], uncompressed_size=layout.length)
    except lz4.block.LZ4BlockError as error:
        raise ValueError("a compressed frame is corrupt") from error
    return PickledArray(layout, data).to_array()
