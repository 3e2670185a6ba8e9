"""The JSON in `metadata/live`: a live buffer's capacities and rules, and once it is closed, its counters."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaycli.errors import FormatError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.expression import LIVE
from replaycli.schema import Field, partition_rule_of
from replaycli.store.metadata import Metadata

ENTRY = "live"
"""The name, under `metadata/`, of the JSON that holds the settings."""
FIRST_GROWING_BYTES = 1 << 22
MOST_SPARE_BYTES = 1 << 22
MOST_SPARE_ROWS = 1 << 10
MOST_CAPACITY = 1 << 40
MOST_SERIALS = 1 << 62


@dataclass(frozen=True)
class Settings:
    """The options of `replaycli.create`, checked."""

    capacity: int | None = None
    evict: str = "rows"
    partition: str | None = None
    partition_capacity: int | None = None
    admit: str | None = None
    compression: str = "none"
    """That of the file once it is closed."""
    fields_known: bool = True
    """False until the first row shows what the fields are."""
    store_once: bool = False

    def __post_init__(self) -> None:
        for name in ("capacity", "partition_capacity"):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, int | np.integer | float) or isinstance(value, bool) or value % 1 or value < 1:
                    raise UsageError(f"{name} must be a whole number from 1 up, or None, not {value!r}")
                if value > MOST_CAPACITY:
                    raise UsageError(f"a {name} of {value:,} rows would not fit on any disk; None grows as needed")
                object.__setattr__(self, name, int(value))
        if self.evict not in ("rows", "episodes"):
            raise UsageError(f"evict must be 'rows' or 'episodes', not {self.evict!r}")
        if not isinstance(self.store_once, bool):
            raise UsageError(f"store_once must be True or False, not {self.store_once!r}")
        for rule in (self.partition, self.admit):
            if rule is not None:
                Expression.check_text(rule)

    @property
    def evicts_episodes(self) -> bool:
        return self.evict == "episodes" and self.capacity is not None

    def ring_sizes(self, columns: Mapping[str, Field], rows: int = 0) -> tuple[int, int]:
        """The slots of the main ring and of the partition's. A ring that grows gets room for more than `rows`.

        A ring has spare slots beyond its capacity. New rows go there first, so nothing is evicted before they count.
        """
        row_bytes = sum(field.row_bytes for field in columns.values())
        spare = max(1, min(MOST_SPARE_ROWS, MOST_SPARE_BYTES // row_bytes))
        main, marked = (size and size + min(size, spare) for size in (self.capacity, self.partition_capacity))
        if main is None:
            main = max(FIRST_GROWING_BYTES // row_bytes, 2)
            while main <= rows:
                main *= 2
        return main, marked or 0

    def rules(self, columns: Mapping[str, Field], stored: str | None) -> tuple[Expression | None, Expression | None]:
        """What admits a row, and what sends it to the partition's ring. `stored` is the file's own partition rule."""
        admit = None if self.admit is None else Expression.rule(self.admit, columns, LIVE)
        if self.partition is not None and "partition" in columns:
            raise UsageError("the rows have a partition field, which wins over any rule; leave out partition=")
        if self.partition is None and self.partition_capacity is None:
            return admit, None
        if (text := partition_rule_of(columns, self.partition or stored)) is None:
            raise UsageError("partition_capacity needs costs, or a rule such as partition='rewards > 1'")
        rule = Expression.rule(text, columns, LIVE)
        return admit, rule if self.partition_capacity else None

    def to_json(self, counters: StoredCounters | None = None) -> str:
        stored = asdict(self) | (counters._asdict() if counters else {})
        return json.dumps({key: value for key, value in stored.items() if value or key not in ("run", "store_once")})


class StoredCounters(NamedTuple):
    """What a closed file keeps of its state, so that it can carry on as it was. Any other file has zeros."""

    next_serial: int
    ends: tuple[int, int]
    """Each ring's `hi`."""
    top_priority: float
    run: int
    """See `StateRecord.run`."""


def parse_settings(text: object, path: Path) -> tuple[Settings, StoredCounters]:
    """Raises FormatError for a bad setting. A bad counter is taken as 0."""
    try:
        stored = json.loads(str(text))
        settings = Settings(**{one.name: stored[one.name] for one in fields(Settings) if one.name in stored})
        stored = dict(stored)
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path}: metadata/{ENTRY} is damaged: {error}") from error
    ends, top = stored.get("ends"), stored.get("top_priority")
    ends = (_count(ends[0]), _count(ends[1])) if isinstance(ends, list) and len(ends) == 2 else (0, 0)
    top = top if isinstance(top, float) and 0 <= top < np.inf else 0.0
    return settings, StoredCounters(_count(stored.get("next_serial")), ends, top, _count(stored.get("run")))


def stored_settings(metadata: Metadata, path: Path) -> tuple[Settings, StoredCounters]:
    """Those of any file. One that was never live has the defaults."""
    return parse_settings(metadata.values.get(ENTRY, "{}"), path)


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < MOST_SERIALS else 0
