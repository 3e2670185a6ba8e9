"""The peak memory of converting LeRobot, RLDS, zarr and Dopamine, at two sizes. It needs 5 GB of disk."""

import gzip
import sys
from itertools import islice

import numpy as np

import replaycli
from benchmarks.harness.camera import EPISODE_ROWS, FPS, SIDE, camera_frames
from benchmarks.harness.clocks import time_commands
from replaycli.images import encoded
from tests.sources.datasets.tfrecords import episode, tensor, write_rlds

EPISODES, MOST_BYTES = (4, 40), 400e6
# As many bytes of 84x84 frames as of the camera's.
ATARI_FRAMES_A_ROW = 21


def run(folder):
    output, lines = folder / "out.h5", ["| | 0.2 GB of frames (MB) | 1.8 GB (MB) | at most 400 MB | 1.8 GB (s) |"]
    lines.append("|---|---:|---:|---|---:|")
    small, large = (write_sources(folder / str(count), count) for count in EPISODES)
    for name in small:
        for flags in ([], ["--compression", "jpeg"]) if name != "Dopamine" else ([],):
            commands = {
                size: [sys.executable, "-m", "replaycli", "convert", own[name], *flags, "-o", output, "--quiet"]
                for size, own in enumerate((small, large))
            }
            one, other = time_commands(
                commands, rounds=1, before_each=lambda _: output.unlink(missing_ok=True)
            ).values()
            verdict = "met" if max(one.peak_bytes, other.peak_bytes) <= MOST_BYTES else "MISSED"
            peaks = f"{one.peak_bytes / 1e6:.0f} | {other.peak_bytes / 1e6:.0f}"
            lines.append(f"| {name}{', to JPEG' * bool(flags)} | {peaks} | {verdict} | {other.seconds:.0f} |")
    yield "\n".join(lines)


def write_sources(folder, episodes):
    folder.mkdir()
    frames, steps, files = camera_frames(), np.arange(EPISODE_ROWS), []
    with replaycli.create(plain := folder / "plain.h5", episodes * EPISODE_ROWS, store_once=True) as live:
        for _ in range(episodes):
            seen = np.stack(list(islice(frames, EPISODE_ROWS + 1)))
            ends = steps == EPISODE_ROWS - 1
            live.extend(observations=seen[:-1], actions=steps / 1, next_observations=seen[1:], terminals=ends)
            files.append(episode(steps + 1, observation=[encoded(frame, lossy=True)[0] for frame in seen[:-1]]))
    found = {
        "LeRobot": replaycli.export(plain, to="lerobot", fps=FPS).path,
        "zarr": replaycli.export(plain, to="zarr", map="obs=img,action=action").path,
        "RLDS": write_rlds(folder / "rlds", files, observation=tensor("uint8", SIDE, SIDE, 3, kind="image")),
        "Dopamine": write_checkpoint(folder / "replay_logs", episodes * EPISODE_ROWS * ATARI_FRAMES_A_ROW),
    }
    plain.unlink()
    return found


def write_checkpoint(folder, rows):
    """A ring that has wrapped. Each frame shows its number, so none recurs."""
    folder.mkdir()
    frames = np.ones((rows, 84, 84), np.uint8)
    frames[:, 0, :8] = np.arange(rows).view(np.uint8).reshape(rows, 8)
    stores = {"observation": frames, "action": np.ones(rows, np.int32), "reward": np.zeros(rows, np.float32)}
    stores["terminal"] = (np.arange(rows) % 1000 == 999).astype(np.uint8)
    arrays = {f"$store$_{name}": values for name, values in stores.items()} | {"add_count": rows + rows // 3}
    for name, values in arrays.items():
        with gzip.open(folder / f"{name}_ckpt.0.gz", "wb", compresslevel=1) as file:
            np.save(file, values)
    return folder
