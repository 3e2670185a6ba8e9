"""Prioritized, partitioned and windowed batches of 256 from 1,000,000 rows: five fields, warm cache."""

import itertools
import logging

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, SliceSampler
from torchrl.data import ReplayBuffer as TorchRLBuffer

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, ROWS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table, versions

BATCH_SIZE = 256
STEPS = 32


def run(folder):
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    data, rng = make_rows(), np.random.default_rng(1)
    five = {name: data[name] for name in FIVE_FIELDS}
    data |= {"priorities": rng.exponential(size=ROWS), "costs": (rng.random(ROWS) < 0.02).astype(np.float32)}
    buffer = replaycli.open(write_file(folder / "buffer.h5", data))
    options = {"seed": 0, "fields": FIVE_FIELDS}

    with replaycli.create(folder / "live.h5", ROWS) as live:
        live.extend(**data)
        contenders = {
            OURS: sample_and_update(replaycli.PrioritizedSampler(buffer, **options)),
            f"{OURS}, live buffer": sample_and_update(replaycli.PrioritizedSampler(live, **options)),
            f"{OURS}, heavy-tailed priorities": sample_and_update(heavy_tailed(buffer, options), power=4),
            "cpprb, in RAM": cpprb_prioritized(five, data["priorities"]),
        }
        yield ratio_table("prioritized batch and update", "µs", time_calls(contenders), targets={"cpprb, in RAM": 2.5})

        uniform = f"{OURS}, uniform"
        contenders = {
            OURS: sample(replaycli.PartitionedSampler(buffer, fraction=0.25, **options)),
            uniform: sample(replaycli.UniformSampler(buffer, **options)),
        }
        yield ratio_table("partitioned batch", "µs", time_calls(contenders), targets={uniform: 1 / 1.3})

        slices = "TorchRL SliceSampler, memmap"
        contenders = {
            OURS: sample(replaycli.UniformSampler(buffer, window=replaycli.Steps(STEPS), **options)),
            f"{OURS}, live buffer": sample(replaycli.UniformSampler(live, window=replaycli.Steps(STEPS), **options)),
            slices: torchrl_slices(five, data["episode_ids"], folder / "torchrl"),
        }
        yield ratio_table(f"256 windows of {STEPS} steps", "µs", time_calls(contenders), targets={slices: 1})
    yield versions("cpprb", "torchrl", "torch")


def errors(power=1):
    """New priorities for batch after batch, made ahead so that neither side pays for them."""
    return itertools.cycle(np.random.default_rng(2).exponential(size=(4096, BATCH_SIZE)) ** power)


def sample(sampler):
    return lambda: sampler.sample(BATCH_SIZE)


def heavy_tailed(buffer, options):
    sampler = replaycli.PrioritizedSampler(buffer, **options)
    sampler.update(np.arange(ROWS), sampler.priorities**4)
    return sampler


def sample_and_update(sampler, power=1):
    priorities = errors(power)
    return lambda: sampler.update(sampler.sample(BATCH_SIZE)["indices"], next(priorities))


def cpprb_prioritized(five, stored):
    layout = {name: {"shape": values.shape[1:] or 1, "dtype": values.dtype} for name, values in five.items()}
    buffer, priorities = cpprb.PrioritizedReplayBuffer(ROWS, layout, alpha=0.6), errors()
    buffer.add(**five, priorities=stored)
    assert buffer.get_stored_size() == ROWS
    return lambda: buffer.update_priorities(buffer.sample(BATCH_SIZE, beta=0.4)["indexes"], next(priorities))


def torchrl_slices(five, episode_ids, folder):
    # Without the cache, it would find the episodes anew for each batch.
    sampler = SliceSampler(slice_len=STEPS, traj_key="episode", cache_values=True, truncated_key=None)
    storage = LazyMemmapStorage(ROWS, scratch_dir=folder)
    buffer = TorchRLBuffer(storage=storage, sampler=sampler, batch_size=BATCH_SIZE * STEPS)
    tensors = {name: torch.from_numpy(values) for name, values in (five | {"episode": episode_ids}).items()}
    buffer.extend(TensorDict(tensors, [ROWS]))
    assert buffer.sample()["rewards"].shape == (BATCH_SIZE * STEPS,)
    return buffer.sample
