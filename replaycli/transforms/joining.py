"""Fits one input's rows into a merged file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from replaycli.schema import Block
from replaycli.transforms.plan import Plan
from replaycli.transforms.selection import Selection

SOURCE_IDS = "source_ids"


@dataclass(frozen=True)
class Joining(Plan):
    share: Selection | None
    """The rows to take, if not all."""
    id_shift: int
    first_source: int
    fillers: Mapping[str, float]
    """The value of each field that the input may lack."""

    def needs(self, start: int, stop: int) -> bool:
        return self.share is None or self.share.needs(start, stop)

    def apply(self, block: Block, first_row: int) -> Block:
        if self.share is not None:
            block = self.share.apply(block, first_row)
        rows = len(block["terminals"])
        result = {
            name: block[name].astype(field.dtype, copy=False)
            if name in block
            else np.full(rows, self.fillers[name], field.dtype)
            for name, field in self.fields.items()
        }
        result["episode_ids"] = result["episode_ids"] + self.id_shift
        result[SOURCE_IDS] = result[SOURCE_IDS] + np.int32(self.first_source)
        return result
