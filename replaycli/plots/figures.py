"""What every picture shares: its style, safe labels, and rendering without a display or pyplot's global state."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from replaycli.display import short_labels, width_of
from replaycli.plots.fonts import drawable

DOTS_PER_INCH = 200
# What a line of a tick's text takes, and one column of it.
LINE_INCHES = 0.17
COLUMN_INCHES = 0.075
TICK_COLUMNS = 40
# Panels grow to give each label a line, until together they are this wide or high. Then only some labels are written.
MOST_INCHES = 24.0
STYLE = {
    "font.size": 10,
    "axes.titlesize": 10,
    "figure.titlesize": 10,
    "legend.fontsize": 9,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "axes.linewidth": 0.6,
    # A dollar sign in a name is text.
    "text.parse_math": False,
    # Publishers refuse matplotlib's default Type 3 fonts.
    "pdf.fonttype": 42,
    # With this and no dates, the same data gives the same bytes.
    "svg.hashsalt": "replaycli",
}
NO_DATES = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def render(draw: Callable[[Figure], None], file_format: str, keyword: str | None = None) -> bytes:
    """The file for a figure that `draw` fills, with `keyword` in its metadata.

    The caller's own matplotlib settings are neither used nor changed.
    """
    metadata: dict[str, str | None] = {**NO_DATES.get(file_format, {}), **({"Keywords": keyword} if keyword else {})}
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # The character is drawn as a box, and the library never prints.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="compressed")
        draw(figure)
        file = io.BytesIO()
        figure.savefig(file, format=file_format, dpi=DOTS_PER_INCH, bbox_inches="tight", metadata=metadata)
    return file.getvalue()


def panel_grid(figure: FigureBase, count: int, columns: int, heights: Sequence[float] | None = None) -> list[Axes]:
    """`count` axes, in reading order. `heights` are of the lines, in proportion."""
    places = figure.add_gridspec(math.ceil(count / columns), columns, height_ratios=heights)
    return [figure.add_subplot(places[divmod(place, columns)]) for place in range(count)]


def even_columns(count: int) -> int:
    """The columns that spread `count` panels evenly over lines of up to four, or six where there are many."""
    return math.ceil(count / math.ceil(count / (4 if count <= 16 else 6)))


def whole_ticks() -> MaxNLocator:
    """Ticks at whole numbers only."""
    return MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def label(text: str, *, width: int = 56) -> str:
    """Text in at most three lines, with only characters that can be drawn."""
    shown = drawable(text)
    # textwrap counts characters, and some are twice as wide.
    return textwrap.fill(shown, max(width * len(shown) // max(width_of(shown), 1), 5), max_lines=3, placeholder=" ...")


def text_ticks(labels: Sequence[str], panels: int = 1) -> dict[int, str]:
    """Each label on one short line, by its bin: all that have room, with so many panels along the same axis."""
    texts = list(enumerate(short_labels([drawable(text) for text in labels], TICK_COLUMNS)))
    return dict(texts[:: max(math.ceil(len(texts) * LINE_INCHES * panels / MOST_INCHES), 1)])


def inches_of(texts: Iterable[str]) -> float:
    """About the width of the widest of these ticks."""
    return COLUMN_INCHES * max(map(width_of, texts), default=0)
