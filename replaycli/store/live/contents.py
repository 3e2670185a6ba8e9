"""The rows that a live file holds in one state, in episode order or by serial number, and what changes between two."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, RowIndexError
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, Gather, in_c_order
from replaycli.store.live.rings import Rings
from replaycli.store.live.state import MIXED, State
from replaycli.store.metadata import Metadata


class OvertakenError(InputError):
    """Rows were evicted between being chosen and being read."""


class Contents:
    """Maps row and serial numbers to slots in one state. Rows that arrived out of order are sorted on first use."""

    def __init__(self, rings: Rings, state: State) -> None:
        self.rings, self.state = rings, state
        self.in_arrival_order = not (state.flags & MIXED or state.holes or state.marked_hi > state.marked_lo)
        self.episode_bounds: Array | None = None

    def slots_at(self, rows: Array) -> Array:
        return (rows + self.state.lo) % self.rings.sizes[0] if self.in_arrival_order else self._order.take(rows)

    def all_slots(self) -> Array:
        return self.rings.held(self.state) if self.in_arrival_order else self._order

    def find(self, serials: Array) -> tuple[Array, Array]:
        """The slot of each serial number, and whether its row is still there; if not, the slot means nothing."""
        slots, present = self._find_in(0, serials)
        if self.state.holes:
            present &= ~self.rings.is_hole(slots, self.state)
        if self.state.marked_hi > self.state.marked_lo:
            marked_slots, marked = self._find_in(1, serials)
            return np.where(marked, marked_slots, slots), present | marked
        return slots, present

    def _find_in(self, ring: int, serials: Array) -> tuple[Array, Array]:
        (lo, hi), size, base = self.state.span(ring), self.rings.sizes[ring], self.rings.sizes[0] if ring else 0
        column = self.rings.columns["serial"][base : base + size]
        first, rows = lo % size, hi - lo
        oldest = column.item(first)
        if not rows or column.item((hi - 1) % size) - oldest == rows - 1:
            ages = serials - oldest
            # Read as unsigned, a negative age is too large as well.
            return (ages + first) % size + base, ages.view(np.uint64) < rows
        older, newer = column[first : first + rows], column[: max(first + rows - size, 0)]
        ages = older.searchsorted(serials) + newer.searchsorted(serials)
        slots = (ages + first) % size
        return slots + base, (ages < rows) & (column.take(slots) == serials)

    @cached_property
    def _order(self) -> Array:
        slots, columns = self.rings.held(self.state), self.rings.columns
        return slots.take(np.lexsort((columns["episode_steps"].take(slots), columns["episode_ids"].take(slots))))


class RingBuffer(Buffer):
    """A buffer whose rows are some `Contents`. A read that a writer has overtaken is an error, never a torn row."""

    @abstractmethod
    def _contents(self) -> Contents: ...

    @property
    def metadata(self) -> Metadata:
        return self._contents().rings.metadata

    @property
    def store_once(self) -> bool:
        return bool(self._contents().rings.pools)

    def __len__(self) -> int:
        return self._contents().state.rows

    def _read(self, start: int, stop: int, names: list[str]) -> Block:
        return self._gatherer(names)(np.arange(start, stop))

    def _gatherer(self, names: list[str]) -> Gather:
        def gather(rows: Array) -> Block:
            contents = self._contents()
            return self._read_slots(contents, contents.slots_at(rows), names)

        return gather

    def _read_slots(self, contents: Contents, slots: Array, names: list[str]) -> Block:
        block = contents.rings.gatherer(names)(slots)
        if contents.rings.overwritten(slots, contents.state) is not None:
            raise OvertakenError(
                f"a writer has evicted rows of {self.path} since they were chosen; open it again with replaycli.open, "
                "which copies the rows of one moment"
            )
        return in_c_order(block)

    def _episode_bounds(self) -> Array:
        contents = self._contents()
        if contents.episode_bounds is None:
            contents.episode_bounds = self._scan_episode_bounds()
        return contents.episode_bounds


class FrozenView(RingBuffer):
    """A live buffer in one state, so that all the steps of a read number its rows alike. No rows are copied."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self._fixed = path, contents
        self.fields = contents.rings.fields(contents.state) if contents.rings.settings.fields_known else {}

    def serials(self) -> Array:
        return self._read_slots(self._fixed, self._fixed.all_slots(), ["serial"])["serial"]

    def by_serial(self, wanted: Array) -> Block:
        if wanted.size and wanted.dtype.kind not in "iu":
            raise RowIndexError(f"serial numbers must be integers, not {wanted.dtype}")
        slots, present = self._fixed.find(wanted.astype(np.int64).reshape(-1))
        if not present.all():
            raise RowIndexError(f"{self.path} has no row with the serial number {wanted.flat[present.argmin()]} now")
        return self._read_slots(self._fixed, slots.reshape(wanted.shape), list(self.fields))

    def close(self) -> None:
        """It has nothing of its own to release."""

    def _contents(self) -> Contents:
        return self._fixed

    def _checked(self, key: Any) -> Array:
        try:
            return super()._checked(key)
        except RowIndexError as error:
            raise RowIndexError(f"{error} (for the indices of a batch, use by_serial)") from None


def changes(rings: Rings, before: State, now: State) -> tuple[Array, Array]:
    """The slots that were emptied between two states, some perhaps earlier already, and those filled, oldest first.

    A slot can be in both. If a writer is running, check the new ones with `Rings.overwritten` after reading them.
    """
    gone = rings.slots(0, before.lo, min(now.lo, before.hi))
    new = rings.slots(0, max(before.hi, now.lo), now.hi)
    if now.holes and now.sweeps != before.sweeps:
        older = rings.slots(0, now.lo, max(now.lo, min(now.holes_end, before.hi)))
        gone, new = np.concatenate([gone, older[rings.is_hole(older, now)]]), new[~rings.is_hole(new, now)]
    if now.marked_lo != before.marked_lo:
        gone = np.concatenate([gone, rings.slots(1, before.marked_lo, min(now.marked_lo, before.marked_hi))])
    if now.marked_hi != before.marked_hi:
        new = np.concatenate([new, rings.slots(1, max(before.marked_hi, now.marked_lo), now.marked_hi)])
        new = new[rings.columns["serial"].take(new).argsort(kind="stable")]
    return gone, new
