"""LeRobot's datasets, as the library wrote them and as partial downloads and other writers leave them."""

import io
import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image

import replaycli
from replaycli.errors import InputError
from replaycli.sources.lerobot_keys import usual_roles
from tests.robots import (
    JOINTS,
    LENGTHS,
    TASKS,
    action_of,
    depth_of,
    numbers_in,
    picture_of,
    state_of,
    write_packed,
    write_table,
)
from tests.support import DATA, assert_same_rows, converted_rows, run

pytest.importorskip("av")
parquet = pytest.importorskip("pyarrow.parquet")

ROWS = list(range(sum(LENGTHS)))
LAST = np.isin(ROWS, np.cumsum(LENGTHS) - 1)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
TOP = "observations/images/top"
VIDEO = "videos/chunk-000/observation.images.top/episode_00000{}.mp4"
TABLE = "data/chunk-000/episode_00000{}.parquet"


def copy_of(name, folder, **info):
    path = shutil.copytree(DATA / "lerobot" / name, folder / name) / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | info))
    return folder / name


@pytest.fixture
def convert(tmp_path):
    return partial(converted_rows, tmp_path)


@pytest.mark.parametrize(("version", "group_bytes"), [("v2.1", 1 << 20), ("v3.0", 1 << 20), ("v3.0", 0)])
def test_every_value_that_the_library_wrote(convert, monkeypatch, version, group_bytes):
    monkeypatch.setattr("replaycli.sources.datasets.lerobot.pictures.MOST_GROUP_BYTES", group_bytes)
    rows, result = convert(DATA / "lerobot" / version)
    following = np.where(LAST, ROWS, np.add(ROWS, 1)).tolist()
    assert numbers_in(rows[TOP]) == ROWS and numbers_in(rows[f"next_{TOP}"]) == following
    assert np.abs(rows[TOP][:, -1].astype(int) - picture_of(0)[-1]).max() < 12
    expected = {
        "observations/state": np.stack(list(map(state_of, ROWS))),
        "next_observations/state": np.stack(list(map(state_of, following))),
        "observations/images/wrist": np.stack([picture_of(100 + row) for row in ROWS]),
        "actions": np.stack(list(map(action_of, ROWS))),
        "rewards": np.float32(ROWS) / 2,
        "contacts": np.add.outer(ROWS, range(4)).astype(np.int32).reshape(-1, 2, 2),
        "next.success": np.equal(ROWS, LENGTHS[0] - 1),
        "terminals": LAST,
        "timeouts": np.zeros(len(ROWS), bool),
        "next_known": ~LAST,
        "episode_ids": np.repeat(range(3), LENGTHS),
        "index": np.array(ROWS),
    }
    assert_same_rows({name: rows[name] for name in expected}, expected)
    assert [result.fields["task"].labels[code] for code in rows["task"]] == np.repeat(TASKS, LENGTHS).tolist()
    assert result.fields["operator"].labels == ("007",)
    assert result.fields["next_observations/state"].names == JOINTS
    assert result.fields["actions"].names == ("lift", "grip")
    with replaycli.open(result.written.path) as buffer:
        assert buffer.card == {"fps": 30}
        assert buffer.metadata.values["source/robot_type"] == "arm"
        assert json.loads(buffer.metadata.values["source/files/info.json"])["codebase_version"] == version


def test_depths_are_millimetres(convert):
    rows, _ = convert(DATA / "lerobot/depth")
    truth = np.stack(list(map(depth_of, range(3))))
    np.testing.assert_array_equal(rows["observations/depth/image"], truth)
    # Half a level, at the greatest of these depths.
    np.testing.assert_allclose(rows["observations/depth/video"], truth, atol=0.9)


def test_imitation_draws_every_row(convert):
    _, result = convert(DATA / "lerobot/v3.0")
    with replaycli.open(result.written.path) as buffer:
        sampler = replaycli.UniformSampler(buffer, fields=["observations", "actions"], seed=0)
        batch = sampler.sample(400)
    assert sorted({*batch["indices"].tolist()}) == ROWS
    assert numbers_in(batch[TOP]) == batch["indices"].tolist()


