"""Tells buffers apart by their rows: in one buffer and its copies, a serial number always stands for the same row."""

from __future__ import annotations

import zlib

import numpy as np

from replaycli.schema import Array, Block, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.live.rings import INT64, Rings

SAMPLED_ROWS = 64

Fingerprints = dict[int, int]
"""The checksums of some rows, by serial number."""


def fingerprints_of(rings: Rings) -> Fingerprints:
    """Of rows from the oldest to the newest."""
    return _in_rings(rings, None) if rings.mapped else {}


def same_rows(file: Rings | Buffer, next_serial: int, wanted: Fingerprints) -> bool | None:
    """Whether the file has the same rows under those numbers; None if it has none of them."""
    history = file.metadata.history
    # An edit may have renumbered or changed the rows.
    if not wanted or not history or history[-1].get("command") not in ("create", "append"):
        return None
    if isinstance(file, Rings):
        found = _in_rings(file, list(wanted))
    else:
        stored = file.fields.get("serial") == INT64
        serials = file.read(fields=["serial"])["serial"] if stored else np.arange(next_serial - len(file), next_serial)
        rows = np.flatnonzero(np.isin(serials, list(wanted)))
        found = _checksums(serials[rows], file[rows])
    return found.items() <= wanted.items() if found else None


def _in_rings(rings: Rings, wanted: list[int] | None) -> Fingerprints:
    slots = rings.held(state := rings.state())
    serials = rings.columns["serial"].take(slots)
    if wanted is not None:
        slots = slots[np.isin(serials, wanted)]
    elif len(slots):
        slots = slots[np.append(np.linspace(0, len(slots) - 1, SAMPLED_ROWS, dtype=np.int64), serials.argmax())]
    block = rings.gatherer(list(rings.types))(slots)
    if (lost := rings.overwritten(slots, state)) is not None:
        block = {name: values[~lost] for name, values in block.items()}
    return _checksums(block["serial"], block)


def _checksums(serials: Array, block: Block) -> Fingerprints:
    names = sorted(name for name in block if root_of(name) in ("observations", "actions"))
    return {
        serial: zlib.crc32(b"".join(block[name][row].tobytes() for name in names))
        for row, serial in enumerate(serials.tolist())
    }
