"""Gaps and unknown next observations, which some targets can't represent.

This counts such rows, and then refuses them, ends an episode at them or leaves them out. A refusal advises a way out
only where that will work.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.episodes.numbering import ID_GAP
from replaycli.episodes.succession import (
    comes_or_goes,
    ended,
    equal_rows,
    next_step,
    same_episode,
    same_states,
    usable_next,
)
from replaycli.errors import InputError
from replaycli.expressions.names import targets_states
from replaycli.padding import state_names
from replaycli.parts import TIMEOUT_PARTS
from replaycli.reporting import Reporter, counted
from replaycli.schema import Block, members
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.metadata import inputs_of, options_of

NUMBERING = ("terminals", "timeouts", "episode_ids", "episode_steps", "next_known")
USE_NPZ = "export to npz without --map, which keeps every field as it is"
PLAIN_TERMINALS = "replaycli set FILE 'timeouts = timeouts and not terminals' makes them plain terminals"


@dataclass(frozen=True)
class Requirements:
    """What a target assumes of the rows."""

    consecutive: bool = False
    """Each row is followed by its next step, unless it has a flag."""
    closed: bool = False
    """Every episode is whole: from its start to a flag, the last one too."""
    known_next: bool = False
    """Every next observation is known, unless the row is a terminal."""
    chained: bool = False
    """Each state is stored once, as one row's next observation and the following row's observation."""
    holds_next: bool = True
    """Next observations are written, and not only implied by the following rows."""


class RowCounts(Counter[str]):
    """How many rows there are of each kind, by the names of `_RowMasks`. `first` has the first row of each."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, int] = {}

    def describe(self, kind: str, noun: str = "row") -> str:
        return f"{counted(self[kind], noun)} (the first at row {self.first[kind]:,})"


def count_rows(buffer: Buffer, needs: Requirements, reporter: Reporter) -> RowCounts:
    """Count the rows that bear on `needs`. It takes one pass, or none if the target assumes nothing."""
    counts, after_end = RowCounts(), True
    if needs == Requirements():
        return counts
    with reporter.progress("checking", len(buffer)) as advance:
        for start, block, masks in _masked_blocks(buffer, [], needs, compare=needs.consecutive):
            rows = len(masks.cut)
            late_starts = np.append(after_end, ~masks.linked[:-1]) & (block["episode_steps"][:rows] > 0)
            for kind, mask in (vars(masks) | {"late_starts": late_starts}).items():
                if mask.any():
                    counts[kind] += int(mask.sum())
                    counts.first.setdefault(kind, start + int(mask.argmax()))
            after_end = not masks.linked[-1]
            advance(rows)
    return counts


def check_succession(buffer: Buffer, counts: RowCounts, needs: Requirements, target: str, *, truncate: bool) -> None:
    """Refuse the rows that `target` would get wrong, unless `truncate` can mend them."""
    rows_of = counts.describe

    def refusal(fault: str, *ways: str | None) -> InputError:
        return InputError(f"{target} {fault}; {', or '.join(filter(None, [*ways, USE_NPZ]))}")

    if needs.chained and counts["unchained"]:
        # Resets break a few links. Where most are broken, ending an episode at each would leave single steps.
        few = 2 * counts["unchained"] <= counts["pairs"]
        if not (few and truncate):
            noised = _input_of_step(
                buffer, "noise", lambda options: not options.get("linked") and targets_states(options, buffer.fields)
            )
            raise refusal(
                f"stores each state once, but in {rows_of('unchained')} of {buffer.path} the next observation is not "
                "the following row's observation",
                noised and f"noise {noised} again with --linked",
                "pass --truncate to end an episode at each" if few else None,
            )
    if counts["dropped"] and (not truncate or counts["dropped"] == len(buffer)):
        raise refusal(
            f"can't say that a next observation is unknown, as it is in {rows_of('dropped')} of {buffer.path}",
            "pass --truncate to leave those rows out" if counts["dropped"] < len(buffer) else None,
        )
    # A few pieces end unflagged where environments or runs meet. When most do, rows were dropped or shuffled.
    gaps = "gaps" if counts["gaps"] else "unfollowed" if counts["unfollowed"] > max(counts["flagged"], 1) else None
    if gaps and needs.consecutive and not truncate:
        whole = _input_of_step(buffer, "subsample", lambda options: "by" not in options) if gaps == "gaps" else None
        raise refusal(
            f"can't hold gaps, since each row is paired with the next, and {buffer.path} has {rows_of(gaps, 'gap')}",
            "pass --truncate to end an episode at each",
            whole and f"subsample {whole} again with --by episodes",
        )


def report_changes(
    counts: RowCounts, needs: Requirements, target: str, reporter: Reporter, *, truncate: bool, shows_ends: bool
) -> None:
    """Report what the export changes or loses. `shows_ends` is whether the output has a place for a timeout."""
    rows_of, report = counts.describe, reporter.note if truncate else reporter.warn
    if counts["dropped"]:
        report(f"left out {rows_of('dropped')} whose next observation is unknown")
    if counts["cut"] and shows_ends:
        report(f"made {rows_of('cut')} a timeout: no next step follows, and {target} has no other way to say so")
    elif counts["cut"] and needs.consecutive:
        reporter.warn(f"no next step follows {rows_of('cut')}, and no slot shows that; --map can give timeout a slot")
    if counts["unchained"] and not needs.chained:
        reporter.warn(
            f"in {rows_of('unchained')} the next observation is not the following row's observation, which is what "
            "loaders that ignore next_observations will take"
        )
    if counts["rounded"] and needs.chained:
        reporter.warn(
            f"in {rows_of('rounded')} the next observation differs from the following row's observation by rounding; "
            f"{target} stores each state once, and keeps the observation"
        )
    if counts["recast"] and needs.chained:
        reporter.warn(
            f"an agent leaves or joins after {rows_of('recast')}; {target} stores each state once, and keeps the "
            "following row's, so the last state of one that leaves is lost"
        )
    if counts["placeholders"]:
        reporter.warn(f"a placeholder stands for the unknown next observation of {rows_of('placeholders')}")
    if needs.closed and counts["late_starts"]:
        reporter.warn(f"{target} can't say that the start is lost, as it is of {rows_of('late_starts', 'episode')}")
    if needs.closed and counts["inner_flags"]:
        reporter.warn(
            f"{target} ends an episode at every flag, so it splits one that goes on at {rows_of('inner_flags')}"
        )