def test_done_alone_is_a_terminal_unless_it_lies_within_episodes(convert, tmp_path):
    _, result = convert(DATA / "lerobot/v3.0")
    assert any("--map timeout=next.done" in note for note in result.notes)
    rows, _ = convert(DATA / "lerobot/v3.0", map="timeout=next.done")
    assert rows["timeouts"].tolist() == LAST.tolist() and not rows["terminals"].any()
    write_packed(tmp_path / "arm", [[0, 1, 2]], columns={"next.done": [False, True, True]})
    rows, result = convert(tmp_path / "arm")
    assert (rows["next.done"].sum(), rows["terminals"].sum(), rows["timeouts"].tolist()) == (2, 0, [0, 0, 1])
    assert any("where the source goes on" in note for note in result.notes)


def test_truncated_tells_the_ends_apart(convert, tmp_path):
    flags = {"next.done": [False, True, False, True], "next.truncated": [False, False, False, True]}
    write_packed(tmp_path / "arm", [[0, 1], [0, 1]], columns=flags)
    rows, result = convert(tmp_path / "arm")
    assert (np.flatnonzero(rows["terminals"]).tolist(), np.flatnonzero(rows["timeouts"]).tolist()) == ([1], [3])
    assert "rewards" not in rows and any("has no rewards" in note for note in result.notes)


def test_missing_frames_leave_a_gap_unless_rows_are_assumed_to_follow(convert, tmp_path):
    write_packed(tmp_path / "arm", [[0, 1, 2, 5, 6]])
    assert convert(tmp_path / "arm")[0]["next_known"].tolist() == [True, True, False, True, False]
    assert convert(tmp_path / "arm", assume_ordered=True)[0]["episode_steps"].tolist() == [0, 1, 2, 3, 4]


def test_keys_of_other_writers(convert, tmp_path):
    own = {
        "observation.state": None,
        "action": None,
        "state": [1.0, 2.0],
        "action.arm": [3.0, 4.0],
        "action.hand": [5, 6],
    }
    write_packed(tmp_path / "arm", [[0, 1]], columns=own)
    rows, result = convert(tmp_path / "arm")
    assert (rows["observations/state"].tolist(), rows["actions/hand"].tolist()) == ([[1.0], [2.0]], [5, 6])
    assert [one.target for one in result.mapping if one.guessed] == ["observations"]
    with pytest.raises(InputError, match="--no-guess"):
        convert(tmp_path / "arm", no_guess=True)


def test_no_key_becomes_the_group_of_another():
    roles = usual_roles(["observation.image", "observation.image.left", "observation.arm.a/b"])
    assert list(roles.values()) == ["observations/image", "observations/image.left", "observations/arm/a_b"]


def test_jpeg_files_keep_their_bytes(convert, tmp_path):
    files = [io.BytesIO() for _ in range(3)]
    for seed, file in enumerate(files):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(file, "JPEG")
    cells = [{"bytes": file.getvalue(), "path": None} for file in files[:2]] + [{"bytes": None, "path": "2.jpg"}]
    write_packed(tmp_path / "arm", [[0, 1, 2]], columns={"observation.image": cells})
    (tmp_path / "arm/2.jpg").write_bytes(files[2].getvalue())
    rows, result = convert(tmp_path / "arm", compression="jpeg")
    np.testing.assert_array_equal(rows["observations/image"], [np.asarray(Image.open(file)) for file in files])
    assert all(file.getvalue() in result.written.path.read_bytes() for file in files)


@pytest.mark.parametrize("text", [None, POINTER])
def test_a_camera_that_is_absent_is_named(convert, tmp_path, text):
    folder = copy_of("v3.0", tmp_path)
    (video,) = folder.rglob("*.mp4")
    video.write_text(text) if text else video.unlink()
    rows, result = convert(folder)
    assert TOP not in rows and len(rows["observations/images/wrist"]) == len(ROWS)
    assert "file-000.mp4 is " + ("a Git LFS pointer" if text else "missing") in result.warnings[0]


