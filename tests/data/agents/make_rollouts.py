"""Records random play in PettingZoo and MO-Gymnasium, as a plain loop would keep it.

Needs: pip install pettingzoo mpe2 pygame mo-gymnasium. Made with pettingzoo 1.28, mpe2 1.2 and mo-gymnasium 1.3.
Each row is (observations, actions, rewards, next observations, terminations, truncations, infos).
"""

import lzma
import pickle
from pathlib import Path

import mo_gymnasium
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo.butterfly import knights_archers_zombies_v11


def play_together(env, episodes):
    rows = []
    for episode in range(episodes):
        observations, _ = env.reset(seed=episode)
        for number, agent in enumerate(env.agents):
            env.action_space(agent).seed(10 * episode + number)
        while env.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            following, rewards, terminations, truncations, infos = env.step(actions)
            rows.append((observations, actions, dict(rewards), following, terminations, truncations, infos))
            observations = {agent: following[agent] for agent in env.agents}
    return rows


def play_alone(env, episodes):
    rows = []
    env.action_space.seed(0)
    for episode in range(episodes):
        (observation, _), ended = env.reset(seed=episode), False
        while not ended:
            action = env.action_space.sample()
            following, reward, terminated, truncated, info = env.step(action)
            rows.append((observation.copy(), action, reward, following.copy(), terminated, truncated, info))
            observation, ended = following.copy(), terminated or truncated
    return rows


ROLLOUTS = {
    "spread": lambda: play_together(simple_spread_v4.parallel_env(max_cycles=20), 5),
    "adversary": lambda: play_together(simple_adversary_v3.parallel_env(max_cycles=20, continuous_actions=True), 4),
    "zombies": lambda: play_together(
        knights_archers_zombies_v11.parallel_env(
            spawn_delay=3, max_zombies=3, max_arrows=1, max_cycles=150, line_death=True
        ),
        3,
    ),
    "treasure": lambda: play_alone(mo_gymnasium.make("deep-sea-treasure-v0"), 30),
}

if __name__ == "__main__":
    for name, play in ROLLOUTS.items():
        (Path(__file__).parent / f"{name}.pkl.xz").write_bytes(lzma.compress(pickle.dumps(play(), 4)))
