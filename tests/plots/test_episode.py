"""`plot --kind episode`, as a picture and as a movie."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

import replaycli
from replaycli.plots import episode
from replaycli.plots.episode_drawing import strip_length
from replaycli.stats.cameras import Camera
from replaycli.store import buffer
from tests.described import write_described
from tests.support import make_rows, run

ROWS = make_rows()
SHADES = np.arange(33, dtype=np.uint8) * 6 + 40
CAMERAS = {
    "left": np.tile(SHADES[:, None, None], (1, 17, 19)),
    "tiny_image": np.tile(np.column_stack([SHADES, 255 - SHADES, 0 * SHADES])[:, None, None], (1, 3, 5, 1)),
}

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_described("a.h5", {"task": ["lift"] * 33}, rows=ROWS | CAMERAS, names=("x", "y", "z"), card={"fps": 30})


def panels_of(drawn):
    return {axes.get_title("left"): axes for axes in drawn.figure.axes}


def test_a_trace_and_a_strip():
    drawn = replaycli.plot("a.h5", kind="episode", episode=-2, fields=["obs[1]", "left", "task"])
    panels = panels_of(drawn)
    assert (list(panels), drawn.episode, drawn.labels) == (["left", "obs.y"], 2, {"task": ("lift",)})
    np.testing.assert_array_equal(drawn.traces["obs.y"], ROWS["observations"][19:24, 1])
    np.testing.assert_array_equal(panels["obs.y"].lines[0].get_xydata().T, [range(5), drawn.traces["obs.y"]])
    assert [image.get_array()[0, 0] for image in panels["left"].images] == SHADES[19:24].tolist()
    first, facts, task = drawn.figure.texts[0].get_text().splitlines()
    assert (first, task) == ("a.h5, episode 2", "task: lift")
    assert f"5 steps, return {ROWS['rewards'][19:24].sum():.4g}" in facts


@pytest.mark.campaign
def test_gaps_fillers_violations_and_values_that_are_not_finite():
    steps = np.arange(33)
    more = {"rewards": np.where(steps == 1, np.inf, 0.5), "costs": 1.0 * np.isin(steps, [2, 5])}
    more |= {"lives": steps * (steps != 2), "lives_known": steps != 2}
    write_described("b.h5", rows={name: rows[[0, 1, 2, 5]] for name, rows in (ROWS | more).items()})
    drawn = replaycli.plot("b.h5", kind="episode", fields=["rewards", "lives"])
    rewards, lives = panels_of(drawn).values()
    np.testing.assert_array_equal(lives.lines[0].get_ydata(), [0, 1, np.nan, np.nan, np.nan, 5])
    assert rewards.lines[-2].get_xdata().tolist() == [1]
    spans = [[tuple(path.get_extents().intervalx) for path in own.get_paths()] for own in lives.collections]
    assert spans == [[(1.5, 2.5), (4.5, 5.5)], [(2.5, 4.5)]]
    key = [text.get_text() for text in drawn.figure.legends[0].get_texts()]
    assert key == ["not finite", "violation", "missing steps", "cut off"]
    assert "1 in rewards" in drawn.notes[0]


@pytest.mark.campaign
def test_a_long_observation_leaves_room_for_the_rest(monkeypatch):
    monkeypatch.setattr(episode, "MOST_TRACES", 5)
    drawn = replaycli.plot("a.h5", kind="episode")
    assert list(drawn.traces) == ["obs.x", "act[0]", "rewards", "costs", "task"]
    assert "without obs.y and the 1 after it, act[1]" in drawn.notes[0]
    assert "3 dimensions not drawn" in drawn.figure.texts[0].get_text()


def test_text_that_never_changes_has_a_panel_if_nothing_else_is_drawn():
    drawn = replaycli.plot("a.h5", kind="episode", fields=["task"], labels=[""])
    assert [text.get_text() for text in panels_of(drawn)["task"].get_yticklabels()] == ["lift"]
    assert drawn.figure.texts[0].get_text().startswith("episode 0")


def test_stairs_stay_out_of_a_gap():
    write_described("b.h5", rows={name: rows[[0, 1, 5, 6]] for name, rows in ROWS.items()})
    (axes,) = replaycli.plot("b.h5", kind="episode", fields=["episode_steps"]).figure.axes
    corners = axes.lines[0].get_path().vertices
    assert set(corners[~np.isnan(corners[:, 1]), 0]) == {0, 0.5, 1.5, 4.5, 5.5, 6}


def test_one_violation_shows_in_a_long_episode(monkeypatch):
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 10_000)
    steps = np.arange(10_000)
    rows = {"observations": 0 * steps, "actions": 0 * steps, "costs": 1.0 * (steps == 4321), "terminals": steps == 9999}
    replaycli.convert(rows, "long.h5")
    drawn = replaycli.plot("long.h5", kind="episode", fields=["obs"])
    drawn.figure.savefig("long.png", dpi=100)
    pixels = np.asarray(Image.open("long.png")).astype(int)
    line = pixels[len(pixels) // 2]
    assert (line[:, 0] - line[:, 2]).max() > 10


def test_frames_grow_where_there_are_few_panels():
    camera = Camera("top", "top", (36, 48, 3), 0)
    assert [strip_length([camera], panels, (3.3, 2.5)) for panels in (0, 1, 8)] == [3, 4, 7]


def test_the_cameras_frames_of_a_step_stand_in_one_column():
    drawn = replaycli.plot("a.h5", kind="episode", episode=2, fields=[*CAMERAS], size=(12, 3))
    upper, lower = drawn.figure.axes
    np.testing.assert_allclose(upper.bbox.intervalx, lower.bbox.intervalx, atol=1)


def gif_frames(path):
    with Image.open(path) as movie:
        frames = [(np.asarray(one.convert("RGB")), one.info["duration"]) for one in ImageSequence.Iterator(movie)]
    return [pixels for pixels, _ in frames], sum(duration for _, duration in frames) / 1000


def mp4_frames(path):
    with pytest.importorskip("av").open(str(path)) as movie:
        return [frame.to_ndarray(format="rgb24") for frame in movie.decode()], movie.duration / 1e6


@pytest.mark.parametrize("suffix", ["gif", pytest.param("mp4", marks=pytest.mark.campaign)])
def test_a_movie_has_each_row_s_cameras_at_the_card_s_rate(suffix):
    if suffix == "mp4":
        pytest.importorskip("av")
    drawn = replaycli.plot("a.h5", f"a.{suffix}", kind="episode", episode=1, size=(4.25, 2.75))
    frames, seconds = (gif_frames if suffix == "gif" else mp4_frames)(drawn.picture)
    assert (len(frames), seconds) == (12, pytest.approx(12 / 30, abs=0.005))
    assert frames[0].shape[:2] == ((275, 425) if suffix == "gif" else (276, 426))
    for name, axes in panels_of(drawn).items():
        x, y = axes.bbox.get_points().mean(axis=0).astype(int)
        expected = CAMERAS[name][7:19, 0, 0].reshape(12, -1) + np.zeros(3)
        np.testing.assert_allclose([frame[-y, x] for frame in frames], expected, atol=4)


@pytest.mark.campaign
def test_without_cameras_a_line_moves_along_the_traces():
    write_described("b.h5")
    assert run("plot", "b.h5", "--kind", "episode", "--field", "rewards", "--fps", 200, "-o", "b.gif").exit_code == 0
    frames, seconds = gif_frames("b.gif")
    still = np.median(frames, axis=0)
    places = [(abs(frame - still) > 128).sum(axis=(0, 2)).argmax() for frame in frames]
    assert seconds == 7 / 50
    assert min(np.diff(places)) > 50
    assert np.ptp(np.diff(places)) <= 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"episode": 4}, replaycli.RowIndexError, "it has 4 episodes"),
        ({"episode": 1.5}, replaycli.UsageError, "a whole number"),
        ({"episode": 1, "kind": "returns"}, replaycli.UsageError, "goes with --kind episode"),
        ({"by": "task"}, replaycli.UsageError, "one episode of one file"),
        ({"fps": 5}, replaycli.UsageError, "is for a movie"),
        ({"fps": 0, "output": "a.gif"}, replaycli.UsageError, "from 0.01 to 1000"),
        ({"output": "a.mp4"}, replaycli.ReplayError, r"pip install 'replaycli\[formats\]'"),
    ],
)
def test_refusals_leave_nothing(monkeypatch, options, error, words):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(error, match=words):
        replaycli.plot("a.h5", **{"kind": "episode"} | options)
    assert [path.name for path in Path().iterdir()] == ["a.h5"]
