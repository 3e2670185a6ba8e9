"""Compares the streaming of a pickle with its plain loading: the same values and columns, or the same refusal.

With atheris installed, `python -m tests.sources.pickles.both_paths FOLDER -max_total_time=600` fuzzes the two against
each other. It writes its seeds to the folder, and keeps what it learns there.
"""

import collections
import dataclasses
import datetime
import enum
import io
import pickle
import random
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np

with (
    __import__("atheris").instrument_imports(["replaycli.sources.pickles.streaming"])
    if __name__ == "__main__"
    else nullcontext()
):
    from replaycli.errors import InputError
    from replaycli.sources.columns import annotations_of
    from replaycli.sources.files.change_detection import FileWatcher
    from replaycli.sources.files.expansion import check_expansion
    from replaycli.sources.files.spool import Spool
    from replaycli.sources.layout import EPISODES_OF_COLUMNS, Layout
    from replaycli.sources.pickles import loader
    from replaycli.sources.pickles.arrays import PickledArray
    from replaycli.sources.pickles.dtypes import PickledDtype
    from replaycli.sources.pickles.opcodes import looks_like_pickle, walk
    from replaycli.sources.pickles.stand_ins import Instance
    from replaycli.sources.pickles.stored import StoredBytes
    from replaycli.sources.pickles.streaming.holes import Kinds
    from replaycli.sources.pickles.streaming.lists import DEQUES, LiftedList
    from replaycli.sources.pickles.tensors import Storage
    from replaycli.sources.pickles.torch_files import is_torch_file
    from replaycli.sources.tables.builder import Place, build_table
    from replaycli.sources.tables.stacking import table_of_rows
    from replaycli.sources.values import plain_type

# With these, a file of a few kilobytes meets every seam that one of gigabytes does.
SMALL_SIZES = {
    "STREAMED_BYTES": 0,
    "LARGE_BYTES": 64,
    "COLUMN_BYTES": 64,
    "STACKED_BYTES": 0,
    "LEAST_WINDOW_BYTES": 0,
    "WINDOW_ITEMS": 40,
    "_BLOCK_ROWS": 16,
    "_LONG_STACK": 10,
    "_MOST_FORMS": 2,
}


@contextmanager
def with_sizes(**sizes):
    with ExitStack() as patches:
        for module in [module for name, module in sys.modules.items() if name.startswith("replaycli.sources")]:
            for name in sizes.keys() & vars(module).keys():
                patches.enter_context(mock.patch.object(module, name, sizes[name]))
        yield


@contextmanager
def streamed(path):
    """The file's values, or None if they are left to the plain path."""
    with ExitStack() as files, path.open("rb") as file:
        stream = loader.stream_torch_file if is_torch_file(file) else loader.stream_pickles
        yield stream(path, Kinds(Spool(files, FileWatcher())))


def loaded(data):
    stream = io.BytesIO(data)
    return [loader.load_torch(stream)] if is_torch_file(stream) else loader.load_pickles(stream)


def outcome(function, *args):
    try:
        return function(*args)
    except InputError as error:
        return f"refused: {error}"


