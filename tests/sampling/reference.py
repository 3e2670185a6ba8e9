"""What samplers should give, worked out one row at a time, and buffers of every kind to try them on."""

import warnings

import numpy as np

import replaycli
from replaycli import Episodes, FrameStack, Goals, Hindsight, NStep, Offsets, Steps


def nearness(achieved, desired):
    return -np.abs(achieved - desired).sum(-1)


def hindsight(**options):
    return Hindsight("observations", "goal", reward=nearness, **options)


PLAIN = [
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
WINDOWS = [
    *PLAIN,
    Steps(4, pad="left", fill={"actions": -10, "observations": [1, 2]}),
    Steps(3, pad="edge", fill={"rewards": 0}),
    Episodes(2, fill={"costs": 7}),
    Offsets({"observations": [-1, 0], "actions": range(4), "next_observations": [9, -2]}),
    hindsight(),
    hindsight(strategy="final", ratio=1),
    Goals(gamma=0.6),
    [NStep(3, gamma=0.5), FrameStack(3)],
    [FrameStack(2), Steps(2)],
    [FrameStack(3), Steps(3, same="task")],
    [FrameStack(2), Episodes(1), NStep(2), Goals(gamma=0.5)],
    [hindsight(strategy="episode"), NStep(3, gamma=0.5)],
    [hindsight(), FrameStack(2), NStep(2), Steps(3, pad="left")],
    [Offsets({"actions": [0, 1, 2], "rewards": [-1, 1]}), NStep(2), FrameStack(2), Goals(gamma=0.7)],
    [Offsets({"rewards": [0, 2], "goal": [-3, 0]}), hindsight()],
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
        "goal": np.full((count, 2), 9, np.float32),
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


def kinds_in(window):
    return {type(one): one for one in (window if isinstance(window, list) else [window] if window else [])}


def expected_windows(rows, window):
    """Each drawable row's number, and the rows of its chain: for `Episodes`, those of each episode."""
    kinds, count = kinds_in(window), len(rows["terminals"])
    window = kinds.get(Steps) or kinds.get(Episodes)
    same = window and window.same
    ids, steps, ended = rows["episode_ids"], rows["episode_steps"], rows["terminals"] | rows["timeouts"]
    usable = rows["next_known"] | (rows["terminals"] & (Hindsight not in kinds))
    needs_next = bool(kinds.keys() & {Steps, NStep, Hindsight})

    def follows(row):
        if not 0 < row < count or (needs_next and not usable[row - 1 : row + 1].all()):
            return False
        if same and rows[same][row] != rows[same][row - 1]:
            return False
        return ids[row] == ids[row - 1] and steps[row] == steps[row - 1] + 1 and not ended[row - 1]

    def around(row):
        first = last = row
        while follows(first):
            first -= 1
        while follows(last + 1):
            last += 1
        if Steps in kinds and not window.pad and last - row + 1 < window.length:
            return None
        if FrameStack in kinds and row - first + 1 < kinds[FrameStack].frames and steps[first] > 0:
            return None
        return range(first, last + 1)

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
        windows = {row: around(row) for row in range(count) if usable[row] or (Offsets in kinds and not needs_next)}
    return {row: found for row, found in windows.items() if found}


def expected_step(rows, kinds, row, chain, goal, goal_steps):
    """What the windows below the time axis make of a row. The goal and its steps are those that were drawn."""

    def stored(at):
        item = {name: values[at] for name, values in rows.items()}
        if goal is not None:
            item |= {"goal": goal, "rewards": np.float64(nearness(item["next_observations"], goal))}
        return item

    def stacked(at):
        item = stored(at)
        for name in (name for name in rows if "next_observations" in name and FrameStack in kinds):
            now = name.replace("next_observations", "observations")
            frames = [stored(max(at - back, chain[0]))[now] for back in reversed(range(kinds[FrameStack].frames))]
            item[now], item[name] = np.stack(frames), np.stack([*frames[1:], item[name]])
        return item

    item = stacked(row)
    if Goals in kinds:
        states = [stacked(at)["observations"] for at in chain if at >= row]
        states += [stacked(chain[-1])["next_observations"]] * bool(rows["next_known"][chain[-1]])
        assert goal_steps >= min(1, len(states) - 1)
        item |= {"goals": states[goal_steps], "goal_steps": goal_steps}
    if NStep in kinds:
        found, gamma = [stacked(at) for at in chain if row <= at < row + kinds[NStep].n], kinds[NStep].gamma
        item |= {n: found[-1][n] for n in rows if n.startswith(("next_", "lengths/next_", "terminal", "timeout"))}
        for name in rows.keys() & {"rewards", "costs", "reward_parts", "cost_parts"}:
            item[name] = sum(gamma**later * step[name] for later, step in enumerate(found))
        item["discounts"] = np.float64(gamma ** len(found))
    return item


def drawn_goal(rows, window, row, chain, got):
    """The goal that an item was given, which must be one that its strategy allows."""
    if window is None or not got["relabelled"]:
        assert window is None or window.ratio < 1
        return None
    # With padding on the left, the last is real.
    goal = got["goal"].reshape(-1, 2)[-1]
    allowed = {"future": range(row, chain[-1] + 1), "final": chain[-1:], "episode": chain}[window.strategy]
    assert any(np.array_equal(goal, rows["next_observations"][at]) for at in allowed)
    return goal


def expected_item(rows, window, row, chain, got):
    """One item of a batch. Only what is drawn at random, and the length of episodes, is taken from what it `got`."""
    kinds = kinds_in(window)
    goal = drawn_goal(rows, kinds.get(Hindsight), row, chain, got)

    def step(at, within=chain, place=()):
        return expected_step(rows, kinds, at, within, goal, got["goal_steps"][place] if Goals in kinds else None)

    def padded(window, steps, length):
        how, filler = getattr(window, "pad", True), {}
        for name, value in steps[-1].items():
            fill = (window.fill or {}).get(name, value if how == "edge" else 0)
            filler[name] = np.full_like(value, fill)
        real, fillers = [one | {"mask": True} for one in steps], [filler | {"mask": False}] * (length - len(steps))
        return joined(steps if not how else fillers + real if how == "left" else real + fillers)

    if own := kinds.get(Episodes):
        episodes = [[step(at, one, (k, t)) for t, at in enumerate(one)] for k, one in enumerate(chain)]
        return joined([padded(own, one, got["mask"].shape[1]) for one in episodes])
    if own := kinds.get(Steps):
        item = padded(own, [step(at) for at in chain if row <= at < row + own.length], own.length)
    else:
        item = step(row)
    for name, offsets in kinds[Offsets].offsets.items() if Offsets in kinds else ():
        lost = kinds[FrameStack].frames - 1 if FrameStack in kinds and rows["episode_steps"][chain[0]] else 0
        nearest = [min(max(row + offset, chain[lost]), chain[-1]) for offset in offsets]
        below = {kind: one for kind, one in kinds.items() if kind is not Goals}
        steps = joined([expected_step(rows, below, at, chain, goal, None) for at in nearest])
        companion = {"next_observations": "next_known", "rewards": "discounts"}.get(name)
        item |= {key: steps[key] for key in (name, companion) if key in steps}
        item[f"mask/{name}"] = np.array([row + offset in chain[lost:] for offset in offsets])
    return item | ({"relabelled": got["relabelled"]} if Hindsight in kinds else {})


def joined(items):
    return {name: np.stack([item[name] for item in items]) for name in items[0]}


def row_numbers(buffer, indices):
    if not isinstance(buffer, replaycli.LiveBuffer):
        return indices.tolist()
    places = {serial: row for row, serial in enumerate(buffer.serials.tolist())}
    return [places[serial] for serial in indices.tolist()]


def assert_right_batch(batch, buffer, window, windows):
    rows, drawn = buffer[:], row_numbers(buffer, batch["indices"])
    rows.pop("priorities", None)
    if Episodes in kinds_in(window):
        assert batch["mask"].shape[2] == max(len(own) for row in drawn for own in windows[row])
    if window not in PLAIN:
        # Layers make the loop slow, and a batch is in random order.
        batch, drawn = {name: values[:12] for name, values in batch.items()}, drawn[:12]
    got = [{name: values[number] for name, values in batch.items()} for number in range(len(drawn))]
    items = [expected_item(rows, window, row, windows[row], own) for row, own in zip(drawn, got, strict=True)]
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
