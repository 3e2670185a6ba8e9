"""Rows as flat tables, with one number a cell."""

from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from replaycli.schema import Block


class _LazyPandas:
    """Imports pandas on first use, which takes longer than most commands. Annotations can still be resolved."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module("pandas"), name)


if TYPE_CHECKING:
    import pandas as pd
else:
    pd = _LazyPandas()

__all__ = ["flat_columns", "pd"]


def flat_columns(block: Block) -> Block:
    """A column for each value in a row, named as an expression would index it: `observations[0]`, `pose[1][2]`."""
    return {
        name + "".join(f"[{place}]" for place in index): rows[(slice(None), *index)]
        for name, rows in block.items()
        for index in np.ndindex(rows.shape[1:])
    }
