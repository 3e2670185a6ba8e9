"""Turns verdicts into mended rows: flags put right, episodes numbered anew, and bad rows left out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array, Block
from replaycli.stats.checks.basis import Basis
from replaycli.stats.checks.verdicts import Verdicts


@dataclass
class Mender:
    """Give `mend` the verdicts on all rows, in order. `changes` counts what the options did.

    A dropped row leaves a gap in its episode's steps, and a dropped episode leaves one in the ids.
    """

    basis: Basis
    time_limit: int | None
    duplicates: Array
    """The first rows of the episodes to drop, ascending."""
    drop_one_step: bool
    marks_next: bool
    """Whether the rows always have `next_known`."""
    keep_terminals: bool
    """Whether a terminal at the time limit stays one."""

    def __post_init__(self) -> None:
        self.changes: Counter[str] = Counter()
        self._previous: Block = {}
        self._after_end = True

    def mend(self, verdicts: Verdicts) -> Block:
        mended = verdicts.mended
        rows = {**verdicts.rows, "terminals": mended["terminals"], "timeouts": mended["timeouts"]}
        steps, id_rises = self._renumbered(verdicts)
        dropped = mended["dropped"] | self._in_duplicates(verdicts)
        if self.drop_one_step:
            alone = (steps == 0) & (rows["terminals"] | rows["timeouts"]) & ~dropped
            self.changes["one_step"] += int(alone.sum())
            dropped |= alone
        lost = mended["next_lost"]
        if self.time_limit is not None:
            laps, steps = np.divmod(steps, self.time_limit)
            id_rises = np.where(mended["begins"], id_rises, laps - self._before("laps", laps))
            cut = self._apply_time_limit(rows, (steps == self.time_limit - 1) & ~dropped)
            # Without recorded next observations, this one was copied from across the reset.
            lost = lost | (cut & (not self.basis.recorded))
        ids = np.cumsum(id_rises) + self._previous.get("ids", verdicts.rows["episode_ids"][:1].clip(0))
        self._previous["ids"] = ids[-1:]
        rows |= {"episode_ids": ids, "episode_steps": steps.astype(np.int32)}
        self._set_next_observations(rows, verdicts, lost)
        return {name: values[~dropped] for name, values in rows.items()} if dropped.any() else rows

    def _before(self, name: str, values: Array) -> Array:
        """Each row's predecessor's value, reaching back into the last block. The file's first row gets its own."""
        earlier, self._previous[name] = self._previous.get(name, values[:1]), values[-1:]
        return np.concatenate([earlier, values[:-1]])

    def _renumbered(self, verdicts: Verdicts) -> tuple[Array, Array]:
        """The steps, and how much the id rises at each row. Gaps in either are kept."""
        begins, stored_ids = verdicts.mended["begins"], verdicts.rows["episode_ids"]
        stored_steps = verdicts.rows["episode_steps"].astype(np.int64)
        id_rises = stored_ids - self._before("stored_ids", stored_ids)
        step_rises = stored_steps - self._before("stored_steps", stored_steps)
        known = verdicts.mended["start_known"] | self._follows_padded_end(verdicts)
        set_apart = id_rises != 0
        set_apart[0] |= verdicts.start == 0
        first_steps = np.where(known, 0, np.where(set_apart, stored_steps.clip(1), 1))
        step_rises = np.where(id_rises == 0, step_rises, 1) * ~begins
        id_rises = np.where(id_rises > 0, id_rises, np.where(known & (id_rises == 0), 1, 2)) * begins
        id_rises[0] *= verdicts.start > 0
        # The episodes on either side of a reset row did follow each other.
        id_rises *= ~(verdicts.mended["no_step"] & verdicts.faults["reset_rows"])
        totals = np.cumsum(step_rises)
        offsets = np.concatenate([self._previous.get("steps", np.zeros(1, np.int64)), (first_steps - totals)[begins]])
        steps = totals + offsets[np.cumsum(begins)]
        self._previous["steps"] = steps[-1:]
        return steps, id_rises

    def _follows_padded_end(self, verdicts: Verdicts) -> Array:
        """The rows that only padding or a reset row parts from a flagged end, or from the start of the file."""
        padding = verdicts.mended["no_step"]
        ended = np.append(self._after_end, (verdicts.mended["terminals"] | verdicts.mended["timeouts"])[~padding])
        self._after_end = bool(ended[-1])
        return np.asarray(self._before("padding", padding) & ~padding & ended[np.cumsum(~padding) - ~padding])

    def _in_duplicates(self, verdicts: Verdicts) -> Array:
        begins = verdicts.mended["begins"]
        firsts = np.flatnonzero(begins) + verdicts.start
        nearby = self.duplicates[
            slice(*np.searchsorted(self.duplicates, [verdicts.start, verdicts.start + len(begins)]))
        ]
        repeats = np.concatenate([self._previous.get("repeats", np.zeros(1, bool)), np.isin(firsts, nearby)])
        self._previous["repeats"] = repeats[-1:]
        return np.asarray(repeats[np.cumsum(begins)])

    def _apply_time_limit(self, rows: Block, at_limit: Array) -> Array:
        """Make these rows timeouts, and give those that were no end before."""
        at_limit = at_limit & ~(rows["terminals"] & self.keep_terminals)
        cut = at_limit & ~rows["terminals"] & ~rows["timeouts"]
        self.changes["turned"] += int((at_limit & rows["terminals"]).sum())
        self.changes["cut"] += int(cut.sum())
        rows["terminals"], rows["timeouts"] = rows["terminals"] & ~at_limit, rows["timeouts"] | at_limit
        return np.asarray(cut)

    def _set_next_observations(self, rows: Block, verdicts: Verdicts, lost: Array) -> None:
        if not (self.marks_next or "next_known" in rows):
            return
        found = np.flatnonzero(verdicts.mended["next_found"] & ~lost)
        known = rows["next_known"] = rows.get("next_known", True) & ~lost
        known[found] = True
        for name, following in verdicts.following.items() if len(found) or lost.any() else ():
            after = rows[f"next_{name}"] = rows[f"next_{name}"].copy()
            after[found] = following[found]
            # The placeholder is the row's own observation, as `convert` leaves it.
            after[lost] = rows[name][lost]
