"""Minari has an info for each state, and format 1 one for each step. This settles what makes up the difference."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.schema import Block, members, next_partners
from replaycli.sinks.job import Job
from replaycli.sinks.succession import differ
from replaycli.store.buffer import Buffer

SAMPLE_ROWS = 32


@dataclass(frozen=True)
class Infos:
    chained: list[str]
    """Their `next_infos` are the following row's values, so the last of those ends each episode."""
    of_states: list[str]
    """They describe the row's observation. A filler stands for the final state's."""
    of_steps: list[str]
    """They came with the step's result, as Gymnasium's do. A filler stands for the reset's."""


def sorted_infos(job: Job) -> Infos:
    names, partners = members("infos", job.buffer.fields), next_partners(job.buffer.fields)
    paired = [name for name in names if partners.get(name) == f"next_{name}"]
    chained = _chained(paired, job)
    before = {*paired, *_repeating_observations([name for name in names if name not in paired], job.buffer)}
    of_states = [name for name in names if name in before and name not in chained]
    return Infos(chained, of_states, [name for name in names if name not in before])


def _chained(names: list[str], job: Job) -> list[str]:
    previous: Block = {}
    for block in job.blocks("checking infos", [*names, *(f"next_{name}" for name in names)]) if names else ():
        rows = {name: np.concatenate([previous.get(name, values[:0]), values]) for name, values in block.items()}
        inner = ~(rows["terminals"] | rows["timeouts"])[:-1]
        names = [name for name in names if not (differ(rows[f"next_{name}"][:-1], rows[name][1:]) & inner).any()]
        previous = {name: values[-1:] for name, values in rows.items()}
    return names


def _repeating_observations(names: list[str], buffer: Buffer) -> list[str]:
    """The infos with a dimension that is also one of the row's observation, as D4RL's `qpos` and `qvel` have.

    Infos are recorded together, so the others go with them, unless one repeats the next observation.
    """

    def dimensions(fields: list[str]) -> set[bytes]:
        found = set[bytes]()
        # Images repeat no info, and float32 is what D4RL rounds its observations to.
        for name in (name for name in fields if buffer.fields[name].dtype.kind == "f"):
            with np.errstate(over="ignore"):
                rows = buffer.read(0, SAMPLE_ROWS, fields=[name])[name].astype(np.float32)
            series = rows.reshape(len(rows), -1).T
            # One that seldom changes could match by chance.
            changes = (series[:, 1:] != series[:, :-1]).sum(axis=1)
            found.update(one.tobytes() for one in series[2 * changes > len(rows)])
        return found

    if not names:
        return []
    now, after = (dimensions(members(group, buffer.fields)) for group in ("observations", "next_observations"))
    own = {name: dimensions([name]) for name in names}
    # Stacked frames hold a value twice, a step apart.
    before = [name for name in names if own[name] & now and not own[name] & after]
    return names if before and not any(one & after for one in own.values()) else before
