"""Finds the episodes that several inputs share, from a 64-bit fingerprint of each."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from replaycli.episodes.succession import episode_starts
from replaycli.schema import Array, Block, Field, root_of
from replaycli.seeds import splitmix64

COMPARED = ("observations", "actions", "rewards")


class DuplicateFinder:
    """`add` the blocks of each input in turn, then `finish`. Episodes must differ in id from one input to the next.

    Two episodes count as one if they have the same observations, actions and rewards at the same steps. Lone rows
    from the middle of an episode are passed over: where states are few, they repeat by chance.
    """

    def __init__(self, fields: Mapping[str, Field]) -> None:
        # For each field, the unsigned type that its bytes are read as, and an odd factor for each such word.
        self._words: dict[str, tuple[str, Array]] = {}
        taken = 1
        for name in (name for name in fields if root_of(name) in COMPARED):
            width = next(width for width in (4, 2, 1) if fields[name].row_bytes % width == 0)
            count = fields[name].row_bytes // width
            self._words[name] = f"u{width}", splitmix64(np.arange(taken, taken + count, dtype=np.uint64)) | np.uint64(1)
            taken += count
        self._fingerprints: dict[int, list[Array]] = {}
        # The last episode seen, which may go on: its input, its id, and its fingerprint and weight so far.
        self._source, self._id, self._last = 0, None, np.zeros((2, 0), np.uint64)

    def add(self, block: Block, source: int) -> None:
        ids, steps = block["episode_ids"], block["episode_steps"]
        rows = steps.astype(np.uint64)
        for name, (word, factors) in self._words.items():
            rows += np.einsum("ij,j->i", np.ascontiguousarray(block[name]).reshape(len(ids), -1).view(word), factors)
        starts = np.flatnonzero(episode_starts(ids))
        # A weight of 1 is a lone row that does not start its episode.
        weights = np.diff(starts, append=len(ids)) + (steps[starts] == 0)
        episodes = np.stack([np.add.reduceat(splitmix64(rows), starts), weights.astype(np.uint64)])
        if ids[0] == self._id:
            episodes[:, :1] += self._last
        else:
            self._keep(self._source, self._last)
        self._keep(source, episodes[:, :-1])
        self._source, self._id, self._last = source, ids[-1], episodes[:, -1:]

    def finish(self) -> dict[tuple[int, int], int]:
        """For (later input, earlier input), how many episodes of the later one were first seen in the earlier."""
        self._keep(self._source, self._last)
        sources = list(self._fingerprints)
        ends = np.cumsum([sum(map(len, self._fingerprints[source])) for source in sources])
        fingerprints = np.concatenate([piece for source in sources for piece in self._fingerprints.pop(source)])
        ordered = np.sort(fingerprints)
        repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        del ordered
        first_seen, found = np.full(len(repeated), -1), Counter[tuple[int, int]]()
        for source, own in zip(sources, np.split(fingerprints, ends[:-1]), strict=True) if len(repeated) else ():
            places = np.searchsorted(repeated, own).clip(max=len(repeated) - 1)
            places = places[repeated[places] == own]
            earlier = first_seen[places]
            for other, count in zip(*np.unique(earlier[earlier >= 0], return_counts=True), strict=True):
                found[source, int(other)] = int(count)
            first_seen[places[earlier < 0]] = source
        return dict(found)

    def _keep(self, source: int, episodes: Array) -> None:
        self._fingerprints.setdefault(source, []).append(episodes[0][episodes[1] > 1])
