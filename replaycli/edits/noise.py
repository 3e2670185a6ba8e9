"""`replaycli.noise`: a copy of a dataset with noise on some fields."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from replaycli.arguments import (
    as_list,
    check_choice,
    checked_count,
    checked_number,
    checked_share,
    nearest_count,
)
from replaycli.edits.fields import chosen_fields, known_stats, warn_of_unknowns, with_partners
from replaycli.edits.noising.choices import ChoiceNoise, choices_of, mask_width
from replaycli.edits.noising.numbers import NumberNoise, integer_bounds
from replaycli.edits.noising.plan import CORRUPTED, NoisePlan, chained_rows
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.selection import Bitmask, RandomKeys, episodes_of_rows, rows_of_episodes, rows_where
from replaycli.edits.wholes import following_wholes
from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression, resolve_name
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import FLAG, Array, members, next_partners, root_of
from replaycli.seeds import resolve_seed
from replaycli.sources.names import PROPENSITY_STEMS, stem
from replaycli.store.buffer import Buffer
from replaycli.store.outdated import without_card_parts, without_scales
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage

MakePlan: TypeAlias = Callable[..., NoisePlan]
"""Takes what all noise shares."""

DISCRETE_MODES = ("another", "flip")
_PROBABILITY = re.compile(rf".*({'|'.join(PROPENSITY_STEMS)}|propensitie|probabilitie|logp|logpi)")


@operation
def noise(
    source: Sources,
    output: PathLike | None = None,
    *,
    std: float | Sequence[float] | None = None,
    uniform: float | Sequence[float] | None = None,
    mean: float = 0.0,
    fields: str | Iterable[str] | None = None,
    where: str | None = None,
    rate: float | None = None,
    by: str = "rows",
    relative: bool = False,
    linked: bool = False,
    mode: str = "add",
    clip: Sequence[float] | None = None,
    mask: str | None = None,
    choices: int | None = None,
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

    Either may have a size for each dimension. `fields` names what to noise: by default the observations alone. `linked`
    noises each field and its `next_` partner with one draw for each state. `relative` multiplies the noise by each
    dimension's standard deviation. `mode="replace"` overwrites the values, and `clip` is (low, high) for the result.
    `mode="another"` draws another discrete value, by default of the actions: among those that the field `mask` allows,
    or from 0 up to `choices`. `mode="flip"` turns flags over.
    Only rows that pass `where` are hit, and of those the share `rate`, which may count `by="episodes"`. With either, a
    `corrupted` field marks the rows that change.
    The output is by default `STEM.noise.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter, wanted = reporter or Reporter(), as_list(fields, "--field") or ["actions"] * (mode == "another")
    if not isinstance(mean, numbers.Real) or not math.isfinite(mean):
        raise UsageError(f"--mean takes a finite number, not {mean!r}")
    options: dict[str, Any] = {
        "std": None if std is None else _checked_sizes(std, "--std"),
        "uniform": None if uniform is None else _checked_sizes(uniform, "--uniform"),
        "mean": float(mean) or None,
        "field": wanted or None,
        "where": where,
        "rate": None if rate is None else checked_share(rate, "--rate", zero=True),
        "by": by != "rows" and by,
        "relative": relative,
        "linked": linked,
        "mode": mode != "add" and mode,
        "clip": None if clip is None else _checked_clip(clip),
        "mask": mask,
        "choices": None if choices is None else checked_count(choices, "--choices", least=2),
    }
    _check_together(options, mode, by)
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".noise.h5", storage, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler) as buffer:
        names = _noised_fields(buffer, wanted, mode, reporter, linked=linked)
        seed = resolve_seed(seed, reporter)
        hit = _hit_rows(buffer, where, options["rate"], by, seed, reporter)
        wholes = following_wholes(names, buffer.fields, "noised", reporter)
        plan = (_choice_noise if mode in DISCRETE_MODES else _number_noise)(buffer, names, options, reporter)(
            fields={**buffer.fields, **wholes, **({} if hit is None else {CORRUPTED: FLAG})},
            rows=len(buffer),
            seed=seed,
            names=names,
            hit=hit,
            chained=Bitmask.by_shard(buffer, chained_rows, reporter, margin=1) if linked else None,
            wholes=tuple(wholes),
        )
        reporter.note(_description(plan))
        metadata = metadata_with_step(buffer, "noise", options, seed=seed)
        # Noisy or corrupted values are still in the normalized units. Values that are all replaced are in none.
        if mode == "replace" and (hit is None or hit.count == len(buffer)):
            metadata = without_scales(metadata, [*with_partners(names, buffer.fields), *wholes], reporter.warn)
        if (np.any(std) or np.any(uniform) or mean or mode != "add" or clip is not None) and (hit is None or hit.count):
            _warn_of_probabilities(buffer, names, reporter)
            kept = plan.within_spaces(buffer) if isinstance(plan, ChoiceNoise) else []
            changed = [name for name in (*names, *wholes) if name not in kept]
            metadata = without_card_parts(metadata, changed, reporter)
        return save_edit(destination, buffer, plan, metadata, reporter)


def _checked_sizes(sizes: object, flag: str) -> float | list[float]:
    if not isinstance(sizes, Sequence | np.ndarray) or isinstance(sizes, str) or not np.size(sizes):
        return checked_number(sizes, flag)
    return [checked_number(size, flag) for size in np.atleast_1d(sizes)]


def _checked_clip(clip: Sequence[float]) -> tuple[float, float]:
    bounds = list(clip) if isinstance(clip, Iterable) else []
    if len(bounds) != 2 or not all(isinstance(bound, numbers.Real) for bound in bounds) or not bounds[0] <= bounds[1]:
        raise UsageError(f"--clip takes a low and then a high bound, not {clip!r}")
    return float(bounds[0]), float(bounds[1])


def _check_together(options: dict[str, Any], mode: str, by: str) -> None:
    check_choice(mode, "--mode", "add", "replace", *DISCRETE_MODES)
    check_choice(by, "--by", "rows", "episodes")
    given = {name for name, value in options.items() if value is not None and value is not False}
    if mode != "another" and (odd := given & {"mask", "choices"}):
        raise UsageError(f"--{min(odd)} goes with --mode another")
    if given >= {"mask", "choices"} or given >= {"mask", "linked"}:
        raise UsageError("--mask says what each row may take, so it can't go with --choices or --linked")
    if mode in DISCRETE_MODES and (odd := given & {"std", "uniform", "mean", "relative", "clip"}):
        raise UsageError(
            f"--mode {mode} has no size, so it can't go with --{min(odd)}; --rate says how many rows it hits"
        )
    if mode not in DISCRETE_MODES and len(given & {"std", "uniform"}) != 1:
        raise UsageError(
            "give either --std S for Gaussian noise, or --uniform W for noise within plus or minus W; for a discrete "
            "field, give --mode another or --mode flip"
        )
    if mode == "flip" and "field" not in given:
        raise UsageError("say which flag to flip, with --field")
    if "by" in given and "rate" not in given:
        raise UsageError("--by says what --rate is a share of, so it needs --rate")


def _noised_fields(buffer: Buffer, wanted: list[str], mode: str, reporter: Reporter, *, linked: bool) -> list[str]:
    names = chosen_fields(buffer, wanted, "noised", reporter, discrete=mode in DISCRETE_MODES)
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
    return names


def _hit_rows(
    buffer: Buffer, where: str | None, rate: float | None, by: str, seed: int, reporter: Reporter
) -> Bitmask | None:
    """None for all, unmarked."""
    if where is None and rate is None:
        return None
    if members(CORRUPTED, buffer.fields) and buffer.fields.get(CORRUPTED) != FLAG:
        raise InputError(
            f"{'--where' if rate is None else '--rate'} marks rows in {CORRUPTED}, but in {buffer.path} that is not "
            f"one flag a row; drop it with replaycli set --drop {CORRUPTED}"
        )
    rows = Bitmask.all(len(buffer))
    if where is not None:
        warn_of_unknowns(buffer, condition := Expression.condition(where, buffer.fields).reported(reporter), reporter)
        if not (rows := rows_where(buffer, condition, reporter)).count:
            reporter.warn(f"--where `{where}` matches no row of {buffer.path}")
    if rate is None or not rows.count:
        return rows
    among = rows if by == "rows" else episodes_of_rows(buffer, rows, reporter)
    count = nearest_count(rate, among.count)
    if rate and not count:
        reporter.warn(f"--rate {rate:g} of the {counted(among.count, by.removesuffix('s'))} of {buffer.path} hits none")
    drawn = RandomKeys(seed, "noise rate").draw(count, among)
    if by == "rows":
        return drawn
    reporter.note(f"hitting {count:,} of {counted(among.count, 'episode')}")
    return rows & rows_of_episodes(buffer, drawn, reporter)


def _number_noise(buffer: Buffer, names: list[str], options: dict[str, Any], reporter: Reporter) -> MakePlan:
    flag, clip = "std" if options["uniform"] is None else "uniform", options["clip"]
    spread = np.squeeze(options[flag])
    for name, field in ((name, buffer.fields[name]) for name in names):
        if spread.ndim and field.shape[-1:] != spread.shape:
            raise UsageError(
                f"--{flag} has {len(spread)} sizes, one for each place along the last axis, but {name} is {field}"
            )
        if clip is not None and field.dtype.kind != "f" and np.greater(*integer_bounds(clip, field)):
            raise UsageError(f"{name} is {field.dtype}, which has no value within --clip {clip}")
    scales = _spreads(buffer, names, reporter, linked=options["linked"]) if options["relative"] else {}
    size = {"scales": scales, "mean": options["mean"] or 0.0, "spread": spread, "uniform": flag == "uniform"}
    return partial(NumberNoise, **size, replace=options["mode"] == "replace", clip=clip)


def _choice_noise(buffer: Buffer, names: list[str], options: dict[str, Any], reporter: Reporter) -> MakePlan:
    flips, mask, count, choices = options["mode"] == "flip", options["mask"], options["choices"], {}
    if mask is not None:
        count = mask_width(buffer, names, mask := resolve_name(mask, buffer.fields))
    # Linked partners share their choices, or a state would get two values.
    bases = with_partners(names, buffer.fields) if options["linked"] else {name: name for name in names}
    found = {name: choices_of(buffer, name, count, reporter, flips=flips) for name in names}
    for name in names:
        family = [found[one] for one in names if bases[one] == bases[name]]
        choices[name] = [np.unique(np.concatenate(own)) for own in zip(*family, strict=True)]
    return partial(ChoiceNoise, choices=choices, mask=mask, flips=flips)


def _spreads(buffer: Buffer, names: list[str], reporter: Reporter, *, linked: bool) -> dict[str, Array]:
    """Each dimension's standard deviation. A linked `next_` field has that of its partner."""
    measured = with_partners(names, buffer.fields) if linked else {name: name for name in names}
    spreads = {one: np.nan_to_num(known_stats(buffer, one, reporter).std) for one in {measured[name] for name in names}}
    return {name: spreads[measured[name]] for name in names}


def _warn_of_probabilities(buffer: Buffer, names: list[str], reporter: Reporter) -> None:
    logged = [name for name in buffer.fields if name not in names and _PROBABILITY.fullmatch(stem(name))]
    if (logged := [name for name in logged if "observations" not in root_of(name)]) and members("actions", names):
        reporter.warn(
            f"{listed(logged)} stays as it was logged, and no longer gives the chance of the actions that change; "
            "importance weights from it will be wrong"
        )


def _description(plan: NoisePlan) -> str:
    if plan.hit is None:
        return plan.action
    neighbours = "" if plan.chained is None else ", and in the rows that lead to their states"
    rows = f"{plan.hit.count:,} of {counted(plan.rows, 'row')}"
    return f"{plan.action} in {rows}{neighbours}; {CORRUPTED} marks those that change"
