"""Seeded 84x84 frames for the benchmarks of images: Atari games, played at random."""

from itertools import islice

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms

from benchmarks.harness.data import make_rows

SIDE, STACK = 84, 4
GAMES = ("breakout", "ms_pacman", "seaquest", "space_invaders")
FRAMES_A_GAME = 500


def make_frame_rows(rows):
    """Format 1's fields, with frames as observations. The frames repeat, which no codec sees across chunks."""
    frames = np.stack([frame for game in GAMES for _, frame, *_ in islice(_play(game), FRAMES_A_GAME)])
    data, places = make_rows(rows), np.arange(rows)
    data["observations"], data["next_observations"] = frames[places % len(frames)], frames[(places + 1) % len(frames)]
    data["actions"] = np.random.default_rng(0).integers(18, size=rows)
    return data


def make_stacked_rows(rows):
    """Format 1's fields, with stacks of 4 frames on the first axis. Each game plays on, so no run of frames recurs."""
    steps = [step for game in GAMES for step in islice(_play(game), rows // len(GAMES))]
    before, after, actions, rewards, terminals = map(np.array, zip(*steps, strict=True))
    timeouts = (np.arange(1, rows + 1) % (rows // len(GAMES)) == 0) & ~terminals
    starts = np.append(True, (terminals | timeouts)[:-1])
    ids, first = np.cumsum(starts) - 1, np.maximum.accumulate(np.where(starts, np.arange(rows), 0))
    # An episode's first frame is repeated to fill its stack, as gymnasium does it.
    stacks = before[np.maximum(np.arange(rows)[:, None] + np.arange(1 - STACK, 1), first[:, None])]
    return {
        "observations": stacks,
        "actions": actions,
        "rewards": rewards.astype(np.float32),
        "next_observations": np.concatenate([stacks[:, 1:], after[:, None]], axis=1),
        "terminals": terminals,
        "timeouts": timeouts,
        "episode_ids": ids,
        "episode_steps": (np.arange(rows) - first).astype(np.int32),
    }


def _play(game):
    """Steps without end, as (frame, next frame, action, reward, terminal)."""
    ALEInterface.setLoggerMode(LoggerMode.Error)
    console, rng = ALEInterface(), np.random.default_rng(0)
    console.setInt("random_seed", 0)
    console.setInt("frame_skip", 4)
    console.loadROM(roms.get_rom_path(game))
    actions = console.getMinimalActionSet()
    while True:
        console.reset_game()
        frame = _shrunk(console.getScreenGrayscale().squeeze())
        while not console.game_over():
            reward = console.act(actions[choice := rng.integers(len(actions))])
            before, frame = frame, _shrunk(console.getScreenGrayscale().squeeze())
            yield before, frame, choice, reward, console.game_over()


def _shrunk(screen):
    """Each pixel is the mean of the screen's pixels that fall into it."""
    for axis, length in enumerate(screen.shape):
        edges = np.linspace(0, length, SIDE + 1).astype(int)
        screen = np.add.reduceat(screen, edges[:-1], axis, float) / np.expand_dims(np.diff(edges), 1 - axis)
    return screen.round().astype(np.uint8)
