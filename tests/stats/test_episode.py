"""One episode's traces and frames."""

import numpy as np
import pytest

import replaycli
from replaycli.stats.episode import Episode, contents_of
from tests.described import write_described
from tests.support import make_rows, write_rows

ROWS = make_rows()
FILM = np.random.default_rng(0).integers(256, size=(37, 17, 20, 3), dtype=np.uint8)
GREY = FILM[..., 0]


def stacked(film, count, axis, order=1):
    """33 rows, whose newest frames are the film's last 33."""
    return np.stack([film[4 - age : 37 - age] for age in range(count)[::-order]], axis)


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 8)


def read(path, number, wanted=None):
    with replaycli.open(path) as buffer:
        traces, _ = contents_of(buffer, replaycli.Reporter(), wanted)
        episode = Episode(buffer, number)
        return [trace.label for trace in traces], episode, episode.read(traces)


def test_traces_have_names_and_the_episode_s_values():
    write_described("a.h5", {"mode": ["up"] * 10 + [""] * 2 + ["down"] * 21}, names=("x", "inlet temp", "z"))
    labels, episode, found = read("a.h5", -3)
    assert labels == ["obs.x", 'obs["inlet temp"]', "obs.z", "act[0]", "act[1]", "rewards", "costs", "mode"]
    assert (episode.number, episode.rows, episode.ending, episode.complete) == (1, range(7, 19), "timeout", True)
    expected = np.column_stack([ROWS[name][7:19] for name in ("observations", "actions", "rewards", "costs")])
    np.testing.assert_array_equal(found.values[:, :7], expected)
    np.testing.assert_array_equal(found.violations, ROWS["costs"][7:19] > 0)
    assert np.argwhere(found.missing).tolist() == [[3, 7], [4, 7]]
    assert episode.totals["total_reward"] == pytest.approx(ROWS["rewards"][7:19].sum())
    labels, _, found = read("a.h5", 1, ["obs[2]", "to_go(rewards)"])
    assert labels == ["obs.z", "to_go(rewards)"]
    np.testing.assert_allclose(found.values[:, 1], ROWS["rewards"][7:19][::-1].cumsum()[::-1])


def test_fillers_are_missing_and_a_fragment_keeps_its_steps():
    lengths = np.arange(33, dtype=np.int32) % 3
    more = {"things": 1.0 * (np.arange(2) < lengths[:, None]), "lengths/things": lengths}
    more |= {"lives": lengths, "lives_known": lengths > 0, "rewards": np.full(33, np.nan)}
    write_rows("a.h5", {name: rows[[0, 1, 2, 4]] for name, rows in (ROWS | more).items()})
    labels, episode, found = read("a.h5", 0)
    assert labels[5:] == ["rewards", "costs", "lives", "things[0]", "things[1]"]
    assert (episode.ending, episode.complete, found.steps.tolist()) == ("cut off", False, [0, 1, 2, 4])
    assert found.missing[:, 7:].tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert np.isnan(found.values[found.missing]).all()
    assert not found.missing[:, 5].any()


CAMERAS = {
    "grey": (GREY[4:], GREY, None),
    "one channel": (GREY[4:, None], GREY, None),
    "colour": (FILM[4:], FILM, None),
    "channels first": (FILM[4:].transpose(0, 3, 1, 2), FILM, None),
    "tiny": (FILM[4:, :5, :7], FILM[:, :5, :7], None),
    "stack": (stacked(GREY, 4, 1), GREY, None),
    "stack last": (stacked(GREY, 4, 3), GREY, None),
    "three greys": (stacked(GREY, 3, 3), GREY, None),
    "newest first": (stacked(GREY, 4, 1, -1), GREY, None),
    "colour stack": (stacked(FILM, 4, 1), FILM, None),
    "joined colours": (stacked(FILM.transpose(0, 3, 1, 2), 3, 1).reshape(33, 9, 17, 20), FILM, None),
    "stack after colours": (stacked(FILM, 2, 4), FILM, None),
    "alpha": (np.concatenate([FILM[4:], np.full((33, 17, 20, 1), 255, np.uint8)], 3), FILM, "alpha"),
    "unrelated planes": (np.stack([FILM[4:, ..., 1], GREY[4:]], 1), GREY, "stack of 2 grey"),
    "shares": (FILM[4:] / np.float32(255), FILM, "0 for black to 1 for white"),
    "floats": (FILM[4:].astype(np.float32), FILM, "0 for black to 255 for white"),
    "distances": (GREY[4:].astype(np.uint16) * 10 + 500, GREY, "500 for black to 3050 for white"),
}


@pytest.mark.parametrize("kind", CAMERAS)
def test_the_newest_frame_as_bytes(kind):
    rows, film, guess = CAMERAS[kind]
    reporter = replaycli.Reporter()
    with replaycli.open(write_rows("a.h5", ROWS | {"view": rows}, store_once="stack" in kind)) as buffer:
        traces, (camera,) = contents_of(buffer, reporter)
        frames = Episode(buffer, 1, reporter).frames(camera, [11, 0, 3])
    assert (len(traces), frames.dtype, camera.shape) == (7, np.uint8, film.shape[1:])
    np.testing.assert_array_equal(frames, film[4:][[18, 7, 10]])
    assert guess in reporter.notes[-1] if guess else not reporter.notes


def test_all_of_an_episode_s_frames_share_a_scale():
    depth = np.arange(33.0)[:, None, None] * np.ones((6, 6))
    depth[8, 0, :2] = np.nan, np.inf
    with replaycli.open(write_rows("a.h5", ROWS | {"depth": depth})) as buffer:
        (camera,), episode = contents_of(buffer, replaycli.Reporter()).cameras, Episode(buffer, 1)
        assert [episode.frames(camera, [place])[0, 0, :3].tolist() for place in (1, 11)] == [[0, 255, 23], [255] * 3]


def test_each_agent_has_a_camera():
    known = np.arange(66).reshape(33, 2) != 3
    views = np.stack([FILM[4:], FILM[:33]], 1) * known[..., None, None, None]
    write_described("a.h5", rows=ROWS | {"view": views, "view_known": known}, card={"agents": ["red", "blue"]})
    with replaycli.open("a.h5") as buffer:
        (red, blue), episode = contents_of(buffer, replaycli.Reporter()).cameras, Episode(buffer, 0)
        assert (red.label, blue.label) == ("view.red", "view.blue")
        np.testing.assert_array_equal(episode.frames(blue, [2])[0], FILM[2])
        assert episode.has_frames(blue, [0, 1, 2]).tolist() == [True, False, True]
