"""Rollouts of five small tasks, and ways to save and convert them as a homemade buffer would."""

import pickle
import shlex
from types import SimpleNamespace

import numpy as np

import replaycli


def _balance(rng, policy):
    """Two actions, a constant reward of 1, and a fall that ends the episode."""
    state = rng.uniform(-0.05, 0.05, 4).astype(np.float32)
    while True:
        action = policy(int(rng.integers(2)))
        push = 2 * action - 1
        change = np.array([0.02 * state[1], 0.2 * push, 0.02 * state[3], 0.3 * state[2] - 0.3 * push])
        after = (state + change).astype(np.float32)
        yield state, action, 1.0, after, bool(abs(after[2]) > 0.2)
        state = after


def _swing(rng, policy):
    """One continuous action, a dense reward, and no terminal."""
    angle, speed = rng.uniform(-3, 3), rng.uniform(-1, 1)
    state = np.array([np.cos(angle), np.sin(angle), speed], np.float32)
    while True:
        action = policy(rng.uniform(-2, 2, 1).astype(np.float32))
        speed += 0.75 * np.sin(angle) + 0.15 * float(action[0])
        angle += 0.05 * speed
        after = np.array([np.cos(angle), np.sin(angle), speed], np.float32)
        yield state, action, float(np.cos(angle) - 1 - 0.1 * speed**2), after, False
        state = after


def _walk(rng, policy):
    """Actions of the state's own shape, and a reward of 1 at the goal."""
    state = rng.uniform(-4, -2, 2)
    while True:
        action = policy(rng.uniform(-0.2, 0.6, 2))
        after = state + action
        yield state, action, float(after[0] > 1), after, bool(after[0] > 1)
        state = after


def _grid(rng, policy):
    """Whole numbers throughout."""
    state = 0
    while True:
        action = policy(int(rng.choice(4, p=[0.35, 0.35, 0.15, 0.15])))
        row, column = np.clip(np.add(divmod(state, 5), [(0, 1), (1, 0), (0, -1), (-1, 0)][action]), 0, 4)
        after = int(5 * row + column)
        yield state, action, 10 if after == 24 else -1, after, after == 24
        state = after


def _cards(rng, policy):
    """Few states, and most episodes have one step."""
    state = np.array([rng.integers(10, 21), rng.integers(1, 11)])
    while True:
        action = policy(int(rng.integers(2)))
        after = state + np.array([action * rng.integers(1, 11), 0])
        done = bool(not action or after[0] > 21)
        yield state, action, float(done * (1 if 17 < after[0] < 22 else -1)), after, done
        state = after


TASKS = {"balance": _balance, "swing": _swing, "walk": _walk, "grid": _grid}
NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def rollout(task, rows=200, *, seed=0, limit=22, habit=0.0):
    """Steps of (state, action, reward, next state, terminal, timeout). The last episode may be unfinished.

    `habit` is the share of steps in which the policy repeats its very first action.
    """
    rng, whim, steps = np.random.default_rng(seed), np.random.default_rng([seed, 1]), []

    def policy(action):
        return steps[0][1] if steps and whim.random() < habit else action

    while len(steps) < rows:
        for number, step in enumerate({**TASKS, "cards": _cards}[task](rng, policy), 1):
            steps.append((*step, number == limit and not step[4]))
            if step[4] or number == limit:
                break
    return steps[:rows]


def episodes_of(steps):
    """The finished episodes."""
    ends = [row + 1 for row, step in enumerate(steps) if step[4] or step[5]]
    return [steps[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def columns_of(steps):
    return {name: np.array(values) for name, values in zip(NAMES, zip(*steps, strict=True), strict=True)}


def as_rows(steps, order="sarnd", container=tuple):
    """Rows in an order of letters: state, action, reward, next state, done, mask, and timeout."""
    rows = [dict(zip("sarndt", step, strict=True), m=float(not step[4])) for step in steps]
    return [container(row[letter] for letter in order) for row in rows]


def ring(rows, capacity):
    """The list, and the position to write next, after adding all the rows to a ring."""
    if len(rows) < capacity:
        return rows, len(rows)
    position = len(rows) % capacity
    kept = rows[-capacity:]
    return kept[capacity - position :] + kept[: capacity - position], position


class Memory(SimpleNamespace):
    """A buffer object."""


def save(folder, value, protocol=4):
    path = folder / "old.pkl"
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def converted(source, **options):
    """The rows that converting a file gives, and all that was said about it."""
    conversion = replaycli.convert(source, source.parent / "converted.h5", force=True, **options)
    with replaycli.open(conversion.written.path) as buffer:
        return buffer[:], "\n".join(conversion.notes + conversion.warnings)


def commands_in(refusal):
    """The arguments of each command that a refusal offers."""
    lines = [line for line in str(refusal).splitlines() if line.startswith("  replaycli ")]
    return [shlex.split(line, comments=True)[1:] for line in lines]


def follows(rows):
    return (np.diff(rows["episode_ids"]) == 0) & (np.diff(rows["episode_steps"]) == 1)


def assert_holds(rows, steps, *, ordered=True, without=()):
    """The rows are these steps, with their episodes' ends. The last row may or may not be called a timeout."""
    truth = columns_of(steps)
    known = rows.get("next_known", np.ones(len(steps), bool))
    for name in set(NAMES[:5]) - set(without):
        kept = known if name == "next_observations" else slice(None)
        np.testing.assert_array_equal(rows[name].reshape(truth[name].shape)[kept], truth[name][kept], err_msg=name)
    if ordered:
        np.testing.assert_array_equal(follows(rows), ~(truth["terminals"] | truth["timeouts"])[:-1])
        if not {"terminals", "timeouts"} & set(without):
            np.testing.assert_array_equal(rows["timeouts"][:-1], truth["timeouts"][:-1])
