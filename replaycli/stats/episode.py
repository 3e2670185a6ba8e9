"""Reads one episode for those who show it: each dimension over time, how it ended, and its cameras' frames."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from replaycli.episodes.table import TOTALS, EpisodeScanner
from replaycli.expressions import Expression
from replaycli.expressions.spelling import expression_for
from replaycli.interrupts import raise_if_interrupted
from replaycli.padding import ragged_fields
from replaycli.parts import is_parts
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import (
    FIXED_DTYPES,
    STANDARD_NAMES,
    Array,
    Block,
    has_placeholders,
    is_next,
    known_flags,
    root_of,
    rows_with,
)
from replaycli.stats.axes import by_name, dimension_labels, spelled_out
from replaycli.stats.cameras import Camera, as_bytes, cameras_of, picture_fields, value_scale
from replaycli.store.buffer import Buffer, block_rows, episode_rows
from replaycli.store.derived import Derived, measured
from replaycli.store.fillers import EditFillers, Fillers
from replaycli.store.sharding.tasks import blocks_in

__all__ = ["Camera", "Contents", "Episode", "Trace", "Values", "contents_of", "fewer_cameras", "fewer_traces"]

BOOKKEEPING = (*FIXED_DTYPES, "serial", "source_ids")


@dataclass(frozen=True)
class Trace:
    """One number or text in each row: the value at the flat `place` in an expression's result."""

    expression: Expression
    place: int
    label: str
    """Such as `obs.speed`, `act[1]` or `rewards`."""

    @property
    def field(self) -> str | None:
        """The field that it is picked from; None if it is computed."""
        return self.expression.source

    @property
    def labels(self) -> tuple[str, ...] | None:
        """For text: that of each code."""
        return self.expression.field.labels


class Contents(NamedTuple):
    traces: list[Trace]
    cameras: list[Camera]


class Values(NamedTuple):
    """N consecutive rows of T traces."""

    steps: Array
    """(N,) int64. There is a gap wherever one is not the last plus 1."""
    values: Array
    """(N, T) float64, with codes for text, and NaN where `missing`. Any other NaN is in the data."""
    missing: Array
    """(N, T) flags for padding, absent agents, placeholders, empty text, and NaN in an extra field."""
    violations: Array
    """(N,) flags for `costs > 0`."""


def contents_of(buffer: Buffer, reporter: Reporter, wanted: Sequence[str] | None = None) -> Contents:
    """What there is to show of `wanted` fields, groups and expressions, with a note for each guess.

    By default that is every field but next values, the flags and numbers of episodes, and the marks of fillers.
    """
    fields, pictures = buffer.fields, picture_fields(buffer)
    if wanted:
        texts = dict.fromkeys(spelled_out(wanted, buffer), fields)
    else:
        hidden = {*BOOKKEEPING, *known_flags(fields), *ragged_fields(fields).values()}
        shown = (name for name in fields if name not in hidden and not is_next(name))
        # An expression keeps the fields that it may name, and a log may have thousands.
        texts = {expression_for(name, fields): {name: fields[name]} for name in shown}
    named = {expression_for(name, fields): name for name in pictures}
    expressions = [Expression(text, scope).reported(reporter) for text, scope in texts.items() if text not in named]
    measured(buffer, expressions, reporter)
    traces = [
        Trace(own, place, label if own.field.shape else by_name(label, texts[own.text]))
        for own in expressions
        for place, (_, label) in enumerate(dimension_labels(own, own.field))
    ]
    return Contents(traces, cameras_of(buffer, reporter, [named[text] for text in texts if text in named]))


def fewer_traces(traces: list[Trace], most: int, reporter: Reporter) -> list[Trace]:
    """The fields take turns to add a dimension, so that a long observation leaves room for actions and rewards."""
    kept = set(sorted(traces, key=lambda trace: trace.place)[:most])
    if dropped := [trace for trace in traces if trace not in kept]:
        counts, firsts = Counter(trace.expression for trace in dropped), {own.expression: own for own in dropped[::-1]}
        spans = (firsts[own].label + f" and the {count - 1:,} after it" * (count > 1) for own, count in counts.items())
        first = dropped[0]
        example = f"{first.expression.text}[{first.place}:]" if len(first.expression.field.shape) == 1 else first.label
        reporter.note(
            f"drawing {most} of {counted(len(traces), 'dimension')}, without {listed(spans)}; choose others with "
            f"--field, as in --field '{example}'"
        )
    return [trace for trace in traces if trace in kept]


def fewer_cameras(cameras: list[Camera], most: int, reporter: Reporter) -> list[Camera]:
    if rest := cameras[most:]:
        reporter.note(f"left out {listed(own.label for own in rest)}; --field chooses cameras")
    return cameras[:most]


