"""LeRobot exports, read with plain pyarrow and PyAV, and converted back."""

import json
import sys

import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError, OutputError, UsageError
from tests.robots import LENGTHS, TASKS, numbers_in, picture_of
from tests.support import DATA, assert_same_rows, make_rows, run, write_rows

av = pytest.importorskip("av")
parquet = pytest.importorskip("pyarrow.parquet")


def rows_of(path):
    with replaycli.open(path) as buffer:
        return buffer.read(0, len(buffer))


def back(folder):
    return replaycli.convert(folder, folder.parent / "back.h5").written


def without_finals(rows):
    """As they come back: each last row's next observation is a placeholder."""
    last, rows = rows["terminals"] | rows["timeouts"], dict(rows)
    for name in [name for name in rows if name.startswith("observations")]:
        rows[f"next_{name}"] = np.where(last, rows[name].T, rows[f"next_{name}"].T).T
    return rows | {"next_known": ~last}


def with_camera(rows, pictures):
    states = {f"{name}/state": rows.pop(name) for name in ("observations", "next_observations")}
    return rows | states | {"observations/eye": pictures, "next_observations/eye": np.roll(pictures, -1, axis=0)}


def test_what_came_from_lerobot_comes_back(tmp_path):
    source = replaycli.convert(DATA / "lerobot/v3.0", tmp_path / "arm.h5").written
    result = replaycli.export(source.path, to="lerobot", lossless=True)
    assert not result.warnings and result.path == tmp_path / "arm-lerobot"
    returned = back(result.path)
    assert_same_rows(rows_of(returned.path), rows_of(source.path))
    for name, field in source.fields.items():
        assert (returned.fields[name].labels, returned.fields[name].names) == (field.labels, field.names)
    info = json.loads((result.path / "meta/info.json").read_text())
    assert (info["fps"], info["robot_type"], info["total_episodes"]) == (30, "arm", 3)
    episodes = parquet.read_table(result.path / "meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert (episodes["length"], episodes["tasks"]) == (list(LENGTHS), [[task] for task in TASKS])


def test_other_fields_come_back(tmp_path):
    rows = make_rows()
    count = len(rows["rewards"])
    rows["timeouts"][6] = True
    rows |= {
        "infos/grid": np.arange(count * 6, dtype=np.int16).reshape(-1, 2, 3),
        "infos.grid": np.ones((count, 1), np.float16),
        "index": np.arange(count)[::-1],
        "next.done": np.arange(count) % 3 == 0,
        "dones": np.arange(count) % 2 == 0,
        "observation.noise": np.arange(count) / 7,
        "priorities": np.ones(count),
    }
    result = replaycli.export(write_rows(tmp_path / "walk.h5", rows), to="lerobot", fps=12.5)
    assert len(result.warnings) == 1 and "final observation, so that of 4 episodes" in result.warnings[0]
    assert "index is written as source_index, since LeRobot gives index a meaning" in result.notes
    assert_same_rows(rows_of(back(result.path).path), without_finals(rows))


def test_columns_and_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 4)
    folder = replaycli.export(write_rows(tmp_path / "walk.h5", rows := make_rows()), to="lerobot", fps=10).path
    table = parquet.read_table(folder / "data/chunk-000/file-000.parquet").to_pydict()
    assert table["frame_index"] == rows["episode_steps"].tolist()
    assert table["episode_index"] == rows["episode_ids"].tolist()
    assert table["timestamp"] == np.float32(rows["episode_steps"] / 10).tolist()
    assert table["next.done"] == (rows["terminals"] | rows["timeouts"]).tolist()
    stats, actions = json.loads((folder / "meta/stats.json").read_text())["action"], rows["actions"]
    expected = {"mean": actions.mean(0), "std": actions.std(0), "min": actions.min(0), "q50": np.median(actions, 0)}
    for key, values in (expected | {"count": [len(actions)]}).items():
        np.testing.assert_allclose(stats[key], values, atol=1e-6)


