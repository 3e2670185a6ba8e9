"""Small buffers and a command runner for the tests."""

import functools
from pathlib import Path

import numpy as np
import typer.testing
from typer.testing import CliRunner

import replaycli
from replaycli.cli.app import app
from replaycli.schema import Field
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.storage import Storage
from replaycli.store.writer import write_buffer

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


def make_rows(lengths=(7, 12, 5, 9), *, seed=0, width=3):
    """Complete episodes of a random walk, ending in a terminal and a timeout by turns, with some costs."""
    rng = np.random.default_rng(seed)
    walks = [rng.normal(size=width) * 3 + rng.normal(size=(n + 1, width)).cumsum(axis=0) * 0.1 for n in lengths]
    ids = np.repeat(np.arange(len(lengths)), lengths)
    last = np.append(np.diff(ids) > 0, True)
    return {
        "observations": np.concatenate([walk[:-1] for walk in walks]).astype(np.float32),
        "actions": rng.uniform(-1, 1, (len(ids), 2)).astype(np.float32),
        "rewards": rng.normal(size=len(ids)),
        "costs": (rng.random(len(ids)) < 0.2).astype(np.float64),
        "next_observations": np.concatenate([walk[1:] for walk in walks]).astype(np.float32),
        "terminals": last & (ids % 2 == 0),
        "timeouts": last & (ids % 2 == 1),
        "episode_ids": ids.astype(np.int64),
        "episode_steps": np.concatenate([np.arange(n) for n in lengths]).astype(np.int32),
    }


def write_rows(path, block, **options):
    """Write a dict of arrays as a finished file, and give its path."""
    fields = {name: Field.of(values) for name, values in block.items()}
    options.setdefault("rows", len(block["terminals"]))
    metadata = options.pop("metadata", Metadata().after(history_step("test", {}, [])))
    return write_blocks(Path(path), fields, [block], metadata, **options).path


def write_blocks(*arguments, compression=None, store_once=None, **options):
    """`write_buffer`, with the flags of a command for how the rows are stored."""
    return write_buffer(*arguments, storage=Storage.asked(compression, store_once), **options)


def assert_same_rows(found, expected):
    assert set(found) == set(expected)
    for name, values in expected.items():
        assert found[name].dtype == values.dtype, name
        np.testing.assert_array_equal(found[name], values, err_msg=name)


# typer would build all the commands anew for each call, which takes longer than most of them.
typer.testing._get_command = functools.cache(typer.testing._get_command)


def run(*arguments, stdin=None):
    """Run a command in this process. The result has `exit_code`, `stdout`, `stdout_bytes` and `stderr`."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], input=stdin, catch_exceptions=False)


def converted_rows(folder, source, **options):
    """Convert a source, and give its rows and the result."""
    result = replaycli.convert(source, folder / "out.h5", force=True, **options)
    with replaycli.open(result.written.path) as buffer:
        return buffer.read(0, len(buffer)), result
