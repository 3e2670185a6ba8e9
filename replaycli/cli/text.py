"""Makes names and text from a file safe to show."""

import unicodedata


def printable(text: object) -> str:
    """The text with control characters spelled out, so that it can't move the cursor or change colours."""
    return "".join(
        character.encode("unicode_escape").decode() if unicodedata.category(character)[0] == "C" else character
        for character in str(text)
    )


def byte_size(size: float) -> str:
    """`1.4 MB`, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.{1 if size < 9.95 and unit != 'B' else 0}f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
