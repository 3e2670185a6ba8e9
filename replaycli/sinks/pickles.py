"""The pickles that homemade buffers load: rows in a list or a deque, alone or with their violations set apart."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaycli.errors import InputError
from replaycli.expressions import Expression
from replaycli.schema import DEFAULT_PARTITION_RULE, Array
from replaycli.sinks.job import Job
from replaycli.sinks.pickled_rows import PickledRows, array_frame
from replaycli.store.buffer import Buffer

LAYOUTS = ("list", "deque", "flags", "pair", "episodes")
PARTITIONED = ("flags", "pair")
NEW_DEQUE = pickle.GLOBAL + b"collections\ndeque\n" + pickle.EMPTY_TUPLE + pickle.REDUCE


def default_map(buffer: Buffer, layout: str | None) -> str:
    """The usual five slots. Buffers of violations keep the constraint signal where the reward would be."""
    if layout in PARTITIONED and buffer.partition_rule == DEFAULT_PARTITION_RULE:
        return "obs,action,reward+cost,next_obs,done"
    return "obs,action,reward,next_obs,done" if "rewards" in buffer.fields else "obs,action,next_obs,done"


def check_layout(buffer: Buffer, layout: str | None) -> None:
    if layout in PARTITIONED and buffer.partition_rule is None:
        raise InputError(
            f"--layout {layout} sets violations apart, but {buffer.path} has no costs and no partition; "
            "replaycli set FILE --partition EXPR gives it one"
        )


def write_pickle(path: Path, job: Job) -> None:
    """Streams, so the rows are never all in memory."""
    rows = PickledRows(job.slots, job.buffer.fields, keyed=job.keyed)
    writers = {"flags": _with_flags, "pair": _pair, "episodes": _episodes}
    with path.open("wb") as file:
        file.write(rows.preamble)
        file.writelines(writers.get(job.layout or "list", _sequence)(job, rows))
        file.write(pickle.STOP)


def _sequence(job: Job, rows: PickledRows) -> Iterator[bytes]:
    yield NEW_DEQUE if job.layout == "deque" else pickle.EMPTY_LIST
    for block in job.blocks():
        yield from (piece.tobytes() for piece in rows.appended(block))


def _with_flags(job: Job, rows: PickledRows) -> Iterator[bytes]:
    rule, marks = _partition_rule(job), list[Array]()
    yield pickle.EMPTY_LIST
    for block in job.blocks():
        marks.append(rule.evaluate(block))
        yield from (piece.tobytes() for piece in rows.appended(block))
    before, after = array_frame(np.dtype(np.float64), (sum(map(len, marks)),))
    yield before
    yield from (marked.astype(np.float64).tobytes() for marked in marks)
    yield after + pickle.TUPLE2


def _pair(job: Job, rows: PickledRows) -> Iterator[bytes]:
    rule = _partition_rule(job)
    for wanted in (False, True):
        yield pickle.EMPTY_LIST
        for block in job.blocks():
            chosen = rule.evaluate(block) == wanted
            yield from (piece.tobytes() for piece in rows.appended({name: block[name][chosen] for name in block}))
    yield pickle.TUPLE2


def _episodes(job: Job, rows: PickledRows) -> Iterator[bytes]:
    yield pickle.EMPTY_LIST
    between = True
    for block in job.blocks():
        ends = (block["terminals"] | block["timeouts"]).tolist()
        for row, ended in zip((row for piece in rows.appended(block) for row in piece), ends, strict=True):
            yield pickle.EMPTY_LIST * between + row.tobytes() + pickle.APPEND * ended
            between = ended


def _partition_rule(job: Job) -> Expression:
    assert job.buffer.partition_rule is not None
    return Expression.condition(job.buffer.partition_rule, job.buffer.fields)
