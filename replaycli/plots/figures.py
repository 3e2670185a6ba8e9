"""What every picture shares: its style, safe labels, and rendering without a display or pyplot's global state."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

DOTS_PER_INCH = 200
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


def panel_grid(figure: Figure, count: int, columns: int) -> list[Axes]:
    """`count` axes, in reading order."""
    places = figure.add_gridspec(math.ceil(count / columns), columns)
    return [figure.add_subplot(places[divmod(place, columns)]) for place in range(count)]


def even_columns(count: int) -> int:
    """The columns that spread `count` panels evenly over lines of up to four, or six where there are many."""
    return math.ceil(count / math.ceil(count / (4 if count <= 16 else 6)))


def whole_ticks() -> MaxNLocator:
    """Ticks at whole numbers only."""
    return MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def label(text: str, *, width: int = 56) -> str:
    """Text in at most three lines, without the control characters that would break an SVG."""
    shown = "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))
    return textwrap.fill(shown, width, max_lines=3, placeholder=" ...")
