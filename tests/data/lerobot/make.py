"""Writes the datasets beside it with the real library: `v3.0` with lerobot 0.7.1, and `v2.1` with lerobot 0.3.3.

Every value follows from the row's number, as `tests/robots.py` says. Run it from the project's root:

    python -m tests.data.lerobot.make
"""

import shutil
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

from tests.robots import JOINTS, LENGTHS, TASKS, action_of, depth_of, picture_of, state_of

AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (3,), "names": list(JOINTS)},
    "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
    "observation.images.wrist": {"dtype": "image", "shape": (64, 96, 3), "names": AXES},
    "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["lift", "grip"]}},
    "contacts": {"dtype": "int32", "shape": (2, 2), "names": None},
    "operator": {"dtype": "string", "shape": (1,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "next.success": {"dtype": "bool", "shape": (1,), "names": None},
}
DEPTHS = {
    f"observation.depth.{kind}": {"dtype": kind, "shape": (64, 64, 1), "names": AXES, "info": {"is_depth_map": True}}
    for kind in ("video", "image")
}


def write(name, features, lengths):
    root = Path(__file__).parent / name
    dataset = LeRobotDataset.create("tests/arm", fps=30, root=root, robot_type="arm", features=features)
    row = 0
    for length, task in zip(lengths, TASKS, strict=False):
        for step in range(length):
            values = {
                "observation.state": state_of(row),
                "observation.images.top": picture_of(row),
                "observation.images.wrist": picture_of(100 + row),
                "action": action_of(row),
                "contacts": np.arange(row, row + 4, dtype=np.int32).reshape(2, 2),
                "operator": "007",
                "next.reward": np.float32([row / 2]),
                "next.done": np.array([step == length - 1]),
                "next.success": np.array([row == LENGTHS[0] - 1]),
                **dict.fromkeys(DEPTHS, depth_of(row)),
            }
            frame, row = {key: values[key] for key in features}, row + 1
            if CODEBASE_VERSION == "v2.1":
                dataset.add_frame(frame, task)
            else:
                dataset.add_frame(frame | {"task": task})
        dataset.save_episode()
    if CODEBASE_VERSION != "v2.1":
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


if __name__ == "__main__":
    write(CODEBASE_VERSION, FEATURES, LENGTHS)
    if CODEBASE_VERSION != "v2.1":
        write("depth", {"action": FEATURES["action"], **DEPTHS}, [3])
