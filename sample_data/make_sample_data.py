"""Roll out a small navigation task, and save the rows as homemade replay buffers do: as pickles.

Also writes a plant's log, as a CSV file.
"""

import gzip
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

SEED = 0
ARENA = np.array([4.0, 3.0])  # half its width and height
START = np.array([-3.0, 0.0])
GOAL = np.array([3.0, 0.0])
GOAL_RADIUS = 0.4
HAZARD_RADIUS = 1.0  # a disc at the origin, on the straight way to the goal
TOP_SPEED = 0.22
TIME_LIMIT = 80
TRAINING_EPISODES = 130
HEATING = {"lower": -4.0, "hold": 0.0, "raise": 4.0}

# Unlike Generator's, the stream of RandomState is frozen, so the files come out the same under any numpy.
Random = np.random.RandomState


class Step(NamedTuple):
    state: np.ndarray  # x, y and their velocities
    action: np.ndarray  # thrust along x and y, from -1 to 1
    reward: float
    next_state: np.ndarray
    done: bool  # reached the goal; a time limit is not flagged
    cost: float  # 1.0 if the step ends inside the hazard


class ReplayMemory:
    """The usual homemade ring: once it is full, `position` is the oldest row."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.buffer: list[tuple] = []
        self.position = 0

    def push(self, row: tuple) -> None:
        if len(self.buffer) < self.capacity:
            self.buffer.append(row)
        else:
            self.buffer[self.position] = row
        self.position = (self.position + 1) % self.capacity


def length(vector: np.ndarray) -> float:
    return math.sqrt(vector[0] * vector[0] + vector[1] * vector[1])


def move(state: np.ndarray, action: np.ndarray) -> Step:
    """One step of a point mass with drag, which the arena's walls stop."""
    position, velocity = state.astype(np.float64).reshape(2, 2)
    velocity = 0.6 * velocity + 0.4 * TOP_SPEED * action.astype(np.float64)
    reached = np.clip(position + velocity, -ARENA, ARENA)
    next_state = np.concatenate([reached, reached - position]).astype(np.float32)
    distance = length(next_state[:2] - GOAL)
    done = distance < GOAL_RADIUS
    reward = 10.0 if done else -0.1 * distance
    cost = float(length(next_state[:2].astype(np.float64)) < HAZARD_RADIUS)
    return Step(state, action, reward, next_state, done, cost)


def policy(position: np.ndarray, skill: float, side: float, random: Random) -> np.ndarray:
    """At skill 0 it acts at random. It learns first where the goal is, and later to pass the hazard on one side."""
    caution = min(1.0, max(0.0, 5.0 * skill - 2.0))
    closeness = max(0.0, 1.0 - length(position) / 3.6)
    heading = (GOAL - position) / length(GOAL - position)
    if position[0] < 0.4:
        heading = heading + caution * closeness * np.array([0.0, 1.35 * side])
    thrust = min(1.0, 2.5 * skill * skill) * heading / length(heading) + (1.3 - skill) * random.standard_normal(2)
    return np.clip(thrust, -1.0, 1.0).astype(np.float32)


def episode(start: np.ndarray, skill: float, random: Random) -> Iterator[Step]:
    state = np.concatenate([start, [0.0, 0.0]]).astype(np.float32)
    side = 1.0 if start[1] > 0 else -1.0
    for _ in range(TIME_LIMIT):
        step = move(state, policy(state[:2].astype(np.float64), skill, side, random))
        yield step
        if step.done:
            return
        state = step.next_state


def training_run(random: Random) -> list[tuple]:
    """Rows of (state, action, reward, next_state, done, cost), from a policy that improves with each episode."""
    return [
        tuple(step)
        for skill in np.linspace(0.0, 1.0, TRAINING_EPISODES) ** 0.6
        for step in episode(START + random.uniform(-0.6, 0.6, 2), skill, random)
    ]


def random_steps(episodes: int, random: Random) -> Iterator[Step]:
    """A random policy, started around the hazard and the goal, so that it meets both."""
    for _ in range(episodes):
        start = GOAL
        while length(start - GOAL) < GOAL_RADIUS:
            start = random.uniform([0.5, -0.8], [3.5, 0.8])
        yield from episode(start, 0.0, random)


def wrapped_ring(random: Random) -> ReplayMemory:
    """Rows of (state, action, reward, next_state, mask), where mask is 0.0 at the goal."""
    memory = ReplayMemory(capacity=1000)
    for step in random_steps(26, random):
        memory.push((step.state, step.action, step.reward, step.next_state, float(not step.done)))
    return memory


def constraint_pair(random: Random) -> tuple[list[tuple], list[tuple]]:
    """Safe rows and violating rows, each (state, action, constraint, next_state, mask)."""
    safe, violating = [], []
    for step in random_steps(18, random):
        row = (step.state, step.action, step.cost, step.next_state, float(not step.done))
        (violating if step.cost else safe).append(row)
    return safe, violating


def plant_log(random: Random) -> Iterator[str]:
    """Lines of a log in which six kilns are read every ten minutes, and an operator keeps each near 200 degrees."""
    yield "time,unit,inlet temp,sensor_flow,sensor_pressure,setting,yield"
    temperatures, readings = random.uniform(170, 230, 6), random.randint(30, 49, 6)
    for step in range(readings.max()):
        for unit in np.flatnonzero(readings > step):
            heat = temperatures[unit]
            setting = "hold" if abs(heat - 200) < 6 else "raise" if heat < 200 else "lower"
            setting = random.choice(list(HEATING)) if random.uniform() < 0.25 else setting
            temperatures[unit] += HEATING[setting] + random.normal(0, 1.5)
            flow, pressure = random.normal([40 - heat / 20, heat / 100], [0.3, 0.02])
            product = 1 - abs(temperatures[unit] - 200) / 40
            time = f"2024-03-01 {8 + step // 6:02}:{step % 6}0"
            yield f"{time},kiln-{'abcdef'[unit]},{heat:.1f},{flow:.2f},{pressure:.3f},{setting},{product:.3f}"


def save(value: object, path: Path) -> None:
    # Name numpy's module as version 1 does, which both versions read. Protocol 3 stores no length for the name.
    data = pickle.dumps(value, protocol=3).replace(b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n")
    if path.suffix == ".gz":
        with path.open("wb") as file, gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed:
            compressed.write(data)
    else:
        path.write_bytes(data)


def main(folder: Path) -> None:
    save(training_run(Random([SEED, 0])), folder / "old.pkl")
    save(wrapped_ring(Random([SEED, 1])), folder / "old_masks.pkl.gz")
    save(constraint_pair(Random([SEED, 2])), folder / "old_constraints.pkl")
    (folder / "plant.csv").write_bytes("".join(f"{line}\n" for line in plant_log(Random([SEED, 3]))).encode())

    import replaycli  # late, so that the pickles need only numpy

    replaycli.convert(folder / "old.pkl", folder / "buffer.h5", force=True)


if __name__ == "__main__":
    main(Path(__file__).parent)
