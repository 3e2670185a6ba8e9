"""Runs tasks: on Dask workers inside `with workers(...)`, and elsewhere in this process, one after another."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

from replaycli.errors import ClusterError, ReplayError, UsageError
from replaycli.interrupts import raise_if_interrupted
from replaycli.parallel.tasks import Executor, Task, TaskResult, run_task
from replaycli.reporting import Reporter

# It takes the number of tasks, and starts the workers on its first call.
_executor_for: ContextVar[Callable[[int], Executor] | None] = ContextVar("workers", default=None)


@contextmanager
def workers(jobs: int | None, scheduler: str | None, reporter: Reporter) -> Iterator[None]:
    """Within the block, tasks go to `jobs` new processes, or to the Dask cluster at the address `scheduler`."""
    flag = _flag_given(jobs, scheduler)
    executor: Executor | None = None

    def started(tasks: int) -> Executor:
        from replaycli.parallel.cluster import connect

        nonlocal executor
        executor = executor or stack.enter_context(connect(min(jobs or 1, tasks), scheduler, reporter))
        return executor

    with ExitStack() as stack:
        stack.callback(_executor_for.reset, _executor_for.set(started if flag else None))
        yield
    if flag and executor is None:
        reporter.note(f"{flag} had nothing to share out: workers take a file or a shard each (see docs/large.md)")


def has_workers() -> bool:
    """Whether this runs inside a `workers` block that asked for some."""
    return _executor_for.get() is not None


def run_tasks(
    tasks: Iterable[Task[TaskResult]],
    count: int,
    reporter: Reporter,
    label: str,
    total: int,
    *,
    failed: Callable[[int, ReplayError], TaskResult] | None = None,
) -> Iterator[TaskResult]:
    """The results of `count` tasks, in order. The first error is raised, unless `failed` makes a result of it.

    `failed` is given the task's number. A mistake in the arguments is raised in any case, since all tasks share it.
    """
    if count == 1 and failed is None:
        # It can then show its own, finer progress.
        yield from (task.work(reporter) for task in tasks)
        return
    sizes: list[int] = []

    def noting_sizes() -> Iterator[Task[TaskResult]]:
        for task in tasks:
            sizes.append(task.size)
            yield task

    if count > 1 and (executor_for := _executor_for.get()):
        completed = executor_for(count)(noting_sizes(), reporter.strict)
    else:
        completed = (run_task(task, reporter.strict) for task in noting_sizes())
    with closing(completed), reporter.progress(label, total) as advance:
        for number, done in enumerate(completed):
            raise_if_interrupted()
            for note in done.messages.notes:
                reporter.note(note)
            for warning in done.messages.warnings:
                reporter.warn(warning)
            advance(sizes[number])
            if not isinstance(done.outcome, ReplayError):
                yield done.outcome
            elif failed is None or isinstance(done.outcome, UsageError):
                raise done.outcome
            else:
                yield failed(number, done.outcome)


def _flag_given(jobs: object, scheduler: object) -> str | None:
    """The flag that asks for workers, if one does. One job is this process."""
    if jobs is not None and scheduler is not None:
        raise UsageError("--jobs starts a cluster here, and --scheduler joins one; give one of them")
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, numbers.Integral) or int(jobs) < 1):
        raise UsageError(f"--jobs takes a whole number from 1 up, not {jobs!r}")
    if scheduler is not None and not (isinstance(scheduler, str) and scheduler.rpartition(":")[2].isdigit()):
        raise UsageError(f"--scheduler takes an address with a port, such as tcp://10.0.0.5:8786, not {scheduler!r}")
    flag = "--scheduler" if scheduler is not None else None if jobs in (None, 1) else "--jobs"
    if flag is not None and find_spec("distributed") is None:
        raise ClusterError(f'{flag} needs Dask: pip install "replaycli[dask]"; without {flag}, files are done in turn')
    return flag
