"""A streamed pickle gives the values, the columns and the refusals of one that is loaded whole, in flat memory."""

import collections
import gzip
import io
import pickle
import pickletools
import random
import tempfile
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.sources.pickles.stored import StoredBytes
from replaycli.sources.pickles.streaming.lifter import Lifter
from replaycli.sources.pickles.streaming.lists import LiftedList, PickledDeque
from replaycli.sources.pickles.streaming.series import JoinedArrays
from tests.sources.pickles import both_paths
from tests.sources.pickles.both_paths import check_both_paths, in_small_frames, random_buffer, streamed, with_sizes

PROTOCOLS = range(6)


@pytest.fixture
def small():
    with with_sizes(**both_paths.SMALL_SIZES):
        yield


@pytest.fixture
def check(tmp_path, small):
    return lambda data: check_both_paths(data, tmp_path / "buffer.pkl")


def transitions(rows=200, shape=(4,), seed=0):
    """Episodes of 25 rows, in which each state is the very array that was the last row's next state."""
    rng, found = np.random.default_rng(seed), []
    for row in range(rows):
        state = found[-1][3] if row % 25 else rng.normal(size=shape).astype("f4")
        after = state + rng.normal(0, 0.1, shape).astype("f4")
        found.append((state, int(rng.integers(3)), rng.normal(), after, row % 25 == 24))
    return found


def converted(path, **options):
    """The bytes of the output, whose history has the layout and all notes."""
    replaycli.convert(path, output := path.parent / "converted.h5", force=True, **options)
    return output.read_bytes()


@pytest.mark.sweep(4)
@pytest.mark.parametrize("first", range(0, 600, 6))
def test_any_mix_of_rows_and_values(check, first):
    lifted = [check(in_small_frames(random_buffer(seed), seed % 6)) for seed in range(first, first + 6)]
    assert any(lifted)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("first", range(0, 300, 6))
def test_any_mix_of_episodes(check, first):
    lifted = [check(in_small_frames(both_paths.random_episodes(seed), seed % 6)) for seed in range(first, first + 6)]
    assert any(lifted)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_episodes_of_any_length_share_a_form_and_stay_on_disk(tmp_path, protocol):
    episodes = [{"obs": np.full((steps, 3), steps), "act": np.arange(steps)} for steps in range(2, 200)]
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(episodes, protocol))
    with streamed(path) as (value,):
        assert len(value.examples) < 30
        column = both_paths.as_episodes(value).slots["obs"].column
        assert isinstance(column, JoinedArrays)
        assert np.array_equal(column[7:-5], np.concatenate([episode["obs"] for episode in episodes])[7:-5])


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_length_that_does_not_fit_its_array(check, protocol):
    data = pickle.dumps([(np.ones(steps), 0.5) for steps in range(2, 99)], protocol)
    assert check(data) == 1 and data.count(b"K\x50\x85") == 1
    assert check(data.replace(b"K\x50\x85", b"K\x4f\x85")) is None


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(12))
def test_damage(check, seed):
    generator = random.Random(seed)
    seeds = [in_small_frames(random_buffer(6 * seed + protocol, 30), protocol) for protocol in PROTOCOLS]
    outcomes = [check(both_paths.mutated(generator.choice(seeds), generator)) for _ in range(60)]
    assert None in outcomes and any(outcomes)


def test_files_of_other_libraries(check):
    outcomes = [check(data) for data in both_paths.frozen_pickles()]
    assert 3 * outcomes.count(None) < len(outcomes)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_list_stays_on_disk(tmp_path, protocol):
    rows = transitions(2500)
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps({"memory": collections.deque(rows, 3000)}, protocol))
    with streamed(path) as (value,):
        assert isinstance(memory := value["memory"], PickledDeque)
        assert (len(memory), memory.maxlen, memory[-1][1:3]) == (2500, 3000, rows[-1][1:3])
        assert len(memory.examples) < 40


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_large_arrays_stay_on_disk_and_other_large_values_do_not(tmp_path, protocol):
    array, blob, text = np.arange(30_000).reshape(-1, 3), bytes(range(256)) * 40, "é" * 9000
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps([array, np.asfortranarray(array), blob, text], protocol))
    with with_sizes(_READ_BYTES=1000), streamed(path) as ([*arrays, found_blob, found_text],):
        assert (found_blob, found_text) == (blob, text)
        for found in arrays:
            assert isinstance(found.data, StoredBytes)
            assert np.array_equal(found.to_column()[5:9000], array[5:9000])


def test_bytes_that_look_like_rows_or_frames_stay_bytes(check):
    inner = pickle.dumps(transitions(30), 4)
    rows = [(*row, np.frombuffer(inner[at : at + 400], "u1")) for at, row in enumerate(transitions(100))]
    assert check(in_small_frames(rows, 4))


