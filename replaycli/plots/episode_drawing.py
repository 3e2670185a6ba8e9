"""Draws an episode: a strip of frames for each camera, and under those a panel for each dimension over time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.patches import Rectangle
from matplotlib.ticker import Formatter, MaxNLocator

from replaycli.parts import PARTS
from replaycli.plots.figures import (
    UNWRAPPED,
    WholeTicks,
    add_headings,
    add_key,
    best_columns,
    label,
    text_ticks,
    tick_columns,
)
from replaycli.plots.look import Look, Size, chosen
from replaycli.plots.style import colours, ink, text_scale, tint
from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.stats.episode import Camera, Episode, Trace, Values
from replaycli.stats.histograms import LARGEST_LIMIT

RED = "#d7191c"
WIDTH_INCHES, COLUMN_INCHES = 8.0, 4.0
STRIP_INCHES, PANEL_INCHES = 0.9, 0.75
# A movie's cameras, at 100 dots an inch.
LEAST_SCREEN_PIXELS, MOST_SCREEN_PIXELS, MOST_MOVIE_PIXELS = 256, 720, 3600
MOST_FRAMES, MOST_HEADED_TEXTS, MOST_TEXT_TICKS = 12, 3, 12
FRAME_GAP = 0.04
ENDINGS = {"terminal": "ends in a terminal", "timeout": "ends in a timeout", "cut off": "is cut off"}
# What a movie looks for in the figure.
CAPTION, PANEL, SCREEN = "caption", "trace", "camera"


class Strip(NamedTuple):
    """Some of a camera's frames, their `places` among the episode's rows, and flags for those that are no fillers."""

    camera: Camera
    places: Array
    frames: Array
    present: Array


@dataclass(frozen=True)
class Story:
    """All that is shown of an episode. Without `has_panels`, its traces are only for a movie's caption."""

    name: str
    episode: Episode
    traces: list[Trace]
    values: Values
    strips: list[Strip]
    left_out: int
    has_panels: bool
    is_movie: bool

    @cached_property
    def non_finite(self) -> Array:
        """(N, T) flags for the values that are there, but have no place on an axis."""
        return np.asarray(~self.values.missing & ~(abs(self.values.values) <= LARGEST_LIMIT))

    @cached_property
    def codes(self) -> dict[int, Array]:
        """For each column of text, the codes that occur."""
        texts = [column for column, trace in enumerate(self.traces) if trace.labels is not None]
        return {own: np.unique(self.values.values[~self.values.missing[:, own], own]).astype(int) for own in texts}

    @cached_property
    def headed(self) -> list[int]:
        """The columns of text that never changes, which the heading says, if that leaves something to draw."""
        steady = [own for own, codes in self.codes.items() if len(codes) == 1 and not self.values.missing[:, own].any()]
        return steady[:MOST_HEADED_TEXTS] if self.strips or len(steady) < len(self.traces) else []

    @property
    def panels(self) -> list[int]:
        return [column for column in range(len(self.traces)) if self.has_panels and column not in self.headed]

    @property
    def texts(self) -> list[str]:
        names = [self.name, *(own.label for own in self.traces), *(own.camera.label for own in self.strips)]
        return names + [text for column in self.codes for text in self.labels(column)]

    def labels(self, column: int) -> list[str]:
        return [(self.traces[column].labels or ())[code] for code in self.codes[column]]

    def heading(self, title: str | None) -> list[str]:
        episode, steps = self.episode, self.values.steps
        facts = [counted(len(episode), "step" if episode.complete else "row")]
        words = {"total_reward": "return", "total_cost": "cost"}
        facts += [f"{words[name]} {total:.4g}" for name, total in episode.totals.items()]
        facts += [f"starts at step {steps[0]:,}"] * bool(steps[0]) + [ENDINGS[episode.ending]]
        facts += [f"{counted(self.left_out, 'dimension')} not drawn"] * bool(self.left_out)
        usual = [f"{self.name}, " * bool(self.name) + f"episode {episode.number}", ", ".join(facts)]
        texts = [f"{self.traces[column].label}: {self.labels(column)[0]}" for column in self.headed]
        return list(filter(None, [*(usual if title is None else [title]), *texts]))


