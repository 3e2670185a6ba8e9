"""Judges each row by the few rows around it: what is wrong with it, and what its flags should be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from replaycli.interrupts import raise_if_interrupted
from replaycli.schema import STANDARD_NAMES, Array, Block, members, root_of
from replaycli.stats.checks.basis import Basis
from replaycli.stats.checks.neighbours import Neighbours, ahead, all_zero, for_pairs
from replaycli.store.buffer import Buffer, block_rows

MARGIN = 8
"""No verdict depends on a row that is further away than this."""


@dataclass(frozen=True)
class Verdicts:
    """Some consecutive rows, with masks over them.

    `faults` is keyed by check. `mended` holds `terminals` and `timeouts`, and:

        begins       the row starts an episode or a fragment
        start_known  where it does so, that it is step 0
        unbroken     the row directly follows the one before it
        dropped      the row is padding, or holds a value that is not finite
        next_lost    its next observation is stored as known, but is not its own
        next_found   its next observation is unknown, but is now the following row's observation
    """

    start: int
    rows: Block
    faults: Block
    mended: Block
    non_finite: Block
    """By field, for the fields that have such a value here."""
    following: Block
    """The observations from the second row on. They stop a row short at the end of the buffer."""


def judge_rows(buffer: Buffer, basis: Basis, start: int, stop: int) -> Iterator[Verdicts]:
    """The verdicts on a range of rows, a block at a time. They don't depend on where the range is cut."""
    step = block_rows(buffer.fields.values())
    for first in range(start, stop, step):
        raise_if_interrupted()
        last, origin = min(first + step, stop), max(first - MARGIN, 0)
        block = buffer.read(origin, last + MARGIN)
        with np.errstate(all="ignore"):
            judge = _Judge(block, basis, origin)
        own = slice(first - origin, last - origin)
        rows, faults, mended, non_finite = (
            {name: values[own] for name, values in part.items()}
            for part in (block, judge.faults, judge.mended, judge.non_finite)
        )
        following = {name: block[name][own.start + 1 : own.stop + 1] for name in members("observations", block)}
        yield Verdicts(first, rows, faults, mended, non_finite, following)


