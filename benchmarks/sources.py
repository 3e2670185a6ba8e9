"""The peak memory of converting other tools' large files."""

import collections
import json
import pickle
import shutil
import sys
from types import SimpleNamespace

import h5py
import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import FIVE_FIELDS, make_rows
from benchmarks.harness.pickles import write_pickle

LIMIT = 300e6
COPIES = 10
FRAME_SHAPE = (4, 84, 84)
# Two arrays of this many frames come to more than 4 GiB.
FRAMES = 80_000


def run(folder):
    data = make_rows()
    lines = ["| source | size (MB) | wall time (s) | peak memory (MB) | target |", "|---|---:|---:|---:|---|"]
    for name, write in SOURCES.items():
        source, output = folder / "source", folder / "converted.h5"
        rows = write(source, data)
        size = sum(path.stat().st_size for path in (source, *source.rglob("*")) if path.is_file())
        used = time_commands(
            {name: [sys.executable, "-m", "replaycli", "convert", source, "-o", output, "-q"]}, rounds=1
        )[name]
        with h5py.File(output) as file:
            assert len(file["actions"]) == rows
        verdict = f"at most {LIMIT / 1e6:,.0f}: {'met' if used.peak_bytes <= LIMIT else 'MISSED'}"
        lines.append(f"| {name} | {size / 1e6:,.0f} | {used.seconds:.1f} | {used.peak_bytes / 1e6:,.0f} | {verdict} |")
        output.unlink()
        shutil.rmtree(source) if source.is_dir() else source.unlink()
    yield "\n".join(lines)


def write_d4rl(path, data):
    rows = len(data["actions"])
    with h5py.File(path, "w") as file:
        for name in (*FIVE_FIELDS, "timeouts"):
            dataset = file.create_dataset(name, (COPIES * rows, *data[name].shape[1:]), data[name].dtype, chunks=True)
            for copy in range(COPIES):
                dataset[copy * rows : (copy + 1) * rows] = data[name]
    return COPIES * rows


def write_minari(path, data):
    bounds = np.flatnonzero(np.diff(data["episode_ids"], prepend=-1, append=-1))
    with h5py.File(path, "w") as file:
        for number in range(COPIES * (len(bounds) - 1)):
            start, stop = bounds[number % (len(bounds) - 1) :][:2]
            episode = file.create_group(f"episode_{number}")
            episode["observations"] = np.vstack([data["observations"][start:stop], data["next_observations"][stop - 1]])
            for name, field in (
                ("actions",) * 2,
                ("rewards",) * 2,
                ("terminations", "terminals"),
                ("truncations", "timeouts"),
            ):
                episode[name] = data[field][start:stop]
    return COPIES * len(data["actions"])


def write_torchrl(path, data):
    rows = COPIES * len(data["actions"])
    top = {"observation": data["observations"], "action": data["actions"]}
    after = {
        "observation": data["next_observations"],
        "reward": data["rewards"][:, None],
        "terminated": data["terminals"][:, None],
    }
    for folder, columns in ((path / "storage", top), (path / "storage" / "next", after)):
        folder.mkdir(parents=True)
        meta = {
            name: {"shape": [rows, *values.shape[1:]], "dtype": f"torch.{values.dtype}"}
            for name, values in columns.items()
        }
        (folder / "meta.json").write_text(json.dumps(meta))
        for name, values in columns.items():
            with (folder / f"{name}.memmap").open("wb") as file:
                for _ in range(COPIES):
                    values.tofile(file)
    return rows


def write_parquet(path, data):
    import pyarrow as pa
    import pyarrow.parquet

    def column(values):
        return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1]) if values.ndim > 1 else values

    table = pa.table({name: column(data[name]) for name in FIVE_FIELDS})
    with pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        for _ in range(COPIES):
            writer.write_table(table)
    return COPIES * len(table)


def write_huge_pickle(path, data):
    """The attributes of Stable-Baselines3's ReplayBuffer, full and wrapped."""
    frames = np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8), (FRAMES, 1, *FRAME_SHAPE))
    flags = np.zeros((FRAMES, 1), np.float32)
    buffer = SimpleNamespace(
        observations=frames,
        next_observations=np.roll(frames, -1, axis=0),
        actions=data["actions"][:FRAMES, None],
        rewards=data["rewards"][:FRAMES, None],
        dones=flags,
        timeouts=flags,
        handle_timeout_termination=True,
        pos=FRAMES // 3,
        full=True,
        buffer_size=FRAMES,
        n_envs=1,
    )
    with path.open("wb") as file:
        pickle.dump(buffer, file, protocol=5)
    return FRAMES


def write_tuples(path, data):
    """Half as many rows as the others have, since the pickler needs gigabytes for these."""
    write_pickle(path, {name: np.concatenate([data[name]] * (COPIES // 2)) for name in FIVE_FIELDS})
    return COPIES // 2 * len(data["actions"])


def write_shared_frames(path, data):
    """A deque in which each state is the very array that was the last row's next state."""
    rng, count = np.random.default_rng(0), FRAMES // 2
    frames = list(rng.integers(0, 256, (count + 1, *FRAME_SHAPE), np.uint8))
    rewards, terminals = (data[name][:count].tolist() for name in ("rewards", "terminals"))
    rows = zip(frames[:-1], rng.integers(4, size=count).tolist(), rewards, frames[1:], terminals, strict=True)
    with path.open("wb") as file:
        pickle.dump(collections.deque(rows), file)
    return count


def write_tensors(path, data):
    import torch

    torch.save({name: torch.from_numpy(np.concatenate([data[name]] * COPIES)) for name in FIVE_FIELDS}, path)
    return COPIES * len(data["actions"])


SOURCES = {
    "D4RL's HDF5, 10M rows": write_d4rl,
    "Minari's HDF5, 10M rows": write_minari,
    "TorchRL's memory maps, 10M rows": write_torchrl,
    "Parquet, 10M rows": write_parquet,
    "a pickle of 80,000 stacked frames, twice": write_huge_pickle,
    "a pickle of 5M tuples": write_tuples,
    "a pickle of 40,000 rows that share their frames": write_shared_frames,
    "a torch file of five tensors, 10M rows": write_tensors,
}
