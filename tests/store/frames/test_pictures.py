"""`--compression jpeg` and `convert --resize`."""

import os
import re
import shutil
from functools import partial

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.images import JPEG_MAGIC, PNG_MAGIC
from replaycli.store.metadata import Metadata
from tests.pixels import cameras, frame, photo, pixel_rows
from tests.support import assert_same_rows, run, write_rows

ROWS = pixel_rows(cameras, (8, 12))
SHAPES = {
    "channels last": photo,
    "channels first": lambda *place: photo(*place).transpose(2, 0, 1),
    "grey": lambda *place: photo(*place)[..., 0],
    "a stack": lambda episode, step: np.stack([photo(episode, step + age)[..., 0] for age in range(4)]),
    "a stack last": lambda episode, step: np.concatenate([photo(episode, step + age) for age in range(2)], -1),
    "four channels": lambda *place: photo(*place)[..., [0, 1, 2, 0]],
}


def files_in(path, name="observations/top"):
    with h5py.File(path) as file:
        return [data.tobytes() for data in file[name]["frames"]]


@pytest.fixture
def plain(tmp_path):
    return write_rows(tmp_path / "plain.h5", ROWS)


@pytest.fixture
def jpeg(tmp_path):
    return write_rows(tmp_path / "jpeg.h5", ROWS, compression="jpeg")


@pytest.mark.parametrize("shape", SHAPES)
def test_pictures_come_back_close(tmp_path, shape):
    rows = pixel_rows(SHAPES[shape], (8, 12))
    buffer = replaycli.open(path := write_rows(tmp_path / "a.h5", rows, compression="jpeg"))
    assert 0 < np.abs(buffer[:]["observations"] - rows["observations"].astype(int)).mean() < 4
    assert_same_rows(buffer[np.arange(20)], buffer[:])
    assert {data[:3] for data in files_in(path, "observations")} == {JPEG_MAGIC}
    assert write_rows(tmp_path / "b.h5", buffer[:]) and replaycli.open(tmp_path / "b.h5").checksum == buffer.checksum


def test_it_says_that_it_is_lossy_and_changes_only_pictures(tmp_path, plain):
    result = run("convert", plain, "--compression", "jpeg", "-o", output := tmp_path / "a.h5")
    assert "lossy: observations/top" in result.stderr and "depth" not in result.stderr
    buffer = replaycli.open(output)
    assert (buffer.compression, buffer.store_once) == ("jpeg", True)
    changed = [name for name, values in buffer[:].items() if not np.array_equal(values, ROWS[name])]
    assert {name.partition("/")[2] for name in changed} == {"top", "wrist"}


def test_a_mask_is_kept_exactly(tmp_path):
    rows = pixel_rows(lambda *place: frame(*place) % 7, (5,))
    assert_same_rows(replaycli.open(write_rows(tmp_path / "a.h5", rows, compression="jpeg"))[:], rows)


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_edits_keep_the_bytes(tmp_path, jpeg, compression):
    kept = replaycli.filter(jpeg, where="episode_ids == 1", compression=compression).path
    assert files_in(kept) == files_in(jpeg)[9:]
    assert_same_rows(replaycli.open(kept)[:], replaycli.open(jpeg)[8:])


def test_an_edit_loses_nothing_more_unless_it_is_asked_to(tmp_path, jpeg):
    noise = partial(replaycli.noise, jpeg, std=5, seed=0)
    inherited, exact = noise(tmp_path / "a.h5"), noise(tmp_path / "b.h5", store_once=False)
    assert inherited.checksum == exact.checksum != noise(tmp_path / "c.h5", compression="jpeg").checksum
    assert PNG_MAGIC in {data[:4] for data in files_in(inherited.path)}


def test_shards_of_jpeg(tmp_path, jpeg):
    shards = replaycli.convert(jpeg, tmp_path / "shards", shard_size=5).written
    assert shards.checksum == replaycli.open(jpeg).checksum
    assert_same_rows(replaycli.open(shards.path)[[19, 0]], replaycli.open(jpeg)[[19, 0]])


def test_a_damaged_picture_is_named(jpeg):
    with h5py.File(jpeg, "r+") as file:
        file["observations/top/frames"][2] = file["observations/top/frames"][2][:700]
    with pytest.raises(replaycli.InputError, match="observations/top/frames is damaged at number 2"):
        replaycli.open(jpeg)[2]


@pytest.mark.skipif(os.name != "posix", reason="elsewhere h5py reads the heaps")
@pytest.mark.parametrize("start", [JPEG_MAGIC, b'[{"fields"'])
def test_zeros_in_a_heap_are_damage_and_no_endless_loop(jpeg, start):
    data = bytearray(jpeg.read_bytes())
    for place in [match.start() for match in re.finditer(re.escape(start), data)][-2:]:
        data[place - 16 : place] = bytes(16)
    jpeg.write_bytes(data)
    with pytest.raises(replaycli.InputError, match=r"damaged .* the heap at byte"):
        replaycli.open(jpeg)[:]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--compression jpeg", "needs uint8 pictures"),
        ("--compression jpeg --no-store-once", "leave out --no-store-once"),
        ("--resize 32x32", "needs pictures"),
        ("--resize 32", "such as 96x128"),
        ("--resize 0x9", "such as 96x128"),
    ],
)
def test_mistakes(tmp_path, flags, words):
    source = write_rows(tmp_path / "a.h5", pixel_rows(lambda *place: frame(*place, (8, 40)), (3,)))
    result = run("convert", source, *flags.split(), "-o", tmp_path / "b.h5")
    assert result.exit_code == 2 and words in result.stderr and not (tmp_path / "b.h5").exists()