@pytest.mark.parametrize("episode", [0, 1, 2])
def test_a_camera_that_some_episodes_lack_is_flagged(convert, tmp_path, episode):
    (folder := copy_of("v2.1", tmp_path)).joinpath(VIDEO.format(episode)).unlink()
    rows, result = convert(folder)
    known = rows["episode_ids"] != episode
    assert rows["observations_images_top_known"].tolist() == known.tolist()
    assert numbers_in(rows[TOP][known]) == np.flatnonzero(known).tolist() and not rows[TOP][~known].any()
    assert VIDEO.format(episode) in result.warnings[0]


@pytest.mark.parametrize("chunk", ["episode_chunk", "chunk_index", "episode_index"])
def test_a_video_is_found_in_another_chunk(convert, tmp_path, chunk):
    template = "videos/chunk-{" + chunk + ":03d}/{video_key}/episode_{episode_index:06d}.mp4"
    assert numbers_in(convert(copy_of("v2.1", tmp_path, chunks_size=1, video_path=template))[0][TOP]) == ROWS


@pytest.mark.parametrize("text", [None, POINTER])
def test_episodes_that_are_absent_are_named(convert, tmp_path, text):
    table = (folder := copy_of("v2.1", tmp_path)) / TABLE.format(1)
    table.write_text(text) if text else table.unlink()
    rows, result = convert(folder)
    assert numbers_in(rows[TOP]) == rows["index"].tolist() == [*ROWS[:5], *ROWS[12:]]
    assert "1 listed episode, first for episode 1" in result.warnings[0] and ("LFS" in result.warnings[0]) == bool(text)


def test_a_table_of_something_else_is_left_out(convert, tmp_path):
    write_table((folder := copy_of("v2.1", tmp_path)) / TABLE.format(7), {"t": [0.0], "joint": [1.0]})
    rows, result = convert(folder)
    assert len(rows["actions"]) == len(ROWS) and TABLE.format(7) in result.warnings[0]


def test_rows_outrank_the_meta(convert, tmp_path):
    (folder := copy_of("v2.1", tmp_path)).joinpath("meta/episodes.jsonl").write_text(
        '{"episode_index": 0, "length": 9}'
    )
    (folder / "meta/tasks.jsonl").unlink()
    rows, result = convert(folder)
    assert numbers_in(rows[TOP]) == ROWS
    assert "5 rows where meta/ states 9, in episode 0" in result.warnings[0]
    assert "task was not kept" in result.warnings[1] and "task_index" in rows


def test_a_file_that_is_named_for_another_episode_has_no_sure_video(convert, tmp_path):
    table = (folder := copy_of("v2.1", tmp_path)) / TABLE.format(2)
    write_table(table, parquet.read_table(table).to_pydict() | {"episode_index": [1] * LENGTHS[2]})
    with pytest.raises(
        InputError, match=r"episode_000002.parquet has rows whose episode_index is 1.*--map=-=observation.images.top"
    ):
        convert(folder)
    rows, _ = convert(folder, map="-=observation.images.top")
    assert np.bincount(rows["episode_ids"]).tolist() == list(LENGTHS)


def test_an_episode_that_comes_twice_is_refused(convert, tmp_path):
    folder = copy_of("v3.0", tmp_path)
    shutil.copy(folder / "data/chunk-000/file-000.parquet", folder / "data/chunk-000/file-001.parquet")
    with pytest.raises(InputError, match=r"episode 0 has rows in .*file-000.*file-001"):
        convert(folder)


@pytest.mark.parametrize("name", [TABLE.format(1), VIDEO.format(1), "meta/info.json", "meta/episodes.jsonl"])
def test_a_damaged_file_is_named(convert, tmp_path, name):
    file = (folder := copy_of("v2.1", tmp_path)) / name
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match=name):
        convert(folder)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"data_path": "../v2.1/data/chunk-000/episode_{episode_index:06d}.parquet"}, "outside its folder"),
        ({"video_path": "/{video_key}.mp4"}, "outside its folder"),
        ({"features": {"..": {"dtype": "video"}}}, "outside its folder"),
        ({"video_path": "{camera}.mp4"}, "does not fill"),
        ({"video_path": None}, "has no video_path"),
        ({"codebase_version": "v1.6"}, "format 1.6"),
        ({"storage_format": "lance"}, "stored as lance"),
        ({"fps": 0}, "fps takes a number above 0"),
        ({"data_path": "rows/{episode_index}.parquet"}, "no file fits"),
    ],
)
def test_info_that_is_refused(convert, tmp_path, info, message):
    with pytest.raises(InputError, match=message):
        convert(copy_of("v2.1", tmp_path, **info))


