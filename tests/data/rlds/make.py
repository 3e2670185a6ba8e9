"""Writes the datasets here with tensorflow-datasets 4.9, and beside them what it reads back. Needs TensorFlow."""

import json
import os
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True
HERE, F, rng = Path(__file__).parent, tfds.features, np.random.default_rng(0)
FLAGS = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)


def flags(step, length, terminates):
    is_last = step == length - 1
    return {"is_first": step == 0, "is_last": is_last, "is_terminal": is_last and terminates}


def kinds_step(step, length, number):
    """Every kind of value, with a last step that holds only the final observation."""
    acts = step < length - 1
    ramp = np.add.outer(np.arange(16), np.arange(16))[..., None] * [1, 2, 3] + 20 * step + 7 * number
    observation = {
        "camera": ramp.astype(np.uint8),
        "mask": rng.integers(0, 256, (4, 5, 1), np.uint8),
        "any_size": rng.integers(0, 256, (3, 2, 3), np.uint8),
        "depth": {"mm": rng.integers(0, 65536, (4, 5, 1), np.uint16), "m": rng.random((4, 5, 1), np.float32)},
        "exact": rng.normal(size=(2, 2)),
        "rounded": rng.normal(size=2),
        "raw": rng.integers(-300, 300, 3, np.int16),
        "grid": rng.integers(0, 256, (2, 3), np.uint8),
        "signed": rng.integers(-(2**63), 2**63, 2),
        "id": rng.integers(2**63, 2**64, dtype=np.uint64),
        "touching": rng.random(2) < 0.5,
    }
    return flags(step, length, number % 2 == 0) | {
        "observation": observation,
        "action": {"move": rng.random(2, np.float32) * acts, "grip": np.int32(-step * acts)},
        "reward": np.float32(rng.normal() * acts),
        "discount": np.float32(acts),
        "instruction": ["öffne die Tür", "pick up 2"][number % 2],
        "clock": np.int64(100 * number + step),
        "phase": int(acts),
        "contacts": list(rng.random((step % 3, 2), np.float32)),
        "cloud": rng.random((1 + (step + number) % 4, 3), np.float32),
        "patch": rng.integers(0, 9, (1 + step % 2, 2), np.int32),
    }


KINDS = FLAGS | {
    "observation": {
        "camera": F.Image(shape=(16, 16, 3), encoding_format="jpeg", doc="From above."),
        "mask": F.Image(shape=(4, 5, 1), encoding_format="png"),
        "any_size": F.Image(),
        "depth": {"mm": F.Image(shape=(4, 5, 1), dtype=np.uint16), "m": F.Image(shape=(4, 5, 1), dtype=np.float32)},
        "exact": F.Tensor(shape=(2, 2), dtype=np.float64, encoding="zlib"),
        "rounded": F.Tensor(shape=(2,), dtype=np.float64),
        "raw": F.Tensor(shape=(3,), dtype=np.int16, encoding="bytes"),
        "grid": F.Tensor(shape=(2, 3), dtype=np.uint8),
        "signed": F.Tensor(shape=(2,), dtype=np.int64),
        "id": F.Scalar(dtype=np.uint64),
        "touching": F.Tensor(shape=(2,), dtype=np.bool_),
    },
    "action": {"move": F.Tensor(shape=(2,), dtype=np.float32), "grip": np.int32},
    "reward": np.float32,
    "discount": np.float32,
    "instruction": F.Text(),
    "clock": np.int64,
    "phase": F.ClassLabel(names=["rest", "work"]),
    "contacts": F.Sequence(F.Tensor(shape=(2,), dtype=np.float32)),
    "cloud": F.Tensor(shape=(None, 3), dtype=np.float32, encoding="bytes"),
    "patch": F.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"),
}


def demos_step(step, length, number):
    """As in much of Open X-Embodiment: the last step has a real action, and the reward for success."""
    return flags(step, length, True) | {
        "observation": {"image": rng.integers(0, 256, (4, 4, 3), np.uint8), "state": rng.normal(size=3)},
        "action": rng.random(2, np.float32),
        "reward": np.float32(step == length - 1),
        "task": f"task {number}",
    }


