"""`replaycli.noise`: a copy of a dataset with noise on some fields."""

from __future__ import annotations

import math
import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from replaycli.arguments import as_list, check_choice, checked_number, checked_share, nearest_count
from replaycli.edits.fields import check_priorities, chosen_fields, known_rows, known_stats, with_partners
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.plan import Counts, Plan
from replaycli.edits.selection import Bitmask, RandomKeys
from replaycli.edits.wholes import following_wholes, remade_whole
from replaycli.episodes.succession import equal_rows, next_episode, next_step, states_chain, with_previous_row
from replaycli.errors import InputError, UsageError
from replaycli.padding import state_names
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import FLAG, Array, Block, Field, members, next_partners
from replaycli.seeds import random_stream, resolve_seed
from replaycli.stats.fillers import EditFillers
from replaycli.store.buffer import Buffer
from replaycli.store.outdated import without_card_parts, without_scales
from replaycli.store.paths import PathLike, Sources
from replaycli.store.sharding.tasks import blocks_in
from replaycli.store.storage import Storage

CORRUPTED = "corrupted"
PAGE_VALUES = 1 << 17
"""Rows are cut into pages of at most this many values, each with a random stream of its own."""


@operation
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
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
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
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".noise.h5", storage, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler) as buffer:
        names = _noised_fields(buffer, wanted, bounds, reporter, linked=linked)
        seed = resolve_seed(seed, reporter)
        hit = None if rate is None else _hit_rows(buffer, rate, seed, reporter)
        wholes = following_wholes(names, buffer.fields, "noised", reporter)
        plan = NoisePlan(
            fields={**buffer.fields, **wholes, **({} if hit is None else {CORRUPTED: FLAG})},
            rows=len(buffer),
            seed=seed,
            scales=_spreads(buffer, names, reporter, linked=linked) if relative else dict.fromkeys(names),
            mean=mean,
            spread=spread,
            uniform=uniform is not None,
            replace=mode == "replace",
            clip=bounds,
            hit=hit,
            chained=Bitmask.by_shard(buffer, _chained_rows, reporter, margin=1) if linked else None,
            wholes=tuple(wholes),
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
        metadata = metadata_with_step(buffer, "noise", options, seed=seed)
        # Noisy or corrupted values are still in the normalized units. Values that are all replaced are in none.
        if plan.replace and (hit is None or hit.count == len(buffer)):
            metadata = without_scales(metadata, [*with_partners(names, buffer.fields), *wholes], reporter.warn)
        if (spread or mean or plan.replace or bounds) and (hit is None or hit.count):
            metadata = without_card_parts(metadata, [*names, *wholes], reporter)
        return save_edit(destination, buffer, plan, metadata, reporter)


@dataclass(frozen=True)
class NoisePlan(Plan):
    """Adds noise to fields. Each draw follows from the seed, the field's name and the row's number alone."""

    seed: int
    scales: Mapping[str, Array | None]
    """The fields to noise, each with what to multiply its noise by, if anything."""
    mean: float
    spread: float
    """The standard deviation, or half the width if `uniform`."""
    uniform: bool
    replace: bool
    clip: tuple[float, float] | None
    hit: Bitmask | None
    """The rows to noise, if not all."""
    chained: Bitmask | None
    """For linked noise, the rows whose next observation is the observation of the row after."""
    wholes: tuple[str, ...] = ()
    """The fields to make anew from their noised parts."""

    @cached_property
    def _fillers(self) -> EditFillers:
        return EditFillers(self.fields)

    def rewrites(self, name: str) -> bool:
        return name in (*self.scales, *self.wholes, CORRUPTED)

    def within(self, start: int, stop: int) -> NoisePlan:
        # Linked noise looks one row ahead.
        hit, chained = (mask and mask.excerpt(start, stop + 1) for mask in (self.hit, self.chained))
        return replace(self, rows=stop - start, hit=hit, chained=chained)

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        start, stop = first_row, first_row + len(block["terminals"])
        hit = np.ones(stop - start, bool) if self.hit is None else self.hit.unpack(start, stop)
        earlier = {after: now for now, after in next_partners(self.fields).items()}
        result, touched = dict(block), np.zeros_like(hit)
        for name in self.scales:
            known = known_rows(name, block, self.fields)
            if self.chained is None or earlier.get(name) not in self.scales:
                noise, where = self._draws(name, start, stop), hit & known
            else:
                noise, where = self._linked_draws(name, earlier[name], known, self.chained, hit, start)
            if (real := self._fillers.real(name, block)) is not None:
                real[~where] = False
                where = real
            result[name], stopped = self._add_where(block[name], noise, where)
            changed = ~equal_rows(block[name], result[name])
            counts["stopped", name] += stopped
            counts["changed", name] += int(np.count_nonzero(changed))
            touched |= changed
        result |= {name: remade_whole(name, result, self.fields, hit) for name in self.wholes}
        if "priorities" in self.scales:
            check_priorities(result["priorities"], first_row, "add --clip 0 inf")
        if self.hit is not None:
            counts["missed", CORRUPTED] += int(np.count_nonzero(hit & ~touched))
            result[CORRUPTED] = touched | block.get(CORRUPTED, False)
        return result

    def report(self, counts: Counts, reporter: Reporter) -> None:
        for name in self.scales:
            if stopped := counts["stopped", name]:
                dtype = self.fields[name].dtype
                # A pixel is expected to stop at white, but no float is meant to come near its largest value.
                (reporter.warn if dtype.kind == "f" else reporter.note)(
                    f"{counted(stopped, 'value')} of {name} would overflow {dtype}, and stopped at its limits"
                )
        # No noise at all is the first setting of many a sweep.
        asked = (self.spread or self.mean) and (self.hit is None or self.hit.count)
        if unchanged := [name for name in self.scales if asked and not counts["changed", name]]:
            reporter.warn(
                f"the noise changes no value of {listed(f'{name} ({self.fields[name].dtype})' for name in unchanged)}; "
                "it is lost in rounding, or cut off at a limit"
            )
        if missed := counts["missed", CORRUPTED]:
            reporter.note(f"{CORRUPTED} is not set in {counted(missed, 'row')} where the noise changed nothing")

    def _linked_draws(
        self, name: str, partner: str, known: Array, chained: Bitmask, hit: Array, start: int
    ) -> tuple[Array, Array]:
        """The noise of a `next_` field, and where it applies: both as for the same value in its partner."""
        stop = start + len(hit)
        states = self._draws(partner, start, stop + 1)
        noise, where = self._draws(name, start, stop), hit.copy()
        links = np.flatnonzero(chained.unpack(start, stop) & known)
        noise[links] = states[links + 1]
        if self.hit is not None:
            where[links] = self.hit.unpack(start, min(stop + 1, self.hit.total))[links + 1]
        # A placeholder follows its row's observation.
        noise[~known] = states[:-1][~known]
        return noise, where

    def _draws(self, name: str, start: int, stop: int) -> Array:
        """The noise of a field for these rows, of shape (stop - start, *field.shape)."""
        field = self.fields[name]
        dtype = np.float32 if np.can_cast(field.dtype, np.float32) else np.float64
        noise = np.empty((stop - start, *field.shape), dtype)
        # A power of two, so that blocks line up with pages.
        page_rows = 1 << (max(PAGE_VALUES // field.size, 1).bit_length() - 1)
        for page in range(start // page_rows, -(-stop // page_rows)):
            stream = random_stream(self.seed, "noise", zlib.crc32(name.encode()), page)
            draw = stream.random if self.uniform else stream.standard_normal
            first = max(start, page * page_rows)
            # The draws of the page's earlier rows are thrown away.
            draw((first - page * page_rows) * field.size, dtype)
            part = noise[first - start : (page + 1) * page_rows - start]
            draw(dtype=dtype, out=part)
            self._scale_draws(part, self.scales[name])
        return noise

    def _scale_draws(self, draws: Array, scale: Array | None) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            if self.uniform:
                draws *= 2
                draws -= 1
            draws *= self.spread
            if self.mean:
                draws += self.mean
            if scale is not None:
                draws *= scale.astype(draws.dtype)

    def _add_where(self, values: Array, noise: Array, where: Array) -> tuple[Array, int]:
        """The new values, and how many stopped at the limits of their type. `where` picks rows or single values."""
        if where.all():
            return self._add(values, noise)
        result = values.copy()
        result[where], stopped = self._add(values[where], noise[where])
        return result, stopped

    def _add(self, values: Array, noise: Array) -> tuple[Array, int]:
        if values.dtype.kind != "f":
            moved, stopped = _saturating_sum(np.zeros_like(values) if self.replace else values, noise)
            if self.clip is None:
                return moved, stopped
            low, high = np.array(_integer_bounds(self.clip, Field.of(values)), values.dtype)
            reaches_limits = self.clip[0] < low - 1.0 or self.clip[1] > high + 1.0
            return np.asarray(np.clip(moved, low, high)), stopped if reaches_limits else 0
        with np.errstate(over="ignore", invalid="ignore"):
            if not self.replace:
                noise += values
            if self.clip is not None:
                np.clip(noise, *np.array(self.clip, noise.dtype), out=noise)
            result = noise.astype(values.dtype, copy=False)
        if (finite := np.isfinite(result)).all():
            return result, 0
        lost = ~finite & (np.isfinite(values) | self.replace)
        # Noise that overflows can also be NaN, as an infinite draw times a scale of 0 is.
        result[lost] = np.where(np.isnan(result[lost]), values[lost], np.nan_to_num(result[lost]))
        return result, int(np.count_nonzero(lost))


def _checked_clip(clip: Sequence[float]) -> tuple[float, float]:
    bounds = list(clip) if isinstance(clip, Iterable) else []
    if len(bounds) != 2 or not all(isinstance(bound, numbers.Real) for bound in bounds) or not bounds[0] <= bounds[1]:
        raise UsageError(f"--clip takes a low and then a high bound, not {clip!r}")
    return float(bounds[0]), float(bounds[1])


def _noised_fields(
    buffer: Buffer, wanted: list[str], clip: tuple[float, float] | None, reporter: Reporter, *, linked: bool
) -> list[str]:
    names = chosen_fields(buffer, wanted, "noised", reporter)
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
            low, high = _integer_bounds(clip, buffer.fields[name])
            if low > high:
                raise UsageError(f"{name} is {buffer.fields[name].dtype}, which has no value within --clip {clip}")
    return names


def _hit_rows(buffer: Buffer, rate: float, seed: int, reporter: Reporter) -> Bitmask:
    if members(CORRUPTED, buffer.fields) and buffer.fields.get(CORRUPTED) != FLAG:
        raise InputError(
            f"--rate marks rows in {CORRUPTED}, but in {buffer.path} that is not one flag a row; "
            f"drop it with replaycli set --drop {CORRUPTED}"
        )
    count = nearest_count(rate, len(buffer))
    if rate and not count:
        reporter.warn(f"--rate {rate:g} of the {counted(len(buffer), 'row')} of {buffer.path} hits none")
    return RandomKeys(seed, "noise rate").draw(count, Bitmask.all(len(buffer)))


def _spreads(buffer: Buffer, names: list[str], reporter: Reporter, *, linked: bool) -> dict[str, Array]:
    """Each dimension's standard deviation. A linked `next_` field has that of its partner."""
    measured = with_partners(names, buffer.fields) if linked else {name: name for name in names}
    spreads = {one: np.nan_to_num(known_stats(buffer, one, reporter).std) for one in {measured[name] for name in names}}
    return {name: spreads[measured[name]] for name in names}


def _chained_rows(buffer: Buffer, rows: range, reporter: Reporter) -> Bitmask:
    """For each of these rows, whether the row after starts from the state that it ends in."""
    with_next = range(rows.start, min(rows.stop + 1, len(buffer)))
    names = [*state_names(buffer.fields), "episode_ids", "episode_steps"]
    links = map(_chained_pairs, with_previous_row(blocks_in(buffer, with_next, names, reporter, "reading")))
    # The very last row has none after it.
    return Bitmask.of(chain(links, [np.zeros(int(bool(rows) and with_next == rows), bool)]))


def _chained_pairs(block: Block) -> Array:
    """The pairs of rows in which the first one's next state is the second one's state."""
    chained = next_step(block)
    # Where a timeout marks a goal and not a reset, the state carries over into the next episode.
    ends = np.flatnonzero(next_episode(block))
    chained[ends] = states_chain(block, ends)
    return chained


def _description(plan: NoisePlan) -> str:
    action = f"replacing {listed(plan.scales)} with noise" if plan.replace else f"adding noise to {listed(plan.scales)}"
    if plan.hit is None:
        return action
    neighbours = "" if plan.chained is None else ", and in the rows that lead to their states"
    rows = f"{plan.hit.count:,} of {counted(plan.rows, 'row')}"
    return f"{action} in {rows}{neighbours}; {CORRUPTED} marks those that change"


def _integer_bounds(clip: tuple[float, float], field: Field) -> tuple[int, int]:
    """The least and greatest value of an integer field within `clip`. If it has none, the first exceeds the second."""
    limits = np.iinfo(field.dtype)
    low, high = (min(max(bound, limits.min - 1), limits.max + 1) for bound in clip)
    return max(math.ceil(low), limits.min), min(math.floor(high), limits.max)


def _saturating_sum(values: Array, noise: Array) -> tuple[Array, int]:
    """The rounded sum, and how many of its values stopped at the type's limits."""
    limits, steps = np.iinfo(values.dtype), np.rint(noise)
    if values.dtype.itemsize < 8:
        steps += values
        beyond = np.count_nonzero(steps < limits.min) + np.count_nonzero(steps > limits.max)
        return np.asarray(np.clip(steps, limits.min, limits.max, out=steps).astype(values.dtype)), int(beyond)
    # No float holds every 64-bit integer, so each step is cut to the room that is left, which a uint64 always holds.
    size = np.minimum(np.abs(steps), np.nextafter(2.0**64, 0)).astype(np.uint64)
    size[np.abs(steps) >= 2.0**64] = np.iinfo(np.uint64).max
    bits = values.astype(np.uint64)
    taken = np.minimum(size, np.where(steps > 0, np.uint64(limits.max) - bits, bits + np.uint64(-limits.min)))
    moved = np.where(steps > 0, bits + taken, bits - taken)
    return np.asarray(moved, values.dtype), int(np.count_nonzero(taken < size))
