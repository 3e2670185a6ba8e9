"""How an operation tells its caller what it noticed and how far it has come, without printing."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from replaycli.errors import StrictError
from replaycli.interrupts import raise_if_interrupted
from replaycli.public import checks_arguments, public

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Block = TypeVar("_Block", bound=Mapping[str, Sized])


@public
@dataclass(frozen=True)
class Assignment:
    """Where one slot or column of another tool's file goes, and why."""

    origin: str
    holds: str
    target: str
    reason: str
    guessed: bool = False
    """Whether custom or likeness speaks for it, rather than proof."""


@public
class Reporter:
    """Collects notes and warnings. Subclass it to show them as they come, or to draw progress.

    A note says what was done or inferred. A warning says that something was lost or may be wrong; with `strict`, it
    raises `StrictError`, before any output appears.
    """

    # For a subclass whose constructor does not call this one.
    strict = False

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

    def progress(self, label: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
        """A context for a stretch of work of `total` rows. It gives a function to call with the rows done."""
        return nullcontext(lambda rows: None)


class Recorder(Reporter):
    """Passes everything on to another reporter, and keeps the notes and warnings that went through."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(strict=reporter.strict)
        self._reporter = reporter

    def note(self, message: str) -> None:
        self._reporter.note(message)
        self.notes.append(message)

    def warn(self, message: str) -> None:
        self._reporter.warn(message)
        self.warnings.append(message)

    def mapping(self, layout: str, assignments: Sequence[Assignment]) -> None:
        self._reporter.mapping(layout, assignments)

    def progress(self, label: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
        return self._reporter.progress(label, total)


@public
@dataclass(frozen=True, kw_only=True)
class Result:
    """The base of what the commands' functions return. Two results are equal whatever was said of them."""

    notes: tuple[str, ...] = field(default=(), compare=False)
    """What the call did or inferred."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """What it lost, or may have got wrong."""


def operation(function: _Function) -> _Function:
    """For a command's function: its `Result` gets the notes and warnings that the call gave to `reporter=`."""

    @functools.wraps(function)
    def recorded(*arguments: Any, reporter: Reporter | None = None, **keywords: Any) -> Any:
        recorder = Recorder(reporter or Reporter())
        return _with_messages(function(*arguments, reporter=recorder, **keywords), recorder)

    return cast(_Function, checks_arguments(recorded))


def _with_messages(result: object, recorder: Recorder) -> object:
    if isinstance(result, tuple):
        return tuple(_with_messages(part, recorder) for part in result)
    if isinstance(result, Result):
        inner: Any = {
            key: _with_messages(one, recorder) for key, one in vars(result).items() if isinstance(one, Result)
        }
        return replace(result, notes=tuple(recorder.notes), warnings=tuple(recorder.warnings), **inner)
    return result


def with_progress(blocks: Iterable[_Block], reporter: Reporter, label: str, total: int | None) -> Iterator[_Block]:
    """Pass blocks through, reporting progress and honouring interrupts between them."""
    with reporter.progress(label, total) as advance:
        for block in blocks:
            raise_if_interrupted()
            yield block
            advance(len(next(iter(block.values()), ())))


def counted(number: int, noun: str) -> str:
    """`1 row`, `2,048 rows`."""
    return f"{number:,} {noun if number == 1 else noun + 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    """`a, b, c and 4 more`."""
    words = [str(item) for item in items]
    return ", ".join(words) if len(words) <= most else f"{', '.join(words[:most])} and {len(words) - most:,} more"


def byte_size(size: float) -> str:
    """`1.4 MB`, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.{1 if size < 9.95 and unit != 'B' else 0}f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
