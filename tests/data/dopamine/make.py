"""Writes the checkpoints here with dopamine-rl 4.1, and beside them the steps that were added. Needs TensorFlow."""

from pathlib import Path

import numpy as np
from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer, ReplayElement
from dopamine.tf.replay_memory.prioritized_replay_buffer import OutOfGraphPrioritizedReplayBuffer

HERE, rng = Path(__file__).parent, np.random.default_rng(0)


def write(name, buffer, episodes, saves, extra):
    """`episodes` are (length, how it ends), and a checkpoint is saved after each number of steps in `saves`."""
    (HERE / name).mkdir()
    # Dopamine leaves whatever was in memory in the rows that it has not written.
    for array in buffer._store.values():
        array.fill(0)
    steps = []
    for length, end in episodes:
        for step in range(length):
            terminal, timeout = (step == length - 1 and end == kind for kind in ("terminal", "timeout"))
            frame, action = rng.integers(1, 256, (6, 6), np.uint8), rng.integers(0, 3, dtype=np.int32)
            reward, value = np.float32(rng.integers(0, 2)), extra()
            buffer.add(frame, action, reward, terminal, value, episode_end=timeout)
            steps.append((frame, action, reward, terminal, timeout, value, step, int(buffer.add_count)))
            if len(steps) in saves:
                buffer.save(str(HERE / name), saves.index(len(steps)))
    keys = ("observations", "actions", "rewards", "terminals", "timeouts", "extra", "episode_steps", "add_count")
    np.savez_compressed(HERE / f"{name}.npz", **dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True)))


# Not yet full; wrapped within the first padding; and wrapped within an episode.
episodes = [(7, "terminal"), (5, "timeout"), (1, "terminal"), (9, "terminal"), (6, "timeout"), (8, None)]
lives = [ReplayElement("lives", (2,), np.int16)]
buffer = OutOfGraphReplayBuffer((6, 6), 4, 40, 2, update_horizon=3, extra_storage_types=lives)
write("ring", buffer, episodes, [17, 26, 30], lambda: rng.integers(1, 5, 2, np.int16))
buffer = OutOfGraphPrioritizedReplayBuffer((6, 6), 1, 20, 2)
write("prioritized", buffer, episodes, [25], lambda: np.float32(rng.random()))
