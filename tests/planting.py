"""Holds `repair` to its rule on real rollouts: sound or with one planted fault, and stored in many layouts.

`python -m tests.planting FOLDER [CASES] [SEED]` tries the rollouts in a folder, and exits with 1 if any is harmed.
"""

import itertools
import random
import shlex
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import replaycli
from replaycli.inputs.opening import open_input
from tests.faults import NUMBERS, changed, joined, numbered_by_flags, taken, write_foreign, zeros
from tests.homemade import follows
from tests.support import write_rows

FLAGS = ("terminals", "timeouts")
ENVIRONMENTS = 4


def _ends(rows):
    return np.flatnonzero((rows["terminals"] | rows["timeouts"])[:-1])


def _nexts(rows):
    return [name for name in rows if name.startswith("next_observations")]


def _inside(rows, rng):
    """A row that is well away from every end."""
    near = np.convolve(rows["terminals"] | rows["timeouts"], np.ones(5), "same") > 0
    return rng.choice(np.flatnonzero(~near[2:-2]) + 2)


def _shifted(by, names=FLAGS):
    def plant(rows, rng):
        return rows | {name: np.roll(changed(rows, name, -1, False)[name], by) for name in names}, rows

    return plant


def _one_shifted(rows, rng):
    end, by = rng.choice(_ends(rows)), rng.choice([-1, 1])
    order = np.arange(len(rows["terminals"]))
    order[[end, end + by]] = end + by, end
    return None if end + by in _ends(rows) else (rows | {name: rows[name][order] for name in FLAGS}, rows)


def _reset_rows(rows, rng):
    ends = _ends(rows)
    false = zeros(rows, len(ends)) | {"actions": rows["actions"][rng.choices(range(len(rows["actions"])), k=len(ends))]}
    for name in _nexts(rows):
        false |= {name[5:]: rows[name][ends], name: rows[name[5:]][ends + 1]}
    return {name: np.insert(values, ends + 1, false[name], axis=0) for name, values in rows.items()}, rows


def _shaped_reset_rows(rows, rng):
    return tuple(one | {"rewards": one["rewards"] - 0.25} for one in _reset_rows(rows, rng))


def _one_flag_lost(rows, rng):
    # Whether the task had ended can't be known, so the truth is a timeout: a reset.
    end = rng.choice(_ends(rows))
    faulty = changed(changed(rows, "terminals", end, False), "timeouts", end, False)
    return faulty, changed(faulty, "timeouts", end, True)


def _run_of_terminals(rows, rng):
    whole = [end for before, end in itertools.pairwise(_ends(rows)) if end - before > 5 and rows["terminals"][end]]
    end = rng.choice(whole)
    return changed(rows, "terminals", slice(end - 3, end), True), rows


def _not_finite(rows, rng):
    row = _inside(rows, rng)
    faulty = changed(rows | {"rewards": rows["rewards"] * 1.0}, "rewards", row, np.nan)
    return faulty, taken(numbered_by_flags(faulty), np.arange(len(rows["rewards"])) != row)


def _row_lost(rows, rng):
    kept = np.arange(len(rows["rewards"])) != _inside(rows, rng)
    return taken(rows, kept), taken(numbered_by_flags(rows), kept)


def _repeated(rows, rng):
    rows = taken(rows, slice(_ends(rows)[-1] + 1))
    start = rng.randrange(len(_ends(rows)) - 1)
    return joined(rows, taken(rows, slice(*(_ends(rows)[start : start + 2] + 1)))), rows


def _padded(rows, rng):
    # A last step that is all zeros itself can't be told from the padding.
    is_blank = not any(values[-1].any() for values in rows.values())
    return None if is_blank else (joined(rows, zeros(rows, 40)), rows)


def _borrowed(rows, rng):
    return rows | {name: np.concatenate([rows[name[5:]][1:], rows[name][-1:]]) for name in _nexts(rows)}, rows


def _limits_as_terminals(rows, rng):
    return rows | {"terminals": rows["terminals"] | rows["timeouts"], "timeouts": rows["timeouts"] & False}, rows


