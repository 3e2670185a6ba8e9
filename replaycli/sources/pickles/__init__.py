"""Reads pickles and torch files as plain data, without importing or calling anything that they name."""

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import contents_of, stack_arrays
from replaycli.sources.pickles.loading import collector_paused, load_pickle, load_pickles, load_torch
from replaycli.sources.pickles.opcodes import looks_like_pickle
from replaycli.sources.pickles.stand_ins import Instance, Opaque, UnsupportedError, opaque
from replaycli.sources.pickles.torch_files import is_torch_file

__all__ = [
    "Instance",
    "Opaque",
    "PickledArray",
    "UnsupportedError",
    "collector_paused",
    "contents_of",
    "is_torch_file",
    "load_pickle",
    "load_pickles",
    "load_torch",
    "looks_like_pickle",
    "opaque",
    "stack_arrays",
]
