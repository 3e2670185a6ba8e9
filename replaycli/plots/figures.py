"""What every picture shares: its figure, safe labels, and rendering without a display or pyplot's global state."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Literal, TypeAlias

from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import MaxNLocator

from replaycli.display import short_labels, width_of
from replaycli.errors import UsageError
from replaycli.plots import style
from replaycli.plots.fitting import MATHS, Fitting, titles_of
from replaycli.plots.fonts import drawable
from replaycli.plots.look import Look, Size
from replaycli.reporting import Reporter

DOTS_PER_INCH = 200
# What a line of a tick's text takes, and one column of it.
LINE_INCHES = 0.17
COLUMN_INCHES = 0.075
TICK_COLUMNS = 40
MOST_REASON_COLUMNS = 80
# Panels grow to give each label a line, until together they are this wide or high. Then only some labels are written.
MOST_INCHES = 24.0
NO_DATES = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
# A figure that is narrower or lower than this, as in a paper, starts with the text of a caption.
SMALL_INCHES, SMALL_POINTS = (5.0, 3.0), 8.0
READABLE_POINTS, LEAST_POINTS = 6.0, 5.0
# Beyond the readable size: the points and lines that are tried in turn.
LAST_RESORTS = ((READABLE_POINTS, 3), (READABLE_POINTS, 2), (LEAST_POINTS, 2), (LEAST_POINTS, 1))
# For a line that `Fitting` will wrap.
UNWRAPPED = 200

Draw: TypeAlias = Callable[..., None]
"""Fills a figure and sizes it. Given `room=`, a `Size` for text of `style.POINTS`, it leaves the rest to `Fitting`."""


class Picture(Figure):
    """A figure that keeps its settings, so that a later `savefig` has the same fonts, resolution and margins."""

    def __init__(self, look: Look, reporter: Reporter, dots_per_inch: float | None = None) -> None:
        self.look, self.settings = look, style.settings(reporter, dots_per_inch or DOTS_PER_INCH)
        with self.styled():
            super().__init__(layout="compressed")

    @contextmanager
    def styled(self, **more: Any) -> Iterator[None]:
        """Its settings hold within, and the caller's own come back."""
        with style.applied(self.settings | more), warnings.catch_warnings():
            # The character is drawn as a box, `Fitting` finds what has collapsed, and the library never prints.
            warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied|cmr10 font")
            yield

    def savefig(self, fname: Any, **options: Any) -> None:
        # `PdfPages` embeds its fonts when it closes, by the settings that hold then.
        with self.styled(**{key: style.RC[key] for key in ["pdf.fonttype"] if hasattr(fname, "infodict")}):
            super().savefig(fname, **options)


def render(draw: Draw, figure: Picture, reporter: Reporter, file_format: str, keyword: str | None = None) -> bytes:
    """The file for a figure that `draw` fills, with `keyword` in its metadata."""
    compose(draw, figure, reporter)
    return saved(figure, file_format, keyword)


def saved(figure: Picture, file_format: str, keyword: str | None = None) -> bytes:
    metadata: dict[str, str | None] = {**NO_DATES.get(file_format, {}), **({"Keywords": keyword} if keyword else {})}
    figure.savefig(file := io.BytesIO(), format=file_format, metadata=metadata)
    return file.getvalue()


def compose(draw: Draw, figure: Picture, reporter: Reporter, natural: Size | None = None) -> None:
    """Fill the figure: at the size that was asked for, or matplotlib's, or a `natural` one, or else as `draw` likes."""
    size, own = figure.look.size, style.users_keys()
    _check_maths(figure.look)
    with figure.styled():
        scale = style.text_scale()
        if wanted := size or ("figure.figsize" in own and tuple(style.RC["figure.figsize"])):
            is_small = wanted[0] < SMALL_INCHES[0] or wanted[1] < SMALL_INCHES[1]
            is_ours = own.isdisjoint(["font.size", *style.TEXT_SIZES])
            if _fit(draw, figure, wanted, SMALL_POINTS if is_small and is_ours else scale * style.POINTS, reporter):
                return
            problem = f"this picture does not fit in {wanted[0]:g} x {wanted[1]:g} inches, even with small text"
            if size:
                raise UsageError(f"{problem}; give a larger --size, or draw fewer panels or files")
            reporter.note(f"{problem}, so it is larger than figure.figsize")
        if natural:
            inches = (natural[0] * max(scale, 1), natural[1] * max(scale, 1))
            if not _fit(draw, figure, inches, scale * style.POINTS, reporter):
                raise UsageError("the texts do not fit in this picture; give a large --size, or choose with --field")
            return
        figure.clear()
        figure.set_layout_engine("compressed")
        _fill(draw, figure, {"savefig.bbox": "tight"})
        figure.set_size_inches(*figure.get_size_inches() * max(scale, 1))


def _fit(draw: Draw, figure: Picture, size: Size, points: float, reporter: Reporter) -> bool:
    """Draw it with ever smaller text, until nothing collides."""
    full, roomy = style.text_scale() * style.POINTS, []
    while points > READABLE_POINTS + 0.4:
        roomy.append((points, 3))
        points *= 0.87
    for attempt, (points, lines) in enumerate([*roomy, *LAST_RESORTS]):
        factor = min(points / full, 1)
        with style.applied(style.shrunk(factor, min(points, READABLE_POINTS))):
            figure.clear()
            figure.set(layout_engine="constrained", size_inches=size)
            # Text is hinted, so its width depends a little on the resolution.
            figure.set_dpi(min(max(style.RC["savefig.dpi"], 100), 300))
            scale = style.text_scale()
            _fill(draw, figure, {"savefig.bbox": "standard"}, room=(size[0] / scale, size[1] / scale))
            fitting = Fitting(figure, lines)
            if fitting.fits() and not (attempt < len(roomy) and fitting.is_cramped):
                if attempt or fitting.shortens:
                    more = ", and some is shortened or left out" * fitting.shortens
                    reporter.note(f"to fit, the text is of {style.RC['font.size']:.1f} points{more}")
                return True
    return False


