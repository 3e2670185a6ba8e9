"""How many episodes there are, and the spread of the complete ones' returns, costs and lengths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.schema import Block, Field
from replaycli.stats.field_summary import FieldSummary

SUMMARISED_COLUMNS = ("total_reward", "total_cost", "length")


class EpisodeSummary:
    """Takes in pieces of the episode table. Fragments are only counted, so that they don't skew the returns."""

    def __init__(self, columns: Mapping[str, Field]) -> None:
        self._summaries = {name: FieldSummary(columns[name]) for name in SUMMARISED_COLUMNS if name in columns}
        self._complete = self._fragments = self._fragment_rows = 0

    def add(self, table: Block) -> None:
        complete = table["complete"]
        self._complete += int(np.count_nonzero(complete))
        self._fragments += int(np.count_nonzero(~complete))
        self._fragment_rows += int(table["length"][~complete].sum())
        for name, summary in self._summaries.items():
            summary.add(table[name][complete])

    def result(self) -> dict[str, Any]:
        return {
            "episodes": self._complete + self._fragments,
            "complete_episodes": self._complete,
            "fragments": self._fragments,
            "fragment_rows": self._fragment_rows,
            "per_episode": {name: summary.result() for name, summary in self._summaries.items()},
        }
