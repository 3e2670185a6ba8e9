"""Buffers that mark or set apart their rare rows. Where those are violations, the reward's slot holds a cost."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from replaycli.sources.detection.reading import Reading, Reason
from replaycli.sources.layout import MOVED
from replaycli.sources.names import CONSTRAINT, DONES, DROPPED, VIOLATION_WORDS
from replaycli.sources.tables.building import THE_LIST

FLAG_WORDS = re.compile(rf"^beside_|pos_?idx|{VIOLATION_WORDS.pattern}")


def with_rare_rows(reading: Reading) -> Reading | None:
    """None if two lists with no names are not set apart by their rewards."""
    layout, table = reading.layout, reading.table
    roles = dict(layout.columns)
    labels = [label for label in table.slots if label not in roles and FLAG_WORDS.search(label.lower())]
    reward = table.slots.get(layout.label_of("rewards") or "")
    is_usable = reward is not None and reward.is_scalar and (layout.partition or (labels and not table.named))
    signal = reward.column[:].reshape(-1) if reward and is_usable else None
    if layout.partition:
        rare, is_named = table.slots[THE_LIST].column[:], not layout.partition.isdigit()
        reading = reading.having(order=MOVED)
        if signal is not None and ((signal > 0) == rare).all() and (signal >= 0).all():
            # Where all rows are violations, nothing shows whether a flag is done or a mask.
            flag = table.slots.get(layout.label_of(DONES) or "")
            is_unclear = reading.by_position and rare.all() and flag is not None and flag.column.dtype.kind == "f"
            if not is_named or VIOLATION_WORDS.search(layout.partition.lower()):
                why = "0 in every row of the first list, and above 0 in the second"
                return replace(
                    _as_constraint(reading, THE_LIST, DROPPED, why), supported=reading.supported and not is_unclear
                )
        set_apart = signal is not None and 0 < rare.sum() < len(rare) and signal[rare].min() > signal[~rare].max()
        return reading if is_named or set_apart else None
    for label in labels if signal is not None else ():
        if (
            not table.slots[label].is_scalar
            or not np.isin(flags := table.slots[label].column[:].reshape(-1), (0, 1)).all()
        ):
            continue
        assert signal is not None
        if (signal < 0).any() or (flags[signal > 0] == 0).any() or (flags.any() and not signal.any()):
            return reading.noting("flags_unmatched", column=label)
        # Flags may outlast the rows that they were set for.
        if stale := int((flags[signal == 0] != 0).sum()):
            reading = reading.noting("flags_stale", count=stale)
        why = "above 0 where the violation flags beside the rows are set"
        return _as_constraint(reading.having(order=MOVED), label, "violation_flags" if stale else DROPPED, why)
    return reading


def _as_constraint(reading: Reading, marks: str, role: str, reason: str) -> Reading:
    """`marks` is the column that shows it, which now has `role`."""
    label, roles = reading.layout.label_of("rewards") or "", dict(reading.layout.columns)
    reasons = {**reading.reasons, marks: Reason("the costs say the same" if role == DROPPED else "kept as it is")}
    if reading.layout.label_of("costs") is None:
        roles[label], reasons[label] = CONSTRAINT, Reason(reason)
        reading = reading.noting("constraint", column=label)
    return replace(reading.having(columns=tuple((roles | {marks: role}).items())), reasons=reasons)