@pytest.mark.parametrize("shape", SHAPES)
def test_resize_averages_each_picture(tmp_path, shape):
    rows = pixel_rows(SHAPES[shape], (3, 4))
    found = replaycli.open(replaycli.convert(write_rows(tmp_path / "a.h5", rows), resize="24x16").written.path)[:]
    for name in ("observations", "next_observations"):
        axis, own = rows[name].shape.index(48), rows[name].shape
        means = rows[name].reshape(*own[:axis], 24, 2, 16, 4, *own[axis + 2 :]).mean((axis + 1, axis + 3))
        assert found[name].shape == means.shape and np.abs(found[name] - means).mean() < 2
    np.testing.assert_array_equal(found["observations"][1], found["next_observations"][0])


def test_resize_takes_depth_and_ids_along_and_nothing_else(tmp_path):
    ids = np.broadcast_to(np.arange(64) // 8 * 1000, (20, 48, 64))
    rows = ROWS | {"ids": ids, "matrix": np.zeros((20, 30, 30))}
    source = write_rows(tmp_path / "a.h5", rows, metadata=Metadata(card={"observation_space": {"type": "Dict"}}))
    buffer = replaycli.open(replaycli.convert(source, resize=(12, 20)).written.path)
    shapes = {name: field.shape for name, field in buffer.fields.items() if field.shape and "next" not in name}
    assert shapes.pop("observations/top") == shapes.pop("observations/wrist") == (12, 20, 3)
    assert (shapes["observations/depth"], shapes["ids"], shapes["matrix"]) == ((12, 20), (12, 20), (30, 30))
    assert set(np.unique(buffer[:]["ids"])) == set(range(0, 8000, 1000)) and not buffer.card


def test_masks_depths_and_actions_are_never_blurred(tmp_path):
    grey = ROWS["observations/top"][..., 0]
    rows = ROWS | {"actions": grey, "depth_bytes": grey, "segmentation": grey // 64 * 50}
    source = write_rows(tmp_path / "a.h5", rows, compression="jpeg")
    exact = {name: rows[name] for name in ("actions", "depth_bytes", "segmentation")}
    assert_same_rows(replaycli.open(source).read(fields=exact), exact)
    small = replaycli.open(replaycli.convert(source, resize="20x20").written.path)[:]
    assert {*np.unique(small["segmentation"])} <= {0, 50, 100, 150} and small["actions"].shape == grey.shape


def test_three_noisy_grey_frames_are_not_taken_for_colours(tmp_path):
    def observe(episode, step):
        stack = np.stack([np.roll(photo(0, 0)[..., 0], 5 * (step + age), 1) for age in range(3)])
        return stack + frame(episode, step, stack.shape) % 2

    path = write_rows(tmp_path / "a.h5", pixel_rows(observe, (6,)), compression="jpeg")
    assert len(files_in(path, "observations")) == 3 * 7


def test_asking_again_makes_a_jpeg_of_what_became_png(tmp_path, jpeg):
    with pytest.warns(UserWarning, match="several times its room"):
        replaycli.open(jpeg, "a").suspend()
    replaycli.open(jpeg, "a").close()
    noised = replaycli.noise(jpeg, std=5, seed=0).path
    assert {data[:3] for data in files_in(replaycli.convert(noised, compression="jpeg").written.path)} == {JPEG_MAGIC}


@pytest.mark.parametrize(
    ("shape", "scaled"), [((19, 19, 48), (8, 9, 48)), ((4, 30, 20), (4, 8, 9)), ((30, 20), (8, 9))]
)
def test_resize_finds_the_sides(tmp_path, shape, scaled):
    rows = pixel_rows(lambda *place: frame(*place, shape), (3,)) | {"tokens": np.zeros((3, 4, 21, 64))}
    fields = replaycli.convert(write_rows(tmp_path / "a.h5", rows), resize="8x9").fields
    assert (fields["observations"].shape, fields["tokens"].shape) == (scaled, (4, 21, 64))


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_repair_saves_the_frames_of_a_file_that_breaks_the_format(tmp_path, compression):
    path = write_rows(tmp_path / "a.h5", ROWS, store_once=True, compression=compression)
    expected = replaycli.open(path).read(fields=["observations", "next_observations"])
    with h5py.File(broken := shutil.copy(path, tmp_path / "b.h5"), "r+") as file:
        file["stray"] = np.zeros(3)
    assert_same_rows(replaycli.open(replaycli.repair(broken).path).read(fields=expected), expected)
