"""`replaycli.subsample`: a random part of a dataset, in its original order."""

import math
from collections.abc import Iterator

import numpy as np

from replaycli.arguments import check_choice, checked_count, checked_number, checked_share, exact_decimal, nearest_count
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.plan import scan
from replaycli.edits.selection import (
    Bitmask,
    RandomKeys,
    Selection,
    count_episodes,
    episodes_of_rows,
    nth_smallest,
    rows_of_episodes,
    rows_where,
)
from replaycli.errors import InputError, UsageError
from replaycli.reporting import Reporter, counted, operation
from replaycli.sampling.priorities import masses_of
from replaycli.schema import Array, invalid_priorities
from replaycli.seeds import resolve_seed
from replaycli.store.buffer import Buffer, partition_of
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage

DEFAULT_ALPHA = 0.6


@operation
def subsample(
    source: Sources,
    output: PathLike | None = None,
    *,
    size: int | None = None,
    fraction: float | None = None,
    by: str = "rows",
    per_partition: bool = False,
    strategy: str = "uniform",
    partition_fraction: float | None = None,
    alpha: float | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Keep exactly `size` rows, or `fraction` of them, drawn without replacement. `by="episodes"` counts episodes.

    `per_partition` keeps up to that many on each side of the partition. The strategies `"prioritized"` (with `alpha`)
    and `"partitioned"` (with `partition_fraction`) give each row the chance that it has in one batch of those samplers.
    The output is by default `STEM.subsample.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter = reporter or Reporter()
    if (size is None) == (fraction is None):
        raise UsageError("give either --size N or --fraction F")
    size = None if size is None else checked_count(size, "--size", least=1)
    fraction = None if fraction is None else checked_share(fraction, "--fraction")
    _check_strategy(by, strategy, per_partition, partition_fraction, alpha)
    share = None if partition_fraction is None else checked_share(partition_fraction, "--partition-fraction", zero=True)
    if strategy == "prioritized":
        alpha = DEFAULT_ALPHA if alpha is None else checked_number(alpha, "--alpha")
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".subsample.h5", storage, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler) as buffer:
        unit, total = by.removesuffix("s"), len(buffer) if by == "rows" else count_episodes(buffer, reporter)
        count = size or nearest_count(fraction or 0, total)
        if not count:
            raise InputError(
                f"--fraction {fraction:g} of the {counted(total, unit)} of {buffer.path} is none, "
                "so the result would be empty"
            )
        if count > total:
            reporter.warn(f"--size is {count:,}, but {buffer.path} has only {counted(total, unit)}; keeping them all")
            count = total
        seed = resolve_seed(seed, reporter)
        keys = RandomKeys(seed, "subsample")
        if per_partition or strategy == "partitioned":
            inside = _partition(buffer, by, reporter)
            quotas = (count, count) if per_partition else _quotas(count, share, inside, buffer, reporter)
            kept = keys.draw(quotas[0], inside) | keys.draw(quotas[1], ~inside)
            reporter.note(f"taking {(kept & inside).count:,} of the {counted(inside.count, unit)} in the partition")
        elif alpha is not None and count < total and "priorities" in buffer.fields:
            kept = _by_priority(buffer, count, alpha, keys, reporter)
        else:
            if alpha is not None and "priorities" not in buffer.fields:
                reporter.warn(
                    f"{buffer.path} has no priorities, so all rows are equally likely; replaycli set adds them"
                )
            kept = keys.draw(count, Bitmask.all(total))
        reporter.note(f"keeping {kept.count:,} of {counted(total, unit)}")
        plan = Selection.of(buffer.fields, kept if by == "rows" else rows_of_episodes(buffer, kept, reporter))
        options = {
            "size": size,
            "fraction": fraction,
            "by": by != "rows" and by,
            "per_partition": per_partition,
            "strategy": strategy != "uniform" and strategy,
            "partition_fraction": share,
            "alpha": alpha,
        }
        metadata = metadata_with_step(buffer, "subsample", options, seed=seed)
        return save_edit(destination, buffer, plan, metadata, reporter)


def _check_strategy(by: str, strategy: str, per_partition: bool, share: float | None, alpha: float | None) -> None:
    check_choice(by, "--by", "rows", "episodes")
    check_choice(strategy, "--strategy", "uniform", "prioritized", "partitioned")
    if share is not None and strategy != "partitioned":
        raise UsageError("--partition-fraction needs --strategy partitioned")
    if alpha is not None and strategy != "prioritized":
        raise UsageError("--alpha needs --strategy prioritized")
    if per_partition and strategy != "uniform":
        raise UsageError(f"--per-partition draws uniformly on each side, so it can't go with --strategy {strategy}")
    if by == "episodes" and strategy == "prioritized":
        raise UsageError("priorities belong to rows, so --strategy prioritized can't go with --by episodes")


def _partition(buffer: Buffer, by: str, reporter: Reporter) -> Bitmask:
    """The partition's rows, or the episodes that hold one."""
    if (rule := partition_of(buffer)) is None:
        raise InputError(f"{buffer.path} has no costs and no partition; store a rule with replaycli set --partition")
    rows = rows_where(buffer, rule.reported(reporter), reporter)
    return rows if by == "rows" else episodes_of_rows(buffer, rows, reporter)


def _quotas(count: int, share: float | None, inside: Bitmask, buffer: Buffer, reporter: Reporter) -> tuple[int, int]:
    """How many to take in the partition and outside it. Where one side is too small, the other makes up for it."""
    wanted = round(count * inside.count / inside.total) if share is None else math.floor(exact_decimal(share) * count)
    quota = min(max(wanted, count - (inside.total - inside.count)), inside.count)
    if quota != wanted and count < inside.total:
        reporter.warn(
            f"{buffer.path} has too little {'in' if quota < wanted else 'outside'} the partition, "
            f"so {quota:,} of the {count:,} come from it, not {wanted:,}"
        )
    return quota, count - quota


def _by_priority(buffer: Buffer, count: int, alpha: float, keys: RandomKeys, reporter: Reporter) -> Bitmask:
    """The sampler's draw without replacement, streamed: rows arrive at exponential times, and the first are kept."""

    def arrivals() -> Iterator[Array]:
        """Each row's time, whose rate is its mass, as the bits of a float64."""
        start = 0
        for block in scan(buffer, ["priorities"], reporter):
            raw = block["priorities"]
            if len(wrong := np.flatnonzero(invalid_priorities(raw))):
                raise InputError(
                    f"{buffer.path}: priorities is {raw[wrong[0]]:g} in row {start + wrong[0]}, but must be finite "
                    "and not negative; replaycli set can rewrite it"
                )
            chances = ((keys.of(np.arange(start, start + len(raw))) >> np.uint64(12)) + 0.5) / 2.0**52
            with np.errstate(divide="ignore"):
                # Floats from 0 up have the same order as their bits.
                yield (-np.log(chances) / masses_of(raw, alpha)).view(np.uint64)
            start += len(raw)

    last = nth_smallest(arrivals, count)
    if np.isinf(last.view(np.float64)):
        drawable = sum(int(np.count_nonzero(times < last)) for times in arrivals())
        raise InputError(
            f"can't draw {counted(count, 'row')} by priority: only {drawable:,} of {buffer.path} have one above 0; "
            "ask for fewer"
        )
    return Bitmask.of(times <= last for times in arrivals()).keep_first(count)
