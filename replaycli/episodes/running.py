"""Running sums, products and extremes that start anew with each episode, without a Python loop over the rows."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from replaycli.schema import Array

Join: TypeAlias = Callable[[Array, Array, Array | int], Array]
"""Takes what has run up to some row, what has run since, and over how many rows that was. Must be associative."""


def running(values: Array, links: Array, join: Join, span: int = 1) -> Array:
    """Each row joined with all before it, back to one whose link is false. `links` broadcasts against `values`.

    Rows are joined in pairs, and the pairs likewise. That takes twice the work of a loop, rounds less, and never
    divides by a power of a discount, which would vanish in a long episode.
    """
    if len(values) < 2:
        return values
    found, odd, even = np.empty_like(values), values[1::2], values[2::2]
    pairs = np.where(links[1::2], join(values[:-1:2], odd, span), odd)
    found[0], found[1::2] = values[0], running(pairs, links[1::2] & links[:-1:2], join, 2 * span)
    found[2::2] = np.where(links[2::2], join(found[1:-1:2], even, span), even)
    return found