def strip_length(cameras: Sequence[Camera], panels: int, size: Size | None) -> int:
    """How many frames fill a line. All cameras show the same steps."""
    width = size[0] if size else WIDTH_INCHES
    height = min(_strip_share(len(cameras), panels) * size[1], STRIP_INCHES) if size else STRIP_INCHES
    return min(max(round(width / height / max(map(_breadth, cameras))), 2), MOST_FRAMES)


def _strip_share(cameras: int, panels: int) -> float:
    """Of the picture's height, for each camera. Text takes nearly half, and many panels stand in several columns."""
    return 0.55 / (cameras + math.sqrt(panels))


def _strip_heights(strips: Sequence[Strip], panels: int, room: Size) -> list[float]:
    """All are equally wide, so that a step's frames stand over its number."""
    filling = [room[0] / (len(own.places) * _breadth(own.camera)) for own in strips]
    # A few frames would fill the line only by leaving the panels no height.
    most = len(strips) * min(1.7 * _strip_share(len(strips), panels) * room[1], 0.16 * max(room[0], WIDTH_INCHES))
    return [own * min(most / sum(filling), 1) for own in filling]


def natural_size(story: Story) -> Size:
    count = len(story.panels)
    columns = 1 if count <= 6 else 2 if count <= 20 else 3 if count <= 36 else 4
    width = max(WIDTH_INCHES, COLUMN_INCHES * columns)
    pictures = len(story.strips) * (STRIP_INCHES * width / WIDTH_INCHES + 0.3) + 0.25 * bool(story.strips)
    if story.is_movie and story.strips:
        tallest = max(strip.camera.shape[0] for strip in story.strips)
        breadth = sum(_breadth(strip.camera) for strip in story.strips)
        pixels = min(
            tallest * math.ceil(LEAST_SCREEN_PIXELS / tallest), MOST_SCREEN_PIXELS, MOST_MOVIE_PIXELS / breadth
        )
        width = max(pixels * breadth / 100 + 0.07 * len(story.strips) + 0.06, width if count else 4.8)
        pictures = max(pixels / 100, 0.5) + 0.3
    panels = PANEL_INCHES * sum(_heights(story, columns)) + 0.65 * bool(count)
    return width, 0.2 * len(story.heading(None)) + 0.1 + pictures + panels + 0.25 * story.is_movie


def _breadth(camera: Camera) -> float:
    """Width over height. A frame that is nearly a line is stretched."""
    return min(max(camera.shape[1] / camera.shape[0], 1 / 4), 8)


def _heights(story: Story, columns: int) -> list[float]:
    """Of each line of panels, which run down the columns. Text needs a line for each label."""
    own = [max(min(len(story.codes.get(column, ())), MOST_TEXT_TICKS) / 2.8, 1) for column in story.panels]
    lines = math.ceil(len(own) / columns)
    return [max(own[line::lines]) for line in range(lines)]


