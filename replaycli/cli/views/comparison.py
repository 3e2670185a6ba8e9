"""The table that `replaycli inspect` shows for several files: a column for each."""

import textwrap
from collections.abc import Iterator
from typing import Any

from replaycli.cli.text import byte_size, printable
from replaycli.cli.views.inspection import EPISODE_LABELS
from replaycli.cli.views.tables import number, screen_width, share, wrapped_table
from replaycli.operations.comparing import short_names
from replaycli.schema import DEFAULT_PARTITION_RULE, members


def comparison_lines(result: dict[str, Any]) -> list[str]:
    """The result of `replaycli.inspect` for a list of files. Columns that don't fit go on below."""
    reports, width = result["files"], screen_width()
    columns = [dict(_facts(report)) for report in reports]
    labels = [label for label in columns[0] if any(column[label] is not None for column in columns)]
    lines = [["", *map(printable, short_names([report["file"] for report in reports]))]]
    lines += [[label, *(column[label] or "-" for column in columns)] for label in labels]
    notes = ["Returns, costs and lengths are of complete episodes."]
    if grid := result["coverage"]:
        axes = grid["axes"]
        over = f"the first {len(axes)} principal components" if axes[0].startswith("PC ") else ", ".join(axes)
        notes.append(
            f"Coverage is the share of the {grid['cells']:,} cells that any of these files visits, "
            f"on {'x'.join(map(str, grid['bins']))} shared bins of {printable(over)}."
        )
    return [*wrapped_table(lines, width=width), "", *textwrap.wrap(" ".join(notes), width)]


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each line's label and this file's cell, which is None where the line does not apply to it."""
    rows, fields, partition, coverage = (report[key] for key in ("rows", "fields", "partition", "coverage"))
    yield "rows", f"{rows:,}"
    yield "size", byte_size(report["bytes"])
    for root in ("observations", "actions"):
        yield root, _kind([fields[name] for name in members(root, fields)])
    yield "non-finite values", f"{sum(field['non_finite'] for field in fields.values()):,}"
    yield "complete episodes", f"{report['complete_episodes']:,}"
    for key in ("fragments", "terminals", "timeouts"):
        yield key, f"{report[key]:,}"
    for name, label in EPISODE_LABELS.items():
        summary = report["per_episode"].get(name, {"mean": None})
        known = summary["mean"] is not None
        yield f"{label} mean (std)", f"{number(summary['mean'])} ({number(summary['std'])})" if known else None
        yield f"{label} range", f"{number(summary['min'])} to {number(summary['max'])}" if known else None
    yield "violations", _part(report["violations"], rows) if "costs" in fields else None
    has_own_rule = partition and partition["rule"] != DEFAULT_PARTITION_RULE and partition["rows"] is not None
    yield "partition", _part(partition["rows"], rows) if has_own_rule else None
    size = report["effective_sample_size"]
    yield "priorities' ESS", None if size is None else _part(round(size), rows)
    yield "state cells visited", coverage and f"{coverage['cells']:,}"
    yield "by no other file", coverage and f"{coverage['alone']:,}"
    yield "state coverage", coverage and f"{coverage['share']:.1%}"


def _kind(parts: list[dict[str, Any]]) -> str:
    if len(parts) > 1:
        return f"{len(parts)} parts"
    return f"{parts[0]['dtype']} {'x'.join(map(str, parts[0]['shape']))}".rstrip()


def _part(part: int, whole: int) -> str:
    return f"{part:,}" + (f" ({share(part, whole)})" if part else "")