class Episode:
    """The buffer's `number`th episode or fragment, as `Buffer.episode` counts. The buffer must stay open.

    `rows` are its rows in the buffer. `totals` has `total_reward` and `total_cost`, where there are such fields.
    `ending` is `terminal`, `timeout`, or `cut off` if its last row is neither. Giving `rows` saves a pass over the ids.
    """

    def __init__(
        self, buffer: Buffer, number: int, reporter: Reporter | None = None, rows: range | None = None
    ) -> None:
        self._buffer, self.reporter = buffer, reporter or Reporter()
        self._scales: dict[Camera, tuple[float, float]] = {}
        self._fillers, self._part_fillers = Fillers(buffer.fields), EditFillers(buffer.fields)
        self.number, self.rows = episode_rows(buffer, number) if rows is None else (number, rows)
        scanner = EpisodeScanner(buffer.fields, TOTALS)
        *_, line = scanner.pieces(self._blocks(scanner.inputs))
        self.id, self.complete = int(line["id"][0]), bool(line["complete"][0])
        self.totals = {name: float(line[name][0]) for name in TOTALS if name in line}
        timed_out = buffer.read(self.rows[-1], self.rows.stop, fields=["timeouts"])["timeouts"][0]
        self.ending: Literal["terminal", "timeout", "cut off"] = (
            "terminal" if line["terminated"][0] else "timeout" if timed_out else "cut off"
        )

    def __len__(self) -> int:
        return len(self.rows)

    def blocks(self, traces: Sequence[Trace]) -> Iterator[Values]:
        """The traces in order, a few megabytes at a time. Only their own fields are read."""
        fields, expressions = self._buffer.fields, list(dict.fromkeys(trace.expression for trace in traces))
        marks = [name for own in expressions for name in self._fillers_of(own.source).inputs(own.source)]
        names = ["episode_steps", *(name for name in ("costs", "next_known") if name in fields), *marks]
        names += [name for own in expressions for name in own.inputs]
        derived = Derived.of(self._buffer, expressions, self.rows)
        size = block_rows([*(fields[name] for name in set(names) if name in fields), *(e.field for e in expressions)])
        for start in self.rows[::size]:
            raise_if_interrupted()
            block = derived.read(start, min(start + size, self.rows.stop), names)
            steps = block["episode_steps"].astype(np.int64)
            results = {own: self._evaluated(own, block, len(steps)) for own in expressions}
            values, missing = np.empty((len(steps), len(traces))), np.empty((len(steps), len(traces)), bool)
            for column, trace in enumerate(traces):
                values[:, column], missing[:, column] = (part[:, trace.place] for part in results[trace.expression])
            values[missing] = np.nan
            yield Values(steps, values, missing, block["costs"] > 0 if "costs" in block else np.zeros(len(steps), bool))

    def read(self, traces: Sequence[Trace]) -> Values:
        """All of `blocks` at once."""
        return Values(*map(np.concatenate, zip(*self.blocks(traces), strict=True)))

    def frames(self, camera: Camera, places: Sequence[int] | Array) -> Array:
        """(N, *camera.shape) uint8, for these rows of the episode, counted from 0. An absent agent's are black.

        The first call finds the scale of all the episode's frames, which takes a pass unless they are usual bytes.
        """
        if camera not in self._scales:
            blocks = (camera.pixels(block[camera.field]) for block in self._blocks([camera.field]))
            self._scales[camera] = value_scale(camera, blocks, self.reporter)
        return as_bytes(camera.pixels(self._gathered([camera.field], places)[camera.field]), self._scales[camera])

    def frame_rows(self, cameras: Sequence[Camera]) -> int:
        """How many rows of these cameras to ask for at a time, to stream them."""
        return block_rows(self._buffer.fields[camera.field] for camera in cameras)

    def has_frames(self, camera: Camera, places: Sequence[int] | Array) -> Array:
        """(N,) flags, which are false where `frames` gives a filler."""
        marks = self._fillers.inputs(camera.field)
        real = self._fillers.real(camera.field, self._gathered([camera.field, *marks], places)) if marks else None
        return np.ones(len(places), bool) if real is None else rows_with(camera.pixels(real))

    def _gathered(self, names: list[str], places: Sequence[int] | Array) -> Block:
        """By plain reads, since mapped pages would count towards the process's memory."""
        runs = np.split(np.asarray(places, np.int64) + self.rows.start, np.flatnonzero(np.diff(places) != 1) + 1)
        blocks = [self._buffer.read(int(run[0]), int(run[-1]) + 1, fields=names) for run in runs]
        return (
            blocks[0] if len(blocks) == 1 else {name: np.concatenate([own[name] for own in blocks]) for name in names}
        )

    def _blocks(self, names: Sequence[str]) -> Iterator[Block]:
        return blocks_in(self._buffer, self.rows, names, Reporter(), "")

    def _fillers_of(self, name: str | None) -> Fillers:
        """Statistics count an absent agent's reward as 0, and a picture should not."""
        return self._part_fillers if name and is_parts(name) else self._fillers

    def _evaluated(self, expression: Expression, block: Block, rows: int) -> tuple[Array, Array]:
        """(N, size) values, and flags for those that are missing."""
        values, source = expression.evaluate(block, rows).reshape(rows, -1), expression.source
        real = self._fillers_of(source).real_results(expression, block)
        missing = np.zeros(values.shape, bool) if real is None else ~real.reshape(rows, -1)
        if (labels := expression.field.labels) is not None:
            missing |= ~np.isin(values, [code for code, text in enumerate(labels) if text])
        if source and has_placeholders(source, self._buffer.fields):
            missing |= ~block["next_known"][:, None]
        if source and root_of(source) not in STANDARD_NAMES and not is_parts(source):
            missing |= values != values
        return values, missing
