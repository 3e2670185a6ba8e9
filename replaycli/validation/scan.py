"""Adds up the verdicts on a range of rows, in a form that can be pickled and joined to the next range's."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np

from replaycli.reporting import Reporter
from replaycli.schema import Array, Block, members
from replaycli.seeds import random_stream, splitmix64
from replaycli.store.buffer import Buffer
from replaycli.validation.baseline import Baseline
from replaycli.validation.checks import RowCount
from replaycli.validation.episode_checks import Ending, Lengths
from replaycli.validation.row_checks import Verdicts, check_rows

# Shorter episodes may be alike by chance.
SHORTEST_DUPLICATE, SHORTEST_AMONG_FEW_STATES = 3, 50


def scan_rows(baseline: Baseline, buffer: Buffer, rows: range, reporter: Reporter) -> Scan:
    """Reads the range, and a few rows on either side of it."""
    scan = Scan(baseline, rows.start)
    with reporter.progress("checking", len(rows)) as advance:
        for verdicts in check_rows(buffer, baseline, rows.start, rows.stop):
            scan.add(verdicts)
            advance(len(verdicts.rows["terminals"]))
    return scan


class Scan:
    """The faults and counter-evidence in rows `start` to `stop`. Joined scans equal one scan of all their rows."""

    def __init__(self, baseline: Baseline, start: int) -> None:
        self.baseline = baseline
        self.start = self.stop = start
        self.faults: defaultdict[str, RowCount] = defaultdict(RowCount)
        self.counter_evidence: defaultdict[str, RowCount] = defaultdict(RowCount)
        self.non_finite_fields: dict[str, set[int]] = {}
        """With the dimensions that are hit, for those that have names."""
        self.faulty_fields: defaultdict[str, set[str]] = defaultdict(set)
        """For each check that names fields."""
        self.loses_next = False
        """Whether mending makes some next observation unknown."""
        self.episodes = EpisodeCounts(few_states=baseline.few_states)

    @cached_property
    def lengths(self) -> Lengths:
        """Only for a scan of all rows."""
        self.episodes.finish()
        return Lengths(self.episodes.last_rows)

    def add(self, verdicts: Verdicts) -> None:
        self.stop += len(verdicts.rows["terminals"])
        for totals, masks in ((self.faults, verdicts.faults), (self.counter_evidence, verdicts.counter_evidence)):
            for check, mask in masks.items():
                totals[check] += RowCount.of(np.flatnonzero(mask) + verdicts.start)
        for name in (name for name, mask in verdicts.non_finite.items() if mask.any()):
            dimensions = self.non_finite_fields.setdefault(name, set())
            if name in self.baseline.names:
                dimensions.update(np.flatnonzero(~np.isfinite(verdicts.rows[name]).all(axis=0)).tolist())
        for check, masks in verdicts.by_field.items():
            self.faulty_fields[check] |= {name for name, mask in masks.items() if mask.any()}
        self.loses_next |= bool((verdicts.mended["next_lost"] & ~verdicts.mended["dropped"]).any())
        self.episodes.add(verdicts)

    def extend(self, later: Scan) -> Scan:
        """Take in the scan that starts where this one stops, and give this one."""
        if later.start != self.stop:
            raise ValueError(f"a scan that stops at row {self.stop} can't go on at row {later.start}")
        self.stop = later.stop
        for totals, more in ((self.faults, later.faults), (self.counter_evidence, later.counter_evidence)):
            for check, rows in more.items():
                totals[check] += rows
        for name, dimensions in later.non_finite_fields.items():
            self.non_finite_fields.setdefault(name, set()).update(dimensions)
        for check, names in later.faulty_fields.items():
            self.faulty_fields[check] |= names
        self.loses_next |= later.loses_next
        self.episodes.extend(later.episodes)
        return self


class EpisodeCounts:
    """The lengths and fingerprints of the episodes in a range of rows, with their ends as they will be once mended.

    Takes 16 bytes for each episode that is long enough to be a duplicate, and nothing for the others. The piece at
    either edge of the range may go on in another range, so it is held back, as a table of one line.
    """

    def __init__(self, *, few_states: bool) -> None:
        self.last_rows: defaultdict[tuple[Ending, int], RowCount] = defaultdict(RowCount)
        """By how the episodes end, and their length."""
        self._shortest = SHORTEST_AMONG_FEW_STATES if few_states else SHORTEST_DUPLICATE
        self._fingerprints: list[Array] = [np.empty(0, np.uint64)]
        self._first_rows: list[Array] = []
        self._head: Block | None = None
        """The rows before the first that begins an episode."""
        self._tail: Block | None = None

    def add(self, verdicts: Verdicts) -> None:
        mended, padding = verdicts.mended, verdicts.mended["no_step"]
        starts = np.flatnonzero(np.append(True, mended["begins"][1:]))
        lasts = np.append(starts[1:], len(padding)) - 1
        ending = np.where(mended["terminals"], Ending.TERMINAL, Ending.TIMEOUT * mended["timeouts"])
        pieces = {
            "first": starts + verdicts.start,
            # Each row of padding is a piece of its own, and its length of 0 leaves it out.
            "length": (lasts + 1 - starts) * ~padding[starts],
            "start_known": mended["start_known"][starts],
            "gaps": np.add.reduceat(~mended["unbroken"] & ~mended["begins"], starts, dtype=np.int64),
            "ending": ending[lasts],
            "fingerprint": np.add.reduceat(_row_fingerprints(verdicts.rows), starts),
        }
        first, last = ({name: column[[at]] for name, column in pieces.items()} for at in (0, -1))
        continues = int(not mended["begins"][0])
        self._join_edges(first if continues else None, last if len(starts) > continues else None)
        self._count({name: column[continues:-1] for name, column in pieces.items()})

    def extend(self, later: EpisodeCounts) -> None:
        """Take in the range of rows that comes straight after this one."""
        self._join_edges(later._head, later._tail)
        for key, rows in later.last_rows.items():
            self.last_rows[key] += rows
        self._fingerprints += later._fingerprints
        self._first_rows += later._first_rows

    def finish(self) -> None:
        """Count the last episode, once no more rows will come."""
        if self._tail is not None:
            self._count(self._tail)
        self._tail = None

    def duplicates(self) -> Array:
        """The first row of each episode that repeats an earlier one, ascending."""
        self._fingerprints = [np.concatenate(self._fingerprints)]
        ranked = np.sort(self._fingerprints[0])
        if (ranked[1:] != ranked[:-1]).all():
            return np.empty(0, np.int64)
        del ranked
        self._first_rows = [np.concatenate(self._first_rows)]
        order = np.lexsort((self._first_rows[0], self._fingerprints[0]))
        ranked = self._fingerprints[0][order]
        return np.sort(self._first_rows[0][order[1:][ranked[1:] == ranked[:-1]]])

    def _join_edges(self, head: Block | None, tail: Block | None) -> None:
        if head is not None and self._tail is not None:
            self._tail = _joined(self._tail, head)
        elif head is not None:
            self._head = head if self._head is None else _joined(self._head, head)
        if tail is not None:
            self.finish()
            self._tail = tail

    def _count(self, pieces: Block) -> None:
        lengths = pieces["length"]
        complete = pieces["start_known"] & (pieces["gaps"] == 0)
        kinds = lengths * len(Ending) + pieces["ending"] * complete
        order = np.argsort(kinds, kind="stable")
        found, starts = np.unique(kinds[order], return_index=True)
        last_rows = (pieces["first"] + lengths - 1)[order]
        for kind, lasts in zip(found.tolist(), np.split(last_rows, starts)[1:], strict=True):
            length, ending = divmod(kind, len(Ending))
            if length:
                self.last_rows[Ending(ending), length] += RowCount.of(lasts)
        long_enough = lengths >= self._shortest
        self._fingerprints.append(pieces["fingerprint"][long_enough])
        self._first_rows.append(pieces["first"][long_enough])


def _joined(piece: Block, later: Block) -> Block:
    """Two pieces of one episode as one. The fingerprints' sum wraps around."""
    sums = {name: piece[name] + later[name] for name in ("length", "gaps", "fingerprint")}
    return {**piece, **sums, "ending": later["ending"]}


def _row_fingerprints(rows: Block) -> Array:
    """64 well-mixed bits for each row, whose sum stands for an episode wherever its rows were cut into blocks."""
    total = np.zeros(len(rows["terminals"]), np.uint64)
    for name in (name for group in ("observations", "actions", "rewards") for name in members(group, rows)):
        data = np.ascontiguousarray(rows[name]).reshape(len(total), -1).view(np.uint8)
        words = data.view(next(f"u{size}" for size in (4, 2, 1) if data.shape[1] % size == 0))
        total += np.einsum("ij,j->i", words, _multipliers(name, words.shape[1]))
    return splitmix64(total)


@lru_cache(maxsize=64)
def _multipliers(name: str, count: int) -> Array:
    return random_stream(0, name).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)
