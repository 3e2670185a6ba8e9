"""RLlib's, imitation's and datasets' own files give the episodes that they were made from."""

import base64
import json
import pickle
import shutil

import numpy as np
import pytest

import replaycli
from tests.support import DATA

RECORDINGS = DATA / "recordings"
LENGTHS = (5, 3, 4)
EPISODES, STEPS = np.repeat(range(3), LENGTHS), np.concatenate(list(map(np.arange, LENGTHS)))
LAST = np.diff(EPISODES, append=3) > 0


def converted(source, folder, **options):
    result = replaycli.convert(source, folder / "out.h5", **options)
    with replaycli.open(result.written.path) as buffer:
        return buffer[:], buffer.fields, buffer.card, result


def assert_episodes(rows, order=slice(None)):
    np.testing.assert_array_equal(rows["observations"].reshape(-1, 2)[order], np.stack([EPISODES, STEPS], 1))
    np.testing.assert_array_equal(rows["next_observations"].reshape(-1, 2)[order], np.stack([EPISODES, STEPS + 1], 1))
    np.testing.assert_array_equal(rows["actions"][order], STEPS % 3)
    np.testing.assert_array_equal(rows["episode_steps"][order], STEPS)
    np.testing.assert_array_equal(rows["terminals"][order], LAST & (EPISODES != 1))
    np.testing.assert_array_equal(rows["timeouts"][order], LAST & (EPISODES == 1))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", sorted(path.name for path in RECORDINGS.glob("rllib_*")))
def test_rllib(tmp_path, name):
    for library in ["lz4", *["pyarrow"] * ("parquet" in name), *["msgpack"] * ("episodes" in name)]:
        pytest.importorskip(library)
    rows, _, _, result = converted(RECORDINGS / name, tmp_path)
    assert_episodes(rows)
    np.testing.assert_array_equal(rows["rewards"], 10 * EPISODES + STEPS)
    assert not result.warnings
    if "t" in rows:
        np.testing.assert_array_equal([rows["t"], rows["infos/speed"]], [STEPS, STEPS])


def plain_batches():
    (file,) = (RECORDINGS / "rllib_one_policy").iterdir()
    return [json.loads(line) for line in file.read_text().splitlines()]


def written(folder, batches):
    (folder / "out.json").write_text("\n".join(map(json.dumps, batches)))
    return folder / "out.json"


def test_several_policies_are_refused(tmp_path):
    batches = plain_batches()
    batches[2]["policy_batches"] = {"rival": batches[2]["policy_batches"]["default_policy"]}
    with pytest.raises(replaycli.InputError, match=r"record 3: .*several policies \(default_policy.*rival"):
        converted(written(tmp_path, batches), tmp_path)


@pytest.mark.campaign
def test_agents_that_share_a_policy_keep_their_own_episodes(tmp_path):
    batches = plain_batches()
    for batch in batches:
        own = batch["policy_batches"]["default_policy"]
        own["eps_id"], own["agent_index"] = [7] * len(own["t"]), [int(state[0]) for state in own["obs"]]
    assert_episodes(converted(written(tmp_path, batches), tmp_path)[0])


def test_packed_actions_beside_plain_observations(tmp_path):
    lz4 = pytest.importorskip("lz4.frame")
    actions = np.linspace(-1, 1, 12).reshape(6, 2)
    packed = [base64.b64encode(lz4.compress(pickle.dumps(action))).decode() for action in actions]
    steps = [
        {"eps_id": "a", "obs": {"x": t}, "actions": one, "rewards": 0.5, "new_obs": {"x": t + 1}}
        for t, one in enumerate(packed)
    ]
    np.testing.assert_array_equal(converted(written(tmp_path, steps), tmp_path)[0]["actions"], actions)


