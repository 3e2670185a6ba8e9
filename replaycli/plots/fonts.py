"""Finds installed fonts for the characters that matplotlib's own lacks, such as Chinese and Japanese."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from replaycli.reporting import Reporter, listed

OWN_FONT = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
OWN_FAMILY = "sans-serif"


def with_fonts(draw: Callable[[Figure], None], texts: Iterable[str], reporter: Reporter) -> Callable[[Figure], None]:
    """`draw`, with the fonts that these texts need. It is for `render`, which puts matplotlib's settings back."""
    families = [OWN_FAMILY, *map(_registered, _fonts_for(texts, reporter))]

    def draw_with_fonts(figure: Figure) -> None:
        matplotlib.rcParams["font.family"] = families
        draw(figure)

    return draw_with_fonts


def _fonts_for(texts: Iterable[str], reporter: Reporter) -> list[str]:
    """The files of further fonts. The system's are looked through only if matplotlib's own lacks a character."""
    missing = {one for text in texts for one in _one_line(text) if ord(one) not in _characters(OWN_FONT)}
    paths = []
    for path in _installed() if missing else ():
        # Some can't be read, and matplotlib can't draw those made of bitmaps.
        with suppress(OSError, RuntimeError, ValueError):
            font = FT2Font(path)
            if (found := {one for one in missing if font.get_char_index(ord(one))}) and font.scalable:
                paths.append(path)
                missing -= found
        if not missing:
            break
    if missing:
        reporter.note(
            f"no installed font has {listed(sorted(missing), 4)}, so the picture spells such characters as in "
            f"{_spelled(min(missing))}; install a font that has them, such as one of the Noto family"
        )
    return paths


@cache
def _registered(path: str) -> str:
    """A family of this one file, named by its path. Under its own name, matplotlib may pick another, or warn."""
    font_manager.fontManager.ttflist.append(font_manager.FontEntry(fname=path, name=path, weight=400, size="scalable"))
    return path


def drawable(text: str) -> str:
    """Text on one line, with what the fonts in force lack spelled out. As boxes, all such labels would look alike."""
    fonts = [_characters(OWN_FONT if family == OWN_FAMILY else family) for family in matplotlib.rcParams["font.family"]]
    return "".join(one if any(ord(one) in font for font in fonts) else _spelled(one) for one in _one_line(text))


def _one_line(text: str) -> str:
    """Control characters would break an SVG."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))


def _spelled(character: str) -> str:
    return ascii(character)[1:-1]


def _installed() -> list[str]:
    """Plain styles first. matplotlib's own list is of the day that it was first used."""

    def rank(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        return (
            any(style in name for style in ("bold", "italic", "oblique", "light", "thin", "black")),
            "sans" not in name,
            path,
        )

    return sorted(font_manager.findSystemFonts(), key=rank)


@cache
def _characters(path: str) -> frozenset[int]:
    return frozenset(FT2Font(path).get_charmap())
