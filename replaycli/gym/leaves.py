"""Copies an observation or an action into flat fields, as its space says."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from replaycli.dtypes import cast_checked
from replaycli.errors import UsageError
from replaycli.schema import NUMERIC_KINDS, Array, Block
from replaycli.spaces import parse_space

TEXT = np.dtype(object)


class Leaves:
    """The fields for one space, whose root is `name`. `rows` is (N,) for N environments, or () for a single one."""

    def __init__(self, name: str, space: Any, rows: tuple[int, ...]) -> None:
        try:
            self.space = parse_space(space)
        except ValueError:
            raise UsageError(
                f"the {name} are of the space {space}, and a recording takes Box, Discrete, MultiDiscrete, "
                "MultiBinary and Text, in any Dict or Tuple; convert them with a wrapper inside the Recorder"
            ) from None
        found = list(_leaves(space, name, ()))
        self.fields = {path: leaf for path, _, leaf in found}
        self._plan = [
            (path, keys, TEXT if isinstance(leaf, spaces.Text) else leaf.dtype, rows + (leaf.shape or ()))
            for path, keys, leaf in found
        ]

    def copied(self, given: Any) -> Block:
        """New arrays of the spaces' types. Raises UsageError where that would do more than round a float."""
        block = {}
        for path, keys, dtype, shape in self._plan:
            value = given
            try:
                for key in keys:
                    value = value[key]
                array = np.array(value, TEXT if dtype is TEXT else None)
                fits = array.dtype == dtype and array.shape == shape and dtype is not TEXT
                block[path] = array if fits else _converted(array, dtype, shape)
            except (LookupError, RuntimeError, TypeError, ValueError) as error:
                kind = "text" if dtype is TEXT else dtype
                raise UsageError(
                    f"by its space, {path} is {kind} of the shape {shape}, which can't hold {value!r:.60}; this step "
                    "was not recorded"
                ) from error
        return block


def _leaves(space: Any, path: str, keys: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...], Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, keys, space
        return
    for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        yield from _leaves(part, f"{path}/{key}", (*keys, key))


def _converted(array: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    # Environments are lax about axes of length 1.
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError("the shape differs")
    if dtype is TEXT:
        fits = all(isinstance(one, str) for one in array.flat)
    elif fits := array.dtype.kind in NUMERIC_KINDS:
        array, lost = cast_checked(array, dtype)
        fits = not lost.any()
    if not fits:
        raise ValueError("the type differs")
    return array.reshape(shape)
