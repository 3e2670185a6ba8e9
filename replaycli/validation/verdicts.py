"""Judges each row by the few rows around it: what is wrong with it, and what its flags should be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from replaycli.interrupts import raise_if_interrupted
from replaycli.schema import Array, Block, members, root_of
from replaycli.store.buffer import Buffer, block_rows
from replaycli.validation.baseline import Basis
from replaycli.validation.neighbours import Neighbours, ahead, for_pairs
from replaycli.validation.resets import CLEAR_GAP, SUDDEN

MARGIN = 12
"""No verdict depends on a row that is further away than this."""
CORE = ("observations", "actions", "rewards", "costs", "next_observations")
NEARBY = (-3, -2, -1, 1, 2, 3)


@dataclass(frozen=True)
class Verdicts:
    """Some consecutive rows, with masks over them.

    `faults` is keyed by check, and `doubts` likewise marks the rows that speak against mending. `mended` holds
    `terminals` and `timeouts`, and:

        begins       the row starts an episode or a fragment
        start_known  where it does so, that it is step 0
        unbroken     the row directly follows the one before it
        no_step      the row is padding or a reset row
        dropped      the row is no step, or holds a value that is not finite
        next_lost    its next observation is stored as known, but is not its own
        next_found   its next observation is unknown, but is now the following row's observation
    """

    start: int
    rows: Block
    faults: Block
    doubts: Block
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
        rows, faults, doubts, mended, non_finite = (
            {name: values[own] for name, values in part.items()}
            for part in (block, judge.faults, judge.doubts, judge.mended, judge.non_finite)
        )
        following = {name: block[name][own.start + 1 : own.stop + 1] for name in members("observations", block)}
        yield Verdicts(first, rows, faults, doubts, mended, non_finite, following)


class _Judge:
    """Each stage works on the flags as the stage before has mended them, so that one fault is reported once."""

    def __init__(self, block: Block, basis: Basis, origin: int) -> None:
        self.faults: Block = {}
        self.doubts: Block = {}
        self.mended: Block = {}
        self._block, self._basis, self._near = block, basis, Neighbours.of(block)
        self._nowhere = np.zeros(len(block["terminals"]), bool)
        self._terminals, self._timeouts = self._near.terminals, self._near.timeouts
        self._find_non_finite()
        self._find_padding(origin)
        self._invert()
        self._find_reset_rows()
        self._find_jumps()
        self._move_flags(origin)
        self._clear_runs()
        self._clear_false_timeouts()
        self._end_at_jumps()
        self._judge_next_observations()
        self._number(origin)
        self._weigh_rewards()

    @property
    def _flagged(self) -> Array:
        return np.asarray(self._terminals | self._timeouts)

    def _found(self, check: str, rows: Array) -> Array:
        """Record a check's rows, and give those to mend. One that is left has been reported already."""
        self.faults[check] = rows & (check not in self._basis.left)
        return self.faults[check]

    def _any(self, masks: Iterable[Array]) -> Array:
        return np.asarray(np.logical_or.reduce([self._nowhere, *masks]))

    def _find_non_finite(self) -> None:
        provenance, masked, odd = self._basis.provenance, [], []
        self.non_finite: Block = {}
        for name, values in self._block.items():
            if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
                continue
            fine = finite | (np.isnan(values) & (name in provenance.filled))
            self.non_finite[name] = _rows_with(~fine)
            if root_of(name) not in CORE:
                masked.append(self.non_finite[name])
                # Minus infinity is how logits are masked.
                odd.append(_rows_with(~fine & ~np.isneginf(values) & ~(np.isnan(values) & provenance.may_be_filled)))
        self._in_extras = self.faults["masked"] = self._any(masked)
        self.faults["non_finite_extras"] = self._any(odd)

    def _spoilt(self, *groups: str) -> Array:
        return self._any(rows for name, rows in self.non_finite.items() if root_of(name) in groups)

    def _find_padding(self, origin: int) -> None:
        near = self._near
        if self._basis.padding_from is not None:
            padding = np.arange(len(near.blank)) + origin >= self._basis.padding_from
        else:
            padding = near.stays | (near.blank & ahead(near.blank, -1) & near.chains & (not self._basis.recorded))
        self.faults["padding"] = padding
        self._pairs = near.adjacent & ~padding & ~ahead(padding)

    def _invert(self) -> None:
        real = ~self.faults["padding"]
        inverted = () if "inverted_flag" in self._basis.left else self._basis.inverted
        self._found("inverted_flag", self._any(self._block[name] & real for name in inverted))
        self._terminals = (self._terminals ^ ("terminals" in inverted)) & real
        self._timeouts = (self._timeouts ^ ("timeouts" in inverted)) & real

    def _find_reset_rows(self) -> None:
        near, flags = self._near, {"terminals": self._terminals, "timeouts": self._timeouts}
        ends = self._any(flags[name] for name in self._basis.reset_rows) & self._pairs & (near.chains | ~near.known)
        resets = self._found("reset_rows", ahead(ends, -1) & ~self._flagged)
        self._idle = near.rewards == self._basis.reset_reward
        self.doubts["reset_rows"] = resets & ~self._idle
        no_step = self.mended["no_step"] = self.faults["padding"] | resets
        self._beside_no_step = no_step | ahead(no_step)
        self._pairs = self._pairs & ~self._beside_no_step

    def _find_jumps(self) -> None:
        near, basis, strides = self._near, self._basis, self._basis.strides
        # Where next observations were recorded they settle it, and a leap that they confirm is the task's own doing.
        self._settled = near.known & basis.recorded
        self._leaps = certain = self._ordinary = self._far = small = self._nowhere
        if strides is not None and strides.smooth:
            self._leaps, certain = (self._pairs & rows for rows in strides.leaps(near.states, self._pairs))
            sizes = strides.distances(near.states) / strides.usual
            self._ordinary = self._pairs & (sizes <= SUDDEN)
            self._far = self._pairs & (sizes * strides.usual > CLEAR_GAP * strides.longest)
            # After one wrong observation, the state leaps straight back.
            small = self._ordinary | (sizes <= 1.5 * ahead(sizes * (self._pairs & near.chains & ~self._flagged)))
        spoilt = self._spoilt("observations", "next_observations")
        breaks = self._pairs & near.known & ~near.chains & ~spoilt & ~ahead(spoilt) & basis.chained
        self._jumps = breaks | (self._leaps & ~self._settled)
        # A leap that the source's own next observation confirms may be the task's doing, as a crash before an end is.
        copied = basis.borrowing or "next_known" in self._block
        self._certain = breaks | (certain & ~self._settled & copied)
        self._slight = self._jumps & (~self._certain | (ahead(self._flagged) & ~self._settled))
        self._slight |= breaks & small & (basis.plain and not basis.recurring)

    def _move_flags(self, origin: int) -> None:
        near, basis, flagged = self._near, self._basis, self._flagged
        shift = 0 if basis.reset_rows and "reset_rows" not in basis.left else basis.shift
        # A late flag may have been pushed onto the last row, which has no step after it to go by.
        judged = self._pairs | (ahead(self._jumps, -1) & (shift == 1))
        movable = flagged & judged & ~ahead(self._terminals) & ~ahead(self._terminals, -1)
        movable &= ~(self._certain if shift else self._jumps)
        moved, unsure, terminals, timeouts = self._nowhere, self._nowhere, self._terminals, self._timeouts
        idle = basis.gapped or basis.noised or "shifted_flags" in basis.left
        for late in () if idle else (shift,) if shift else (1, -1):
            free = ~flagged | (~self._terminals & self._jumps & bool(shift))
            reset = self._jumps
            if shift:
                # A clear rule also holds for resets that are too small to see, or that only the ids show.
                reset = (
                    reset | (self._pairs & (~self._settled | basis.recurring)) | (~near.same_episode & ~near.adjacent)
                )
            here = movable & ~moved & ahead(reset & free, -late)
            if shift == 1 and origin == 0:
                here[0] = movable[0]
            there = ahead(here, late)
            terminals = (terminals & ~here) | (there & ahead(self._terminals, late))
            timeouts = (timeouts & ~here & ~there) | (there & ahead(self._timeouts, late))
            moved = moved | here
            if not shift:
                # An early flag and a reset row look alike, unless the states break off.
                may_reset = self._idle & ~self._settled & (late < 0)
                between_two = here & ahead(self._jumps) & ahead(self._jumps, -1)
                unsure = unsure | (there & (~self._certain | may_reset)) | between_two
            elif not basis.recorded:
                unsure = (flagged & self._pairs & ~moved) | (there & ~self._certain & (not basis.shift_proved))
        # Other flags at which no reset is seen may be out of place too.
        unseen = np.where(self._settled, near.chains & bool(shift), ~self._far & (not shift))
        unsure = unsure | (flagged & self._pairs & ~moved & unseen)
        self.faults["shifted_flags"], self._terminals, self._timeouts = moved, terminals, timeouts
        self.doubts["shifted_flags"] = unsure

    def _clear_runs(self) -> None:
        near, basis = self._near, self._basis
        # Terminals with a reset between them are short episodes instead.
        goes_on = (near.chains & self._settled) | (near.linked & ~self._jumps) | (self._ordinary & ~self._settled)
        early = self._terminals & ahead(self._terminals) & self._pairs & goes_on & ~ahead(self._timeouts, -1)
        early = self._found("terminal_runs", early & ~self._timeouts & (not basis.noised and not basis.brief))
        # Only a reset after the last terminal shows that that one is the true end.
        last = ahead(early, -1) & ~early
        reset = self._jumps | (self._far & ~self._settled)
        reset[-1] = True
        # Beside real episodes of one step, a run may be more of them, whose resets landed close by.
        brief = self._terminals & ahead(self._terminals) & self._pairs & ~early
        near_by = self._flagged & self._pairs & ~early & ~self._far
        brief |= (near_by | (early & (near.steps == 0) & ~ahead(early, -1))) & ~self._settled
        self.doubts["terminal_runs"] = (last & (self._timeouts | ~reset)) | brief
        self._terminals = self._terminals & ~early

    def _clear_false_timeouts(self) -> None:
        near, basis = self._near, self._basis
        telling = basis.plain or (basis.limit is not None and not near.known[self._timeouts].any())
        goes_on = np.where(self._settled, near.chains, self._ordinary & telling & (not basis.recurring))
        early = near.steps + 1 != basis.limit
        false = self._found(
            "false_timeouts", near.timeouts & self._timeouts & ~self._terminals & self._pairs & goes_on & early
        )
        self.doubts["false_timeouts"] = false & (~self._settled | basis.recurring)
        self._timeouts = self._timeouts & ~false

    def _end_at_jumps(self) -> None:
        basis = self._basis
        self._breaks = jumps = self._found("jumps", self._jumps & ~self._flagged)
        self.doubts["jumps"] = jumps & self._slight
        self.doubts["idle_jumps"] = jumps & self._idle & ~self._settled & basis.rarely_idle
        # A flag with no reset beside a reset with no flag: the flags are out of place, in no way that is understood.
        going_on = self._flagged & self._pairs & np.where(self._settled, self._near.chains, self._ordinary)
        going_on |= self.faults["terminal_runs"]
        unflagged = self._jumps & ~self._flagged
        self.doubts["stray"] = unflagged & self._any(ahead(going_on, by) for by in NEARBY)
        if not basis.gapped:
            self._timeouts = self._timeouts | jumps
        self.mended |= {"terminals": self._terminals, "timeouts": self._timeouts}

    def _judge_next_observations(self) -> None:
        near, basis, flagged = self._near, self._basis, self._flagged
        ends, stored = flagged & near.chains & self._pairs, near.terminals | near.timeouts
        newly = ~stored & (not basis.recorded)
        as_a_rule = basis.borrowing & ~(ahead(flagged) & self._ordinary)
        borrowed = self._found("borrowed_next", ends & (self._leaps | as_a_rule) & ~newly)
        into_padding = near.chains & ahead(self.faults["padding"]) & (not basis.recorded)
        continuing = self.faults["continuing"] = ends & ~borrowed & ~newly
        self.doubts["borrowed_next"] = continuing & (not basis.recorded)
        in_next = self._spoilt("next_observations")
        in_rest = self._spoilt(*CORE[:-1])
        # A row is worth keeping if its next observation is not needed, or was only a copy of the following row.
        spared = in_next & (self._terminals | ~near.known | (near.chains & (not basis.recorded)))
        self.faults["non_finite"] = in_next | in_rest
        unwanted = self._in_extras & basis.drops_extras
        self.mended["dropped"] = self.mended["no_step"] | in_rest | (in_next & ~spared) | unwanted
        self.mended["next_lost"] = borrowed | (ends & newly) | into_padding | spared
        self._released = stored & ~flagged & ~self._certain & self._pairs
        # A reset row starts from the final observation.
        followed = self._released | ahead(self.faults["reset_rows"])
        self.mended["next_found"] = followed & ~near.known & ~ahead(self._spoilt("observations"))

    def _number(self, origin: int) -> None:
        near, flagged = self._near, self._flagged
        ids, steps = self._block["episode_ids"], self._block["episode_steps"]
        backwards = for_pairs(ids[1:] < ids[:-1]) | (near.same_episode & for_pairs(steps[1:] <= steps[:-1]))
        self.faults["numbering"] = ahead(backwards, -1) | (steps < 0)
        stored = near.terminals | near.timeouts
        inside = stored & flagged & near.same_episode & ~backwards & ~self._beside_no_step
        inner = self._found("inner_flags", inside)
        # The ids and the states both say that the episode goes on, so it may be the flag that is wrong.
        self.doubts["inner_flags"] = inner & self.faults["continuing"]
        ends = (flagged & (inner | ~inside)) | self._breaks | self._beside_no_step | backwards
        ends |= ~near.same_episode & ~self._released
        # A piece that the ids had not set apart starts at step 0 only if it comes straight after a flagged end.
        known = ahead(flagged & self._pairs, -1) & ahead(near.same_episode, -1)
        self.mended["begins"] = ahead(ends, -1)
        self.mended["begins"][0] |= origin == 0
        self.mended["start_known"] = known | (steps == 0)
        self.mended["unbroken"] = ahead(near.linked | self._released, -1)

    def _weigh_rewards(self) -> None:
        """Marks the rewards that are unlike any inside an episode, by whether a sampler can draw them."""
        near, (low, high) = self._near, self._basis.rewards
        known = (near.known & ~self.mended["next_lost"]) | self.mended["next_found"]
        kept = ~self.mended["dropped"]
        for side, rows in (("low", kept & (near.rewards < low)), ("high", kept & (near.rewards > high))):
            self.faults[f"undrawn {side}"] = rows & ~known & ~self._terminals
            self.doubts[f"undrawn {side}"] = rows & (known | self._terminals)
        at_limit = self._terminals & (near.steps + 1 >= self._basis.longest)
        self.doubts["time_limit"] = at_limit & ((near.rewards < low) | (near.rewards > high))


def _rows_with(values: Array) -> Array:
    return np.asarray(values.reshape(len(values), -1).any(axis=1))


# JOINED: A count of rows that remembers only the first few.

FIRST_ROWS = 10


@dataclass(frozen=True)
class Tally:
    count: int = 0
    rows: tuple[int, ...] = ()

    @classmethod
    def of(cls, rows: Array) -> Tally:
        """From ascending row numbers."""
        return cls(len(rows), tuple(rows[:FIRST_ROWS].tolist()))

    @classmethod
    def where(cls, mask: Array, start: int) -> Tally:
        return cls.of(np.flatnonzero(mask) + start)

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.count + other.count, tuple(sorted(self.rows + other.rows)[:FIRST_ROWS]))

    def __bool__(self) -> bool:
        return self.count > 0
