"""Format 2 holds the same rows as format 1, in the room of their distinct frames."""

import json
import pickle
from functools import partial

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store.frames import matching
from tests.pixels import SIDE, cameras, frame, pixel_rows, stack
from tests.support import assert_same_rows, run, write_rows

ROWS = pixel_rows()
# Each episode has one more state than rows.
FRAMES = len(ROWS["actions"]) + 4
STACKS = {
    "first axis": (stack, 0, 4),
    "last axis": (partial(stack, axis=-1, shape=(SIDE, SIDE, 1)), -1, 4),
    "colour channels first": (partial(stack, count=3, shape=(3, SIDE, SIDE)), 0, 3),
    "colour channels last": (partial(stack, count=2, axis=-1, shape=(SIDE, SIDE, 3)), -1, 2),
    "three greys": (partial(stack, count=3, axis=-1, shape=(SIDE, SIDE, 1)), -1, 3),
    "an axis of its own": (partial(stack, shape=(1, SIDE, SIDE, 3)), 0, 4),
    "newest first": (lambda *place: stack(*place)[::-1], 0, 4),
    "flat floats": (lambda *place: stack(*place, count=5).reshape(-1) / np.float32(255), 0, 5),
    "no stack": (partial(frame, shape=(SIDE, SIDE, 3)), 0, 1),
    "four channels": (partial(frame, shape=(SIDE, SIDE, 4)), 0, 1),
}


def pools_in(path):
    with h5py.File(path) as file:
        pools = json.loads(file["metadata/frame_pools"][()])
        return {one["fields"][0]: (one["axis"], one["count"], len(file[one["fields"][0]]["frames"])) for one in pools}


def version_of(path):
    with h5py.File(path) as file:
        return file.attrs["replaycli_format"]


@pytest.fixture
def plain(tmp_path):
    return write_rows(tmp_path / "plain.h5", ROWS)


@pytest.fixture
def once(tmp_path):
    return write_rows(tmp_path / "once.h5", ROWS, store_once=True)


@pytest.mark.parametrize("kind", STACKS)
def test_stacks_are_found(tmp_path, kind):
    observe, axis, count = STACKS[kind]
    rows = pixel_rows(observe)
    path = write_rows(tmp_path / "a.h5", rows, store_once=True)
    assert pools_in(path) == {"observations": (axis, count, FRAMES)}
    assert_same_rows(replaycli.open(path)[:], rows)
    for key in (slice(2, 9), [7, 0, 7], 7):
        assert_same_rows(found := replaycli.open(path)[key], {name: values[key] for name, values in rows.items()})
        assert found["observations"].flags.c_contiguous


@pytest.mark.parametrize("compression", ["none", "gzip", "lzf", "zstd"])
@pytest.mark.parametrize("options", [{}, {"rows": None}, {"shard_size": 20}], ids=["file", "stream", "shards"])
def test_every_way_to_read_gives_the_rows(tmp_path, plain, compression, options):
    path = write_rows(tmp_path / "a", ROWS, store_once=True, compression=compression, **options)
    for buffer in (replaycli.open(path, mapped=False), pickle.loads(pickle.dumps(replaycli.open(path)))):
        assert (buffer.store_once, buffer.compression) == (True, compression)
        assert (buffer.fields, buffer.checksum) == (replaycli.open(plain).fields, replaycli.open(plain).checksum)
        for key in (slice(None), slice(5, 5), 9, [], np.array([[95, 0], [31, 31]])):
            assert_same_rows(buffer[key], {name: values[key] for name, values in ROWS.items()})
        assert_same_rows(buffer.read(fields=["next_observations"]), {"next_observations": ROWS["next_observations"]})


@pytest.mark.parametrize("window", [None, replaycli.NStep(3), replaycli.Steps(4), replaycli.FrameStack(2)])
@pytest.mark.parametrize("kind", ["first axis", "last axis", "colour channels last"])
def test_samplers_draw_the_same_batches(tmp_path, window, kind):
    paths = [
        write_rows(tmp_path / f"{once}.h5", pixel_rows(STACKS[kind][0]), store_once=once) for once in (False, True)
    ]
    one, other = (replaycli.UniformSampler(replaycli.open(path), seed=0, window=window) for path in paths)
    assert_same_rows(batch := other.sample(16), one.sample(16))
    assert all(values.flags.writeable for values in batch.values())
    assert not np.shares_memory(batch["observations"], batch["next_observations"])


