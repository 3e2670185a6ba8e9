"""Which rows a window may join. A chain is a run of rows in which each `follows` the one before.

`Chains` indexes a finished buffer in one pass. `Links` and `WholeEpisodes` keep up with a live one as rows come and go.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replaycli.episodes.succession import continues, ended, episode_starts, next_episode, usable_next, with_previous_row
from replaycli.sampling.windows import Needs
from replaycli.schema import Array, Block


def follows(block: Block, same: list[str], *, known_next: bool) -> Array:
    """(N - 1,) flags for the pairs of consecutive rows that a window may hold both of.

    The `same` fields must not change. With `known_next`, the second row needs a usable next observation.
    """
    linked = continues(block)
    if same:
        linked &= _unchanged(block, same)
    if known_next:
        linked &= usable_next(block)[1:]
    return linked


def _unchanged(block: Block, names: list[str]) -> Array:
    """(N - 1,) flags for the pairs of consecutive rows in which these fields are equal."""
    equal = np.ones(len(block["terminals"]) - 1, bool)
    for name in names:
        equal &= (block[name][1:] == block[name][:-1]).all(tuple(range(1, block[name].ndim)))
    return equal


class Chains:
    """The chains of rows that are in episode order, where each is a range. It takes 10 bytes a chain.

    By chain, `bounds` has the first row, and then the row count; `opens` whether that row is step 0; and `leads`
    whether it starts as many whole episodes as the window needs.
    """

    def __init__(self, needs: Needs, bounds: Array, opens: Array, leads: Array) -> None:
        self._needs = needs
        self._bounds, self._opens, self._leads = self.arrays = bounds, opens, leads

    @classmethod
    def scan(cls, blocks: Iterable[Block], needs: Needs, same: list[str], *, known_next: bool) -> Chains:
        """From one pass over all rows. `same` and `known_next` are as in `follows`."""
        starts, opens, ends, succeeds, rows = [], [np.empty(0, bool)], [], [np.zeros(1, bool)], 0
        for block in with_previous_row(blocks):
            lasts = np.flatnonzero(~follows(block, same, known_next=known_next))
            firsts, offset = (lasts + 1, rows - 1) if rows else (np.append(0, lasts + 1), 0)
            starts.append(firsts + offset)
            opens.append(block["episode_steps"][firsts] == 0)
            ends.append(ended(block)[lasts])
            succeeds.append((next_episode(block) & _unchanged(block, same))[lasts])
            rows = offset + len(block["terminals"])
        bounds, from_step_0 = np.concatenate([*starts, [rows]]).astype(np.int64), np.concatenate(opens)
        leads = np.zeros(len(from_step_0), bool)
        if needs.episodes and (candidates := len(leads) - needs.episodes + 1) > 0:
            whole = from_step_0 & np.concatenate([*ends, ended(block)[-1:]])
            breaks = np.cumsum(~(whole & np.concatenate(succeeds)))
            leads[:candidates] = whole[:candidates] & (breaks[-candidates:] == breaks[:candidates])
        return cls(needs, bounds, from_step_0, leads)

    def valid(self, rows: Array) -> Array:
        """Whether each row has what its window needs."""
        chain, needs = self._chain_of(rows), self._needs
        before = rows - self._bounds[chain]
        if needs.episodes:
            leading: Array = (before == 0) & self._leads[chain]
            return leading
        valid: Array = (rows + needs.ahead < self._bounds[chain + 1]) & ((before >= needs.behind) | self._opens[chain])
        return valid

    def ahead(self, slots: Array, rows: int) -> Array:
        window: Array = slots[:, None] + np.arange(rows)
        if rows > self._needs.ahead + 1:
            np.minimum(window, self._bounds[self._chain_of(slots) + 1, None] - 1, out=window)
        return window

    def behind(self, slots: Array, rows: int) -> Array:
        window: Array = np.maximum(slots[:, None] + np.arange(1 - rows, 1), self._bounds[self._chain_of(slots), None])
        return window

    def episodes(self, slots: Array, count: int) -> Array:
        chains = self._chain_of(slots)[:, None] + np.arange(count)
        starts, stops = self._bounds[chains, None], self._bounds[chains + 1, None]
        window: Array = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
        return window

    def _chain_of(self, rows: Array) -> Array:
        return self._bounds.searchsorted(rows, "right") - 1


class Links:
    """The chains of a live buffer: each slot points to the next and the previous row of its chain, or else to itself.

    So it does not matter where a ring wraps, which ring a row went to, or how environments take turns. `add` and
    `evict` give the other slots whose windows may have become valid or invalid.
    """

    def __init__(self, size: int, needs: Needs, same: list[str], *, known_next: bool) -> None:
        self._same, self._known_next = same, known_next
        # A window needs `reach` rows on one side of the drawn one.
        self._forwards, self._reach = bool(needs.ahead), needs.ahead or needs.behind
        self._next: Array = np.arange(size, dtype=np.int32 if size < 1 << 31 else np.int64)
        self._previous: Array = self._next.copy()
        self._opens = np.zeros(size, bool)
        self._is_tail = np.zeros(size, bool)
        # The newest row of each episode that has not ended: its slot, step and `same` values by id, and id by slot.
        self._tails: dict[int, tuple[int, int, list[object]]] = {}
        self._tail_ids: dict[int, int] = {}

    def add(self, slots: Array, block: Block) -> list[int]:
        order = block["episode_ids"].argsort(kind="stable")
        slots, block = slots[order], {name: values[order] for name, values in block.items()}
        self._opens[slots] = opens = block["episode_steps"] == 0
        linked = follows(block, self._same, known_next=self._known_next)
        before, after = slots[:-1].compress(linked), slots[1:].compress(linked)
        self._next[before], self._previous[after] = after, before
        apart = np.append(episode_starts(block["episode_ids"]), True)
        firsts = (apart[:-1] & ~opens).nonzero()[0].tolist()
        tails = [tail for row in firsts if (tail := self._join(slots.item(row), block, row)) is not None]
        for row in (apart[1:] & ~ended(block)).nonzero()[0].tolist():
            self._push_tail(slots.item(row), block, row)
        return _along(self._previous, tails, self._reach) if self._forwards else []

    def add_one(self, slot: int, block: Block) -> int | None:
        """`add` for one row, without numpy's overhead. Gives the slot whose window this has made valid, if any."""
        self._opens[slot] = block["episode_steps"].item() == 0
        self._join(slot, block, 0)
        if not (block["terminals"].item() or block["timeouts"].item()):
            self._push_tail(slot, block, 0)
        chain = _along(self._previous, [slot], self._reach + 1)
        if self._forwards:
            return chain[-1] if len(chain) > self._reach else None
        return slot if len(chain) > self._reach or self._opens[chain[-1]] else None

    def evict(self, slots: Array) -> list[int]:
        for slot in slots[self._is_tail.take(slots)].tolist():
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.take(slots), self._next.take(slots)
        self._next[before], self._previous[after] = before, after
        self._next[slots] = self._previous[slots] = slots
        if not self._reach:
            return []
        return self._cut_off(set((before if self._forwards else after).tolist()).difference(slots.tolist()))

    def evict_one(self, slot: int) -> list[int]:
        """`evict` for one row. None of the slots that it gives has a valid window."""
        if slot in self._tail_ids:
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.item(slot), self._next.item(slot)
        self._next[before], self._previous[after] = before, after
        self._next[slot] = self._previous[slot] = slot
        return self._cut_off([before if self._forwards else after])

    def valid(self, slots: Array) -> Array:
        if not self._reach:
            return np.ones(len(slots), bool)
        links = self._next if self._forwards else self._previous
        for _ in range(self._reach - 1):
            slots = links.take(slots)
        goes_on: Array = links.take(slots) != slots
        return goes_on if self._forwards else goes_on | self._opens.take(slots)

    def ahead(self, slots: Array, rows: int) -> Array:
        return np.ascontiguousarray(_walk(self._next, slots, rows).T, np.int64)

    def behind(self, slots: Array, rows: int) -> Array:
        return np.ascontiguousarray(_walk(self._previous, slots, rows)[::-1].T, np.int64)

    def _cut_off(self, neighbours: Iterable[int]) -> list[int]:
        """The slots whose windows reached past these neighbours of evicted rows."""
        return _along(self._previous if self._forwards else self._next, neighbours, self._reach)

    def _join(self, slot: int, block: Block, row: int) -> int | None:
        """Link a new row to its episode's tail if it continues that chain, and give the tail's slot.

        This is `follows` for one pair, without numpy's overhead. A tail is never a terminal or a timeout.
        """
        if (episode := block["episode_ids"].item(row)) not in self._tails:
            return None
        tail, step, values = self._pop_tail(episode)
        if block["episode_steps"].item(row) != step + 1 or self._values(block, row) != values:
            return None
        if self._known_next and not (block["next_known"][row] or block["terminals"][row]):
            return None
        self._next[tail], self._previous[slot] = slot, tail
        return tail

    def _push_tail(self, slot: int, block: Block, row: int) -> None:
        episode = block["episode_ids"].item(row)
        self._tails[episode] = slot, block["episode_steps"].item(row), self._values(block, row)
        self._tail_ids[slot], self._is_tail[slot] = episode, True

    def _pop_tail(self, episode: int) -> tuple[int, int, list[object]]:
        tail = self._tails.pop(episode)
        del self._tail_ids[tail[0]]
        self._is_tail[tail[0]] = False
        return tail

    def _values(self, block: Block, row: int) -> list[object]:
        return [block[name][row].tolist() for name in self._same]


