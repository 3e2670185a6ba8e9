"""Freezes the checked-out release for tests/release: `python -m tests.data.freeze_release release_2`.

Run it once for a release, and never change what it wrote. It needs torch and the `zstd` extra. Use the oldest numpy
that the package supports, since newer ones load its pickles and not the other way round.
"""

import contextlib
import io
import itertools
import json
import lzma
import os
import pickle
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np

import replaycli
from replaycli.torch import ReplayDataset
from tests.release import stored, surface
from tests.support import DATA

SAMPLERS = {
    "uniform": ("UniformSampler", {}),
    "prioritized": ("PrioritizedSampler", {"alpha": 0.5, "eps": 0.25}),
    "partitioned": ("PartitionedSampler", {"fraction": 0.25}),
    "partitioned-alpha": ("PartitionedSampler", {"alpha": 0.5, "normalize": "batch", "partition": "rewards > 1"}),
}
WINDOWS = {
    "rows": None,
    "steps": ("Steps", {"length": 3, "same": "task"}),
    "padded": ("Steps", {"length": 3, "pad": True}),
    "nstep": ("NStep", {"n": 3, "gamma": 0.5}),
    "frames": ("FrameStack", {"frames": 2}),
    "episodes": ("Episodes", {"count": 2, "same": "task"}),
}
OPTIONS = {
    "where": ("UniformSampler", {"where": "episode_ids != 1", "fields": ["obs", "rewards"]}),
    "short": ("UniformSampler", {"where": "episode_ids == 2", "replace": False, "allow_short": True}),
    "unready": ("UniformSampler", {"min_rows": 9999}),
    "mid-epoch": ("UniformSampler", {}),
    "distinct": ("PrioritizedSampler", {"replace": False, "normalize": "batch"}),
    "strict": ("PartitionedSampler", {"partition": "actions == 5", "fraction": 0.5, "replace": False, "strict": True}),
}
LIVE_RULES = {"evict": "episodes", "partition": "rewards > 1.5", "partition_capacity": 12, "admit": "actions % 50 != 7"}


def make_rows(lengths, first=0):
    """Episodes whose values say which row they are in, and are exact in binary."""
    numbers, ids = first + np.arange(sum(lengths)), np.repeat(np.arange(len(lengths)), lengths)
    last = np.append(np.diff(ids) > 0, True)
    states = np.stack([numbers % 128, ids], 1).astype(np.float32)
    return {
        "observations": states,
        "actions": numbers % 256,
        "rewards": (numbers % 8 / 4).astype(np.float32),
        "costs": (numbers % 3 == 0).astype(np.float64),
        "next_observations": states + np.float32([1, 0]),
        "terminals": last & (ids % 2 == 0),
        "timeouts": last & (ids % 2 == 1),
        "priorities": numbers % 4 + 0.5,
        "task": (ids // 4).astype(np.int8),
    }


def write_files():
    """Write each kind of file, and give what `replaycli.open` takes for each, by name."""
    rows = make_rows((5, 4, 6, 4, 3, 5, 4, 5))
    for name, block in {
        "first.h5": rows | {"next_known": np.arange(36) != 8},
        "other.h5": make_rows((4, 3), 40),
        # Enough for a sum tree of two levels, and for drawable rows that are kept as runs.
        "long.h5": make_rows((2000, 100, 6, 2000, 900)),
    }.items():
        with replaycli.create(name) as live:
            live.extend(**block)
    with h5py.File("first.h5", "r+") as file:
        del file["metadata/live"]
        file["metadata/source/scale"], file["metadata/source/name"] = [0.5, 2.0], "walk"
        file["rewards"].attrs["unit"] = "points"
    replaycli.convert("first.h5", "finished.h5")
    replaycli.convert("first.h5", "shards", shard_size=12)
    replaycli.set("first.h5", "ruled.h5", partition="rewards > 1")
    for compression in ("gzip", "lzf", "zstd"):
        replaycli.convert("first.h5", f"{compression}.h5", compression=compression)
    Path("first.h5").unlink()
    # A copy of an open file is what a kill leaves.
    with replaycli.create("closed.h5", 28, **LIVE_RULES) as live:
        live.extend(**rows)
        live.extend(**make_rows((4, 5, 4, 3), 36))
        shutil.copy("closed.h5", "killed.h5")
    with replaycli.create("closed-ring.h5", 30) as live:
        live.extend(**rows)
        shutil.copy("closed-ring.h5", "killed-ring.h5")
    with replaycli.create("closed-parallel.h5", 30) as live:
        for step in range(18):
            live.add_step(**{name: values[[step, 18 + step]] for name, values in rows.items()}, autoreset="same_step")
        shutil.copy("closed-parallel.h5", "killed-parallel.h5")
    with replaycli.create("closed-empty.h5", 10, admit="actions != 107"):
        shutil.copy("closed-empty.h5", "killed-empty.h5")
    with replaycli.create("closed-growing.h5") as live:
        live.extend(**rows)
        shutil.copy("closed-growing.h5", "killed-growing.h5")
    # Files of one size can be written within one tick of the clock, and `dump` tells them apart by size and time.
    for second, path in enumerate(Path().rglob("*.h5"), 10**9):
        os.utime(path, (second, second))
    return {path.name: path.name for path in sorted(Path().iterdir())} | {"list": ["finished.h5", "other.h5"]}


def dump(name, value):
    """Pickle as a user would, but with placeholders for the paths, times and inodes of this machine."""
    folder = Path.cwd()
    facts = {
        fact: (kind, path.relative_to(folder).as_posix())
        for path in folder.rglob("*")
        if path.suffix != ".pkl"
        for kind, fact in stored.machine_facts(path).items()
        if kind == "path" or path in files_of(value)
    }

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, Path):
                return facts[item] if item.is_absolute() else ("name", item.as_posix())
            return facts.get(item) if type(item) is tuple and [*map(type, item)] == [int, int] else None

    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("wb") as file:
        Pickler(file, protocol=4).dump(value)


