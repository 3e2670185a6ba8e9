"""The table of a report: a line for every episode, or of very many, for a random sample and those that stand out."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from replaycli.episodes.table import TOTALS
from replaycli.reporting import Reporter
from replaycli.reports.packing import as_json, packed, shown
from replaycli.schema import Array, Block
from replaycli.seeds import splitmix64
from replaycli.store.buffer import Buffer, EpisodeTable

RANKINGS = {
    "best": ("total_reward", -1),
    "worst": ("total_reward", 1),
    "highest cost": ("total_cost", -1),
    "longest": ("length", -1),
    "shortest": ("length", 1),
}
"""By its reason: the column that ranks episodes, and the sign that puts the wanted ones first."""
RANKED = 5
NUMBERS = ("number", "first_row", "length", "complete", "terminated", *TOTALS)
MOST_TEXTS = 4


class Listing:
    """At most `most` random episodes that fit in `room` bytes, and beside them those that must be there.

    Those are the first of each ranking, the episodes with these `numbers`, and those that hold these `rows`.
    `lines` is in the file's order, with the columns of `EpisodeTable` and `number`.
    """

    def __init__(
        self, buffer: Buffer, numbers: Collection[int], rows: Sequence[int], most: int, room: int, reporter: Reporter
    ) -> None:
        self._numbers, self._rows = np.array(list(numbers), np.int64), rows
        table = EpisodeTable(buffer)
        self._labels = dict([(name, own.labels) for name, own in table.fields.items() if own.labels][:MOST_TEXTS])
        names = [name for name in table.fields if name in NUMBERS[1:] or name in self._labels]
        # A field of text may be called `number` too.
        self._texts = {name: f"text:{name}" for name in self._labels}
        self.lines: Block = {self._texts.get(name, name): table.fields[name].empty(0) for name in names}
        self.lines["number"], self.total = np.empty(0, np.int64), 0
        with reporter.progress("listing episodes", len(buffer)) as advance:
            for piece in table.pieces():
                more = {self._texts.get(name, name): piece[name] for name in names}
                more["number"] = self.total + np.arange(len(piece["length"]))
                self.lines = {name: np.concatenate([column, more[name]]) for name, column in self.lines.items()}
                self.total += len(piece["length"])
                self._thin(most)
                advance(int(piece["length"].sum()))
        while most and len(as_json(self.packed())) > room:
            self._thin(most := min(most, len(self)) * 2 // 3)

    def __len__(self) -> int:
        return len(self.lines["number"])

    def ranked(self, column: str, sign: int, most: int | None = None) -> Array:
        """Lines by a column. Fragments count only if there is nothing else, and what is not finite never does."""
        if column not in self.lines:
            return np.empty(0, np.intp)
        keys, complete = sign * self.lines[column], self.lines["complete"]
        return _lowest(keys, np.flatnonzero(np.isfinite(keys) & (complete | ~complete.any())), most)

    def shuffled(self, most: int) -> Array:
        """The first lines in an order that looks random, and depends only on the episodes' numbers."""
        return _lowest(splitmix64(self.lines["number"].astype(np.uint64) + np.uint64(1)), np.arange(len(self)), most)

    def line_of(self, row: int) -> int | None:
        """That of the episode which holds a row, if it is listed."""
        line = int(np.searchsorted(self.lines["first_row"], row, side="right")) - 1
        return line if line >= 0 and row in self.rows_of(line) else None

    def rows_of(self, line: int) -> range:
        first = int(self.lines["first_row"][line])
        return range(first, first + int(self.lines["length"][line]))

    def packed(self) -> dict[str, Any]:
        texts = []
        for name, labels in self._labels.items():
            codes, places = np.unique(self.lines[self._texts[name]], return_inverse=True)
            words = [shown(labels[code]) if 0 <= code < len(labels) else f"(code {code})" for code in codes.tolist()]
            texts.append({"name": shown(name), "labels": words, "codes": packed(places)})
        return {"numbers": {name: packed(self.lines[name]) for name in NUMBERS if name in self.lines}, "texts": texts}

    def _thin(self, most: int) -> None:
        if len(self) > most:
            kept = np.isin(self.lines["number"], self._numbers)
            kept[self.shuffled(most)] = True
            kept[[line for line in map(self.line_of, self._rows) if line is not None]] = True
            for ranking in RANKINGS.values():
                kept[self.ranked(*ranking, RANKED)] = True
            self.lines = {name: column[kept] for name, column in self.lines.items()}


def _lowest(keys: Array, among: Array, most: int | None) -> Array:
    """Those of some lines that have the lowest keys, in order. Of equals, the earlier comes first."""
    if most is not None and most < len(among):
        among = among[keys[among] <= np.partition(keys[among], most)[most]]
    return among[np.argsort(keys[among], kind="stable")][:most]
