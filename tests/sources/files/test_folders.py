"""Folders come out as episodes in order, apart from the files that only describe them."""

import json

import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.values import InOrder

NAMES = ["episode_2", "episode_9", "episode_10"]


def save_episode(path, number):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, observations=np.full((3, 2), number), actions=np.full(3, number))


def numbers_of(episodes):
    assert isinstance(episodes, InOrder)
    return [int(episode["actions"][:][0]) for episode in episodes.values()]


@pytest.mark.parametrize("names", [NAMES, ["2", "9", "10"]])
def test_a_folder_for_each_episode(tmp_path, read, names):
    for number, name in enumerate(names):
        save_episode(tmp_path / name / "steps.npz", number)
        np.save(tmp_path / name / "rewards.npy", np.zeros(3))
        (tmp_path / name / "meta.json").write_text(json.dumps({"reward": number, "goal": [1, 2]}))
        (tmp_path / name / "log.txt").write_text("[2024-01-01 10:00] started\n")
    contents = read(tmp_path)
    assert numbers_of(contents["episodes"]) == [0, 1, 2]
    assert list(contents["episodes"]["10" if "2" in names else NAMES[2]]) == ["observations", "actions", "rewards"]
    assert [files["meta"]["reward"] for files in contents["side_files"].values()] == [0, 1, 2]


@pytest.mark.parametrize("lost", ["emptied", "removed"])
def test_an_episode_without_its_steps_is_named(tmp_path, read, lost):
    for number, name in enumerate(NAMES):
        save_episode(tmp_path / name / "steps.npz", number)
        (tmp_path / name / "meta.json").write_text("{}")
    path = tmp_path / NAMES[1] / "steps.npz"
    path.write_bytes(b"") if lost == "emptied" else path.unlink()
    with pytest.raises(InputError, match=NAMES[1]):
        read(tmp_path)


def test_side_files_beside_the_episodes(tmp_path, read):
    for number, name in enumerate(NAMES):
        save_episode(tmp_path / f"{name}.npz", number)
        (tmp_path / f"{name}.json").write_text('{"seed": 1}')
    (tmp_path / f"{NAMES[0]}.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    assert numbers_of(read(tmp_path)["episodes"]) == [0, 1, 2]
    (tmp_path / "episode_11.npz").touch()
    with pytest.raises(InputError, match=r"episode_11 .* empty"):
        read(tmp_path)


def test_episodes_under_names_of_their_own(tmp_path, read):
    for name in NAMES:
        (tmp_path / f"{name}.json").write_text('{"angle": [1, 2], "torque": [3, 4]}')
    assert isinstance(read(tmp_path), InOrder) and list(read(tmp_path)) == NAMES


def test_names_with_times_and_uuids(tmp_path, read):
    generator = np.random.default_rng(0)
    for number in range(12):
        save_episode(tmp_path / f"20240101T0000{number:02}-{generator.bytes(16).hex()}-{20 - number}.npz", number)
    assert numbers_of(read(tmp_path)) == list(range(12))
