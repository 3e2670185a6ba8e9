"""Text as integer codes with a table of labels: making codes, joining tables, and getting the text back."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Array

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
        new = [text for text in dict.fromkeys(texts) if text not in self._codes]
        size = self._size + sum(map(_size_of, new))
        if new and size > current_limits().labels:
            raise TooManyLabelsError(f"has too much distinct text for a table of labels; {how_to_raise('labels')}")
        self._size = size
        self._codes.update((str(text), code) for code, text in enumerate(new, len(self._codes)))
        return np.fromiter(map(self._codes.__getitem__, texts), CODE, len(texts))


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


def _size_of(text: str) -> int:
    return 1 + len(text) // CHARACTERS_PER_LABEL
