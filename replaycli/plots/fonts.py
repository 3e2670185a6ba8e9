"""Finds installed fonts for the characters that the chosen ones lack, such as Chinese and Japanese."""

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
OWN_FAMILY = "DejaVu Sans"


def with_fonts(draw: Callable[..., None], texts: Iterable[str], reporter: Reporter) -> Callable[..., None]:
    """`draw`, with the user's fonts and those that these texts need. It is for `compose`, which puts settings back."""
    wanted = matplotlib.rcParams["font.family"]
    families = list(filter(_file_of, wanted))
    if not families:
        reporter.note(
            f"no font is installed for matplotlib's font.family, {listed(wanted)}, so the text is in {OWN_FAMILY}"
        )
    if OWN_FONT not in map(_file_of, families):
        families.append(OWN_FAMILY)
    further = [_registered(path) for path in _fonts_for(texts, families, reporter)]

    def draw_with_fonts(figure: Figure, **options: object) -> None:
        matplotlib.rcParams["font.family"] = families + further
        if further:
            # As text, an SVG would name these fonts by their paths.
            matplotlib.rcParams["svg.fonttype"] = "path"
        draw(figure, **options)

    return draw_with_fonts


def _file_of(family: str) -> str | None:
    try:
        return font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
    except ValueError:
        return None


def _lacking(characters: Iterable[str], families: Iterable[str]) -> set[str]:
    fonts = [_characters(path) for path in map(_file_of, families) if path]
    return {one for one in characters if not any(ord(one) in font for font in fonts)}


def _fonts_for(texts: Iterable[str], families: list[str], reporter: Reporter) -> list[str]:
    """The files of further fonts. The system's are looked through only if these families lack a character."""
    missing = _lacking({one for text in texts for one in _one_line(text)}, families)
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
    missing = _lacking(line := _one_line(text), matplotlib.rcParams["font.family"])
    return "".join(_spelled(one) if one in missing else one for one in line)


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
