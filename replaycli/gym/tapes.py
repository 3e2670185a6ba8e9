"""Writes steps to a live buffer. A running episode's newest step is held until it is known not to be the last."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from replaycli.errors import UsageError
from replaycli.gym.infos import ROOT, InfoFields
from replaycli.limiting import limits
from replaycli.schema import Array, Block, members
from replaycli.store.live.buffer import LiveBuffer


class Tape:
    """What the tapes of single and of vector environments share."""

    def __init__(self, live: LiveBuffer) -> None:
        self.live, self.infos, self.is_closed = live, InfoFields(live.fields), False
        self._rows, self._process = len(live), os.getpid()

    def cut(self) -> None:
        """End every running episode with a timeout."""
        raise NotImplementedError

    def close(self) -> None:
        # A forked process has a copy of the held steps, which are the parent's to write.
        if self.is_closed or os.getpid() != self._process:
            return
        try:
            self.cut()
        except UsageError:
            # Unlike a full disk, a step that is refused is no reason to leave the file unfinished.
            self._finish()
            raise
        self._finish()

    def _finish(self) -> None:
        self.live.close()
        self.is_closed = True

    def _add(self, add: Callable[..., None], rows: dict[str, Any], count: int, release: Callable[[], None]) -> None:
        """Store `count` rows, and `release` them if they are in the file, even if Ctrl-C comes just after that."""
        try:
            try:
                add(**rows)
            except UsageError:
                # Only the buffer knows how often it has been rewritten for new keys. Their flags are bounded by them.
                new = set(members(ROOT, rows)) - self.live.fields.keys()
                with limits(sparse_keys=sys.maxsize):
                    add(**{name: value for name, value in rows.items() if name not in new})
                self.infos.refuse(sorted(new), "is left out, having come after the limit `sparse_keys`")
        except BaseException:
            if len(self.live) > self._rows:
                self._rows = len(self.live)
                release()
            raise
        release()
        self._rows += count


class SingleTape(Tape):
    _held: dict[str, Any] | None = None

    def put(self, row: dict[str, Any]) -> None:
        self._write()
        self._held = row
        if row["terminals"] or row["timeouts"]:
            self._write()

    def cut(self) -> None:
        if self._held:
            self._held["timeouts"] |= not self._held["terminals"]
            self._write()

    def _write(self) -> None:
        if self._held:
            self._add(self.live.add, self._held, 1, self._held.clear)


class VectorTape(Tape):
    def __init__(self, live: LiveBuffer, count: int) -> None:
        super().__init__(live)
        self._is_held = np.zeros(count, bool)
        self._step: Block = {}
        self._infos: dict[int, Block] = {}

    def put(self, step: Block, infos: dict[int, Block], real: Array) -> None:
        """`step` has a row for each environment, of which the `real` ones count. `infos` are by environment."""
        self._write(self._is_held)
        self._step, self._infos, self._is_held = step, infos, real.copy()
        self._write(real & (step["terminals"] | step["timeouts"]))

    def cut(self, which: Array | bool = True) -> None:
        if (cut := self._is_held & which).any():
            self._step["timeouts"] |= cut & ~self._step["terminals"]
            self._write(cut)

    def _write(self, which: Array) -> None:
        """One call for each set of info keys, so that the buffer marks those that are absent by its own rule."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for env in np.flatnonzero(which).tolist():
            groups.setdefault(tuple(self._infos.get(env, ())), []).append(env)
        for names, envs in groups.items():
            ids = np.array(envs)
            rows = self._step if len(ids) == len(which) else {name: one[ids] for name, one in self._step.items()}
            rows = rows | {name: np.stack([self._infos[env][name] for env in envs]) for name in names}
            add = partial(self.live.add_step, ids, autoreset="disabled")
            self._add(add, rows, len(ids), partial(self._is_held.put, ids, False))
