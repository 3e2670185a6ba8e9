"""The axes of a map: expressions, by default the first observation dimensions, or principal components."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Protocol

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.spelling import expression_for, indices_of, name_index
from replaycli.interrupts import raise_if_interrupted
from replaycli.labels import Labels
from replaycli.parts import shown_names
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, Field, members, telling_names
from replaycli.stats.accumulators import scan
from replaycli.stats.text import recoder, shared_table
from replaycli.store.buffer import Buffer, field_names

# Up to this many values in a row, the covariance is taken over all rows. Wider rows are sampled.
MOST_EXACT_WIDTH = 512
MOST_SAMPLED_ROWS = 1024
SAMPLE_BYTES = 1 << 25
PIECE_VALUES = 1 << 18
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Axes(Protocol):
    """Gives each row its coordinates, from the fields in `inputs`."""

    labels: list[str]
    tables: Sequence[Labels | None]
    """For each axis of text, the table whose codes are its coordinates."""
    inputs: list[str]

    def place(self, block: Block) -> list[Array]:
        """An (N,) float64 array for each axis."""

    @property
    def expressions(self) -> Sequence[Expression]:
        """Those that give the coordinates, if any do."""


class ExpressionAxes:
    """An axis for each expression, which gives one number or one text a row."""

    def __init__(self, texts: Sequence[str], fields: Mapping[str, Field]) -> None:
        self.labels = list(texts)
        self.expressions = [Expression.single(text, fields) for text in texts]
        self.inputs = [name for expression in self.expressions for name in expression.inputs]
        self.use_tables([expression.field.labels for expression in self.expressions])

    def use_tables(self, tables: Sequence[Labels | None]) -> None:
        """Place text by these tables, which hold the labels of its own."""
        self.tables = tables
        self._recoders = [recoder(own.field, table) for own, table in zip(self.expressions, tables, strict=True)]

    def place(self, block: Block) -> list[Array]:
        parts = zip(self.expressions, self._recoders, strict=True)
        return [recode(own.evaluate(block)).astype(np.float64, copy=False) for own, recode in parts]


def by_name(text: str, fields: Mapping[str, Field]) -> str:
    """`obs.speed` for `obs[0]`, where that dimension has a name. Any other expression stays as it was typed."""
    expression = Expression(text, fields)
    source = expression.source
    if source is None or expression.field.shape or not (names := shown_names(source, fields[source])):
        return text
    (place,) = expression.evaluate({source: np.arange(len(names)).reshape(1, *fields[source].shape)})
    return expression_for(source, fields) + name_index(names[int(place)])


def shared_name(text: str, buffers: Sequence[Buffer]) -> str:
    """`by_name`, if all the buffers agree on it."""
    names = {by_name(text, buffer.fields) for buffer in buffers}
    return names.pop() if len(names) == 1 else text


def dimension_labels(expression: Expression, field: Field) -> Iterator[tuple[int | str, str]]:
    """For each value of a result whose names `field` has: its name or else its place, and a label."""
    text = expression.text
    # obs["inlet temp"] needs no brackets around it, and obs*2 needs them before a name.
    outline = re.sub(r"`.*?`|'.*?'|\".*?\"", "", text)
    names = shown_names(expression.source or text, field)
    stem = f"({text})" if re.search(r"[-+*% ]" if names else " ", outline) else text
    places: Sequence[int | str] = names or range(field.size)
    for place, index in zip(places, map(name_index, names) if names else indices_of(field), strict=True):
        yield place, stem + index if index else text


def spelled_out(wanted: Sequence[str], buffer: Buffer) -> list[str]:
    """An expression for each field that these names and groups stand for. What is no name is taken for one already."""
    texts = []
    for text in wanted:
        try:
            texts += [expression_for(name, buffer.fields) for name in field_names(buffer, [text])]
        except UsageError:
            texts.append(text)
    return texts


def shared_axes(axes: Sequence[ExpressionAxes]) -> list[Axes]:
    """Several files' axes, once each text has the same place on all of them."""
    tables = [shared_table(alike) for alike in zip(*(own.expressions for own in axes), strict=True)]
    for own in axes:
        own.use_tables(tables)
    return list(axes)


def shared_field(name: str, alike: Sequence[Field], reporter: Reporter) -> Field:
    """The first of several files' fields, with names only if all have the same, in any order.

    Without them, dimensions are matched by their positions, which gets a warning where the names speak against it.
    """
    if len({frozenset(field.names or ()) for field in alike}) == 1:
        return alike[0]
    _warn_of_unlike_names(name, alike, reporter)
    return replace(alike[0], names=None)


def shared_fields(buffers: Sequence[Buffer], reporter: Reporter) -> dict[str, Field]:
    """The first buffer's fields, with a `shared_field` for each part of the observations."""
    fields = dict(buffers[0].fields)
    for name in members("observations", fields):
        fields[name] = shared_field(name, [own.fields[name] for own in buffers if name in own.fields], reporter)
    return fields


