"""What is wrong with an expression, and the message that points at the place."""

import difflib
import textwrap
from collections.abc import Iterable, Mapping

from replaycli.display import width_of
from replaycli.errors import ExpressionError
from replaycli.schema import Field

CONTEXT = 60
"""Characters shown on each side of the start of an error's span."""


class SpanError(Exception):
    """An error at some characters of an expression, raised where its text is not at hand.

    The first caller that knows the place fills in `span`, and `explain` makes it a public error.
    """

    def __init__(self, problem: str, span: tuple[int, int] | None = None) -> None:
        super().__init__(problem)
        self.span = span

    def explain(self, text: str, fields: Mapping[str, Field]) -> ExpressionError:
        """The error for users: the problem, the text with carets under the place, and the fields."""
        start, end = self.span or (0, len(text))
        first, last = max(0, start - CONTEXT), start + CONTEXT
        before = ("..." if first else "") + _printable(text[first:start])
        after = _printable(text[start:last]) + ("..." if last < len(text) else "")
        carets = "^" * max(1, width_of(_printable(text[start : min(end, last)])))
        lines = [_printable(str(self)), f"  {before}{after}", "  " + " " * width_of(before) + carets]
        if fields:
            # A no-break space keeps each name on one line with its shape.
            entries = (_entry(name, field) for name, field in fields.items())
            listing = "Fields: " + ", ".join(_printable(entry).replace(" ", "\xa0") for entry in entries)
            wrapped = textwrap.fill(listing, 78, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
            lines.append(wrapped.replace("\xa0", " "))
        error = ExpressionError("\n".join(lines))
        error.problem = lines[0]
        return error


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest known name, or nothing when none is near."""
    lowered = {one.lower(): one for one in known}
    near = difflib.get_close_matches(name.lower(), list(lowered), n=1)
    return f"; did you mean {lowered[near[0]]}?" if near else ""


def type_of(field: Field) -> str:
    """A field's type for a message, in which codes are called text."""
    return str(field) if field.labels is None else str(field).replace(str(field.dtype), "text")


def _entry(name: str, field: Field) -> str:
    return name + f" {field.shape}" * bool(field.shape) + " (text)" * (field.labels is not None)


def _printable(text: str) -> str:
    """Rules and names can come from a file, so control codes must not reach the terminal."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)
