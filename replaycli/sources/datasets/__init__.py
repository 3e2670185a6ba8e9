"""Readers for the formats in which datasets are published. Each is a `DatasetFormat`, listed in `DATASETS`.

These formats state their episodes and roles, and their frames are costly to decode, so nothing is detected or sampled.
"""

from pathlib import Path
from typing import Protocol

from replaycli.sources.datasets import diffusion_policy, dopamine, lerobot, rlds
from replaycli.sources.datasets.dataset import Dataset
from replaycli.sources.files.opened import Loading


class DatasetFormat(Protocol):
    """What each module here provides."""

    def recognises(self, path: Path, depth: int) -> bool:
        """Whether a file or folder, or one within `depth` below, is in this format. It is quick and imports nothing."""

    def read(self, path: Path, loading: Loading) -> Dataset:
        """Its columns, which stay on disk until their rows are wanted."""


DATASETS: dict[str, DatasetFormat] = {
    "lerobot": lerobot,
    "rlds": rlds,
    "dopamine": dopamine,
    "diffusion-policy": diffusion_policy,
}
