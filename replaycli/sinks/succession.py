"""Some targets can't say that a row does not lead to the following one. This finds such rows, and ends them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block, members
from replaycli.store.buffer import Buffer, block_rows

NUMBERING = ("terminals", "timeouts", "episode_ids", "episode_steps", "next_known")
OTHER_TARGETS = "export to npz, parquet or csv, which hold everything"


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


class _Links:
    """Masks over the first `rows` rows of a block, which has one more unless the buffer ends there."""

    def __init__(self, block: Block, rows: int, needs: Needs) -> None:
        ids, steps, terminals = block["episode_ids"], block["episode_steps"], block["terminals"]
        unknown = ~block.get("next_known", np.ones(len(ids), bool))
        self.unknown, self.terminals = unknown[:rows], terminals[:rows]
        self.flagged = self.terminals | block["timeouts"][:rows]
        self.same_episode = np.append(ids[1:] == ids[:-1], False)[:rows]
        self.linked = self.same_episode & np.append(np.diff(steps) == 1, False)[:rows]
        unusable = unknown & ~terminals & needs.known_next
        self.dropped = unusable[:rows]
        goes_on = self.linked & ~np.append(unusable[1:], False)[:rows]
        goes_on[-1] |= len(ids) == rows and not needs.closed
        self.cut = ~goes_on & ~self.flagged & ~self.dropped & needs.consecutive


def fitted_blocks(buffer: Buffer, names: list[str], needs: Needs) -> Iterator[Block]:
    """The rows, with a timeout wherever the target would pair wrongly, and without those that it can't hold."""
    id_shift = 0
    for _, block, links in _linked_blocks(buffer, names, needs):
        block = {name: values[: len(links.cut)] for name, values in block.items()}
        splits = links.cut & links.same_episode
        # What comes after a gap is now a fragment of its own.
        block["episode_ids"] = block["episode_ids"] + id_shift + 2 * (np.cumsum(splits) - splits)
        id_shift += 2 * int(splits.sum())
        block["timeouts"] = block["timeouts"] | links.cut
        yield {name: values[~links.dropped] for name, values in block.items()} if links.dropped.any() else block


def check_succession(buffer: Buffer, needs: Needs, target: str, reporter: Reporter, *, truncate: bool) -> int:
    """Refuse what would come out wrong, warn of what changes, and give the number of rows that will be written."""
    if needs == Needs():
        return len(buffer)
    counts, first = _survey(buffer, needs, reporter)

    def some(what: str, noun: str = "row") -> str:
        return f"{counted(counts[what], noun)} (the first at row {first[what]:,})"

    if needs.chained and counts["unchained"]:
        raise InputError(
            f"{target} stores each state once, but in {some('unchained')} of {buffer.path} the next observation is not "
            f"the following row's observation; if noise did that, use noise --linked, and if resets, run replaycli "
            f"repair; or {OTHER_TARGETS}"
        )
    # A few pieces end unflagged where environments or runs meet. When most do, rows were dropped or shuffled.
    gaps = "gaps" if counts["gaps"] else "cut" if counts["cut"] > max(counts["flagged"], 1) else None
    if gaps and needs.consecutive and not truncate:
        raise InputError(
            f"{target} can't hold gaps, since each row is paired with the next, and {buffer.path} has "
            f"{some(gaps, 'gap')}; pass --truncate to end an episode at each, subsample --by episodes to avoid them, "
            f"or {OTHER_TARGETS}"
        )
    if counts["dropped"] and (not truncate or counts["dropped"] == len(buffer)):
        raise InputError(
            f"{target} can't say that a next observation is unknown, as it is in {some('dropped')} of {buffer.path}; "
            f"{'pass --truncate to leave those rows out, or ' * (counts['dropped'] < len(buffer))}{OTHER_TARGETS}"
        )
    say = reporter.note if truncate else reporter.warn
    if counts["dropped"]:
        say(f"left out {some('dropped')} whose next observation is unknown")
    if counts["cut"]:
        say(f"made {some('cut')} a timeout: no next step follows, and {target} has no other way to say so")
    if counts["unchained"]:
        reporter.warn(
            f"in {some('unchained')} the next observation is not the following row's observation, which is what "
            "loaders that ignore next_observations will take"
        )
    if counts["placeholders"]:
        reporter.warn(f"{some('placeholders')} that end an episode hold a placeholder for an unknown next observation")
    if needs.closed and counts["late_starts"]:
        reporter.warn(f"{target} can't say that the start is lost, as it is of {some('late_starts', 'episode')}")
    return len(buffer) - counts["dropped"]


def _survey(buffer: Buffer, needs: Needs, reporter: Reporter) -> tuple[Counter[str], dict[str, int]]:
    """How many rows there are of each kind, and the first of each."""
    states = members("observations", buffer.fields) if needs.consecutive else []
    names = [*states, *(f"next_{name}" for name in states)]
    counts, first, ended = Counter[str](), dict[str, int](), True
    with reporter.progress("checking", len(buffer)) as advance:
        for start, block, links in _linked_blocks(buffer, names, needs):
            rows, pairs = len(links.cut), np.flatnonzero(links.linked & ~links.flagged & ~links.unknown)
            unchained = np.zeros(rows, bool)
            for name in states:
                unchained[pairs] |= differ(block[f"next_{name}"][pairs], block[name][pairs + 1])
            masks = {
                "gaps": links.same_episode & ~links.linked,
                "flagged": links.flagged,
                "cut": links.cut,
                "dropped": links.dropped,
                "unchained": unchained,
                "placeholders": links.unknown & ~links.dropped,
                "late_starts": np.append(ended, ~links.linked[:-1]) & (block["episode_steps"][:rows] > 0),
            }
            for kind, mask in masks.items():
                if mask.any():
                    counts[kind] += int(mask.sum())
                    first.setdefault(kind, start + int(mask.argmax()))
            ended = not links.linked[-1]
            advance(rows)
    return counts, first


def differ(left: Array, right: Array) -> Array:
    """Which rows are not exactly alike. NaN equals NaN."""
    unlike = (left != right) & ((left == left) | (right == right))
    return np.asarray(unlike.any(axis=tuple(range(1, unlike.ndim))))


def _linked_blocks(buffer: Buffer, names: list[str], needs: Needs) -> Iterator[tuple[int, Block, _Links]]:
    names = [*names, *(name for name in NUMBERING if name in buffer.fields)]
    step = block_rows(buffer.fields[name] for name in names)
    for start in range(0, len(buffer), step):
        block = buffer.read(start, start + step + 1, fields=names)
        yield start, block, _Links(block, min(step, len(buffer) - start), needs)
