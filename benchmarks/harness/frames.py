"""Seeded 84x84 frames for the benchmarks of images: Atari games, played at random."""

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms

from benchmarks.harness.data import make_rows

SIDE = 84
GAMES = ("breakout", "ms_pacman", "seaquest", "space_invaders")
FRAMES_A_GAME = 500


def make_frame_rows(rows):
    """Format 1's fields, with frames as observations. The frames repeat, which no codec sees across chunks."""
    frames = np.concatenate([_play(game) for game in GAMES])
    data, places = make_rows(rows), np.arange(rows)
    data["observations"], data["next_observations"] = frames[places % len(frames)], frames[(places + 1) % len(frames)]
    data["actions"] = np.random.default_rng(0).integers(18, size=rows)
    return data


def _play(game):
    ALEInterface.setLoggerMode(LoggerMode.Error)
    console, rng = ALEInterface(), np.random.default_rng(0)
    console.setInt("random_seed", 0)
    console.setInt("frame_skip", 4)
    console.loadROM(roms.get_rom_path(game))
    actions, frames = console.getMinimalActionSet(), []
    for choice in rng.integers(len(actions), size=FRAMES_A_GAME):
        console.act(actions[choice])
        if console.game_over():
            console.reset_game()
        frames.append(_shrunk(console.getScreenGrayscale().squeeze()))
    return np.stack(frames)


def _shrunk(screen):
    """Each pixel is the mean of the screen's pixels that fall into it."""
    for axis, length in enumerate(screen.shape):
        edges = np.linspace(0, length, SIDE + 1).astype(int)
        screen = np.add.reduceat(screen, edges[:-1], axis, float) / np.expand_dims(np.diff(edges), 1 - axis)
    return screen.round().astype(np.uint8)
