"""Joins episodes that hold the same arrays as they are read, so that a short one takes no memory."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from replaycli.labels import TooManyLabelsError, Vocabulary
from replaycli.schema import Array
from replaycli.sources.columns import AnnotatedColumn, Column, described, joined
from replaycli.sources.files.spool import Spool
from replaycli.sources.texts import column_of_array
from replaycli.sources.values import KeyPath, is_array, is_text_or_times

BATCH_BYTES = 1 << 22


class AlikeEpisodes:
    """Episodes as mappings of columns, with `rewards` among them. A member may have one value more than the steps."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._lengths, self._held = spool, array("q"), 0
        self._form: list[tuple[KeyPath, int, tuple[int, ...], bool]] = []
        self._vocabularies: defaultdict[KeyPath, Vocabulary] = defaultdict(Vocabulary)
        self._first: Mapping[str, Any] = {}
        self._batches: dict[KeyPath, list[Column]] = {}
        self._pieces: dict[KeyPath, list[Column]] = {}

    def add(self, episode: Mapping[str, Any]) -> bool:
        """Take an episode, unless it is unlike the first, or holds more than numbers and plain text for each step."""
        columns, texts = _leaves(episode, ()), set()
        for path, column in columns.items():
            if is_text_or_times(column):
                columns[path] = column = column_of_array("/".join(path), column)
            if isinstance(column, AnnotatedColumn):
                columns[path] = self._codes(path, column)
                texts.add(path)
        if ("rewards",) not in columns or not all(map(_is_numbers, columns.values())):
            return False
        steps = columns["rewards",].shape[0]
        form = [(path, one.shape[0] - steps, one.shape[1:], path in texts) for path, one in columns.items()]
        if not self._lengths:
            self._form, self._first = form, episode
            if any(spare != self.spares[path[0]] or spare not in (0, 1) for path, spare, *_ in form):
                return False
        if form != self._form or episode.keys() != self._first.keys():
            return False
        self._lengths.append(steps)
        for path, column in columns.items():
            self._batches.setdefault(path, []).append(column)
            # An array takes some room besides its values.
            self._held += getattr(column, "nbytes", 0) + 128
        if self._held > BATCH_BYTES:
            self._store()
        return True

    @property
    def lengths(self) -> Array:
        return np.array(self._lengths)

    @property
    def spares(self) -> dict[str, int]:
        """How many more values than steps an episode has, for each member that has any."""
        return {path[0]: spare for path, spare, *_ in self._form}

    def members(self) -> dict[str, Any]:
        """One episode's members, in which each column has the values of all."""
        self._store()

        def whole(value: Any, path: KeyPath) -> Any:
            if isinstance(value, dict):
                return {key: whole(member, (*path, key)) for key, member in value.items()}
            labels = self._vocabularies[path].labels if path in self._vocabularies else None
            return described(joined(self._pieces[path]), labels=labels)

        return {key: whole(value, (key,)) for key, value in self._first.items()}

    def _codes(self, path: KeyPath, column: AnnotatedColumn) -> Array | None:
        """Text as codes into the table of all episodes. None if there is more to the column than its labels."""
        if column.labels is None or column.doubt or column.categories:
            return None
        if not _is_numbers(codes := described(column, labels=None)):
            return None
        try:
            return self._vocabularies[path].codes(column.labels).take(codes[:])
        except TooManyLabelsError:
            return None

    def _store(self) -> None:
        """Arrays in memory go to the spool in runs. Columns on disk stay where they are."""
        for path, columns in self._batches.items():
            for (in_memory, _), run in groupby(columns, lambda one: (isinstance(one, np.ndarray), one.dtype)):
                pieces: list[Any] = list(run)
                kept = [self._spool.keep(np.concatenate(pieces))] if in_memory else pieces
                self._pieces.setdefault(path, []).extend(kept)
        self._batches, self._held = {}, 0


class StepValues:
    """Of a column with one value more than steps in each episode: those before the steps, or with `shift` 1, after."""

    def __init__(self, bounds: Array, shift: int, column: Column) -> None:
        self._ends, self._shift, self._column = bounds[1:], shift, column
        self.dtype, self.shape = column.dtype, (int(bounds[-1]), *column.shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        wanted = np.arange(*rows.indices(self.shape[0]))
        if not len(wanted):
            return self._column[:0]
        wanted += self._ends.searchsorted(wanted, "right") + self._shift
        return self._column[int(wanted[0]) : int(wanted[-1]) + 1][wanted - int(wanted[0])]


def _leaves(group: Mapping[str, Any], path: KeyPath) -> dict[KeyPath, Any]:
    found = {}
    for key, value in group.items():
        if not isinstance(value, dict) or (path and not value):
            found[(*path, key)] = value
        else:
            found |= _leaves(value, (*path, key))
    return found


def _is_numbers(value: Any) -> bool:
    return is_array(value) and not isinstance(value, AnnotatedColumn) and 0 not in value.shape
