"""`replaycli.noise`: a copy of a dataset with noise on some fields."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.operations.arguments import as_list, check_choice, checked_share, nearest_count
from replaycli.operations.editing import Destination, Edited, Writing, recorded, require_rows, save_edit
from replaycli.operations.files import open_input
from replaycli.operations.measurements import measurements
from replaycli.operations.normalize import without_scales
from replaycli.operations.surveys import joined_marks, known_stats
from replaycli.reporting import Reporter, counted, listed
from replaycli.sampling.checks import checked_number
from replaycli.schema import Array, Block, members, next_partners
from replaycli.seeds import settle_seed
from replaycli.sharing.running import workers
from replaycli.store.buffer import Buffer
from replaycli.store.opening import PathLike, Sources
from replaycli.store.shard_tasks import blocks_in, over_shards
from replaycli.transforms.companions import FLAG, leaders, with_partners
from replaycli.transforms.lottery import Lottery
from replaycli.transforms.marks import Marks
from replaycli.transforms.noise import CORRUPTED, Noise, whole_bounds

if TYPE_CHECKING:
    from typing_extensions import Unpack


def noise(
    source: Sources,
    output: PathLike | None = None,
    *,
    std: float | None = None,
    uniform: float | None = None,
    mean: float = 0.0,
    fields: str | Iterable[str] | None = None,
    rate: float | None = None,
    relative: bool = False,
    linked: bool = False,
    mode: str = "add",
    clip: Sequence[float] | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
    **writing: Unpack[Writing],
) -> Edited:
    """Add Gaussian noise of `std`, or noise within plus or minus `uniform`, around `mean`. All dtypes are kept.

    `fields` names what to noise: by default the observations alone. `linked` noises each field and its `next_` partner
    with one draw for each state. `relative` multiplies the noise by each dimension's standard deviation. `rate` hits
    that share of the rows, and marks those that change in a `corrupted` field. `mode="replace"` overwrites the values,
    and `clip` is (low, high) for the result.
    The output is by default `STEM.noise.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter, wanted = reporter or Reporter(), as_list(fields, "--field")
    if (std is None) == (uniform is None):
        raise UsageError("give either --std S for Gaussian noise, or --uniform W for noise within plus or minus W")
    spread = checked_number(std, "--std") if uniform is None else checked_number(uniform, "--uniform")
    if not isinstance(mean, numbers.Real) or not math.isfinite(mean):
        raise UsageError(f"--mean takes a finite number, not {mean!r}")
    mean, bounds = float(mean), None if clip is None else _checked_clip(clip)
    rate = None if rate is None else checked_share(rate, "--rate", zero=True)
    check_choice(mode, "--mode", "add", "replace")
    destination = Destination.file_or_shards(source, output, ".noise.h5", writing)
    with workers(jobs, scheduler, reporter), open_input(source, reporter) as buffer:
        require_rows(buffer)
        names = _targets(buffer, wanted, bounds, reporter, linked=linked)
        seed = settle_seed(seed, reporter)
        hit = None if rate is None else _hit_rows(buffer, rate, seed, reporter)
        plan = Noise(
            fields={**buffer.fields, **({} if hit is None else {CORRUPTED: FLAG})},
            rows=len(buffer),
            seed=seed,
            scales=_spreads(buffer, names, reporter, linked=linked) if relative else dict.fromkeys(names),
            mean=mean,
            spread=spread,
            uniform=uniform is not None,
            replace=mode == "replace",
            clip=bounds,
            hit=hit,
            chained=joined_marks(over_shards(buffer, _chained, reporter, "reading", margin=1)) if linked else None,
        )
        reporter.note(_description(plan))
        options = {
            "std" if uniform is None else "uniform": spread,
            "mean": mean or None,
            "field": wanted or None,
            "rate": rate,
            "relative": relative,
            "linked": linked,
            "mode": plan.replace and mode,
            "clip": bounds,
        }
        metadata = recorded(buffer, "noise", options, seed=seed)
        # Noisy or corrupted values are still in the normalized units. Values that are all replaced are in none.
        if plan.replace and (hit is None or hit.count == len(buffer)):
            metadata = without_scales(metadata, with_partners(names, buffer.fields), reporter.warn)
        return save_edit(destination, buffer, plan, metadata, reporter)


def _checked_clip(clip: Sequence[float]) -> tuple[float, float]:
    bounds = list(clip) if isinstance(clip, Iterable) else []
    if len(bounds) != 2 or not all(isinstance(bound, numbers.Real) for bound in bounds) or not bounds[0] <= bounds[1]:
        raise UsageError(f"--clip takes a low and then a high bound, not {clip!r}")
    return float(bounds[0]), float(bounds[1])


def _targets(
    buffer: Buffer, wanted: list[str], clip: tuple[float, float] | None, reporter: Reporter, *, linked: bool
) -> list[str]:
    names = measurements(buffer, wanted, "noised", reporter)
    paired = with_partners(names, buffer.fields)
    if linked:
        if not next_partners(buffer.fields).keys() & paired.keys():
            raise UsageError(
                "--linked ties observations to next observations, and any field to its next_ partner, "
                "but --field names none of those"
            )
        names = list(paired)
    elif left := [name for name in paired if name not in names]:
        reporter.note(f"leaving {listed(left)} without noise; --linked keeps a field and its next_ partner in step")
    for name in names:
        if clip is not None and buffer.fields[name].dtype.kind != "f":
            low, high = whole_bounds(clip, buffer.fields[name])
            if low > high:
                raise UsageError(f"{name} is {buffer.fields[name].dtype}, which has no value within --clip {clip}")
    return names


def _hit_rows(buffer: Buffer, rate: float, seed: int, reporter: Reporter) -> Marks:
    if members(CORRUPTED, buffer.fields) and buffer.fields.get(CORRUPTED) != FLAG:
        raise InputError(
            f"--rate marks rows in {CORRUPTED}, but in {buffer.path} that is not one flag a row; "
            f"drop it with replaycli set --drop {CORRUPTED}"
        )
    count = nearest_count(rate, len(buffer))
    if rate and not count:
        reporter.warn(f"--rate {rate:g} of the {counted(len(buffer), 'row')} of {buffer.path} hits none")
    return Lottery(seed, "noise rate").draw(count, Marks.all(len(buffer)))


def _spreads(buffer: Buffer, names: list[str], reporter: Reporter, *, linked: bool) -> dict[str, Array]:
    """Each dimension's standard deviation. A linked `next_` field has that of its partner."""
    measured = leaders(buffer.fields) if linked else {name: name for name in names}
    spreads = {one: np.nan_to_num(known_stats(buffer, one, reporter).std) for one in {measured[name] for name in names}}
    return {name: spreads[measured[name]] for name in names}


def _chained(buffer: Buffer, rows: range, reporter: Reporter) -> Marks:
    """For each row, whether the row after starts from the state that it ends in."""
    with_next = range(rows.start, min(rows.stop + 1, len(buffer)))
    names = ["observations", "next_observations", "episode_ids", "episode_steps"]
    links = _links(buffer, blocks_in(buffer, with_next, names, reporter, "reading"))
    # The very last row has none after it.
    return Marks.of(chain(links, [np.zeros(int(bool(rows) and with_next == rows), bool)]))


def _links(buffer: Buffer, blocks: Iterable[Block]) -> Iterator[Array]:
    """For each row but the last, whether it chains to the next."""
    states = members("observations", buffer.fields)
    last: Block = {}
    for block in blocks:
        block = {name: np.concatenate([last[name], rows]) for name, rows in block.items()} if last else block
        id_steps = np.diff(block["episode_ids"])
        chained = (id_steps == 0) & (np.diff(block["episode_steps"]) == 1)
        # Where a timeout marks a goal and not a reset, the state carries over into the next episode.
        ends = np.flatnonzero(id_steps == 1)
        for name in states:
            same = block[f"next_{name}"][ends] == block[name][ends + 1]
            ends = ends[same.all(axis=tuple(range(1, same.ndim)))]
        chained[ends] = True
        yield chained
        last = {name: rows[-1:] for name, rows in block.items()}


def _description(plan: Noise) -> str:
    action = f"replacing {listed(plan.scales)} with noise" if plan.replace else f"adding noise to {listed(plan.scales)}"
    if plan.hit is None:
        return action
    neighbours = "" if plan.chained is None else ", and in the rows that lead to their states"
    rows = f"{plan.hit.count:,} of {counted(plan.rows, 'row')}"
    return f"{action} in {rows}{neighbours}; {CORRUPTED} marks those that change"
