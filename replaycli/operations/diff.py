"""`replaycli.diff`: whether two datasets have the same rows, and if not, where they differ and by how much."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaycli.arguments import as_list, checked_number
from replaycli.errors import ExpressionError, UsageError
from replaycli.expressions.errors import type_of
from replaycli.inputs.opening import open_input
from replaycli.labels import Recoder, joined_labels, texts_of
from replaycli.public import checks_arguments
from replaycli.reporting import Recorder, Reporter, listed, with_progress
from replaycli.schema import FLAG, NUMBERING, Array, Block, Field, known_flags
from replaycli.store.buffer import Buffer, block_rows, field_names
from replaycli.store.paths import Sources


@checks_arguments
def diff(
    a: Sources,
    b: Sources,
    *,
    tolerance: float | None = None,
    relative_tolerance: float | None = None,
    fields: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Compare two datasets of any format, row by row. The result is what `replaycli diff --json` prints.

    Numbers are equal within `tolerance` plus `relative_tolerance` times the larger. With either, dtypes may differ too.
    NaN equals NaN, and text is compared by its labels. `fields` and `ignore` choose the fields. Metadata is left out.
    """
    reporter = Recorder(reporter or Reporter())
    given = {"--tolerance": tolerance, "--relative-tolerance": relative_tolerance}
    absolute, relative = (0.0 if value is None else checked_number(value, flag) for flag, value in given.items())
    exact = tolerance is None and relative_tolerance is None
    with open_input(a, reporter) as one, open_input(b, reporter) as other:
        buffers, rows = (one, other), min(len(one), len(other))
        # A flag that is absent is true in every row.
        implied = dict.fromkeys(known_flags({**one.fields, **other.fields}), FLAG)
        left, right = ({**own.fields, **{name: FLAG for name in implied if name not in own.fields}} for own in buffers)
        ignored = _named(buffers, as_list(ignore, "--ignore"))
        if not (names := [n for n in _named(buffers, as_list(fields, "--field")) or left | right if n not in ignored]):
            raise UsageError("--ignore leaves no field to compare")
        shared = [name for name in names if name in left and name in right]
        types = {name: _unlike(left[name], right[name], exact=exact) for name in shared}
        comparisons = {
            name: _Comparison(left[name], right[name], *((0, 0) if name in NUMBERING else (absolute, relative)))
            for name in shared
            if left[name].shape == right[name].shape and (left[name].labels is None) == (right[name].labels is None)
        }
        size = block_rows(own[name] for name in comparisons for own in (left, right))
        mine, theirs = (_blocks(own, list(comparisons), rows, size) for own in buffers)
        differing = 0
        for number, (block, partner) in enumerate(
            zip(with_progress(mine, reporter, "comparing", rows), theirs, strict=True)
        ):
            found = [own.add(block[name], partner[name], number * size) for name, own in comparisons.items()]
            differing += int(np.count_nonzero(np.logical_or.reduce(found)))
        values = {name: own.report() for name, own in comparisons.items() if own.rows}
        report: dict[str, Any] = {
            "only_in_a": [name for name in names if name not in right],
            "only_in_b": [name for name in names if name not in left],
            "types": {name: pair for name, pair in types.items() if pair},
            "values": values,
        }
        return {
            "equal": len(one) == len(other) and not any(report.values()),
            "files": [str(own.path) for own in buffers],
            "rows": [len(one), len(other)],
            **report,
            "differing_rows": differing,
            "first": _first(one, values),
            "notes": reporter.notes,
            "warnings": reporter.warnings,
        }


def _named(buffers: Iterable[Buffer], typed: list[str]) -> list[str]:
    """The fields of either buffer that some names stand for."""
    found: list[str] = []
    for name in typed:
        errors = []
        for buffer in buffers:
            try:
                found += field_names(buffer, [name])
            except ExpressionError as error:
                errors.append(error)
        if len(errors) > 1:
            raise errors[0]
    return list(dict.fromkeys(found))


def _unlike(left: Field, right: Field, *, exact: bool) -> list[str] | None:
    """The two types in words, if they differ in a way that counts."""
    is_text = left.labels is not None, right.labels is not None
    if left.shape != right.shape or is_text[0] != is_text[1] or (exact and left != right and not is_text[0]):
        return [type_of(left), type_of(right)]
    if left.names and right.names and left.names != right.names:
        return [f"named {listed(own, len(own))}" for own in (left.names, right.names)]
    return None


