"""Makes text printable, and measures, pads and shortens it by the columns that it takes."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, takewhile
from os.path import commonprefix

ELLIPSIS = "..."
EMPTY = '""'
# Unicode's categories of controls, and of the separators of lines and paragraphs.
UNPRINTABLE = ("C", "Zl", "Zp")


def printable(text: object) -> str:
    """The text with control characters spelled out, so that it can't move the cursor or change colours."""
    if (shown := str(text)).isprintable():
        return shown
    return "".join(ascii(one)[1:-1] if unicodedata.category(one).startswith(UNPRINTABLE) else one for one in shown)


def width_of(text: str) -> int:
    """Columns on a terminal: two for a Chinese or Japanese character, and none for an accent."""
    return len(text) if text.isascii() else sum(map(_character_width, text))


def padded(text: str, width: int, *, left: bool = True) -> str:
    """The text at the left, or else the right, of at least `width` columns."""
    spaces = " " * (width - width_of(text))
    return text + spaces if left else spaces + text


def start_of(text: str, width: int) -> str:
    """As much of the text as fits in `width` columns."""
    fitting = takewhile(lambda used: used <= width, accumulate(map(_character_width, text)))
    return text[: len(list(fitting))]


def shortened(text: str, width: int) -> str:
    """At most `width` columns. The middle goes, since ids and instructions tend to differ at one end."""
    if width_of(text) <= width:
        return text
    end = (width - len(ELLIPSIS)) // 2
    return start_of(text, width - len(ELLIPSIS) - end) + ELLIPSIS + start_of(text[::-1], end)[::-1]


def short_labels(labels: Sequence[str], width: int) -> list[str]:
    """Printable labels, shortened so that they can still be told apart.

    Those that would look alike are shown from the word where they differ, and failing that get their number, from 1.
    """
    texts = [label.strip() or EMPTY for label in labels]
    alike = defaultdict(list)
    for text in texts:
        alike[shortened(text, width)].append(text)
    skipped: dict[str, int] = {}
    for group in alike.values():
        if len(set(group)) > 1:
            common = commonprefix(group)  # noqa: RUF071 - these are no paths
            word = common.rfind(" ") + 1
            skipped |= dict.fromkeys(group, word if len(common) - word < width // 4 else len(common) - width // 8)
    short = [shortened(ELLIPSIS + text[skipped[text] :] if text in skipped else text, width) for text in texts]
    uses = Counter(short)
    return [text if uses[text] == 1 else f"{text} #{number}" for number, text in enumerate(short, 1)]


def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
