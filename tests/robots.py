"""A robot's recordings in which every value follows from the row's number, and pictures that show their own."""

import json
from fractions import Fraction

import numpy as np

LENGTHS = (5, 7, 4)
TASKS = ("stack the cups", "open the drawer", "stack the cups")
JOINTS = ("hip", "knee", "ankle")
BITS = 12


def state_of(row):
    return np.float32([row, row / 4, -row])


def action_of(row):
    return np.float32([row + 0.5, row % 2])


def depth_of(row):
    """In millimetres."""
    return np.full((64, 64, 1), 500 + 700 * row, np.uint16)


def picture_of(number, height=64, width=96):
    """A stripe for each bit, which outlasts any codec, above a band of orange, which shows the order of the colours."""
    picture = np.empty((height, width, 3), np.uint8)
    picture[:] = np.where(number >> (np.arange(width) * BITS // width) & 1, 230, 25)[:, None]
    picture[height // 2 :] = (220, 120, 30)
    return picture


def numbers_in(pictures):
    """The number that each picture shows."""
    height, width = pictures.shape[1:3]
    middles = ((np.arange(BITS) + 0.5) * width / BITS).astype(int)
    return ((pictures[:, height // 4, middles, 1] > 128) @ (1 << np.arange(BITS))).tolist()


def write_video(path, numbers, *, ticks=None, fps=30, codec="libx264", size=(64, 96), **options):
    """Frame n shows `numbers[n]`, at `ticks[n] / fps` seconds."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, Fraction(fps), options)
        (stream.height, stream.width), stream.pix_fmt = size, "yuv420p"
        for tick, number in zip(ticks or range(len(numbers)), numbers, strict=True):
            frame = av.VideoFrame.from_ndarray(picture_of(number, *size), "rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_table(path, columns):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def write_packed(folder, steps, starts=None, *, fps=30, columns=None, features=None):
    """A dataset of format 3.0, with a list of frame numbers for each episode, and its start in the one video, if any.

    Gives the video's path. A column that is None is left out.
    """
    ticks, rows = np.concatenate(steps), range(sum(map(len, steps)))
    values = {
        "observation.state": list(map(state_of, rows)),
        "action": list(map(action_of, rows)),
        "timestamp": np.float32(ticks / fps),
        "episode_index": np.repeat(range(len(steps)), list(map(len, steps))),
    } | (columns or {})
    write_table(
        folder / "data/chunk-000/file-000.parquet", {key: one for key, one in values.items() if one is not None}
    )
    episodes = {"episode_index": range(len(steps)), "length": list(map(len, steps))}
    if starts:
        stops = [start + (max(own) + 1) / fps for start, own in zip(starts, steps, strict=True)]
        zeros = [0] * len(steps)
        clips = {"chunk_index": zeros, "file_index": zeros, "from_timestamp": starts, "to_timestamp": stops}
        episodes |= {f"videos/observation.top/{key}": one for key, one in clips.items()}
    write_table(folder / "meta/episodes/chunk-000/file-000.parquet", episodes)
    info = {
        "codebase_version": "v3.0",
        "fps": fps,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": (features or {}) | ({"observation.top": {"dtype": "video"}} if starts else {}),
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder / "videos/observation.top/chunk-000/file-000.mp4"