class WholeEpisodes:
    """The runs of `count` complete episodes in a live buffer. Ids are one apart exactly when episodes were adjacent.

    `add` and `evict` give the first slots of the runs that may have become valid or invalid.
    """

    def __init__(self, size: int, count: int, same: list[str]) -> None:
        self._count, self._same = count, same
        self._ids = np.full(size, -1, np.int64)
        self._leads = np.zeros(size, bool)
        self._running: dict[int, _Piece] = {}
        self._whole: dict[int, tuple[Array, list[object]]] = {}
        # By whole episode, the slots of any rows after its first end, which part it from the next episode.
        self._overrun: dict[int, set[int]] = {}

    def add(self, slots: Array, block: Block) -> list[int]:
        order, touched = block["episode_ids"].argsort(kind="stable"), []
        slots, block = slots[order], {name: values[order] for name, values in block.items()}
        starts = np.flatnonzero(np.append(True, ~follows(block, self._same, known_next=False))).tolist()
        ends = ended(block)
        for start, stop in zip(starts, [*starts[1:], len(slots)], strict=True):
            episode, value = block["episode_ids"].item(start), [block[name][start].tolist() for name in self._same]
            piece = self._running.pop(episode, None) or _Piece([], 0, value)
            if episode in self._whole:
                self._ids[slots[start:stop]] = episode
                self._overrun.setdefault(episode, set()).update(slots[start:stop].tolist())
                touched += self._recheck(episode)
            elif piece.value == value and piece.rows == block["episode_steps"][start]:
                self._ids[slots[start:stop]] = episode
                piece.parts.append(slots[start:stop])
                if ends[stop - 1]:
                    self._whole[episode] = np.concatenate(piece.parts), value
                    touched += self._recheck(episode)
                else:
                    self._running[episode] = piece._replace(rows=piece.rows + stop - start)
        return touched

    def evict(self, slots: Array) -> list[int]:
        episodes, touched = set(self._ids.take(slots).tolist()), []
        self._ids[slots] = -1
        for episode in episodes:
            self._running.pop(episode, None)
            if episode in self._overrun and (self._ids.take(self._whole[episode][0]) == episode).all():
                # Only rows after its end have gone, from the other ring.
                self._overrun[episode].difference_update(slots.tolist())
                touched += self._recheck(episode)
            elif (whole := self._whole.pop(episode, None)) is not None:
                self._overrun.pop(episode, None)
                self._leads[whole[0][0]] = False
                touched += [whole[0].item(0), *self._recheck(episode)]
        return touched

    def valid(self, slots: Array) -> Array:
        return self._leads.take(slots)

    def episodes(self, slots: Array, count: int) -> Array:
        found = [self._whole[first + later][0] for first in self._ids.take(slots).tolist() for later in range(count)]
        window = np.empty((len(found), max(map(len, found))), np.int64)
        for row, episode in zip(window, found, strict=True):
            row[: len(episode)], row[len(episode) :] = episode, episode[-1]
        return window.reshape(len(slots), count, -1)

    def _recheck(self, changed: int) -> list[int]:
        """Work out anew which of the runs that include an episode are valid, and give their first slots."""
        firsts = []
        for first in range(changed - self._count + 1, changed + 1):
            if (whole := self._whole.get(first)) is not None:
                run = (self._whole.get(first + later) for later in range(1, self._count))
                joined = not any(map(self._overrun.get, range(first, first + self._count - 1)))
                firsts.append(whole[0].item(0))
                self._leads[firsts[-1]] = joined and all(other is not None and other[1] == whole[1] for other in run)
        return firsts


class _Piece(NamedTuple):
    """An episode's rows from step 0 so far, and the value of the `same` fields in all of them."""

    parts: list[Array]
    rows: int
    value: list[object]


def _walk(links: Array, slots: Array, rows: int) -> Array:
    """(rows, B): each slot, and those that the links lead on to."""
    walked = np.empty((rows, len(slots)), links.dtype)
    walked[0] = slots
    for row in range(1, rows):
        walked[row] = links.take(walked[row - 1])
    return walked


def _along(links: Array, starts: Iterable[int], rows: int) -> list[int]:
    """Up to `rows` slots of a chain, from each start on."""
    found = []
    for slot in starts:
        for _ in range(rows):
            found.append(slot)
            if slot == (slot := links.item(slot)):
                break
    return found
