"""Some targets can't say that a row does not lead to the following one. This finds such rows, and ends them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block, members
from replaycli.store.buffer import Buffer, block_rows

NUMBERING = ("terminals", "timeouts", "episode_ids", "episode_steps", "next_known")


@dataclass(frozen=True)
class Needs:
    """What a target takes for granted."""

    consecutive: bool = False
    """Each row is followed by its next step, unless it has a flag."""
    closed: bool = False
    """Every episode is whole: from its start to a flag, the last one too."""
    known_next: bool = False
    """Every next observation is known, unless the row is a terminal."""
    chained: bool = False
    """Each state is stored once, as one row's next observation and the following row's observation."""


@dataclass(frozen=True)
class Survey:
    """How many rows there are of each kind that `survey` names, and the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, int] = field(default_factory=dict)

    def some(self, kind: str, noun: str = "row") -> str:
        return f"{counted(self.counts[kind], noun)} (the first at row {self.first[kind]:,})"


class _Links:
    """Masks over the first `rows` rows of a block, which has one more unless the buffer ends there.

    `states` are the fields whose next values are compared with the following row's.
    """

    def __init__(self, block: Block, rows: int, needs: Needs, states: list[str]) -> None:
        ids, steps, terminals = block["episode_ids"], block["episode_steps"], block["terminals"]
        unknown = ~block.get("next_known", np.ones(len(ids), bool))
        self.unknown = unknown[:rows]
        self.flagged = (terminals | block["timeouts"])[:rows]
        self.same_episode = np.append(ids[1:] == ids[:-1], False)[:rows]
        self.linked = self.same_episode & np.append(np.diff(steps) == 1, False)[:rows]
        unusable = unknown & ~terminals & needs.known_next
        self.dropped = unusable[:rows]
        unended = ~self.flagged & ~self.dropped
        self.pairs = self.linked & ~self.flagged & ~self.unknown
        self.unchained, pairs = np.zeros(rows, bool), np.flatnonzero(self.pairs)
        for name in states:
            self.unchained[pairs] |= differ(block[f"next_{name}"][pairs], block[name][pairs + 1])
        self.unfollowed = ~self.linked & unended & needs.consecutive
        self.unfollowed[-1] &= len(ids) > rows or needs.closed
        # A row that is left out takes its timeout with it, so the one before it must end the episode.
        orphaned = self.same_episode & np.append(unusable[1:], False)[:rows] & unended
        self.cut = self.unfollowed | orphaned | (self.unchained & needs.chained)


def fitted_blocks(buffer: Buffer, names: list[str], needs: Needs) -> Iterator[Block]:
    """The rows, with a timeout wherever the target would pair wrongly, and without those that it can't hold."""
    id_shift, last_id, last_cut = 0, -1, False
    for _, block, links in _linked_blocks(buffer, names, needs, compare=needs.chained):
        kept = np.flatnonzero(~links.dropped) if links.dropped.any() else slice(len(links.cut))
        block, cut = {name: values[kept] for name, values in block.items()}, links.cut[kept]
        if len(ids := block["episode_ids"]):
            # What goes on after a cut is now a fragment of its own.
            resumes = np.append(last_cut, cut[:-1]) & (ids == np.append(last_id, ids[:-1]))
            block["episode_ids"] = ids + id_shift + 2 * np.cumsum(resumes)
            id_shift, last_id, last_cut = id_shift + 2 * int(resumes.sum()), int(ids[-1]), bool(cut[-1])
            block["timeouts"] = block["timeouts"] | cut
            yield block


def survey(buffer: Buffer, needs: Needs, reporter: Reporter) -> Survey:
    """One pass, unless the target takes nothing for granted."""
    found, ended = Survey(), True
    if needs == Needs():
        return found
    with reporter.progress("checking", len(buffer)) as advance:
        for start, block, links in _linked_blocks(buffer, [], needs, compare=needs.consecutive):
            rows = len(links.cut)
            masks = {
                "gaps": links.same_episode & ~links.linked,
                "flagged": links.flagged,
                "inner_flags": links.flagged & links.linked,
                "unfollowed": links.unfollowed,
                "cut": links.cut,
                "dropped": links.dropped,
                "pairs": links.pairs,
                "unchained": links.unchained,
                "placeholders": links.unknown & ~links.dropped,
                "late_starts": np.append(ended, ~links.linked[:-1]) & (block["episode_steps"][:rows] > 0),
            }
            for kind, mask in masks.items():
                if mask.any():
                    found.counts[kind] += int(mask.sum())
                    found.first.setdefault(kind, start + int(mask.argmax()))
            ended = not links.linked[-1]
            advance(rows)
    return found


def differ(left: Array, right: Array) -> Array:
    """Which rows are not exactly alike. NaN equals NaN."""
    unlike = (left != right) & ((left == left) | (right == right))
    return np.asarray(unlike.any(axis=tuple(range(1, unlike.ndim))))


def _linked_blocks(
    buffer: Buffer, names: list[str], needs: Needs, *, compare: bool
) -> Iterator[tuple[int, Block, _Links]]:
    states = members("observations", buffer.fields) if compare else []
    numbering = (name for name in NUMBERING if name in buffer.fields)
    names = list(dict.fromkeys([*names, *states, *(f"next_{name}" for name in states), *numbering]))
    step = block_rows(buffer.fields[name] for name in names)
    for start in range(0, len(buffer), step):
        block = buffer.read(start, start + step + 1, fields=names)
        yield start, block, _Links(block, min(step, len(buffer) - start), needs, states)
