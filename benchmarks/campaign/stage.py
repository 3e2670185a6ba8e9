"""Every kind of command that writes, with its inputs, and what a folder may hold after one was cut short."""

import hashlib
import os
import pickle
import shlex
import shutil
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from typer.testing import CliRunner

import replaycli
from benchmarks.campaign.children import in_child, litter_in
from benchmarks.campaign.samples import copy, write_samples
from benchmarks.harness.data import FIVE_FIELDS, make_rows, write_file
from replaycli.cli.app import app

CONVERTED = (
    *("log.zip", "log.jsonl", "log.parquet", "log.arrows", "sheet.xlsx", "v7.mat", "v73.mat", "team.pkl"),
    *("lerobot2", "lerobot-png", "rlds-demos", "replay.zarr", "dopamine-tree"),
)
COMMANDS = [
    "convert in.pkl -o out.h5 --force",
    "convert in.h5 --compression gzip -o out.h5 --force",
    "convert in.h5 --shard-size {third} -o out.shards --force",
    "convert in.pkl other.h5 -o many --force",
    "repair in.h5 -o in.h5 --force",
    "merge in.h5 other.h5 -o out.h5 --force",
    "subsample in.pkl --fraction 0.5 --seed 1 -o out.h5 --force",
    "noise in.h5 --std 0.1 --seed 1 -o in.h5 --force",
    "noise in.shards --std 0.1 --seed 1 --shard-size {third} -o in.shards --force",
    "filter live.h5 --where 'rewards > 0' -o out.h5 --force",
    "normalize in.h5 -o out.h5 --force",
    "set live.h5 'rewards = 2 * rewards' -o live.h5 --force",
    "split in.h5 --fraction 0.5 --by rows --seed 1 -o out.h5 --rest rest.h5 --force",
    "split in.h5 --fraction 0.5 --by rows --seed 1 -o in.h5 --rest rest.h5 --force",
    "split in.h5 --fraction 0.5 --by rows --seed 1 -o out.h5 --rest in.h5 --force",
    "split in.shards --fraction 0.5 --by rows --seed 1 --shard-size {third} -o in.shards --rest rest.shards --force",
    "split in.shards --fraction 0.5 --by rows --seed 1 --shard-size {third} -o out.shards --rest in.shards --force",
    "sample in.h5 --batch-size {third} --seed 1 -o out.npz --force",
    "export in.h5 --to d4rl -o out.hdf5 --force",
    "export in.h5 --to minari -o out-v0 --force",
    "export in.h5 --to npz -o out.npz --force",
    "export in.h5 --to pickle -o out.pkl --force",
    "export in.h5 --to csv --map reward,done -o out.csv --force",
    *["export in.h5 --to parquet -o out.parquet --force"] * bool(find_spec("pyarrow")),
    "heatmap in.h5 -o out.png",
    "plot in.h5 -o out.png",
    "report in.h5 -o out.html --episodes 0",
    "trim in.h5 --start 2 -o in.h5 --force",
    "set in.h5 'returns = to_go(rewards, 0.99)' -o in.h5 --force",
    "apply in.h5",
]
# These need the extras.
SAMPLE_COMMANDS = [
    *(f"convert {name} -o out.h5 --force" for name in CONVERTED),
    "convert log.csv --save-layout out.layout -o out.h5 --force",
    "convert once.h5 --no-store-once -o once.h5 --force",
    "convert once.h5 --resize 16x16 --compression jpeg -o once.h5 --force",
    "convert suspended.h5 -o suspended.h5 --force",
    "set log.h5 --meta description=Changed --names obs=u,v -o log.h5 --force",
    "merge team.h5 team.jsonl -o out.h5 --force",
    "export team.h5 --to parquet -o out.parquet --force",
    "export once.h5 --to lerobot --fps 10 -o out-lerobot --force",
    "export jpeg.h5 --to lerobot --fps 10 --lossless -o out-lerobot --force",
    "export once.h5 --to zarr -o out.zarr --force",
    "export once.h5 --to zarr -o out.zarr.zip --force",
    "plot once.h5 --kind episode --episode 0 -o out.png",
    "plot once.h5 --kind episode --episode 0 -o out.gif",
    "plot once.h5 --kind episode --episode 0 -o out.mp4",
    "report jpeg.h5 -o out.html --episodes 0",
]
# What only the library can do, to a file in place.
FUNCTIONS = {
    "apply": lambda path: replaycli.apply(path, path, lambda rows: {"twice": 2 * rows["rewards"]}, force=True),
}


