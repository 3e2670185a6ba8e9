"""What samplers should give, worked out one row at a time, and buffers of every kind to try them on."""

import warnings

import numpy as np

import replaycli
from replaycli import Episodes, FrameStack, NStep, Steps

WINDOWS = [
    None,
    Steps(1),
    Steps(3),
    Steps(4, pad=True),
    Steps(2, same="task"),
    NStep(3, gamma=0.5),
    FrameStack(3),
    Episodes(1),
    Episodes(2),
    Episodes(2, same="task"),
]


def assert_frequencies(drawn, chances):
    """Each count is within five standard deviations of its mean, and a row that is never drawn would not be."""
    chances = np.asarray(chances, float) / np.sum(chances)
    counts, expected = np.bincount(np.ravel(drawn), minlength=len(chances)), np.size(drawn) * chances
    tolerance = 5 * np.sqrt(expected * (1 - chances))
    assert (tolerance <= expected / 2).all(), "too few draws to tell"
    assert (np.abs(counts - expected) <= tolerance).all(), (counts, expected)


def random_rows(rng, count):
    """Rows as a training loop gives them, with short episodes and a task that changes now and then."""
    return {
        "observations": rng.normal(size=(count, 2)).astype(np.float32),
        "actions": rng.integers(5, size=count),
        "rewards": rng.normal(size=count),
        "costs": (rng.random(count) < 0.25).astype(float),
        "next_observations": rng.normal(size=(count, 2)).astype(np.float32),
        "next_known": rng.random(count) < 0.93,
        "terminals": rng.random(count) < 0.15,
        "timeouts": rng.random(count) < 0.1,
        "task": (rng.random(count) < 0.08).astype(np.int8),
    }


def feed(live, rng, *, environments=0):
    """Append a little, in one of the ways that there are."""
    if environments:
        for _ in range(rng.integers(1, 4)):
            with warnings.catch_warnings():
                # Random rows don't go on from each other, so those that are left out look real.
                warnings.filterwarnings("ignore", "with autoreset")
                live.add_step(**random_rows(rng, environments), autoreset="next_step")
    elif rng.random() < 0.7:
        live.add(**{name: values[0] for name, values in random_rows(rng, 1).items()})
    else:
        live.extend(**random_rows(rng, rng.integers(25)))


def expected_windows(rows, window):
    """Each drawable row's number, and the rows of its window: for `Episodes`, a list for each episode."""
    count, same = len(rows["terminals"]), getattr(window, "same", None)
    ids, steps, ended = rows["episode_ids"], rows["episode_steps"], rows["terminals"] | rows["timeouts"]
    usable = rows["next_known"] | rows["terminals"]

    def follows(row):
        return 0 < row < count and ids[row] == ids[row - 1] and steps[row] == steps[row - 1] + 1 and not ended[row - 1]

    def around(row):
        found = [row]
        if isinstance(window, Steps | NStep):
            length = window.length if isinstance(window, Steps) else window.n
            while len(found) < length and follows(after := found[-1] + 1) and usable[after]:
                if same and rows[same][after] != rows[same][row]:
                    break
                found.append(after)
            return found if len(found) == length or isinstance(window, NStep) or window.pad else None
        while isinstance(window, FrameStack) and len(found) < window.frames:
            if not follows(found[0]) and steps[found[0]] > 0:
                return None
            found.insert(0, found[0] - follows(found[0]))
        return found

    def episodes_from(row):
        found = []
        for episode in range(ids[row], ids[row] + window.count):
            own = np.flatnonzero(ids == episode).tolist()
            # An episode is complete at its first end. Rows after that part it from the next episode.
            while episode == ids[row] + window.count - 1 and ended[own[:-1]].any():
                own.pop()
            if ended[own].tolist() != [False] * (len(own) - 1) + [True] or steps[own].tolist() != list(range(len(own))):
                return None
            if same and (rows[same][own] != rows[same][row]).any():
                return None
            found.append(own)
        return found

    if isinstance(window, Episodes):
        windows = {row: episodes_from(row) for row in range(count) if steps[row] == 0}
    else:
        windows = {row: around(row) for row in range(count) if usable[row]}
    return {row: found for row, found in windows.items() if found}


def expected_item(rows, window, found, longest):
    """One item of a batch. `longest` is the batch's T."""

    def padded(values, length):
        return np.concatenate([values, np.zeros((length - len(values), *values.shape[1:]), values.dtype)])

    masked = rows | {"mask": np.ones(len(rows["terminals"]), bool)}
    if isinstance(window, Episodes):
        return {name: np.stack([padded(values[own], longest) for own in found]) for name, values in masked.items()}
    if isinstance(window, Steps):
        return {name: padded(values[found], window.length) for name, values in (masked if window.pad else rows).items()}
    if isinstance(window, NStep):
        last = [name for name in rows if name.startswith(("next_", "lengths/next_", "terminal", "timeout"))]
        item = {name: values[found[-1] if name in last else found[0]] for name, values in rows.items()}
        for name in rows.keys() & {"rewards", "costs", "reward_parts", "cost_parts"}:
            item[name] = sum(window.gamma**later * rows[name][row] for later, row in enumerate(found))
        return item | {"discounts": np.float64(window.gamma ** len(found))}
    item = {name: values[found[-1]] for name, values in rows.items()}
    for name in (name for name in rows if "next_observations" in name and isinstance(window, FrameStack)):
        now = name.replace("next_observations", "observations")
        item[now], item[name] = rows[now][found], np.stack([*rows[now][found[1:]], rows[name][found[-1]]])
    return item


def row_numbers(buffer, indices):
    if not isinstance(buffer, replaycli.LiveBuffer):
        return indices.tolist()
    places = {serial: row for row, serial in enumerate(buffer.serials.tolist())}
    return [places[serial] for serial in indices.tolist()]


def assert_right_batch(batch, buffer, window, windows):
    rows, drawn = buffer[:], row_numbers(buffer, batch["indices"])
    rows.pop("priorities", None)
    longest = max(len(own) for row in drawn for own in windows[row]) if isinstance(window, Episodes) else None
    items = [expected_item(rows, window, windows[row], longest) for row in drawn]
    assert batch.keys() - {"indices", "weights", "in_partition", "priorities"} == items[0].keys()
    for name in items[0]:
        expected = np.stack([item[name] for item in items])
        assert (batch[name].shape, batch[name].dtype) == (expected.shape, expected.dtype), name
        assert np.allclose(batch[name], expected, rtol=0, atol=1e-12), name


def assert_draws_every_window(sampler, window):
    """For a sampler that draws without replacement, and allows short batches."""
    buffer = sampler.buffer
    windows = expected_windows(buffer[:], window) if len(buffer) else {}
    assert sampler.num_windows == len(windows)
    assert sampler.ready == bool(windows)
    if windows:
        batch = sampler.sample(10_000)
        assert sorted(row_numbers(buffer, batch["indices"])) == sorted(windows)
        assert_right_batch(batch, buffer, window, windows)
    return len(windows)
