"""Batches for hindsight replay, for Rainbow, and from a mix of two buffers."""

from functools import partial
from types import SimpleNamespace

import cpprb
import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, make_rows, write_file
from benchmarks.harness.frames import STACK, make_stacked_rows
from benchmarks.harness.tables import OURS, ratio_table, versions

BATCH, LIVE = 256, f"{OURS}, live"
GOAL_ROWS, GOAL_STEPS, GOAL_SIZES = 100_000, 50, {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
FRAME_ROWS, N_STEPS = 20_000, 3
STATES = ("observations", "next_observations")


def run(folder):
    yield hindsight(folder)
    yield from rainbow(folder)
    yield from mixed(folder)
    yield versions("stable-baselines3", "cpprb")


def near(achieved, desired):
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def hindsight(folder):
    """The shapes of FetchPickAndPlace. SB3 is spared the wrappers of a real environment around the reward function."""
    rng, steps = np.random.default_rng(0), np.arange(GOAL_ROWS) % GOAL_STEPS
    states = [{key: rng.random((GOAL_ROWS, size), np.float32) for key, size in GOAL_SIZES.items()} for _ in STATES]
    rows = {"actions": rng.random((GOAL_ROWS, 4), np.float32), "rewards": -np.ones(GOAL_ROWS, np.float32)}
    rows |= {"terminals": np.zeros(GOAL_ROWS, bool), "timeouts": steps == GOAL_STEPS - 1}
    live = replaycli.create(folder / "goals.h5", GOAL_ROWS)
    live.extend(**rows, **dict(zip(STATES, states, strict=True)))
    live.snapshot(folder / "finished.h5")
    env = SimpleNamespace(env_method=lambda name, achieved, desired, infos, indices: [near(achieved, desired)])
    space = spaces.Dict({key: spaces.Box(0, 1, (size,)) for key, size in GOAL_SIZES.items()})
    peer = HerReplayBuffer(GOAL_ROWS, space, spaces.Box(0, 1, (4,)), env, device="cpu")
    for row in range(GOAL_ROWS):
        now, after = ({key: values[row : row + 1] for key, values in own.items()} for own in states)
        ends = rows["timeouts"][row : row + 1]
        peer.add(now, after, rows["actions"][row], rows["rewards"][row], ends, [{"TimeLimit.truncated": ends[0]}])
    buffers, window = {OURS: replaycli.open(folder / "finished.h5"), LIVE: live}, replaycli.Hindsight(reward=near)
    samplers = {name: uniform(buffer, window=window) for name, buffer in buffers.items()} | {"SB3, in RAM": peer}
    with live:
        times = time_calls({name: partial(one.sample, BATCH) for name, one in samplers.items()})
    return ratio_table(f"a hindsight batch of {BATCH}", "µs", times, targets={"SB3, in RAM": 3})


def rainbow(folder):
    """We store single frames, and cpprb stacks, with or without `stack_compress`. It sums the rewards as they come."""
    stacked = make_stacked_rows(FRAME_ROWS)
    single = stacked | {name: np.ascontiguousarray(stacked[name][:, -1]) for name in STATES}
    live = replaycli.create(folder / "frames.h5", FRAME_ROWS)
    live.extend(**single)
    buffers = {OURS: replaycli.open(write_file(folder / "single.h5", single)), LIVE: live}
    options = {"seed": 0, "fields": FIVE_FIELDS, "window": [replaycli.FrameStack(STACK), replaycli.NStep(N_STEPS)]}
    samplers = {name: replaycli.PrioritizedSampler(buffer, **options) for name, buffer in buffers.items()}
    for sampler in samplers.values():
        # This maps the file's pages, as the first seconds of training do.
        for _ in range(FRAME_ROWS // 200):
            sampler.sample(1000)
    peers = {"cpprb, in RAM": rainbow_peer(stacked, None), "cpprb, compressed": rainbow_peer(stacked, STATES)}
    with live:
        for size in (32, BATCH):
            errors = np.random.default_rng(0).random(size) + 0.5

            def ours(sampler, size=size, errors=errors):
                sampler.update(sampler.sample(size)["indices"], errors)

            def theirs(peer, size=size, errors=errors):
                peer.update_priorities(peer.sample(size)["indexes"], errors)

            calls = {name: partial(ours, one) for name, one in samplers.items()}
            times = time_calls(calls | {name: partial(theirs, one) for name, one in peers.items()})
            yield ratio_table(
                f"a Rainbow batch of {size}, and its update", "µs", times, targets=dict.fromkeys(peers, 1)
            )


def rainbow_peer(data, compressed):
    # cpprb can only compress a stack on the last axis, and its n-step sums look for a field named `done`.
    data = data | {name: np.moveaxis(data[name], 1, -1) for name in compressed or ()} | {"done": data["terminals"]}
    names = [*FIVE_FIELDS[:-1], "done"]
    layout = {name: {"shape": data[name].shape[1:] or 1, "dtype": data[name].dtype} for name in names}
    sums = {"size": N_STEPS, "gamma": 0.99, "rew": "rewards", "next": "next_observations"}
    peer = cpprb.PrioritizedReplayBuffer(FRAME_ROWS, layout, Nstep=sums, stack_compress=compressed)
    for row in range(FRAME_ROWS):
        peer.add(**{name: data[name][row] for name in names})
        if data["terminals"][row] or data["timeouts"][row]:
            peer.on_episode_end()
    return peer


def mixed(folder):
    """Half of each batch from a file of a million rows, and half from a live buffer of as many."""
    offline = uniform(replaycli.open(write_file(folder / "offline.h5", make_rows())))
    with replaycli.create(folder / "online.h5", len(offline.buffer)) as live:
        live.extend(**make_rows(seed=1))
        samplers = {OURS: replaycli.MixedSampler([offline, uniform(live)], [0.5, 0.5]), "one sampler": offline}
        # RLPD draws twenty batches of 256 at once.
        for size in (BATCH, 20 * BATCH):
            times = time_calls({name: partial(one.sample, size) for name, one in samplers.items()})
            yield ratio_table(f"a mixed batch of {size:,}", "µs", times, targets={"one sampler": 1 / 1.3})


def uniform(buffer, **options):
    return replaycli.UniformSampler(buffer, seed=0, fields=FIVE_FIELDS, **options)