def _blocks(buffer: Buffer, names: list[str], rows: int, size: int) -> Iterator[Block]:
    for start in range(0, rows if names else 0, size):
        stop = min(start + size, rows)
        block = buffer.read(start, stop, fields=[name for name in names if name in buffer.fields])
        yield block | {name: np.ones(stop - start, bool) for name in names if name not in block}


def _first(buffer: Buffer, values: dict[str, Any]) -> dict[str, Any] | None:
    if not values:
        return None
    name = min(values, key=lambda name: values[name]["first"]["row"])
    place = values[name]["first"]
    row = buffer.read(place["row"], place["row"] + 1, fields=["episode_ids", "episode_steps"])
    return {"field": name, **place, "episode": int(row["episode_ids"][0]), "step": int(row["episode_steps"][0])}


class _Comparison:
    """Of one field that has the same shape in both: how many `rows` differ, the first place, and the worst."""

    def __init__(self, left: Field, right: Field, absolute: float, relative: float) -> None:
        self._types, self._absolute, self._relative = (left, right), absolute, relative
        tables = [own.labels for own in self._types if own.labels is not None]
        self._recoder = Recoder(tables, joined_labels(tables)) if tables else None
        self.rows, self._worst = 0, -1.0
        self._places: dict[str, Any] = {"first": None, "largest": None}

    def add(self, left: Array, right: Array, first_row: int) -> Array:
        """(N,) flags for the rows that differ."""
        if self._recoder is None:
            # float64 would round a large integer that is compared with a float.
            is_mixed = (left.dtype.kind == "f") != (right.dtype.kind == "f")
            places = np.flatnonzero((left.astype(np.longdouble) if is_mixed else left) != right)
            sizes, differs = self._differences(left.take(places), right.take(places))
            places, sizes = places[differs], sizes[differs]
        else:
            one, other = self._recoder.recoded(left, 0), self._recoder.recoded(right, 1)
            places = np.flatnonzero((one != other) | ((one < 0) & (left != right)))
            sizes = np.full(len(places), np.nan)
        rows = np.zeros(len(left), bool)
        rows[places // self._types[0].size] = True
        if len(places) and not self.rows:
            self._places["first"] = self._described(left, right, int(places[0]), sizes[0], first_row)
        if (finite := np.where(np.isfinite(sizes), sizes, -1)).max(initial=-1) > self._worst:
            self._worst = finite.max()
            self._places["largest"] = self._described(left, right, int(places[finite.argmax()]), self._worst, first_row)
        self.rows += int(np.count_nonzero(rows))
        return rows

    def report(self) -> dict[str, Any]:
        return {"rows": self.rows, **self._places}

    def _differences(self, left: Array, right: Array) -> tuple[Array, Array]:
        """For values that are not equal: how far apart they are, and whether that counts."""
        one, other = left.astype(np.longdouble), right.astype(np.longdouble)
        with np.errstate(all="ignore"):
            sizes = np.abs(one - other).astype(np.float64)
            if left.dtype.kind in "iu" and right.dtype.kind in "iu":
                # Where the longest float is float64, large integers that are close would be equal.
                apart = left.astype(np.uint64) - right.astype(np.uint64)
                sizes = np.where(sizes < 2.0**62, np.abs(apart.view(np.int64)), sizes)
            # No tolerance makes a flag another.
            room = self._absolute + self._relative * np.maximum(np.abs(one), np.abs(other))
            close = np.isfinite(sizes) & (sizes <= room) & (bool not in (left.dtype, right.dtype))
        return sizes, ~close & ~(np.isnan(one) & np.isnan(other))

    def _described(self, left: Array, right: Array, place: int, size: float, first_row: int) -> dict[str, Any]:
        row, *index = map(int, np.unravel_index(place, left.shape))
        values = [rows.take([place]) for rows in (left, right)]
        if left.dtype.kind == right.dtype.kind == "f":
            # In unlike types, two numbers that differ could have the same digits.
            values = [one.astype(np.result_type(left, right)) for one in values]
        a, b = map(_plain, values, self._types)
        difference = float(size) if math.isfinite(size) else None
        return {"row": first_row + row, "index": index, "a": a, "b": b, "difference": difference}


def _plain(value: Array, field: Field) -> object:
    """For JSON, which has no NaN or infinity. A short float gets only the digits that it has."""
    if field.labels is not None:
        return texts_of(value, field.labels)[0]
    if value.dtype.kind != "f":
        return value.item()
    return float(str(value[0])) if np.isfinite(value[0]) else str(value[0])
