"""What the checks read from a block of rows: its flags, its states, and how each row relates to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from replaycli.edits.fields import shows_absence
from replaycli.episodes.succession import ended, equal_rows, next_episode, next_step, same_episode, states_chain
from replaycli.padding import marks_of
from replaycli.schema import Array, Block, Field, members

MOST_DIMENSIONS = 64


@dataclass(frozen=True)
class RowFeatures:
    """(N,) arrays over N consecutive rows. One about a pair means this row and the next, and is false in the last."""

    terminals: Array
    timeouts: Array
    known: Array
    """The next observation is known."""
    same_episode: Array
    linked: Array
    """The ids and steps say that the pair are consecutive steps of one episode."""
    adjacent: Array
    """Linked, or a flagged end and the start of the episode that directly followed."""
    chains: Array
    """The next observation is known, and equals the following row's observation."""
    recast: Array
    """The pair's observations have unlike lengths, or an agent is absent from only one."""
    at_zero: Array
    """The observation is all zero."""
    blank: Array
    """The observation, the action and the reward are all zero."""
    stays: Array
    """Blank, and the next observation is all zero too."""
    steps: Array
    rewards: Array
    """Zero, if the buffer has none."""
    states: Array
    """The observation's numbers as (N, D) floats, or one zero a row. A wide one gives evenly spaced dimensions."""
    texts: Array
    """The observation's codes, as (N, T). They tell states apart, but say nothing of how far apart."""

    @property
    def identities(self) -> Array:
        """Rows that are equal where the states are."""
        return np.hstack([self.states, self.texts])

    @classmethod
    def of(cls, block: Block, types: Mapping[str, Field]) -> RowFeatures:
        terminals, timeouts, steps = block["terminals"], block["timeouts"], block["episode_steps"].astype(np.int64)
        known = block.get("next_known", np.ones(len(steps), bool))
        linked = pad_pairs(next_step(block))
        succeeded = pad_pairs(next_episode(block) & (steps[1:] == 0))
        at_zero = all_zero(block, types, "observations")
        blank = at_zero & all_zero(block, types, "actions", "rewards") if at_zero.any() else at_zero
        parts = members("observations", block)
        numbers = [block[name] for name in parts if types[name].labels is None]
        texts = [block[name] for name in parts if types[name].labels is not None]
        marks = [block[mark] for name in parts for mark in marks_of(name, types)]
        recast = [~equal_rows(mark[:-1], mark[1:]) for mark in marks]
        return cls(
            terminals=terminals,
            timeouts=timeouts,
            known=known,
            same_episode=pad_pairs(same_episode(block)),
            linked=linked,
            adjacent=linked | (succeeded & ended(block)),
            chains=known & pad_pairs(states_chain(block)),
            recast=pad_pairs(np.logical_or.reduce([np.zeros_like(linked[1:]), *recast])),
            at_zero=at_zero,
            blank=blank,
            stays=blank & all_zero(block, types, "next_observations") if blank.any() else blank,
            steps=steps,
            rewards=block.get("rewards", np.zeros(len(steps))).astype(np.float64),
            states=_states(numbers or [np.zeros(len(steps))]),
            texts=_states(texts) if texts else np.empty((len(steps), 0)),
        )

    @classmethod
    def concatenated(cls, parts: list[RowFeatures]) -> RowFeatures:
        return cls(*(np.concatenate([getattr(one, entry.name) for one in parts]) for entry in fields(cls)))


def pad_pairs(values: Array) -> Array:
    """From N - 1 flags of pairs to N of rows."""
    return np.append(values, False)


def ahead(values: Array, rows: int = 1) -> Array:
    """For each row, the entry of the row that is `rows` further on, or back if negative. Past the ends, zero."""
    moved, kept = np.zeros_like(values), max(len(values) - abs(rows), 0)
    if rows >= 0:
        moved[:kept] = values[rows:]
    else:
        moved[-rows:] = values[:kept]
    return moved


def all_zero(block: Block, types: Mapping[str, Field], *groups: str) -> Array:
    """(N,) flags for the rows in which every field of these groups is zero. Text is so only where it is empty."""
    zero = np.ones(len(block["terminals"]), bool)
    for name in (name for group in groups for name in members(group, block)):
        if types[name].labels is not None and not shows_absence(types[name]):
            return np.zeros_like(zero)
        values = block[name].reshape(len(zero), -1)
        # Most rows fail on their first value, which saves reading the rest.
        zero &= values[:, 0] == 0
        zero[zero] = ~values[zero].any(axis=1)
    return zero


def _states(parts: list[Array]) -> Array:
    flat = [part.reshape(len(part), -1) for part in parts]
    most = MOST_DIMENSIONS if sum(part.shape[1] for part in flat) <= MOST_DIMENSIONS else MOST_DIMENSIONS // len(flat)
    # An odd stride doesn't stay in one column of an image.
    chosen = [part[:, :: -(-part.shape[1] // max(most, 1)) | 1] for part in flat]
    return np.concatenate(chosen, axis=1, dtype=np.float64)
