"""The checks of single rows. Each finds its faulty rows, the rows that speak against a mend, and the mended flags."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from replaycli.interrupts import raise_if_interrupted
from replaycli.padding import state_names
from replaycli.schema import Array, Block, root_of
from replaycli.store.buffer import Buffer, block_rows
from replaycli.validation.baseline import Baseline
from replaycli.validation.evidence import CORE, Evidence
from replaycli.validation.features import ahead
from replaycli.validation.resets import CLEAR_GAP, SUDDEN

MARGIN = 12
"""No verdict depends on a row that is further away than this."""
# Where a block has no more rows than its margins would, as with cameras, this many are judged together.
WIDE_ROWS = 256
NEARBY = (-3, -2, -1, 1, 2, 3)


@dataclass(frozen=True)
class Verdicts:
    """N consecutive rows from row `start`, with dicts of (N,) masks over them.

    `faults` and `counter_evidence`, the rows that speak against mending, are keyed by check, with a few more keys that
    `findings` weighs. `mended` holds `terminals` and `timeouts`, and:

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
    counter_evidence: Block
    mended: Block
    non_finite: Block
    """By field, for the fields that have such a value here."""
    by_field: dict[str, Block]
    """The faults of the checks that name fields, by check and then by field."""
    following: Block
    """The states from the second row on, with their lengths and flags. They stop a row short at the buffer's end."""


def check_rows(buffer: Buffer, baseline: Baseline, start: int, stop: int) -> Iterator[Verdicts]:
    """The verdicts on a range of rows, a block at a time. They don't depend on where the range is cut."""
    step, fields = block_rows(buffer.fields.values()), buffer.fields
    states = [name for name, now in state_names(fields).items() if name == now]
    span = step if step > 2 * MARGIN else WIDE_ROWS
    for first in range(start, stop, span):
        raise_if_interrupted()
        last, origin = min(first + span, stop), max(first - MARGIN, 0)
        end = min(last + MARGIN, len(buffer))
        block = buffer.read(origin, end) if span == step else None
        with np.errstate(all="ignore"):
            if block is None:
                blocks = (buffer.read(row, min(row + step, end)) for row in range(origin, end, step))
                evidence = Evidence.of_blocks(blocks, fields, baseline.history)
            else:
                evidence = Evidence.of(block, fields, baseline.history)
            checks = _BlockChecks(evidence, "next_known" in fields, baseline, origin)
        for row in range(first, last, step):
            raise_if_interrupted()
            count = min(step, last - row)
            own = slice(row - origin, row - origin + count)
            rows = buffer.read(row, row + count + 1) if block is None else _cut(block, slice(own.start, None))
            masks = (checks.faults, checks.counter_evidence, checks.mended, checks.non_finite)
            faults, counter_evidence, mended, non_finite = (_cut(part, own) for part in masks)
            by_field = {check: _cut(part, own) for check, part in checks.by_field.items()}
            rows, following = _cut(rows, slice(count)), {name: rows[name][1 : count + 1] for name in states}
            yield Verdicts(row, rows, faults, counter_evidence, mended, non_finite, by_field, following)


