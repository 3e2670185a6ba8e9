"""Seeded 224x224 frames, as from a camera that moves over a photograph; or those of some videos of your own."""

import os
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

SIDE, FPS, EPISODE_ROWS = 224, 30, 300
VIDEOS = "REPLAYCLI_BENCHMARK_VIDEOS"


def camera_frames():
    """From the mp4 files below the folder that the variable `VIDEOS` names, if it is set."""
    return _filmed(Path(os.environ[VIDEOS])) if VIDEOS in os.environ else _panned()


def _filmed(folder):
    import av

    for path in sorted(folder.rglob("*.mp4")):
        with av.open(str(path)) as video:
            yield from (frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24") for frame in video.decode(video=0))


def _panned():
    """With a sensor's noise, so that no frame recurs."""
    photograph, rng = Image.open(get_sample_data("grace_hopper.jpg")), np.random.default_rng(0)
    for step in count():
        left, top = 80 + 70 * np.sin(step / 47), 120 + 110 * np.sin(step / 71)
        view = photograph.resize((SIDE, SIDE), box=(left, top, left + 350, top + 350))
        yield (np.asarray(view) + rng.integers(-2, 3, (SIDE, SIDE, 3), np.int16)).clip(0, 255).astype(np.uint8)