def test_a_frame_whose_length_leads_into_a_value(check):
    mark = b"\x95" + (1 << 20).to_bytes(8, "little")
    rows = [(row, np.frombuffer(mark + bytes(20), "u1")) for row in range(60)]
    data = pickle.dumps(rows, 4)
    # One array is nine bytes longer, so that it has the others' length if those are taken for a frame.
    at = [at for at in range(len(data)) if data.startswith(mark, at)][30]
    data = data[:3] + (at - 11).to_bytes(8, "little") + data[11:at] + mark + data[at:]
    assert check(data) is None


@pytest.mark.parametrize("protocol", [0, 3])
def test_a_wild_index_among_like_rows(check, protocol):
    data = pickle.dumps(transitions(), protocol)
    places = [at for opcode, _, at in pickletools.genops(data) if opcode.name.endswith(("PUT", "GET"))]
    assert [check(data[: at + 1] + b"\x7f" + data[at + 2 :]) for at in places[-600:-580]].count(None) > 8


def test_a_file_that_is_cut_short_is_refused_without_loading_it(tmp_path):
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(transitions(2000))[:-999])
    with pytest.raises(InputError, match="truncated"), streamed(path):
        pass


def test_rows_that_lead_to_each_other_are_left_to_the_plain_path(check):
    rows = [{"state": np.ones(2), "previous": None}]
    for _ in range(60):
        rows.append({"state": np.ones(2), "previous": {"row": rows[-1]["previous"]}})
    assert check(pickle.dumps(rows)) is None


def test_rows_that_point_to_their_owner(tmp_path, small):
    owner = both_paths.Step(*[None] * 6)
    owner.extra = [(number, np.ones(2), owner) for number in range(200)]
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(owner))
    with streamed(path) as (value,):
        assert isinstance(rows := value.attributes["extra"], LiftedList) and rows[150][2] is value


@pytest.mark.parametrize("sizes", [{}, both_paths.SMALL_SIZES], ids=["whole", "streamed"])
def test_the_owner_s_rows_are_no_column(tmp_path, sizes):
    owner = {"capacity": 5000}
    owner["memory"] = [both_paths.Step(*row, owner) for row in transitions(3000)]
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(owner))
    with with_sizes(**sizes):
        result = replaycli.convert(path, dry_run=True)
    assert result.rows == 3000 and "refer to one list of 3,000 items" in " ".join([*result.notes, *result.warnings])


def test_a_long_list_is_no_key(check):
    rows = pickle.dumps([float(number) for number in range(99)], 3)[2:-1]
    assert check(b"\x80\x03" + rows + b".") == 1
    assert check(b"\x80\x03}" + rows + b"\x85Ns0N.") is None


def test_several_pickles(check):
    episodes = [transitions(40, seed=seed) for seed in range(3)]
    assert check(b"".join(map(pickle.dumps, episodes))) == 3
    assert check(pickle.dumps({"seed": 1}) + pickle.dumps(episodes[0])) == 1
    pickler = pickle.Pickler(file := io.BytesIO())
    for episode in episodes:
        pickler.dump(episode)
    assert check(file.getvalue()) is None


def test_the_items_of_a_class_with_a_reader_are_at_hand(tmp_path, small):
    value = [both_paths.LazyFrames([np.full(2, number) for number in range(40)]), transitions()]
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
    with streamed(path) as ([frames, rows],):
        assert type(frames.attributes["_frames"]) is list and isinstance(rows, LiftedList)


def windows(rows, length):
    rows = [dict(zip(("state", "action", "reward", "next_state", "done"), row, strict=True)) for row in rows]
    return [rows[first : first + length] for first in range(len(rows))]


def lanes(count):
    return list(zip(*(transitions(100, seed=seed) for seed in range(count)), strict=True))


def of_lists(rows):
    states, actions, rewards, next_states, dones = map(list, zip(*rows, strict=True))
    return {"observations": [*states, next_states[-1]], "actions": actions, "rewards": rewards, "dones": dones}


def in_arrays(rows):
    """Episodes of several lengths."""
    episodes = (rows[start + start % 11 : start + 25] for start in range(0, len(rows), 25))
    return [{key: np.array(one) for key, one in of_lists(episode).items()} for episode in episodes]


