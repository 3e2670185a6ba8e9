"""`replaycli.inspect`: what a buffer holds, from one pass over its rows, or how several compare."""

import json
from collections.abc import Sequence
from typing import Any

from replaycli.card import Card, normalized_return
from replaycli.errors import ExpressionError, InputError
from replaycli.expressions import Expression
from replaycli.images import has_images
from replaycli.inputs.comparison import Comparison, Series, datasets_to_compare, open_all
from replaycli.parallel.workers import workers
from replaycli.public import checks_arguments
from replaycli.reporting import Recorder, Reporter
from replaycli.stats.overview import Overview
from replaycli.store.buffer import Buffer, partition_of
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.frames.savings import estimate_saving
from replaycli.store.paths import ONE_SOURCE, OneSource, Sources, bytes_on_disk, dataset_name


@checks_arguments
def inspect(
    source: OneSource | Sequence[Sources],
    *,
    by: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """The counts, statistics, card and history of a buffer, or of anything that `convert` reads.

    The result is what `replaycli inspect --json` prints: plain values, with None where a statistic has no value. A list
    of paths is compared: `files` has each one's result, and `coverage` the bins on which their states were counted.
    A glob, a folder or a list within the list is one dataset. `by` is a field or an expression, whose values are
    compared as files are, under `groups`.
    `jobs` or `scheduler` shares a dataset's shards among Dask workers.
    """
    reporter = reporter or Reporter()
    # What is said of the workers is left out, so that the result is the same with and without them.
    recorder = Recorder(reporter)
    with workers(jobs, scheduler, reporter):
        return _inspect(source, by, recorder) | {"notes": recorder.notes, "warnings": recorder.warnings}


def _inspect(source: OneSource | Sequence[Sources], by: str | None, reporter: Reporter) -> dict[str, Any]:
    sources = datasets_to_compare(source)
    is_one = isinstance(source, ONE_SOURCE) or (len(sources) == 1 and not isinstance(sources[0], ONE_SOURCE))
    with open_all(sources, reporter) as buffers:
        compared = Comparison(sources, buffers, reporter, by)
        compared.note_cut_episodes()
        reports = summaries(compared, reporter)
        if is_one and by is None:
            return reports[0]
        grid = _coverage(compared, reporter)
    parts = grid.pop("files") if grid else [None] * len(reports)
    reports = [{**report, "coverage": own} for report, own in zip(reports, parts, strict=True)]
    return ({"files": reports} if by is None else {"by": by, "groups": reports}) | {"coverage": grid}


def summaries(compared: Comparison, reporter: Reporter) -> list[dict[str, Any]]:
    """What `inspect` gives for each series, from one pass over each dataset."""
    overviews = compared.scan(lambda buffer: Overview(buffer.fields, _partition(buffer, reporter)))
    return [_report(series, own.result(), reporter) for series, own in zip(compared.series, overviews, strict=True)]


def _coverage(compared: Comparison, reporter: Reporter) -> dict[str, Any] | None:
    from replaycli.stats.points import coverage

    try:
        return coverage(compared.buffers, [dataset.grouping for dataset in compared.datasets], reporter)
    except InputError as error:
        reporter.note(f"there is no state coverage: {error}")
        return None


def _partition(buffer: Buffer, reporter: Reporter) -> Expression | None:
    try:
        return partition_of(buffer)
    except ExpressionError as error:
        # The rest of the report is what someone needs to mend the rule.
        reporter.warn(f"{buffer.path}: the stored partition rule does not fit the fields: {error}")
        return None


def _report(series: Series, found: dict[str, Any], reporter: Reporter) -> dict[str, Any]:
    for name, field in found["fields"].items():
        if field.get("unlabelled"):
            reporter.warn(f"{series}: {name} has codes without a label, {field['unlabelled']:,} in all")
    source, buffer, group = series.dataset.source, series.dataset.buffer, series.group
    rule, size = buffer.partition_rule, bytes_on_disk(source)
    # Another tool's file has another size than its conversion.
    is_whole = group is None and has_images(buffer.fields) and is_replaycli_file(buffer.shards[0])
    saving = estimate_saving(buffer, size) if is_whole else None
    if saving:
        reporter.note(f"{series}: {saving}")
    return {
        "file": str(source if isinstance(source, str) else dataset_name(source)),
        **({} if group is None else {"group": group.name, "value": group.value}),
        "bytes": size,
        "compression": buffer.compression,
        "store_once": buffer.store_once,
        "bytes_stored_once": saving and saving.stored_once,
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
