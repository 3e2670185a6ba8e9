"""The complete episodes of a live buffer, kept up as rows come and go."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from replaycli.schema import Array, Block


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

    def add(self, slots: Array, block: Block) -> list[int]:
        ids, steps = block["episode_ids"], block["episode_steps"]
        self._ids[slots] = ids
        order, touched = ids.argsort(kind="stable"), []
        for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            episode, last = ids.item(rows[0]), rows[-1]
            value = [block[name][last].tolist() for name in self._same]
            piece = self._running.pop(episode, None) or _Piece([], 0, value)
            constant = piece.value == value and all(
                (block[name][rows] == block[name][last]).all() for name in self._same
            )
            if not constant or piece.rows + len(rows) != steps[last] + 1:
                continue
            piece.parts.append(slots[rows])
            if block["terminals"][last] or block["timeouts"][last]:
                self._whole[episode] = np.concatenate(piece.parts), value
                touched += self._review(episode)
            else:
                self._running[episode] = piece._replace(rows=piece.rows + len(rows))
        return touched

    def evict(self, slots: Array) -> list[int]:
        episodes, touched = set(self._ids.take(slots).tolist()), []
        self._ids[slots] = -1
        for episode in episodes:
            self._running.pop(episode, None)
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
                firsts.append(whole[0].item(0))
                self._leads[firsts[-1]] = all(other is not None and other[1] == whole[1] for other in run)
        return firsts
