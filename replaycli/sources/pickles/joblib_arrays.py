"""joblib pickles only the description of an array. The data follows it between two opcodes."""

from collections.abc import Callable
from typing import Any

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.dtypes import UNKNOWN_DTYPE, PickledDtype, layout_of
from replaycli.sources.pickles.opcodes import JOBLIB_MODULE
from replaycli.sources.pickles.stand_ins import Instance, UnsupportedError


def joblib_array(built: object, take: Callable[[int], Any], take_pickle: Callable[[], object]) -> object:
    """The array, if what was just `built` describes one, and else that. `take` gives the bytes that follow."""
    if not isinstance(built, Instance) or JOBLIB_MODULE not in built.kind:
        return built
    if not built.kind.endswith(".NumpyArrayWrapper"):
        raise UnsupportedError("joblib 0.9 or older wrote it, with its arrays in other files; save it with a newer one")
    description = built.attributes
    dtype = description["dtype"]
    if not isinstance(dtype, PickledDtype) or dtype.resolved.hasobject:
        return take_pickle()
    if dtype.resolved == UNKNOWN_DTYPE:
        raise UnsupportedError("joblib wrote an array whose dtype is not one of numpy's own; save it as float32")
    layout = layout_of(dtype.resolved, description["shape"], description["order"] == "F")
    if description.get("numpy_array_alignment_bytes") is not None:
        take(take(1)[0])
    return PickledArray(layout, take(layout.length))