def draw_episode(figure: Figure, story: Story, look: Look, room: Size) -> None:
    """For a movie the cameras stand side by side, and there is room for a caption."""
    count, strips = len(story.panels), story.strips
    natural = natural_size(story)
    if story.is_movie:
        pictures = [(natural[0] / sum(_breadth(own.camera) for own in strips))] if strips else []
        pictures = [min(own, natural[1] * 0.4) if count else own for own in pictures]
    else:
        pictures = _strip_heights(strips, count, room) if strips else []
    spare = room[1] - sum(pictures) - 0.25 * len(pictures) - 0.2 * len(story.heading(look.title)) - 0.65
    columns = best_columns(max(count, 1), (room[0], spare), 0.14, (0.5, 0.26))
    heights = _heights(story, columns)
    columns = math.ceil(count / len(heights)) if count else 1
    unit = max(spare - 0.26 * len(heights), 0.2 * len(heights)) / (sum(heights) or 1)
    grid = figure.add_gridspec(len(pictures + heights), columns, height_ratios=pictures + [unit * h for h in heights])
    if story.is_movie and strips:
        _draw_screens(figure, grid[0, :], strips)
    for line, strip in enumerate([] if story.is_movie else strips):
        _draw_strip(figure.add_subplot(grid[line, :]), strip, story.values, is_last=line == len(strips) - 1)
    marks: dict[str, Artist] = {}
    owners = list(dict.fromkeys(story.traces[column].expression for column in story.panels))
    for place, column in enumerate(story.panels):
        across, line = divmod(place, len(heights))
        axes, trace = figure.add_subplot(grid[len(pictures) + line, across], label=PANEL), story.traces[column]
        colour = colours()[owners.index(trace.expression) % len(colours())]
        marks |= _draw_trace(axes, story, column, colour, tick_columns(room[0] / columns))
        marks |= _mark_steps(axes, story)
        axes.tick_params(labelbottom=line == len(heights) - 1 or place == count - 1)
    x, y = chosen(look.xlabel, "" if story.is_movie else "step"), look.ylabel or ""
    title = "\n".join(label(line, width=UNWRAPPED) for line in story.heading(look.title))
    if story.is_movie:
        figure.text(0.5, 0, "step", gid=CAPTION, size=rcParams["axes.labelsize"])
    add_headings(figure, title, label(x, width=UNWRAPPED), label(y, width=UNWRAPPED))
    if marks:
        add_key(figure, list(marks.values()), list(marks), room, above=False)


def _name(axes: Axes, text: str) -> None:
    axes.set_title(label(text, width=UNWRAPPED), loc="left", size=rcParams["legend.fontsize"], pad=2.5 * text_scale())


def _show(axes: Axes, frame: Array, left: float, right: float) -> None:
    options: dict[str, Any] = {"cmap": "gray", "vmin": 0, "vmax": 255, "origin": "upper", "aspect": "auto"}
    axes.imshow(frame, extent=(left, right, 0, 1), interpolation="nearest" if len(frame) <= 128 else None, **options)


def _bare(axes: Axes, camera: Camera, frames: float) -> None:
    """Axes for so many frames side by side."""
    axes.set(xlim=(0, frames), ylim=(0, 1), xticks=[], yticks=[], frame_on=False)
    axes.set_box_aspect(1 / (frames * _breadth(camera)))
    axes.grid(False)
    axes.minorticks_off()
    _name(axes, camera.label)


def _draw_screens(figure: Figure, place: SubplotSpec, strips: Sequence[Strip]) -> None:
    grid = place.subgridspec(1, len(strips), width_ratios=[_breadth(strip.camera) for strip in strips])
    for column, strip in enumerate(strips):
        _show(axes := figure.add_subplot(grid[column], label=SCREEN), strip.frames[0], 0, 1)
        _bare(axes, strip.camera, 1)


def _draw_strip(axes: Axes, strip: Strip, values: Values, *, is_last: bool) -> None:
    lefts = np.arange(len(strip.places)) * (1 + FRAME_GAP)
    for left, place, frame, is_present in zip(lefts, strip.places, strip.frames, strip.present, strict=True):
        if is_present:
            _show(axes, frame, left, left + 1)
        colour, width = (RED, 1.6 * text_scale()) if values.violations[place] else (ink(0.4), 0.4)
        axes.add_patch(Rectangle((left, 0), 1, 1, fill=False, edgecolor=colour, linewidth=width, clip_on=False))
    _bare(axes, strip.camera, lefts[-1] + 1)
    if is_last:
        axes.set_xticks(lefts + 0.5, [str(step) for step in values.steps[strip.places]])
        axes.tick_params(length=0, pad=2)


