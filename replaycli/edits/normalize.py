"""`replaycli.normalize`: fields with a mean of 0 and a standard deviation of 1 in each dimension."""

import shlex
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from replaycli.arguments import as_list
from replaycli.edits.fields import chosen_fields, known_rows, known_stats, measured_shape, with_partners
from replaycli.edits.output import Destination, Edited, open_rows, require_rows, save_parts
from replaycli.edits.plan import Counts, Plan
from replaycli.edits.wholes import following_wholes, remade_whole
from replaycli.errors import InputError, UsageError
from replaycli.expressions.names import spelled
from replaycli.inputs.opening import open_input
from replaycli.inputs.outputs import input_record
from replaycli.moments import FieldStats
from replaycli.padding import ragged_fields, resized
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import Array, Block, Field, rows_with, telling_names
from replaycli.store.buffer import Buffer
from replaycli.store.fillers import EditFillers
from replaycli.store.joins import NORMALIZATION, joint_history
from replaycli.store.metadata import history_step
from replaycli.store.outdated import without_card_parts, without_scales
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage

OUTLIER_STDS = 10_000
"""No value is this many standard deviations from a mean that it is part of, short of 10**8 rows."""
ROUNDING_EPSILONS = 2
"""A standard deviation of up to this many of the dtype's epsilons, relative to the mean, is rounding."""


