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
LIVE, CPPRB = f"{OURS}, live buffer", "cpprb, in RAM"
# The power of exponential numbers that all contenders get as priorities, both stored and new.
PRIORITIES = {"exponential": 1, "even": 0, "heavy-tailed": 4}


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
        for kind, power in PRIORITIES.items():
            contenders = {
                OURS: prioritized(buffer, data["priorities"], power, options),
                LIVE: prioritized(live, data["priorities"], power, options),
                CPPRB: cpprb_prioritized(five, data["priorities"], power),
            }
            results = time_calls(contenders)
            yield ratio_table(f"prioritized batch and update, {kind} priorities", "µs", results, targets={CPPRB: 4})
            ratio = results[CPPRB] / results[LIVE]
            yield f"cpprb's ratio to the live buffer is {ratio:.2f}; at least 3: {'met' if ratio >= 3 else 'MISSED'}"

        uniform = f"{OURS}, uniform"
        contenders = {
            OURS: sample(replaycli.PartitionedSampler(buffer, fraction=0.25, **options)),
            uniform: sample(replaycli.UniformSampler(buffer, **options)),
        }
        yield ratio_table("partitioned batch", "µs", time_calls(contenders), targets={uniform: 1 / 1.3})

        slices = "TorchRL SliceSampler, memmap"
        contenders = {
            OURS: sample(replaycli.UniformSampler(buffer, window=replaycli.Steps(STEPS), **options)),
            LIVE: sample(replaycli.UniformSampler(live, window=replaycli.Steps(STEPS), **options)),
            slices: torchrl_slices(five, data["episode_ids"], folder / "torchrl"),
        }
        yield ratio_table(f"256 windows of {STEPS} steps", "µs", time_calls(contenders), targets={slices: 1})
    yield versions("cpprb", "torchrl", "torch")


def errors(power):
    """New priorities for batch after batch, made ahead so that neither side pays for them."""
    return itertools.cycle(np.random.default_rng(2).exponential(size=(4096, BATCH_SIZE)) ** power)


def sample(sampler):
    return lambda: sampler.sample(BATCH_SIZE)


def prioritized(buffer, stored, power, options):
    sampler, priorities = replaycli.PrioritizedSampler(buffer, **options), errors(power)
    sampler.update(np.arange(ROWS), stored**power)
    return lambda: sampler.update(sampler.sample(BATCH_SIZE)["indices"], next(priorities))


def cpprb_prioritized(five, stored, power):
    layout = {name: {"shape": values.shape[1:] or 1, "dtype": values.dtype} for name, values in five.items()}
    buffer, priorities = cpprb.PrioritizedReplayBuffer(ROWS, layout, alpha=0.6), errors(power)
    buffer.add(**five, priorities=stored**power)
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
