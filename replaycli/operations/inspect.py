"""`replaycli.inspect`: what a buffer holds, from one pass over its rows, or how several compare."""

import json
from collections.abc import Sequence
from typing import Any

from replaycli.card import Card, normalized_return
from replaycli.errors import ExpressionError, InputError
from replaycli.inputs.comparison import open_all
from replaycli.inputs.opening import open_input
from replaycli.parallel.workers import workers
from replaycli.public import checks_arguments
from replaycli.reporting import Recorder, Reporter
from replaycli.stats.accumulators import scan
from replaycli.stats.overview import Overview
from replaycli.store.buffer import Buffer, partition_of
from replaycli.store.paths import ONE_SOURCE, OneSource, Sources, bytes_on_disk, dataset_name


@checks_arguments
def inspect(
    source: OneSource | Sequence[Sources],
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """The counts, statistics, card and history of a buffer, or of anything that `convert` reads.

    The result is what `replaycli inspect --json` prints: plain values, with None where a statistic has no value. A list
    of paths is compared: `files` has each one's result, and `coverage` the bins on which their states were counted.
    A glob, a folder or a list within the list is one dataset.
    `jobs` or `scheduler` shares a dataset's shards among Dask workers.
    """
    reporter = reporter or Reporter()
    # What is said of the workers is left out, so that the result is the same with and without them.
    recorder = Recorder(reporter)
    with workers(jobs, scheduler, reporter):
        return _inspect(source, recorder) | {"notes": recorder.notes, "warnings": recorder.warnings}


def _inspect(source: OneSource | Sequence[Sources], reporter: Reporter) -> dict[str, Any]:
    if isinstance(source, ONE_SOURCE):
        dataset: Sources = source
    elif len(source) == 1 and not isinstance(source[0], ONE_SOURCE):
        dataset = source[0]
    else:
        return _compare(source, reporter)
    with open_input(dataset, reporter) as buffer:
        return _report(dataset, buffer, reporter)


def _compare(sources: Sequence[Sources], reporter: Reporter) -> dict[str, Any]:
    from replaycli.stats.points import coverage

    with open_all(sources, reporter) as buffers:
        reports = [_report(own, buffer, reporter) for own, buffer in zip(sources, buffers, strict=True)]
        try:
            grid = coverage(buffers, reporter)
        except InputError as error:
            reporter.note(f"there is no state coverage: {error}")
            return {"files": [{**report, "coverage": None} for report in reports], "coverage": None}
    files = [{**report, "coverage": own} for report, own in zip(reports, grid.pop("files"), strict=True)]
    return {"files": files, "coverage": grid}


def _report(source: Sources, buffer: Buffer, reporter: Reporter) -> dict[str, Any]:
    try:
        partition = partition_of(buffer)
    except ExpressionError as error:
        # The rest of the report is what someone needs to mend the rule.
        reporter.warn(f"{buffer.path}: the stored partition rule does not fit the fields: {error}")
        partition = None
    found = scan(buffer, Overview(buffer.fields, partition), reporter, "reading").result()
    for name, field in found["fields"].items():
        if field.get("unlabelled"):
            reporter.warn(f"{buffer.path}: {name} has codes without a label, {field['unlabelled']:,} in all")
    rule = buffer.partition_rule
    return {
        "file": str(source if isinstance(source, str) else dataset_name(source)),
        "bytes": bytes_on_disk(source),
        **found,
        "partition": None if rule is None else {"rule": rule, "rows": found["partition"]},
        "normalized_return": _without_non_finite(_normalized(found["per_episode"].get("total_reward"), buffer.card)),
        "card": _without_non_finite(dict(buffer.card)),
        "history": _without_non_finite(buffer.metadata.history),
    }


def _normalized(returns: dict[str, Any] | None, card: Card) -> dict[str, Any] | None:
    """The statistics of the returns on the scale of the card's reference scores, if there are both."""
    if returns is None or returns["mean"] is None:
        return None
    low, high, mean = (normalized_return(card, returns[key]) for key in ("min", "max", "mean"))
    if low is None or high is None:
        return None
    std = returns["std"] and returns["std"] * 100 / abs(card["ref_max_score"] - card["ref_min_score"])
    return {"min": min(low, high), "max": max(low, high), "mean": mean, "std": std, "non_finite": returns["non_finite"]}


def _without_non_finite(value: object) -> Any:
    """A space's bounds, or a history that another program wrote, may hold NaN or infinity. Strict JSON can't."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
