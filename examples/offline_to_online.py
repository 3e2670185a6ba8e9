"""Q-learning on a ring of 15 cells, from a demonstration of the long way round, and then from a mix.

python examples/offline_to_online.py offline.h5
"""

import sys

import numpy as np

import replaycli

CELLS, GOAL, TIME_LIMIT = 15, 11, 40


def play(live, policy):
    """One episode from cell 0. Gives its length."""
    cell = 0
    for step in range(1, TIME_LIMIT + 1):
        after = (cell + 2 * (action := policy(cell)) - 1) % CELLS
        live.add(cell, action, float(after == GOAL), after, after == GOAL, step == TIME_LIMIT)
        if (cell := after) == GOAL:
            break
    return step


def learn(values, sampler):
    for batch in (sampler.sample(64) for _ in range(20)):
        later = values[batch["next_observations"]].max(1)
        values[batch["observations"], batch["actions"]] = batch["rewards"] + 0.9 * ~batch["terminals"] * later


def main(path):
    rng, values = np.random.default_rng(0), np.zeros((CELLS, 2))
    with replaycli.create(path, 1000) as demonstration:
        play(demonstration, lambda cell: 1)
    offline = replaycli.UniformSampler(replaycli.open(path), seed=0)
    learn(values, offline)

    online = replaycli.create(None, 10_000)
    mixed = replaycli.MixedSampler([offline, replaycli.UniformSampler(online, seed=1)], shares=[0.5, 0.5])
    lengths = [play(online, lambda cell: values[cell].argmax())]
    for _ in range(60):
        play(online, lambda cell: rng.integers(2) if rng.random() < 0.9 else values[cell].argmax())
        learn(values, mixed)
    lengths.append(play(online, lambda cell: values[cell].argmax()))
    print(f"steps to the goal: {lengths[0]} after offline training, and {lengths[1]} after online training")
    return lengths


if __name__ == "__main__":
    main(sys.argv[1])
