"""Q-learning with hindsight on a line of 40 cells, where only the very cell that was asked for gives a reward.

python examples/hindsight.py
"""

import numpy as np

import replaycli

CELLS, STEPS, EPISODES = 40, 40, 80


def reward(achieved, desired):
    return (achieved == desired).astype(float)


def move(cell, action):
    return np.clip(cell + 2 * action - 1, 0, CELLS - 1)


def main(ratio=0.8):
    rng, values = np.random.default_rng(0), np.zeros((CELLS, CELLS, 2))
    live = replaycli.create(None, 10_000)
    sampler = replaycli.UniformSampler(live, window=replaycli.Hindsight(reward=reward, ratio=ratio), seed=0)
    for _ in range(EPISODES):
        (cell, goal), wander = rng.choice(CELLS, 2, replace=False), rng.integers(2)
        for step in range(STEPS):
            action = values[cell, goal].argmax() if values[cell, goal].any() and rng.random() < 0.8 else wander
            after = move(cell, action)
            live.add(
                observations={"achieved_goal": cell, "desired_goal": goal},
                actions=action,
                rewards=reward(after, goal),
                next_observations={"achieved_goal": after, "desired_goal": goal},
                terminals=False,
                timeouts=step == STEPS - 1,
            )
            cell, batch = after, sampler.sample(64)
            goals, rewards = batch["observations/desired_goal"], batch["rewards"]
            later = values[batch["next_observations/achieved_goal"], goals].max(1)
            values[batch["observations/achieved_goal"], goals, batch["actions"]] = np.maximum(rewards, 0.95 * later)
    cells, goals = np.nonzero(~np.eye(CELLS, dtype=bool))
    known = (values[cells, goals].max(1) > 0) & (values[cells, goals].argmax(1) == (goals > cells))
    print(f"the agent knows the way for {known.mean():.0%} of all starts and goals")
    return known.mean()


if __name__ == "__main__":
    main()
