"""matplotlib's settings for a picture: the user's own, ours where they have none, and a few that must hold."""

import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.colors import Colormap, to_rgb, to_rgba
from matplotlib.font_manager import font_scalings

from replaycli.errors import UsageError
from replaycli.reporting import Reporter

RC: Any = matplotlib.rcParams
"""The settings in force. Their type would take no key that is computed."""
POINTS = 10.0
"""The size of text for which all lengths in inches are given."""
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart. The text's own comes last.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
# As shares of `font.size`.
TEXT_SIZES = {
    "axes.titlesize": 1.0,
    "axes.labelsize": 1.0,
    "figure.titlesize": 1.0,
    "figure.labelsize": 1.0,
    "legend.fontsize": 0.9,
    "legend.title_fontsize": 1.0,
    "xtick.labelsize": 0.9,
    "ytick.labelsize": 0.9,
}
# In points, which shrink with the text.
GAPS = ("axes.titlepad", "axes.labelpad", *(f"{axis}tick.major.{gap}" for axis in "xy" for gap in ("pad", "size")))
DEFAULTS = {
    "axes.linewidth": 0.6,
    "svg.fonttype": "none",
    # With this and no dates, the same data gives the same bytes.
    "svg.hashsalt": "replaycli",
}
FIXED = {
    # A dollar sign or an underscore in a name is text.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    # A picture is one file, which lays itself out.
    "svg.image_inline": True,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


def users_keys() -> set[str]:
    """The settings that a matplotlibrc names, or that the program has changed."""
    usual: Any = matplotlib.rcParamsDefault
    # To look the backend up would choose one.
    keys = {key for key in usual if key != "backend" and RC[key] != usual[key]}
    with suppress(OSError):
        text = Path(matplotlib.matplotlib_fname()).read_text("utf-8", "replace")
        keys |= set(re.findall(r"^[ \t]*([\w.-]+)[ \t]*:", text, re.MULTILINE))
    return keys


def settings(reporter: Reporter, dots_per_inch: float) -> dict[str, Any]:
    """What to lay over matplotlib's present settings. All sizes of text are in points."""
    own = users_keys()
    ours: dict[str, Any] = DEFAULTS | {key: share * RC["font.size"] for key, share in TEXT_SIZES.items()}
    ours["axes.prop_cycle"] = cycler(color=[*COLOURS, RC["text.color"]])
    ours["savefig.dpi"] = "figure" if "figure.dpi" in own else dots_per_inch
    found = {key: RC[key] if key in own and RC[key] is not None else value for key, value in ours.items()}
    for key in TEXT_SIZES:
        if isinstance(found[key], str):
            found[key] = font_scalings[found[key]] * RC["font.size"]
    if found["savefig.dpi"] == "figure":
        found["savefig.dpi"] = RC["figure.dpi"]
    if not 10 <= found["savefig.dpi"] <= 2400:
        raise UsageError(f"matplotlib's savefig.dpi is {found['savefig.dpi']:g}, and a picture takes from 10 to 2400")
    if RC["text.usetex"]:
        reporter.note("text.usetex is not used, since names are no LaTeX; $...$ in a title or a label is still maths")
    return found | FIXED


def applied(changes: Any) -> AbstractContextManager[None]:
    """A context, after which all settings are as they were."""
    return matplotlib.rc_context(changes)


def text_scale() -> float:
    """How much larger the text is than `POINTS`."""
    return float(max(RC[key] / share for key, share in TEXT_SIZES.items())) / POINTS


def shrunk(factor: float, least: float) -> dict[str, float]:
    """Settings for smaller text, of which none gets below `least` points."""
    sizes = {key: max(RC[key] * factor, min(least, RC[key])) for key in ("font.size", *TEXT_SIZES)}
    return sizes | {key: RC[key] * factor**2 for key in GAPS if factor < 1}


def colours() -> list[Any]:
    """One for each series."""
    return list(RC["axes.prop_cycle"].by_key().get("color", COLOURS))


def ink(share: float = 1.0) -> tuple[float, float, float]:
    """A `tint` of the text's colour."""
    return tint(RC["text.color"], share)


def tint(colour: Any, share: float) -> tuple[float, float, float]:
    """So much of a colour on the axes' own, which suits a dark background too."""
    *paper, opacity = to_rgba(RC["axes.facecolor"])
    pairs = zip(to_rgb(colour), paper if opacity else (1, 1, 1), strict=True)
    red, green, blue = (round(share * over + (1 - share) * under, 6) for over, under in pairs)
    return red, green, blue


def colour_map() -> Colormap:
    name = RC["image.cmap"]
    if isinstance(name, str) and name not in matplotlib.colormaps:
        raise UsageError(f"matplotlib's image.cmap is {name!r}, which is no colour map; correct your matplotlibrc")
    return matplotlib.colormaps.get_cmap(name)