def files_of(value):
    sampler = getattr(value, "sampler", value)
    return [path.absolute() for path in getattr(getattr(sampler, "buffer", sampler), "shards", ())]


def freeze_files(sources):
    files, resumed = {}, {}
    for name, source in sources.items():
        with replaycli.open(source) as buffer:
            files[name] = {"source": source, "seen": stored.observe_file(buffer)}
        if name.startswith(("killed", "closed")):
            rows = {field: stored.plain(values) for field, values in make_rows((6, 5, 7, 6), 100).items()}
            with tempfile.TemporaryDirectory() as folder:
                resumed[name] = {"rows": rows, "seen": stored.observe_resuming(shutil.copy(name, folder), rows)}
    return {"files": files, "resumed": resumed}


def freeze_buffers(sources):
    found = {}
    for name in ("finished.h5", "gzip.h5", "shards", "list", "killed.h5", "killed-parallel.h5"):
        for mapped in (True, False) if name in ("finished.h5", "shards") else (True,):
            # A buffer that has been read remembers its metadata and episodes, and pickles them.
            with replaycli.open(sources[name], mapped=mapped) as buffer:
                case = name + "-unmapped" * (not mapped)
                dump(f"buffers/{case}.pkl", buffer)
                found[case] = found[f"{case}-used"] = {"source": sources[name], "seen": stored.observe_file(buffer)}
                dump(f"buffers/{case}-used.pkl", buffer)
    for name in ("killed.h5", "killed-parallel.h5", "killed-empty.h5"):
        with left_open(name, f"writer-{name}") as live:
            found[f"writer-{name}"] = {"source": f"writer-{name}", "seen": stored.observe_file(live)}
            dump(f"buffers/writer-{name}.pkl", live)
    with replaycli.open(shutil.copy("killed.h5", "since-closed.h5"), "a") as live:
        dump("buffers/writer-since-closed.pkl", live)
    with replaycli.open("since-closed.h5") as closed:
        found["writer-since-closed"] = {"source": "since-closed.h5", "seen": stored.observe_file(closed)}
    return found


@contextlib.contextmanager
def left_open(original, copy):
    """A writer of a copy of a live file. The copy stays live, as it was at the end of the block."""
    with replaycli.open(shutil.copy(original, copy), "a") as live:
        yield live
        contents = Path(copy).read_bytes()
    Path(copy).write_bytes(contents)


def sampler_cases():
    """The source, name, sampler and window of each case."""
    for buffer, sampler, window in itertools.product(("finished.h5", "killed.h5"), SAMPLERS, WINDOWS):
        yield buffer, f"{sampler}-{window}", SAMPLERS[sampler], WINDOWS[window]
    # A sampler keeps the same for shards as for one file, so each sampler and each window is enough.
    for sampler, window in zip(itertools.cycle(SAMPLERS), WINDOWS):
        yield "shards", f"{sampler}-{window}", SAMPLERS[sampler], WINDOWS[window]
    for buffer, name in itertools.product(("finished.h5", "long.h5", "killed-ring.h5"), OPTIONS):
        yield buffer, name, OPTIONS[name], None
    for buffer, name in itertools.product(("list", "long.h5", "killed-ring.h5", "killed-parallel.h5"), SAMPLERS):
        yield buffer, name, SAMPLERS[name], WINDOWS["nstep"] if "parallel" in buffer else None


