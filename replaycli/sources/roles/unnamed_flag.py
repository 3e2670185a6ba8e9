"""Picks the flag that ends episodes out of an unnamed row, where a reward of zeros and ones can pass for it."""

from __future__ import annotations

import numpy as np

from replaycli.sources.names import DONES, EPISODE_ENDS, MASKS
from replaycli.sources.roles.flags import Flag
from replaycli.sources.roles.role import UndecidedError
from replaycli.sources.roles.unnamed_row import USUAL_SLOTS, UnnamedRow, either
from replaycli.sources.tables.table import called


def choose_flag(row: UnnamedRow) -> None:
    row.flag = _find(row)
    if row.flag is not None:
        name = MASKS if row.flag.is_mask else DONES
        row.assign(row.flag.slot, name, row.flag.reason, guessed=not row.flag.marks_breaks)


def _find(row: UnnamedRow) -> Flag | None:
    def fits(rank: int, flag: Flag) -> bool:
        # The first two belong to the action and the reward, unless the type says otherwise.
        is_no_action = rank == 1 or flag.marks_breaks or flag.constant or row.ends is None
        return flag.plausible and (rank >= 2 or (flag.is_bool and is_no_action))

    ranked = [(rank, row.flags[slot.label]) for rank, slot in enumerate(row.rest) if slot.label in row.flags]
    candidates = [flag for rank, flag in ranked if fits(rank, flag)]
    early = next((flag for rank, flag in ranked if rank == 1 and not flag.is_bool), None)
    early = early if early and early.plausible and not early.constant else None
    if not candidates:
        if unclear := [flag for rank, flag in ranked if rank >= 2 or (flag.is_bool and rank)]:
            raise UndecidedError(f"nothing shows whether 1 or 0 ends an episode in {called(unclear[0].slot.label)}")
        return _before_the_reward(row, early) if early else None
    flag = candidates[0]
    if len(candidates) > 1:
        _settle_second(row, flag, candidates[1])
    # A mask that is always 1 may be a constant reward.
    if flag.constant and flag.is_mask and not flag.is_bool:
        if early and early.is_mask and early.marks_breaks and len(row.rest) == 3:
            return early
        if early or row.place(flag.slot) < row.last_state:
            raise either(row.rest[1], flag.slot, "the reward")
    return flag


def _before_the_reward(row: UnnamedRow, flag: Flag) -> Flag | None:
    """(s, a, mask, s2, r) has its flag where most rows have the reward."""
    if len(row.rest) == 2:
        ends_are_none = row.after is not None and row.after.missing is not None
        if row.place(flag.slot) > row.last_state and not ends_are_none:
            raise UndecidedError(f"{called(flag.slot.label)} could be a flag or a sparse reward")
        return None
    if not row.rest[2].is_scalar:
        return None
    borne_out = (
        row.ends is not None and flag.marks_breaks and (flag.is_mask or np.isin(row.ends, flag.marked).mean() >= 0.8)
    )
    if len(row.rest) > 3 or not borne_out:
        raise either(flag.slot, row.rest[2], "the reward")
    return flag


def _settle_second(row: UnnamedRow, first: Flag, second: Flag) -> None:
    """Give a second flag its role if it is about episodes too, or refuse if it could as well be the first."""
    straddle = row.place(first.slot) < row.last_state < row.place(second.slot)
    outranked = straddle or first.constant or (second.is_bool and not first.is_mask)
    # A sparse or constant reward that stands late would look just like the first.
    if not first.is_bool and not second.constant and outranked and (second.marks_breaks or second.is_bool):
        raise either(first.slot, second.slot, "the flag")
    if np.isin(second.marked, first.marked).all():
        is_next = row.place(second.slot) <= USUAL_SLOTS
        if second.is_bool and not second.is_mask and is_next and _are_time_limits(row, second):
            row.assign(second.slot, "timeouts", second.reason, guessed=True)
        return
    both_bool = first.is_bool and second.is_bool
    if not second.marks_breaks and not both_bool:
        if first.constant and not first.is_bool:
            raise either(first.slot, second.slot, "the flag")
        return
    covers_first = not first.constant and bool(np.isin(first.marked, second.marked).all())
    # A cost or a success that comes before the flag would look just like this.
    if second.is_mask or not (both_bool or first.is_mask or not (first.constant or covers_first)):
        raise either(first.slot, second.slot, "the flag")
    if not (covers_first or first.constant) and _are_time_limits(row, first) and not _are_time_limits(row, second):
        raise either(first.slot, second.slot, "the terminal flag")
    row.assign(second.slot, EPISODE_ENDS if covers_first else "timeouts", second.reason, guessed=True)


def _are_time_limits(row: UnnamedRow, flag: Flag) -> bool:
    """Whether the episodes that a flag ends all have the greatest length."""
    if flag.constant or row.ends is None:
        return flag.constant
    ends = np.union1d(row.ends, flag.marked)
    lengths = np.diff(ends, prepend=-1)
    return bool((lengths[np.isin(ends, flag.marked)] == lengths.max()).mean() > 0.6)
