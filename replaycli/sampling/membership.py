"""Which side each slot of a live buffer is on, and the groups that follow from that."""

from __future__ import annotations

import numpy as np

from replaycli.sampling.groups import SlotQueue
from replaycli.sampling.priorities import Priorities
from replaycli.schema import Array


class Membership:
    """The groups are `queues`, or with an `alpha` the trees of `priorities`.

    A slot's raw priority and then its serial number are set before it enters. The methods for one slot spare a training
    loop numpy's overhead, and leave the trees to `settle`.
    """

    def __init__(self, size: int, side_count: int, alpha: float | None) -> None:
        self.serials = np.full(size, -1, np.int64)
        self.sides = np.full(size, -1, np.int8)
        self.queues = [SlotQueue() for _ in range(side_count)]
        self.priorities = None if alpha is None else Priorities(np.zeros(size), self.sides, side_count, alpha)
        self._unsettled: list[int] = []

    def enter(self, slots: Array, sides: Array) -> None:
        """For distinct slots that are on no side."""
        self.sides[slots] = sides
        if self.priorities is not None:
            self.priorities.reweigh(slots)
            return
        for side, queue in enumerate(self.queues):
            if len(own := slots[sides == side]):
                queue.insert(*self._by_serial(own))

    def leave(self, slots: Array) -> None:
        sides = self.sides.take(slots)
        self.sides[slots] = -1
        if self.priorities is not None:
            self.priorities.reweigh(slots)
            return
        for side, queue in enumerate(self.queues):
            if len(own := slots[sides == side]):
                queue.remove(self._by_serial(own)[0])

    def enter_one(self, slot: int, side: int) -> None:
        if side >= 0:
            self.sides[slot] = side
            if self.priorities is None:
                self.queues[side].insert_one(self.serials.item(slot), slot)
            else:
                self._unsettled.append(slot)

    def leave_one(self, slot: int) -> None:
        if (side := self.sides.item(slot)) >= 0:
            self.sides[slot] = -1
            if self.priorities is None:
                self.queues[side].remove_one(self.serials.item(slot))
            else:
                self._unsettled.append(slot)

    def settle(self) -> None:
        if self._unsettled and self.priorities is not None:
            self.priorities.reweigh(np.array(self._unsettled))
            self._unsettled.clear()

    def _by_serial(self, slots: Array) -> tuple[Array, Array]:
        serials = self.serials.take(slots)
        order = serials.argsort(kind="stable")
        return serials[order], slots[order]
