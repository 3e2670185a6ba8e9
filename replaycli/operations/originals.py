"""Knows an export by its rows, since a pickle or a CSV does not say where it came from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Block, root_of
from replaycli.store import opening

STARTS = ("observations", "actions")
# Flags and ids may not survive an export, and neither may placeholders for next observations.
COMPARED = (*STARTS, "rewards", "costs")


class Originals:
    """Replaycli files, which are opened only if something is compared with them."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._digests: dict[tuple[Path, ...], frozenset[object]] = {}

    def of(self, rows: int, blocks: Iterator[Block]) -> tuple[Path, ...]:
        """The file, or all of them together, with these rows in this order and no others. Empty if there is none."""
        first = next(blocks, {})
        if candidates := self._by_start.get((rows, _start(first))):
            digests = _digests(chain([first], blocks), COMPARED)
            return next((paths for paths in candidates if digests <= self._digests_of(paths)), ())
        return ()

    @cached_property
    def _by_start(self) -> dict[tuple[int, object], list[tuple[Path, ...]]]:
        starts: dict[tuple[Path, ...], tuple[int, object]] = {}
        for path in self._paths:
            # Whoever reads the file next explains its damage.
            with suppress(InputError), opening.open(path) as buffer:
                starts[path,] = len(buffer), _start(buffer.read(0, 1))
        if len(each := list(starts.values())) > 1:
            starts[tuple(self._paths)] = sum(rows for rows, _ in each), each[0][1]
        found: dict[tuple[int, object], list[tuple[Path, ...]]] = {}
        for paths, start in starts.items():
            found.setdefault(start, []).append(paths)
        return found

    def _digests_of(self, paths: tuple[Path, ...]) -> frozenset[object]:
        if paths not in self._digests:
            self._digests[paths] = _digests(_blocks_of(paths), COMPARED)
        return self._digests[paths]


def _blocks_of(paths: Iterable[Path]) -> Iterator[Block]:
    for path in paths:
        with opening.open(path) as buffer:
            yield from buffer.blocks(name for name in buffer.fields if root_of(name) in COMPARED)


def _start(block: Block) -> object:
    return _digests([{name: values[:1] for name, values in block.items()}], STARTS)


def _digests(blocks: Iterable[Block], roots: tuple[str, ...]) -> frozenset[object]:
    """Each field's name with a hash of its values, whatever their type and shape."""
    hashes: dict[str, Any] = {}
    for block in blocks:
        for name, values in block.items():
            if root_of(name) in roots:
                hashes.setdefault(name, hashlib.sha256()).update(values.astype(np.float64).tobytes())
    return frozenset((name, one.digest()) for name, one in hashes.items())
