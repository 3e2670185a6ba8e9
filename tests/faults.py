"""Clean rows, and the ways in which datasets go wrong."""

import h5py
import numpy as np

from tests.support import make_rows

LENGTHS = (17, 30, 22, 30, 9, 30, 26, 30, 13, 30, 19, 30)
"""Terminals at the odd lengths, and timeouts at 30."""
ENDS = np.cumsum(LENGTHS) - 1
NUMBERS = ("episode_ids", "episode_steps")


def clean(lengths=LENGTHS):
    return make_rows(lengths, width=4)


def numbered_by_flags(rows):
    """The ids and steps that a tool which trusts the flags would give."""
    begins = np.append(True, (rows["terminals"] | rows["timeouts"])[:-1])
    ids = np.cumsum(begins) - 1
    steps = np.arange(len(ids)) - np.flatnonzero(begins)[ids]
    return rows | {"episode_ids": ids.astype(np.int64), "episode_steps": steps.astype(np.int32)}


def write_foreign(path, rows, *, without=()):
    """A D4RL-style file."""
    with h5py.File(path, "w") as file:
        for name in rows.keys() - {*NUMBERS, *without}:
            file[name] = rows[name]
    return path


def joined(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def taken(rows, key):
    return {name: values[key] for name, values in rows.items()}


def changed(rows, name, key, value):
    values = rows[name].copy()
    values[key] = value
    return rows | {name: values}


def shifted(rows, by):
    """Every flag but the last is moved."""
    moved = {name: np.roll(changed(rows, name, -1, False)[name], by) for name in ("terminals", "timeouts")}
    return changed(rows | moved, "timeouts", -1, True)


def zeros(rows, count):
    return {name: np.zeros_like(values[:count]) for name, values in rows.items()}


def _faults(rows):
    ended, none = rows["terminals"] | rows["timeouts"], np.zeros_like(rows["terminals"])
    inner, equal = ENDS[:-1], clean((25,) * 6)
    following = np.concatenate([rows["observations"][1:], rows["next_observations"][-1:]])
    yield "unflagged", "jumps", ENDS[1:-1:2], changed(rows, "timeouts", slice(-1), False)
    yield "late", "shifted_flags", inner + 1, shifted(rows, 1)
    yield "early", "shifted_flags", inner - 1, shifted(rows, -1)
    yield "borrowed", "borrowed_next", inner, rows | {"next_observations": following}
    yield "runs", "terminal_runs", [13, 14, 15], changed(rows, "terminals", slice(13, 16), True)
    limits = {"terminals": equal["terminals"] | equal["timeouts"], "timeouts": none[:150]}
    yield "all at the limit", "time_limit", np.arange(24, 150, 25), equal | limits
    yield "some at the limit", "time_limit", ENDS[1::2], rows | {"terminals": ended, "timeouts": none}
    inverted = rows | {"terminals": ~rows["terminals"]}
    yield "inverted", "inverted_flag", np.flatnonzero(inverted["terminals"]), inverted
    yield "padded", "padding", np.arange(40) + len(ended), joined(rows, zeros(rows, 40))
    padded = joined(taken(rows, slice(17)), zeros(rows, 13), taken(rows, slice(17, None)))
    yield "padded between", "padding", np.arange(17, 30), padded
    yield "repeated", "duplicate_episodes", len(ended) + np.array([0, 17]), joined(rows, taken(rows, slice(47)))
    yield "one step", "one_step_episodes", [47], clean((17, 30, 1, 30, 9, 30))
    yield "enormous", "enormous_episodes", [946], clean((17, 30, 900, 30, 9, 30))
    yield "nan", "non_finite", [5, 40], changed(rows, "rewards", [5, 40], np.nan)
    yield "infinite", "non_finite", [8], changed(rows, "observations", (8, 2), np.inf)


FAULTS = {name: (check, list(where), numbered_by_flags(rows)) for name, check, where, rows in _faults(clean())}
"""By name: the one check that should fire, the rows that it should give, and the faulty rows."""
