"""Random 224x224 camera frames: as JPEG, and from the videos that LeRobotDataset made. It needs `lerobot`."""

from itertools import islice

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import replaycli
from benchmarks.harness.camera import EPISODE_ROWS, FPS, SIDE, camera_frames
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.tables import OURS, ratio_table, versions
from replaycli.store.paths import bytes_on_disk

EPISODES, BATCH_SIZE = 10, 32
CAMERA, PEER = "observation.images.top", "LeRobotDataset"
FEATURES = {
    CAMERA: {"dtype": "video", "shape": (SIDE, SIDE, 3), "names": ["height", "width", "channels"]},
    "action": {"dtype": "float32", "shape": (7,), "names": None},
}


def run(folder):
    root, frames, rng = folder / "lerobot", camera_frames(), np.random.default_rng(0)
    recorder = LeRobotDataset.create("local/camera", fps=FPS, root=root, features=FEATURES)
    for _ in range(EPISODES):
        for frame in islice(frames, EPISODE_ROWS):
            recorder.add_frame({CAMERA: frame, "action": rng.random(7, np.float32), "task": "look"})
        recorder.save_episode()
    recorder.finalize()
    peer = LeRobotDataset("local/camera", root=root)
    paths = {name: folder / f"{name}.h5" for name in ("jpeg", "none")}
    for name, path in paths.items():
        replaycli.convert(root, path, compression=name)
    sampler = replaycli.UniformSampler(replaycli.open(paths["jpeg"]), seed=0, fields=["observations", "actions"])
    batch = sampler.sample(1)
    theirs = peer[int(batch["indices"][0])][CAMERA].permute(1, 2, 0).numpy() * 255
    assert np.abs(batch["observations"][0] - theirs).mean() < 3
    contenders = {
        OURS: lambda: sampler.sample(BATCH_SIZE),
        # LeRobotDataset gives floats, with channels first.
        f"{OURS}, as floats": lambda: np.divide(
            sampler.sample(BATCH_SIZE)["observations"].transpose(0, 3, 1, 2), np.float32(255)
        ),
        PEER: lambda: [peer[row] for row in rng.integers(len(peer), size=BATCH_SIZE).tolist()],
    }
    yield ratio_table(f"{BATCH_SIZE} frames", "ms", time_calls(contenders, turn_seconds=0.3), targets={PEER: 3})
    sizes = {OURS: paths["jpeg"], PEER: root, f"{OURS}, uncompressed": paths["none"]}
    yield ratio_table("a row", "kB", {name: bytes_on_disk(path) / len(peer) for name, path in sizes.items()})
    yield versions("lerobot", "torchcodec", "pillow")
