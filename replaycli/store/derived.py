"""Works out the calls that look beyond one row, such as `to_go(rewards)`, for any range of rows in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from replaycli.episodes.running import running
from replaycli.episodes.succession import ended, episode_starts, next_step, same_episode, with_previous_row
from replaycli.expressions import Expression
from replaycli.expressions.across import EARLIER, EVERY, FUNCTIONS, LATER
from replaycli.expressions.expression import Call
from replaycli.expressions.terms import INT, without_overflow
from replaycli.interrupts import raise_if_interrupted
from replaycli.moments import Moments
from replaycli.quantiles import quantile
from replaycli.reporting import Reporter, counted, listed, with_progress
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.fillers import Fillers

Read: TypeAlias = Callable[[int, int, list[str]], Block]
"""Gives these fields of the rows from a start up to a stop."""
JOINS: dict[str, Callable[..., Array]] = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


class Derived:
    """Reads some whole episodes' fields, and beside them the calls among some expressions' `inputs`.

    It is quickest when the rows are read in order. Calls over the whole dataset must first be `measured`.
    """

    def __init__(self, read: Read, rows: range, expressions: Sequence[Expression]) -> None:
        self._read, self.rows, self.expressions = read, rows, expressions
        self._calls = {name: call for expression in expressions for name, call in expression.calls.items()}
        self._outermost = [name for expression in expressions for name in expression.inputs if name in self._calls]
        self._runs: dict[str, _Run] = {}

    @classmethod
    def of(cls, buffer: Buffer, expressions: Sequence[Expression], rows: range | None = None) -> Derived:
        def read(start: int, stop: int, names: list[str]) -> Block:
            return buffer.read(start, stop, fields=names)

        return cls(read, range(len(buffer)) if rows is None else rows, expressions)

    def read(self, start: int, stop: int, names: Iterable[str]) -> Block:
        calls = {name: self._calls.get(name) for name in names}
        block = self._read(start, stop, plain) if (plain := [name for name in calls if not calls[name]]) else {}
        return block | {name: self._values(name, call, start, stop) for name, call in calls.items() if call}

    def beside(self, block: Block, first_row: int) -> Block:
        """A block that holds `terminals` and the expressions' fields, with their calls."""
        return block | self.read(first_row, first_row + len(block["terminals"]), self._outermost)

    def evaluate(self, expression: Expression, start: int, stop: int) -> Array:
        """An expression's values in these rows, whose inputs may be far wider than they are."""
        # A block with its neighbours stays in one piece, which `set` can keep for the next call.
        edges = [*range(start, stop, 2 * block_rows(expression.types.values())), stop]
        pieces = [
            expression.evaluate(self.read(low, high, expression.inputs), high - low) for low, high in pairwise(edges)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([expression.field.empty(0), *pieces])

    def measure(self, reporter: Reporter) -> None:
        """Take the passes for the dataset's statistics, which the expressions then keep, also when they are pickled."""
        for name, call in self._calls.items():
            if call.direction == EVERY and call.kind not in FUNCTIONS:
                with np.errstate(all="ignore"):
                    call.statistics[name] = _statistic(call, partial(self._scan, call.operand, reporter))

    def _scan(self, expression: Expression, reporter: Reporter) -> Iterator[Array]:
        """Its values in blocks. Where it only picks from a field, NaN stands for that field's fillers."""
        size, fillers = block_rows([expression.field, *expression.types.values()]), Fillers(expression.fields)
        marks = fillers.inputs(expression.source)
        with reporter.progress("reading", len(self.rows)) as advance:
            for start in self.rows[::size]:
                raise_if_interrupted()
                stop = min(start + size, self.rows.stop)
                block = self.read(start, stop, [*expression.inputs, *marks])
                values, real = expression.evaluate(block, stop - start), fillers.real_results(expression, block)
                yield values if real is None else np.where(real, values, np.nan)
                advance(stop - start)

    def _values(self, name: str, call: Call, start: int, stop: int) -> Array:
        if call.kind in FUNCTIONS:
            return self.evaluate(call.operand, start, stop)
        if call.direction == EVERY:
            return np.broadcast_to(call.statistics[name], (stop - start, *call.operand.field.shape))
        if call.kind == "neighbour":
            return self._neighbours(call, start, stop)
        if call.kind == "link":
            return self.links(start, stop, call.direction)
        if name not in self._runs:
            self._runs[name] = _Run(call, self)
        with np.errstate(all="ignore"), call.operand.explaining():
            return self._runs[name].values(start, stop)

    def links(self, start: int, stop: int, direction: int) -> Array:
        """For each of these rows, whether its episode has the row before it, or for `LATER`, the one after it."""
        low, high = max(start - 1, self.rows.start), min(stop + 1, self.rows.stop)
        links: Array = np.append(~episode_starts(self._read(low, high, ["episode_ids"])["episode_ids"]), False)
        return links[start - low + (direction == LATER) :][: stop - start]

    def _neighbours(self, call: Call, start: int, stop: int) -> Array:
        """A row that has none stands for its own."""
        low, high = max(start - 1, self.rows.start), min(stop + 1, self.rows.stop)
        places: Array = np.arange(start - low, stop - low) - call.direction * self.links(start, stop, call.direction)
        return np.take(self.evaluate(call.operand, low, high), places, 0)


class _Run:
    """A step that runs along each episode, a page of rows at a time. Between pages it carries one row.

    Pages lie on a grid over the whole dataset, so floats round alike however the rows are read or sharded.
    """

    def __init__(self, call: Call, source: Derived) -> None:
        self._call, self._source, self._size = call, source, block_rows([call.operand.field] * 4)
        self._along_rows = (-1, *(1 for _ in call.operand.field.shape))
        self._carried: dict[int, Array] = {}
        self._page = lru_cache(4)(self._run_within)

    def values(self, start: int, stop: int) -> Array:
        direction, pieces = self._call.direction, [self._call.operand.field.empty(0)]
        for number in range(start // self._size, -(-stop // self._size)):
            rows, values, reach = self._page(number)
            if reach:
                joined = self._join(self._carry(number - direction), values[:reach], np.arange(1, reach + 1))
                values = np.concatenate([joined, values[reach:]])
            pieces.append(values[::direction][max(start - rows.start, 0) : stop - rows.start])
            self._carried.pop(number - 2, None)
        return np.concatenate(pieces)

    def _run_within(self, number: int) -> tuple[range, Array, int]:
        """A page's rows; their values from it alone, in the order of running; and how many go on from its neighbour."""
        raise_if_interrupted()
        start, stop, direction = number * self._size, (number + 1) * self._size, self._call.direction
        rows = range(max(start, self._source.rows.start), min(stop, self._source.rows.stop))
        values = self._source.evaluate(self._call.operand, rows.start, rows.stop)[::direction]
        links = self._source.links(rows.start, rows.stop, direction)[::direction]
        reach = len(links) if links.all() else int(links.argmin())
        if self._call.kind == "edge":
            return rows, values.take(np.maximum.accumulate(np.where(links, 0, np.arange(len(rows)))), 0), reach
        if lacking := (rows.start - start if direction == EARLIER else stop - rows.stop):
            values = np.concatenate([np.zeros((lacking, *values.shape[1:]), values.dtype), values])
            links = np.concatenate([np.zeros(lacking, bool), links])
        return rows, running(values, links.reshape(self._along_rows), self._join)[lacking:], reach

    def _carry(self, number: int) -> Array:
        """The value that runs out of a page, for which its episode is followed as far as it reaches."""
        direction, crossed = self._call.direction, []
        while number not in self._carried:
            rows, values, reach = self._page(number)
            if reach < len(rows):
                self._carried[number] = values[-1:].copy()
            else:
                crossed.append((values[-1:].copy(), reach))
                number -= direction
        for last, span in reversed(crossed):
            self._carried[number + direction] = self._join(self._carried[number], last, span)
            number += direction
        return self._carried[number]

    @cached_property
    def _discounts(self) -> Array:
        return np.reshape(self._call.parameter ** np.arange(self._size + 1.0), self._along_rows)

    def _join(self, far: Array, near: Array, span: Array | int) -> Array:
        if self._call.kind == "edge":
            return np.broadcast_to(far, near.shape)
        if self._call.kind == "sum" and near.dtype == INT:
            return np.asarray(without_overflow(np.add)(far, near))
        return JOINS[self._call.kind](far if self._call.parameter == 1 else far * self._discounts[span], near)


def _statistic(call: Call, blocks: Callable[[], Iterator[Array]]) -> Array:
    """Of each dimension's finite values."""
    field = call.field
    if call.kind == "quantile":
        return quantile(lambda: (rows.astype(field.dtype) for rows in blocks()), field, call.parameter).astype(
            field.dtype
        )
    if field.dtype.kind != "f":
        # Moments would round large integers.
        pick = np.fmin if call.kind == "min" else np.fmax
        return np.asarray(np.nan_to_num(pick.reduce([*map(pick.reduce, blocks())] or field.empty(1))), field.dtype)
    moments = Moments(field)
    for rows in blocks():
        moments.add(rows)
    return np.asarray(getattr(moments.result(), call.kind), field.dtype)


def measured(buffer: Buffer, expressions: Iterable[Expression], reporter: Reporter) -> list[Expression]:
    """Those of the expressions that have calls, ready for a `Derived` over any of the buffer's shards."""
    found = [expression for expression in expressions if expression.calls]
    for expression in found:
        Derived.of(buffer, [expression]).measure(reporter)
    return found


def calls_among(names: Iterable[str], buffer: Buffer, reporter: Reporter) -> list[Expression]:
    """`measured`, for those who know only their expressions' `inputs`."""
    texts = [name for name in dict.fromkeys(names) if name not in buffer.fields]
    return measured(buffer, (Expression(text, buffer.fields) for text in texts), reporter)


def warn_of_fragments(buffer: Buffer, expression: Expression, reporter: Reporter, subject: str | None = None) -> None:
    """Warn if an expression, which may stand for a `subject`, runs along episodes that lack rows which it needs."""
    if not (directions := {call.direction for call in expression.calls.values()} - {EVERY}):
        return
    names = ["episode_ids", "episode_steps", "terminals", "timeouts"]
    first, last = buffer.read(0, 1, fields=names), buffer.read(-1, fields=names)
    counts = np.array([0, np.count_nonzero(first["episode_steps"]), np.count_nonzero(~ended(last))])
    for block in with_previous_row(with_progress(buffer.blocks(names), reporter, "reading", len(buffer))):
        apart = ~same_episode(block)
        faults = ~apart & ~next_step(block), apart & (block["episode_steps"][1:] > 0), apart & ~ended(block)[:-1]
        counts += list(map(np.count_nonzero, faults))
    gaps, starts, ends = (counts * [1, EARLIER in directions, LATER in directions]).tolist()
    lacks = [counted(gaps, "gap")] * bool(gaps)
    lacks += [f"{counted(n, 'episode')} with no {edge}" for n, edge in ((starts, "start"), (ends, "end")) if n]
    if lacks:
        subject = subject or f"`{expression.text}`"
        reporter.warn(
            f"{subject} goes by the rows that are there, and {buffer.path} has {listed(lacks)}, where the true result "
            "can't be known; replaycli filter --episodes-where True keeps the complete episodes"
        )