def test_each_camera_has_a_pool(tmp_path):
    rows = pixel_rows(cameras) | {"goal": np.tile(np.arange(64.0), (96, 1))}
    path = write_rows(tmp_path / "a.h5", rows, store_once=True)
    cameras_pools = {f"observations/{name}": (0, 1, FRAMES) for name in ("top", "wrist", "depth")}
    assert pools_in(path) == cameras_pools | {"goal": (0, 1, 1)}
    assert_same_rows(replaycli.open(path)[:], rows)


def test_shuffled_rows_still_share_their_frames(tmp_path):
    order = np.random.default_rng(0).permutation(96)
    rows = ROWS | {name: ROWS[name][order] for name in ("observations", "next_observations")}
    assert pools_in(write_rows(tmp_path / "a.h5", rows, store_once=True)) == {"observations": (0, 4, FRAMES)}


def test_a_full_index_only_costs_room(tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "MOST_ENTRIES", 1)
    rows = {name: np.concatenate([values, values]) for name, values in ROWS.items()}
    path = write_rows(tmp_path / "a.h5", rows, store_once=True)
    assert FRAMES < pools_in(path)["observations"][2] <= 2 * FRAMES
    assert_same_rows(replaycli.open(path)[:], rows)


def test_values_are_kept_bit_for_bit(tmp_path):
    rows = pixel_rows(lambda episode, step: np.full(40, [0.0, -0.0, np.nan, -np.nan][step % 4]))
    found = replaycli.open(write_rows(tmp_path / "a.h5", rows, store_once=True))[:]
    assert found["observations"].tobytes() == rows["observations"].tobytes()


EDITS = {
    "convert": (),
    "noise": ("--std", "3", "--seed", "0"),
    "subsample": ("--fraction", "0.3", "--seed", "0"),
    "filter": ("--where", "episode_steps % 2 == 0"),
    "split": ("--fraction", "0.5", "--seed", "0"),
    "normalize": (),
    "set": ("rewards = rewards * 2",),
    "merge": (),
    "repair": ("--time-limit", "10"),
}


@pytest.mark.parametrize("command", EDITS)
def test_each_command_takes_the_flag_or_follows_its_input(tmp_path, plain, once, command):
    cases = [(plain, (), 1), (plain, ("--store-once",), 2), (once, (), 2), (once, ("--no-store-once",), 1)]
    checksums = set()
    for source, flags, version in cases:
        result = run(command, source, *EDITS[command], *flags, "-o", output := tmp_path / "out.h5", "--force")
        assert (result.exit_code, version_of(output)) == (0, version), result.stderr
        checksums.add(replaycli.open(output).checksum)
    assert len(checksums) == 1


def test_shards_are_edited_one_by_one(tmp_path, plain):
    shards = replaycli.convert(plain, tmp_path / "shards", store_once=True, shard_size=30).written
    edited = replaycli.set(shards.path, f"{tmp_path}/out/", assignments=["rewards = rewards"])
    assert edited.checksum == replaycli.open(plain).checksum
    assert {version_of(path) for path in replaycli.open(edited.path).shards} == {2}


def test_files_of_both_formats_are_one_dataset(tmp_path, plain, once):
    other = write_rows(tmp_path / "other.h5", ROWS | {"observations": ROWS["observations"][::-1]}, store_once=True)
    found = replaycli.open([plain, once, other])[np.arange(3 * 96)]["observations"]
    np.testing.assert_array_equal(found, np.concatenate([*[ROWS["observations"]] * 2, ROWS["observations"][::-1]]))


def test_narrow_fields_stay_format_1(tmp_path):
    source = write_rows(tmp_path / "a.h5", pixel_rows(partial(frame, shape=(4,))))
    result = run("convert", source, "--store-once", "-o", tmp_path / "b.h5")
    assert "the output has format 1" in result.stderr and version_of(tmp_path / "b.h5") == 1


