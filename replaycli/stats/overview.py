"""All that `inspect` counts, from one pass over the rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.episode_table import EpisodeScanner
from replaycli.expressions import Expression
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field
from replaycli.stats.field_summary import Summaries
from replaycli.stats.scanning import OverEpisodes

COUNTED_ROWS = {
    "terminals": ("terminals", "terminals"),
    "timeouts": ("timeouts", "timeouts"),
    "violations": ("costs", DEFAULT_PARTITION_RULE),
    "next_unknown": ("next_known", "not next_known"),
}
"""Each count's field, without which it is 0, and the condition that its rows meet."""
EPISODE_COLUMNS = ("total_reward", "total_cost", "length")


class Overview:
    """An accumulator of counts, and of the statistics of fields and episodes."""

    def __init__(self, fields: Mapping[str, Field], partition: Expression | None) -> None:
        self._fields = dict(fields)
        self.inputs = list(fields)
        self._summaries = Summaries(fields)
        columns = EpisodeScanner(fields).columns
        summarised = {name: columns[name] for name in EPISODE_COLUMNS if name in columns}
        self._episodes = OverEpisodes(fields, Summaries(summarised))
        self._conditions = {
            name: Expression.condition(text, fields) for name, (field, text) in COUNTED_ROWS.items() if field in fields
        }
        if partition is not None:
            self._conditions["partition"] = partition
        self._counts = dict.fromkeys(["rows", *COUNTED_ROWS, *self._conditions], 0)

    def add(self, block: Block, first_row: int) -> None:
        self._counts["rows"] += len(block["terminals"])
        self._episodes.add(block, first_row)
        self._summaries.take(block)
        for name, condition in self._conditions.items():
            self._counts[name] += int(np.count_nonzero(condition.evaluate(block)))

    def merge(self, other: Overview) -> None:
        self._episodes.merge(other._episodes)
        self._summaries.merge(other._summaries)
        for name, count in other._counts.items():
            self._counts[name] += count

    def result(self) -> dict[str, Any]:
        """Plain values. `partition` is its number of rows, or None without a rule."""
        episodes, summaries = self._episodes, self._summaries.result()
        per_episode = episodes.finish().result()
        return {
            **self._counts,
            "partition": self._counts.get("partition"),
            "episodes": episodes.complete + episodes.fragments,
            "complete_episodes": episodes.complete,
            "fragments": episodes.fragments,
            "fragment_rows": episodes.fragment_rows,
            "per_episode": per_episode,
            "effective_sample_size": _effective_size(summaries.get("priorities"), self._counts["rows"]),
            "fields": {
                name: {"dtype": field.dtype.name, "shape": list(field.shape), **summaries[name]}
                for name, field in self._fields.items()
            },
        }


def _effective_size(priorities: dict[str, Any] | None, rows: int) -> float | None:
    """Kish's (sum of p)^2 / (sum of p^2) over the finite priorities, from their mean and deviation."""
    if priorities is None or not priorities["mean"] or priorities["std"] is None or priorities["min"] < 0:
        return None
    return float((rows - priorities["non_finite"]) / (1 + (priorities["std"] / priorities["mean"]) ** 2))