def test_the_usual_storage_may_be_named(convert, tmp_path):
    assert len(convert(copy_of("v2.1", tmp_path, storage_format="lerobot"))[0]["actions"]) == sum(LENGTHS)


@pytest.mark.parametrize("library", ["av", "pyarrow"])
def test_a_missing_library_is_named(convert, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf"need {library}; install it with: pip install 'replaycli\[formats\]'"):
        convert(DATA / "lerobot/v3.0")


@pytest.mark.parametrize("part", ["data", "meta", "meta/info.json"])
def test_a_part_leads_to_the_whole(convert, part):
    with pytest.raises(InputError, match=r"name the whole folder, \S*v2\.1(,|$)"):
        convert(DATA / "lerobot/v2.1" / part)


def test_a_folder_of_datasets_asks_which(convert, tmp_path):
    copy_of("v2.1", tmp_path / "all"), copy_of("depth", tmp_path / "all")
    with pytest.raises(InputError, match=r"--select depth"):
        convert(tmp_path / "all")
    assert convert(tmp_path / "all", select="depth")[1].rows == 3


def test_a_saved_layout_reads_alike(convert, tmp_path):
    first, _ = convert(DATA / "lerobot/v3.0", map="obs=observation.state", save_layout=tmp_path / "layout")
    assert first["observations"].shape == (len(ROWS), 3) and numbers_in(first["observation.images.top"]) == ROWS
    assert_same_rows(convert(DATA / "lerobot/v3.0", layout=tmp_path / "layout")[0], first)


def test_commands_take_the_folder():
    assert run("convert", DATA / "lerobot/v3.0", "--dry-run").exit_code == 0
    assert json.loads(run("inspect", DATA / "lerobot/v3.0", "--json").stdout)["rows"] == len(ROWS)
    assert "stack the cups" in run("inspect", DATA / "lerobot/v2.1").stdout


def test_files_that_are_not_read_are_named(convert, tmp_path):
    strays = ["data/extra.parquet", "sound/0.wav", "videos/chunk-000/thermal/episode_000000.mp4"]
    for name in (*strays, "README.md"):
        (file := tmp_path / "v2.1" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("An arm.")
    _, result = convert(shutil.copytree(DATA / "lerobot/v2.1", tmp_path / "v2.1", dirs_exist_ok=True))
    assert any(note.endswith(": " + ", ".join(strays)) for note in result.notes)
    with replaycli.open(result.written.path) as buffer:
        assert buffer.metadata.values["source/files/README.md"] == "An arm."


def test_the_keys_of_other_formats_keep_their_roles(convert, tmp_path):
    columns = {"reward": [0, np.nan, 1], "is_terminal": [False, False, True]}
    columns["next.observation.state"] = [state_of(row + 1) for row in range(3)]
    write_packed(tmp_path / "arm", [[0, 1, 2]], columns=columns)
    rows, result = convert(tmp_path / "arm")
    assert rows["terminals"][2] and rows["rewards"][2] == 1 and "next_known" not in rows
    assert np.array_equal(rows["next_observations"][2], state_of(3)) and "NaN or infinity" in result.warnings[0]


def test_a_conversion_inside_the_folder_does_not_hide_it(tmp_path):
    write_packed(tmp_path / "arm", [[0, 1, 2]])
    replaycli.subsample(tmp_path / "arm", tmp_path / "arm" / "small.h5", size=1)
    assert replaycli.convert(tmp_path / "arm", tmp_path / "again.h5").rows == 3