def _warn_of_unlike_names(name: str, alike: Sequence[Field], reporter: Reporter) -> None:
    if len(unlike := [f"({listed(names, 4)})" for names in dict.fromkeys(map(telling_names, alike)) if names]) > 1:
        reporter.warn(
            f"the dimensions of {name} are matched by position, though these files name them differently: "
            f"{listed(unlike, 3)}"
        )


def choose_axes(
    fields: Mapping[str, Field], x: str | None, y: str | None, reporter: Reporter
) -> tuple[str, str | None]:
    """The expressions for x and y, with the first two observation dimensions for those not given.

    y is None where the observations have no second dimension.
    """
    dimensions = observation_dimensions(fields)
    first, second = next(dimensions), next(dimensions, None)
    if x is None:
        x = second if second is not None and _same(y, first, fields) else first
    if y is None:
        y = first if second is not None and _same(x, second, fields) else second
    names = members("observations", fields)
    if y is None:
        reporter.note("the observations have one dimension, so the map is a strip; try --y episode_steps or an action")
    elif len(names) > 1 or len(fields[names[0]].shape) > 1:
        reporter.note(f"drawing {x} across and {y} up; --x and --y choose others")
    return x, y


def observation_dimensions(fields: Mapping[str, Field]) -> Iterator[str]:
    """An expression for each value in an observation: numbers, then text, and last images, whose pixels say little."""

    def rank(name: str) -> tuple[bool, bool]:
        return len(fields[name].shape) > 1, fields[name].labels is not None

    for name in sorted(members("observations", fields), key=rank):
        path = expression_for(name, fields)
        yield from (path + index for index in indices_of(fields[name]))


def _same(given: str | None, dimension: str, fields: Mapping[str, Field]) -> bool:
    """Whether a typed expression is this one of the first two dimensions, by its name or by its position."""
    unnamed = {name: replace(field, names=None) for name, field in fields.items()}
    positions = dict(islice(zip(observation_dimensions(fields), observation_dimensions(unnamed), strict=True), 2))
    return isinstance(given, str) and _bare(given) in (_bare(dimension), _bare(positions[dimension]))


def _bare(text: str) -> list[str]:
    """The words of an expression that only picks, so that `observations["speed"]` is like `obs.speed`."""
    return re.findall(r"""[^\s./\[\]'"]+""", text.strip().replace("observations", "obs", 1))


