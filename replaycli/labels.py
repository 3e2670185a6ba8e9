"""Text as integer codes with a table of labels: making codes, joining tables, and getting the text back."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, count, repeat
from typing import Any, TypeAlias

import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Array, Field, next_partners

Labels: TypeAlias = tuple[str, ...]
"""Distinct texts. A text's code is its position."""

CODE = np.dtype(np.int32)
# Against the limit, a text counts once more for each this many characters.
CHARACTERS_PER_LABEL = 256


class TooManyLabelsError(InputError):
    """A field has more distinct text than the limit `labels`. The message reads on from the field's name."""


class Vocabulary:
    """A table that grows: each new text gets the next code."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self._codes = {label: code for code, label in enumerate(labels)}
        self._size = sum(map(_size_of, self._codes))

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def labels(self) -> Labels:
        return tuple(self._codes)

    def codes(self, texts: Iterable[str]) -> Array:
        """A code for each text. Raises TooManyLabelsError, and stays as it was, if the new ones pass the limit."""
        texts = list(texts)
        codes = np.fromiter(map(self._codes.get, texts, repeat(-1)), CODE, len(texts))
        if unknown := [texts[place] for place in np.flatnonzero(codes < 0).tolist()]:
            self.extend(self.new_among(unknown))
            codes[codes < 0] = list(map(self._codes.__getitem__, unknown))
        return codes

    def get(self, text: str) -> int | None:
        """The code of a text that it has."""
        return self._codes.get(text)

    def new_among(self, texts: Iterable[str]) -> list[str]:
        """The distinct texts that it lacks. Raises TooManyLabelsError if they would pass the limit."""
        new = [text for text in dict.fromkeys(texts) if text not in self._codes]
        if new and self._size + sum(map(_size_of, new)) > current_limits().labels:
            raise TooManyLabelsError(f"has too much distinct text for a table of labels; {how_to_raise('labels')}")
        return new

    def extend(self, labels: Iterable[str]) -> None:
        """Give the next codes to those of these distinct labels that it lacks, whatever the limit."""
        new = [str(label) for label in labels if label not in self._codes]
        self._size += sum(map(_size_of, new))
        self._codes.update(zip(new, count(len(self._codes))))


class Recoder:
    """Turns the codes of several tables into those of one that has all their labels.

    A code that its own table lacks becomes -1, so that it never takes on another file's text.
    """

    def __init__(self, tables: Sequence[Labels], new: Labels) -> None:
        distinct = {id(table): table for table in tables}
        found = recodings(list(distinct.values()), new)
        self.changes = any(codes is not None for codes in found)
        """Whether any label gets another code."""
        pieces = [
            np.append(np.arange(len(table)) if codes is None else codes, [-1])
            for table, codes in zip(distinct.values(), found, strict=True)
        ]
        starts = dict(zip(distinct, accumulate(map(len, pieces), initial=0), strict=False))
        self._codes = np.concatenate(pieces, dtype=CODE)
        self._starts = np.array([starts[id(table)] for table in tables], np.uint64)
        self._sizes = np.array(list(map(len, tables)), np.uint64)

    def recoded(self, codes: Array, tables: Array | int = 0) -> Array:
        """The new codes, as `CODE`. `tables` numbers the table of all the rows, or of each."""
        own = np.reshape(tables, np.shape(tables) + (1,) * (codes.ndim - np.ndim(tables)))
        # Read as unsigned, a negative code is too large as well.
        places = np.minimum(codes.astype(np.uint64), self._sizes.take(own)) + self._starts.take(own)
        return np.asarray(self._codes.take(places.view(np.int64)))


def joined_labels(tables: Iterable[Labels]) -> Labels:
    """One table with the labels of all. The first one's codes stay as they are, and new labels follow in order."""
    distinct = list({id(table): table for table in tables}.values())
    return distinct[0] if len(distinct) == 1 else tuple(dict.fromkeys(label for table in distinct for label in table))


def recodings(tables: Sequence[Labels], new: Labels) -> list[Array | None]:
    """For each table, the code in `new` of each of its labels, or -1 where it has none. None if no code changes."""
    changed = {id(table): table for table in tables if table is not new}
    changed = {key: table for key, table in changed.items() if table != new[: len(table)]}
    codes = {label: code for code, label in enumerate(new)} if changed else {}
    found = {key: np.array([codes.get(label, -1) for label in table], CODE) for key, table in changed.items()}
    return [found.get(id(table)) for table in tables]


def texts_of(codes: Array, labels: Labels) -> Array:
    """The text of each code, as an array of objects. A code that the table lacks shows as its number."""
    distinct, places = np.unique(codes, return_inverse=True)
    texts = [labels[code] if 0 <= code < len(labels) else str(code) for code in distinct.tolist()]
    return np.array(texts, object)[places.reshape(np.shape(codes))]


def most_labels(dtype: np.dtype[Any]) -> int:
    """How many labels a field of these integers has codes for."""
    return int(np.iinfo(dtype).max) + 1


def partner_groups(fields: Mapping[str, Field]) -> list[list[str]]:
    """The fields in groups that share their table and their names: each with its `next_` partner, if it has one."""
    partners = next_partners(fields)
    later = set(partners.values())
    groups = [[name] for name in fields if name not in later]
    for group in groups:
        while group[-1] in partners:
            group.append(partners[group[-1]])
    return groups


def _size_of(text: str) -> int:
    return 1 + len(text) // CHARACTERS_PER_LABEL
