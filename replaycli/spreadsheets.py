"""Keeps text in a CSV file from acting as a formula, or from being read back as anything but itself."""

import re

MARK = "'"
"""What spreadsheets themselves put before a cell to keep it as text."""
MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_PLAIN = re.compile(r"[^\W\d_].*(?<!\s)", re.DOTALL)
# What we, pandas or a spreadsheet would take for a flag, a missing value, a tensor or a date.
_VALUE = re.compile(
    r"(true|false|yes|no|nan|nat|na|n/a|null|none|inf|infinity|np\.\w+)$|[\w.]+\("
    rf"|({'|'.join(f'{month[:3]}({month[3:]})?' for month in MONTHS)}|sept)\W*\d",
    re.IGNORECASE,
)


def as_cell(text: str) -> str:
    """A label or a heading as a cell. Anything but plain words gets the mark, and so does text that has it."""
    return text if is_plain(text) else MARK + text


def from_cell(cell: str) -> str:
    """The text that `as_cell` was given."""
    return cell.removeprefix(MARK)


def is_plain(text: str) -> bool:
    """Whether text needs no mark. In a file that we wrote, such a cell is text, whatever else it could spell."""
    return bool(_PLAIN.fullmatch(text)) and not _VALUE.match(text)
