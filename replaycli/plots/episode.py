"""`plot --kind episode`: chooses what to show of an episode, and writes its picture or its movie."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from replaycli.plots.episode_drawing import Story, Strip, draw_episode, natural_size, strip_length
from replaycli.plots.figures import Picture, compose, saved
from replaycli.plots.fonts import with_fonts
from replaycli.plots.look import Look
from replaycli.plots.movies import movie_writer, write_movie
from replaycli.plots.outputs import MOVIE_FORMATS, picture_format
from replaycli.reporting import Reporter, listed
from replaycli.stats.episode import Camera, Episode, contents_of, fewer_cameras, fewer_traces
from replaycli.store.atomic import atomic_output
from replaycli.store.buffer import Buffer

MOST_TRACES, MOST_CHOSEN_TRACES = 32, 72
MOST_CAMERAS = 8
# A movie of cameras says these in words.
CAPTIONED = ("rewards", "costs")


def write_episode(
    buffer: Buffer,
    number: int,
    wanted: Sequence[str],
    name: str,
    path: Path,
    fps: float | None,
    look: Look,
    reporter: Reporter,
) -> tuple[Story, Picture]:
    """`name` is what the picture calls the file. A movie's figure has its first frames."""
    file_format = picture_format(path, movies=True)
    writer = movie_writer(file_format, fps, buffer.card, reporter) if file_format in MOVIE_FORMATS else None
    episode = Episode(buffer, number, reporter)
    traces, cameras = contents_of(buffer, reporter, wanted)
    has_panels = bool(wanted or not (writer and cameras))
    if not has_panels:
        traces = [own for own in traces if own.field in CAPTIONED or (own.labels and not own.expression.field.shape)]
    if not (writer or wanted):
        cameras = fewer_cameras(cameras, MOST_CAMERAS, reporter)
    kept = fewer_traces(traces, MOST_CHOSEN_TRACES if wanted else MOST_TRACES, reporter)
    frames = strip_length(cameras, len(kept), look.size) if cameras and not writer else 1
    strips = [_strip(episode, camera, frames) for camera in cameras]
    story = Story(name, episode, kept, episode.read(kept), strips, len(traces) - len(kept), has_panels, bool(writer))
    if lost := [f"{count:,} in {own.label}" for own, count in zip(kept, story.non_finite.sum(0), strict=True) if count]:
        reporter.note(f"some values are not finite, or too large to draw: {listed(lost)}")
    figure = Picture(look, reporter, writer and writer.dots_per_inch)
    draw = with_fonts(partial(draw_episode, story=story, look=look), [*story.texts, *look.texts], reporter)
    compose(draw, figure, reporter, natural_size(story))
    with atomic_output(path, force=True) as draft:
        if writer:
            write_movie(draft, writer, figure, story, reporter)
        else:
            draft.write_bytes(saved(figure, file_format))
    return story, figure


def _strip(episode: Episode, camera: Camera, count: int) -> Strip:
    """Evenly spaced frames, from the first to the last."""
    places = np.unique(np.linspace(0, len(episode) - 1, count).round().astype(int))
    return Strip(camera, places, episode.frames(camera, places), episode.has_frames(camera, places))
