"""Shifts and scales each dimension of some fields."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replaycli.schema import Array, Block
from replaycli.transforms.plan import Plan


class Scale(NamedTuple):
    """A value becomes (value - mean) / std. Both have the shape of one row."""

    mean: Array
    std: Array


@dataclass(frozen=True)
class Scaling(Plan):
    scales: Mapping[str, Scale]

    def apply(self, block: Block, first_row: int) -> Block:
        result = dict(block)
        for name, (mean, std) in self.scales.items():
            values = block[name].astype(np.float64)
            with np.errstate(over="ignore", invalid="ignore"):
                values -= mean
                values /= std
                result[name] = values.astype(self.fields[name].dtype, copy=False)
        return result
