"""What `replaycli inspect` shows: a screen for one dataset, or a table with a column for each of several."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from replaycli.card_text import card_entries
from replaycli.cli.formatting import GAP, filled, number, screen_width, share, table, wrapped_table
from replaycli.cli.views.history import history_commands
from replaycli.display import printable, short_labels, shortened, width_of
from replaycli.episodes.table import TOTALS
from replaycli.expressions.spelling import indices_of
from replaycli.inputs.comparison import series_names, short_names
from replaycli.parts import PARTS, is_parts, shown_names
from replaycli.reporting import byte_size, counted, listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Field, members, next_partners
from replaycli.stats.overview import type_text

STATISTICS = ("min", "max", "mean", "std")
EPISODE_LABELS = {
    "total_reward": "return",
    "normalized_return": "normalized return",
    "total_cost": "cost",
    "length": "length",
}
PARTS_OF_TOTALS = {total: PARTS[whole] for total, whole in TOTALS.items()}
LABEL_WIDTH = 12
MOST_LABEL_WIDTH = 24
MOST_TEXT_WIDTH = 40
MOST_DIMENSIONS = 32
COMMONEST = 5

Summary: TypeAlias = dict[str, Any]
"""The statistics of a field, or of one of its dimensions."""


def inspection_lines(report: dict[str, Any]) -> list[str]:
    """The result of `replaycli.inspect`, laid out for the terminal's width."""
    width = screen_width()
    heading = f"{printable(report['file'])}: {counted(report['rows'], 'row')}, {byte_size(report['bytes'])}"
    heading += ", frames stored once" * report["store_once"] + ", as JPEG" * (report["compression"] == "jpeg")
    sections = [section(report, width) for section in (_card, _fields, _texts, _counts, _episodes, _history)]
    return [heading, *(line for section in sections if section for line in ("", *section))]


def _card(report: dict[str, Any], width: int) -> list[str]:
    entries = card_entries(report["card"])
    indent = _indent_for(entries)
    return [line for key, text in entries.items() for line in _labelled(key, text, width, indent)]


def _fields(report: dict[str, Any], width: int) -> list[str]:
    lines, names = [["field", "type", *STATISTICS]], _names_to_show(report)
    for name, field in report["fields"].items():
        lines.append([printable(name), type_text(field), *_cells(field)])
        lines += [[label, "", *_cells(own)] for label, own in _dimensions(field, names.get(name, ()))]
    return table(lines, text_columns=2, width=width)


def _cells(summary: Summary) -> list[str]:
    return [number(summary[statistic]) if summary else "" for statistic in STATISTICS]


def _dimensions(summary: Summary, names: Sequence[str]) -> Iterator[tuple[str, Summary]]:
    """The indented name and the statistics of each of the first dimensions, and a line without any for the rest."""
    if lists := summary.get("per_dimension"):
        for place, name in enumerate(names[:MOST_DIMENSIONS]):
            yield _indented(name), {key: values[place] for key, values in lists.items()}
        if len(names) > MOST_DIMENSIONS:
            yield f"{GAP}and {len(names) - MOST_DIMENSIONS:,} more in --json", {}


def _indented(name: str) -> str:
    return GAP + shortened(printable(name), MOST_TEXT_WIDTH)


