"""Numbers, names and tables as plain text. rich is not used, as importing it takes longer than a small report."""

import shutil
from collections.abc import Sequence

from replaycli.display import padded, width_of

GAP = "  "
LEAST_WIDTH = 80


def screen_width() -> int:
    return max(shutil.get_terminal_size().columns, LEAST_WIDTH)


def number(value: float | None) -> str:
    """At most 9 characters for all but the most extreme: `1,000`, `-0.01235`, `1.23e+07`, or `-` for no value."""
    if value is None:
        return "-"
    if 999.95 <= abs(value) < 999_999.5 or (isinstance(value, int) and abs(value) < 1_000_000):
        return f"{value:,.0f}"
    # Adding 0.0 turns -0.0 into 0.0.
    return f"{value + 0.0:.4g}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.2e}"


def share(part: int, whole: int) -> str:
    """`12.5%`, for a part that is not empty. It never rounds to 0%, and only the whole is 100%."""
    percent = f"{100 * part / whole:.1f}".removesuffix(".0")
    if part < whole:
        percent = {"0": "<0.1", "100": ">99.9"}.get(percent, percent)
    return f"{percent}%"


def table(lines: Sequence[Sequence[str]], *, text_columns: int, width: int) -> list[str]:
    """Align the first `text_columns` columns to the left and the rest to the right.

    Nothing is cut short: a first cell that would push the table past `width` gets a line of its own.
    """
    widths = [max(map(width_of, column)) for column in zip(*lines, strict=True)]
    room = width - sum(len(GAP) + other for other in widths[1:])
    widths[0] = max((size for line in lines if (size := width_of(line[0])) <= room), default=0)
    laid_out = []
    for first, *rest in lines:
        if width_of(first) > widths[0]:
            laid_out.append(first)
            first = ""
        cells = (
            padded(cell, size, left=column < text_columns)
            for column, (cell, size) in enumerate(zip([first, *rest], widths, strict=True))
        )
        laid_out.append(GAP.join(cells).rstrip())
    return laid_out


def wrapped_table(lines: Sequence[Sequence[str]], *, width: int) -> list[str]:
    """A table whose columns go on below when they don't fit `width`, each part starting with the first column."""
    first, *sizes = (max(map(width_of, column)) for column in zip(*lines, strict=True))
    parts, used = [[0]], first
    for column, size in enumerate(sizes, 1):
        if used + len(GAP) + size > width and len(parts[-1]) > 1:
            parts.append([0])
            used = first
        parts[-1].append(column)
        used += len(GAP) + size
    tables = (
        table([[line[column] for column in part] for line in lines], text_columns=1, width=width) for part in parts
    )
    return [line for own in tables for line in ("", *own)][1:]


def filled(label: str, phrases: Sequence[str], width: int, indent: int) -> list[str]:
    """The label, and after it the phrases on as few lines as will hold them whole."""
    lines = [padded(label + " ", indent) + phrases[0]]
    for phrase in phrases[1:]:
        if width_of(f"{lines[-1]} {phrase}") <= width:
            lines[-1] += f" {phrase}"
        else:
            lines.append(" " * indent + phrase)
    return lines
