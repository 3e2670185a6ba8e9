"""Reads pickles and torch files as plain data, without importing or calling anything that they name."""

from replaycli.sources.pickles.arrays import PickledArray, stack_arrays
from replaycli.sources.pickles.instances import Instance
from replaycli.sources.pickles.loading import collector_paused, load_pickle, load_pickles, load_torch
from replaycli.sources.pickles.opcodes import looks_like_pickle
from replaycli.sources.pickles.torch_files import is_torch_file

__all__ = [
    "Instance",
    "PickledArray",
    "collector_paused",
    "is_torch_file",
    "load_pickle",
    "load_pickles",
    "load_torch",
    "looks_like_pickle",
    "stack_arrays",
]