def make_inputs(folder, rows, *, samples=False):
    """Two sets of inputs. The second is for the outputs of an earlier run."""
    for seed in (0, 1):
        (home := folder / str(seed)).mkdir(parents=True)
        data = make_rows(rows, seed)
        write_file(home / "in.h5", data)
        write_file(home / "other.h5", make_rows(rows, seed + 2))
        write_file(home / "in.shards", data, shard_size=rows // 3)
        (home / "in.pkl").write_bytes(pickle.dumps({name: data[name] for name in (*FIVE_FIELDS, "timeouts")}))
        # Never closed, as if its writer had been killed.
        replaycli.create(home / "live.h5", capacity=rows).extend(**data)
        if samples:
            write_samples(home, rows // 5, seed)
    return folder


class Stage:
    """One command, and the folder in which it is tried again and again."""

    def __init__(self, command, inputs, folder):
        with replaycli.open(inputs / "0" / "in.h5") as buffer:
            self.words = shlex.split(command.format(third=len(buffer) // 3))
        self.folder, self.temporary, self._earlier = folder / "work", folder / "tmp", folder / "earlier"
        self._inputs = [path for path in (inputs / "0").iterdir() if path.name in self.words]
        self._lay_out(inputs / "1" / path.name for path in self._inputs)
        # In this process, so that the children find everything imported.
        assert (ended := self.run())[0] == 0, ended
        self.folder.rename(self._earlier)
        self.reset(earlier=False)
        start = time.perf_counter()
        assert (ended := in_child(self.run))[0] == 0, ended
        self.seconds, self.after = time.perf_counter() - start, contents(self.folder)
        made = (self.folder / name for name in self.after if self.after[name] != self.before.get(name))
        self.largest_file = max(file.stat().st_size for path in made for file in files_in(path))

    def reset(self, *, earlier):
        """Put the inputs back, with or without an earlier run's outputs."""
        names = [path.name for path in self._inputs]
        self._lay_out(
            [*self._inputs, *(path for path in self._earlier.iterdir() if earlier and path.name not in names)]
        )
        self.before = contents(self.folder)

    def run(self, words=None):
        return run_in(self.folder, self.temporary, words or self.words)

    def check_unharmed(self):
        """Everything is as it was or as it should become, and an input is replaced only when all else is in place."""
        now = contents(self.folder)
        for name in now.keys() | self.before.keys():
            assert name in now, f"{name} is gone"
            assert now[name] in (self.before.get(name), self.after.get(name)), f"{name} is damaged, or is litter"
        replaced = any(now[path.name] != self.before[path.name] for path in self._inputs)
        assert not replaced or now == self.after, "the input was replaced before the rest of its rows were saved"
        return replaced

    def check_next_run(self):
        replaced = self.check_unharmed()
        assert (ended := in_child(self.run))[0] == 0, ended
        assert replaced or contents(self.folder) == self.after, "the next run gave another result"
        assert contents(self.folder).keys() == self.after.keys(), "something was left in plain sight"
        self.check_no_litter()

    def check_no_litter(self):
        assert not (litter := litter_in(self.folder, self.temporary)), f"left behind: {litter}"

    def _lay_out(self, paths):
        for folder in (self.folder, self.temporary):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        self.temporary.chmod(0o777)
        for path in paths:
            copy(path, self.folder / path.name)


def contents(folder):
    """A digest of each input and output, by its relative name."""
    found = {}
    for path in folder.glob("[!.]*"):
        if path.is_dir() and path.name == "many":
            found |= {f"{path.name}/{name}": digest for name, digest in contents(path).items()}
        else:
            found[path.name] = [(file.name, hashlib.sha1(file.read_bytes()).digest()) for file in files_in(path)]
    return found


def files_in(path):
    return sorted(filter(Path.is_file, [path, *path.rglob("*")]))


def run_in(folder, temporary, words):
    """Run a command in this process. Gives the exit status and standard error."""
    before = Path.cwd(), tempfile.tempdir
    os.chdir(folder)
    tempfile.tempdir = str(temporary)
    try:
        if words[0] in FUNCTIONS:
            FUNCTIONS[words[0]](words[1])
            return 0, ""
        result = CliRunner().invoke(app, words, catch_exceptions=False)
    except replaycli.ReplayError as error:
        return 1, str(error)
    finally:
        os.chdir(before[0])
        tempfile.tempdir = before[1]
    return result.exit_code, result.stderr
