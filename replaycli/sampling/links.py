"""Which row follows which in a live buffer, kept up as rows come and go."""

from __future__ import annotations

import numpy as np

from replaycli.sampling.chains import follows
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
        # The newest row of each episode that has not ended: its slot and fields by id, and its id by slot.
        self._tails: dict[int, tuple[int, Block]] = {}
        self._tail_ids: dict[int, int] = {}

    def add(self, slots: Array, block: Block) -> list[int]:
        self._opens[slots] = block["episode_steps"] == 0
        episodes = block["episode_ids"][block["episode_steps"] > 0] if self._tails else block["episode_ids"][:0]
        tails = [self._pop_tail(episode) for episode in self._tails.keys() & set(episodes.tolist())]
        if tails:
            slots = np.concatenate([[slot for slot, _ in tails], slots])
            block = {name: np.concatenate([*(row[name] for _, row in tails), block[name]]) for name in block}
        ids = block["episode_ids"]
        if len(ids) > 1 and np.count_nonzero(ids[1:] < ids[:-1]):
            order = ids.argsort(kind="stable")
            slots, block = slots[order], {name: values[order] for name, values in block.items()}
            ids = block["episode_ids"]
        linked = follows(block, self._same, known_next=self._known_next)
        before, after = slots[:-1].compress(linked), slots[1:].compress(linked)
        self._next[before], self._previous[after] = after, before
        is_last: Array = ~(block["terminals"] | block["timeouts"])
        is_last[:-1] &= ids[1:] != ids[:-1]
        for row in is_last.nonzero()[0].tolist():
            episode, slot = ids.item(row), slots.item(row)
            self._tails[episode] = slot, {name: values[row : row + 1].copy() for name, values in block.items()}
            self._tail_ids[slot], self._is_tail[slot] = episode, True
        return _along(self._previous, [slot for slot, _ in tails], self._needs.ahead)

    def evict(self, slots: Array) -> list[int]:
        for slot in slots[self._is_tail.take(slots)].tolist():
            self._pop_tail(self._tail_ids[slot])
        before, after = self._previous.take(slots), self._next.take(slots)
        self._next[before], self._previous[after] = before, after
        self._next[slots] = self._previous[slots] = slots
        needs = self._needs
        if not (needs.ahead or needs.behind):
            return []
        neighbours = set((before if needs.ahead else after).tolist()).difference(slots.tolist())
        return _along(self._previous if needs.ahead else self._next, list(neighbours), needs.ahead or needs.behind)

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

    def _pop_tail(self, episode: int) -> tuple[int, Block]:
        slot, row = self._tails.pop(episode)
        del self._tail_ids[slot]
        self._is_tail[slot] = False
        return slot, row


def _walk(links: Array, slots: Array, rows: int) -> Array:
    walked = np.empty((rows, len(slots)), links.dtype)
    walked[0] = slots
    for row in range(1, rows):
        walked[row] = links.take(walked[row - 1])
    return walked


def _along(links: Array, starts: list[int], rows: int) -> list[int]:
    """Up to `rows` slots of a chain, from each start on."""
    found = []
    for slot in starts:
        for _ in range(rows):
            found.append(slot)
            if slot == (slot := links.item(slot)):
                break
    return found
