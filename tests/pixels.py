"""Seeded rows of frames: stacked as Atari's wrappers stack them, or from cameras."""

import numpy as np

from tests.support import make_rows

SIDE = 20


def frame(episode, step, shape=(SIDE, SIDE)):
    return np.random.default_rng([episode, step]).integers(256, size=shape, dtype=np.uint8)


def stack(episode, step, *, count=4, axis=0, shape=(1, SIDE, SIDE)):
    """The last frames of an episode, whose first stands in for those before it."""
    return np.concatenate([frame(episode, max(step - age, 0), shape) for age in reversed(range(count))], axis)


def photo(episode, step, shape=(48, 64)):
    """A smooth picture in colour, which JPEG keeps well."""
    rows, columns = np.indices(shape)
    waves = [np.sin(rows / (7 + channel) + step / 3) * np.cos(columns / 9 + channel + episode) for channel in range(3)]
    return (128 + 100 * np.stack(waves, -1)).astype(np.uint8)


def pixel_rows(observe=stack, lengths=(30, 1, 25, 40)):
    """`observe(episode, step)` gives an array, or a dict of them."""
    rows = {name: values for name, values in make_rows(lengths).items() if "observations" not in name}
    places = list(zip(rows["episode_ids"].tolist(), rows["episode_steps"].tolist(), strict=True))
    for name, late in (("observations", 0), ("next_observations", 1)):
        seen = [observe(episode, step + late) for episode, step in places]
        if isinstance(seen[0], dict):
            rows |= {f"{name}/{key}": np.stack([one[key] for one in seen]) for key in seen[0]}
        else:
            rows[name] = np.stack(seen)
    return rows


def cameras(episode, step):
    depth = photo(episode, step)[..., 0].astype(np.float32) / 100
    state = np.float32([episode, step])
    return {"top": photo(episode, step), "wrist": photo(episode + 50, step), "depth": depth, "state": state}
