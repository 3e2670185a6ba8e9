"""Which row follows which in a live buffer, kept up as rows come and go."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replaycli.episodes.succession import ended, episode_starts
from replaycli.sampling.finished import follows
from replaycli.sampling.windows import Needs
from replaycli.schema import Array, Block


class Links:
    """Each slot points to the next and the previous row of its chain, or else to itself.

    So it does not matter where a ring wraps, which ring a row went to, or how environments take turns. `add` and
    `evict` give the other slots whose windows may have become valid or invalid.
    """

    def __init__(self, size: int, needs: Needs, same: list[str], *, known_next: bool) -> None:
        self._needs, self._same, self._known_next = needs, same, known_next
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
        return _along(self._previous, tails, self._needs.ahead)

    def add_one(self, slot: int, block: Block) -> int | None:
        """`add` for one row, without numpy's overhead. Gives the slot whose window this has made valid, if any."""
        self._opens[slot] = block["episode_steps"].item() == 0
        self._join(slot, block, 0)
        if not (block["terminals"].item() or block["timeouts"].item()):
            self._push_tail(slot, block, 0)
        needs = self._needs
        chain = _along(self._previous, [slot], (needs.ahead or needs.behind) + 1)
        if needs.ahead:
            return chain[-1] if len(chain) > needs.ahead else None
        return slot if len(chain) > needs.behind or self._opens[chain[-1]] else None

    def evict(self, slots: Array) -> list[int]:
        for slot in slots[self._is_tail.take(slots)].tolist():
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.take(slots), self._next.take(slots)
        self._next[before], self._previous[after] = before, after
        self._next[slots] = self._previous[slots] = slots
        if not (self._needs.ahead or self._needs.behind):
            return []
        return self._cut_off(set((before if self._needs.ahead else after).tolist()).difference(slots.tolist()))

    def evict_one(self, slot: int) -> list[int]:
        """`evict` for one row. None of the slots that it gives has a valid window."""
        if slot in self._tail_ids:
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.item(slot), self._next.item(slot)
        self._next[before], self._previous[after] = before, after
        self._next[slot] = self._previous[slot] = slot
        return self._cut_off([before if self._needs.ahead else after])

    def valid(self, slots: Array) -> Array:
        needs = self._needs
        if not (needs.ahead or needs.behind):
            return np.ones(len(slots), bool)
        links = self._next if needs.ahead else self._previous
        for _ in range((needs.ahead or needs.behind) - 1):
            slots = links.take(slots)
        goes_on: Array = links.take(slots) != slots
        return goes_on if needs.ahead else goes_on | self._opens.take(slots)

    def ahead(self, slots: Array, rows: int) -> Array:
        return np.ascontiguousarray(_walk(self._next, slots, rows).T, np.int64)

    def behind(self, slots: Array, rows: int) -> Array:
        return np.ascontiguousarray(_walk(self._previous, slots, rows)[::-1].T, np.int64)

    def _cut_off(self, neighbours: Iterable[int]) -> list[int]:
        """The slots whose windows reached past these neighbours of evicted rows."""
        needs = self._needs
        return _along(self._previous if needs.ahead else self._next, neighbours, needs.ahead or needs.behind)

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


def _walk(links: Array, slots: Array, rows: int) -> Array:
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


# JOINED: The complete episodes of a live buffer, kept up as rows come and go.


class _Piece(NamedTuple):
    """An episode's rows from step 0 so far, and the value of the `same` fields in all of them."""

    parts: list[Array]
    rows: int
    value: list[object]


class WholeEpisodes:
    """Finds runs of `count` episodes by their ids, which are one apart exactly when one followed the other."""

    def __init__(self, size: int, count: int, same: list[str]) -> None:
        self._count, self._same = count, same
        self._ids = np.full(size, -1, np.int64)
        self._leads = np.zeros(size, bool)
        self._running: dict[int, _Piece] = {}
        self._whole: dict[int, tuple[Array, list[object]]] = {}
        # Episodes that have rows after their first terminal or timeout, which part them from the next episode.
        self._overrun: set[int] = set()

    def add(self, slots: Array, block: Block) -> list[int]:
        """Take in new rows, and give the first slots of the runs that may have become valid or invalid."""
        order, touched = block["episode_ids"].argsort(kind="stable"), []
        slots, block = slots[order], {name: values[order] for name, values in block.items()}
        starts = np.flatnonzero(np.append(True, ~follows(block, self._same, known_next=False))).tolist()
        ends = ended(block)
        for start, stop in zip(starts, [*starts[1:], len(slots)], strict=True):
            episode, value = block["episode_ids"].item(start), [block[name][start].tolist() for name in self._same]
            piece = self._running.pop(episode, None) or _Piece([], 0, value)
            if episode in self._whole:
                self._overrun.add(episode)
                touched += self._review(episode)
            elif piece.value == value and piece.rows == block["episode_steps"][start]:
                self._ids[slots[start:stop]] = episode
                piece.parts.append(slots[start:stop])
                if ends[stop - 1]:
                    self._whole[episode] = np.concatenate(piece.parts), value
                    touched += self._review(episode)
                else:
                    self._running[episode] = piece._replace(rows=piece.rows + stop - start)
        return touched

    def evict(self, slots: Array) -> list[int]:
        episodes, touched = set(self._ids.take(slots).tolist()), []
        self._ids[slots] = -1
        for episode in episodes:
            self._running.pop(episode, None)
            self._overrun.discard(episode)
            if (whole := self._whole.pop(episode, None)) is not None:
                self._leads[whole[0][0]] = False
                touched += [whole[0].item(0), *self._review(episode)]
        return touched

    def valid(self, slots: Array) -> Array:
        return self._leads.take(slots)

    def episodes(self, slots: Array, count: int) -> Array:
        found = [self._whole[first + later][0] for first in self._ids.take(slots).tolist() for later in range(count)]
        window = np.empty((len(found), max(map(len, found))), np.int64)
        for row, episode in zip(window, found, strict=True):
            row[: len(episode)], row[len(episode) :] = episode, episode[-1]
        return window.reshape(len(slots), count, -1)

    def _review(self, changed: int) -> list[int]:
        """Work out anew which of the runs that include an episode are there, and give their first slots."""
        firsts = []
        for first in range(changed - self._count + 1, changed + 1):
            if (whole := self._whole.get(first)) is not None:
                run = (self._whole.get(first + later) for later in range(1, self._count))
                joined = self._overrun.isdisjoint(range(first, first + self._count - 1))
                firsts.append(whole[0].item(0))
                self._leads[firsts[-1]] = joined and all(other is not None and other[1] == whole[1] for other in run)
        return firsts