@pytest.mark.parametrize("is_first", [False, True])
def test_videos_are_divided_among_files(tmp_path, monkeypatch, is_first):
    monkeypatch.setattr("replaycli.sinks.lerobot.files.MOST_VIDEO_SECONDS", 1)
    pictures = np.stack(list(map(picture_of, range(33))))
    rows = with_camera(make_rows(), np.moveaxis(pictures, 3, 1) if is_first else pictures)
    result = replaycli.export(write_rows(tmp_path / "walk.h5", rows), to="lerobot", fps=10)
    assert any("which is lossy" in note for note in result.notes)
    with av.open(str(result.path / "videos/observation.eye/chunk-000/file-001.mp4")) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()])
    assert numbers_in(frames) == list(range(19, 33))
    returned = rows_of(back(result.path).path)["observations/eye"]
    assert numbers_in(np.moveaxis(returned, 1, 3) if is_first else returned) == list(range(33))
    stats = json.loads((result.path / "meta/stats.json").read_text())["observation.eye"]
    np.testing.assert_allclose(stats["mean"], pictures.mean((0, 1, 2)).reshape(3, 1, 1) / 255, atol=0.03)


@pytest.mark.parametrize("shape", [(17, 20, 3), (3, 17, 20), (16, 16), (1, 16, 16), (16, 16, 1), (4, 16, 16)])
def test_frames_that_no_video_holds_are_exact(tmp_path, shape):
    rows = with_camera(make_rows(), np.random.default_rng(0).integers(256, size=(33, *shape), dtype=np.uint8))
    folder = replaycli.export(write_rows(tmp_path / "walk.h5", rows), to="lerobot", fps=10).path
    assert_same_rows(rows_of(back(folder).path), without_finals(rows))


def test_without_av_cameras_are_pictures(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    rows = with_camera(make_rows(), np.stack(list(map(picture_of, range(33)))))
    result = replaycli.export(write_rows(tmp_path / "walk.h5", rows), to="lerobot", fps=10)
    assert any("videos need av" in note for note in result.notes) and not (result.path / "videos").exists()


def test_no_rewards_are_needed_but_a_rate_is(tmp_path):
    path = write_rows(tmp_path / "walk.h5", {name: one for name, one in make_rows().items() if name != "rewards"})
    with pytest.raises(InputError, match="--fps 30"):
        replaycli.export(path, to="lerobot")
    with pytest.raises(UsageError, match="--fps must be above 0"):
        replaycli.export(path, to="lerobot", fps=0)
    with pytest.raises(UsageError, match="--lossless is for --to lerobot"):
        replaycli.export(path, to="npz", lossless=True)
    assert run("export", path, "--to", "lerobot", "--fps", 5, "-o", tmp_path / "walk").exit_code == 0
    assert "rewards" not in back(tmp_path / "walk").fields


def test_gaps_are_refused_or_end_episodes(tmp_path):
    path = write_rows(tmp_path / "walk.h5", {name: np.delete(one, 3, 0) for name, one in make_rows().items()})
    with pytest.raises(InputError, match="--truncate"):
        replaycli.export(path, to="lerobot", fps=10)
    rows = rows_of(back(replaycli.export(path, to="lerobot", fps=10, truncate=True).path).path)
    assert np.bincount(rows["episode_ids"]).tolist() == [3, 3, 12, 5, 9]


def test_force_replaces_only_a_dataset(tmp_path):
    path = write_rows(tmp_path / "walk.h5", with_camera(make_rows(), np.zeros((33, 16, 16, 3), np.uint8)))
    first = replaycli.export(path, to="lerobot", fps=10)
    assert replaycli.export(path, to="lerobot", fps=10, force=True).checksum == first.checksum
    (first.path / "meta/notes.txt").touch()
    with pytest.raises(OutputError, match=r"notes\.txt, which even --force"):
        replaycli.export(path, to="lerobot", fps=10, force=True)


def test_an_episode_too_long_for_float32_is_named(tmp_path):
    path = write_rows(tmp_path / "walk.h5", with_camera(make_rows(), np.zeros((33, 16, 16, 3), np.uint8)))
    assert "lasts 2,200 s" in replaycli.export(path, to="lerobot", fps=0.005).warnings[-1]
