"""Small logs as people keep them, and what they should become."""

import numpy as np
import pandas as pd

import replaycli

SETTINGS = np.array(["left", "right", "wait"])


def plant_log(lengths=(6, 9, 4, 8), *, seed=0):
    """One unit after another, with a row a minute. The states are `x` and `y`, and `next_x` and `next_y`."""
    rng, parts = np.random.default_rng(seed), []
    for unit, length in enumerate(lengths):
        walk = rng.normal(size=2) * 5 + rng.normal(size=(length + 1, 2)).cumsum(axis=0) * 0.1
        columns = {"unit": f"unit-{unit}", "step": np.arange(length), "x": walk[:-1, 0], "y": walk[:-1, 1]}
        columns |= {"action": rng.choice(SETTINGS, length), "reward": rng.normal(size=length)}
        columns |= {"next_x": walk[1:, 0], "next_y": walk[1:, 1], "done": np.arange(length) == length - 1}
        parts.append(pd.DataFrame(columns))
    log = pd.concat(parts, ignore_index=True)
    return log.assign(time=pd.Timestamp("2024-03-01") + pd.to_timedelta(log.step, "min"))


def usual(log, *dropped):
    """The log under usual names, without its times and the `dropped` columns."""
    names = {"unit": "episode", "x": "obs_0", "y": "obs_1", "next_x": "next_obs_0", "next_y": "next_obs_1"}
    return log.drop(columns=["time", *dropped]).rename(columns=names)


def interleaved(log):
    return log.sort_values("step", kind="stable")


def read_log(folder, log, **options):
    """The rows, fields and conversion of a log as a CSV file, or of a list of logs as a folder of them."""
    source = folder / "log.csv"
    if isinstance(log, list):
        (source := folder / "runs").mkdir(exist_ok=True)
        for number, part in enumerate(log):
            part.to_csv(source / f"run{number}.csv", index=False)
    else:
        log.to_csv(source, index=False)
    conversion = replaycli.convert(source, folder / "log.h5", force=True, **options)
    with replaycli.open(folder / "log.h5") as buffer:
        return buffer[:], buffer.fields, conversion


def assert_is_log(rows, log):
    """The rows are those of a whole log, in its order."""
    np.testing.assert_array_equal(rows["observations"], log[["x", "y"]])
    np.testing.assert_array_equal(rows["rewards"], log.reward)
    np.testing.assert_array_equal(rows["episode_steps"], log.step)
    np.testing.assert_array_equal(np.diff(rows["episode_ids"]) != 0, log.step[1:] == 0)
    known = rows.get("next_known", np.ones(len(log), bool))
    assert known[~log.done].all()
    np.testing.assert_array_equal(rows["next_observations"][known], log[["next_x", "next_y"]][known])
