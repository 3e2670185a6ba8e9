"""The work on one file, and how it is performed, wherever that is."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from replaycli.errors import ReplayError
from replaycli.reporting import Reporter

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """The work on one file. It can be pickled, and does no harm if it runs twice, as it may when a worker dies."""

    path: Path
    work: Callable[[Reporter], Result]
    size: int = 1
    """Its share of the progress."""


@dataclass(frozen=True)
class Done(Generic[Result]):
    """A task's result or error, and what it had to say."""

    outcome: Result | ReplayError
    said: Reporter = field(default_factory=Reporter)


Spread: TypeAlias = Callable[[Iterable[Task[Any]], bool], Generator[Done[Any], None, None]]
"""Has workers perform tasks, strictly or not, and yields what came of them in the tasks' order."""


def perform(task: Task[Result], strict: bool) -> Done[Result]:
    """What a worker does with a task, and what this process does without workers."""
    reporter = Reporter(strict=strict)
    try:
        return Done(task.work(reporter), reporter)
    except ReplayError as error:
        return Done(error, reporter)
    except MemoryError:
        return Done(ReplayError(f"{task.path}: there is not enough memory for this"), reporter)
