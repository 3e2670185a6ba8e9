"""Several actor processes and one learner: Q-learning on a corridor whose right end pays 1. It needs only replaycli.

    python examples/actors.py runs/

A live file has one writer, so each actor has its own. The learner follows them all, without copying their rows.
"""

import multiprocessing
import multiprocessing.connection
import sys
from pathlib import Path

import numpy as np

import replaycli

ACTORS, CELLS, CAPACITY = 3, 6, 2000
UPDATES, GAMMA, EXPLORATION = 300, 0.9, 0.5


def act(path, seed, shared, started, stop):
    """Play by the learner's latest values, which are in shared memory, until it says to stop."""
    rng, values = np.random.default_rng(seed), np.frombuffer(shared).reshape(CELLS, 2)
    with replaycli.create(path, CAPACITY, resume=True) as live:
        started.wait()
        while not stop.is_set():
            cell, done = 0, False
            while not done:
                explores = rng.random() < EXPLORATION or np.ptp(values[cell]) == 0
                action = rng.integers(2) if explores else values[cell].argmax()
                after = max(cell + 2 * action - 1, 0)
                done = after == CELLS - 1
                live.add(cell, action, float(done), after, done)
                cell = after


def learn(buffers, values, actors):
    samplers = [replaycli.UniformSampler(buffer, min_rows=500, seed=seed) for seed, buffer in enumerate(buffers)]
    while not all(sampler.ready for sampler in samplers):
        if multiprocessing.connection.wait([actor.sentinel for actor in actors], timeout=0.01):
            raise RuntimeError("an actor has stopped")
    for _ in range(UPDATES):
        for sampler in samplers:
            batch = sampler.sample(32)
            targets = batch["rewards"] + GAMMA * ~batch["terminals"] * values[batch["next_observations"]].max(1)
            taken = batch["observations"], batch["actions"]
            values[taken] += 0.5 * (targets - values[taken])


def main(folder):
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, f"actor{number}.h5") for number in range(ACTORS)]
    shared = multiprocessing.RawArray("d", CELLS * 2)
    started, stop = multiprocessing.Barrier(ACTORS + 1, timeout=120), multiprocessing.Event()
    actors = [
        multiprocessing.Process(target=act, args=(path, seed, shared, started, stop)) for seed, path in enumerate(paths)
    ]
    for actor in actors:
        actor.start()
    values = np.frombuffer(shared).reshape(CELLS, 2)
    try:
        # A file must be there before it can be followed.
        started.wait()
        learn([replaycli.open(path, "f") for path in paths], values, actors)
    finally:
        stop.set()
        for actor in actors:
            actor.join()
    print("policy:", " ".join(["left", "right"][action] for action in values[:-1].argmax(1)))
    print(f"value of the start: {values[0].max():.3f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs")
