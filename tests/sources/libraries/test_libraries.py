"""Files that other libraries wrote, against the rows that went into them."""

import pickle
import sys

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.sources.pickles.loader import load_pickle
from tests.homemade import converted, follows, save
from tests.sources.example_buffers import LIBRARY_FILES, copy_of

NAMES = [path.name for path in sorted(LIBRARY_FILES.iterdir()) if path.suffixes[:1] != [".truth"]]
NAMES.remove("refused")


def truth_of(name):
    return dict(np.load(LIBRARY_FILES / f"{name.split('.')[0]}.truth.npz"))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", NAMES)
def test_the_rows_are_those_that_went_in(tmp_path, name):
    if "arrow" in name:
        pytest.importorskip("pyarrow")
    rows, truth = converted(copy_of(name, tmp_path))[0], truth_of(name)
    truth.pop("env_actions", None)
    known = truth.pop("next_known", np.ones(len(truth["actions"]), bool))
    np.testing.assert_array_equal(rows.get("next_known", np.ones_like(known)), known)
    if "episode_starts" in truth:
        np.testing.assert_array_equal(rows["episode_steps"] == 0, truth.pop("episode_starts"))
    if "episode_ends" in truth:
        np.testing.assert_array_equal(~follows(rows), truth.pop("episode_ends")[:-1])
    else:
        assert not follows(rows)[(truth["terminals"] | truth["timeouts"])[:-1]].any()
    # A terminal row may be a timeout as well, and so may the last.
    judged = np.arange(len(known)) < len(known) - 1
    for field, values in truth.items():
        kept = (
            known if field.startswith("next_") else ~truth["terminals"] & judged if field == "timeouts" else slice(None)
        )
        found = rows[field].reshape(values.shape)[kept].astype(float)
        lossy = "jpeg" in name and "observations" in field
        np.testing.assert_allclose(found, values[kept], rtol=1e-6, atol=7 if lossy else 1e-9, err_msg=field)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("torchrl", "sb3", "tianshou", "d3rlpy"))])
def test_a_saved_layout_gives_the_same_rows(tmp_path, name):
    path, layout = copy_of(name, tmp_path), tmp_path / "saved.layout"
    np.testing.assert_equal(converted(path, save_layout=layout)[0], converted(path, layout=layout)[0])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("torchrl_flat", "TensorStorageCheckpointer"),
        ("torchrl_nested", "TensorStorageCheckpointer"),
        ("torchrl_h5", "TensorStorageCheckpointer"),
        ("sb3_rollout.pkl", "RolloutBuffer"),
    ],
)
def test_what_is_not_read_is_refused_with_its_cause(tmp_path, name, cause):
    with pytest.raises(replaycli.InputError, match=cause):
        replaycli.convert(LIBRARY_FILES / "refused" / name, tmp_path / "converted.h5")


def homemade(tmp_path, **others):
    """Thirty steps, of which the tenth is terminal, beside some other members."""
    states, flags = np.random.default_rng(0).normal(size=(31, 3)), np.arange(30) == 9
    columns = {"observations": states[:-1], "actions": np.sin(states[:-1, :2]), "rewards": np.arange(30.0)}
    columns |= {"next_observations": states[1:] + flags[:, None], "terminals": flags}
    (tmp_path / "own.pkl").write_bytes(pickle.dumps(columns | others))
    return tmp_path / "own.pkl", columns


@pytest.mark.parametrize(
    "others",
    [
        {"discrete_action": False},
        {"num_episodes": 2, "columns": ["x"], "actions_0": 1},
        {"_meta": {"env": "x"}, "maxsize": 30, "last_index": 30},
        {"dones": np.arange(30) == 9, "pos": 30, "full": False, "buffer_size": 30, "n_envs": 1},
        {"action": 1, "next": {"step": 31}},
    ],
)
def test_a_few_of_a_library_s_keys_do_not_make_its_format(tmp_path, others):
    path, columns = homemade(tmp_path, **others)
    rows, _ = converted(path)
    np.testing.assert_equal({name: rows[name] for name in columns}, columns)


