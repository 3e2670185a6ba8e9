"""Reads pickles and torch files as plain data, without importing or calling anything that they name.

`loader` is the way in. Bytes pass through `screen` and `rewriter` to `unpickler`, within a `budget`. Names resolve to
checked constructors or to `stand_ins`, which `contents` unpacks afterwards.
"""

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import contents_of, stack_arrays
from replaycli.sources.pickles.loader import collector_paused, load_pickle
from replaycli.sources.pickles.stand_ins import Instance, UnsupportedError

__all__ = [
    "Instance",
    "PickledArray",
    "UnsupportedError",
    "collector_paused",
    "contents_of",
    "load_pickle",
    "stack_arrays",
]