def _goal_stays_on(flagged):
    """Sound: the last steps before most time limits are at a goal."""

    def plant(rows, rng):
        terminals = rows["terminals"].copy()
        for end in np.flatnonzero(rows["timeouts"])[rng.randrange(2) :]:
            terminals[end - rng.randrange(2, 20) : end + 1] = True
        rows = rows | {"terminals": terminals, "timeouts": rows["timeouts"] & (flagged | ~terminals)}
        return (rows, rows) if rows["timeouts"].any() or terminals[-2:].all() else None

    return plant


def _one_step_episodes(rows, rng):
    """Sound: some episodes terminate at once."""
    rows = numbered_by_flags(rows)
    brief = np.isin(rows["episode_ids"], [one for one in np.unique(rows["episode_ids"]) if rng.random() < 0.4])
    rows = taken(rows | {"terminals": rows["terminals"] | brief}, ~brief | (rows["episode_steps"] == 0))
    rows = {name: values for name, values in rows.items() if name not in NUMBERS}
    return rows, rows


def _masked_logits(rows, rng):
    logits = np.where(np.arange(len(rows["rewards"]))[:, None] % 5 == np.arange(3), -np.inf, 0.5)
    return (rows | {"logits": logits},) * 2


# Each gives the stored rows and the true ones. The first few are sound.
PLANTS = {
    "sound": lambda rows, rng: (rows, rows),
    "goal until a timeout": _goal_stays_on(True),
    "goal until the limit": _goal_stays_on(False),
    "one-step episodes": _one_step_episodes,
    "masked logits": _masked_logits,
    "late": _shifted(1),
    "early": _shifted(-1),
    "terminals late": _shifted(1, FLAGS[:1]),
    "two late": _shifted(2),
    "one shifted": _one_shifted,
    "reset rows": _reset_rows,
    "shaped reset rows": _shaped_reset_rows,
    "no timeouts": lambda rows, rng: (changed(rows, "timeouts", slice(None), False), rows),
    "one flag lost": _one_flag_lost,
    "false timeout": lambda rows, rng: (changed(rows, "timeouts", _inside(rows, rng), True), rows),
    "false terminal": lambda rows, rng: (changed(rows, "terminals", _inside(rows, rng), True), rows),
    "run of terminals": _run_of_terminals,
    "limits as terminals": _limits_as_terminals,
    "inverted": lambda rows, rng: (rows | {"terminals": ~rows["terminals"]}, rows),
    "borrowed": _borrowed,
    "padded": _padded,
    "not finite": _not_finite,
    "row lost": _row_lost,
    "repeated": _repeated,
}


def _foreign(folder, rows):
    return write_foreign(folder / "data.hdf5", rows)


def _no_next(folder, rows):
    return write_foreign(folder / "data.hdf5", rows, without=_nexts(rows))


def _ours(folder, rows):
    return write_rows(folder / "data.h5", numbered_by_flags(rows))


