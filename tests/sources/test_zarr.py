"""zarr stores. Of those in tests/data/zarr, zarr 3 wrote format3, and Diffusion Policy's ReplayBuffer the others."""

import json
import pickle
import shlex
import shutil
import sys
import tracemalloc
import zipfile
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError, LayoutError
from replaycli.sources.files import zarr_arrays
from replaycli.sources.files.zarr_stores import ZarrFiles
from replaycli.sources.layout import ReadOptions
from replaycli.sources.reader import open_source
from tests.support import assert_same_rows, converted_rows, make_rows, run

zarr = pytest.importorskip("zarr")

STORES = Path(__file__).parents[1] / "data" / "zarr"
ENDS = np.array([7, 8, 19, 24])
IS_LAST = np.isin(np.arange(24), ENDS - 1)
HAS_ZARR_2 = zarr.__version__.startswith("2.")


def counting(shape, dtype="f4", first=0, rows=24):
    """What the frozen stores were given."""
    return ((first + np.arange(rows * int(np.prod(shape)))) % 251).reshape(rows, *shape).astype(dtype)


def following(values):
    return values[np.arange(24) + ~IS_LAST]


def write_array(folder, values, chunks=None, **stated):
    """An uncompressed array in format 2, as its specification has it."""
    values, chunks = np.asarray(values), chunks or np.maximum(np.shape(values), 1).tolist()
    folder.mkdir(parents=True)
    usual = {"zarr_format": 2, "shape": values.shape, "chunks": chunks, "dtype": values.dtype.str, "order": "C"}
    usual |= {"compressor": None, "filters": None, "fill_value": "" if values.dtype.kind == "U" else 0}
    (folder / ".zarray").write_text(json.dumps(usual | stated))
    for place in product(*(range(-(-size // step)) for size, step in zip(values.shape, chunks, strict=True))):
        part = values[tuple(slice(n * step, (n + 1) * step) for n, step in zip(place, chunks, strict=True))]
        padded = np.zeros(chunks, values.dtype)
        padded[tuple(map(slice, part.shape))] = part
        (folder / ".".join(map(str, place))).write_bytes(padded.tobytes())


def write_store(path, ends=ENDS, **arrays):
    arrays = {"state": counting((3,)), "action": counting((2,), first=1)} | arrays
    for key, values in arrays.items():
        if values is not None:
            write_array(path / "data" / key, values, (10, *values.shape[1:]))
    write_array(path / "meta" / "episode_ends", ends)
    (path / ".zgroup").write_text('{"zarr_format": 2}')
    return path


@pytest.fixture
def read(tmp_path):
    return partial(converted_rows, tmp_path)


def expected_rows(observed, **others):
    lengths = np.diff(ENDS, prepend=0)
    rows = {"terminals": np.zeros(24, bool), "timeouts": IS_LAST, "next_known": ~IS_LAST}
    rows["episode_ids"] = np.repeat(np.arange(4), lengths)
    rows["episode_steps"] = np.concatenate([np.arange(n, dtype=np.int32) for n in lengths])
    for key, values in observed.items():
        rows |= {f"observations/{key}".rstrip("/"): values, f"next_observations/{key}".rstrip("/"): following(values)}
    return rows | others


PUSH = {"img": counting((16, 16, 3), first=1), "state": counting((5,), first=2), "keypoint": counting((9, 2), first=3)}


@pytest.mark.parametrize("is_zipped", [True, False])
def test_the_rows_are_those_that_went_in(tmp_path, read, is_zipped):
    shutil.unpack_archive(STORES / "pusht.zarr.zip", tmp_path / "pusht.zarr")
    rows, result = read(STORES / "pusht.zarr.zip" if is_zipped else tmp_path / "pusht.zarr")
    assert_same_rows(rows, expected_rows(PUSH, actions=counting((2,), first=4)))
    assert [(one.target, one.reason) for one in result.mapping if one.guessed] == [
        ("observations", "from img, keypoint, state")
    ]
    assert not result.warnings
    assert any("no rewards" in note for note in result.notes)


def test_every_row_can_be_drawn_for_imitation(read):
    with replaycli.open(read(STORES / "pusht.zarr.zip")[1].written.path) as buffer:
        batch = replaycli.UniformSampler(buffer, fields=["observations", "actions"], seed=0).sample(1000)
    assert set(batch["indices"]) == set(range(24))


@pytest.mark.parametrize("inner", [None, "", "session"])
def test_a_store_is_found_beside_its_videos(tmp_path, read, inner):
    shutil.unpack_archive(STORES / "real.zip", tmp_path / "real")
    rows, result = read(STORES / "real.zip" if inner is None else tmp_path / "real" / inner)
    observed = {"robot_eef_pose": counting((6,), "f8", 1), "robot_joint": counting((6,), "f8", 2)}
    others = {"actions": counting((6,), "f8", 3), "timestamp": counting((), "f8", 4), "stage": counting((), "i8", 5)}
    assert_same_rows(rows, expected_rows(observed, **others))
    assert [warning.rpartition(": ")[2] for warning in result.warnings] == ["videos" if inner else "session/videos"]
    with replaycli.open(result.written.path) as buffer:
        assert buffer.metadata.values["source/meta/seeds"].tolist() == [3, 1, 4, 1]
        assert buffer.card["fps"] == 10


def test_format_3_with_shards_groups_and_text(read):
    if HAS_ZARR_2:
        with pytest.raises(InputError, match="pip install 'zarr>=3'"):
            read(STORES / "format3.zarr.zip")
        return
    rows, result = read(STORES / "format3.zarr.zip")
    won = np.arange(24) == 18
    others = {"actions": counting((2,), first=3), "rewards": won.astype("f4"), "task": np.repeat([0, 1], [8, 16])}
    others |= {"task": others["task"].astype(rows["task"].dtype), "terminals": won, "timeouts": IS_LAST & ~won}
    observed = {"wrist": counting((16, 16, 3), "u1", 1), "joints": counting((4,), first=2)}
    assert_same_rows(rows, expected_rows(observed, **others))
    assert result.fields["task"].labels == ("lift", "place")
    assert "data/reward lacks chunks" in result.warnings[0]
    with replaycli.open(result.written.path) as buffer:
        assert buffer.card["env_id"] == "Lift-v0"
        assert buffer.metadata.values["source/array_attributes/data_obs_joints/unit"] == "rad"
    assert not read(STORES / "format3.zarr.zip", pin=["blank_chunks=yes"])[1].warnings


def test_umi_is_read_by_the_map_that_its_refusal_gives(read):
    pytest.importorskip("imagecodecs")
    with pytest.raises(LayoutError, match="no key holds actions") as refusal:
        read(STORES / "umi.zarr.zip")
    rows, _ = read(STORES / "umi.zarr.zip", map=shlex.split(str(refusal.value).rpartition("--map")[2])[0])
    observed = {"camera0_rgb": counting((16, 16, 3), "u1", 1), "camera1_rgb": counting((16, 16, 3), "u1", 2)}
    poses = {"robot0_eef_pos": counting((3,), first=3), "robot0_eef_rot_axis_angle": counting((3,), first=4)}
    poses["robot0_gripper_width"] = counting((1,), first=5)
    assert_same_rows(rows, expected_rows(observed | poses, actions=np.hstack(list(poses.values()))))


@pytest.mark.parametrize(
    ("library", "advice"), [("imagecodecs.numcodecs", "pip install imagecodecs"), ("zarr", r"replaycli\[formats\]")]
)
def test_a_missing_library_is_named(monkeypatch, read, library, advice):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=advice):
        read(STORES / "umi.zarr.zip")


def test_map_overrules_the_guess_and_a_saved_layout_repeats_it(tmp_path, read):
    source, layout = STORES / "pusht.zarr.zip", tmp_path / "layout.txt"
    with pytest.raises(LayoutError, match=r"--map 'obs=img\+keypoint\+state'"):
        read(source, no_guess=True)
    actions = counting((2,), first=4)
    cases = {
        None: expected_rows(PUSH, actions=actions),
        "obs=state,_=img": expected_rows({"": PUSH["state"]}, actions=actions, keypoint=PUSH["keypoint"]),
        "obs=img+state,_=keypoint": expected_rows({key: PUSH[key] for key in ("img", "state")}, actions=actions),
    }
    for text, expected in cases.items():
        assert_same_rows(read(source, map=text, save_layout=layout)[0], expected)
        assert_same_rows(read(source, layout=layout)[0], expected)


def test_other_commands_take_a_store(tmp_path):
    store = write_store(tmp_path / "a.zarr")
    assert json.loads(run("inspect", store, "--json").stdout)["rows"] == 24
    assert "guess: from state" in run("convert", store, "--dry-run").output


def test_names_give_roles_only_to_values_that_fit_them(tmp_path, read):
    later, early = counting((3,), first=9), np.arange(24) >= 16
    arrays = {"next_state": later, "reward": counting((1,)), "mask": counting((2, 2)), "t": counting(()), "done": early}
    rows, result = read(write_store(tmp_path / "a.zarr", **arrays))
    expected = expected_rows({"": counting((3,))}, actions=counting((2,), first=1), rewards=counting(()))
    expected |= {"next_observations": later, "source_mask": arrays["mask"], "t": arrays["t"], "done": early}
    del expected["next_known"]
    assert_same_rows(rows, expected)
    assert any("done would end an episode in 6 rows" in note for note in result.notes)


def test_next_values_that_only_some_observations_have_are_kept(tmp_path, read):
    store = write_store(tmp_path / "a.zarr", next_state=counting((3,), first=9), img=counting((4, 4)))
    rows, _ = read(store, map="obs=img+state")
    np.testing.assert_array_equal(rows["next_state"], counting((3,), first=9))
    write_array(store / "data/next_img", counting((4, 4)))
    np.testing.assert_array_equal(read(store, map="_=next_img")[0]["next_state"], counting((3,), first=9))


def test_a_group_s_members_can_be_named(tmp_path, read):
    observed = {"arm": counting((2,)), "img": counting((4, 4, 3)), "spare": counting((3,))}
    store = write_store(tmp_path / "a.zarr", state=None, **{f"obs/{key}": one for key, one in observed.items()})
    del observed["spare"]
    for text in ("_=obs/spare", "obs=obs/arm+obs/img,_=obs/spare"):
        assert_same_rows(read(store, map=text)[0], expected_rows(observed, actions=counting((2,), first=1)))


def test_actions_under_other_names_are_asked_for(tmp_path, read):
    store = write_store(tmp_path / "a.zarr", action=None, left_action=counting((2,)), right_action=counting((1,)))
    with pytest.raises(LayoutError, match=r"--map action=left_action\+right_action"):
        read(store)


def test_empty_episodes_are_skipped_and_values_for_each_episode_kept(tmp_path, read):
    rows, result = read(write_store(tmp_path / "a.zarr", [0, 7, 8, 8, 19, 24], won=np.arange(6)))
    assert_same_rows(rows, expected_rows({"": counting((3,))}, actions=counting((2,), first=1)))
    assert "skipped 2 episodes with no steps" in result.notes
    with replaycli.open(result.written.path) as buffer:
        assert buffer.metadata.values["source/data/won"].tolist() == list(range(6))


@pytest.mark.parametrize(
    ("ends", "arrays", "cause"),
    [
        ([7, 1, 11, 5], {}, "falls to 1 at episode 1"),
        ([6, 7, 18, 23], {}, "counts 23 rows, but action has 24, state has 24; if"),
        ([7, 30], {}, "counts 30 rows, but action has 24, state has 24$"),
        ([7.5, 24], {}, "not a list of whole numbers"),
        (np.zeros(0, int), {}, "no episodes"),
        (ENDS, {"img": counting((2,), rows=20)}, "img can't be read: it has 20 rows, where .* counts 24"),
    ],
)
def test_lengths_that_disagree_are_refused(tmp_path, read, ends, arrays, cause):
    with pytest.raises(InputError, match=cause):
        read(write_store(tmp_path / "a.zarr", ends, **arrays))


def test_the_rows_of_an_unfinished_episode_can_be_left_out(tmp_path, read):
    store = write_store(tmp_path / "a.zarr", state=counting((3,), rows=29))
    with pytest.raises(InputError, match="--pin written=4"):
        read(store)
    rows, result = read(store, pin=["written=4"])
    assert_same_rows(rows, expected_rows({"": counting((3,))}, actions=counting((2,), first=1)))
    assert any("left out 5" in note for note in result.notes)


@pytest.mark.parametrize(("key", "chunk"), [("state", "1.0"), ("reward", "1"), ("camera/depth", "1.0")])
def test_an_absent_chunk_is_blank_only_if_the_user_says_so(tmp_path, read, key, chunk):
    arrays = {"reward": counting(()), "camera/depth": counting((2,)), "camera/grey": counting((2,))}
    store = write_store(tmp_path / "a.zarr", **arrays)
    (store / "data" / key / chunk).unlink()
    with pytest.raises(InputError, match=rf"(?s)data/{key} can't be read: it lacks chunks, first {chunk}.*_={key}"):
        read(store)
    name = "rewards" if key == "reward" else f"observations/{key}"
    values = read(store, pin=["blank_chunks=yes"])[0][name]
    assert not values[10:20].any()
    assert values[20:].all()
    assert name not in read(store, map=f"_={key}")[0]
    with pytest.raises(InputError, match="lacks chunks"):
        read(store, map=f"obs=action+{key},action=action" if key == "state" else f"obs={key}")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("data/state/0.0", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("data/state/2.0", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("data/state/.zarray", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("data/state/1.0", b"cut short", "data/state/0.0 to 2.0 is damaged|data/state/1.0 to 2.0 is damaged"),
        ("data/state/.zarray", b"{", "not a JSON object"),
        ("data/state/.zarray", b"{}", "zarr can't open it"),
        ("meta/episode_ends/0", None, "episode_ends can't be read: it lacks chunks"),
        ("meta/episode_ends/.zarray", None, "hidden files"),
    ],
)
def test_a_damaged_store_is_refused(tmp_path, read, name, data, cause):
    file = write_store(tmp_path / "a.zarr") / name
    file.write_bytes(data) if data else file.unlink()
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.zarr")
    assert not (tmp_path / "out.h5").exists()


def test_an_array_that_has_lost_its_description_is_named(tmp_path, read):
    store = write_store(tmp_path / "a.zarr", img=counting((2,)))
    (store / "data/img/.zarray").unlink()
    assert read(store)[1].warnings[0].endswith("data/img")


def test_a_chunk_that_goes_while_the_store_is_read_is_not_taken_for_blank(tmp_path):
    store = write_store(tmp_path / "a.zarr")
    with open_source(store, ReadOptions()) as source:
        (store / "data/state/2.0").unlink()
        with pytest.raises(InputError, match="can't read data/state/2"):
            list(source.blocks())


def test_a_small_store_can_t_declare_a_vast_array(tmp_path, read):
    store = write_store(tmp_path / "a.zarr")
    write_array(store / "data/img", counting((2,)), shape=[24, 10**12])
    with pytest.raises(InputError, match="--limit expansion"):
        read(store, pin=["blank_chunks=yes"])


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize(
    "stated",
    [
        {"dtype": "|O", "filters": [{"id": "pickle"}]},
        {"compressor": {"id": "pickle"}},
        {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": [{"name": "numcodecs.pickle"}]}}]},
    ],
)
def test_a_pickle_is_never_decoded(tmp_path, read, stated):
    store = write_store(tmp_path / "a.zarr")
    for folder in ("data/notes", "meta/notes"):
        write_array(store / folder, np.zeros(24), **stated)
        (store / folder / "0").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(InputError, match="codec pickle"):
        read(store)
    assert "meta/notes was not kept" in read(store, map="_=notes")[1].warnings[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zipped", [True, False])
def test_several_stores_ask_which(tmp_path, read, is_zipped):
    write_store(tmp_path / "all/train")
    write_store(tmp_path / "all/val", state=counting((3,), first=7))
    source = Path(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")) if is_zipped else tmp_path / "all"
    with pytest.raises(LayoutError, match=r"(?s)2 stores.*--select train.*--select val"):
        read(source)
    rows, result = read(source, select="val")
    np.testing.assert_array_equal(rows["observations"], counting((3,), first=7))
    assert not result.warnings


def test_a_store_is_never_read_without_its_episodes(tmp_path, read):
    store = write_store(tmp_path / "a.zarr")
    shutil.copy(store / ".zgroup", store / "data")
    with pytest.raises(InputError, match=r"give .*a\.zarr$"):
        read(store / "data")
    (tmp_path / "a/b/c/d").mkdir(parents=True)
    store.rename(tmp_path / "a/b/c/d/a.zarr")
    with pytest.raises(InputError, match=r"a\.zarr is a diffusion-policy dataset"):
        read(tmp_path / "a")


def test_a_folder_may_hold_a_group_for_each_episode(tmp_path, read):
    truth = make_rows()
    for episode in range(4):
        store = tmp_path / "all" / f"episode_{episode}.zarr"
        for name in truth.keys() - {"episode_ids", "episode_steps"}:
            write_array(store / name, truth[name][truth["episode_ids"] == episode])
        (store / ".zgroup").write_text('{"zarr_format": 2}')
    assert_same_rows(read(tmp_path / "all")[0], truth)


@pytest.mark.parametrize("is_zipped", [True, False])
def test_any_other_group_is_detected_as_hdf5_is(tmp_path, read, is_zipped):
    truth, store = make_rows(), tmp_path / "a.zarr"
    for name in truth.keys() - {"episode_ids", "episode_steps"}:
        write_array(store / name, truth[name], (8, *truth[name].shape[1:]))
    (store / ".zgroup").write_text('{"zarr_format": 2}')
    assert_same_rows(read(Path(shutil.make_archive(store, "zip", store)) if is_zipped else store)[0], truth)
    (store / "actions/1.0").unlink()
    with pytest.raises(InputError, match="lacks chunks"):
        read(store)


@pytest.mark.parametrize("chunks", [(1, 8, 8), (5, 8, 8), (16, 3, 5), (40, 8, 8)])
@pytest.mark.parametrize("held_bytes", [100, 10**6])
def test_each_chunk_is_read_once_whatever_its_shape(tmp_path, monkeypatch, read, chunks, held_bytes):
    store, frames = write_store(tmp_path / "a.zarr", state=None), counting((8, 8), ">i2")
    write_array(store / "data/img", frames, chunks)
    counts, read_file = Counter(), ZarrFiles.read
    monkeypatch.setattr(ZarrFiles, "read", lambda files, name: counts.update([name]) or read_file(files, name))
    monkeypatch.setattr(zarr_arrays, "HELD_BYTES", held_bytes)
    monkeypatch.setattr(zarr_arrays, "MOST_AT_ONCE", 2)
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 4)
    assert_same_rows(read(store)[0], expected_rows({"": frames.astype("i2")}, actions=counting((2,), first=1)))
    # The first is also checked beforehand.
    counts["data/img/0.0.0"] -= 1
    assert {count for name, count in counts.items() if name.startswith("data/img/") and name[-1].isdigit()} == {1}


@pytest.mark.campaign
def test_chunks_that_span_all_rows_do_not_fill_memory(tmp_path):
    store = write_store(tmp_path / "a.zarr", [2000], state=None, action=counting((2,), rows=2000))
    write_array(store / "data/img", np.ones((2000, 256, 256), np.uint8), (2000, 32, 64))
    tracemalloc.start()
    try:
        with open_source(store, ReadOptions()) as source:
            assert sum(int(block["observations"].sum()) for block in source.blocks()) == 2000 * 256 * 256
        assert tracemalloc.get_traced_memory()[1] < 2000 * 256 * 256 / 3
    finally:
        tracemalloc.stop()


def test_a_zip_archive_with_large_offsets_and_replaced_files(tmp_path, monkeypatch, read):
    store = write_store(tmp_path / "a.zarr")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 50)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.comment = b"demonstrations"
        archive.writestr("a/data/state/0.0", b"an older chunk")
        archive.writestr("__MACOSX/a/meta/episode_ends/._0", b"litter")
        for file in store.rglob("*"):
            archive.write(file, Path("a") / file.relative_to(store))
    rows, result = read(tmp_path / "a.zip")
    assert_same_rows(rows, expected_rows({"": counting((3,))}, actions=counting((2,), first=1)))
    assert not result.warnings
    data = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(counting((3,))[10:20].tobytes(), bytes(120)))
    with pytest.raises(InputError, match="fails the zip archive's checksum"):
        read(tmp_path / "a.zip")


@pytest.mark.skipif(HAS_ZARR_2, reason="shards came with format 3")
@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_large_shards(tmp_path, read, method):
    store, frames = write_store(tmp_path / "a.zarr", state=None), counting((128, 128))
    zarr.create_array(store / "data/img", data=frames, chunks=(2, 128, 128), shards=(20, 128, 128), compressors=None)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method or zipfile.ZIP_STORED) as archive:
        for file in store.rglob("*"):
            archive.write(file, file.relative_to(store))
    np.testing.assert_array_equal(read(store if method is None else tmp_path / "a.zip")[0]["observations"], frames)
    shard = store / "data/img/c/0/0/0"
    shard.write_bytes(shard.read_bytes()[:-1000])
    with pytest.raises(InputError, match="is damaged"):
        read(store)