def test_a_trajectory_that_a_flattened_batch_leaves_does_not_time_out(tmp_path):
    states = np.random.default_rng(0).normal(size=(2, 25, 3))

    def flat(values):
        """Three batches of two environments and eight steps."""
        return values.reshape(2, 3, 8, -1).swapaxes(0, 1).reshape(48, -1)

    after = {"observation": flat(states[:, 1:]), "reward": np.ones((48, 1)), "done": np.zeros((48, 1), bool)}
    steps = {"observation": flat(states[:, :-1]), "action": np.sin(after["observation"][:, :2]), "next": after}
    steps["collector"] = {"traj_ids": flat(np.repeat([0, 1], 24)).ravel()}
    (tmp_path / "steps.pkl").write_bytes(pickle.dumps(steps))
    rows, _ = converted(tmp_path / "steps.pkl")
    assert not rows["timeouts"].any()
    assert rows["episode_steps"][8:].all()
    np.testing.assert_array_equal(~follows(rows), np.arange(47) % 8 == 7)


@pytest.mark.parametrize("as_batches", [False, True])
def test_nested_observations_may_have_their_keys_in_another_order_under_next(tmp_path, as_batches):
    states = np.random.default_rng(0).normal(size=(2, 25, 3))

    def stretches(values):
        """Six items of eight steps, in which two environments take turns."""
        return values.reshape(2, 3, 8, -1).swapaxes(0, 1).reshape(6, 8, -1)

    def steps(item):
        now, after = stretches(states[:, :-1])[item], stretches(states[:, 1:])[item]
        following = {"reward": after[..., :1], "done": np.zeros_like(after[..., :1], bool)}
        following["observation"] = {"b": after[..., 1:], "a": after[..., :1]}
        return {"observation": {"a": now[..., :1], "b": now[..., 1:]}, "action": np.sin(now), "next": following}

    items = [steps(slice(start, start + 2)) for start in (0, 2, 4)] if as_batches else steps(slice(None))
    rows, _ = converted(save(tmp_path, items))
    np.testing.assert_array_equal(rows["observations/a"].ravel(), states[:, :-1, 0].ravel())
    assert np.flatnonzero(~follows(rows)).tolist() == [23]


def test_old_her_keeps_its_infos(tmp_path):
    rows, _ = converted(copy_of("sb3_17_her_running.pkl", tmp_path))
    # The first five rows are what is left of an overwritten episode.
    assert np.isnan(rows["infos/is_success"][:5]).all()
    np.testing.assert_allclose(rows["infos/is_success"][5:], rows["rewards"][5:])


def test_minari_s_flattened_values_get_their_shapes_back(tmp_path):
    pytest.importorskip("pyarrow")
    rows, _ = converted(copy_of("minari_arrow_grids", tmp_path))
    np.testing.assert_array_equal(rows["observations/md"][0], [[0, 1, 2], [3, 4, 0]])
    np.testing.assert_array_equal(rows["observations/mb"][0], [[0, 1], [0, 1], [0, 0]])


def test_rescaled_actions_are_noted_and_can_be_restored(tmp_path):
    path = copy_of("sb3_her.pkl", tmp_path)
    assert "--unscale-actions" in converted(path)[1]
    restored = converted(path, unscale_actions=True)[0]["actions"]
    np.testing.assert_allclose(restored, truth_of("sb3_her")["env_actions"], atol=1e-6)
    with pytest.raises(replaycli.LayoutError, match="Stable-Baselines3"):
        converted(copy_of("ogbench.npz", tmp_path), unscale_actions=True)


