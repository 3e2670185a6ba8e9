"""Dopamine's checkpoints, against the steps that were added to its buffers."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaycli
from tests.sources.datasets.converting import converted, refusal, rows_drawn_for_imitation
from tests.support import DATA, assert_same_rows, make_rows

DOPAMINE = DATA / "dopamine"
FRAMES = "$store$_observation"


@pytest.fixture
def ring(tmp_path):
    return shutil.copytree(DOPAMINE / "ring", tmp_path / "run" / "replay_logs")


def save(folder, key, array, number=0):
    with gzip.open(folder / f"{key}_ckpt.{number}.gz", "wb") as file:
        np.save(file, array)


def write_ring(folder, frames, terminals=(), *, stack=None, actions=None, added=None):
    """A checkpoint whose frames hold these numbers."""
    folder.mkdir()
    frames, added = np.array(frames, np.uint8), len(frames) if added is None else added
    save(folder, FRAMES, frames[:, None, None] * np.ones((2, 2), np.uint8))
    save(folder, "$store$_action", frames.astype(np.int32) if actions is None else np.array(actions))
    save(folder, "$store$_reward", np.zeros(len(frames), np.float32))
    save(folder, "$store$_terminal", np.isin(np.arange(len(frames)), terminals).astype(np.uint8))
    save(folder, "add_count", added)
    if stack:
        save(folder, "invalid_range", np.arange(added - 1, added + stack) % len(frames))
    return folder


def assert_added(rows, name, steps, capacity, extra):
    truth = {key: values[:steps] for key, values in np.load(DOPAMINE / f"{name}.npz").items()}
    truth = {key: values[truth["add_count"] > truth["add_count"][-1] - capacity] for key, values in truth.items()}
    for key in ("observations", "actions", "rewards", "terminals", "timeouts"):
        assert_array_equal(rows[key], truth[key], err_msg=key, strict=True)
    assert_array_equal(rows[extra], truth["extra"])
    goes_on = np.append(truth["episode_steps"][1:] > 0, False)
    assert_array_equal(rows["next_known"], goes_on)
    assert_array_equal(rows["next_observations"][goes_on], truth["observations"][1:][goes_on[:-1]])
    assert_array_equal(rows["episode_steps"] == 0, truth["episode_steps"] == 0)


@pytest.mark.parametrize("block_rows", [2, 1024])
@pytest.mark.parametrize(("number", "steps"), [(0, 17), (1, 26), (2, 30)])
def test_a_ring_holds_the_newest_steps(tmp_path, monkeypatch, number, steps, block_rows):
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", block_rows)
    monkeypatch.setattr("replaycli.sources.files.numpy_files.PIECE_BYTES", 100)
    rows, said = converted(DOPAMINE / "ring", tmp_path, "--select", number)
    assert_added(rows, "ring", steps, 40, "lives")
    assert "for stacks of 4" in said
    assert "guess" not in said
    assert rows_drawn_for_imitation(tmp_path / "out.h5") == len(rows["actions"])


def test_a_prioritized_buffer_keeps_its_priorities(tmp_path):
    assert_added(converted(DOPAMINE / "prioritized", tmp_path)[0], "prioritized", 25, 20, "priorities")


@pytest.mark.parametrize("lost", [["episode_end_indices"], ["episode_end_indices", "invalid_range", "add_count"]])
def test_the_zeros_show_what_older_or_partial_checkpoints_lack(ring, tmp_path, lost):
    for key in lost:
        (ring / f"{key}_ckpt.0.gz").unlink()
    rows, said = converted(ring, tmp_path, "--select", 0)
    assert_added(rows, "ring", 17, 40, "lives")
    assert "found 1 reset with no flag" in said
    assert ("guess: left out 12 rows" in said) == ("invalid_range" in lost)


def test_a_full_ring_without_its_count_is_doubted(ring, tmp_path):
    (ring / "add_count_ckpt.2.gz").unlink()
    assert "warning: the checkpoint has no add_count" in converted(ring, tmp_path, "--select", 2)[1]


@pytest.mark.parametrize(
    ("frames", "options", "kept", "steps"),
    [
        # A first step that is black, with an action of 0, is no padding.
        ([0, 0, 5, 0, 0, 0, 6], {"terminals": [2], "stack": 3}, [5, 0, 6], [0, 0, 1]),
        ([0, 5, 0, 0, 6], {"terminals": [1, 3], "stack": 2}, [5, 0, 6], [0, 0, 0]),
        ([0, 0, 5, 0, 6, 0, 0, 0, 7], {"stack": 3}, [5, 0, 6, 0, 0, 0, 7], range(7)),
        # Black frames with an action show that zeros happen.
        ([0, 5, 0, 6, 0, 7], {"stack": 2, "actions": [0, 1, 0, 1, 1, 1]}, [5, 0, 6, 0, 7], range(5)),
        ([0, 5, 0, 6], {"terminals": [1], "stack": 1}, [0, 5, 0, 6], [0, 1, 0, 1]),
        ([4, 5, 0, 6, 7], {"terminals": [1, 3], "added": 5}, [4, 5, 0, 6, 7], [0, 1, 0, 1, 0]),
        # The padding lies across the end of the arrays.
        ([0, 7, 8, 5, 6, 0], {"terminals": [4], "stack": 3, "added": 9}, [5, 6, 7, 8], [1, 2, 0, 1]),
    ],
)
def test_only_padding_is_left_out(tmp_path, frames, options, kept, steps):
    rows, _ = converted(write_ring(tmp_path / "in", frames, **options), tmp_path)
    assert rows["observations"][:, 0, 0].tolist() == kept
    assert rows["episode_steps"].tolist() == list(steps)


def test_a_runs_last_log_ends_at_its_count(tmp_path):
    rows, said = converted(write_ring(tmp_path / "in", [5, 6, 2, 3, 4], [3], stack=1, added=2), tmp_path)
    assert rows["actions"].tolist() == [5, 6]
    assert rows["episode_steps"][0] > 0
    assert "warning: add_count is 2, so the 3 rows past it were left out" in said


def test_stray_bytes_in_unwritten_rows_are_passed_over(tmp_path):
    source = write_ring(tmp_path / "in", [5, 6, 2, 3, 4], stack=1, added=2)
    save(source, "$store$_terminal", np.array([0, 0, 1, 127, 0], np.uint8))
    rows, said = converted(source, tmp_path)
    assert rows["episode_steps"].tolist() == [0, 1]
    assert "warning" not in said


def test_several_checkpoints_ask_which(ring, tmp_path):
    (ring / "$store$_reward_ckpt.1.gz").unlink()
    said = refusal(ring.parent, tmp_path)
    assert "it holds 3 checkpoints" in said
    assert "--select 1 # lacks reward" in said
    assert "lacks $store$_reward_ckpt.1.gz" in refusal(ring, tmp_path, "--select", 1)
    assert "give the folder" in refusal(ring / f"{FRAMES}_ckpt.0.gz", tmp_path)
    assert len(converted(DOPAMINE, tmp_path, "--select", "ring/0")[0]["actions"]) == 17


@pytest.mark.parametrize("key", [FRAMES, "$store$_lives", "add_count", "episode_end_indices"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-12], "truncated"),
        (lambda data: data[:-8] + bytes(4) + data[-4:], "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_faulty_file_is_named(ring, tmp_path, key, change, words):
    path = ring / f"{key}_ckpt.0.gz"
    path.write_bytes(change(path.read_bytes()))
    said = refusal(ring, tmp_path, "--select", 0)
    assert f"{path.name}: " in said
    assert words in said


def test_files_that_disagree_are_refused(ring, tmp_path):
    (ring / "episode_end_indices_ckpt.1.gz").write_bytes(gzip.compress(pickle.dumps({40})))
    assert "not all among its 40 rows" in refusal(ring, tmp_path, "--select", 1)
    save(ring, "$store$_reward", np.zeros(39))
    assert "$store$_reward_ckpt.0.gz has 39 rows" in refusal(ring, tmp_path, "--select", 0)


def test_an_empty_buffer_is_refused(tmp_path):
    assert "no rows" in refusal(write_ring(tmp_path / "in", [0, 0, 0], added=0), tmp_path)


def test_a_pickle_runs_no_code(ring, tmp_path):
    target = tmp_path / "made"
    (ring / "episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(f"cos\nmkdir\n(V{target}\ntR.".encode()))
    assert "episode_end_indices" in refusal(ring, tmp_path, "--select", 0)
    assert not target.exists()


def test_a_saved_layout_reads_alike_and_frames_stack(tmp_path):
    rows, _ = converted(DOPAMINE / "ring", tmp_path, "--select", 0, "--save-layout", tmp_path / "layout")
    assert_same_rows(converted(DOPAMINE / "ring", tmp_path, "--layout", tmp_path / "layout")[0], rows)
    with replaycli.open(tmp_path / "out.h5") as buffer:
        batch = replaycli.UniformSampler(buffer, window=replaycli.FrameStack(4), seed=0).sample(5)
    assert batch["observations"].shape == (5, 4, 6, 6)


def test_a_folder_of_other_steps_is_not_taken_for_what_lies_below(tmp_path):
    write_ring(tmp_path / "old", [1, 2, 3], [2])
    (tmp_path / "notes.txt").write_text("first try")
    assert "notes.txt" in " ".join(replaycli.convert(tmp_path, dry_run=True).warnings)
    np.savez(tmp_path / "steps.npz", **make_rows())
    result = replaycli.convert(tmp_path, dry_run=True)
    assert result.rows == 33 and "old is a dopamine dataset" in result.warnings[0]
