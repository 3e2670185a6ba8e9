"""How an operation tells its caller what it noticed and how far it has come, without printing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from replaycli.errors import StrictError
from replaycli.interrupts import raise_if_interrupted
from replaycli.schema import Block


@dataclass(frozen=True)
class Assignment:
    """Where one slot or column of another tool's file goes, and why."""

    origin: str
    holds: str
    target: str
    reason: str
    guessed: bool = False
    """Whether custom or likeness speaks for it, rather than proof."""


class Reporter:
    """Collects notes and warnings. Subclass it to show them as they come, or to draw progress.

    A note says what was done or inferred. A warning says that something was lost or may be wrong; with `strict`, it
    raises `StrictError`, before any output appears.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self.strict = strict
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        self.notes.append(message)

    def warn(self, message: str) -> None:
        if self.strict:
            # Further lines may hold a command to copy.
            first, *rest = message.split("\n")
            raise StrictError("\n".join([f"{first} (a warning, which --strict makes a failure)", *rest]))
        self.warnings.append(message)

    def mapping(self, layout: str, assignments: Sequence[Assignment]) -> None:
        """How `convert` has read a file, before it writes anything."""

    @contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """A stretch of work of `total` rows. Yields a function to call with each number of rows done."""
        yield lambda rows: None


def tracked(blocks: Iterable[Block], reporter: Reporter, label: str, total: int | None) -> Iterator[Block]:
    """Pass blocks through, reporting progress and honouring interrupts between them."""
    with reporter.progress(label, total) as advance:
        for block in blocks:
            raise_if_interrupted()
            yield block
            advance(len(next(iter(block.values()), ())))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`1 row`, `2,048 rows`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    """`a, b, c and 4 more`."""
    words = [str(item) for item in items]
    return ", ".join(words) if len(words) <= most else f"{', '.join(words[:most])} and {len(words) - most:,} more"
