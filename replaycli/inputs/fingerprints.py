"""Recognises an export by hashes of its rows, since a pickle or a CSV does not say where it came from."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaycli.errors import InputError
from replaycli.labels import Labels
from replaycli.schema import Array, Block, Field, root_of
from replaycli.store import opening

HEAD_FIELDS = ("observations", "actions")
# Flags and ids may not survive an export, and neither may placeholders for next observations.
COMPARED_FIELDS = (*HEAD_FIELDS, "rewards", "costs")
HEAD_ROWS = 8
"""Enough that two runs from a fixed start seldom share them by chance."""


class Match(NamedTuple):
    """The files that some rows repeat: `whole`, or only in their first `HEAD_ROWS` rows."""

    paths: tuple[Path, ...]
    whole: bool


@dataclass
class _Dataset:
    paths: tuple[Path, ...]
    rows: int
    head: tuple[object, ...]
    as_text: bool
    """Whether text counts by its labels. Otherwise it does by its codes, which is all that some exports hold."""

    @cached_property
    def digests(self) -> frozenset[object]:
        return _digests(_blocks_of(self.paths, as_text=self.as_text), COMPARED_FIELDS)


class Fingerprints:
    """Hashes of the rows of replaycli files, which are read only when something is compared with them."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def match(self, rows: int, fields: Mapping[str, Field], blocks: Iterator[Block]) -> Match | None:
        """The file, or all of them together, with these rows in this order; or else one that starts with them."""
        blocks = _with_hashed_text(blocks, fields)
        head = _head(first := next(blocks, {"terminals": np.empty(0)}))
        alike = [one for one in self._by_first_row.get(head[:1], []) if one.head[: len(head)] == head]
        if as_long := [one for one in alike if one.rows == rows]:
            digests = _digests(chain([first], blocks), COMPARED_FIELDS)
            if same := next((one.paths for one in as_long if digests <= one.digests), None):
                return Match(same, whole=True)
        return Match(alike[0].paths, whole=False) if alike and len(head) == HEAD_ROWS else None

    @cached_property
    def _by_first_row(self) -> dict[object, list[_Dataset]]:
        as_codes: list[_Dataset] = []
        as_text: list[_Dataset] = []
        for path in self._paths:
            # Whoever reads the file next explains its damage.
            with suppress(InputError), opening.open(path) as buffer:
                rows = buffer.read(0, HEAD_ROWS)
                as_codes.append(_Dataset((path,), len(buffer), _head(rows), as_text=False))
                if _texts_among(buffer.fields):
                    head = _head(next(_with_hashed_text([rows], buffer.fields)))
                    as_text.append(_Dataset((path,), len(buffer), head, as_text=True))
        for each in (as_codes, as_text):
            if len(each) > 1:
                head = tuple(chain.from_iterable(one.head for one in each))[:HEAD_ROWS]
                each.append(_Dataset(tuple(self._paths), sum(one.rows for one in each), head, each[0].as_text))
        found: dict[object, list[_Dataset]] = {}
        for one in (*as_codes, *as_text):
            found.setdefault(one.head[:1], []).append(one)
        return found


def _blocks_of(paths: Iterable[Path], *, as_text: bool) -> Iterator[Block]:
    for path in paths:
        with opening.open(path) as buffer:
            blocks = buffer.blocks(name for name in buffer.fields if root_of(name) in COMPARED_FIELDS)
            yield from _with_hashed_text(blocks, buffer.fields) if as_text else blocks


def _texts_among(fields: Mapping[str, Field]) -> dict[str, Labels]:
    return {name: own.labels for name, own in fields.items() if own.labels and root_of(name) in COMPARED_FIELDS}


def _with_hashed_text(blocks: Iterable[Block], fields: Mapping[str, Field]) -> Iterator[Block]:
    """The blocks with a hash of each label in place of its code, which depends on the rest of the table."""
    hashes = {name: _hashes(labels) for name, labels in _texts_among(fields).items()}
    for block in blocks:
        yield block | {name: own.take(block[name], mode="clip") for name, own in hashes.items()}


def _hashes(labels: Labels) -> Array:
    # Six bytes, so that float64 holds each exactly.
    digests = (hashlib.blake2b(label.encode(errors="surrogatepass"), digest_size=6).digest() for label in labels)
    return np.array([int.from_bytes(digest, "little") for digest in digests])


def _head(block: Block) -> tuple[object, ...]:
    """A digest for each of a block's first rows."""
    rows = range(min(len(block["terminals"]), HEAD_ROWS))
    return tuple(_digests([{name: values[row] for name, values in block.items()}], HEAD_FIELDS) for row in rows)


def _digests(blocks: Iterable[Block], roots: tuple[str, ...]) -> frozenset[object]:
    """Each field's name with a hash of its values, whatever their type and shape."""
    hashes: dict[str, Any] = {}
    for block in blocks:
        for name, values in block.items():
            if root_of(name) in roots:
                hashes.setdefault(name, hashlib.sha256()).update(values.astype(np.float64).tobytes())
    return frozenset((name, one.digest()) for name, one in hashes.items())
