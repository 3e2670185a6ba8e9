"""Arrays that their libraries keep in a form of their own: `array.array`, stacks of frames, and sparse arrays."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.dtypes import common_dtype
from replaycli.sources.pickles.arrays import ComputedArray, PickledArray
from replaycli.sources.pickles.dtypes import checked_shape, layout_of
from replaycli.sources.pickles.stand_ins import Instance, Opaque, UnsupportedError, opaque

# By the number that the array module gives each. The later numbers are encodings of text.
_MACHINE_FORMATS = dict(
    enumerate(
        ["u1", "i1", *(order + code for code in ("u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8") for order in "<>")]
    )
)
_TYPE_CODES = {code: code for code in "bBhHiIqQfd"} | {"l": "q", "L": "Q"}
# These join their frames along an axis that only their code gives.
_FRAME_AXES = {"baselines": -1, "stable_baselines": -1, "ptan": 0}


def standard_array(array: Instance) -> PickledArray | Opaque:
    code, data = array.args[-2:]
    if isinstance(code, int) and code in _MACHINE_FORMATS:
        dtype = np.dtype(_MACHINE_FORMATS[code])
    elif isinstance(code, str) and code in _TYPE_CODES and isinstance(data, list):  # before protocol 3
        dtype = np.dtype(_TYPE_CODES[code])
        data = np.fromiter(data, dtype).tobytes()
    else:
        return opaque("text array.array")
    return PickledArray(layout_of(dtype, (len(data) // dtype.itemsize,), False), data)


def stacked_frames(stack: Instance) -> Any:
    """What `numpy.asarray` gives of a LazyFrames, as far as the file shows it."""
    members = {name.lstrip("_"): value for name, value in stack.attributes.items()}
    if members.get("out") is not None:
        return members["out"]
    frames = list(members["frames"])
    if members.get("lz4_compress"):
        # gym's older releases have the shape of one frame as `shape`.
        layout = members["dtype"].layout(members.get("frame_shape", members["shape"]))
        frames = [
            ComputedArray(layout.dtype, layout.shape, len(frame), partial(_unpacked, frame, layout)) for frame in frames
        ]
    shape = list(frames[0].shape)
    if len({frame.shape for frame in frames}) > 1:
        raise ValueError("its frames differ in shape")
    axis = None if "lz4_compress" in members else members.get("stack_axis", _frame_axis(stack, shape))
    if axis is None:
        shape.insert(0, len(frames))
    else:
        shape[axis] *= len(frames)
    dtype, rounds = common_dtype(
        {frame.dtype for frame in frames}, lambda dtype: (one.to_array() for one in frames if one.dtype == dtype)
    )
    if rounds:
        raise ValueError("no dtype holds the values of all its frames")
    return ComputedArray(dtype, tuple(shape), frames[0].layout.length, partial(_joined, frames, axis, dtype))


def _frame_axis(stack: Instance, shape: list[int]) -> int | None:
    """Copies of the class join along their frames' one channel. Where that is unclear, a new axis loses nothing."""
    channels = [axis for axis in (0, -1) if len(shape) > 1 and shape[axis] == 1]
    return _FRAME_AXES.get(stack.library, channels[0] if len(channels) == 1 else None)


def _joined(frames: list[PickledArray], axis: int | None, dtype: np.dtype[Any]) -> NDArray[Any]:
    arrays = [frame.to_array().astype(dtype, copy=False) for frame in frames]
    return np.array(arrays) if axis is None else np.concatenate(arrays, axis)


def _unpacked(frame: bytes, layout: Any) -> NDArray[Any]:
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


def sparse_tensor(tensor: Instance) -> PickledArray | Opaque:
    layout, parts = tensor.args
    form = layout.args[0].removeprefix("torch.sparse_")
    if form == "coo":
        indices, values, size = parts[:3]
        return _dense(tuple(indices.to_array()), values, size.args[0])
    starts, indices, values, size = parts
    if form not in ("csr", "csc") or len(starts.shape) > 1:
        return opaque(f"sparse tensor in {form} blocks or batches")
    return _dense(_coordinates(form, starts, indices), values, size.args[0])


def sparse_matrix(matrix: Instance) -> PickledArray | Opaque:
    members, form = matrix.attributes, matrix.name[:3]
    if form == "coo":
        places = tuple(part.to_array() for part in members.get("coords") or (members["row"], members["col"]))
    elif form in ("csr", "csc"):
        places = _coordinates(form, members["indptr"], members["indices"])[-len(members["_shape"]) :]
    else:
        return opaque(matrix.kind)
    return _dense(places, members["data"], members["_shape"])


def _coordinates(form: str, starts: PickledArray, indices: PickledArray) -> tuple[NDArray[Any], ...]:
    counts = np.diff(starts.to_array())
    if counts.sum(dtype=float) != math.prod(indices.shape):
        raise ValueError("its rows do not fit its values")
    lines = np.repeat(np.arange(len(counts)), counts)
    return (lines, indices.to_array()) if form == "csr" else (indices.to_array(), lines)


def _dense(places: tuple[NDArray[Any], ...], values: PickledArray, shape: object) -> PickledArray:
    def filled() -> NDArray[Any]:
        dense = np.zeros(checked_shape(shape), values.dtype)
        if any((axis < 0).any() for axis in places):
            raise ValueError("it has a negative index")
        np.add.at(dense, places, values.to_array())  # values with one place add up
        return dense

    return ComputedArray(values.dtype, shape, values.layout.length, filled)