@operation
def normalize(
    source: Sources,
    output: PathLike | None = None,
    *,
    fields: str | Iterable[str] | None = None,
    stats_from: Sources | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Write (value - mean) / std for each dimension of `fields`: by default, observations and next observations.

    A field and its `next_` partner go together, and both use the field's statistics. These are the source's own, or
    those of `stats_from`; if that file was normalized, they are the ones that it was normalized with. They are stored
    as `normalization/FIELD/mean` and `std` in the metadata.
    The output is by default `STEM.normalize.h5`, and `force=True` replaces an existing one.
    """
    reporter, wanted = reporter or Reporter(), as_list(fields, "--field")
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".normalize.h5", storage, shard_size, force)
    with open_rows(source, reporter) as buffer, ExitStack() as stack:
        other = None if stats_from is None else stack.enter_context(open_input(stats_from, reporter))
        bases = with_partners(chosen_fields(buffer, wanted, "normalized", reporter), buffer.fields)
        if "priorities" in bases:
            raise UsageError("priorities can't be normalized, since they must not be negative; use replaycli set")
        scales = {name: _scale(name, buffer, other, reporter) for name in dict.fromkeys(bases.values())}
        stored = dict(buffer.fields)
        for name in bases:
            if stored[name].dtype.kind != "f":
                reporter.note(f"{name} goes from {stored[name].dtype} to float32")
                stored[name] = replace(stored[name], dtype=np.dtype(np.float32))
        wholes = following_wholes(bases, stored, "normalized", reporter)
        plan = NormalizePlan(stored | wholes, len(buffer), {name: scales[bases[name]] for name in bases}, tuple(wholes))
        reporter.note(f"normalizing {listed(bases)}; the statistics are stored under metadata/{NORMALIZATION}")

        values = dict(buffer.metadata.values)
        for name, scale in plan.scales.items():
            # What is stored always leads from the raw values, which is what an environment gives.
            if (earlier := _stored_scale(buffer, name)) is not None:
                scale = Scale(earlier.mean + earlier.std * scale.mean, earlier.std * scale.std)
            if name in scales or earlier is not None:
                values |= {f"{NORMALIZATION}/{name}/{part}": value for part, value in scale._asdict().items()}
        inputs = [buffer] if other is None else [buffer, other]
        options = {"field": wanted or None, "stats_from": None if other is None else input_record(other)[0]}
        step = history_step("normalize", options, map(input_record, inputs))
        history = buffer.metadata.history if other is None else joint_history(one.metadata.history for one in inputs)
        metadata = replace(buffer.metadata, history=history, values=values).after(step)
        metadata = without_card_parts(without_scales(metadata, wholes, reporter.warn), [*bases, *wholes], reporter)
        return save_parts(destination, [(buffer, plan)], metadata, reporter)


class Scale(NamedTuple):
    """A value becomes (value - mean) / std. Both have the shape of one row, with 1 along a ragged axis."""

    mean: Array
    std: Array


@dataclass(frozen=True)
class NormalizePlan(Plan):
    """Shifts and scales each dimension of some fields, in float64. Fillers stay as they are."""

    scales: Mapping[str, Scale]
    wholes: tuple[str, ...] = ()
    """The fields to make anew from their normalized parts."""

    @cached_property
    def _fillers(self) -> EditFillers:
        return EditFillers(self.fields)

    def rewrites(self, name: str) -> bool:
        return name in (*self.scales, *self.wholes)

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        result = dict(block)
        for name, (mean, std) in self.scales.items():
            values = block[name].astype(np.float64)
            with np.errstate(over="ignore", invalid="ignore"):
                values -= mean
                values /= std
                if (real := self._fillers.real(name, block)) is not None:
                    np.copyto(values, block[name], where=~real)
                result[name] = values.astype(self.fields[name].dtype, copy=False)
            if not -OUTLIER_STDS <= values.min() <= values.max() <= OUTLIER_STDS:
                finite = np.isfinite(block[name])
                _check_overflow(name, finite & ~np.isfinite(result[name]), values, result[name].dtype, first_row)
                far = rows_with(finite & (np.abs(values) > OUTLIER_STDS) & (std != 1))
                counts["far", name] += int(np.count_nonzero(far & known_rows(name, block, self.fields)))
        return result | {name: remade_whole(name, result, self.fields) for name in self.wholes}

    def report(self, counts: Counts, reporter: Reporter) -> None:
        for name in self.scales:
            if rows := counts["far", name]:
                reporter.warn(
                    f"{name} is more than {OUTLIER_STDS:,} standard deviations from the mean in "
                    f"{counted(rows, 'row')}; a dimension barely varies in the values that the statistics come from"
                )


def _scale(name: str, buffer: Buffer, other: Buffer | None, reporter: Reporter) -> Scale:
    """A field's statistics, measured in one pass over `other` or else `buffer`, unless `other` has stored some."""
    if other is not None:
        require_rows(other)
        if name not in other.fields or not _has_shape_for(name, buffer, other):
            raise InputError(
                f"--stats-from needs {name} of the shape {buffer.fields[name].shape}, as in {buffer.path}, "
                f"but in {other.path} it is {other.fields.get(name, 'missing')}"
            )
        _check_same_meaning(name, buffer, other)
        if _stored_scale(buffer, name) is not None:
            raise InputError(f"{buffer.path}: {name} is normalized already; use --stats-from on the file it came from")
        if (stored := _stored_scale(other, name)) is not None:
            reporter.note(f"using the statistics that {name} of {other.path} was normalized with")
            return stored
    measured = buffer if other is None else other
    stats = known_stats(measured, name, reporter)
    if not np.isfinite(stats.std[stats.count > 0]).all():
        raise InputError(
            f"{measured.path}: the spread of {name} overflows float64, with values from {np.nanmin(stats.min):g} to "
            f"{np.nanmax(stats.max):g}; divide or clip them first with replaycli set"
        )
    varies = stats.std > _rounding(stats, measured.fields[name])
    if constant := int(np.count_nonzero(~varies)):
        nearly = ", but for rounding," if (stats.std[~varies] > 0).any() else ""
        reporter.note(
            f"{name} is constant{nearly} in {counted(constant, 'dimension')}, where it is shifted but not scaled"
        )
    return Scale(np.nan_to_num(stats.mean), np.where(varies, stats.std, 1.0))


def _has_shape_for(name: str, buffer: Buffer, other: Buffer) -> bool:
    """Whether the statistics of `other` fit the field. Those of ragged values fit any width."""
    own, lengths = buffer.fields[name].shape, ragged_fields(other.fields).get(name)
    axis = None if lengths is None else len(other.fields[lengths].shape)
    own = own if axis is None or axis >= len(own) else resized(own, axis, 1)
    return own == measured_shape(name, other.fields)


def _check_same_meaning(name: str, buffer: Buffer, other: Buffer) -> None:
    own, theirs = buffer.fields[name], other.fields[name]
    if theirs.labels is not None:
        raise InputError(f"--stats-from needs numbers in {name}, but in {other.path} it is text")
    if (ours := telling_names(own)) and (names := telling_names(theirs)) and ours != names:
        raise InputError(
            f"--stats-from needs the dimensions of {name} as in {buffer.path}, {listed(ours)}, but in {other.path} "
            f"they are {listed(names)}; replaycli set can reorder them, or give them other --names"
        )


def _rounding(stats: FieldStats, field: Field) -> Array:
    """The spread that rounding alone could give each dimension. Integers are exact, but are measured in float64."""
    limits = np.finfo(field.dtype if field.dtype.kind == "f" else np.float64)
    step = np.maximum(float(limits.eps) * np.abs(stats.mean), float(limits.smallest_subnormal))
    return np.asarray(ROUNDING_EPSILONS * step)


def _stored_scale(buffer: Buffer, name: str) -> Scale | None:
    parts = [buffer.metadata.values.get(f"{NORMALIZATION}/{name}/{part}") for part in Scale._fields]
    shapes = (buffer.fields[name].shape, measured_shape(name, buffer.fields))
    if any(part is None or np.shape(part) not in shapes for part in parts):
        return None
    return Scale(*(np.asarray(part, np.float64) for part in parts))


def _check_overflow(name: str, lost: Array, exact: Array, dtype: np.dtype[np.generic], first_row: int) -> None:
    if not lost.any():
        return
    place = tuple(np.argwhere(lost)[0])
    widening = shlex.quote(f"{spelled(name)} = float{16 * dtype.itemsize}({spelled(name)})")
    raise InputError(
        f"{name} would be {exact[place]:g} in row {first_row + place[0]}, which its {dtype} can't hold"
        + (f"; widen it first with replaycli set FILE {widening}" if dtype.itemsize < 8 else "")
    )
