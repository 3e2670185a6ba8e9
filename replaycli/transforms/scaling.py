"""Shifts and scales each dimension of some fields."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block
from replaycli.transforms.companions import known_rows
from replaycli.transforms.plan import Counts, Plan

FAR = 10_000
"""In standard deviations. No value is this far from a mean that it is part of, short of 10**8 rows."""


class Scale(NamedTuple):
    """A value becomes (value - mean) / std. Both have the shape of one row."""

    mean: Array
    std: Array


@dataclass(frozen=True)
class Scaling(Plan):
    scales: Mapping[str, Scale]

    def rewrites(self, name: str) -> bool:
        return name in self.scales

    def apply(self, block: Block, first_row: int) -> Block:
        return self.apply_counting(block, first_row, Counter())

    def apply_counting(self, block: Block, first_row: int, counts: Counts) -> Block:
        result = dict(block)
        for name, (mean, std) in self.scales.items():
            values = block[name].astype(np.float64)
            with np.errstate(over="ignore", invalid="ignore"):
                values -= mean
                values /= std
                result[name] = values.astype(self.fields[name].dtype, copy=False)
            if not -FAR <= values.min() <= values.max() <= FAR:
                finite = np.isfinite(block[name])
                _check_overflow(name, finite & ~np.isfinite(result[name]), values, result[name].dtype, first_row)
                far = (finite & (np.abs(values) > FAR) & (std != 1)).reshape(len(values), -1).any(axis=1)
                counts["far", name] += int(np.count_nonzero(far & known_rows(name, block, self.fields)))
        return result

    def report(self, counts: Counts, reporter: Reporter) -> None:
        for name in self.scales:
            if rows := counts["far", name]:
                reporter.warn(
                    f"{name} is more than {FAR:,} standard deviations from the mean in {counted(rows, 'row')}; "
                    "a dimension barely varies in the values that the statistics come from"
                )


def _check_overflow(name: str, lost: Array, exact: Array, dtype: np.dtype[np.generic], first_row: int) -> None:
    if not lost.any():
        return
    place = tuple(np.argwhere(lost)[0])
    spelled = name if name.isidentifier() else f"`{name}`"
    widening = shlex.quote(f"{spelled} = float{16 * dtype.itemsize}({spelled})")
    raise InputError(
        f"{name} would be {exact[place]:g} in row {first_row + place[0]}, which its {dtype} can't hold"
        + (f"; widen it first with replaycli set FILE {widening}" if dtype.itemsize < 8 else "")
    )