BUFFERS = {
    "rows": lambda: transitions(),
    "a ring": lambda: {"memory": [*(rows := transitions())[60:], *rows[:60]], "position": 140, "capacity": 200},
    "a sum tree's rows": lambda: {"data": both_paths.in_object_array(transitions()), "write": 200},
    "priorities beside": lambda: {"memory": transitions(), "priorities": [float(n) for n in range(1, 201)]},
    "two lists": lambda: {"memory": transitions(), "unsafe_memory": transitions(50, seed=1)},
    "episodes": lambda: [transitions(25, seed=seed) for seed in range(9)],
    "episodes of lists": lambda: [of_lists(transitions(20 + seed % 5, seed=seed)) for seed in range(9)],
    "episodes of arrays": lambda: in_arrays(transitions(750)),
    "episodes of arrays, with infos and a seed": lambda: [
        {**one, "infos": {"x": one["rewards"] * 2}, "seed": seed, "goal": np.ones(3) * seed}
        for seed, one in enumerate(in_arrays(transitions(750)))
    ],
    "batches of one episode": lambda: [
        {key: array[None] for key, array in one.items()} for one in in_arrays(transitions(750))
    ],
    "a dict of lists": lambda: dict(
        zip(("obs", "act", "rew", "next_obs", "done"), map(list, zip(*transitions(), strict=True)), strict=True)
    ),
    # Only the identity of their rows shows that lists are windows.
    "n-step windows": lambda: windows(transitions(), 3),
    "long windows": lambda: windows(transitions(), 20),
    "windows whose rows are held elsewhere": lambda: {
        "early": (own := windows(transitions(), 3))[40][1],
        "memory": own,
        "first": own[3][0],
    },
    "a tuple of rows": lambda: tuple(transitions()),
    "a tuple of columns": lambda: tuple(zip(*transitions(), strict=True)),
    "rows by their steps": lambda: dict(enumerate(transitions())),
    "environments in turns": lambda: [row for step in lanes(6) for row in step],
    "a list for each step": lambda: list(map(list, lanes(18))),
    "an axis of environments": lambda: [tuple(map(np.array, zip(*step, strict=True))) for step in lanes(6)],
    "packed rows": lambda: [np.hstack(row) for row in transitions()],
    "frames": lambda: transitions(100, (6, 6)),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_conversions_are_the_same_bytes(tmp_path, name):
    (path := tmp_path / "old.pkl").write_bytes(pickle.dumps(BUFFERS[name]()))
    whole = converted(path)
    with with_sizes(**both_paths.SMALL_SIZES), streamed(path) as values:
        assert converted(path) == whole
        assert values is not None


def test_a_compressed_file_and_a_folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for seed in range(3):
        (folder / f"episode_{seed}.pkl.gz").write_bytes(gzip.compress(pickle.dumps(transitions(25, seed=seed))))
    whole = converted(folder)
    with with_sizes(**both_paths.SMALL_SIZES):
        assert converted(folder) == whole


def test_a_file_that_changes_before_its_frames_are_read(tmp_path, small):
    (path := tmp_path / "old.pkl").write_bytes(data := pickle.dumps(transitions(100, (6, 6))))

    class Meddler(replaycli.Reporter):
        def progress(self, *args):
            path.write_bytes(data[: len(data) // 2])
            return super().progress(*args)

    with pytest.raises(InputError, match="changed while it was read"):
        converted(path, reporter=Meddler())
    assert not (tmp_path / "converted.h5").exists()


def test_a_file_that_is_replaced_while_it_is_streamed(tmp_path, small, monkeypatch):
    for name, seed in (("old.pkl", 0), ("newer.pkl", 1)):
        (tmp_path / name).write_bytes(pickle.dumps(transitions(100, (6, 6), seed)))
    flush = Lifter.flush

    def replace_and_flush(lifter):
        with suppress(FileNotFoundError):
            (tmp_path / "newer.pkl").replace(tmp_path / "old.pkl")
        flush(lifter)

    monkeypatch.setattr(Lifter, "flush", replace_and_flush)
    with pytest.raises(InputError, match="changed while it was read"):
        converted(tmp_path / "old.pkl")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_without_a_temporary_folder_it_is_loaded_whole(tmp_path, monkeypatch, pack):
    (path := tmp_path / "old.pkl").write_bytes(pack(pickle.dumps(transitions())))
    whole = converted(path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with with_sizes(STREAMED_BYTES=0, NOTED_BYTES=0, MEMORY_BYTES=0):
        assert "loaded whole" in replaycli.convert(path, dry_run=True).notes[0]
        assert converted(path) == whole


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", ["rows", "views", "columns"])
@pytest.mark.parametrize("save", ["pickle", "zip", "legacy"])
def test_tensors(tmp_path, check, save, form, protocol):
    torch = pytest.importorskip("torch")
    states = torch.arange(40 * 30.0).reshape(40, 30)
    value = {
        "rows": [(state.clone(), torch.tensor([[1]]), state[:4].to(torch.bfloat16), 0.5) for state in states],
        "views": [(state[::2], state[3]) for state in states[:, :6].clone()],
        "columns": {"a": states, "b": states.T, "c": states[5:, 3:9], "d": states.to(torch.bfloat16)},
    }[form]
    path = tmp_path / "buffer.pt"
    if save == "pickle":
        path.write_bytes(pickle.dumps(value, protocol))
    else:
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=save == "zip")
    # A legacy file has its storages after the rows.
    assert check(path.read_bytes()) == (0 if form == "columns" else None if save == "legacy" else 1)


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("make", "shape", "rows"), [(list, (17,), 100_000), (list, (4, 32, 32), 4000), (in_arrays, (68,), 100_000)]
)
def test_memory_does_not_grow_with_the_rows(tmp_path, make, shape, rows):
    peaks = []
    for count in (rows, 3 * rows):
        (path := tmp_path / "old.pkl").write_bytes(pickle.dumps(make(transitions(count, shape))))
        tracemalloc.start()
        replaycli.convert(path, tmp_path / "new.h5", force=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + path.stat().st_size / 5
