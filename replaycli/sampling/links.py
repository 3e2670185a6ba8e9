"""The chains and whole episodes of a live buffer, kept up to date as rows come and go."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replaycli.episodes.succession import ended, episode_starts
from replaycli.sampling.runs import Runs
from replaycli.sampling.succession import follows
from replaycli.sampling.windows import Needs
from replaycli.schema import Array, Block


class Links:
    """The chains of a live buffer: each slot points to the next and the previous row of its chain, or else to itself.

    So it does not matter where a ring wraps, which ring a row went to, or how environments take turns. `add` and
    `evict` give the other slots whose windows may have become valid or invalid.
    """

    def __init__(self, size: int, needs: Needs, same: list[str], next_flags: list[str]) -> None:
        self._same, self._next_flags, self._ahead, self._behind = same, next_flags, needs.ahead, needs.behind
        self._runs = Runs(size) if needs.jumps else None
        self._episodes = WholeEpisodes(size, needs.episodes, same) if needs.episodes else None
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
        linked = follows(block, self._same, self._next_flags)
        before, after = slots[:-1].compress(linked), slots[1:].compress(linked)
        self._next[before], self._previous[after] = after, before
        apart = np.append(episode_starts(block["episode_ids"]), True)
        firsts = (apart[:-1] & ~opens).nonzero()[0].tolist()
        tails = [tail for row in firsts if (tail := self._join(slots.item(row), block, row)) is not None]
        for row in (apart[1:] & ~ended(block)).nonzero()[0].tolist():
            self._push_tail(slots.item(row), block, row)
        if self._runs is not None:
            for piece in np.split(slots, np.flatnonzero(~linked) + 1):
                self._runs.append(piece, self._previous.item(piece[0]))
        return self._episodes.add(slots, block) if self._episodes else _along(self._previous, tails, self._ahead)

    def add_one(self, slot: int, block: Block) -> int | None:
        """`add` for one row, without numpy's overhead. Gives the slot whose window this has made valid, if any.

        It is not for windows of whole episodes, and neither is `evict_one`.
        """
        self._opens[slot] = block["episode_steps"].item() == 0
        self._join(slot, block, 0)
        if not (block["terminals"].item() or block["timeouts"].item()):
            self._push_tail(slot, block, 0)
        if self._runs is not None:
            self._runs.append(np.array([slot]), self._previous.item(slot))
        chain = _along(self._previous, [slot], self._ahead + self._behind + 1)
        has_history = len(chain) > self._ahead + self._behind or self._opens[chain[-1]]
        return chain[self._ahead] if len(chain) > self._ahead and has_history else None

    def evict(self, slots: Array) -> list[int]:
        for slot in slots[self._is_tail.take(slots)].tolist():
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.take(slots), self._next.take(slots)
        self._next[before], self._previous[after] = before, after
        self._next[slots] = self._previous[slots] = slots
        if self._runs is not None:
            for slot in slots.tolist():
                self._runs.remove(slot)
        if self._episodes:
            return self._episodes.evict(slots)
        if not (self._ahead or self._behind):
            return []
        return self._cut_off(*(set(side.tolist()).difference(slots.tolist()) for side in (before, after)))

    def evict_one(self, slot: int) -> list[int]:
        """`evict` for one row. None of the slots that it gives has a valid window."""
        if slot in self._tail_ids:
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.item(slot), self._next.item(slot)
        self._next[before], self._previous[after] = before, after
        self._next[slot] = self._previous[slot] = slot
        if self._runs is not None:
            self._runs.remove(slot)
        return self._cut_off([before], [after])

    def valid(self, slots: Array) -> Array:
        if self._episodes:
            return self._episodes.valid(slots)
        valid = np.ones(len(slots), bool)
        if self._ahead:
            last = _followed(self._next, slots, self._ahead - 1)
            valid &= self._next.take(last) != last
        if self._behind:
            first = _followed(self._previous, slots, self._behind - 1)
            valid &= (self._previous.take(first) != first) | self._opens.take(first)
        return valid

    def ahead(self, slots: Array, rows: int, *, full: bool = False) -> Array:
        return _walk(self._next, slots, range(rows))

    def behind(self, slots: Array, rows: int) -> Array:
        return _walk(self._previous, slots, range(rows - 1, -1, -1))

    def reach(self, slots: Array) -> tuple[Array, Array]:
        assert self._runs is not None
        return self._runs.reach(slots)

    def at(self, slots: Array, offsets: Array) -> Array:
        assert self._runs is not None
        return self._runs.at(slots, offsets)

    def episodes(self, slots: Array, count: int) -> Array:
        assert self._episodes is not None
        return self._episodes.episodes(slots, count)

    def _cut_off(self, before: Iterable[int], after: Iterable[int]) -> list[int]:
        """The slots whose windows reached past these neighbours of evicted rows."""
        return _along(self._previous, before, self._ahead) + _along(self._next, after, self._behind)

    def _join(self, slot: int, block: Block, row: int) -> int | None:
        """Link a new row to its episode's tail if it continues that chain, and give the tail's slot.

        This is `follows` for one pair, without numpy's overhead. A tail is never a terminal or a timeout.
        """
        if (episode := block["episode_ids"].item(row)) not in self._tails:
            return None
        tail, step, values = self._pop_tail(episode)
        if block["episode_steps"].item(row) != step + 1 or self._values(block, row) != values:
            return None
        if not self._has_next(block, row):
            return None
        self._next[tail], self._previous[slot] = slot, tail
        return tail

    def _push_tail(self, slot: int, block: Block, row: int) -> None:
        if not self._has_next(block, row):
            return
        episode = block["episode_ids"].item(row)
        self._tails[episode] = slot, block["episode_steps"].item(row), self._values(block, row)
        self._tail_ids[slot], self._is_tail[slot] = episode, True

    def _pop_tail(self, episode: int) -> tuple[int, int, list[object]]:
        tail = self._tails.pop(episode)
        del self._tail_ids[tail[0]]
        self._is_tail[tail[0]] = False
        return tail

    def _has_next(self, block: Block, row: int) -> bool:
        return not self._next_flags or any(block[name][row] for name in self._next_flags)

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
        """For rows in the order of their episodes."""
        touched = []
        starts = np.flatnonzero(np.append(True, ~follows(block, self._same, []))).tolist()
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


def _walk(links: Array, slots: Array, places: range) -> Array:
    """(..., rows): each slot and those that the links lead on to, at these places in turn."""
    walked = np.empty((*slots.shape, len(places)), np.int64)
    walked[..., places[0]] = slots
    for place in places[1:]:
        walked[..., place] = slots = links.take(slots)
    return walked


def _followed(links: Array, slots: Array, times: int) -> Array:
    for _ in range(times):
        slots = links.take(slots)
    return slots


def _along(links: Array, starts: Iterable[int], rows: int) -> list[int]:
    """Up to `rows` slots of a chain, from each start on."""
    found = []
    for slot in starts:
        for _ in range(rows):
            found.append(slot)
            if slot == (slot := links.item(slot)):
                break
    return found
