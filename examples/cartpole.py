"""Q-learning on CartPole from a prioritized live buffer, with 3-step returns. It needs `pip install gymnasium`.

    python examples/cartpole.py run.h5

While it runs, or after you kill it, try `replaycli inspect run.h5`. A second run starts with the first one's rows.
"""

import sys

import gymnasium
import numpy as np

import replaycli

STEPS = 12_000
FEATURES = 256
TYPICAL_STATE = np.array([2.4, 2.0, 0.2, 1.5])


class Agent:
    """Action values that are linear in random cosine features of the state."""

    def __init__(self, rng):
        self.waves = rng.normal(size=(4, FEATURES)) / TYPICAL_STATE[:, None]
        self.phases = rng.uniform(0, 2 * np.pi, FEATURES)
        self.weights = np.zeros((FEATURES, 2))

    def features(self, states):
        return np.cos((states @ self.waves + self.phases).astype(np.float32)) * (2 / FEATURES) ** 0.5

    def act(self, state):
        return int((self.features(state) @ self.weights).argmax())

    def learn(self, batch):
        """One weighted gradient step. Gives the TD errors."""
        ahead = (self.features(batch["next_observations"]) @ self.weights).max(1)
        targets = batch["rewards"] + batch["discounts"] * ~batch["terminals"] * ahead
        features, taken = self.features(batch["observations"]), np.eye(2)[batch["actions"]]
        errors = targets - (features @ self.weights * taken).sum(1)
        self.weights += features.T @ (taken * (batch["weights"] * errors)[:, None]) / len(errors)
        return errors


def train(agent, path, rng):
    env = gymnasium.make("CartPole-v1")
    state, _ = env.reset(seed=int(rng.integers(1 << 30)))
    with replaycli.create(path, capacity=50_000, resume=True) as live:
        window = replaycli.NStep(3, gamma=0.98)
        sampler = replaycli.PrioritizedSampler(live, window=window, normalize="batch", min_rows=500, seed=0)
        for step in range(STEPS):
            action = int(rng.integers(2)) if rng.random() < max(0.1, 1 - 3 * step / STEPS) else agent.act(state)
            after, reward, terminated, truncated, _ = env.step(action)
            live.add(
                observations=state,
                actions=action,
                rewards=reward,
                next_observations=after,
                terminals=terminated,
                timeouts=truncated,
            )
            state = env.reset()[0] if terminated or truncated else after
            if sampler.ready:
                sampler.beta = 0.4 + 0.6 * step / STEPS
                batch = sampler.sample(64)
                sampler.update(batch["indices"], abs(agent.learn(batch)))


def mean_return(agent, episodes=10):
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        state, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            state, reward, terminated, truncated, _ = env.step(agent.act(state))
            total += reward
    return total / episodes


def main(path, seed=0):
    rng = np.random.default_rng(seed)
    agent = Agent(rng)
    print(f"mean return before: {mean_return(agent):.0f}")
    train(agent, path, rng)
    print(f"mean return after: {mean_return(agent):.0f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "run.h5")
