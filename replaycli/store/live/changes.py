"""Which slots lost and gained rows between two states of a live file."""

from __future__ import annotations

import numpy as np

from replaycli.schema import Array
from replaycli.store.live.rings import Rings
from replaycli.store.live.state import State


def changes(rings: Rings, before: State, now: State) -> tuple[Array, Array]:
    """The slots that were emptied, some perhaps earlier already, and those that were filled, in order of arrival.

    A slot can be in both. If a writer is running, check the new ones with `Rings.overwritten` after reading them.
    """
    gone = rings.slots(0, before.lo, min(now.lo, before.hi))
    new = rings.slots(0, max(before.hi, now.lo), now.hi)
    if now.holes and now.sweeps != before.sweeps:
        older = rings.slots(0, now.lo, max(now.lo, min(now.holes_end, before.hi)))
        gone, new = np.concatenate([gone, older[rings.is_hole(older, now)]]), new[~rings.is_hole(new, now)]
    if now.marked_lo != before.marked_lo:
        gone = np.concatenate([gone, rings.slots(1, before.marked_lo, min(now.marked_lo, before.marked_hi))])
    if now.marked_hi != before.marked_hi:
        new = np.concatenate([new, rings.slots(1, max(before.marked_hi, now.marked_lo), now.marked_hi)])
        new = new[rings.columns["serial"].take(new).argsort(kind="stable")]
    return gone, new