@pytest.mark.parametrize("group", [lambda x, y: {"0": x, "1": y}, lambda x, y: (x, y)])
def test_episodes_with_an_array_for_each_member(tmp_path, group):
    msgpack, pa, parquet = map(pytest.importorskip, ("msgpack", "pyarrow", "pyarrow.parquet"))

    def array(values):
        return {b"nd": True, b"type": values.dtype.str, b"shape": values.shape, b"data": values.tobytes()}

    states = np.arange(7.0)
    columns = {"observations": group(states, -states), "actions": states[:-1] % 2, "rewards": states[:-1] / 2}
    state = {"id_": "a", "t_started": 1, "is_terminated": True, "is_truncated": False}
    state |= {key: {"data": data, "lookback": 1, "finalized": True} for key, data in columns.items()}
    state |= {"infos": {"data": [{}] * 7, "lookback": 1, "finalized": False}}
    parquet.write_table(pa.table({"item": [msgpack.packb(state, default=array)]}), tmp_path / "a")
    rows, *_ = converted(tmp_path / "a", tmp_path)
    np.testing.assert_array_equal([rows["observations/0"], rows["next_observations/1"]], [states[1:-1], -states[2:]])
    np.testing.assert_array_equal(rows["rewards"], states[1:-1] / 2)


def test_a_packed_column_runs_no_code(tmp_path):
    lz4 = pytest.importorskip("lz4.frame")

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    batch = {"type": "SampleBatch", **plain_batches()[0]["policy_batches"]["default_policy"]}
    batch["obs"] = base64.b64encode(lz4.compress(pickle.dumps(Touch()))).decode()
    with pytest.raises(replaycli.InputError):
        converted(written(tmp_path, [batch]), tmp_path)
    assert not (tmp_path / "touched").exists()
    with pytest.raises(replaycli.InputError, match=r"record 1: .*truncated"):
        converted(written(tmp_path, [batch | {"obs": batch["obs"][:40]}]), tmp_path)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["imitation", "imitation_shards"])
def test_imitation(tmp_path, name):
    pytest.importorskip("pyarrow")
    rows, _, _, result = converted(RECORDINGS / name, tmp_path)
    assert_episodes(rows)
    assert ("rewards" in rows) == (name == "imitation")
    if name == "imitation":
        np.testing.assert_array_equal([rows["rewards"], rows["infos/speed"]], [10 * EPISODES + STEPS, STEPS])
        assert ["terminal_observation" in warning for warning in result.warnings] == [True]


@pytest.mark.campaign
def test_splits_labels_and_the_card(tmp_path):
    pytest.importorskip("pyarrow")
    with pytest.raises(replaycli.InputError, match="--select train"):
        converted(RECORDINGS / "splits", tmp_path)
    rows, fields, card, _ = converted(RECORDINGS / "splits", tmp_path, select="train")
    assert (fields["actions"].labels, fields["observations"].shape) == (("wait", "left", "right"), (2, 1))
    np.testing.assert_array_equal(rows["actions"], STEPS % 3)
    assert card == {"description": "Three short walks.", "licence": "CC0-1.0"}


@pytest.mark.campaign
def test_only_the_listed_files_of_a_dataset_count(tmp_path):
    pytest.importorskip("pyarrow")
    folder = shutil.copytree(RECORDINGS / "imitation_shards", tmp_path / "saved")
    shutil.copy(last := folder / "data-00002-of-00003.arrow", folder / "cache-0123.arrow")
    assert_episodes(converted(folder, tmp_path)[0])
    last.unlink()
    with pytest.raises(replaycli.InputError, match=f"lists {last.name}, which is missing"):
        replaycli.convert(folder, tmp_path / "other.h5")


def test_an_episode_goes_on_in_a_later_batch(tmp_path):
    def batch(episode, first):
        states = [[10.0 * episode + first + step, 0.5] for step in range(3)]
        columns = {"eps_id": [episode] * 2, "t": [first, first + 1], "obs": states[:2], "new_obs": states[1:]}
        return columns | {"type": "SampleBatch", "actions": [0, 1], "rewards": [1.0, 1.0], "dones": [False, first > 0]}

    path = written(tmp_path, [batch(episode, first) for first in (0, 2) for episode in (1, 2)])
    with replaycli.open(replaycli.convert(path).written.path) as buffer:
        assert buffer[:]["episode_steps"].tolist() == [0, 1, 2, 3] * 2
