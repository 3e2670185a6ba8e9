"""The size of reports, the memory to make them, and the time to open them in Chromium. It needs 3 GB of disk."""

import shutil
import statistics
import sys
import time
from itertools import islice

import numpy as np
from playwright.sync_api import sync_playwright

import replaycli
from benchmarks.harness.camera import EPISODE_ROWS, camera_frames
from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ROWS, make_rows, write_file
from benchmarks.looking import write_copies, write_frames
from tests.browser.conftest import OFFLINE

PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))"
VIEWS = ("overview", "episodes", "episode")


def run(folder):
    data, ours, page = make_rows(), [sys.executable, "-m", "replaycli", "--quiet"], folder / "report.html"
    makers = {
        "10M rows": lambda path: write_copies(path, data),
        "1M rows, in episodes of 4": lambda path: write_file(path, in_episodes_of(4, data)),
        "1M rows, in one episode": lambda path: write_file(path, in_episodes_of(ROWS, data)),
        "20,000 frames of 84x84x4, all noise": lambda path: write_frames(path, data),
        "3,000 rows of two 224x224 cameras": write_cameras,
    }
    lines = ["| | size (MB) | peak memory (MB) | time (s) | inspect and validate (s) | to open each view (s) |"]
    lines.append("|---|---:|---:|---:|---:|---|")
    for name, write in makers.items():
        write(path := folder / "in.h5")
        commands = {command: [*ours, command, path] for command in ("inspect", "validate")}
        *peers, used = time_commands(commands | {"report": [*ours, "report", path, "-o", page]}, rounds=1).values()
        figures = page.stat().st_size / 1e6, used.peak_bytes / 1e6, used.seconds, sum(own.seconds for own in peers)
        opening = ", ".join(f"{seconds:.2f}" for seconds in seconds_to_open(page))
        lines.append("| {} | {:.1f} | {:.0f} | {:.1f} | {:.1f} | {} |".format(name, *figures, opening))
        path.unlink()
    yield "\n".join(lines)


def in_episodes_of(length, data):
    ids, steps = np.divmod(np.arange(ROWS), length)
    ends = {"terminals": np.zeros(ROWS, bool), "timeouts": steps == length - 1}
    return data | ends | {"episode_ids": ids, "episode_steps": steps.astype(np.int32)}


def write_cameras(path):
    frames, steps = camera_frames(), np.arange(EPISODE_ROWS)
    with replaycli.create(path, store_once=True) as live:
        for episode in range(10):
            seen = {name: np.stack(list(islice(frames, EPISODE_ROWS + 1))) for name in ("top", "wrist")}
            now, after = ({name: own[part] for name, own in seen.items()} for part in (np.s_[:-1], np.s_[1:]))
            ends = {"terminals": steps < 0, "timeouts": steps == EPISODE_ROWS - 1}
            live.extend(observations=now, actions=steps, rewards=steps * episode, next_observations=after, **ends)


def seconds_to_open(path):
    """For each view, the median time from asking for its address in a new tab until it is painted."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)

        def once(view):
            with browser.new_page() as page:
                start = time.perf_counter()
                page.goto(f"{path.as_uri()}#{view}")
                page.evaluate(PAINTED)
                return time.perf_counter() - start

        return [statistics.median(once(view) for _ in range(3)) for view in VIEWS]