def _names_to_show(report: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The dimensions' names, if any, of each field but the `next_` ones, which would say it all again."""
    fields = {
        name: Field(np.dtype(own["dtype"]), tuple(own["shape"]), names=tuple(own.get("names", ())))
        for name, own in report["fields"].items()
    }
    repeats = next_partners(fields).values()
    # Parts have a line each, even without names.
    return {
        name: shown_names(name, field) or (tuple(indices_of(field)) if is_parts(name) and field.shape else ())
        for name, field in fields.items()
        if name not in repeats
    }


def _texts(report: dict[str, Any], width: int) -> list[str]:
    """For each field of text, its number of labels, and the commonest with their shares."""
    texts = {name: own for name, own in _names_to_show(report).items() if "labels" in report["fields"][name]}
    lines, indent = [], _indent_for(map(printable, texts))
    for name, dimensions in texts.items():
        field = report["fields"][name]
        values = report["rows"] * math.prod(field["shape"]) - field.get("fillers", 0)
        commonest = field["commonest"][:COMMONEST]
        shown = short_labels([f'"{printable(own["label"])}"' for own in commonest], MOST_TEXT_WIDTH)
        parts = [f"{text} {share(own['count'], values)}" for text, own in zip(shown, commonest, strict=True)]
        if field["distinct"] > len(parts):
            parts.append(f"and {field['distinct'] - len(parts):,} more")
        count = counted(field["distinct"], "label") + f" in {printable(listed(dimensions))}" * bool(dimensions)
        phrases = [count + ":" * bool(parts), *(f"{part}," for part in parts[:-1]), *parts[-1:]]
        lines += filled(printable(name), phrases, width, indent)
    return lines


def _counts(report: dict[str, Any], width: int) -> list[str]:
    rows, fields, partition = report["rows"], report["fields"], report["partition"]
    episodes = f"{report['complete_episodes']:,} complete, {counted(report['fragments'], 'fragment')}"
    if report["fragments"]:
        episodes += f" holding {_rows(report['fragment_rows'], rows)}"
    non_finite = [f"{field['non_finite']:,} in {name}" for name, field in fields.items() if field["non_finite"]]
    fillers = [f"{field['fillers']:,} in {name}" for name, field in fields.items() if field.get("fillers")]
    by_part = [f"{name} {_part(count, rows)}" for name, count in _part_violations(report)]
    facts = {
        "non-finite": ", ".join(non_finite) or "none",
        "fillers": f"zeros that are left out above: {', '.join(fillers)}" if fillers else "",
        "violations": f"{_rows(report['violations'], rows)} with costs > 0" if "costs" in fields else "no costs field",
        f"{GAP}by part": listed(by_part, MOST_DIMENSIONS),
        "partition": "none" if partition is None else _partition(partition, rows),
        "priorities": _priorities(report["effective_sample_size"], rows) if "priorities" in fields else "",
        "next state": f"unknown in {_rows(report['next_unknown'], rows)}" if report["next_unknown"] else "",
        "ends": f"{counted(report['terminals'], 'terminal')}, {counted(report['timeouts'], 'timeout')}",
        "episodes": episodes,
    }
    return [line for label, fact in facts.items() if fact for line in _labelled(label, fact, width)]


def _part_violations(report: dict[str, Any]) -> list[tuple[str, int]]:
    """The name of each part of the costs, and the rows in which it is above 0."""
    counts = report["part_violations"]
    return list(zip(_names_to_show(report)[PARTS["costs"]], counts, strict=True)) if counts else []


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
    for name, whole in _episode_statistics(report).items():
        for label, summary in [(EPISODE_LABELS[name], whole), *_parts_of(name, report)]:
            left_out = f" ({summary['non_finite']:,} not finite)" if summary.get("non_finite") else ""
            lines.append([label + left_out, *_cells(summary)])
    return table(lines, text_columns=1, width=width)


def _episode_statistics(report: dict[str, Any]) -> dict[str, Any]:
    found = report["per_episode"] | {"normalized_return": report["normalized_return"]}
    return {name: found[name] for name in EPISODE_LABELS if found.get(name)}


def _parts_of(total: str, report: dict[str, Any]) -> Iterator[tuple[str, Summary]]:
    """As `_dimensions`, for the parts of a statistic of episodes. Most have none."""
    parts = PARTS_OF_TOTALS.get(total, "")
    return _dimensions(report["per_episode"].get(f"total_{parts}", {}), _names_to_show(report).get(parts, ()))


def _history(report: dict[str, Any], width: int) -> list[str]:
    # Commands are left whole, however long, so that they can be pasted.
    commands = [f"  {line}" for line in history_commands(report["history"], report["file"])]
    return ["history", *commands] if commands else _labelled("history", "none recorded", width)


def _indent_for(labels: Iterable[str]) -> int:
    return max([LABEL_WIDTH, *(size + len(GAP) for size in map(width_of, labels) if size <= MOST_LABEL_WIDTH)])


def _labelled(label: str, text: str, width: int, indent: int = LABEL_WIDTH) -> list[str]:
    return filled(label, printable(text).split(" "), width, indent)


def comparison_lines(result: dict[str, Any]) -> list[str]:
    """The result of `replaycli.inspect` for a list of files, or with `by`. Columns that don't fit go on below."""
    by, width = result.get("by"), screen_width()
    reports, noun = (result["files"], "file") if by is None else (result["groups"], "group")
    columns, parts = [dict(_facts(report, noun)) for report in reports], list(map(_facts_of_parts, reports))
    files = short_names([report["file"] for report in reports])
    names = list(map(printable, series_names(files, [report.get("group") for report in reports])))
    lines = [["", *names] if by is None else [printable(by), *short_labels(names, MOST_TEXT_WIDTH)]]
    for label in columns[0]:
        lines += _side_by_side([{label: column[label]} for column in columns])
        lines += _side_by_side([own.get(label, {}) for own in parts])
    notes = ["Returns, costs and lengths are of complete episodes."]
    if grid := result["coverage"]:
        axes = grid["axes"]
        over = f"the first {len(axes)} principal components" if axes[0].startswith("PC ") else ", ".join(axes)
        notes.append(
            f"Coverage is the share of the {grid['cells']:,} cells that any of these {noun}s visits, "
            f"on {'x'.join(map(str, grid['bins']))} shared bins of {printable(over)}."
        )
    return [*wrapped_table(lines, width=width), "", *textwrap.wrap(" ".join(notes), width)]


def _side_by_side(columns: Sequence[Mapping[str, str | None]]) -> list[list[str]]:
    """A line for each label under which some column has a cell."""
    labels = dict.fromkeys(label for column in columns for label, cell in column.items() if cell is not None)
    return [[label, *(column.get(label) or "-" for column in columns)] for label in labels]


def _facts_of_parts(report: dict[str, Any]) -> dict[str, dict[str, str | None]]:
    """The cells of the parts, by the line that they go under."""
    violations = _part_violations(report)[:MOST_DIMENSIONS]
    return {
        f"{label} mean (std)": {part: _spread(own) if own else "" for part, own in _parts_of(name, report)}
        for name, label in EPISODE_LABELS.items()
    } | {"violations": {_indented(name): _part(count, report["rows"]) for name, count in violations}}


def _spread(summary: Summary) -> str | None:
    return None if summary.get("mean") is None else f"{number(summary['mean'])} ({number(summary['std'])})"


def _facts(report: dict[str, Any], noun: str) -> Iterator[tuple[str, str | None]]:
    """Each line's label and the cell of this file or group, which is None where the line does not apply to it."""
    rows, fields, partition, coverage = (report[key] for key in ("rows", "fields", "partition", "coverage"))
    env_id = card_entries(report["card"]).get("env_id")
    yield "env_id", env_id and shortened(env_id, MOST_TEXT_WIDTH)
    yield "rows", f"{rows:,}"
    yield "size", byte_size(report["bytes"]) if noun == "file" else None
    for root in ("observations", "actions"):
        yield root, _kind([fields[name] for name in members(root, fields)])
    yield "non-finite values", f"{sum(field['non_finite'] for field in fields.values()):,}"
    # Groups that cut episodes have no returns to go by.
    yield "reward a row (std)", _spread(fields.get("rewards", {})) if noun == "group" else None
    yield "complete episodes", f"{report['complete_episodes']:,}"
    for key in ("fragments", "terminals", "timeouts"):
        yield key, f"{report[key]:,}"
    for name, label in EPISODE_LABELS.items():
        summary = _episode_statistics(report).get(name, {"mean": None})
        known = summary["mean"] is not None
        yield f"{label} mean (std)", _spread(summary)
        yield f"{label} range", f"{number(summary['min'])} to {number(summary['max'])}" if known else None
    yield "violations", _part(report["violations"], rows) if "costs" in fields else None
    has_own_rule = partition and partition["rule"] != DEFAULT_PARTITION_RULE and partition["rows"] is not None
    yield "partition", _part(partition["rows"], rows) if has_own_rule else None
    size = report["effective_sample_size"]
    yield "priorities' ESS", None if size is None else _part(round(size), rows)
    yield "state cells visited", coverage and f"{coverage['cells']:,}"
    yield f"by no other {noun}", coverage and f"{coverage['alone']:,}"
    yield "state coverage", coverage and f"{coverage['share']:.1%}"


def _kind(parts: list[dict[str, Any]]) -> str:
    return f"{len(parts)} parts" if len(parts) > 1 else type_text(parts[0])


def _part(part: int, whole: int) -> str:
    return f"{part:,}" + (f" ({share(part, whole)})" if part else "")