def test_the_saving_is_told_where_it_is_much(tmp_path):
    rows = pixel_rows(partial(stack, shape=(1, 84, 84)))
    source, once = write_rows(tmp_path / "a.h5", rows), write_rows(tmp_path / "once.h5", rows, store_once=True)
    assert replaycli.inspect(source)["bytes_stored_once"] == pytest.approx(once.stat().st_size, rel=0.2)
    assert "--store-once" in run("inspect", source).stderr
    assert "--store-once" in run("convert", source).stderr
    assert "--store-once" not in run("convert", source, "--no-store-once", "--force").stderr
    assert "frames stored once" in run("inspect", once).stdout
    noised = write_rows(
        tmp_path / "b.h5",
        rows | {name: frame(0, len(name), (96, 4, 84, 84)) for name in ("observations", "next_observations")},
    )
    assert replaycli.inspect(once)["bytes_stored_once"] is replaycli.inspect(noised)["bytes_stored_once"] is None


def replace_entry(file, **changes):
    (entry,) = json.loads(file["metadata/frame_pools"][()])
    file["metadata/frame_pools"][()] = json.dumps([entry | changes])


DAMAGES = {
    "a number too large": (lambda file: file["observations/numbers"].__setitem__(3, FRAMES), "names a frame"),
    "a negative number": (lambda file: file["next_observations/numbers"].__setitem__(3, -1), "names a frame"),
    "no entry": (lambda file: file.pop("metadata/frame_pools"), "frame_pools"),
    "no frames": (lambda file: file.pop("observations/frames"), "observations/frames is missing"),
    "another count": (partial(replace_entry, count=2), "is not int64"),
    "an uneven count": (partial(replace_entry, count=3), "frame_pools"),
    "no files": (partial(replace_entry, encoded=True), "not a list of files"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_named(once, damage):
    change, words = DAMAGES[damage]
    with h5py.File(once, "r+") as file:
        change(file)
    for key in (slice(None), [3]):
        with pytest.raises(replaycli.InputError, match=words):
            replaycli.open(once)[key]
    for command in ("validate", "repair", "convert"):
        result = run(command, once)
        assert result.exit_code == 1 and words in " ".join((result.stdout + result.stderr).split()), command


def test_a_changed_frame_fails_the_checksum(once):
    assert run("validate", once).exit_code == 0
    with h5py.File(once, "r+") as file:
        file["observations/frames"][50, 0, 0, 0] ^= 1
    assert "checksum" in run("validate", once).stdout


def test_the_saving_of_a_compressed_file(tmp_path):
    rows = pixel_rows(lambda *place: stack(*place, shape=(1, 84, 84)) % 16)
    source, once = (write_rows(tmp_path / f"{n}.h5", rows, compression="gzip", store_once=bool(n)) for n in (0, 1))
    assert replaycli.inspect(source)["bytes_stored_once"] == pytest.approx(once.stat().st_size, rel=0.3)


def test_a_still_first_row_shows_a_stack_by_its_repeats(tmp_path):
    rows = pixel_rows(lambda episode, step: stack(episode, 0, count=6), (1,))
    assert pools_in(write_rows(tmp_path / "a.h5", rows, store_once=True)) == {"observations": (0, 6, 1)}


def test_a_large_batch_is_the_same_on_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("replaycli.store.threads._cores", lambda: 3)
    monkeypatch.setattr("replaycli.store.chunks.LEAST_COPIED_PER_THREAD", 1)
    rows = pixel_rows(partial(stack, shape=(1, 40, 40)), (9,))
    for once in (False, True):
        buffer = replaycli.open(write_rows(tmp_path / f"{once}.h5", rows, store_once=once))
        for wanted in np.random.default_rng(0).integers(9, size=(4, 5, 2)):
            assert_same_rows(buffer[wanted], {name: values[wanted] for name, values in rows.items()})


def test_a_last_shard_with_more_frames_than_the_first(tmp_path):
    rows = pixel_rows(partial(frame, shape=(84, 84)), lengths=(9, 18))
    write_rows(tmp_path / "shards", rows, shard_size=9, store_once=True)
    with replaycli.open(tmp_path / "shards") as buffer:
        assert len(buffer.shards) == 2
        assert_same_rows(buffer[np.arange(27)], rows)
