"""Fits one input's rows into a merged file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from replaycli.schema import Array, Block, Field
from replaycli.store.joining import SOURCE_IDS, known_flags
from replaycli.transforms.companions import filler_rows
from replaycli.transforms.plan import Plan
from replaycli.transforms.selection import Selection


@dataclass(frozen=True)
class Joining(Plan):
    share: Selection | None
    """The rows to take, if not all."""
    id_shift: int
    first_source: int
    fillers: Mapping[str, float]
    """The value of each field that the input may lack."""
    stand_ins: tuple[tuple[range, float], ...] = ()
    """Source ids whose rows an earlier merge gave a priority, with that priority."""

    def needs(self, start: int, stop: int) -> bool:
        return self.share is None or self.share.needs(start, stop)

    def apply(self, block: Block, first_row: int) -> Block:
        if self.share is not None:
            block = self.share.apply(block, first_row)
        rows = len(block["terminals"])
        result: dict[str, Any] = {
            name: _fitted(block[name], field)
            if name in block
            else np.full((rows, *field.shape), self.fillers[name], field.dtype)
            for name, field in self.fields.items()
        }
        for flag, name in self._flags_of_floats.items():
            if flag not in block:
                result[flag] = ~np.isnan(result[name]).reshape(rows, self.fields[name].size).all(axis=1)
            elif name in block and block[name].dtype.kind != "f":
                result[name][filler_rows(block[name], block[flag])] = np.nan
        if self.stand_ins and rows:
            stale = self._has_stand_in(block[SOURCE_IDS].astype(np.int64), block["priorities"])
            result["priorities"] = np.where(stale, self.fillers["priorities"], block["priorities"])
        result["episode_ids"] = result["episode_ids"] + self.id_shift
        result[SOURCE_IDS] = result[SOURCE_IDS] + np.int32(self.first_source)
        return result

    @cached_property
    def _flags_of_floats(self) -> dict[str, str]:
        """Where one input has integers with a flag and another has floats with NaN, the output has both signs."""
        flags = known_flags(self.fields).items()
        return {flag: name for flag, name in flags if flag != "next_known" and self.fields[name].dtype.kind == "f"}

    def _has_stand_in(self, ids: Array, priorities: Array) -> Array:
        """A priority that has changed since it was filled in is a real one."""
        found, low, high = np.zeros(len(ids), bool), ids.min(), ids.max()
        for run, priority in self.stand_ins:
            if run.start <= high and low < run.stop:
                inside = (ids >= run.start) & (ids < run.stop) & ((ids - run.start) % run.step == 0)
                found |= inside & (priorities == priority)
        return found


def _fitted(rows: Array, field: Field) -> Array:
    rows = rows.astype(field.dtype, copy=False)
    return rows if rows.shape[1:] == field.shape else rows.reshape(len(rows), *field.shape)