def test_tianshou_s_priorities_are_raw_and_in_time_order(tmp_path):
    path = copy_of("tianshou_prioritized_h5.hdf5", tmp_path)
    with h5py.File(path) as file:
        (tmp_path / "tree").write_bytes(file["weight"][:].tobytes())
        alpha, oldest = file.attrs["_alpha"], file.attrs["_insertion_idx"]
    with (tmp_path / "tree").open("rb") as stream:
        leaves = load_pickle(stream).attributes["_value"].to_array()[256:]
    np.testing.assert_allclose(converted(path)[0]["priorities"] ** alpha, np.roll(leaves, -oldest))


def test_infos_and_metadata_are_kept(tmp_path):
    path = copy_of("d4rl_v2.hdf5", tmp_path)
    rows, _ = converted(path)
    with h5py.File(path) as source, replaycli.open(tmp_path / "converted.h5") as buffer:
        np.testing.assert_array_equal(rows["infos/qpos"], source["infos/qpos"])
        assert buffer.metadata.values["source/algorithm"] == source["metadata/algorithm"][()].decode()


def test_a_success_that_stays_set_does_not_split_a_demonstration(tmp_path):
    path = copy_of("robomimic_no_next.hdf5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["data/demo_2/dones"][-4:] = 1
    rows, _ = converted(path)
    assert rows["episode_ids"].max() + 1 == rows["terminals"].sum() == rows["source_dones"].sum() - 3 == 25


def test_without_pyarrow_the_install_command_is_given(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(replaycli.InputError, match="pip install"):
        converted(copy_of("minari_arrow_dict_infos", tmp_path))


@pytest.mark.parametrize(("name", "lost"), [("torchrl_dict", "storage/action.memmap"), ("exorl_unpadded", "*_3_*")])
def test_a_damaged_file_in_a_folder_is_named(tmp_path, name, lost):
    [file] = copy_of(name, tmp_path).glob(lost)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(replaycli.InputError, match=f"{file.name}"):
        converted(tmp_path / name)


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_nothing_is_read_from_outside_the_file(tmp_path, kind):
    path = copy_of("d4rl_v2.hdf5", tmp_path)
    with h5py.File(path, "r+") as file:
        if kind == "link":
            file["extra"] = h5py.ExternalLink("other.h5", "/rewards")
        else:
            file.create_dataset("extra", (538,), "u1", external=[(str(tmp_path / "other"), 0, 538)])
    with pytest.raises(replaycli.InputError, match="external"):
        converted(path)


def test_a_pickle_inside_an_npz_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    np.savez(tmp_path / "old.npz", data=np.array([Marker()], object))
    with pytest.raises(replaycli.LayoutError):
        converted(tmp_path / "old.npz")
    assert not (tmp_path / "marker").exists()


def tensordict_of(states, lag):
    """One episode, whose next observations lie `lag` steps on."""
    steps = np.arange(len(states) - 1)
    after = {"observation": states[np.minimum(steps + lag, len(steps))], "reward": steps[:, None] / 2}
    return {"observation": states[:-1], "action": steps % 2, "next": after | {"done": steps[:, None] == steps[-1]}}


def test_torchrl_returns_of_several_steps_are_named(tmp_path):
    steps = tensordict_of(np.random.default_rng(0).normal(size=(13, 2)), 3)
    result = replaycli.convert(steps | {"steps_to_next_obs": np.minimum(12 - np.arange(12), 3)}, tmp_path / "out.h5")
    assert any("n-step returns" in warning for warning in result.warnings)


def test_a_tensordict_in_hdf5(tmp_path):
    steps = tensordict_of(np.random.default_rng(0).normal(size=(13, 2)), 1)
    with h5py.File(tmp_path / "steps.h5", "w") as file:
        file.create_group("next").update(steps.pop("next"))
        file.update(steps)
        for group in (file, file["next"]):
            group.attrs["__tensordict__"] = '{"batch_size": [12], "version": 1}'
    with replaycli.open(replaycli.convert(tmp_path / "steps.h5", tmp_path / "out.h5").written.path) as buffer:
        np.testing.assert_array_equal(buffer[:]["observations"], steps["observation"])
