"""Rows in which every value is the row's serial number, so that a torn or lost one shows."""

import numpy as np

import replaycli

WIDTH = 600
EPISODE_ROWS = 7


def rows_of(serials):
    values = np.repeat(serials[:, None], WIDTH, 1)
    return {
        "observations": values,
        "actions": serials,
        "costs": serials % 5 == 0,
        "next_observations": values,
        "terminals": serials % EPISODE_ROWS == EPISODE_ROWS - 1,
    }


def extras_of(serials):
    """A new label and a reward in parts for each row."""
    return {"task": np.array([f"task {serial}" for serial in serials]), "rewards": np.outer(serials, [1.0, 2.0])}


def append(live, start, stop, options):
    """One row with `add`, and more with `extend`. A buffer that stores frames once also gets the extras."""
    rows = rows_of(serials := np.arange(start, stop)) | (extras_of(serials) if "store_once" in options else {})
    if stop - start > 1:
        live.extend(**rows)
    else:
        live.add(**{name: values[0] for name, values in rows.items()})


def assert_whole(rows):
    for name, values in rows_of(rows["actions"].reshape(-1)).items():
        assert (rows[name].reshape(values.shape) == values).all(), f"a row is torn in {name}"


def assert_nothing_lost(path, options, added):
    """The file holds just the rows that `options` keep, of `added` or more. Gives how many it was given."""
    with replaycli.open(path) as buffer:
        rows, fields = buffer[:], buffer.fields
    count = int(rows["actions"].max()) + 1 if len(rows["actions"]) else 0
    assert count >= added, f"{added} rows were added, but the newest is number {count}"
    if not count:
        return 0
    assert_whole(rows)
    if "store_once" in options:
        extras = extras_of(rows["actions"].reshape(-1))
        assert [fields["task"].labels[code] for code in rows["task"]] == extras["task"].tolist(), "a label is wrong"
        assert (rows["reward_parts"] == extras["rewards"]).all(), "a row is torn in reward_parts"
    given = np.arange(count)
    marked = rows_of(given)["costs"] & ("partition_capacity" in options)
    newest = given[~marked][-(options["capacity"] or count) :]
    kept = np.union1d(newest, given[marked][-options.get("partition_capacity", 0) :])
    if "evict" in options:
        # The rest of the oldest row's episode went with it.
        assert rows["episode_steps"][0] == 0, "a part of an episode was evicted"
        kept = kept[kept >= min(rows["actions"][0], kept[0] + EPISODE_ROWS - 1)]
    assert rows["actions"].tolist() == kept.tolist(), "rows are missing, or out of order"
    return count