DEMOS = FLAGS | {
    "observation": {
        "image": F.Image(shape=(4, 4, 3)),
        "state": F.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
    },
    "action": F.Tensor(shape=(2,), dtype=np.float32),
    "reward": np.float32,
    "task": F.Text(),
}


def write(name, steps, make_step, splits):
    folder = HERE / name / "1.0.0"
    folder.mkdir(parents=True)
    details = {"path": F.Text(), "seed": np.int64, "tags": F.Sequence(np.int32)}
    features = F.FeaturesDict({"steps": F.Dataset(steps), "episode_metadata": details})
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), name)
    info = tfds.core.DatasetInfo(builder=identity, features=features, description="Made up.", license="CC0")
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=2)
    writer.initialize_splits(list(splits))
    for split, lengths in splits.items():
        for number, length in enumerate(lengths):
            episode = [make_step(step, length, number) for step in range(length)]
            own = {"path": f"{split}/{number}", "seed": 10 + number, "tags": [5] * (1 + number)}
            writer.add_examples({split: [{"steps": episode, "episode_metadata": own}]})
    writer.close_all()
    # TFDS's builders name their shards like this, and its sequential writer without the count.
    stated = json.loads((folder / "dataset_info.json").read_text())
    for split in stated["splits"] if name == "kinds" else ():
        split["filepathTemplate"] = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
        for shard in folder.glob(f"*-{split['name']}.tfrecord-?????"):
            shard.rename(f"{shard}-of-{len(split['shardLengths']):05}")
    (folder / "dataset_info.json").write_text(json.dumps(stated, indent=1))
    (folder / "features.json").write_text(json.dumps(json.loads((folder / "features.json").read_text())))
    for split in splits:
        save_truth(folder, split, HERE / f"{name}-{split}.npz")
    return features


def save_truth(folder, split, path):
    """Each key's values over all steps. Those whose lengths vary are joined, beside `lengths/KEY`."""
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    episodes = list(tfds.builder_from_directory(str(folder)).as_dataset(split=split, read_config=config))
    steps = [tfds.core.utils.flatten_nest_dict(step) for episode in episodes for step in episode["steps"]]
    truth = {}
    for key in steps[0]:
        values = [step[key].numpy() for step in steps]
        if steps[0][key].dtype == tf.string:
            truth[key] = np.array([value.decode() for value in values])
        elif len({np.shape(value) for value in values}) > 1:
            truth |= {key: np.concatenate(values), f"lengths/{key}": np.array([len(value) for value in values])}
        else:
            truth[key] = np.array(values)
    np.savez_compressed(path, **truth)


def oldest_spelling(feature):
    """As TFDS wrote features.json before it had protobufs for them."""
    if isinstance(feature, F.FeaturesDict):
        content = {key: oldest_spelling(member) for key, member in feature.items()}
    elif isinstance(feature, F.Sequence):
        content = {"feature": oldest_spelling(feature.feature), "length": None}
    elif isinstance(feature, F.Text):
        content = {}
    else:
        content = {"shape": list(feature.shape), "dtype": np.dtype(feature.np_dtype).name}
        content |= {"encoding_format": None} if isinstance(feature, F.Image) else {"encoding": feature._encoding.value}
    return {"type": f"{type(feature).__module__}.{type(feature).__name__}", "content": content}


write("kinds", KINDS, kinds_step, {"train": [4, 3, 5], "test": [2]})
demos = write("demos", DEMOS, demos_step, {"train": [3, 1, 4]})
for name, spelling in {"older": demos.to_json(), "oldest": oldest_spelling(demos)}.items():
    (HERE / f"demos-features-{name}.json").write_text(text := json.dumps(spelling))
    assert repr(F.FeatureConnector.from_json(json.loads(text))) == repr(demos)