class Components:
    """Axes along which the observations vary most. `directions` has a unit column for each."""

    expressions = ()

    def __init__(self, names: list[str], mean: Array, directions: Array, shares: Array) -> None:
        self.inputs, self._mean = names, mean
        self.tables: Sequence[Labels | None] = [None] * len(shares)
        # A component's sign is arbitrary, so fix it: its largest weight is positive.
        largest = directions[abs(directions).argmax(axis=0), np.arange(len(shares))]
        self._directions = directions * np.where(largest < 0, -1, 1)
        self.labels = [f"PC {place} ({share:.0%} of variance)" for place, share in enumerate(shares, 1)]

    def place(self, block: Block) -> list[Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            parts = [self._directions.T @ (piece - self._mean).T for piece in _pieces(block, self.inputs)]
        return list(np.concatenate(parts, axis=1))


class Covariance:
    """An accumulator of the mean and the scatter matrix of the finite rows."""

    def __init__(self, names: list[str], width: int) -> None:
        self.inputs = names
        self.rows, self.mean, self.scatter = 0, np.zeros(width), np.zeros((width, width))

    def add(self, block: Block, first_row: int) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for piece in _pieces(block, self.inputs):
                if len(finite := _finite_rows(piece)):
                    mean = np.ones(len(finite)) @ finite / len(finite)
                    finite -= mean
                    self._combine(len(finite), mean, finite.T @ finite)

    def merge(self, other: Covariance) -> None:
        if other.rows:
            self._combine(other.rows, other.mean, other.scatter)

    def _combine(self, rows: int, mean: Array, scatter: Array) -> None:
        shift, share = mean - self.mean, rows / (self.rows + rows)
        self.scatter += scatter + np.outer(shift, shift * (self.rows * share))
        self.mean += shift * share
        self.rows += rows


def observation_shapes(buffer: Buffer) -> dict[str, tuple[tuple[int, ...], bool]]:
    """The shape of each part of the observations, and whether it is text."""
    parts = {name: buffer.fields[name] for name in members("observations", buffer.fields)}
    return {name: (field.shape, field.labels is not None) for name, field in parts.items()}


def principal_components(buffers: Sequence[Buffer], count: int, reporter: Reporter) -> Components:
    """The first `count` components of all the buffers' observations together, which are centred but not scaled."""
    shapes = observation_shapes(buffers[0])
    for buffer in buffers:
        if observation_shapes(buffer) != shapes:
            raise InputError(f"{buffers[0].path} and {buffer.path} have unlike observations, so they share no axes")
    names = [name for name, (_, is_text) in shapes.items() if not is_text]
    width = sum(buffers[0].fields[name].size for name in names)
    if width < count:
        besides = " besides text" * (len(names) < len(shapes))
        raise InputError(
            f"{buffers[0].path} has too few observation dimensions{besides} for --pca: {width}; leave it out"
        )
    if len(names) < len(shapes):
        reporter.note(f"the components leave out the text in {listed(name for name in shapes if name not in names)}")
    for name in names:
        _warn_of_unlike_names(name, [buffer.fields[name] for buffer in buffers], reporter)
    if width > MOST_EXACT_WIDTH:
        return _from_sample(buffers, names, count, reporter)
    whole = Covariance(names, width)
    for buffer in buffers:
        whole.merge(scan(buffer, Covariance(names, width), reporter, "finding the components"))
    return Components(names, whole.mean, *_leading_eigenvectors(whole.scatter, count, buffers))


def _from_sample(buffers: Sequence[Buffer], names: list[str], count: int, reporter: Reporter) -> Components:
    """With fewer rows than values in a row, the rows' products with each other are the smaller matrix to take apart."""
    sample = _sample(buffers, names, count)
    if len(sample) < count:
        raise InputError(f"{listed(buffer.path for buffer in buffers)}: too few finite observations for components")
    if len(sample) < (rows := sum(map(len, buffers))):
        reporter.note(f"the components come from {len(sample):,} of {rows:,} rows, spread evenly; all rows are counted")
    step = max(PIECE_VALUES // len(sample), 1)
    strips = [slice(start, start + step) for start in range(0, sample.shape[1], step)]
    with np.errstate(over="ignore", invalid="ignore"):
        mean, products = sample.mean(axis=0, dtype=np.float64), np.zeros((len(sample), len(sample)))
        for strip in strips:
            centred = sample[:, strip] - mean[strip]
            products += centred @ centred.T
    weights, shares = _leading_eigenvectors(products, count, buffers)
    directions = np.concatenate([(sample[:, strip] - mean[strip]).T @ weights for strip in strips])
    # A component without variance has no direction, only rounding errors.
    lengths = np.where(shares > 1e-12, np.linalg.norm(directions, axis=0), np.inf)
    return Components(names, mean, directions / lengths, shares)


def _sample(buffers: Sequence[Buffer], names: list[str], least: int) -> Array:
    """Finite rows from all over the buffers. A fixed stride could fall in step with the episodes, and this can't."""
    dtype = np.result_type(*(buffer.fields[name].dtype for buffer in buffers for name in names))
    width = sum(buffers[0].fields[name].size for name in names)
    starts = np.cumsum([0, *map(len, buffers)])
    size = min(MOST_SAMPLED_ROWS, max(SAMPLE_BYTES // (width * dtype.itemsize), least + 1), int(starts[-1]))
    strata = np.arange(size + 1) * starts[-1] // max(size, 1)
    wanted = strata[:-1] + (np.arange(size) * GOLDEN_RATIO % 1 * np.diff(strata)).astype(np.int64)
    sample, kept = np.empty((size, width), dtype), 0
    for row, owner in zip(wanted, np.searchsorted(starts, wanted, side="right") - 1, strict=True):
        raise_if_interrupted()
        own_row = int(row - starts[owner])
        block = buffers[owner].read(own_row, own_row + 1, fields=names)
        sample[kept] = np.concatenate([block[name].reshape(-1) for name in names])
        kept += bool(np.isfinite(sample[kept]).all())
    return sample[:kept]


def _leading_eigenvectors(matrix: Array, count: int, buffers: Sequence[Buffer]) -> tuple[Array, Array]:
    """The `count` eigenvectors with the largest eigenvalues, and those as shares of all."""
    if not np.isfinite(matrix).all():
        raise InputError(f"{listed(buffer.path for buffer in buffers)}: the observations are too large for components")
    variances, vectors = np.linalg.eigh(matrix)
    variances = np.maximum(variances[::-1], 0)
    return vectors[:, ::-1][:, :count], variances[:count] / (variances.sum() or 1)


def _pieces(block: Block, names: list[str]) -> Iterator[Array]:
    """The observations as fresh float64 matrices, a few rows at a time, since images grow eightfold."""
    parts = [block[name].reshape(len(block[name]), -1) for name in names]
    step = max(PIECE_VALUES // sum(part.shape[1] for part in parts), 1)
    for start in range(0, len(parts[0]), step):
        yield np.concatenate([part[start : start + step] for part in parts], axis=1, dtype=np.float64)


def _finite_rows(rows: Array) -> Array:
    finite = np.isfinite(rows)
    return rows if finite.all() else rows[finite.all(axis=1)]
