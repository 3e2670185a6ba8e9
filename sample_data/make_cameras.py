"""Film the navigation task with two cameras, and save the episodes as cameras.h5."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from make_sample_data import ARENA, GOAL, GOAL_RADIUS, HAZARD_RADIUS, SEED, START, Random, move, policy

import replaycli

EPISODES, TIME_LIMIT, ACTION_REPEAT = 24, 14, 3
TOP_SHAPE, ONBOARD_SHAPE = (36, 48), (36, 36)
ONBOARD_REACH = 1.5  # from the robot to the edge of its own view
ROBOT_RADIUS = 0.3
WALL, FLOOR, TILE = (52, 61, 79), (238, 240, 235), (219, 225, 220)
HAZARD, TARGET, ROBOT = (240, 128, 96), (64, 176, 120), (24, 98, 184)
CARD = {
    "env_id": "PointHazard-v0",
    "description": "A point mass must reach a goal past a hazard, seen from above and by a camera that follows it",
    "fps": 5,
}


def photograph(robot: np.ndarray, centre: np.ndarray, reach: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The floor within `reach` of `centre`, in a few flat colours, which compress well."""
    up, across = ((np.arange(side) + 0.5) * 2 / side - 1 for side in shape)
    x, y = np.meshgrid(centre[0] + reach[0] * across, centre[1] - reach[1] * up)
    picture = np.where(((np.floor(x) + np.floor(y)) % 2 == 0)[..., None], FLOOR, TILE).astype(np.uint8)
    picture[(abs(x) > ARENA[0]) | (abs(y) > ARENA[1])] = WALL
    discs = ((0, 0), HAZARD_RADIUS, HAZARD), (GOAL, GOAL_RADIUS, TARGET), (robot, ROBOT_RADIUS, ROBOT)
    for (left, top), radius, colour in discs:
        picture[(x - left) ** 2 + (y - top) ** 2 < radius**2] = colour
    return picture


def observe(state: np.ndarray) -> dict[str, np.ndarray]:
    robot = state[:2].astype(np.float64)
    return {
        "state": state,
        "top": photograph(robot, np.zeros(2), ARENA, TOP_SHAPE),
        "onboard": photograph(robot, robot, np.full(2, ONBOARD_REACH), ONBOARD_SHAPE),
    }


def rows(random: Random) -> Iterator[dict]:
    """The episodes take turns to cut through the hazard and to pass it. Each action is held for a few steps."""
    for number in range(EPISODES):
        is_careful, skill = number % 2 == 1, random.uniform(0.8, 1.0)
        state = np.concatenate([START + random.uniform(-0.6, 0.6, 2), [0, 0]]).astype(np.float32)
        side = is_careful * (1.0 if state[1] > 0 else -1.0)
        for count in range(1, TIME_LIMIT + 1):
            step = move(state, policy(state[:2].astype(np.float64), skill, side, random))
            for _ in range(ACTION_REPEAT - 1):
                step = step if step.done else move(step.next_state, step.action)
            yield {
                "observations": observe(state),
                "actions": step.action,
                "rewards": step.reward,
                "costs": step.cost,
                "next_observations": observe(step.next_state),
                "terminals": step.done,
                "timeouts": count == TIME_LIMIT and not step.done,
                "task": "reach the goal safely" if is_careful else "hurry to the goal",
            }
            if step.done:
                break
            state = step.next_state


def main(folder: Path) -> None:
    names = {"observations/state": ["x", "y", "vx", "vy"], "actions": ["thrust_x", "thrust_y"]}
    with TemporaryDirectory() as scratch:
        plain = replaycli.convert(list(rows(Random([SEED, 4]))), Path(scratch, "rollouts.h5")).written.path
        replaycli.set(
            plain, folder / "cameras.h5", names=names, meta=CARD, compression="gzip", store_once=True, force=True
        )


if __name__ == "__main__":
    main(Path(__file__).parent)
