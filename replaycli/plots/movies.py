"""An episode as a GIF or an MP4. Its figure is drawn once, and each step's frames are pasted in and written at once."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from PIL import GifImagePlugin, Image, ImageChops, ImageDraw

from replaycli.card import Card
from replaycli.display import shortened
from replaycli.errors import OutputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.plots.episode_drawing import CAPTION, PANEL, RED, SCREEN, Story
from replaycli.plots.figures import Picture
from replaycli.plots.fonts import drawable
from replaycli.plots.outputs import card_fps
from replaycli.plots.style import ink
from replaycli.reporting import Reporter
from replaycli.sinks.lerobot.features import ENCODER, PIXEL_FORMAT
from replaycli.sources.files.opened import needed_library

USUAL_FPS = 10
# Viewers slow a GIF down whose frames last less than two hundredths of a second.
MOST_GIF_FPS = 50


class Writer(NamedTuple):
    write: Callable[[Path, Iterable[Image.Image], float], None]
    fps: float
    dots_per_inch: int = 100


def movie_writer(file_format: str, fps: float | None, card: Card, reporter: Reporter) -> Writer:
    """Raises at once if the format's library is missing."""
    if file_format == "mp4":
        needed_library("av", "MP4 movies")
    if fps is None and (fps := card_fps(card)) is None:
        fps, has = USUAL_FPS, "no fps" if card.get("fps") is None else f"an fps of {card['fps']}"
        reporter.note(f"the card has {has}, so the movie plays {fps} steps a second; --fps sets another rate")
    if file_format == "gif" and fps > MOST_GIF_FPS:
        reporter.note(f"a GIF plays at most {MOST_GIF_FPS} steps a second, not {fps:g}; an MP4 keeps the rate")
        fps = MOST_GIF_FPS
    return Writer(_write_gif if file_format == "gif" else _write_mp4, float(fps))


def write_movie(path: Path, writer: Writer, figure: Picture, story: Story, reporter: Reporter) -> None:
    """One picture for each row."""
    with figure.styled(), reporter.progress("drawing", len(story.episode)) as advance:
        writer.write(path, _pictures(figure, story, advance), writer.fps)


def _pictures(figure: Picture, story: Story, advance: Callable[[int], None]) -> Iterator[Image.Image]:
    figure.set_dpi(figure.settings["savefig.dpi"])
    canvas: Any = FigureCanvasAgg(figure)
    (caption,) = (text for text in figure.texts if text.get_gid() == CAPTION)
    caption.set(text="", parse_math=False)
    canvas.draw()
    background, height = canvas.copy_from_bbox(figure.bbox), canvas.get_width_height()[1]
    screens, panels = ([axes for axes in figure.axes if axes.get_label() == kind] for kind in (SCREEN, PANEL))
    boxes = [
        np.rint([own.bbox.x0, height - own.bbox.y1, own.bbox.x1, height - own.bbox.y0]).astype(int) for own in screens
    ]
    cursor, line = tuple(round(255 * part) for part in ink()), max(round(figure.dpi / 70), 1)
    paper = tuple(round(255 * part) for part in to_rgb(figure.get_facecolor()))
    for place, frames in enumerate(_frames(story)):
        raise_if_interrupted()
        canvas.restore_region(background)
        _set_caption(caption, story, place, figure.bbox.width)
        figure.draw_artist(caption)
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        pen = ImageDraw.Draw(picture)
        for frame, (left, top, right, bottom) in zip(frames, boxes, strict=True):
            outline = RED if story.values.violations[place] else None
            pen.rectangle((left - 1, top - 1, right, bottom), paper)
            if frame is not None:
                grows = right - left >= frame.shape[1]
                method = Image.NEAREST if grows else Image.LANCZOS  # type: ignore[attr-defined]
                picture.paste(Image.fromarray(frame).resize((right - left, bottom - top), method), (left, top))
            if outline:
                pen.rectangle((left - 1, top - 1, right, bottom), outline=outline, width=3 * line)
        for axes in panels:
            x = axes.transData.transform((story.values.steps[place], 0))[0]
            pen.line((x, height - axes.bbox.y0, x, height - axes.bbox.y1), cursor, line)
        yield picture
        advance(1)
    _set_caption(caption, story, 0, figure.bbox.width)


def _frames(story: Story) -> Iterator[list[Any]]:
    """For each row, each camera's frame, or None where it is absent."""
    episode, cameras = story.episode, [strip.camera for strip in story.strips]
    size = episode.frame_rows(cameras)
    for start in range(0, len(episode), size):
        places = range(start, min(start + size, len(episode)))
        blocks = [(episode.frames(camera, places), episode.has_frames(camera, places)) for camera in cameras]
        for row in range(len(places)):
            yield [frames[row] if present[row] else None for frames, present in blocks]


def _set_caption(caption: Text, story: Story, place: int, width: float) -> None:
    """The step, whatever has no panel, and the end. Long texts are shortened until the line fits."""
    steps, values, missing, violations = story.values
    said = [
        (trace.label, trace.labels[int(value)] if trace.labels else f"{value:.3g}")
        for column, (trace, value) in enumerate(zip(story.traces, values[place], strict=True))
        if not (story.has_panels or column in story.headed or missing[place, column])
    ]
    notes = ["violation"] * bool(violations[place]) + [story.episode.ending] * (place == len(steps) - 1)
    notes += ["after a gap"] * bool(place and steps[place] != steps[place - 1] + 1)
    for columns, count in [(60, len(said)), (30, len(said)), *((16, own) for own in range(len(said), -1, -1))]:
        parts = [drawable(f"{name} {shortened(text, columns)}") for name, text in said[:count]]
        caption.set_text("   ".join([f"step {steps[place]:,}", *parts, *notes]))
        if caption.get_window_extent().width < width:
            break


def _write_gif(path: Path, pictures: Iterable[Image.Image], fps: float) -> None:
    """Pillow's `save` would keep every frame until the end. Each has its own colours, and only what has changed."""
    with path.open("wb") as file:
        before = None
        for number, picture in enumerate(pictures):
            box = (0, 0, *picture.size) if before is None else ImageChops.difference(picture, before).getbbox()
            box = box or (0, 0, 1, 1)
            changed = picture.crop(box).quantize(method=Image.MAXCOVERAGE)  # type: ignore[attr-defined]
            if before is None:
                file.writelines(GifImagePlugin.getheader(changed.copy(), info={"loop": 0})[0])
            # In hundredths of a second, whose rounding must not add up.
            duration = 10 * (round(100 * (number + 1) / fps) - round(100 * number / fps))
            pieces = GifImagePlugin.getdata(changed, box[:2], duration=duration, disposal=1, include_color_table=True)
            file.writelines(pieces)
            pieces.clear()
            before = picture
        file.write(b";")


def _write_mp4(path: Path, pictures: Iterable[Image.Image], fps: float) -> None:
    import av

    # Not every build has x264.
    codec, options = (ENCODER, {"crf": "18", "preset": "veryfast"}) if ENCODER in av.codecs_available else ("mpeg4", {})
    try:
        with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "faststart"}) as container:
            stream: Any = container.add_stream(codec, Fraction(fps).limit_denominator(10_000), options)
            for number, picture in enumerate(pictures):
                # Players want colours at half the resolution, and so even sides.
                pixels = np.pad(np.asarray(picture), [(0, picture.height % 2), (0, picture.width % 2), (0, 0)], "edge")
                if not number:
                    stream.height, stream.width, stream.pix_fmt = *pixels.shape[:2], PIXEL_FORMAT
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OutputError(f"can't encode the MP4: {error.strerror}; try a smaller --size, or a GIF") from error
