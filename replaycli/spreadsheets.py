"""Keeps text in a CSV file from acting as a formula, or from being read back as anything but itself."""

import re

MARK = "'"
"""What spreadsheets themselves put before a cell to keep it as text."""
_PLAIN = re.compile(r"[^\W\d_].*(?<!\s)", re.DOTALL)
_VALUE = re.compile(r"(true|false|yes|no|nan|na|n/a|null|none|inf|infinity)$|(tensor|array|np\.\w+)\(", re.IGNORECASE)


def as_cell(text: str) -> str:
    """A label or a heading as a cell. Anything but plain words gets the mark, and so does text that has it."""
    return text if _PLAIN.fullmatch(text) and not _VALUE.match(text) else MARK + text


def from_cell(cell: str) -> str:
    """The text that `as_cell` was given."""
    return cell.removeprefix(MARK)
