"""`replaycli.inspect`: what a buffer holds, from one pass over its rows."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.episode_table import EpisodeScanner
from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.operations.files import open_input
from replaycli.reporting import Reporter, tracked
from replaycli.schema import DEFAULT_PARTITION_RULE
from replaycli.stats.episode_summary import EpisodeSummary
from replaycli.stats.field_summary import FieldSummary
from replaycli.store.buffer import Buffer
from replaycli.store.opening import PathLike

COUNTED_ROWS = {
    "terminals": ("terminals", "terminals"),
    "timeouts": ("timeouts", "timeouts"),
    "violations": ("costs", DEFAULT_PARTITION_RULE),
    "next_unknown": ("next_known", "not next_known"),
}
"""Each count's field, without which it is 0, and the condition that its rows meet."""


def inspect(path: PathLike, *, reporter: Reporter | None = None) -> dict[str, Any]:
    """The counts, statistics and history of a buffer, or of anything that `convert` reads.

    The result is what `replaycli inspect --json` prints: plain values, with None where a statistic has no value.
    """
    reporter = reporter or Reporter()
    with open_input(path, reporter) as buffer:
        return {
            "file": str(path),
            "bytes": _bytes_on_disk(Path(path)),
            **_scan(buffer, reporter),
            "history": _without_non_finite(buffer.metadata.history),
        }


def _scan(buffer: Buffer, reporter: Reporter) -> dict[str, Any]:
    fields = {name: FieldSummary(field) for name, field in buffer.fields.items()}
    scanner = EpisodeScanner(buffer.fields)
    episodes = EpisodeSummary(scanner.columns)
    conditions = _conditions(buffer, reporter)
    rows, counts = 0, dict.fromkeys([*COUNTED_ROWS, *conditions], 0)
    for block in tracked(buffer.blocks(), reporter, "reading", len(buffer)):
        rows += len(block["terminals"])
        episodes.add(scanner.add(block))
        for name, summary in fields.items():
            summary.add(block[name])
        for name, condition in conditions.items():
            counts[name] += int(np.count_nonzero(condition.evaluate(block)))
    episodes.add(scanner.finish())
    partition = {"rule": buffer.partition_rule, "rows": counts.pop("partition", None)}
    return {
        "rows": rows,
        **counts,
        "partition": None if buffer.partition_rule is None else partition,
        **episodes.result(),
        "fields": {
            name: {"dtype": field.dtype.name, "shape": list(field.shape), **fields[name].result()}
            for name, field in buffer.fields.items()
        },
    }


def _conditions(buffer: Buffer, reporter: Reporter) -> dict[str, Expression]:
    conditions = {
        name: Expression.condition(text, buffer.fields)
        for name, (field, text) in COUNTED_ROWS.items()
        if field in buffer.fields
    }
    if buffer.partition_rule is not None:
        try:
            conditions["partition"] = Expression.condition(buffer.partition_rule, buffer.fields)
        except ExpressionError as error:
            # The rest of the report is what someone needs to mend the rule.
            reporter.warn(f"{buffer.path}: the stored partition rule does not fit the fields: {error}")
    return conditions


def _bytes_on_disk(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def _without_non_finite(value: object) -> Any:
    """A history that another program wrote may hold NaN or infinity, which strict JSON can't."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
