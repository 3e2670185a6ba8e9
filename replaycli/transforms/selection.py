"""Keeps some rows as they are. Ids and steps stay too, so that the gaps can be seen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from replaycli.schema import Block, Field
from replaycli.transforms.marks import Marks
from replaycli.transforms.plan import Plan


@dataclass(frozen=True)
class Selection(Plan):
    kept: Marks

    @classmethod
    def of(cls, fields: Mapping[str, Field], kept: Marks) -> Selection:
        return cls(dict(fields), kept.count, kept)

    def needs(self, start: int, stop: int) -> bool:
        return bool(self.kept.between(start, stop).any())

    def rewrites(self, name: str) -> bool:
        return False

    def within(self, start: int, stop: int) -> Selection:
        rows = sum(int(np.count_nonzero(flags)) for flags in self.kept.pieces(start, stop))
        return Selection(self.fields, rows, self.kept.excerpt(start, stop))

    def apply(self, block: Block, first_row: int) -> Block:
        flags = self.kept.between(first_row, first_row + len(block["terminals"]))
        if flags.all():
            return block
        places = np.flatnonzero(flags)
        return {name: rows.take(places, 0) for name, rows in block.items()}
