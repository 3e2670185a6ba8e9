"""What a report says of whole files: their fields, card, history and findings, their distributions and their maps.

A file may hold any amount of text, so each list here has a limit, and says how many entries it left out.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from replaycli.card_text import card_entries
from replaycli.errors import ExpressionError, InputError
from replaycli.expressions.spelling import indices_of
from replaycli.inputs.comparison import Comparison
from replaycli.parts import shown_names
from replaycli.plots.heatmap_counts import MapOptions, Plane, count_maps
from replaycli.plots.plot import episode_histograms
from replaycli.reporting import Reporter, byte_size
from replaycli.reports.packing import packed, shown
from replaycli.schema import Field, is_next, members
from replaycli.stats.axes import shared_name
from replaycli.stats.cameras import picture_fields
from replaycli.stats.overview import type_text
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import inputs_of, options_of

COUNTS = ("rows", "episodes", "complete_episodes", "fragments", "terminals", "timeouts", "violations")
STATISTICS = ("min", "max", "mean", "std", "non_finite")
# For all the files together.
MOST_FIELD_LINES, MOST_ENTRIES = 2400, 240
MOST_OPTIONS, MOST_INPUTS = 16, 6


def described(summary: dict[str, Any], fields: Mapping[str, Field], files: int) -> dict[str, Any]:
    """From what `inspect` gives for one of so many `files`."""
    most, history = MOST_ENTRIES // files, summary["history"]
    texts = [(name, own) for name, own in summary["fields"].items() if "labels" in own and not is_next(name)]
    return {
        **{key: summary[key] for key in COUNTS},
        "size": byte_size(summary["bytes"]),
        "totals": {name: summary["per_episode"].get(name) for name in ("total_reward", "total_cost", "length")},
        "normalized_return": summary["normalized_return"],
        "card": _first([[shown(key), shown(text, 400)] for key, text in card_entries(summary["card"]).items()], most),
        "fields": _first(list(_field_lines(summary["fields"], fields, files)), MOST_FIELD_LINES // files),
        "labels": _first([_labels(*own) for own in texts], most // 4),
        "history": _first([_step(step) for step in history[::-1]], most // 2),
    }


def _first(entries: Sequence[Any], most: int) -> dict[str, Any]:
    return {"entries": entries[:most], "more": max(len(entries) - most, 0)}


def _field_lines(found: dict[str, Any], fields: Mapping[str, Field], files: int) -> Iterator[dict[str, Any]]:
    """Each field, with its dimensions while those take less than half of the lines."""
    spare = MOST_FIELD_LINES // files // 2
    for name, own in found.items():
        field, lists = fields[name], own.get("per_dimension")
        line = {"name": shown(name), "type": type_text(own), "statistics": [own[key] for key in STATISTICS]}
        if lists and not is_next(name) and field.size <= spare:
            spare -= field.size
            names = map(shown, shown_names(name, field) or indices_of(field))
            line["dimensions"] = list(zip(names, *(lists[key] for key in STATISTICS), strict=True))
        yield line


def _labels(name: str, found: dict[str, Any]) -> dict[str, Any]:
    commonest = [[shown(own["label"]), own["count"]] for own in found["commonest"]]
    return {"name": shown(name), "distinct": found["distinct"], "commonest": commonest}


def _step(step: dict[str, Any]) -> dict[str, Any]:
    def text(value: object) -> str:
        if isinstance(value, list):
            return "; ".join(map(text, value))
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    options = {**options_of(step), "seed": step.get("seed")}
    return {
        "command": shown(step.get("command", "?")),
        "inputs": _first([shown(name) for name, _ in inputs_of(step)], MOST_INPUTS),
        "options": _first(
            [[shown(key), shown(text(own))] for key, own in options.items() if own is not None], MOST_OPTIONS
        ),
    }


def findings(checked: dict[str, Any], reworded: Callable[[str], str]) -> dict[str, Any]:
    """From what `validate` gives."""

    def words(entry: dict[str, Any], *keys: str) -> dict[str, str | None]:
        return {key: entry[key] and reworded(entry[key]) for key in keys}

    entries = [
        {
            **{key: own[key] for key in ("check", "severity", "count")},
            **words(own, "message", "effect", "command", "remedy"),
            "rows": packed(own["rows"]),
        }
        for own in checked["findings"][: MOST_ENTRIES // 4]
    ]
    more = len(checked["findings"]) - len(entries)
    return {"entries": entries, "more": more, **words(checked, "command")}


def distributions(compared: Comparison) -> dict[str, Any]:
    """By total: the shared edges, and each file's counts of complete episodes."""
    # The page says from the counts what was left out.
    with suppress(InputError):
        histograms, _ = episode_histograms(compared, None, Reporter())
        return {name: {"edges": edges.tolist(), "counts": own.tolist()} for name, (own, edges) in histograms.items()}
    return {}


def maps(compared: Comparison, x: str | None, y: str | None, reporter: Reporter) -> list[tuple[Any, Plane | None]]:
    """Each file's map and its plane, or None for both. Files that can't share their axes get their own."""
    buffers, is_given = compared.buffers, x is not None or y is not None
    options = MapOptions(x, y, pca=not is_given and any(map(_sees_only_pictures, buffers)))
    try:
        axes, panels, planes = count_maps(compared, options, reporter)
    except (InputError, ExpressionError) as error:
        if is_given:
            raise
        if len(buffers) == 1:
            reporter.note(f"there is no map: {error}")
            return [(None, None)]
        reporter.note("the files' maps have axes of their own, since their observations are unlike")
        alone = (Comparison([own.source], [own.buffer], reporter) for own in compared.datasets)
        return [maps(own, x, y, reporter)[0] for own in alone]
    named = [
        {
            "label": shown(own.label if options.pca else shared_name(own.label, buffers)),
            "edges": own.edges.tolist(),
            "ticks": own.ticks and [shown(tick) for tick in own.ticks],
        }
        for own in axes
    ]
    most = max(float(own.shares.max()) for own in panels)
    least = min(1 / own.rows for own in panels if own.rows)
    found = [
        {"axes": named, "counts": packed(own.counts.ravel()), "rows": own.rows, "scale": [least, most]}
        for own in panels
    ]
    return list(zip(found, planes, strict=True))


def _sees_only_pictures(buffer: Buffer) -> bool:
    """Two pixels would make no map."""
    numbers = {name for name in members("observations", buffer.fields) if buffer.fields[name].labels is None}
    return bool(numbers) and numbers <= picture_fields(buffer).keys()
