"""Each row gets the frame at its time, or an error. The frames show their own numbers."""

import weakref

import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.schema import Field
from replaycli.sources.datasets.lerobot.decoder import Video, open_video
from replaycli.sources.datasets.lerobot.frames import FrameColumn
from replaycli.sources.pickles.loader import gc_paused
from tests.robots import numbers_in, write_packed, write_video

pytest.importorskip("av")
pytest.importorskip("pyarrow")

B_FRAMES = {"bf": "3", "g": "24", "x264-params": "b-adapt=0:scenecut=0"}
CODECS = {
    "b-frames": B_FRAMES,
    "open groups": {"bf": "3", "g": "100", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"},
    "av1": {"codec": "libsvtav1", "g": "16", "preset": "12"},
}


def shown(folder, **options):
    path = replaycli.convert(folder, folder.parent / "out.h5", force=True, **options).written.path
    with replaycli.open(path) as buffer:
        return numbers_in(buffer.read(0, len(buffer))["observations/top"])


@pytest.mark.campaign
@pytest.mark.parametrize("codec", CODECS)
def test_episodes_anywhere_in_a_shared_video(tmp_path, codec):
    starts = [598, 3, 8, 40, 897, 23, 399]
    video = write_packed(tmp_path / "arm", [range(5)] * len(starts), [start / 30 for start in starts])
    write_video(video, range(910), **CODECS[codec])
    assert shown(tmp_path / "arm") == [start + step for start in starts for step in range(5)]


def test_a_video_that_starts_late(tmp_path):
    write_video(write_packed(tmp_path / "arm", [range(6)], [2.0]), range(8), ticks=range(60, 68), **B_FRAMES)
    assert shown(tmp_path / "arm") == [0, 1, 2, 3, 4, 5]
    write_packed(tmp_path / "arm", [range(6)], [0.0])
    with pytest.raises(InputError, match=r"no frame at 0.0000 s, and the nearest is at 2.0000 s.*--pin step=none"):
        shown(tmp_path / "arm")
    assert shown(tmp_path / "arm", pin="step=none") == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("ticks", "time"), [([0, 1, 2, 4, 5, 6], "0.1000"), ([0, 1, 2, 3, 4], "0.1667")])
def test_a_frame_that_is_not_there_is_an_error(tmp_path, ticks, time):
    write_video(write_packed(tmp_path / "arm", [range(6)], [0.0]), ticks, ticks=ticks, **B_FRAMES)
    with pytest.raises(InputError, match=rf"file-000.mp4: it has no frame at {time} s"):
        shown(tmp_path / "arm")
    assert not (tmp_path / "out.h5").exists()


def test_frames_that_were_dropped_with_their_rows(tmp_path):
    ticks = [0, 1, 2, 5, 6, 7]
    write_video(write_packed(tmp_path / "arm", [ticks], [0.0]), ticks, ticks=ticks, **B_FRAMES)
    assert shown(tmp_path / "arm") == ticks


def test_a_video_that_is_faster_than_the_rows(tmp_path):
    write_video(write_packed(tmp_path / "arm", [range(4)], [0.0], fps=10), range(24), fps=60)
    assert shown(tmp_path / "arm") == [0, 6, 12, 18]


def test_float32_times_after_hours(tmp_path):
    ticks = list(range(900_000, 900_008))
    assert np.abs(np.float32(np.divide(ticks, 30)) - np.divide(ticks, 30)).max() > 5e-4
    write_video(write_packed(tmp_path / "arm", [ticks], [0.0]), range(8), ticks=ticks)
    assert shown(tmp_path / "arm") == list(range(8))


@pytest.mark.parametrize(("late", "fits"), [(0.24, True), (-0.24, True), (0.26, False), (-0.26, False)])
def test_the_tolerance_is_a_quarter_of_a_frame(tmp_path, late, fits):
    times = {"timestamp": np.array([0, 1 + late, 2]) / 30}
    write_video(write_packed(tmp_path / "arm", [range(3)], [0.0], columns=times), range(3))
    if fits:
        assert shown(tmp_path / "arm") == [0, 1, 2]
    else:
        with pytest.raises(InputError, match="no frame at"):
            shown(tmp_path / "arm")


def test_no_row_gets_the_next_episodes_frame(tmp_path):
    times = {"timestamp": np.array([1, 2, 3, 0, 1, 2]) / 30}
    write_video(write_packed(tmp_path / "arm", [range(3)] * 2, [0.0, 0.1], columns=times), range(6))
    with pytest.raises(InputError, match=r"episode 0 has a row at 0.1000 s, outside its part"):
        shown(tmp_path / "arm")


def test_each_frame_is_decoded_once(tmp_path, monkeypatch):
    decoded, timed = [], Video._timed
    monkeypatch.setattr(Video, "_timed", lambda self: (decoded.append(one[0]) or one for one in timed(self)))
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 4)
    write_video(write_packed(tmp_path / "arm", [range(9), range(6)], [0.0, 0.3]), range(15), **B_FRAMES)
    assert shown(tmp_path / "arm") == list(range(15))
    assert decoded == pytest.approx(np.arange(15) / 30)


def test_a_decoder_is_freed_with_its_file(tmp_path):
    write_video(tmp_path / "eye.mp4", range(3))
    with gc_paused():
        with open_video(tmp_path / "eye.mp4", 30) as video:
            video.at(0)
        video = weakref.ref(video)
        assert video() is None


def test_a_column_gives_any_slice():
    column = FrameColumn(lambda start: (np.array([row]) for row in range(start, 20)), Field(np.dtype(int), (1,)), 20)
    for start, stop in np.random.default_rng(0).integers(22, size=(300, 2)).tolist():
        assert column[start:stop].ravel().tolist() == list(range(20))[start:stop]


def test_rows_that_do_not_pair_with_frames_are_named(tmp_path):
    write_video(write_packed(tmp_path / "arm", [[0, 4, 8]], [0.0], columns={"timestamp": [0.0] * 3}), range(9))
    with pytest.raises(replaycli.InputError, match=r"one timestamp.*step=none"):
        replaycli.convert(tmp_path / "arm")
    assert "3 rows, but 9 frames" in replaycli.convert(tmp_path / "arm", pin=["step=none"]).warnings[0]
