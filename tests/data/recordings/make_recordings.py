"""Writes the same three episodes with RLlib, imitation and datasets. Run it with `rllib` or `datasets`.

Made with ray 2.61, msgpack-numpy 0.4, imitation 1.0 and datasets 5.2. No cluster is started, so Parquet is written by
pyarrow, from the rows and types that RLlib hands to Ray Data.
"""

import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
LENGTHS, IDS = (5, 3, 4), (912_345_678_901_234_567, 17, 555)


def episodes():
    """Step t of episode n sees [n, t], acts t % 3, and gets 10 n + t. The second episode is truncated."""
    for number, length in enumerate(LENGTHS):
        steps = np.arange(length + 1)
        states = np.stack([np.full(length + 1, number), steps], 1).astype(np.float32)
        yield number, states, steps[:-1] % 3, 10.0 * number + steps[:-1]


def rllib_batch(number, states, actions, rewards):
    from ray.rllib.policy.sample_batch import SampleBatch

    steps = np.arange(len(actions))
    last = steps == steps[-1]
    return SampleBatch(
        obs=states[:-1],
        new_obs=states[1:],
        actions=actions,
        prev_actions=np.roll(actions, 1),
        rewards=rewards,
        prev_rewards=np.roll(rewards, 1),
        terminateds=last & (number != 1),
        truncateds=last & (number == 1),
        infos=np.array([{"speed": int(step)} for step in steps]),
        eps_id=np.full(len(steps), IDS[number]),
        agent_index=np.zeros(len(steps), int),
        t=steps,
    )


def write_json(name, batches, **options):
    from ray.rllib.offline.json_writer import JsonWriter

    writer = JsonWriter(str(HERE / name), **options)
    for batch in batches:
        writer.write(batch)
    writer.cur_file.close()


def write_parquet(name, table):
    import pyarrow.parquet

    (HERE / name).mkdir()
    half = len(table) // 2
    for task, part in enumerate((table[:half], table[half:])):
        pyarrow.parquet.write_table(part, HERE / name / f"1_{task:06}_000000.parquet", write_statistics=False)


def with_rllib():
    import msgpack
    import msgpack_numpy
    import pyarrow
    from ray.data._internal.tensor_extensions.arrow import ArrowTensorArray
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.offline.json_writer import _to_json_dict
    from ray.rllib.policy.sample_batch import concat_samples
    from ray.rllib.utils.compression import pack

    whole = concat_samples([rllib_batch(*episode) for episode in episodes()])
    batches = [whole.slice(start, stop) for start, stop in ((0, 4), (4, 7), (7, 12))]
    write_json("rllib_json", batches, max_file_size=900)
    write_json("rllib_one_policy", [batch.as_multi_agent() for batch in batches], compress_columns=[])
    rows = [_to_json_dict(batch, ["obs", "new_obs"]) for batch in batches]
    write_parquet("rllib_parquet_batches", pyarrow.Table.from_pylist(rows))

    columns = {key: whole[key] for key in ("actions", "rewards", "terminateds", "truncateds")}
    columns |= {"eps_id": [f"{number:032x}" for number in whole["eps_id"]], "agent_id": [None] * len(whole)}
    packed = {key: list(map(pack, whole[key])) for key in ("obs", "new_obs")}
    write_parquet("rllib_parquet_packed", pyarrow.table(columns | packed))
    tensors = {key: ArrowTensorArray.from_numpy(whole[key][:, :, None]) for key in ("obs", "new_obs")}
    write_parquet("rllib_parquet_tensors", pyarrow.table(columns | tensors))

    stretches = []
    for number, states, actions, rewards in episodes():
        episode = SingleAgentEpisode(f"{IDS[number]:032x}")
        episode.add_env_reset(states[0])
        for step, (action, reward) in enumerate(zip(actions, rewards, strict=True)):
            if step == 2:
                stretches.append(episode)
                episode = episode.cut(len_lookback_buffer=1)
            end = step == len(actions) - 1
            flags = {"terminated": end and number != 1, "truncated": end and number == 1}
            episode.add_env_step(states[step + 1], action, reward, {"speed": step}, **flags)
        stretches.append(episode)
    items = [msgpack.packb(one.get_state(), default=msgpack_numpy.encode) for one in stretches]
    write_parquet("rllib_parquet_episodes", pyarrow.table({"item": items}))


def with_datasets():
    import datasets
    from imitation.data import huggingface_utils, types

    trajectories = []
    for number, states, actions, rewards in episodes():
        infos = [{"speed": step} for step in range(len(actions))]
        infos[-1] |= {"terminal_observation": states[-1], "TimeLimit.truncated": number == 1}
        trajectories.append(types.TrajectoryWithRew(states, actions, np.array(infos), True, rewards))
    # This is all that serialize.save does, whose module needs Stable-Baselines3.
    huggingface_utils.trajectories_to_dataset(trajectories).save_to_disk(HERE / "imitation")
    bare = [types.Trajectory(one.obs, one.acts, None, number != 1) for number, one in enumerate(trajectories)]
    huggingface_utils.trajectories_to_dataset(bare).save_to_disk(HERE / "imitation_shards", num_shards=3)

    rows = [
        {"episode": number, "obs": states[step, :, None], "action": int(action), "reward": rewards[step]}
        for number, states, actions, rewards in episodes()
        for step, action in enumerate(actions)
    ]
    features = datasets.Features(
        episode=datasets.Value("int32"),
        obs=datasets.Array2D((2, 1), "float32"),
        action=datasets.ClassLabel(names=["wait", "left", "right"]),
        reward=datasets.Value("float64"),
    )
    info = datasets.DatasetInfo(description="Three short walks.", license="CC0-1.0", features=features)
    splits = {
        "train": datasets.Dataset.from_list(rows, info=info),
        "test": datasets.Dataset.from_list(rows[:5], info=info),
    }
    datasets.DatasetDict(splits).save_to_disk(HERE / "splits")


if __name__ == "__main__":
    {"rllib": with_rllib, "datasets": with_datasets}[sys.argv[1]]()
