"""What all noise shares: the rows that it hits, one draw for each state, and the mark of what has changed."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from replaycli.edits.fields import check_priorities, known_rows
from replaycli.edits.output_checks import inner_flags, report_counts
from replaycli.edits.plan import Counts, Plan
from replaycli.edits.selection import Bitmask
from replaycli.edits.wholes import remade_whole
from replaycli.episodes.succession import equal_rows, next_episode, next_step, states_chain, with_previous_row
from replaycli.padding import state_names
from replaycli.reporting import Reporter, counted
from replaycli.schema import END_FLAGS, Array, Block, next_partners
from replaycli.store.buffer import Buffer
from replaycli.store.fillers import EditFillers
from replaycli.store.sharding.tasks import blocks_in

CORRUPTED = "corrupted"


@dataclass(frozen=True)
class NoisePlan(Plan):
    """Changes the fields in `names`. Each draw follows from the seed, the field's name and the row's number alone."""

    seed: int
    names: Sequence[str]
    hit: Bitmask | None
    """The rows to noise, if not all."""
    chained: Bitmask | None
    """For linked noise, the rows whose next observation is the observation of the row after."""
    wholes: tuple[str, ...]
    """The fields to make anew from their noised parts."""

    @property
    @abstractmethod
    def action(self) -> str:
        """What it does, for a note."""

    @abstractmethod
    def _draws(self, name: str, start: int, stop: int) -> Array:
        """The random numbers of a field for these rows, of shape (stop - start, *field.shape)."""

    @abstractmethod
    def _noised(self, name: str, block: Block, draws: Array, where: Array, counts: Counts) -> Array:
        """The field's new rows. `where` picks rows or single values."""

    @cached_property
    def _fillers(self) -> EditFillers:
        return EditFillers(self.fields)

    def rewrites(self, name: str) -> bool:
        return name in (*self.names, *self.wholes, CORRUPTED)

    def within(self, start: int, stop: int) -> NoisePlan:
        # Linked noise looks one row ahead.
        hit, chained = (mask and mask.excerpt(start, stop + 1) for mask in (self.hit, self.chained))
        return replace(self, rows=stop - start, hit=hit, chained=chained)

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        start, stop = first_row, first_row + len(block["terminals"])
        hit = np.ones(stop - start, bool) if self.hit is None else self.hit.unpack(start, stop)
        earlier = {after: now for now, after in next_partners(self.fields).items()}
        result, touched = dict(block), np.zeros_like(hit)
        for name in self.names:
            known = known_rows(name, block, self.fields)
            if self.chained is None or earlier.get(name) not in self.names:
                noise, where = self._draws(name, start, stop), hit & known
            else:
                noise, where = self._linked_draws(name, earlier[name], known, self.chained, hit, start)
            if (real := self._fillers.real(name, block)) is not None:
                real[~where] = False
                where = real
            result[name] = self._noised(name, block, noise, where, counts)
            changed = ~equal_rows(block[name], result[name])
            if name in END_FLAGS:
                counts["early_end", name] += inner_flags(result[name], block["episode_ids"])
            counts["changed", name] += int(np.count_nonzero(changed))
            touched |= changed
        result |= {name: remade_whole(name, result, self.fields, hit) for name in self.wholes}
        if "priorities" in self.names:
            check_priorities(result["priorities"], first_row, "add --clip 0 inf")
        if self.hit is not None:
            counts["missed", CORRUPTED] += int(np.count_nonzero(hit & ~touched))
            result[CORRUPTED] = touched | block.get(CORRUPTED, False)
        return result

    def report(self, counts: Counts, reporter: Reporter) -> None:
        report_counts(counts, reporter)
        if missed := counts["missed", CORRUPTED]:
            reporter.note(f"{CORRUPTED} is not set in {counted(missed, 'row')} where the noise changed nothing")

    def _linked_draws(
        self, name: str, partner: str, known: Array, chained: Bitmask, hit: Array, start: int
    ) -> tuple[Array, Array]:
        """The noise of a `next_` field, and where it applies: both as for the same value in its partner."""
        stop = start + len(hit)
        states = self._draws(partner, start, stop + 1)
        noise, where = self._draws(name, start, stop), hit.copy()
        links = np.flatnonzero(chained.unpack(start, stop) & known)
        noise[links] = states[links + 1]
        if self.hit is not None:
            where[links] = self.hit.unpack(start, min(stop + 1, self.hit.total))[links + 1]
        # A placeholder follows its row's observation.
        noise[~known] = states[:-1][~known]
        return noise, where


def chained_rows(buffer: Buffer, rows: range, reporter: Reporter) -> Bitmask:
    """For each of these rows, whether the row after starts from the state that it ends in."""
    with_next = range(rows.start, min(rows.stop + 1, len(buffer)))
    names = [*state_names(buffer.fields), "episode_ids", "episode_steps"]
    links = map(_chained_pairs, with_previous_row(blocks_in(buffer, with_next, names, reporter, "reading")))
    # The very last row has none after it.
    return Bitmask.of(chain(links, [np.zeros(int(bool(rows) and with_next == rows), bool)]))


def _chained_pairs(block: Block) -> Array:
    """The pairs of rows in which the first one's next state is the second one's state."""
    chained = next_step(block)
    # Where a timeout marks a goal and not a reset, the state carries over into the next episode.
    ends = np.flatnonzero(next_episode(block))
    chained[ends] = states_chain(block, ends)
    return chained
