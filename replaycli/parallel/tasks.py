"""The work on one file, and how it is run, in this process or on a worker."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from replaycli.errors import ReplayError
from replaycli.reporting import Reporter

TaskResult = TypeVar("TaskResult")


@dataclass(frozen=True)
class Task(Generic[TaskResult]):
    """The work on one file. It can be pickled, and does no harm if it runs twice, as it may when a worker dies."""

    path: Path
    work: Callable[[Reporter], TaskResult]
    size: int = 1
    """Its share of the progress."""


@dataclass(frozen=True)
class Completed(Generic[TaskResult]):
    """A task's result or error, and its notes and warnings."""

    outcome: TaskResult | ReplayError
    messages: Reporter = field(default_factory=Reporter)


Executor: TypeAlias = Callable[[Iterable[Task[Any]], bool], Generator[Completed[Any], None, None]]
"""Runs tasks, with strict reporters or not, and yields their outcomes in the tasks' order."""


def run_task(task: Task[TaskResult], strict: bool) -> Completed[TaskResult]:
    """Run a task with a reporter of its own. Our errors are returned, not raised."""
    reporter = Reporter(strict=strict)
    try:
        return Completed(task.work(reporter), reporter)
    except ReplayError as error:
        return Completed(error, reporter)
    except MemoryError:
        return Completed(ReplayError(f"{task.path}: there is not enough memory for this"), reporter)
