"""Stacks of four 84x84 Atari frames, stored once: the room for 40,000 rows, batches from them, and adding one."""

import itertools

import cpprb
import numpy as np

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, write_file
from benchmarks.harness.frames import make_stacked_rows
from benchmarks.harness.tables import OURS, ratio_table, versions

ROWS = 40_000
STACKED = ("observations", "next_observations")
PEER, LAST = "cpprb, in RAM", f"{OURS}, stacked on the last axis"


def run(folder):
    first = make_stacked_rows(ROWS)
    # cpprb can only compress a stack on the last axis.
    last = first | {name: np.ascontiguousarray(np.moveaxis(first[name], 1, -1)) for name in STACKED}
    files = {
        "format 1": write_file(folder / "plain.h5", first),
        OURS: write_file(folder / "once.h5", first, store_once=True),
        LAST: write_file(folder / "last.h5", last, store_once=True),
        f"{OURS}, zstd": write_file(folder / "zstd.h5", first, store_once=True, compression="zstd"),
    }
    with (
        replaycli.create(folder / "live.h5", ROWS, store_once=True) as live,
        replaycli.create(folder / "live_last.h5", ROWS, store_once=True) as live_last,
    ):
        peer = peer_for(last)
        adds = {OURS: adding(live, first), LAST: adding(live_last, last), PEER: adding(peer, last)}
        for add in adds.values():
            for _ in range(ROWS):
                add()
        sizes = {name: path.stat().st_size / ROWS for name, path in (files | {f"{OURS}, live": live.path}).items()}
        yield ratio_table("room for a row", "kB", sizes)
        samplers = {name: ours(replaycli.open(files[name]), data) for name, data in ((OURS, first), (LAST, last))}
        samplers |= {f"{OURS}, live": ours(live, first), PEER: peer}
        samplers |= {name: ours(replaycli.open(files[name]), first) for name in ("format 1", f"{OURS}, zstd")}
        for size in (32, 256):
            times = time_calls({name: lambda one=one, size=size: one.sample(size) for name, one in samplers.items()})
            yield ratio_table(f"a batch of {size}", "µs", times, targets={PEER: 1})
        yield ratio_table("add one row", "µs", time_calls(adds), targets={PEER: 1})
    yield versions("cpprb", "ale-py")


def ours(buffer, data):
    sampler = replaycli.UniformSampler(buffer, seed=0, fields=FIVE_FIELDS)
    # This also maps most of the file's pages, as the first seconds of training do.
    for batch in (sampler.sample(1000) for _ in range(ROWS // 500)):
        assert all(np.array_equal(batch[name], data[name][batch["indices"]]) for name in FIVE_FIELDS)
    return sampler


def peer_for(data):
    layout = {name: {"shape": data[name].shape[1:] or 1, "dtype": data[name].dtype} for name in FIVE_FIELDS}
    del layout["next_observations"]
    return cpprb.ReplayBuffer(ROWS, layout, next_of="observations", stack_compress="observations")


def adding(buffer, data):
    """Rows in turn, as an environment gives them. cpprb must be told where an episode ends."""
    rows, is_peer = itertools.cycle(range(ROWS)), isinstance(buffer, cpprb.ReplayBuffer)
    numbers = {name: data[name].tolist() for name in ("actions", "rewards", "terminals", "timeouts")}

    def add():
        row = next(rows)
        given = {name: data[name][row] for name in STACKED} | {name: own[row] for name, own in numbers.items()}
        ends = given["terminals"] or given["timeouts"]
        if is_peer:
            del given["timeouts"]
        buffer.add(**given)
        if ends and is_peer:
            buffer.on_episode_end()

    return add
