"""All that the checks need of some rows, in a few hundred bytes a row, however wide the rows are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from replaycli.edits.fields import known_rows, outside_table
from replaycli.edits.wholes import unmade_rows
from replaycli.episodes.succession import out_of_order, with_previous_row
from replaycli.padding import out_of_range, ragged_fields
from replaycli.parts import parts_in
from replaycli.schema import Block, Field, known_flag, root_of, rows_with
from replaycli.store.fillers import is_filler
from replaycli.validation.baseline import History
from replaycli.validation.features import RowFeatures, pad_pairs

CORE = ("observations", "actions", "rewards", "costs", "next_observations")


@dataclass(frozen=True)
class Evidence:
    """The features of N consecutive rows, and (N,) masks of what is wrong with their values."""

    features: RowFeatures
    masks: dict[str, Block]
    """By kind, and then by field. A field may be left out where it has no such row."""

    @classmethod
    def of(cls, block: Block, fields: Mapping[str, Field], history: History) -> Evidence:
        ragged = ragged_fields(fields).items()
        masks = {
            "unlabelled_codes": _unlabelled_codes(block, fields),
            "lengths": {lengths: rows_with(out_of_range(block[name], block[lengths])) for name, lengths in ragged},
            "parts": {whole: unmade_rows(whole, block, fields) for whole in parts_in(fields)},
            "backwards": {"episode_ids": pad_pairs(out_of_order(block))},
            **_non_finite(block, history),
        }
        return cls(RowFeatures.of(block, fields), masks)

    @classmethod
    def of_blocks(cls, blocks: Iterable[Block], fields: Mapping[str, Field], history: History) -> Evidence:
        """As of the blocks joined, which are held only one at a time."""
        parts = [cls.of(block, fields, history) for block in with_previous_row(blocks)]
        # A part's last row is the next one's first, and only there does it have a row after it.
        kept = np.concatenate([np.append(np.ones(len(one.features.steps) - 1, bool), False) for one in parts])
        kept[-1] = True

        def joined(kind: str) -> Block:
            each = [(one.masks[kind], np.zeros(len(one.features.steps), bool)) for one in parts]
            names = dict.fromkeys(name for masks, _ in each for name in masks)
            return {name: np.concatenate([masks.get(name, none) for masks, none in each])[kept] for name in names}

        features = vars(RowFeatures.concatenated([one.features for one in parts]))
        masks = {kind: joined(kind) for kind in parts[0].masks}
        return cls(RowFeatures(**{name: values[kept] for name, values in features.items()}), masks)


def _unlabelled_codes(block: Block, fields: Mapping[str, Field]) -> Block:
    found = {}
    for name, field in fields.items():
        if field.labels is not None and (outside := outside_table(block[name], len(field.labels))).any():
            found[name] = rows_with(outside) & known_rows(name, block, fields)
            if flag := known_flag(name, fields):
                found[name] &= rows_with(~is_filler(block[name], block[flag]))
    return found


def _non_finite(block: Block, history: History) -> dict[str, Block]:
    """`non_finite` of all fields, and of the extra ones, `odd` where that can't be a mask or an absence."""
    found, odd = {}, {}
    for name, values in block.items():
        if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
            continue
        fine = finite | (np.isnan(values) & (name in history.filled))
        found[name] = rows_with(~fine)
        if root_of(name) not in CORE:
            # Minus infinity is how logits are masked.
            odd[name] = rows_with(~fine & ~np.isneginf(values) & ~(np.isnan(values) & history.may_be_filled))
    return {"non_finite": found, "odd": odd}