def freeze_samplers(sources):
    pickles, states = {}, {}
    for seed, (buffer_name, name, (kind, options), window) in enumerate(sampler_cases()):
        source = sources[buffer_name]
        for mode in ("a", "r") if buffer_name == "killed-parallel.h5" else "a" if "killed" in buffer_name else "r":
            case = f"{buffer_name.removesuffix('.h5')}-{'writer-' * (mode == 'a')}{name}"
            # A live sampler stores its updates, so its pickle needs a file of its own. Its state gets the original.
            own = f"{case}.h5" if mode == "a" else source
            recipe = {"sampler": kind, "options": options, "window": window}
            with left_open(source, own) if mode == "a" else replaycli.open(source) as buffer:
                sampler = stored.make_sampler(buffer, recipe, seed=seed)
                train(sampler, mid_epoch=name == "mid-epoch")
                dump(f"states/{case}.pkl", sampler.state_dict())
                dump(f"samplers/{case}.pkl", sampler)
                contents = Path(own).read_bytes() if mode == "a" else None
                seen = stored.observe_sampler(sampler)
            if contents:
                Path(own).write_bytes(contents)
            assert ("refused" in seen) == (name == "unready" or (name == "strict" and source != "long.h5")), case
            pickles[case] = {"source": own, "recipe": recipe, "seen": seen}
            states[case] = pickles[case] | {"source": source, "mode": mode}
    return {"samplers": pickles | freeze_outlived_samplers(), "states": states}


def freeze_outlived_samplers():
    """Pickled on a live buffer that was then closed. Rows have other numbers now, so a copy says what is drawn."""
    found = {}
    for seed, (name, (kind, options)) in enumerate(SAMPLERS.items()):
        case, recipe = f"since-closed-{name}", {"sampler": kind, "options": options, "window": WINDOWS["nstep"]}
        with replaycli.open(shutil.copy("killed.h5", f"{case}.h5"), "a") as live:
            sampler = stored.make_sampler(live, recipe, seed=seed)
            train(sampler)
            dump(f"samplers/{case}.pkl", sampler)
            pickled = pickle.dumps(sampler)
        found[case] = {"source": f"{case}.h5", "recipe": recipe, "seen": stored.observe_sampler(pickle.loads(pickled))}
    return found


def train(sampler, *, mid_epoch=False):
    """Move all that can change away from what a new sampler has."""
    with contextlib.suppress(replaycli.SamplingError):
        indices = sampler.sample(5)["indices"]
        if getattr(sampler, "alpha", None) is not None:
            sampler.alpha, sampler.beta = 0.75, 0.5
            sampler.update(indices, indices % 7 + 2)
    if getattr(sampler, "fraction", None) is not None:
        sampler.fraction = 0.5
    if mid_epoch:
        next(sampler.epoch(5))
        # Only a sampler that has loaded a state finishes the epoch that was under way.
        sampler.load_state_dict(sampler.state_dict())


def freeze_datasets():
    with replaycli.open("finished.h5") as buffer:
        weighted = replaycli.PrioritizedSampler(buffer, window=replaycli.NStep(2, 0.5), seed=1)
        train(weighted)
        datasets = {
            "epochs": ("finished.h5", ReplayDataset("finished.h5", 16, seed=2)),
            "ranks": ("shards", ReplayDataset("shards", 5, drop_last=True, seed=3, rank=1, world_size=2)),
            "draws": ("finished.h5", ReplayDataset(weighted, 4, batches=2)),
        }
        found = {}
        for name, (source, dataset) in datasets.items():
            dataset.set_epoch(3)
            list(dataset)
            dump(f"datasets/{name}.pkl", dataset)
            found[name] = {"source": source, "seen": stored.observe_dataset(dataset)}
    return found


def archive():
    """The current folder as a .tar.xz, with no owners or times."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as tar:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            contents, member = path.read_bytes(), tarfile.TarInfo(path.as_posix())
            assert Path.cwd().name.encode() not in contents, f"{path} names a folder of this machine"
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    return packed.getvalue()


def as_lines(sections):
    """JSON with one entry a line."""
    texts = (
        f" {json.dumps(title)}: {{"
        + ",".join(f"\n  {json.dumps(name)}: {json.dumps(traits)}" for name, traits in entries.items())
        + ("\n }" if entries else "}")
        for title, entries in sections.items()
    )
    return ("{\n" + ",\n".join(texts) + "\n}\n").encode()


@contextlib.contextmanager
def empty_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        yield
        os.chdir(DATA)


def freeze(target):
    if target.exists():
        sys.exit(f"{target} exists, and a frozen release is never made again")
    outputs = {}
    for name, describe in (("surface.json", surface.describe_package), ("surface_torch.json", surface.describe_torch)):
        with empty_folder():
            outputs[name] = as_lines(describe())
    with empty_folder():
        sources = write_files()
        expected = {"version": replaycli.__version__, "numpy": np.__version__} | freeze_files(sources)
        expected |= {"buffers": freeze_buffers(sources)} | freeze_samplers(sources)
        expected["datasets"] = freeze_datasets()
        outputs["stored.tar.xz"] = archive()
    outputs["expected.json.xz"] = lzma.compress(json.dumps(expected).encode())
    target.mkdir()
    for name, contents in outputs.items():
        (target / name).write_bytes(contents)


if __name__ == "__main__":
    freeze(DATA / sys.argv[1])
