"""The passes over a dataset that an edit makes to build its plan. Each reads only the fields that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from replaycli.edits.bitmask import Bitmask
from replaycli.edits.fields import filler_rows, known_rows
from replaycli.episodes.succession import episode_starts
from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.moments import FieldStats, Moments
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block, known_flag, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.sharding.tasks import blocks_in, over_shards


def scan(buffer: Buffer, names: Iterable[str], reporter: Reporter) -> Iterator[Block]:
    """These fields in blocks, with progress."""
    return blocks_in(buffer, range(len(buffer)), names, reporter, "reading")


def rows_where(buffer: Buffer, condition: Expression, reporter: Reporter) -> Bitmask:
    """The rows that meet a condition. Workers may share the shards."""
    return Bitmask.concatenate(over_shards(buffer, partial(_rows_where, condition), reporter, "reading"))


def _rows_where(condition: Expression, buffer: Buffer, rows: range, reporter: Reporter) -> Bitmask:
    return Bitmask.of(map(condition.evaluate, blocks_in(buffer, rows, condition.inputs, reporter, "reading")))


def episode_numbers(buffer: Buffer, reporter: Reporter) -> Iterator[Array]:
    """For each block, the (N,) number of the episode or fragment that each row is in, counting from 0."""
    number, last_id = -1, None
    for block in scan(buffer, ["episode_ids"], reporter):
        ids = block["episode_ids"]
        numbers = np.cumsum(episode_starts(ids, last_id), dtype=np.int64) + number
        number, last_id = numbers[-1], ids[-1]
        yield numbers


def count_episodes(buffer: Buffer, reporter: Reporter) -> int:
    """How many episodes and fragments there are."""
    return max((int(numbers[-1]) + 1 for numbers in episode_numbers(buffer, reporter)), default=0)


def rows_of_episodes(buffer: Buffer, episodes: Bitmask, reporter: Reporter) -> Bitmask:
    """A mask of rows from a mask of episodes."""
    return Bitmask.of(
        episodes.unpack(numbers[0], numbers[-1] + 1)[numbers - numbers[0]]
        for numbers in episode_numbers(buffer, reporter)
    )


def episodes_of_rows(buffer: Buffer, rows: Bitmask, reporter: Reporter) -> Bitmask:
    """A mask of the episodes that hold any of these rows."""
    found, start = np.zeros(count_episodes(buffer, reporter), bool), 0
    for numbers in episode_numbers(buffer, reporter):
        found[numbers[rows.unpack(start, start + len(numbers))]] = True
        start += len(numbers)
    return Bitmask.of([found])


def known_stats(buffer: Buffer, name: str, reporter: Reporter) -> FieldStats:
    """A field's statistics, without its placeholders and fillers."""
    flag, moments = known_flag(name, buffer.fields), Moments(buffer.fields[name])
    for block in scan(buffer, [name] if flag is None else [name, flag], reporter):
        moments.add(block[name] if flag is None else block[name][known_rows(name, block, buffer.fields)])
    return moments.result()


def count_placeholders(buffer: Buffer, reporter: Reporter) -> int:
    """How many rows have an unknown next observation."""
    if "next_known" not in buffer.fields:
        return 0
    return sum(int(np.count_nonzero(~block["next_known"])) for block in scan(buffer, ["next_known"], reporter))


def warn_of_placeholders(buffer: Buffer, expression: Expression, reporter: Reporter) -> None:
    """Warn if an expression takes placeholders for next observations, or an integer's fillers for zeros."""
    _warn_of_fillers(buffer, expression, reporter)
    roots = {root_of(name) for name in expression.inputs}
    if "next_observations" in roots and "next_known" not in roots and (rows := count_placeholders(buffer, reporter)):
        reporter.warn(
            f"`{expression.text}` reads next observations, which are placeholders in {counted(rows, 'row')} of "
            f"{buffer.path}; use next_known in it to say what holds there"
        )


def _warn_of_fillers(buffer: Buffer, expression: Expression, reporter: Reporter) -> None:
    """An absent flag is commonly meant as false, and a condition that a filler fails is false as it is for NaN."""
    for name in expression.inputs:
        flag = known_flag(name, buffer.fields) if name in buffer.fields else None
        if flag is None or flag in ("next_known", *expression.inputs) or buffer.fields[name].dtype.kind not in "iu":
            continue
        rows = 0
        for block in scan(buffer, [flag, *(one for one in expression.inputs if one in buffer.fields)], reporter):
            fillers = filler_rows(block[name], block[flag])
            # An earlier assignment may have made or changed one of its inputs.
            with suppress(ExpressionError):
                fillers &= Expression.condition(expression.text, buffer.fields).evaluate(block)
            rows += int(np.count_nonzero(fillers))
        if rows:
            reporter.warn(
                f"`{expression.text}` reads {name} as 0 in {counted(rows, 'row')} of {buffer.path} where it is absent; "
                f"use {flag} in it to say what holds there"
            )
