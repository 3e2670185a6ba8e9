"""`replaycli.normalize`: fields with a mean of 0 and a standard deviation of 1 in each dimension."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.operations.arguments import as_list
from replaycli.operations.editing import Destination, Edited, Writing, joint_history, require_rows, save
from replaycli.operations.files import input_record, open_input
from replaycli.operations.measurements import measurements, with_partners
from replaycli.operations.surveys import known_stats
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import Field, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import history_step
from replaycli.store.opening import PathLike, Sources
from replaycli.transforms.scaling import Scale, Scaling

if TYPE_CHECKING:
    from typing_extensions import Unpack

STORED_UNDER = "normalization"


def normalize(
    source: Sources,
    output: PathLike | None = None,
    *,
    fields: str | Iterable[str] | None = None,
    stats_from: Sources | None = None,
    reporter: Reporter | None = None,
    **writing: Unpack[Writing],
) -> Edited:
    """Write (value - mean) / std for each dimension of `fields`: by default, observations and next observations.

    Both use the observations' statistics. These are the source's own, or those of `stats_from`; if that file was
    normalized, they are the ones that it was normalized with. They are stored as `normalization/FIELD/mean` and `std`
    in the metadata. The output is by default `STEM.normalize.h5`, and `force=True` replaces an existing one.
    """
    reporter, wanted = reporter or Reporter(), as_list(fields, "--field")
    destination = Destination.of(source, output, ".normalize.h5", writing)
    with ExitStack() as stack:
        buffer = stack.enter_context(open_input(source, reporter))
        require_rows(buffer)
        other = None if stats_from is None else stack.enter_context(open_input(stats_from, reporter))
        names = with_partners(measurements(buffer, wanted, "normalized", reporter), buffer.fields)
        if "priorities" in names:
            raise UsageError("priorities can't be normalized, since they must not be negative; use replaycli set")
        if "costs" in names:
            reporter.warn("normalizing costs changes which rows have costs > 0, and so count as violations")
        measured = {
            name: name.removeprefix("next_") if root_of(name) == "next_observations" else name for name in names
        }
        scales = {name: _scale(name, buffer, other, reporter) for name in dict.fromkeys(measured.values())}
        floats = {name: _as_floats(name, buffer.fields[name], reporter) for name in names}
        plan = Scaling({**buffer.fields, **floats}, len(buffer), {name: scales[measured[name]] for name in names})
        reporter.note(f"normalizing {listed(names)}; the statistics are stored under metadata/{STORED_UNDER}")

        values = dict(buffer.metadata.values)
        for name, scale in scales.items():
            # What is stored always leads from the raw values, which is what an environment gives.
            if (earlier := _stored_scale(buffer, name)) is not None:
                scale = Scale(earlier.mean + earlier.std * scale.mean, earlier.std * scale.std)
            values |= {f"{STORED_UNDER}/{name}/{part}": value for part, value in scale._asdict().items()}
        inputs = [buffer] if other is None else [buffer, other]
        options = {"field": wanted or None, "stats_from": None if other is None else input_record(other)[0]}
        step = history_step("normalize", options, map(input_record, inputs))
        history = buffer.metadata.history if other is None else joint_history(inputs)
        return save(
            destination,
            [(buffer, plan)],
            replace(buffer.metadata, history=history, values=values).after(step),
            reporter,
        )


def _scale(name: str, buffer: Buffer, other: Buffer | None, reporter: Reporter) -> Scale:
    if other is not None:
        require_rows(other)
        if name not in other.fields or other.fields[name].shape != buffer.fields[name].shape:
            raise InputError(
                f"--stats-from needs {name} of the shape {buffer.fields[name].shape}, as in {buffer.path}, "
                f"but in {other.path} it is {other.fields.get(name, 'missing')}"
            )
        if _stored_scale(buffer, name) is not None:
            raise InputError(f"{buffer.path}: {name} is normalized already; use --stats-from on the file it came from")
        if (stored := _stored_scale(other, name)) is not None:
            reporter.note(f"using the statistics that {name} of {other.path} was normalized with")
            return stored
    stats = known_stats(buffer if other is None else other, name, reporter)
    varies = stats.std > 0
    if constant := int(np.count_nonzero(~varies)):
        reporter.note(f"{name} is constant in {counted(constant, 'dimension')}, where it is shifted but not scaled")
    return Scale(np.nan_to_num(stats.mean), np.where(varies, stats.std, 1.0))


def _stored_scale(buffer: Buffer, name: str) -> Scale | None:
    parts = [buffer.metadata.values.get(f"{STORED_UNDER}/{name}/{part}") for part in Scale._fields]
    if any(part is None or np.shape(part) != buffer.fields[name].shape for part in parts):
        return None
    return Scale(*(np.asarray(part, np.float64) for part in parts))


def _as_floats(name: str, field: Field, reporter: Reporter) -> Field:
    if field.dtype.kind == "f":
        return field
    reporter.note(f"{name} goes from {field.dtype} to float32")
    return replace(field, dtype=np.dtype(np.float32))