def exportable_blocks(buffer: Buffer, names: list[str], needs: Requirements) -> Iterator[Block]:
    """Blocks of `names` and the `NUMBERING` fields, as `needs` asks.

    They have a timeout wherever the target would pair rows wrongly, and lack the rows that it can't hold.
    """
    id_shift, last_id, last_cut = 0, -1, False
    for _, block, masks in _masked_blocks(buffer, names, needs, compare=needs.chained):
        kept = np.flatnonzero(~masks.dropped) if masks.dropped.any() else slice(len(masks.cut))
        block, cut = {name: values[kept] for name, values in block.items()}, masks.cut[kept]
        if len(ids := block["episode_ids"]):
            # What goes on after a cut is now a fragment of its own.
            resumes = np.append(last_cut, cut[:-1]) & (ids == np.append(last_id, ids[:-1]))
            block["episode_ids"] = ids + id_shift + ID_GAP * np.cumsum(resumes)
            id_shift, last_id, last_cut = id_shift + ID_GAP * int(resumes.sum()), int(ids[-1]), bool(cut[-1])
            block["timeouts"] = block["timeouts"] | cut
            if (parts := block.get(TIMEOUT_PARTS)) is not None and parts.dtype == bool:
                # Transposed, so that a row's flag goes to each of its agents.
                block[TIMEOUT_PARTS] = (parts.T | cut).T
            yield block


def _masked_blocks(
    buffer: Buffer, names: list[str], needs: Requirements, *, compare: bool
) -> Iterator[tuple[int, Block, _RowMasks]]:
    states = members("observations", buffer.fields) if compare else []
    numbering = (name for name in NUMBERING if name in buffer.fields)
    names = list(dict.fromkeys([*names, *state_names(buffer.fields if compare else ()), *numbering]))
    step = block_rows(buffer.fields[name] for name in names)
    for start in range(0, len(buffer), step):
        block = buffer.read(start, start + step + 1, fields=names)
        yield start, block, _RowMasks(block, min(step, len(buffer) - start), needs, states)


class _RowMasks:
    """Masks over the first `rows` rows of a block, which has one more unless the buffer ends there.

    `dropped` rows are left out, and `cut` rows become timeouts. `states` are the fields whose next values are compared
    with the following row's: a row is `rounded` if they differ by rounding alone, and `unchained` if by more. It
    is `recast` if an agent leaves or joins after it.
    """

    def __init__(self, block: Block, rows: int, needs: Requirements, states: list[str]) -> None:
        ids = block["episode_ids"]
        unknown = ~block.get("next_known", np.ones(len(ids), bool))[:rows]
        self.flagged = ended(block)[:rows]
        self.both = (block["terminals"] & block["timeouts"])[:rows]
        goes_on = np.append(same_episode(block), False)[:rows]
        self.linked = np.append(next_step(block), False)[:rows]
        unusable = ~usable_next(block) if needs.known_next and "next_known" in block else np.zeros(len(ids), bool)
        self.dropped = unusable[:rows]
        self.gaps, self.inner_flags = goes_on & ~self.linked, self.flagged & self.linked
        self.placeholders = unknown & ~self.dropped & needs.holds_next
        unended = ~self.flagged & ~self.dropped
        self.pairs = self.linked & ~self.flagged & ~unknown
        self.unchained, self.rounded, pairs = np.zeros(rows, bool), np.zeros(rows, bool), np.flatnonzero(self.pairs)
        self.recast = np.zeros(rows, bool)
        for name in states:
            after, following = block[f"next_{name}"][pairs], block[name][pairs + 1]
            unequal = ~equal_rows(after, following)
            self.recast[pairs] |= (recast := unequal & comes_or_goes(name, block, pairs, pairs + 1))
            unequal &= ~recast
            self.rounded[pairs] |= unequal
            self.unchained[pairs[unequal]] |= ~same_states(after[unequal], following[unequal])
        self.unfollowed = ~self.linked & unended & needs.consecutive
        self.unfollowed[-1] &= len(ids) > rows or needs.closed
        # A row that is left out takes its timeout with it, so the one before it must end the episode.
        orphaned = goes_on & np.append(unusable[1:], False)[:rows] & unended
        self.cut = self.unfollowed | orphaned | (self.unchained & needs.chained)
        # A row that is cut ends its episode, and so keeps its own next observation.
        self.rounded &= ~self.unchained & ~self.cut


def _input_of_step(buffer: Buffer, command: str, is_at_fault: Callable[[Mapping[str, Any]], bool]) -> str | None:
    """The input of the history's first `command` step whose options pass `is_at_fault`."""
    for step in buffer.metadata.history:
        if step.get("command") == command and is_at_fault(options_of(step)):
            return next((name for name, _ in inputs_of(step)), None)
    return None
