"""LeRobotDataset loads our exports, and gives the same pixels as `convert` does."""

import shutil

import numpy as np
import pytest

import replaycli
from tests.robots import LENGTHS, TASKS, numbers_in
from tests.support import DATA, make_rows, write_rows

library = pytest.importorskip("lerobot.datasets.lerobot_dataset")
CAMERAS = {f"observation.images.{name}": f"observations/images/{name}" for name in ("top", "wrist")}


@pytest.fixture
def arm(tmp_path):
    with replaycli.open(replaycli.convert(DATA / "lerobot/v3.0", tmp_path / "arm.h5").written.path) as buffer:
        return buffer.path, buffer.read(0, len(buffer))


def column(dataset, key):
    return np.stack([np.asarray(dataset[row][key]) for row in range(len(dataset))])


def pictures(dataset, key):
    return np.round(255 * np.moveaxis(column(dataset, key), 1, 3)).astype(np.uint8)


@pytest.mark.parametrize("backend", [None, "pyav"])
def test_the_same_pixels(arm, tmp_path, backend):
    root = shutil.copytree(DATA / "lerobot/v3.0", tmp_path / "copy")
    dataset = library.LeRobotDataset("tests/arm", root=root, video_backend=backend)
    for key, name in CAMERAS.items():
        np.testing.assert_array_equal(pictures(dataset, key), arm[1][name])


@pytest.mark.parametrize("lossless", [False, True])
def test_an_export_loads(arm, monkeypatch, lossless):
    monkeypatch.setattr("replaycli.sinks.lerobot.files.MOST_VIDEO_SECONDS", 0.3)
    path, rows = arm
    root = replaycli.export(path, to="lerobot", lossless=lossless).path
    dataset = library.LeRobotDataset("tests/arm", root=root, delta_timestamps={"action": [0, 1 / 30]})
    for key, name in CAMERAS.items():
        found = pictures(dataset, key)
        assert numbers_in(found) == numbers_in(rows[name])
        assert np.abs(found.astype(int) - rows[name]).mean() <= (0 if lossless else 3)
    for key, name in {
        "observation.state": "observations/state",
        "next.reward": "rewards",
        "contacts": "contacts",
    }.items():
        np.testing.assert_array_equal(column(dataset, key), rows[name])
    np.testing.assert_array_equal(column(dataset, "action")[:, 0], rows["actions"])
    np.testing.assert_array_equal(column(dataset, "action_is_pad")[:, 1], rows["timeouts"])
    assert column(dataset, "task").tolist() == np.repeat(TASKS, LENGTHS).tolist()
    np.testing.assert_allclose(dataset.meta.stats["action"]["mean"], rows["actions"].mean(0))


def test_the_librarys_tools_edit_an_export(arm, tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes

    # The tool fails on any feature with two axes.
    path = replaycli.convert(DATA / "lerobot/v3.0", tmp_path / "flat.h5", map="-=contacts").written.path
    dataset = library.LeRobotDataset("tests/arm", root=replaycli.export(path, to="lerobot").path)
    fewer = delete_episodes(dataset, [1], output_dir=tmp_path / "fewer", repo_id="tests/fewer")
    kept = arm[1]["episode_ids"] != 1
    assert numbers_in(pictures(fewer, "observation.images.top")) == np.flatnonzero(kept).tolist()
    np.testing.assert_allclose(fewer.meta.stats["action"]["mean"], arm[1]["actions"][kept].mean(0))


def test_plain_vectors_with_no_task(tmp_path):
    root = replaycli.export(write_rows(tmp_path / "walk.h5", rows := make_rows()), to="lerobot", fps=12.5).path
    dataset = library.LeRobotDataset("tests/walk", root=root, episodes=[1, 2])
    np.testing.assert_array_equal(column(dataset, "observation.state"), rows["observations"][7:24])
    assert (dataset[0]["task"], dataset.fps) == ("", 12.5)
