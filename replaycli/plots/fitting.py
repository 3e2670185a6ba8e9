"""Lays a figure out at its exact size: wraps its texts, thins its ticks, and measures whether anything collides."""

import re
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import Bbox

from replaycli.display import shortened

# As in pandoc, so that "$5 to $6" is none.
MATHS = re.compile(r"\$[^\s$](?:[^$]*[^\s$])?\$(?!\d)")
_WORD = re.compile(rf"{MATHS.pattern} ?|[^ /_.$]+[ /_.]*|.")
PAD_INCHES = 0.03
LEAST_AXES_INCHES = 0.14
# With less of the figure, the panels are worth smaller text.
ROOMY_SHARE = 0.2


class Fitting:
    """One attempt, in which a line of text may become so many `lines`.

    The figure's own texts and legends are stacked along the edges at which they stand, and the axes get the rest.
    `is_cramped` says that some text was shortened or left out, or that the panels are small.
    """

    def __init__(self, figure: Figure, lines: int) -> None:
        self._figure, self._lines, self._pad = figure, lines, PAD_INCHES * figure.dpi
        self._renderer = FigureCanvasAgg(figure).get_renderer()  # type: ignore[no-untyped-call]
        self._originals: dict[Text, str] = {}
        self._shortened: set[Text] = set()
        self._hides_labels = False
        self._axes = [own for axes in figure.axes for own in (axes, *axes.child_axes) if isinstance(own, Axes)]

    @property
    def is_cramped(self) -> bool:
        area = sum(axes.bbox.width * axes.bbox.height for axes in self._figure.axes)
        return self.shortens or bool(area < ROOMY_SHARE * self._figure.bbox.width * self._figure.bbox.height)

    @property
    def shortens(self) -> bool:
        return bool(self._shortened) or self._hides_labels

    def fits(self) -> bool:
        """Lay it out, and say whether all text is inside and clear of other text."""
        figure = self._figure
        edges = self._edges()
        rect = self._stack(edges, figure.bbox.padded(-self._pad)).transformed(figure.transFigure.inverted())
        if min(rect.size) <= 0:
            return False
        engine: Any = figure.get_layout_engine()
        engine.set(w_pad=PAD_INCHES, h_pad=PAD_INCHES / 2, wspace=0, hspace=0, rect=rect.bounds)
        # Wrapping changes the panels' sizes, which changes the wrapping. It starts from a guess.
        self._wrap_labels()
        for _ in range(4):
            engine.execute(figure)
            for axes in self._axes:
                locator: Any = axes.get_axes_locator()
                axes.apply_aspect(locator and locator(axes, self._renderer))
            if not self._wrap_labels() | self._thin_ticks():
                break
        figure.draw_without_rendering()
        drawn = Bbox.union([axes.get_tightbbox(self._renderer) or axes.bbox for axes in figure.axes])
        self._close_up(edges, drawn, rect.transformed(figure.transFigure))
        return self._is_clear([artist for own in edges.values() for artist in own])

    def _box(self, artist: Artist) -> Bbox:
        return artist.get_window_extent(self._renderer)

    def _edges(self) -> dict[str, list[Text | Legend]]:
        """What stands at each edge, from the outside in."""
        figure = self._figure
        edges: dict[str, list[Text | Legend]] = {"top": [], "bottom": [], "left": []}
        for text in filter(Text.get_text, figure.texts):
            edge = "left" if text.get_rotation() else "top" if text.get_position()[1] > 0.5 else "bottom"
            self._wrap(text, figure.bbox.height * 0.7 if edge == "left" else figure.bbox.width - 4 * self._pad)
            edges[edge].append(text)
        for key in figure.legends:
            for text in (key.get_title(), *key.get_texts()):
                self._wrap(text, figure.bbox.width - 4 * text.get_fontproperties().get_size() * figure.dpi / 72)
            if self._box(key).intervaly.mean() > figure.bbox.height / 2:
                edges["top"].append(key)
            else:
                edges["bottom"].insert(0, key)
        return edges

    def _stack(self, edges: dict[str, list[Text | Legend]], free: Bbox) -> Bbox:
        """Place them inside a box, and give what is left of it."""
        left, bottom, right, top = free.extents
        middle = self._figure.bbox.width / 2
        for artist in edges["top"]:
            top -= (height := self._box(artist).height) + self._pad
            self._centre(artist, middle, top + self._pad + height / 2)
        for artist in edges["bottom"]:
            bottom += (height := self._box(artist).height) + self._pad
            self._centre(artist, middle, bottom - self._pad - height / 2)
        for artist in edges["left"]:
            left += (width := self._box(artist).width) + self._pad
            reach = self._box(artist).height / 2 + self._pad
            centre = min(max((top + bottom) / 2, reach), self._figure.bbox.height - reach)
            self._centre(artist, left - self._pad - width / 2, centre)
        return Bbox.from_extents(left, bottom, right, top)

    def _close_up(self, edges: dict[str, list[Text | Legend]], drawn: Bbox, rect: Bbox) -> None:
        """Maps of a fixed shape may not fill their room, and their labels should stay beside them."""
        spare = [max(gap - self._pad, 0) for gap in (drawn.x0 - rect.x0, drawn.y0 - rect.y0, rect.y1 - drawn.y1)]
        left, bottom, right, top = self._figure.bbox.padded(-self._pad).extents
        self._stack(edges, Bbox.from_extents(left + spare[0], bottom + spare[1], right, top - spare[2]))

    def _centre(self, artist: Text | Legend, x: float, y: float) -> None:
        share = (x / self._figure.bbox.width, y / self._figure.bbox.height)
        if isinstance(artist, Legend):
            box = self._box(artist).transformed(self._figure.transFigure.inverted())
            artist.borderaxespad = 0
            artist.set_bbox_to_anchor((share[0] - box.width / 2, share[1] - box.height / 2, box.width, box.height))
        else:
            artist.set(position=share, ha="center", va="center", rotation_mode="default")

    def _wrap_labels(self) -> bool:
        """Whether any changed."""
        changed = False
        for axes in self._axes:
            width, height = axes.bbox.size
            for title in titles_of(axes):
                changed |= self._wrap(title, axes.get_position(original=True).width * self._figure.bbox.width)
            changed |= self._wrap(axes.xaxis.label, width + self._pad)
            changed |= self._wrap(axes.yaxis.label, height + self._pad)
        return changed

    def _wrap(self, text: Text, width: float) -> bool:
        before, lines = text.get_text(), []
        self._shortened.discard(text)
        for line in self._originals.setdefault(text, before).splitlines():
            wrapped, columns = self._broken(text, line, width), len(line)
            while len(wrapped) > self._lines and columns > 6 and not MATHS.search(line):
                columns = min(columns - 1, round(columns * (self._lines + 0.9) / len(wrapped)))
                wrapped = self._broken(text, shortened(line, max(columns, 6)), width)
                self._shortened.add(text)
            lines += wrapped
        text.set_text("\n".join(lines))
        return text.get_text() != before

    def _broken(self, text: Text, line: str, width: float) -> list[str]:
        """The line in pieces that fit, cut after spaces and separators where it has any."""

        def fits(piece: str) -> bool:
            is_maths = bool(text.get_parse_math() and MATHS.search(piece))
            font = text.get_fontproperties()
            return bool(self._renderer.get_text_width_height_descent(piece.rstrip(), font, is_maths)[0] <= width)

        if fits(line):
            return [line]
        lines = [""]
        for word in _WORD.findall(line):
            for piece in [word] if MATHS.match(word) or fits(word) else word:
                if lines[-1] and not fits(lines[-1] + piece):
                    lines.append("")
                lines[-1] += piece
        return [own.strip() for own in lines]

    def _ticks(self, axis: Axis) -> list[tuple[float, Text]]:
        """The labels that are drawn, each with its place."""
        low, high = sorted(axis.get_view_interval())
        slack = 1e-9 * (high - low)
        axis.get_majorticklabels()
        ticks = zip(axis.get_majorticklocs(), axis.get_major_ticks(), strict=False)
        return [
            (place, text)
            for place, tick in ticks
            for text in (tick.label1, tick.label2)
            if low - slack <= place <= high + slack and text.get_visible() and text.get_text()
        ]

    def _all_axes(self) -> Iterator[Axis]:
        return (axis for axes in self._axes if axes.axison for axis in (axes.xaxis, axes.yaxis) if axis.get_visible())

    def _thin_ticks(self) -> bool:
        """Whether any had to go."""
        changed = False
        for axis in self._all_axes():
            ticks = self._ticks(axis)
            is_across = axis is axis.axes.xaxis and not any(text.get_rotation() for _, text in ticks)
            boxes = [self._box(text).padded(self._pad / 2 if is_across else -self._pad / 6) for _, text in ticks]
            step = 1
            while any(one.overlaps(other) for one, other in pairwise(boxes[::step])):
                step += 1
            if step > 1:
                self._hides_labels |= not re.fullmatch(r"[\d.,e+\N{MINUS SIGN}-]+", ticks[1][1].get_text())
                axis.set_major_locator(FixedLocator([place for place, _ in ticks[::step]]))
                changed = True
        return changed

    def _is_clear(self, around: list[Text | Legend]) -> bool:
        figure = self._figure
        if any(max(axes.bbox.size) < 2 * LEAST_AXES_INCHES * figure.dpi for axes in figure.axes):
            return False
        texts = [title for axes in self._axes for title in titles_of(axes)]
        for axis in self._all_axes():
            texts += [axis.label, axis.get_offset_text(), *(text for _, text in self._ticks(axis))]
        artists = [*around, *(text for text in texts if text.get_visible() and text.get_text())]
        # A text's box has room for accents and descenders, so boxes may touch.
        boxes = [self._box(artist).padded(-self._pad / 6) for artist in artists]
        inside = all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
        panels = [axes.bbox.padded(-1) for axes in figure.axes]
        # Colour bars and strips of frames may be thin.
        plots = [axes for axes in figure.axes if axes.get_frame_on() and axes.get_label() != "<colorbar>"]
        is_tall = all(axes.bbox.height >= LEAST_AXES_INCHES * figure.dpi for axes in plots)
        return inside and is_tall and not any(one.overlaps(other) for one, other in combinations(boxes + panels, 2))


def titles_of(axes: Axes) -> list[Text]:
    """The left, centre and right ones."""
    return [child for child in axes.get_children() if type(child) is Text and child not in axes.texts]
