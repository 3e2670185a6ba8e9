"""One uniform batch of 256 from 1,000,000 rows: five fields, warm cache."""

import logging

import cpprb
import h5py
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage
from torchrl.data import ReplayBuffer as TorchRLBuffer

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import ACTION_SIZE, FIVE_FIELDS, OBSERVATION_SIZE, ROWS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table, versions

BATCH_SIZE = 256
TARGETS = {"cpprb, in RAM": 1.2, "Stable-Baselines3, in RAM": 2, "TorchRL, memmap": 2, "h5py, fancy indexing": 100}


def run(folder):
    # Threads only slow torch down on a batch this small.
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    data = make_rows()
    five = {name: data[name] for name in FIVE_FIELDS}
    path = write_file(folder / "buffer.h5", data)
    streamed = write_file(folder / "streamed.h5", data, count_known=False)
    with h5py.File(folder / "plain.h5", "w") as plain:
        plain.update(five)
        contenders = {
            OURS: ours(path),
            f"{OURS}, without replacement": ours(path, replace=False),
            f"{OURS}, chunks not end to end": ours(streamed),
            "numpy take, in RAM": numpy_take(five),
            "cpprb, in RAM": cpprb_buffer(five),
            "Stable-Baselines3, in RAM": stable_baselines(five),
            "TorchRL, memmap": torchrl_memmap(five, folder / "torchrl"),
            "h5py, fancy indexing": h5py_indexing(plain),
        }
        yield ratio_table("one batch", "µs", time_calls(contenders), targets=TARGETS)
    yield versions("cpprb", "stable-baselines3", "torchrl", "torch")


def ours(path, **options):
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=0, fields=FIVE_FIELDS, **options)
    return lambda: sampler.sample(BATCH_SIZE)


def numpy_take(five):
    rng = np.random.default_rng(0)

    def sample():
        rows = rng.integers(ROWS, size=BATCH_SIZE)
        return {name: values.take(rows, 0) for name, values in five.items()}

    return sample


def cpprb_buffer(five):
    layout = {name: {"shape": values.shape[1:] or 1, "dtype": values.dtype} for name, values in five.items()}
    buffer = cpprb.ReplayBuffer(ROWS, layout)
    buffer.add(**five)
    assert buffer.get_stored_size() == ROWS
    return lambda: buffer.sample(BATCH_SIZE)


def stable_baselines(five):
    spaces = Box(-np.inf, np.inf, (OBSERVATION_SIZE,)), Box(-1, 1, (ACTION_SIZE,))
    buffer = ReplayBuffer(ROWS, *spaces, device="cpu", handle_timeout_termination=False)
    # Filled in place, since `add` takes one row at a time.
    for name, values in five.items():
        getattr(buffer, "dones" if name == "terminals" else name)[:, 0] = values
    buffer.full = True
    return lambda: buffer.sample(BATCH_SIZE)


def torchrl_memmap(five, folder):
    # The plain ReplayBuffer is quicker than TensorDictReplayBuffer, which adds bookkeeping to each batch.
    buffer = TorchRLBuffer(storage=LazyMemmapStorage(ROWS, scratch_dir=folder), batch_size=BATCH_SIZE)
    buffer.extend(TensorDict({name: torch.from_numpy(values) for name, values in five.items()}, [ROWS]))
    assert len(buffer) == ROWS
    return buffer.sample


def h5py_indexing(file):
    """From contiguous datasets that are kept open. h5py needs rows sorted and distinct, and they are left so."""
    rng = np.random.default_rng(0)
    datasets = dict(file.items())

    def sample():
        rows = np.unique(rng.integers(ROWS, size=BATCH_SIZE))
        return {name: dataset[rows] for name, dataset in datasets.items()}

    return sample