class _Judge:
    """Each stage works on the flags as the stage before has mended them, so that one fault is reported once."""

    def __init__(self, block: Block, basis: Basis, origin: int) -> None:
        self.faults: Block = {}
        self.mended: Block = {}
        self.non_finite = _non_finite(block, basis)
        self._block, self._basis, self._near = block, basis, Neighbours.of(block)
        self._nowhere = np.zeros(len(block["terminals"]), bool)
        self._terminals, self._timeouts = self._near.terminals, self._near.timeouts
        self._find_padding(origin)
        self._invert()
        self._find_jumps()
        self._move_flags(origin)
        self._clear_runs()
        self._end_at_jumps()
        self._judge_next_observations()
        self._number(origin)

    @property
    def _flagged(self) -> Array:
        return np.asarray(self._terminals | self._timeouts)

    def _find_padding(self, origin: int) -> None:
        near = self._near
        if self._basis.padding_from is not None:
            padding = np.arange(len(near.blank)) + origin >= self._basis.padding_from
        elif near.blank.any():
            stays = all_zero(self._block, "next_observations")
            padding = near.blank & (stays | (ahead(near.blank, -1) & near.chains & (not self._basis.recorded)))
        else:
            padding = self._nowhere
        self.faults["padding"] = padding
        self._beside_padding = padding | ahead(padding)
        self._pairs = near.adjacent & ~self._beside_padding

    def _invert(self) -> None:
        real = ~self.faults["padding"]
        self.faults["inverted_flag"] = self._nowhere
        for name in self._basis.inverted:
            self.faults["inverted_flag"] = self.faults["inverted_flag"] | (self._block[name] & real)
        self._terminals = (self._terminals ^ ("terminals" in self._basis.inverted)) & real
        self._timeouts = (self._timeouts ^ ("timeouts" in self._basis.inverted)) & real

    def _find_jumps(self) -> None:
        near, basis = self._near, self._basis
        # Where next observations were recorded they settle it, and a leap that they confirm is the task's own doing.
        self._settled = near.known & basis.recorded
        self._leaps = self._nowhere
        if basis.strides is not None:
            self._leaps = self._pairs & basis.strides.leaps(near.states, self._pairs)
        spoilt = np.logical_or.reduce(
            [self._nowhere, *(rows | ahead(rows) for name, rows in self.non_finite.items() if "observations" in name)]
        )
        breaks = self._pairs & near.known & ~near.chains & ~spoilt & basis.chained
        self._jumps = breaks | (self._leaps & ~self._settled)

    def _move_flags(self, origin: int) -> None:
        near, shift, flagged = self._near, self._basis.shift, self._flagged
        movable = flagged & self._pairs & ~self._jumps & ~ahead(self._terminals) & ~ahead(self._terminals, -1)
        moved, terminals, timeouts = self._nowhere, self._terminals, self._timeouts
        for late in () if self._basis.gapped or self._basis.noised else (shift,) if shift else (1, -1):
            free = ~flagged | (~self._terminals & self._jumps & bool(shift))
            reset = self._jumps
            if shift:
                # A clear rule also holds for resets that are too small to see, or that only the ids show.
                reset = reset | (self._pairs & ~self._settled) | (~near.same_episode & ~near.adjacent)
            here = movable & ~moved & ahead(reset & free, -late)
            if shift == 1 and origin == 0:
                here[0] = movable[0]
            there = ahead(here, late)
            terminals = (terminals & ~here) | (there & ahead(self._terminals, late))
            timeouts = (timeouts & ~here & ~there) | (there & ahead(self._timeouts, late))
            moved = moved | here
        self.faults["shifted_flags"], self._terminals, self._timeouts = moved, terminals, timeouts

    def _clear_runs(self) -> None:
        # Terminals with a reset between them are short episodes instead.
        early = self._terminals & ahead(self._terminals) & self._pairs & ~self._jumps & ~ahead(self._timeouts, -1)
        early &= ~self._timeouts & (not self._basis.noised and not self._basis.brief)
        if not self._basis.ordered:
            early &= ~self._near.known | self._near.linked
        self.faults["terminal_runs"], self._terminals = early, self._terminals & ~early

    def _end_at_jumps(self) -> None:
        self.faults["jumps"] = self._jumps & ~self._flagged
        if not self._basis.gapped:
            self._timeouts = self._timeouts | self.faults["jumps"]
        self.mended |= {"terminals": self._terminals, "timeouts": self._timeouts}

    def _judge_next_observations(self) -> None:
        near, basis, flagged = self._near, self._basis, self._flagged
        ends = flagged & near.chains & self._pairs
        newly = ~(near.terminals | near.timeouts) & (not basis.recorded)
        borrowed = ends & (self._leaps | basis.borrowing) & ~newly
        into_padding = near.chains & ahead(self.faults["padding"]) & (not basis.recorded)
        self.faults["borrowed_next"] = borrowed
        self.faults["continuing"] = ends & ~borrowed & ~newly
        bad_next = [rows for name, rows in self.non_finite.items() if root_of(name) == "next_observations"]
        bad_rest = [rows for name, rows in self.non_finite.items() if root_of(name) != "next_observations"]
        in_next, in_rest = (np.logical_or.reduce([self._nowhere, *masks]) for masks in (bad_next, bad_rest))
        # A row is worth keeping if its next observation is not needed, or was only a copy of the following row.
        spared = in_next & (self._terminals | ~near.known | (near.chains & (not basis.recorded)))
        self.faults["non_finite"] = in_next | in_rest
        self.mended["dropped"] = self.faults["padding"] | in_rest | (in_next & ~spared)
        self.mended["next_lost"] = borrowed | (ends & newly) | into_padding | spared
        self._released = (near.terminals | near.timeouts) & ~flagged & ~self._jumps & self._pairs
        self.mended["next_found"] = self._released & ~near.known & ~ahead(in_rest)

    def _number(self, origin: int) -> None:
        near, flagged = self._near, self._flagged
        ids, steps = self._block["episode_ids"], self._block["episode_steps"]
        backwards = for_pairs(ids[1:] < ids[:-1]) | (near.same_episode & for_pairs(steps[1:] <= steps[:-1]))
        self.faults["numbering"] = ahead(backwards, -1) | (steps < 0)
        stored = near.terminals | near.timeouts
        self.faults["inner_flags"] = stored & flagged & near.same_episode & ~backwards & ~self._beside_padding
        ends = flagged | self._jumps | self._beside_padding | backwards | (~near.same_episode & ~self._released)
        # A piece that the ids had not set apart starts at step 0 only if it comes straight after a flagged end.
        known = ahead(flagged & self._pairs, -1) & ahead(near.same_episode, -1)
        self.mended["begins"] = ahead(ends, -1)
        self.mended["begins"][0] |= origin == 0
        self.mended["start_known"] = known | (steps == 0)
        self.mended["unbroken"] = ahead(near.linked | self._released, -1)


def _non_finite(block: Block, basis: Basis) -> Block:
    found: Block = {}
    for name, values in block.items():
        if values.dtype.kind == "f":
            excused = basis.absences and root_of(name) not in STANDARD_NAMES
            fine = ~np.isinf(values) if excused else np.isfinite(values)
            if not fine.all():
                found[name] = ~np.asarray(fine.reshape(len(values), -1).all(axis=1))
    return found