def _draw_trace(axes: Axes, story: Story, column: int, colour: Any, tick_width: int) -> dict[str, Artist]:
    """Gives what the key must explain."""
    trace, steps, lost = story.traces[column], story.values.steps, story.non_finite[:, column]
    values, scale = np.where(lost, np.nan, story.values.values[:, column]), text_scale()
    finite = values[~np.isnan(values)]
    is_whole = bool((finite % 1 == 0).all())
    if column in story.codes:
        values = np.where(np.isnan(values), np.nan, np.searchsorted(story.codes[column], values))
        ticks = list(text_ticks(story.labels(column), columns=tick_width).items())
        ticks = ticks[:: math.ceil(len(ticks) / MOST_TEXT_TICKS) or 1]
        axes.set_yticks([place for place, _ in ticks], [text for _, text in ticks])
        axes.set_ylim(max(len(story.codes[column]), 1) - 0.5, -0.5)
    else:
        axes.yaxis.set_major_locator(WholeTicks(3) if is_whole else MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(_InFull())
        axes.margins(y=0.12)
    gaps = np.flatnonzero(np.diff(steps) != 1) + 1
    # A stair reaches halfway to the next point, so a gap has one at each of its ends.
    ends = np.column_stack([steps[gaps - 1] + 1, steps[gaps] - 1]).ravel()
    x, y = np.insert(steps.astype(float), gaps.repeat(2), ends), np.insert(values, gaps.repeat(2), np.nan)
    axes.plot(
        x,
        y,
        color=colour,
        linewidth=0.8 * scale * rcParams["lines.linewidth"],
        drawstyle="steps-mid" if is_whole else "default",
    )
    # A value between two missing ones makes no line.
    absent = np.pad(np.isnan(y), 1, constant_values=True)
    if (alone := ~absent[1:-1] & absent[:-2] & absent[2:]).any():
        axes.plot(x[alone], y[alone], ".", color=colour, markersize=4 * scale)
    if trace.field == PARTS["costs"]:
        axes.plot(steps[values > 0], values[values > 0], ".", color=RED, markersize=4 * scale)
    if not len(finite):
        axes.set_yticks([])
    _name(axes, trace.label + " (absent)" * bool(story.values.missing[:, column].all()))
    axes.spines[["top", "right"]].set_visible(False)
    if not lost.any():
        return {}
    along = axes.get_xaxis_transform()
    (crosses,) = axes.plot(
        steps[lost], np.full(lost.sum(), 0.5), "x", color=ink(), markersize=4 * scale, transform=along
    )
    return {"not finite": crosses}


class _InFull(Formatter):
    """Ticks with the digits that tell them apart. An offset would stand where the panel's name does."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        span = np.ptp(self.axis.get_view_interval()) if self.axis else 1
        if abs(x) < 1e-9 * span:
            return "0"
        return self.fix_minus(f"{x:.{max(math.ceil(math.log10(abs(x) / span)) + 2, 5)}g}")


def _mark_steps(axes: Axes, story: Story) -> dict[str, Artist]:
    """Violations, gaps and the end, which all panels have. Gives what the key must explain."""
    steps, violations = story.values.steps, story.values.violations
    breaks = np.diff(steps) != 1
    starts = np.flatnonzero(np.append(True, breaks | (violations[1:] != violations[:-1])))
    lengths = np.diff(starts, append=len(steps))
    spans = {
        "violation": (steps[starts][violations[starts]] - 0.5, lengths[violations[starts]], RED),
        "missing steps": (steps[:-1][np.diff(steps) > 1] + 0.5, np.diff(steps)[np.diff(steps) > 1] - 1, ink(0.7)),
    }
    marks: dict[str, Artist] = {}
    for name, (lefts, widths, colour) in spans.items():
        if len(lefts):
            # The outline shows a step that is narrower than a pixel.
            options: dict[str, Any] = {"color": tint(colour, 0.22), "linewidth": 0.5, "zorder": 0.4}
            bars = list(zip(lefts, widths, strict=True))
            axes.broken_barh(bars, (0, 1), transform=axes.get_xaxis_transform(), rasterized=len(bars) > 500, **options)
            marks[name] = Rectangle((0, 0), 1, 1, **options)
    dashes = {"terminal": "-", "timeout": "--", "cut off": ":"}[story.episode.ending]
    marks[story.episode.ending] = axes.axvline(steps[-1] + 0.5, color=ink(0.75), linestyle=dashes, linewidth=0.9)
    axes.set_xlim(steps.min() - 0.5, steps.max() + 0.5 + 0.01 * (np.ptp(steps) + 1))
    axes.xaxis.set_major_locator(WholeTicks())
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return marks
