"""Finds the stretches of like items in a file's lists, and learns their patterns as it meets them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replaycli.schema import Array
from replaycli.sources.pickles.budget import count_bytes
from replaycli.sources.pickles.streaming.machine import APPENDS, IrregularError, Opcode, OpcodeReader
from replaycli.sources.pickles.streaming.patterns import (
    FEWEST_ITEMS,
    UNSURE_ITEMS,
    Pattern,
    items_ahead,
    pattern_key,
)
from replaycli.sources.pickles.streaming.window import Frames, Window

WINDOW_ITEMS, LEAST_WINDOW_BYTES, MOST_WINDOW_BYTES = 1 << 14, 1 << 20, 1 << 23
# The plain path is quicker if a machine has to run more opcodes than so many, and one for every few bytes.
FREE_OPCODES, _BYTES_PER_OPCODE = 150_000, 24
_MOST_NEW_PATTERNS, _MOST_SIZES = 12, 4
_IDLE_WINDOWS = 4
_PRUNINGS = 3


class Stretch(NamedTuple):
    """Matches that follow each other in the file."""

    first: int
    count: int  # type: ignore[assignment]
    puts: int
    end: int
    """The position after them."""


class Scanner:
    """Stretches are those of the current `window`. `before_moving` is called before that changes."""

    def __init__(self, reader: OpcodeReader) -> None:
        self._reader, self._frames = reader, Frames(reader.data)
        self.window = Window(reader.data, self._frames, 0, 0)
        self.patterns: list[Pattern] = []
        self.before_moving: Callable[[], None] = lambda: None
        self.one_by_one = False
        """Whether each item is appended alone, as in protocol 0."""
        self._numbers: dict[tuple[object, ...], int] = {}
        self._sightings: Counter[tuple[object, ...]] = Counter()
        self._idle: dict[int, int] = {}
        """For the patterns that are searched for: in how many windows in a row they had no item."""
        self._starts = self._ends = self._matched = self._breaks = self._put_sums = np.empty(0, np.int64)
        self._spent = self._position = 0

    def spend(self, opcodes: int) -> None:
        """Count slow work. Raises IrregularError once there has been too much for the bytes that were passed."""
        self._spent += opcodes
        if self._spent > FREE_OPCODES + max(self._position, self.window.stop) // _BYTES_PER_OPCODE:
            raise IrregularError

    def passed(self, position: int) -> None:
        if position > self._position:
            count_bytes(position - self._position)
            self._position = position

    def stretches(self, position: int, *, is_lifted: bool) -> Iterator[Stretch]:
        """The items from `position` on, as far as they can be lifted. The list may have some that are, `is_lifted`."""
        learned_at = None
        while True:
            chain, is_whole = self._chain(position)
            count = sum(stop - first for first, stop in chain)
            count -= 0 if is_whole or self.one_by_one else UNSURE_ITEMS
            for stretch in self._first_items(chain, count):
                position, is_lifted = stretch.end, True
                yield stretch
            if is_whole:
                return
            if count > 0 and self._is_near_end(last := chain[-1][1] - 1):
                self._move(position, 0, {int(self._matched[last])}, MOST_WINDOW_BYTES)
            elif position == learned_at or not self._learn(position, is_lifted):
                return
            else:
                learned_at = position

    def _first_items(self, chain: list[tuple[int, int]], count: int) -> Iterator[Stretch]:
        for first, stop in chain:
            if (own := min(stop - first, count)) <= 0:
                return
            puts, count = self._put_sums[first + own] - self._put_sums[first], count - own
            yield Stretch(first, own, int(puts), self.window.position_of(int(self._ends[first + own - 1])))

    def items_in(self, stretches: Sequence[Stretch], bases: Sequence[int]) -> tuple[Array, Array, Array]:
        """For each item of some stretches: its place, its pattern's number, and the index of its first put."""
        firsts, counts = np.array([(one.first, one.count) for one in stretches]).T
        matches = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        numbers = self._matched[matches]
        self._idle.update(dict.fromkeys(self._idle.keys() & np.flatnonzero(np.bincount(numbers)).tolist(), 0))
        return (
            self._starts[matches],
            numbers,
            self._put_sums[matches] + np.repeat(bases - self._put_sums[firsts], counts),
        )

    def _chain(self, position: int) -> tuple[list[tuple[int, int]], bool]:
        """The matches that follow each other from `position` on, as ranges; and whether APPENDS comes after them."""
        if not self.window.start <= position < self.window.stop:
            return [], False
        chain, place = [], self.window.place_of(position)
        while (first := int(self._starts.searchsorted(place))) < len(self._starts) and self._starts[first] == place:
            last = int(self._breaks[self._breaks.searchsorted(first)])
            chain.append((first, last + 1))
            place = int(self._ends[last])
        return chain, bool(chain) and not self.one_by_one and self.window.codes[place] == APPENDS

    def _is_near_end(self, match: int) -> bool:
        """Whether it is likely the window's end that has stopped a chain at a match, and no item of a new pattern."""
        is_near = self.window.size - self._ends[match] < (2 + _PRUNINGS) * (self._ends[match] - self._starts[match])
        return bool(is_near) and self.window.stop < len(self._reader.data)

    def _learn(self, position: int, is_lifted: bool) -> bool:
        """Get ready for the items at `position`. False if they are not to be lifted, or if nothing more can be done."""
        items, opcodes = items_ahead(self._reader.opcodes(position), position, one_by_one=self.one_by_one)
        self.spend(opcodes)
        alike: dict[tuple[object, ...], list[list[Opcode]]] = {}
        for item in items:
            alike.setdefault(pattern_key(item), []).append(item)
        if not items or len(alike.keys() - self._numbers.keys()) > _MOST_NEW_PATTERNS or _are_episodes(items):
            return False
        self._sightings.update({key: len(own) for key, own in alike.items()})
        if not is_lifted and max(len(items), *map(self._sightings.__getitem__, alike)) < FEWEST_ITEMS:
            return False
        is_new = False
        for key, own in alike.items():
            if (number := self._numbers.setdefault(key, len(self.patterns))) == len(self.patterns):
                self.patterns.append(Pattern(own[0], one_by_one=self.one_by_one))
            if not self.patterns[number].fits(own):
                self.before_moving()
                self.patterns[number].widen(own)
                is_new = True
            is_new |= number not in self._idle
        # The items that are held back, and those that show them to be whole, must lie in one window.
        reach = 2 * (items[-1][-1][2] - position) + 64
        if not is_new and min(position + reach, len(self._reader.data)) <= self.window.stop:
            return False
        # More may soon have to be learned, so this window is small.
        self._move(position, reach, {self._numbers[key] for key in alike}, LEAST_WINDOW_BYTES)
        return True

    def _move(self, position: int, reach: int, wanted: set[int], most: int) -> None:
        """Read a window at `position`, and find the matches of all patterns that are in use."""
        self.before_moving()
        # A pattern of a few bytes can match in a great many places, so it is not looked for in a large window.
        self._idle = dict.fromkeys(wanted, 0) | {
            number: idle + 1
            for number, idle in self._idle.items()
            if idle < _IDLE_WINDOWS and (reach <= LEAST_WINDOW_BYTES or not self.patterns[number].is_number)
        }
        usual = WINDOW_ITEMS * min(self.patterns[number].size for number in self._idle)
        size = max(reach, LEAST_WINDOW_BYTES, min(usual, most))
        self.passed(position)
        self.window = Window(self._reader.data, self._frames, position, size)
        self.spend(len(self._idle) * (100 + self.window.size // 2000))
        found = [self.patterns[number].matches(self.window, self.spend) for number in self._idle]
        starts, ends = map(np.concatenate, zip(*found, strict=True))
        numbers = np.repeat(list(self._idle), [len(own) for own, _ in found])
        if np.count_nonzero([len(own) for own, _ in found]) > 1:
            # Of two matches at one place, the shorter is the start of the longer.
            order = np.argsort(starts * (self.window.size + 1) - ends, kind="stable")
            order = order[np.diff(starts[order], prepend=-1) > 0]
            starts, ends, numbers = starts[order], ends[order], numbers[order]
        # Matches within an item would cut its chain at each row. Most of them soon lead nowhere, unlike items.
        for _ in range(0 if self.one_by_one else _PRUNINGS):
            if 16 * np.count_nonzero(ends[:-1] != starts[1:]) > len(starts):
                goes_on = self.window.codes == APPENDS
                goes_on[starts] = True
                kept = goes_on[ends]
                starts, ends, numbers = starts[kept], ends[kept], numbers[kept]
        self._starts, self._ends, self._matched = starts, ends, numbers
        self._breaks = np.flatnonzero(ends != np.append(starts[1:], -1))
        puts = np.array([len(pattern.puts) for pattern in self.patterns])
        self._put_sums = np.append(0, np.cumsum(puts[numbers]))


def _are_episodes(items: list[list[Opcode]]) -> bool:
    """Short episodes have too many sizes for patterns of their own. The first item is long for the names in it."""
    sizes = set(map(len, items[1:]))
    return len(sizes) > _MOST_SIZES and max(sizes) > 2 * min(sizes)
