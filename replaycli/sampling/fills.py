"""What a window's padding holds."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from replaycli.dtypes import cast_checked
from replaycli.errors import UsageError
from replaycli.schema import Array, Block, Field
from replaycli.store.buffer import Buffer, field_names

Fills: TypeAlias = dict[str, Array | int]


def checked_fill(fill: object) -> bool:
    """Whether the option names any field."""
    if not isinstance(fill, Mapping | None):
        raise UsageError(f"fill takes a value for each field, such as {{'actions': -10}}, not {fill!r}")
    return bool(fill)


def fills_of(
    fill: Mapping[str, ArrayLike] | None, buffer: Buffer, names: Collection[str], *, zeros: bool = True
) -> Fills:
    """The value for each of a batch's `names`: as `fill` says, and otherwise zero, or without `zeros`, none."""
    fills: Fills = dict.fromkeys(names if zeros else (), 0)
    for key, given in (fill or {}).items():
        is_discount = key == "discounts" and key in names
        for name in [key] if is_discount else field_names(buffer, [key]):
            field = Field(np.dtype(float), ()) if is_discount else buffer.fields[name]
            try:
                value = np.broadcast_to(given, field.shape)
                fills[name], lost = cast_checked(value, field.dtype)
                fits = value.dtype.kind in "biuf" and not lost.any()
            except (TypeError, ValueError, OverflowError):
                fits = False
            if not fits:
                hint = "; give a code" if field.labels is not None else ""
                raise UsageError(f"{name} can't be filled with {given!r}: it is {field}{hint}")
    return fills


def pad(batch: Block, mask: Array, fills: Fills) -> Block:
    """The batch with its `mask`, and filled where that is false."""
    filler = np.nonzero(~mask)
    for name in fills.keys() & batch.keys():
        batch[name][filler] = fills[name]
    return batch | {"mask": mask}