def check_both_paths(data, path):
    """Raises AssertionError if they differ. Returns how many lists were lifted, or None if nothing was streamed."""
    path.write_bytes(data)
    plain = outcome(loaded, data)
    with ExitStack() as files:
        fast = outcome(files.enter_context, streamed(path))
        if fast is None or isinstance(fast, str) or isinstance(plain, str):
            # Only what is cut short is refused in streaming. The plain path may find its length absurd first.
            assert fast is None or (isinstance(fast, str) and isinstance(plain, str)), (fast, plain)
            return None
        lists = assert_same(fast, plain)
        if outcome(check_expansion, plain, len(data) // 64) is None:
            for lifted, whole in lists[:3]:
                for as_table in (as_rows, as_episodes):
                    assert outcome(summary, as_table, lifted) == outcome(summary, as_table, whole)
        return len(lists)


def assert_same(fast, plain):
    """Returns the lifted lists, each with its plain twin."""
    waiting, seen, lists = [(fast, plain)], {}, []
    while waiting:
        ours, theirs = waiting.pop()
        if (id(ours), id(theirs)) not in seen:
            seen[id(ours), id(theirs)] = ours, theirs
            (kind, members), (other_kind, others) = taken_apart(ours), taken_apart(theirs)
            assert (kind, len(members)) == (other_kind, len(others)), (ours, theirs)
            waiting += zip(members, others, strict=True)
            lists += [(ours, list(theirs))] if isinstance(ours, LiftedList) else []
    return lists


def taken_apart(value):
    """What kind of value it is, and what it holds."""
    if isinstance(value, (list, LiftedList, *DEQUES)):
        return value.maxlen if isinstance(value, DEQUES) else plain_type(value), list(value)
    if isinstance(value, tuple | dict):
        return type(value), [*value, *(value.values() if isinstance(value, dict) else ())]
    if isinstance(value, Instance):
        return (value.kind, value.fields, value.was_called), [value.args, value.state, value.items, value.entries]
    if isinstance(value, PickledArray):
        if isinstance(array := outcome(value.to_array), str):
            return "an array that is refused", []
        if array.dtype.hasobject:
            return (array.dtype, array.shape), [value.data] if array.dtype.kind == "O" and type(
                value
            ) is PickledArray else list(array.flat)
        return (array.dtype, array.shape), [array.tobytes(), value.to_column()[:].tobytes() if array.ndim else None]
    if isinstance(value, Storage):
        return value.element, [None if value.data is None else bytes(value.data)]
    if isinstance(value, set | frozenset):
        return (type(value), len(value), sorted(repr(one) for one in value if isinstance(one, str | float))), []
    if isinstance(value, PickledDtype | type):
        return value.resolved.str if isinstance(value, PickledDtype) else getattr(value, "kind", value), []
    assert not isinstance(value, StoredBytes)
    return (type(value), hex(value) if isinstance(value, int) else repr(value)), []


def as_rows(items):
    return table_of_rows([items])


def as_episodes(items):
    return build_table(Place(items), Layout(axes=EPISODES_OF_COLUMNS))


def summary(as_table, items):
    """All that is known of the table of some items."""
    table, slots = as_table(items), []
    for slot in filter(None, (one for own in table.slots.values() for one in (own, own.after))):
        slots.append((slot.label, slot.boxed, slot.unusable, slot.ragged, whole(slot.missing)))
        for key, part in slot.parts.items():
            own = annotations_of(part)
            slots.append((key, own.labels, own.rounded, own.times, *map(whole, (own, own.absent, own.lengths))))
    return table.description, table.bounds.tolist(), [str(fact) for fact in table.facts], slots


def whole(column):
    """Read in two uneven parts, as a writer's blocks are."""
    if column is None:
        return None
    parts = column[:7], column[7:]
    assert all(part.dtype == column.dtype for part in parts)
    return column.dtype.newbyteorder("="), column.shape, np.concatenate(parts).tobytes()


Row = collections.namedtuple("Row", "state action reward next_state done extra")
Move = enum.Enum("Move", "LEFT RIGHT", module=__name__)


@dataclasses.dataclass
class Step:
    state: object
    action: object
    reward: object
    next_state: object
    done: object
    extra: object


class LazyFrames:
    def __init__(self, frames, **settings):
        self._frames, self._out = frames, None
        vars(self).update(settings)


class Memory(list):
    pass


def again(value):
    """As a value comes from another process, with a dtype and keys of its own."""
    return pickle.loads(pickle.dumps(value))


STATES = {
    "vector": lambda rng, last: rng.normal(size=4).astype("f4"),
    "frame": lambda rng, last: rng.integers(256, size=(9, 8), dtype="u1"),
    "big-endian": lambda rng, last: rng.normal(size=3).astype(">f8"),
    "transposed": lambda rng, last: rng.integers(9, size=(2, 3, 2)).transpose(2, 0, 1),
    "Fortran": lambda rng, last: rng.normal(size=(3, 2)).T,
    "two dtypes": lambda rng, last: rng.normal(size=3).astype("f4" if rng.random() < 0.8 else "f8"),
    "two shapes": lambda rng, last: rng.normal(size=3 if rng.random() < 0.8 else (1, 3)),
    "ragged": lambda rng, last: rng.normal(size=(rng.integers(3), 2)),
    "from workers": lambda rng, last: again(rng.normal(size=2)),
    "list": lambda rng, last: rng.normal(size=5).tolist(),
    "list or array": lambda rng, last: rng.normal(size=2).tolist() if rng.random() < 0.2 else np.ones(2, "f4"),
    "integers": lambda rng, last: tuple(rng.choice([0, 1, 300, -5, 70_000], 3).tolist()),
    "mixed numbers": lambda rng, last: [[0, 0.5, True][n] for n in rng.integers(3, size=4)],
    "matrix": lambda rng, last: rng.normal(size=(2, 3)).tolist(),
    "grid": lambda rng, last: rng.integers(2, size=(16, 3)).tolist(),
    "number": lambda rng, last: int(rng.integers(500)),
    "dict": lambda rng, last: {"position": rng.normal(size=2), "goal": {"far": bool(rng.integers(2))}},
    "ordered dict": lambda rng, last: collections.OrderedDict(a=rng.normal(size=2), b=np.float32(rng.normal())),
    "pair": lambda rng, last: (rng.normal(size=2), int(rng.integers(3))),
    "frames": lambda rng, last: [*(last or [STATES["frame"](rng, None)] * 3)[1:], STATES["frame"](rng, None)],
    "lazy frames, some joined": lambda rng, last: LazyFrames(
        frames := STATES["frames"](rng, last and last._frames),
        stack_axis=-1,
        **{"_out": np.hstack(frames)} if rng.random() < 0.3 else {},
    ),
    "gym's lazy frames": lambda rng, last: LazyFrames(STATES["frames"](rng, last and last._frames), lz4_compress=False),
    "lazy frames": lambda rng, last: LazyFrames(STATES["frames"](rng, last and last._frames)),
}
VALUES = {
    "int": lambda rng: int(rng.integers(4)),
    "float": lambda rng: float(
        rng.choice([rng.normal(), 0.0, -np.inf, 1e-300, np.nan], p=[0.8, 0.1, 0.04, 0.03, 0.03])
    ),
    "int or float": lambda rng: rng.normal() if rng.random() < 0.5 else int(rng.integers(-2, 2)),
    "bool": lambda rng: bool(rng.random() < 0.2),
    "numpy's bool": lambda rng: np.bool_(rng.random() < 0.2),
    "numpy's byte": lambda rng: np.uint8(rng.integers(4)),
    "numpy's or Python's": lambda rng: np.float32(rng.normal()) if rng.random() < 0.7 else 0,
    "large": lambda rng: np.int64(2**60 + rng.integers(9)) if rng.random() < 0.7 else rng.choice([0.5, 2.0]).item(),
    "long": lambda rng: 2**40 + int(rng.integers(9)),
    "shared text": lambda rng: ["up", "down", "ü"][rng.integers(3)],
    "fresh text": lambda rng: f"move {rng.integers(3)}",
    "text or nothing": lambda rng: [None, "up", "down"][rng.integers(3)],
    "bytes": lambda rng: rng.bytes(3),
    "enum": lambda rng: list(Move)[rng.integers(2)],
    "time": lambda rng: datetime.datetime(2020, 1, 1, second=rng.integers(60)),
    "set": lambda rng: set(rng.integers(3, size=2).tolist()),
    "optional": lambda rng: None if rng.random() < 0.3 else rng.normal(size=2),
    "info": lambda rng: {"x": rng.normal()} | ({"cut": True, "why": "time"} if rng.random() < 0.2 else {}),
    "info from workers": lambda rng: again({"lives": 3, "mask": rng.random(2) < 0.5}),
    "empty info": lambda rng: {},
}
ROWS = {
    "tuple": lambda *values: values,
    "list": lambda *values: list(values),
    "namedtuple": Row,
    "object": Step,
    "dict": lambda *values: dict(zip(Row._fields, values, strict=True)),
}


def in_object_array(rows):
    array = np.zeros(len(rows) + 3, object)
    for place, row in enumerate(rows):
        array[place] = row
    return array


HOLDERS = {
    "list": list,
    "deque": lambda rows: collections.deque(rows, len(rows)),
    "subclass": Memory,
    "preallocated": lambda rows: rows + [None] * (len(rows) // 3),
    "object array": in_object_array,
    "agent": lambda rows: {"weights": np.ones((9, 5)).T, "memory": rows, "last": rows[-1], "blob": bytes(99)},
    "episodes": lambda rows: [rows[: len(rows) // 3], rows[:0], rows[len(rows) // 3 :]],
    "shuffled": lambda rows: random.Random(0).sample(rows, len(rows)),
    "tuple": tuple,
    "tuple after a list": lambda rows: ([], tuple(rows)),
    "dict": lambda rows: dict(enumerate(rows)),
    "repeats": lambda rows: [rows[-9:], [*rows, *rows[:20]]],
}


def random_buffer(seed, rows=60):
    """A seeded mix of the ways that people keep rows."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    make_state, make_row, holder = (chooser.choice(list(ways.values())) for ways in (STATES, ROWS, HOLDERS))
    action, reward, done, extra = chooser.choices(list(VALUES.values()), k=4)
    shares, ends_in_none, resets_in_pairs = (chooser.random() < share for share in (0.6, 0.2, 0.2))
    found, state = [], make_state(rng, None)
    stored = state
    for _ in range(rows):
        after, ends = make_state(rng, state), rng.random() < 0.1
        found.append(
            make_row(stored, action(rng), reward(rng), None if ends and ends_in_none else after, done(rng), extra(rng))
        )
        state = make_state(rng, None) if ends else after if shares else again(after)
        stored = (state, {}) if ends and resets_in_pairs else state
    return holder(found)


# What an episode may have in place of a usual array.
ODDITIES = {
    "nothing": lambda array: array,
    "None": lambda array: None,
    "a list": lambda array: list(array),
    "another dtype": lambda array: array.astype("f8"),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "Fortran": np.asfortranarray,
    "a further axis": lambda array: array[:, None],
    "masked": lambda array: np.ma.masked_greater(array, 1),
    "a row fewer": lambda array: array[1:],
    "no rows": lambda array: array[:0],
    "long": lambda array: np.repeat(array, 3000, axis=0),
}


def random_episodes(seed, count=40):
    """A seeded mix of the ways that people keep an array for each field of each episode."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    make, oddity, extra = (chooser.choice(list(ways.values())) for ways in (ROWS, ODDITIES, VALUES))
    spare, odd_place, shortest = chooser.randrange(2), chooser.randrange(15), chooser.choice([0, 1, 2, 2])
    found = []
    for steps in rng.integers(shortest, 12, count).tolist():
        states = rng.normal(size=(steps + 1, 3)).astype("f4")
        arrays = [states[: steps + spare], rng.integers(4, size=steps), rng.normal(size=steps), states[1:]]
        arrays.append(np.arange(steps) == steps - 1)
        arrays = [oddity(one) if n == odd_place and rng.random() < 0.1 else one for n, one in enumerate(arrays)]
        found.append(make(*arrays, extra(rng)))
    return HOLDERS[chooser.choice(["list", "list", "deque", "preallocated", "agent", "repeats", "tuple"])](found)


def in_small_frames(value, protocol):
    """As Python would write it if a frame held a row or two."""
    if protocol == 5:  # for which the pickler in Python fails on arrays of one byte
        return pickle.dumps(value, protocol)
    with mock.patch.object(pickle._Framer, "_FRAME_SIZE_TARGET", 300):
        return pickle._dumps(value, protocol)


def frozen_pickles():
    """Those that other libraries, and older Pythons, wrote."""
    paths = sorted((Path(__file__).parents[2] / "data").glob("*/*.p[kt]*"))
    return [data for path in paths if looks_like_pickle((data := path.read_bytes())[:512]) or data.startswith(b"PK")]


def mutated(data, generator):
    """The pickle with an opcode or two changed, which leaves far more of them valid than changed bytes would."""
    opcodes = []
    with suppress(ValueError):
        opcodes.extend(opcode.code.encode("latin1") + argument for opcode, argument in walk(data))
    rest = data[sum(map(len, opcodes)) :]
    for _ in range(generator.choice([1, 1, 2]) if opcodes else 0):
        at, other = generator.randrange(len(opcodes)), generator.randrange(len(opcodes))
        own = bytearray(opcodes[at])
        kin = [one for one in opcodes if one[:1] == own[:1]]
        if len(own) > 1:
            place = generator.randrange(1, len(own))
            own[place] = generator.choice([generator.randrange(256), (own[place] + generator.choice([1, -1])) % 256])
        fetch = b"j" + generator.randrange(1 + at // 4).to_bytes(4, "little")
        new = [bytes(own), generator.choice(kin), opcodes[other], b"".join(opcodes[other : other + 9]), fetch, b""]
        opcodes[at] = generator.choice([b"", b"", opcodes[at]]) + generator.choice(new)
    return b"".join(opcodes) + rest


def fuzz():
    import atheris

    def mutate(data, most, seed):
        return atheris.Mutate(data, most) if seed % 4 == 0 else mutated(data, random.Random(seed))[:most]

    warnings.simplefilter("ignore")
    Path(sys.argv[1]).mkdir(exist_ok=True)
    seeds = [in_small_frames(random_buffer(seed, 7), seed % 6) for seed in range(200)]
    seeds += [in_small_frames(random_episodes(seed, 8), seed % 6) for seed in range(100)]
    for number, data in enumerate(data for data in seeds + frozen_pickles() if len(data) < 4000):
        Path(sys.argv[1], f"seed-{number}").write_bytes(data)
    with (
        tempfile.TemporaryDirectory() as folder,
        with_sizes(**SMALL_SIZES, FEWEST_ITEMS=5, UNSURE_ITEMS=3, _PRUNINGS=1),
    ):
        path = Path(folder, "input")
        atheris.Setup(sys.argv, lambda data: check_both_paths(data, path) and None, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    fuzz()
