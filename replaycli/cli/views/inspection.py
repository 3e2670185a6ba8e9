"""What `replaycli inspect` shows: a screen for one dataset, or a table with a column for each of several."""

import textwrap
from collections.abc import Iterator
from typing import Any

from replaycli.cli.formatting import byte_size, number, printable, screen_width, share, table, wrapped_table
from replaycli.cli.views.history import history_commands
from replaycli.inputs.comparison import short_names
from replaycli.reporting import counted
from replaycli.schema import DEFAULT_PARTITION_RULE, members

STATISTICS = ("min", "max", "mean", "std")
EPISODE_LABELS = {"total_reward": "return", "total_cost": "cost", "length": "length"}
LABEL_WIDTH = 12


def inspection_lines(report: dict[str, Any]) -> list[str]:
    """The result of `replaycli.inspect`, laid out for the terminal's width."""
    width = screen_width()
    heading = f"{printable(report['file'])}: {counted(report['rows'], 'row')}, {byte_size(report['bytes'])}"
    sections = [_fields(report, width), _counts(report, width), _episodes(report, width), _history(report, width)]
    return [heading, *(line for section in sections if section for line in ("", *section))]


def _fields(report: dict[str, Any], width: int) -> list[str]:
    lines = [["field", "type", *STATISTICS]]
    for name, field in report["fields"].items():
        lines.append([printable(name), _kind([field]), *(number(field[statistic]) for statistic in STATISTICS)])
    return table(lines, text_columns=2, width=width)


def _counts(report: dict[str, Any], width: int) -> list[str]:
    rows, fields, partition = report["rows"], report["fields"], report["partition"]
    episodes = f"{report['complete_episodes']:,} complete, {counted(report['fragments'], 'fragment')}"
    if report["fragments"]:
        episodes += f" holding {_rows(report['fragment_rows'], rows)}"
    non_finite = [f"{field['non_finite']:,} in {name}" for name, field in fields.items() if field["non_finite"]]
    facts = {
        "non-finite": ", ".join(non_finite) or "none",
        "violations": f"{_rows(report['violations'], rows)} with costs > 0" if "costs" in fields else "no costs field",
        "partition": "none" if partition is None else _partition(partition, rows),
        "priorities": _priorities(report["effective_sample_size"], rows) if "priorities" in fields else "",
        "next state": f"unknown in {_rows(report['next_unknown'], rows)}" if report["next_unknown"] else "",
        "ends": f"{counted(report['terminals'], 'terminal')}, {counted(report['timeouts'], 'timeout')}",
        "episodes": episodes,
    }
    return [line for label, fact in facts.items() if fact for line in _labelled(label, fact, width)]


def _rows(part: int, whole: int) -> str:
    return counted(part, "row") + (f" ({share(part, whole)})" if part else "")


def _priorities(size: float | None, rows: int) -> str:
    if size is None:
        return "no effective sample size: some are negative, or none is positive"
    return f"an effective sample size of {_rows(round(size), rows)}"


def _partition(partition: dict[str, Any], rows: int) -> str:
    if partition["rows"] is None:
        return f"the rule {partition['rule']} does not fit the fields"
    if partition["rule"] == DEFAULT_PARTITION_RULE:
        return "the violations"
    reason = "marked by the partition field" if partition["rule"] == "partition" else f"with {partition['rule']}"
    return f"{_rows(partition['rows'], rows)} {reason}"


def _episodes(report: dict[str, Any], width: int) -> list[str]:
    if not report["complete_episodes"]:
        return []
    lines = [["complete episodes", *STATISTICS]]
    for name, summary in report["per_episode"].items():
        left_out = f" ({summary['non_finite']:,} not finite)" if summary["non_finite"] else ""
        lines.append([EPISODE_LABELS[name] + left_out, *(number(summary[statistic]) for statistic in STATISTICS)])
    return table(lines, text_columns=1, width=width)


def _history(report: dict[str, Any], width: int) -> list[str]:
    # Commands are left whole, however long, so that they can be pasted.
    commands = [f"  {line}" for line in history_commands(report["history"], report["file"])]
    return ["history", *commands] if commands else _labelled("history", "none recorded", width)


def _labelled(label: str, text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=label.ljust(LABEL_WIDTH),
        subsequent_indent=" " * LABEL_WIDTH,
        break_on_hyphens=False,
    )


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