def _fill(draw: Draw, figure: Picture, saving: dict[str, str], **room: Size) -> None:
    draw(figure, **room)
    kept = (key for key in style.RC if key != "backend" and not key.startswith(("interactive", "_")))
    figure.settings = {key: style.RC[key] for key in kept} | saving
    formulas = [formula for text in figure.look.texts for formula in MATHS.findall(text)]
    texts = [*figure.texts, *(text for key in figure.legends for text in (key.get_title(), *key.get_texts()))]
    texts += [text for axes in figure.findobj(Axes) for text in (*titles_of(axes), axes.xaxis.label, axes.yaxis.label)]
    for text in texts:
        # Dollars in the data are no maths, but those that a program puts in later are.
        text.set_parse_math("$" not in text.get_text() or any(formula in text.get_text() for formula in formulas))


def _check_maths(look: Look) -> None:
    for text in filter(MATHS.search, look.texts):
        try:
            MathTextParser("path").parse(text)
        except ValueError as error:
            # The parser's own error has the reason alone. A long one only lists the grammar's rules.
            reason = getattr(error.__context__, "msg", "")
            if not 0 < len(reason) <= MOST_REASON_COLUMNS:
                reason = "see that its braces match, and that ^ and _ have a value"
            raise UsageError(f"can't draw the maths in `{text}`: {reason}") from None


def add_headings(figure: Figure, title: str | None, xlabel: str | None = None, ylabel: str | None = None) -> None:
    """Texts for all the panels, just outside the figure: a cropped file grows to them, and `Fitting` brings them in."""
    if title:
        figure.suptitle(title, y=1, va="bottom")
    if xlabel:
        figure.supxlabel(xlabel, y=0, va="top", size=style.RC["axes.labelsize"])
    if ylabel:
        figure.supylabel(ylabel, x=0, ha="right", size=style.RC["axes.labelsize"])


def add_key(figure: Figure, handles: Sequence[Any], texts: Sequence[str], room: Size, *, above: bool = True) -> None:
    """A legend for `Fitting`, in as many columns as have room."""
    widths = sorted((inches_of([text]) + 0.45 for text in texts), reverse=True)
    across = max(sum(total <= room[0] for total in accumulate(widths)), 1)
    spacing = {"borderpad": 0, "labelspacing": 0.25, "columnspacing": 1.2, "handletextpad": 0.5, "handlelength": 1.2}
    figure.legend(
        handles, texts, loc="upper center" if above else "lower center", ncols=across, frameon=False, **spacing
    )


def best_columns(count: int, room: Size, aspect: float, margins: Size) -> int:
    """The columns in which panels of this height over width are largest, if each needs such `margins`."""

    def width(columns: int) -> float:
        return min(room[0] / columns - margins[0], (room[1] / math.ceil(count / columns) - margins[1]) / aspect)

    return max(range(1, count + 1), key=width)


def panel_grid(figure: FigureBase, count: int, columns: int, heights: Sequence[float] | None = None) -> list[Axes]:
    """`count` axes, in reading order. `heights` are of the lines, in proportion."""
    if not count:
        return []
    places = figure.add_gridspec(math.ceil(count / columns), columns, height_ratios=heights)
    return [figure.add_subplot(places[divmod(place, columns)]) for place in range(count)]


def even_columns(count: int) -> int:
    """The columns that spread `count` panels evenly over lines of up to four, or six where there are many."""
    return math.ceil(count / math.ceil(count / (4 if count <= 16 else 6)))


class WholeTicks(MaxNLocator):
    """Ticks at whole numbers only: at least two if there are two, since one gives no scale."""

    def __init__(self, bins: int | Literal["auto"] = "auto") -> None:
        super().__init__(bins, integer=True, steps=[1, 2, 5, 10])

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        self.set_params(min_n_ticks=1 + (math.floor(max(vmin, vmax)) > math.ceil(min(vmin, vmax))))
        return super().tick_values(vmin, vmax)


def label(text: str, *, width: int = 56) -> str:
    """Text in at most three lines, with only characters that can be drawn."""
    if not (shown := drawable(text)) or MATHS.search(shown):
        return shown
    # textwrap counts characters, and some are twice as wide.
    return textwrap.fill(shown, max(width * len(shown) // max(width_of(shown), 1), 5), max_lines=3, placeholder=" ...")


def text_ticks(labels: Sequence[str], panels: int = 1, columns: int = TICK_COLUMNS) -> dict[int, str]:
    """Each label on one short line, by its bin: all that have room, with so many panels along the same axis."""
    texts = list(enumerate(short_labels([drawable(text) for text in labels], columns)))
    return dict(texts[:: max(math.ceil(len(texts) * LINE_INCHES * panels / MOST_INCHES), 1)])


def tick_columns(inches: float | None) -> int:
    """How long the ticks of text may be beside a panel that has this much room in all, if that is limited."""
    return TICK_COLUMNS if inches is None else min(max(int(0.35 * inches / COLUMN_INCHES), 9), TICK_COLUMNS)


def inches_of(texts: Iterable[str]) -> float:
    """About the width of the widest of these ticks."""
    return COLUMN_INCHES * max(map(width_of, texts), default=0)
