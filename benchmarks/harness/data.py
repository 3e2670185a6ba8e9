"""The seeded data of all benchmarks: the size and shape of a MuJoCo dataset."""

import numpy as np

from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.storage import Storage
from replaycli.store.writer import write_buffer

ROWS = 1_000_000
OBSERVATION_SIZE = 17
ACTION_SIZE = 6
TIME_LIMIT = 1000
FIVE_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminals")


def make_rows(rows=ROWS, seed=0):
    """Format 1's fields. Episodes end in a terminal or at the time limit; within one, each state is the last's next."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum(rng.integers(100, 2 * TIME_LIMIT, rows // 100 + 1), TIME_LIMIT)
    ids = np.repeat(np.arange(len(lengths)), lengths)[:rows]
    steps = np.arange(rows) - (np.cumsum(lengths) - lengths)[ids]
    last = steps == lengths[ids] - 1
    # An episode has one state more than it has rows.
    states = rng.standard_normal((rows + ids[-1] + 1, OBSERVATION_SIZE), np.float32)
    state_of_row = np.arange(rows) + ids
    return {
        "observations": states[state_of_row],
        "actions": rng.uniform(-1, 1, (rows, ACTION_SIZE)).astype(np.float32),
        "rewards": rng.standard_normal(rows, np.float32),
        "next_observations": states[state_of_row + 1],
        "terminals": last & (lengths[ids] < TIME_LIMIT),
        "timeouts": last & (lengths[ids] == TIME_LIMIT),
        "episode_ids": ids.astype(np.int64),
        "episode_steps": steps.astype(np.int32),
    }


def write_file(path, data, *, count_known=True, compression=None, store_once=None, **options):
    """Write `data` as a finished file. Without `count_known`, it is laid out as a stream of unknown length would be."""
    fields = {name: Field.of(values) for name, values in data.items()}
    rows = len(data["terminals"])
    blocks = ({name: values[at : at + 32768] for name, values in data.items()} for at in range(0, rows, 32768))
    options |= {"rows": rows if count_known else None, "storage": Storage.asked(compression, store_once)}
    return write_buffer(path, fields, blocks, Metadata(), **options).path
