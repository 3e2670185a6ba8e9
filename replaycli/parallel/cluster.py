"""Starts or joins a Dask cluster, and gives it tasks. Dask places them, and repeats those of a worker that dies."""

import logging
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, KilledWorker, LocalCluster, as_completed

from replaycli.errors import ClusterError
from replaycli.limiting import current_limits, limits
from replaycli.parallel.tasks import Completed, Executor, Task, run_task
from replaycli.reporting import Reporter, counted
from replaycli.version import __version__

CONNECT_SECONDS = 10
# Results wait here for those before them, so only so many tasks are let out at a time.
LEAST_TASKS_AHEAD = 256
TASKS_AHEAD_PER_THREAD = 4
LOCAL_SETTINGS = {
    # Dask's default makes malloc return memory at once, which is slow for a stream of blocks.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


@contextmanager
def connect(jobs: int, scheduler: str | None, reporter: Reporter) -> Iterator[Executor]:
    """Join the cluster at `scheduler`, or else start one of `jobs` workers that lasts as long as the block."""
    with ExitStack() as stack:
        _silence_dask(stack)
        if scheduler is None:
            with _ctrl_c_blocked():
                client = _start(jobs, stack)
        else:
            client = _join(scheduler, stack)
        threads = client.nthreads()
        if threads:
            reporter.note(f"sharing the work among {counted(len(threads), 'worker')}")
        else:
            reporter.note(f"{scheduler} has no workers yet; waiting for one")
        yield partial(_execute, client, max(LEAST_TASKS_AHEAD, TASKS_AHEAD_PER_THREAD * sum(threads.values())))


def _start(jobs: int, stack: ExitStack) -> Any:
    stack.enter_context(dask.config.set(LOCAL_SETTINGS))
    # Dask passes settings to its workers through our environment, and leaves them there.
    stack.callback(_unset_dask_variables, set(os.environ))
    try:
        cluster = LocalCluster(
            n_workers=jobs,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # Even without a dashboard, the scheduler would take port 8787.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            # Dask would kill a worker that needs more than an equal share, as one large pickle may.
            memory_limit=0,
            silence_logs=logging.CRITICAL + 1,
        )
        return stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
    except (OSError, RuntimeError) as error:
        raise ClusterError(
            f"can't start {counted(jobs, 'worker')}: {str(error).strip()} "
            '(a script that passes jobs= must do so under `if __name__ == "__main__":`)'
        ) from error


def _join(scheduler: str, stack: ExitStack) -> Any:
    try:
        return stack.enter_context(Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False))
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(f"can't reach a Dask scheduler at {scheduler}: {error}") from error


def _execute(
    client: Any, ahead: int, tasks: Iterable[Task[Any]], strict: bool
) -> Generator[Completed[Any], None, None]:
    """An `Executor` with at most `ahead` tasks out. Results are fetched as they come, so a dead worker loses few."""

    # Dask sends a nested function by value. A worker without replaycli then fails this task, and does not crash.
    def replaycli_task(call: bytes) -> Any:
        return pickle.loads(call)()

    waiting, arrivals = enumerate(tasks), as_completed(loop=client.loop)
    running: dict[Any, tuple[int, Path]] = {}
    early: dict[int, Completed[Any]] = {}
    changed_limits = {name: value for name, value in vars(current_limits()).items() if value is not None}
    try:
        for wanted in count():
            for number, task in islice(waiting, ahead - len(running) - len(early)):
                call = partial(_on_worker, __version__, pickle.dumps(task), changed_limits, strict)
                future = client.submit(replaycli_task, pickle.dumps(call), pure=False)
                running[future] = number, task.path
                arrivals.add(future)
            if not running and not early:
                return
            while wanted not in early:
                future = next(arrivals)
                number, path = running.pop(future)
                early[number] = _fetch(future, path)
                future.release()
            yield early.pop(wanted)
    except (CancelledError, OSError) as error:
        raise ClusterError("lost the Dask scheduler, or it cancelled the work; run the command again") from error
    finally:
        for future in running:
            future.release()


def _on_worker(version: str, task: bytes, changed_limits: dict[str, int], strict: bool) -> Completed[Any]:
    """Run a pickled task. It is unpickled only here, since the limits hold for the expressions in it."""
    if version != __version__:
        raise ClusterError(f"a worker has replaycli {__version__}, but this is {version}; install the same on all")
    with limits(**changed_limits):
        return run_task(pickle.loads(task), strict)


def _fetch(future: Any, path: Path) -> Completed[Any]:
    try:
        done: Completed[Any] = future.result()
    except KilledWorker:
        return Completed(ClusterError(f"{path}: every worker that took it died, perhaps for lack of memory"))
    except ImportError as error:
        raise ClusterError(
            f"a worker can't load the work on {path}: {error}; install replaycli {__version__} for all workers"
        ) from error
    return done


def _silence_dask(stack: ExitStack) -> None:
    """Dask logs and warns of what is either retried or raised, so none of that is shown until the stack closes."""
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"distributed\b")
    parts = [name for name in logging.root.manager.loggerDict if name.startswith("distributed.")]
    for logger in map(logging.getLogger, ("distributed", "tornado", "asyncio", *parts)):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL + 1)


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Workers that start meanwhile never get Ctrl-C. It is for us to stop them, and they would print tracebacks."""
    if sys.platform == "win32":
        yield
        return
    # Started on demand, this helper would lift the mask again.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _unset_dask_variables(known: set[str]) -> None:
    for name in os.environ.keys() - known:
        if name.startswith("DASK_") or name == "PYTHONHASHSEED":
            del os.environ[name]
