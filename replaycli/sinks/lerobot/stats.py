"""The statistics by which LeRobot's policies normalize: of each dimension, or of each colour of a camera."""

import math
from typing import Any

import numpy as np

from replaycli.moments import Moments
from replaycli.schema import Array, Field
from replaycli.sinks.lerobot.features import Feature

QUANTILES = (1, 10, 50, 90, 99)
# Quantiles come from a random sample of rows, and a picture's statistics from a grid of its pixels.
SAMPLED_VALUES, LEAST_SAMPLE = 1 << 19, 64
SAMPLED_SIDE = 32
# Small arrays that outlive the blocks of frames around them keep those from being freed.
MOST_PIECES = 16


class FeatureStats:
    """Of the present episode, and of all that have ended. `rows` is how many will come in all."""

    def __init__(self, feature: Feature, rows: int) -> None:
        self._feature, self._random = feature, np.random.default_rng(0)
        example = self._values(np.zeros((1, *feature.field.shape), feature.field.dtype))
        self._field = Field.of(example)
        self._episode, self._whole, self._per_row = Moments(self._field), Moments(self._field), len(example)
        self._share = max(SAMPLED_VALUES / self._field.size, LEAST_SAMPLE) / (rows * len(example))
        self._sample: list[Array] = []

    def add(self, rows: Array) -> None:
        self._episode.add(values := self._values(rows))
        if len(chosen := values[self._random.random(len(values)) < self._share]):
            self._sample.append(chosen)
        if len(self._sample) > MOST_PIECES:
            self._sample = [np.concatenate(self._sample)]

    def end_episode(self) -> dict[str, Any]:
        """The episode's statistics, which LeRobot's editing tools add up again."""
        episode, self._episode = self._episode, Moments(self._field)
        self._whole.merge(episode)
        return self._listed(episode)

    def of_all(self) -> dict[str, Any]:
        ordered = np.sort(np.concatenate(self._sample), axis=0).astype(np.float64)
        # NaN is sorted last.
        last = np.maximum((~np.isnan(ordered)).sum(axis=0, keepdims=True) - 1, 0)
        places = {f"q{share:02}": np.round(last * share / 100).astype(int) for share in QUANTILES}
        quantiles = {key: np.take_along_axis(ordered, own, axis=0)[0].tolist() for key, own in places.items()}
        return self._listed(self._whole) | quantiles

    def _values(self, rows: Array) -> Array:
        if not self._feature.is_camera:
            return rows.reshape(len(rows), *(rows.shape[1:] or (1,)))
        pictures = self._feature.pictures(rows)
        down, across = (math.ceil(side / SAMPLED_SIDE) for side in pictures.shape[1:3])
        return pictures[:, ::down, ::across].reshape(-1, pictures.shape[3], 1, 1) / 255

    def _listed(self, moments: Moments) -> dict[str, Any]:
        found = moments.result()
        listed = {key: getattr(found, key).tolist() for key in ("min", "max", "mean", "std")}
        return listed | {"count": [moments.rows // self._per_row]}
