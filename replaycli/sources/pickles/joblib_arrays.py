"""joblib's arrays. The pickle holds only a description of each, and its data follows between two opcodes."""

from __future__ import annotations

from collections.abc import Callable

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.dtypes import UNKNOWN_DTYPE, PickledDtype, layout_of
from replaycli.sources.pickles.instances import Instance
from replaycli.sources.pickles.opcodes import JOBLIB_MODULE
from replaycli.sources.pickles.screening import Screen
from replaycli.sources.pickles.unsupported import UnsupportedError


def with_array_read(built: object, screen: Screen, read_pickle: Callable[[], object]) -> object:
    """The array that an object describes, taken from the screen's position, or any other object as it is."""
    if not isinstance(built, Instance) or JOBLIB_MODULE not in built.kind:
        return built
    if not built.kind.endswith(".NumpyArrayWrapper"):
        raise UnsupportedError("joblib 0.9 or older wrote it, with its arrays in other files; save it with a newer one")
    description = built.attributes
    dtype = description["dtype"]
    if not isinstance(dtype, PickledDtype) or dtype.resolved.hasobject:
        return read_pickle()
    if dtype.resolved == UNKNOWN_DTYPE:
        raise UnsupportedError("joblib wrote an array whose dtype is not one of numpy's own; save it as float32")
    layout = layout_of(dtype.resolved, description["shape"], description["order"] == "F")
    if description.get("numpy_array_alignment_bytes") is not None:
        screen.take_raw(screen.take_raw(1)[0])
    return PickledArray(layout, screen.take_raw(layout.length))