def _by_turn(rows):
    starts = np.append(0, _ends(rows) + 1)
    firsts = starts[np.arange(ENVIRONMENTS) * (len(starts) // ENVIRONMENTS)]
    size = np.diff(firsts, append=len(rows["terminals"])).min()
    return taken(rows, (firsts + np.arange(size)[:, None]).ravel())


def _shuffled(rows):
    return taken(rows, np.random.default_rng(0).permutation(len(rows["terminals"])))


LAYOUTS = {
    "ours": _ours,
    "foreign": _foreign,
    "no next": _no_next,
    "converted, no next": lambda folder, rows: replaycli.convert(_no_next(folder, rows)).written.path,
}
# These show so little that sound rows alone are tried in them.
SOUND_LAYOUTS = {
    "turns": lambda folder, rows: _foreign(folder, _by_turn(rows)),
    "turns, no next": lambda folder, rows: _no_next(folder, _by_turn(rows)),
    "turns, ours": lambda folder, rows: _ours(folder, _by_turn(rows)),
    "shuffled": lambda folder, rows: _foreign(folder, _shuffled(rows)),
    "shuffled, no next": lambda folder, rows: _no_next(folder, _shuffled(rows)),
    "shards": lambda folder, rows: replaycli.convert(_ours(folder, rows), shard_size=100).written.path,
    "half floats": lambda folder, rows: replaycli.convert(_ours(folder, rows), dtype="float16").written.path,
    "subsampled": lambda folder, rows: replaycli.subsample(_ours(folder, rows), fraction=0.7, seed=0).path,
    "normalized": lambda folder, rows: replaycli.normalize(_ours(folder, rows)).path,
    "noised": lambda folder, rows: replaycli.noise(_ours(folder, rows), std=0.5, rate=0.05, seed=0).path,
}
SOUND = list(PLANTS)[:5]


def cases(folder, count=None, seed=0):
    """Each is a rollout, a plant, a layout, how many of the rows to use, and a seed."""
    pairs = [*itertools.product(PLANTS, LAYOUTS), *itertools.product(SOUND, SOUND_LAYOUTS)]
    rng, found = random.Random(seed), list(itertools.product(sorted(Path(folder).glob("*.npz")), pairs))
    found = rng.sample(found, min(count or len(found), len(found)))
    return [(path, *pair, rng.choice([None, None, 250, 60]), rng.randrange(1000)) for path, pair in found]


def _read(path, *, as_stored=True):
    with open_input(path, replaycli.Reporter(), as_stored=as_stored) as buffer:
        return buffer[:]


def _equal(found, wanted, *, exactly):
    """The truth may have next observations that were lost for good, and flags that were shifted off its last row."""
    if len(found["terminals"]) != len(wanted["terminals"]):
        return False
    known, was_known = (rows.get("next_known", rows["terminals"] | True) for rows in (found, wanted))
    if (known != was_known)[slice(None) if exactly else np.append(follows(wanted), False)].any():
        return False
    for name in wanted.keys() - {*NUMBERS, "next_known"}:
        rows = known if name in _nexts(wanted) else slice(-1 if name in FLAGS and not exactly else None)
        if not np.array_equal(found[name][rows], wanted[name][rows], equal_nan=True):
            return False
    return np.array_equal(follows(found), follows(wanted))


def _numbered_by_convert(rows, source):
    """Another tool's file does not say which rows follow each other, and they may be in no order."""
    with suppress(replaycli.InputError):
        return rows | {name: _read(source, as_stored=False)[name] for name in NUMBERS}
    return rows


def _options(flags):
    options = {}
    for flag, value in itertools.pairwise([*flags, "--"]):
        if flag.startswith("--"):
            options[flag[2:].replace("-", "_")] = int(value) if value.isdigit() else value.startswith("--") or value
    return options


def outcomes(folder, path, plant, layout, size, seed):
    """What plain `repair`, and then each advised command, gives: `truth`, `input`, or a kind of harm.

    There are none if the rollout has no place for the fault.
    """
    rows = taken(dict(np.load(path)), slice(size))
    try:
        faulty, truth = PLANTS[plant](rows, random.Random(seed)) or (rows, None)
        if truth is None or (plant not in SOUND and all(np.array_equal(faulty[key], truth[key]) for key in rows)):
            return []
        source = (LAYOUTS | SOUND_LAYOUTS)[layout](folder, faulty)
        before = _read(source)
    except (IndexError, ValueError, replaycli.InputError):
        return []
    truth, found = truth if "episode_ids" in truth else numbered_by_flags(truth), []
    report = replaycli.validate(source)
    advised = {report["command"], *(finding["command"] for finding in report["findings"])} - {None}
    for flags in sorted({(), *(tuple(shlex.split(command)[3:]) for command in advised)}):
        once = replaycli.repair(source, folder / "once.h5", force=True, **_options(flags)).path
        twice = replaycli.repair(once, folder / "twice.h5", force=True, **_options(flags)).path
        if not _equal(_read(twice), after := _read(once), exactly=True):
            found.append("changed again")
        elif _equal(after, before, exactly=True):
            found.append("input")
        elif plant not in SOUND and _equal(after, truth, exactly=False):
            found.append("truth")
        else:
            found.append(
                "input" if _equal(after, _numbered_by_convert(before, source), exactly=True) else "third thing"
            )
    return found


def main(rollouts, count=0, seed=0):
    totals = Counter()
    for case in cases(rollouts, int(count), int(seed)):
        with tempfile.TemporaryDirectory() as folder:
            found = outcomes(Path(folder), *case)
        if set(found) - {"truth", "input"}:
            print(case[0].stem, *case[1:], found, sep=" | ", flush=True)
            totals["harmed"] += 1
        elif found:
            totals["sound and unchanged" if case[1] in SOUND else "mended" if "truth" in found else "left"] += 1
    print(dict(totals))
    return totals["harmed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