class _BlockChecks:
    """Checks the rows from row `origin` on. `flags_next` says whether they have `next_known`.

    Each check works on the flags as the one before has mended them, so that one fault is reported once. `_pairs` marks
    the steps that the following row came after, and `_stored` has the rows as they are in the file.
    """

    def __init__(self, evidence: Evidence, flags_next: bool, baseline: Baseline, origin: int) -> None:
        self.faults: Block = {}
        self.counter_evidence: Block = {}
        self.mended: Block = {}
        self.by_field: dict[str, Block] = {}
        self._masks, self._baseline, self._stored = evidence.masks, baseline, evidence.features
        self._nowhere, self._flags_next = np.zeros(len(self._stored.steps), bool), flags_next
        self._terminals, self._timeouts = self._stored.terminals, self._stored.timeouts
        self._check_values()
        self._check_padding(origin)
        self._check_inverted_flag()
        self._check_reset_rows()
        self._measure_steps()
        self._check_shifted_flags(origin)
        self._check_terminal_runs()
        self._check_false_timeouts()
        self._check_jumps()
        self._check_borrowed_next()
        self._check_non_finite()
        self._check_numbering_and_inner_flags(origin)
        self._check_undrawn_rewards()
        self._check_parts()

    @property
    def _flagged(self) -> Array:
        return np.asarray(self._terminals | self._timeouts)

    def _record(self, check: str, rows: Array) -> Array:
        """Record a check's rows, and give those to mend. One that is skipped has been reported already."""
        self.faults[check] = rows & (check not in self._baseline.skipped)
        return self.faults[check]

    def _record_by_field(self, check: str, found: Block) -> None:
        self.by_field[check], self.faults[check] = found, self._any(found.values())

    def _any(self, masks: Iterable[Array]) -> Array:
        return np.asarray(np.logical_or.reduce([self._nowhere, *masks]))

    def _check_values(self) -> None:
        for check in ("unlabelled_codes", "lengths"):
            self._record_by_field(check, self._masks[check])
        self.non_finite = self._masks["non_finite"]
        self.faults["masked"] = self._any(rows for name, rows in self.non_finite.items() if root_of(name) not in CORE)
        self.faults["non_finite_extras"] = self._any(self._masks["odd"].values())

    def _check_parts(self) -> None:
        """Parts that make the mended flag are right, and so is any row that is no step."""
        found = {whole: rows & ~self.mended["no_step"] for whole, rows in self._masks["parts"].items()}
        if "terminals" in found:
            found["terminals"] &= self._terminals == self._stored.terminals
        self._record_by_field("parts", found)

    def _non_finite_in(self, *groups: str) -> Array:
        return self._any(rows for name, rows in self.non_finite.items() if root_of(name) in groups)

    def _check_padding(self, origin: int) -> None:
        stored = self._stored
        if self._baseline.padding_from is not None:
            padding = np.arange(len(stored.blank)) + origin >= self._baseline.padding_from
        else:
            # The next observation of the padding's last row may be a copy of the following row.
            last = stored.blank & ahead(stored.blank, -1) & stored.chains & (not self._baseline.recorded)
            padding = stored.stays | last
        self.faults["padding"] = padding
        self._pairs = stored.adjacent & ~padding & ~ahead(padding)

    def _check_inverted_flag(self) -> None:
        real = ~self.faults["padding"]
        inverted = () if "inverted_flag" in self._baseline.skipped else self._baseline.inverted
        self._record("inverted_flag", self._any(getattr(self._stored, name) & real for name in inverted))
        self._terminals = (self._terminals ^ ("terminals" in inverted)) & real
        self._timeouts = (self._timeouts ^ ("timeouts" in inverted)) & real

    def _check_reset_rows(self) -> None:
        stored, flags = self._stored, {"terminals": self._terminals, "timeouts": self._timeouts}
        ends = self._any(flags[name] for name in self._baseline.reset_rows)
        ends &= self._pairs & (stored.chains | ~stored.known)
        resets = self._record("reset_rows", ahead(ends, -1) & ~self._flagged)
        self._has_reset_reward = stored.rewards == self._baseline.reset_reward
        self.counter_evidence["reset_rows"] = resets & ~self._has_reset_reward
        no_step = self.mended["no_step"] = self.faults["padding"] | resets
        self._at_no_step = no_step | ahead(no_step)
        self._pairs = self._pairs & ~self._at_no_step

    def _measure_steps(self) -> None:
        """Find where the state jumps, flagged or not, and how surely each jump is a reset."""
        stored, baseline, scale = self._stored, self._baseline, self._baseline.scale
        # Where next observations were recorded they settle it, and a jump that they confirm is the task's own doing.
        self._recorded = stored.known & baseline.recorded
        self._large_steps = certain = self._ordinary = self._far = small = self._nowhere
        if scale is not None and scale.smooth:
            self._large_steps, certain = (self._pairs & rows for rows in scale.jumps(stored.states, self._pairs))
            # Fillers that take the place of an agent or an entity are far from it, though nothing was reset.
            comparable = self._flagged | ~stored.recast
            self._large_steps, certain = self._large_steps & comparable, certain & comparable
            sizes = scale.distances(stored.states) / scale.usual
            self._ordinary = self._pairs & (sizes <= SUDDEN)
            self._far = self._pairs & comparable & (sizes * scale.usual > CLEAR_GAP * scale.longest)
            # After one wrong observation, the state jumps straight back.
            small = self._ordinary | (sizes <= 1.5 * ahead(sizes * (self._pairs & stored.chains & ~self._flagged)))
        non_finite = self._non_finite_in("observations", "next_observations")
        breaks = self._pairs & stored.known & ~stored.chains & ~non_finite & ~ahead(non_finite) & baseline.chained
        self._jumps = breaks | (self._large_steps & ~self._recorded)
        # A jump that the source's own next observation confirms may be the task's doing, as a crash before an end is.
        copied = baseline.borrows_next or self._flags_next
        self._certain = breaks | (certain & ~self._recorded & copied)
        self._doubtful = self._jumps & (~self._certain | (ahead(self._flagged) & ~self._recorded))
        self._doubtful |= breaks & small & (baseline.visible_ends and not baseline.few_states)

    def _check_shifted_flags(self, origin: int) -> None:
        stored, baseline, flagged = self._stored, self._baseline, self._flagged
        shift = 0 if baseline.reset_rows and "reset_rows" not in baseline.skipped else baseline.shift
        # A late flag may have been pushed onto the last row, which has no step after it to go by.
        judged = self._pairs | (ahead(self._jumps, -1) & (shift == 1))
        movable = flagged & judged & ~ahead(self._terminals) & ~ahead(self._terminals, -1)
        movable &= ~(self._certain if shift else self._jumps)
        moved, unsure, terminals, timeouts = self._nowhere, self._nowhere, self._terminals, self._timeouts
        skipped = baseline.gapped or baseline.history.noised or "shifted_flags" in baseline.skipped
        for late in () if skipped else (shift,) if shift else (1, -1):
            free = ~flagged | (~self._terminals & self._jumps & bool(shift))
            reset = self._jumps
            if shift:
                # A clear rule also holds for resets that are too small to see, or that only the ids show.
                small = self._pairs & (~self._recorded | baseline.few_states)
                reset = reset | small | (~stored.same_episode & ~stored.adjacent)
            here = movable & ~moved & ahead(reset & free, -late)
            if shift == 1 and origin == 0:
                here[0] = movable[0]
            there = ahead(here, late)
            terminals = (terminals & ~here) | (there & ahead(self._terminals, late))
            timeouts = (timeouts & ~here & ~there) | (there & ahead(self._timeouts, late))
            moved = moved | here
            if not shift:
                # An early flag and a reset row look alike, unless the states break off.
                may_reset = self._has_reset_reward & ~self._recorded & (late < 0)
                between_two = here & ahead(self._jumps) & ahead(self._jumps, -1)
                unsure = unsure | (there & (~self._certain | may_reset)) | between_two
            elif not baseline.recorded:
                unsure = (flagged & self._pairs & ~moved) | (there & ~self._certain & (not baseline.shift_proved))
        # Other flags at which no reset is seen may be out of place too.
        unseen = np.where(self._recorded, stored.chains & bool(shift), ~self._far & (not shift))
        unsure = unsure | (flagged & self._pairs & ~moved & unseen)
        self.faults["shifted_flags"], self._terminals, self._timeouts = moved, terminals, timeouts
        self.counter_evidence["shifted_flags"] = unsure

    def _check_terminal_runs(self) -> None:
        stored, baseline = self._stored, self._baseline
        # Terminals with a reset between them are short episodes instead.
        goes_on = (stored.chains & self._recorded) | (stored.linked & ~self._jumps) | (self._ordinary & ~self._recorded)
        early = self._terminals & ahead(self._terminals) & self._pairs & goes_on & ~ahead(self._timeouts, -1)
        applies = not baseline.history.noised and not baseline.short_episodes
        early = self._record("terminal_runs", early & ~self._timeouts & applies)
        # Only a reset after the last terminal shows that that one is the true end.
        last = ahead(early, -1) & ~early
        reset = self._jumps | (self._far & ~self._recorded)
        reset[-1] = True
        # Beside real episodes of one step, a run may be more of them, whose resets landed close by.
        brief = self._terminals & ahead(self._terminals) & self._pairs & ~early
        close = self._flagged & self._pairs & ~early & ~self._far
        brief |= (close | (early & (stored.steps == 0) & ~ahead(early, -1))) & ~self._recorded
        self.counter_evidence["terminal_runs"] = (last & (self._timeouts | ~reset)) | brief
        self._terminals = self._terminals & ~early

    def _check_false_timeouts(self) -> None:
        stored, baseline = self._stored, self._baseline
        telling = baseline.visible_ends or (baseline.limit is not None and not stored.known[self._timeouts].any())
        goes_on = np.where(self._recorded, stored.chains, self._ordinary & telling & (not baseline.few_states))
        early = stored.steps + 1 != baseline.limit
        timeouts = stored.timeouts & self._timeouts & ~self._terminals
        false = self._record("false_timeouts", timeouts & self._pairs & goes_on & early)
        self.counter_evidence["false_timeouts"] = false & (~self._recorded | baseline.few_states)
        self._timeouts = self._timeouts & ~false

    def _check_jumps(self) -> None:
        baseline = self._baseline
        unflagged = self._jumps & ~self._flagged
        jumps = self._record("jumps", unflagged)
        self.counter_evidence["jumps"] = jumps & self._doubtful
        self.counter_evidence["reset_jumps"] = (
            jumps & self._has_reset_reward & ~self._recorded & baseline.rare_reset_reward
        )
        # A flag with no reset beside a reset with no flag: the flags are out of place, in no way that is understood.
        going_on = self._flagged & self._pairs & np.where(self._recorded, self._stored.chains, self._ordinary)
        going_on |= self.faults["terminal_runs"]
        self.counter_evidence["stray"] = unflagged & self._any(ahead(going_on, by) for by in NEARBY)
        if not baseline.gapped:
            self._timeouts = self._timeouts | jumps
        self.mended |= {"terminals": self._terminals, "timeouts": self._timeouts}

    def _check_borrowed_next(self) -> None:
        stored, baseline, flagged = self._stored, self._baseline, self._flagged
        ends, stored_ends = flagged & stored.chains & self._pairs, stored.terminals | stored.timeouts
        newly = ~stored_ends & (not baseline.recorded)
        as_a_rule = baseline.borrows_next & ~(ahead(flagged) & self._ordinary)
        borrowed = self._record("borrowed_next", ends & (self._large_steps | as_a_rule) & ~newly)
        into_padding = stored.chains & ahead(self.faults["padding"]) & (not baseline.recorded)
        continuing = self.faults["continuing"] = ends & ~borrowed & ~newly
        self.counter_evidence["borrowed_next"] = continuing & (not baseline.recorded)
        self.mended["next_lost"] = borrowed | (ends & newly) | into_padding
        self._end_cleared = stored_ends & ~flagged & ~self._certain & self._pairs
        # A reset row starts from the final observation.
        followed = self._end_cleared | ahead(self.faults["reset_rows"])
        self.mended["next_found"] = followed & ~stored.known & ~ahead(self._non_finite_in("observations"))

    def _check_non_finite(self) -> None:
        stored, baseline = self._stored, self._baseline
        in_next, in_rest = self._non_finite_in("next_observations"), self._non_finite_in(*CORE[:-1])
        # A row is worth keeping if its next observation is not needed, or was only a copy of the following row.
        spared = in_next & (self._terminals | ~stored.known | (stored.chains & (not baseline.recorded)))
        self.faults["non_finite"] = in_next | in_rest
        unwanted = self.faults["masked"] & baseline.drops_extras
        self.mended["dropped"] = self.mended["no_step"] | in_rest | (in_next & ~spared) | unwanted
        self.mended["next_lost"] |= spared

    def _check_numbering_and_inner_flags(self, origin: int) -> None:
        """Also marks where the mended episodes begin, from which `repair` numbers the rows."""
        stored, flagged = self._stored, self._flagged
        steps, backwards = stored.steps, self._masks["backwards"]["episode_ids"]
        self.faults["numbering"] = ahead(backwards, -1) | (steps < 0)
        stored_ends = stored.terminals | stored.timeouts
        inside = stored_ends & flagged & stored.same_episode & ~backwards & ~self._at_no_step
        inner = self._record("inner_flags", inside)
        # The ids and the states both say that the episode goes on, so it may be the flag that is wrong.
        self.counter_evidence["inner_flags"] = inner & self.faults["continuing"]
        ends = (flagged & (inner | ~inside)) | self.faults["jumps"] | self._at_no_step | backwards
        ends |= ~stored.same_episode & ~self._end_cleared
        # A piece that the ids had not set apart starts at step 0 only if it comes straight after a flagged end.
        known = ahead(flagged & self._pairs, -1) & ahead(stored.same_episode, -1)
        self.mended["begins"] = ahead(ends, -1)
        self.mended["begins"][0] |= origin == 0
        self.mended["start_known"] = known | (steps == 0)
        self.mended["unbroken"] = ahead(stored.linked | self._end_cleared, -1)

    def _check_undrawn_rewards(self) -> None:
        """Rewards that are unlike any inside an episode. Those at the longest length speak against `time_limit`."""
        stored, (low, high) = self._stored, self._baseline.rewards
        known = (stored.known & ~self.mended["next_lost"]) | self.mended["next_found"]
        kept = ~self.mended["dropped"]
        for side, rows in (("low", kept & (stored.rewards < low)), ("high", kept & (stored.rewards > high))):
            self.faults[f"undrawn {side}"] = rows & ~known & ~self._terminals
            self.counter_evidence[f"undrawn {side}"] = rows & (known | self._terminals)
        at_limit = self._terminals & (stored.steps + 1 >= self._baseline.longest)
        self.counter_evidence["time_limit"] = at_limit & ((stored.rewards < low) | (stored.rewards > high))


def _cut(block: Block, rows: slice) -> Block:
    return {name: values[rows] for name, values in block.items()}
