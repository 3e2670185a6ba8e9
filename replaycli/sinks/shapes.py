"""What an export may leave to its reader: the padding of ragged values, and a whole that its parts make."""

from collections.abc import Collection

import numpy as np

from replaycli.padding import is_real, ragged_fields
from replaycli.parts import are_sums, parts_in, whole_of
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Field
from replaycli.store.buffer import Buffer


def removable_padding(buffer: Buffer, names: Collection[str], reporter: Reporter) -> dict[str, str]:
    """The name of the lengths, for those of these fields that lose nothing when their rows are cut to them."""
    ragged, lossy = {name: own for name, own in ragged_fields(buffer.fields).items() if name in names}, {}
    for name, lengths in ragged.items():
        blocks, field = buffer.blocks([name, lengths]), buffer.fields[name]
        if not all(_is_padded(block[name], block[lengths], field) for block in blocks):
            lossy[name] = lengths
    if lossy:
        reporter.warn(
            f"the rows of {listed(lossy)} are written at their full width, since they are not padded with zeros from "
            f"the lengths in {listed(lossy.values())}"
        )
    return {name: lengths for name, lengths in ragged.items() if name not in lossy}


def made_of_parts(buffer: Buffer, name: str) -> bool:
    """Whether the rewards, costs or terminals are in each row what their parts make."""
    if (own := parts_in(buffer.fields).get(name)) is None:
        return False
    for block in buffer.blocks([name, own]):
        stored, made = block[name], whole_of(name, block[own])
        if not (are_sums(stored, made, block[own]) & (np.isfinite(stored) == np.isfinite(made))).all():
            return False
    return True


def _is_padded(rows: Array, lengths: Array, field: Field) -> bool:
    """Besides zeros, the padding may be what an absent value is: NaN, or empty text."""
    if ((lengths < 0) | (lengths > rows.shape[lengths.ndim])).any():
        return False
    is_value = (rows != 0) & (rows == rows)
    if field.labels and "" in field.labels:
        is_value &= rows != field.labels.index("")
    return not (is_value & ~is_real(rows, lengths)).any()
