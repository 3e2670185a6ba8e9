"""Some targets can't say that a row does not lead to the following one. This finds such rows, and ends them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaycli.episodes.succession import ended, equal_rows, next_step, same_episode, same_states, usable_next
from replaycli.errors import InputError
from replaycli.reporting import Reporter, counted
from replaycli.schema import Block, members, root_of
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.metadata import inputs_of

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
        ids = block["episode_ids"]
        unknown = ~block.get("next_known", np.ones(len(ids), bool))
        self.unknown = unknown[:rows]
        self.flagged = ended(block)[:rows]
        self.same_episode = np.append(same_episode(block), False)[:rows]
        self.linked = np.append(next_step(block), False)[:rows]
        unusable = ~usable_next(block) if needs.known_next and "next_known" in block else np.zeros(len(ids), bool)
        self.dropped = unusable[:rows]
        unended = ~self.flagged & ~self.dropped
        self.pairs = self.linked & ~self.flagged & ~self.unknown
        self.unchained, self.rounded, pairs = np.zeros(rows, bool), np.zeros(rows, bool), np.flatnonzero(self.pairs)
        for name in states:
            after, following = block[f"next_{name}"][pairs], block[name][pairs + 1]
            unequal = ~equal_rows(after, following)
            self.rounded[pairs] |= unequal
            self.unchained[pairs[unequal]] |= ~same_states(after[unequal], following[unequal])
        self.rounded &= ~self.unchained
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
    found, after_end = Survey(), True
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
                "rounded": links.rounded,
                "placeholders": links.unknown & ~links.dropped,
                "late_starts": np.append(after_end, ~links.linked[:-1]) & (block["episode_steps"][:rows] > 0),
            }
            for kind, mask in masks.items():
                if mask.any():
                    found.counts[kind] += int(mask.sum())
                    found.first.setdefault(kind, start + int(mask.argmax()))
            after_end = not links.linked[-1]
            advance(rows)
    return found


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


# JOINED: What is said of the rows that a target can't hold. A way out is advised only where it will work.

USE_NPZ = "export to npz without --map, which keeps every field as it is"


def check_succession(buffer: Buffer, found: Survey, needs: Needs, target: str, *, truncate: bool) -> None:
    """Refuse what would come out wrong."""
    counts, some = found.counts, found.some

    def refusal(fault: str, *ways: str | None) -> InputError:
        return InputError(f"{target} {fault}; {', or '.join(filter(None, [*ways, USE_NPZ]))}")

    if needs.chained and counts["unchained"]:
        # Resets break a few links. Where most are broken, ending an episode at each would leave single steps.
        few = 2 * counts["unchained"] <= counts["pairs"]
        if not (few and truncate):
            noised = _input_of(buffer, "noise", _is_unlinked)
            raise refusal(
                f"stores each state once, but in {some('unchained')} of {buffer.path} the next observation is not the "
                "following row's observation",
                noised and f"noise {noised} again with --linked",
                "pass --truncate to end an episode at each" if few else None,
            )
    if counts["dropped"] and (not truncate or counts["dropped"] == len(buffer)):
        raise refusal(
            f"can't say that a next observation is unknown, as it is in {some('dropped')} of {buffer.path}",
            "pass --truncate to leave those rows out" if counts["dropped"] < len(buffer) else None,
        )
    # A few pieces end unflagged where environments or runs meet. When most do, rows were dropped or shuffled.
    gaps = "gaps" if counts["gaps"] else "unfollowed" if counts["unfollowed"] > max(counts["flagged"], 1) else None
    if gaps and needs.consecutive and not truncate:
        whole = _input_of(buffer, "subsample", lambda options: "by" not in options) if gaps == "gaps" else None
        raise refusal(
            f"can't hold gaps, since each row is paired with the next, and {buffer.path} has {some(gaps, 'gap')}",
            "pass --truncate to end an episode at each",
            whole and f"subsample {whole} again with --by episodes",
        )


def tell_changes(
    found: Survey, needs: Needs, target: str, reporter: Reporter, *, truncate: bool, shows_ends: bool
) -> None:
    """`shows_ends` is whether the output has a place for a timeout."""
    counts, some = found.counts, found.some
    say = reporter.note if truncate else reporter.warn
    if counts["dropped"]:
        say(f"left out {some('dropped')} whose next observation is unknown")
    if counts["cut"] and shows_ends:
        say(f"made {some('cut')} a timeout: no next step follows, and {target} has no other way to say so")
    elif counts["cut"] and needs.consecutive:
        reporter.warn(f"no next step follows {some('cut')}, and no slot shows that; --map can give timeout a slot")
    if counts["unchained"] and not needs.chained:
        reporter.warn(
            f"in {some('unchained')} the next observation is not the following row's observation, which is what "
            "loaders that ignore next_observations will take"
        )
    if counts["rounded"] and needs.chained:
        reporter.warn(
            f"in {some('rounded')} the next observation differs from the following row's observation by rounding; "
            f"{target} stores each state once, and keeps the observation"
        )
    if counts["placeholders"]:
        reporter.warn(f"a placeholder stands for the unknown next observation of {some('placeholders')}")
    if needs.closed and counts["late_starts"]:
        reporter.warn(f"{target} can't say that the start is lost, as it is of {some('late_starts', 'episode')}")
    if needs.closed and counts["inner_flags"]:
        reporter.warn(f"{target} ends an episode at every flag, so it splits one that goes on at {some('inner_flags')}")


def _input_of(buffer: Buffer, command: str, is_at_fault: Callable[[Mapping[str, Any]], bool]) -> str | None:
    """The file that the first such step of the history was run on."""
    for step in buffer.metadata.history:
        options = step.get("options")
        if step.get("command") == command and isinstance(options, dict) and is_at_fault(options):
            return next((name for name, _ in inputs_of(step)), None)
    return None


def _is_unlinked(options: Mapping[str, Any]) -> bool:
    fields = options.get("field")
    hit = {root_of(str(name)) for name in fields} if isinstance(fields, list) else {"observations"}
    return not options.get("linked") and not hit.isdisjoint({"observations", "obs"})
