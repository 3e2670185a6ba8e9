"""`ReplayDataset`: whole batches for a PyTorch DataLoader. This is the only module that needs torch."""

import os
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakKeyDictionary

from replaycli.arguments import checked_count
from replaycli.errors import UsageError
from replaycli.old_pickles import upgrade_schedule
from replaycli.public import checks_arguments
from replaycli.sampling.mixed import MixedSampler
from replaycli.sampling.sampler import Sampler, worker_ids
from replaycli.sampling.schedule import Schedule
from replaycli.sampling.uniform import UniformSampler
from replaycli.seeds import resolve_seed
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.paths import Sources

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError('replaycli.torch needs torch: pip install "replaycli[torch]"', name="torch") from None

__all__ = ["ReplayDataset"]

# The epoch and the id of the pass that has claimed it share one number, so that workers never see half an update.
PASS_IDS = 1 << 31
MOST_EPOCHS = 1 << 31
UNCLAIMED, WITHOUT_WORKERS = 0, 1

# A start order is the thread that started a process, and how many it had started by then. A DataLoader starts the
# workers of a pass in turn, from one thread. Nothing else tells them from those of the pass before, if torch was given
# the same seed for both.
_start_order = (0, 0)
_started: Counter[int] = Counter()
_spawned: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


@checks_arguments
class ReplayDataset(IterableDataset):  # type: ignore[misc, type-arg, unused-ignore]
    """Yields whole batches as dicts of tensors, so give it to `DataLoader(dataset, batch_size=None)`.

    - `source` is a sampler, a buffer, or whatever `replaycli.open` takes.
    - An epoch has every drawable row once, split among the ranks and their workers. `drop_last` leaves out the rows
      that don't fill a batch on every rank. With `batches`, an epoch is instead that many draws on each rank.
    - `seed`, by default the sampler's, fixes all batches, whatever the number of workers and however they start.
    - `rank` and `world_size` are by default those of `torch.distributed`. Several ranks must be given the same `seed`.

    Each pass over the dataset is the next epoch; `set_epoch` chooses one. Workers have copies of the sampler from when
    they started, so changing it while they live, as by `update`, gets a warning.
    """

    def __init__(
        self,
        source: Sampler | MixedSampler | Buffer | Sources,
        batch_size: int,
        *,
        batches: int | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise UsageError("give both rank and world_size, or neither")
        if rank is None or world_size is None:
            grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank, world_size = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if grouped else (0, 1)
        if world_size != 1 and seed is None:
            raise UsageError("several ranks must shuffle alike to share out the rows; give them all the same seed=")
        if not isinstance(source, Sampler | MixedSampler):
            source = UniformSampler(source if isinstance(source, Buffer) else opening.open(source), seed=seed)
        self.sampler = source
        self.seed = source.seed if seed is None else resolve_seed(seed)
        self._schedule = Schedule.plan(
            source, batch_size, batches=batches, drop_last=drop_last, seed=self.seed, rank=rank, world_size=world_size
        )
        # Workers have copies of the dataset, and may outlive an epoch. Only shared memory reaches them all.
        self._claim = _shared(torch.zeros((), dtype=torch.int64))
        self._passes = 0
        self._birth = _StartOrderCarrier()
        self._worker_id = _worker_id_for(source)

    def __len__(self) -> int:
        """The batches that this rank gets in an epoch."""
        return self._schedule.batches

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, as when resuming. Epochs count from 0."""
        if checked_count(epoch, "epoch", least=0) >= MOST_EPOCHS:
            raise UsageError(f"epoch must be below {MOST_EPOCHS:,}, not {epoch}")
        self._claim.fill_(int(epoch) * PASS_IDS + UNCLAIMED)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        number, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        epoch = self._claim_epoch(None if worker is None else worker.seed - worker.id, number)
        if worker is not None and number == 0:
            self._worker_id.fill_(os.getpid())
        for batch in self._schedule.read(epoch, number, workers):
            yield {name: torch.from_numpy(rows) for name, rows in batch.items()}

    def __getstate__(self) -> dict[str, Any]:
        # Any copy but a worker's has a sampler of its own.
        for_workers = () if get_spawning_popen() else ("_worker_id", "_birth")
        state = {name: value for name, value in vars(self).items() if name not in for_workers}
        return state | {"_schedule": dict(vars(self._schedule))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._birth, self._schedule = _StartOrderCarrier(), Schedule(**upgrade_schedule(state["_schedule"]))
        # A worker is sent the shared number itself, but any other copy has only its value.
        _shared(self._claim)
        self._worker_id = _worker_id_for(self.sampler, state.get("_worker_id"))

    def _claim_epoch(self, loader_seed: int | None, worker: int) -> int:
        """The epoch of this pass, the same for all its workers in whatever order they come.

        They know their pass by the seed that the DataLoader drew for them, by when the first of them was started, and
        by how many passes they have made. The first worker writes that down. The others find either this, or the id
        of the pass before.
        """
        pass_id = WITHOUT_WORKERS
        if loader_seed is not None:
            self._passes += 1
            thread, number = _start_order
            key = f"{loader_seed} {thread} {number - worker} {self._passes}"
            pass_id = 2 + zlib.crc32(key.encode()) % (PASS_IDS - 2)
        epoch, claimed_by = divmod(int(self._claim), PASS_IDS)
        if claimed_by != UNCLAIMED and (claimed_by != pass_id or loader_seed is None):
            epoch += 1
        if worker == 0:
            self._claim.fill_(epoch * PASS_IDS + pass_id)
        return epoch


def _worker_id_for(sampler: Sampler | MixedSampler, sent: Any = None) -> Any:
    """The sampler's entry in `worker_ids`, which is made on first use, or else was `sent` to this worker."""
    shared = worker_ids.setdefault(sampler, _shared(torch.zeros((), dtype=torch.int64) if sent is None else sent))
    for part in sampler.samplers if isinstance(sampler, MixedSampler) else ():
        worker_ids.setdefault(part, shared)
    return shared


def _shared(number: Any) -> Any:
    """The tensor, moved to shared memory. Not every release of torch has types for this."""
    return number.share_memory_()


class _StartOrderCarrier:
    """A forked child inherits its start order. A spawned one learns it from any of these among its arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        if (child := get_spawning_popen()) is None:
            return _StartOrderCarrier, ()
        if child not in _spawned:
            _count_start()
            _spawned[child] = _latest_start()
        return _set_start_order, (_spawned[child],)


def _count_start() -> None:
    _started[threading.get_ident()] += 1


def _latest_start() -> tuple[int, int]:
    thread = threading.get_ident()
    return thread, _started[thread]


def _set_start_order(order: tuple[int, int]) -> _StartOrderCarrier:
    global _start_order
    _start_order = order
    return _StartOrderCarrier()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_start, after_in_child=lambda: _set_start_order(_latest_start()))
