"""Which row follows which, by format 1's ids, steps and flags, and whether two states are the same.

A function of pairs takes N consecutive rows and gives N - 1 flags: entry i is about rows i and i + 1.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaycli.schema import Array, Block, known_name, members


def episode_starts(ids: Array, previous_id: int | None = None) -> Array:
    """(N,) flags for the rows that start an episode or a fragment. `previous_id` is that of the row before them."""
    starts = np.empty(len(ids), bool)
    starts[:1] = previous_id is None or ids[:1] != previous_id
    starts[1:] = ids[1:] != ids[:-1]
    return starts


def ended(block: Block) -> Array:
    """(N,) flags for the rows that are a terminal or a timeout."""
    flags: Array = block["terminals"] | block["timeouts"]
    return flags


def usable_next(block: Block) -> Array:
    """(N,) flags for the rows whose next observation is known, or follows a terminal and so is never learnt from."""
    usable: Array = block["next_known"] | block["terminals"]
    return usable


def same_episode(block: Block) -> Array:
    """The pairs that have one id. There may be a gap between them."""
    return ~episode_starts(block["episode_ids"])[1:]


def next_episode(block: Block) -> Array:
    """The pairs whose second row is in the episode that directly followed that of the first."""
    ids = block["episode_ids"]
    succeeds: Array = ids[1:] == ids[:-1] + 1
    return succeeds


def next_step(block: Block) -> Array:
    """The pairs that are consecutive steps of one episode, whatever their flags say."""
    steps = block["episode_steps"]
    consecutive: Array = same_episode(block) & (steps[1:] == steps[:-1] + 1)
    return consecutive


def out_of_order(block: Block) -> Array:
    """The pairs that break format 1's order: the id falls, or it stays and the step does not rise."""
    ids, steps = block["episode_ids"], block["episode_steps"]
    backwards: Array = (ids[1:] < ids[:-1]) | (same_episode(block) & (steps[1:] <= steps[:-1]))
    return backwards


def continues(block: Block) -> Array:
    """The pairs that a learner may join: consecutive steps, of which the first is no terminal or timeout."""
    joined: Array = next_step(block) & ~ended(block)[:-1]
    return joined


def states_chain(block: Block, pairs: Array | None = None) -> Array:
    """The pairs whose first row's next observation is the second's observation. `pairs` picks some by number."""
    first, second = (slice(-1), slice(1, None)) if pairs is None else (pairs, pairs + 1)
    parts = [
        same_states(block[f"next_{name}"][first], block[name][second]) | comes_or_goes(name, block, first, second)
        for name in members("observations", block)
    ]
    return np.asarray(np.logical_and.reduce(parts))


def comes_or_goes(name: str, block: Block, first: Array | slice, second: Array | slice) -> Array | bool:
    """The pairs of rows in which an agent lacks this state, as the first one's next or as the second one's own."""
    found: Array | bool = False
    for flag, rows in ((known_name(f"next_{name}"), first), (known_name(name), second)):
        if "/" in name and flag in block and block[flag].dtype == bool and block[flag].ndim == 1:
            found = found | ~block[flag][rows]
    return found


def with_previous_row(blocks: Iterable[Block]) -> Iterator[Block]:
    """Each block, with the last row of the block before it in front, so that every pair is in exactly one."""
    last: Block = {}
    for block in blocks:
        yield {name: np.concatenate([last[name], rows]) for name, rows in block.items()} if last else block
        last = {name: rows[-1:] for name, rows in block.items()}


def equal_rows(left: Array, right: Array) -> Array:
    """(N,) flags for the rows of two (N, ...) arrays that hold exactly the same values. NaN equals NaN."""
    equal = left == right
    # The passes for NaN take most of the time, so they are made only where there is one.
    if left.dtype.kind == "f" and (missing := np.isnan(left)).any():
        equal |= missing & (right != right)
    return np.asarray(equal.all(axis=tuple(range(1, equal.ndim))))


def same_states(left: Array, right: Array) -> Array:
    """As `equal_rows`, but floats are compared in `state_precision`: a buffer may round one copy and not the other."""
    if not len(left):
        return np.zeros(0, bool)
    left, right = left.reshape(len(left), -1), right.reshape(len(right), -1)
    same: Array = (left == right).all(axis=1)
    if not same.all() and (coarse := state_precision(left, right)) is not None:
        with np.errstate(over="ignore"):
            same[~same] = equal_rows(left[~same].astype(coarse), right[~same].astype(coarse))
    return same


def state_precision(left: Array, right: Array) -> np.dtype[Any] | None:
    """float32, or float16 if either array is; None if neither holds floats."""
    floats = [array.dtype for array in (left, right) if array.dtype.kind == "f"]
    return min([np.dtype(np.float32), *floats], key=lambda dtype: dtype.itemsize) if floats else None
