"""Mistakes that tools of this kind are known to make, each tried on a small input."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store.file_buffer import FileBuffer
from tests.support import assert_same_rows, make_rows, run, write_rows

NUMBERING = ("episode_ids", "episode_steps")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without(rows, *names):
    return {name: values for name, values in rows.items() if name not in names}


def plain_hdf5(columns):
    with h5py.File("plain.hdf5", "w") as file:
        file.update(columns)
    return "plain.hdf5"


def converted(source):
    replaycli.convert(source, "converted.h5", force=True)
    return replaycli.open("converted.h5")


def test_no_next_state_comes_from_the_following_episode():
    states, ends = np.array([0.0, 1, 2, 100, 101, 102])[:, None], np.array([0, 0, 1, 0, 0, 1], bool)
    columns = {"observations": states, "actions": np.arange(6), "rewards": np.ones(6)}
    rows = converted(plain_hdf5({**columns, "terminals": np.zeros(6, bool), "timeouts": ends}))[:]
    assert rows["next_known"].tolist() == (~ends).tolist()
    assert rows["next_observations"][~ends, 0].tolist() == [1, 2, 101, 102]
    assert rows["next_observations"][2, 0] < 100


def test_episodes_can_be_read_beside_text_and_weights():
    extras = {"metadata/algorithm": "SAC", "metadata/policy/weight": np.ones((33, 4))}
    buffer = converted(plain_hdf5({**without(make_rows(), *NUMBERING), **extras}))
    assert [len(buffer.episode(number)["rewards"]) for number in range(4)] == [7, 12, 5, 9]
    assert set(buffer.fields) == set(make_rows())
    assert buffer.metadata.values["source/algorithm"] == "SAC"


def test_lost_timeouts_do_not_make_one_giant_episode():
    rows = make_rows([20] * 9)
    buffer = converted(plain_hdf5(without(rows, "timeouts", *NUMBERING)))
    assert buffer[:]["episode_steps"].tolist() == rows["episode_steps"].tolist()


def test_lost_timeouts_are_pointed_out_where_next_states_are_missing_too():
    path = plain_hdf5(without(make_rows([50] * 30), "timeouts", "next_observations", *NUMBERING))
    assert "--time-limit 50" in run("validate", path).stdout


def test_a_timeout_in_mid_episode_is_pointed_out():
    rows = without(make_rows([50] * 10), *NUMBERING)
    rows["timeouts"][[70, 220]] = True
    result = run("validate", plain_hdf5(rows))
    assert "2 timeouts in the middle of an episode" in result.stdout


@pytest.mark.parametrize("target", ["d4rl", "minari", "npz"])
def test_a_truncated_episode_of_one_step_keeps_its_final_state(target):
    rows = make_rows([4, 1, 3])
    back = converted(replaycli.export(write_rows("in.h5", rows), to=target).path)[:]
    for name in ("next_observations", "timeouts", "episode_steps"):
        np.testing.assert_array_equal(back[name], rows[name])


def test_a_reset_does_not_overwrite_the_state_before_it():
    rows = make_rows([2, 3, 4])
    with replaycli.create("run.h5", capacity=6) as live:
        for row in range(9):
            live.add(**{name: values[row] for name, values in without(rows, *NUMBERING).items()})
        np.testing.assert_array_equal(live[:]["next_observations"], rows["next_observations"][3:])


def test_one_episode_without_its_final_state_is_named():
    walks = [100.0 * number + np.arange(6)[:, None] * [1, 1] for number in range(3)]
    steps = {"actions": np.zeros(5), "rewards": np.ones(5), "truncations": np.arange(5) == 4}
    columns = {}
    for number, walk in enumerate(walks):
        episode = {**steps, "terminations": np.zeros(5, bool), "observations": walk[:-1] if number == 1 else walk}
        columns |= {f"episode_{number}/{name}": values for name, values in episode.items()}
    with pytest.raises(replaycli.InputError, match="episode 1 has 5 of them for 5 steps"):
        converted(plain_hdf5(columns))


def test_columns_that_differ_by_one_row_are_not_cut_to_fit():
    states = np.arange(11.0)[:, None] * [1, 1]
    np.savez("final.npz", observation=states, action=np.zeros(10), reward=np.arange(10.0))
    rows = converted("final.npz")[:]
    np.testing.assert_array_equal(rows["next_observations"], states[1:])
    np.savez("short.npz", observation=states, action=np.zeros(11), reward=np.arange(10.0))
    with pytest.raises(replaycli.InputError, match="reward"):
        converted("short.npz")


def test_resets_without_a_flag_become_timeouts(tmp_path):
    rows = make_rows([5] * 8)
    columns = [rows[name] for name in ("observations", "actions", "rewards", "next_observations")]
    (tmp_path / "old.pkl").write_bytes(pickle.dumps([(*row, False) for row in zip(*columns, strict=True)]))
    found = converted("old.pkl")[:]
    assert not found["terminals"].any()
    assert np.flatnonzero(found["timeouts"][:-1]).tolist() == list(range(4, 39, 5))


def test_windows_respect_episode_ids_that_are_reused_and_out_of_order():
    ids = np.array([3, 3, 0, 1, 1, 1, 2, 2, 2, 3])
    columns = without(make_rows([2, 1, 3, 3, 1]), "terminals", "timeouts", *NUMBERING)
    buffer = converted(plain_hdf5({**columns, "actions": np.arange(10), "episode_ids": ids}))
    batch = replaycli.PrioritizedSampler(buffer, window=replaycli.Steps(3), seed=0).sample(50)
    assert set(map(tuple, batch["actions"].tolist())) == {(3, 4, 5), (6, 7, 8)}


def test_windows_after_a_ring_has_wrapped():
    with replaycli.create("run.h5", capacity=10) as live:
        live.extend(**{**make_rows([9, 9]), "actions": np.arange(18)})
        batch = replaycli.UniformSampler(live, window=replaycli.Steps(4), seed=0).sample(200)
    assert set(map(tuple, batch["actions"].tolist())) == {tuple(range(row, row + 4)) for row in range(9, 15)}


@pytest.mark.campaign
def test_converting_a_pickle_takes_a_small_multiple_of_its_size(tmp_path):
    rows = without(make_rows([500] * 8, width=1000), *NUMBERING)
    (tmp_path / "old.pkl").write_bytes(data := pickle.dumps(rows, 4))
    tracemalloc.start()
    try:
        converted("old.pkl")
        assert tracemalloc.get_traced_memory()[1] < 3 * len(data)
    finally:
        tracemalloc.stop()


def test_a_file_of_states_and_actions_alone():
    rows = make_rows([9])
    found = converted(plain_hdf5({"obs": rows["observations"], "act": rows["actions"]}))[:]
    np.testing.assert_array_equal(found["actions"], rows["actions"])
    assert "rewards" not in found


@pytest.mark.parametrize("mapped", [True, False])
def test_many_scattered_and_repeated_rows(mapped):
    rows = make_rows([5000] * 10)
    wanted = np.append([3, 1, 3], np.random.default_rng(0).integers(50_000, size=30_000))
    with FileBuffer(write_rows("in.h5", rows), mapped=mapped) as buffer:
        assert_same_rows(buffer[wanted], {name: values[wanted] for name, values in rows.items()})


def test_the_halves_of_a_split_merge_into_the_whole_with_its_statistics():
    rows = make_rows()
    halves = replaycli.split(write_rows("in.h5", rows), fraction=0.5, seed=0)
    replaycli.merge([half.path for half in halves], "whole.h5")
    report = replaycli.inspect("whole.h5")
    assert (report["rows"], report["episodes"]) == (33, 4)
    assert report["fields"]["rewards"]["mean"] == pytest.approx(rows["rewards"].mean())
    assert report["fields"]["rewards"]["std"] == pytest.approx(rows["rewards"].std())


def test_merging_keeps_attributes_and_fields_of_several_axes():
    grids = np.random.default_rng(0).normal(size=(2, 33, 2, 7)).astype(np.float32)
    write_rows("a.h5", {**make_rows(), "grid": grids[0]})
    write_rows("b.h5", {**make_rows(seed=1), "grid": grids[1].astype(np.float64)})
    with h5py.File("a.h5", "r+") as file:
        file["grid"].attrs["unit"] = "metres"
    replaycli.merge(["a.h5", "b.h5"], "both.h5")
    with h5py.File("both.h5") as file:
        assert (file["grid"].dtype, file["grid"].attrs["unit"]) == (np.float64, "metres")
        np.testing.assert_array_equal(file["grid"], grids.reshape(66, 2, 7))


def test_merging_numbers_with_vectors_of_one_number_does_not_broadcast():
    write_rows("a.h5", {**make_rows(), "actions": np.arange(33)})
    write_rows("b.h5", {**make_rows(seed=1), "actions": np.arange(33)[:, None]})
    assert replaycli.open(replaycli.merge(["a.h5", "b.h5"], "both.h5").path)[:]["actions"].tolist() == [*range(33)] * 2


def test_filtered_episodes_stay_out():
    replaycli.filter(write_rows("in.h5", make_rows()), "long.h5", episodes_where="length > 8")
    assert replaycli.inspect("long.h5")["episodes"] == 2
    assert len(converted(replaycli.export("long.h5", to="minari").path)) == 21


@pytest.mark.parametrize("target", ["minari", "d4rl"])
def test_stacked_frames_are_not_taken_for_a_picture(target):
    frames = np.random.default_rng(0).integers(256, size=(6, 2, 64, 64), dtype=np.uint8)
    rows = {**make_rows([5]), "observations": frames[:-1], "next_observations": frames[1:]}
    back = converted(replaycli.export(write_rows("in.h5", rows, compression="gzip"), to=target).path)[:]
    np.testing.assert_array_equal(back["observations"], frames[:-1])
    np.testing.assert_array_equal(back["next_observations"], frames[1:])
