"""Bounds the keys of dicts whose keys keep changing. Each key fills every row, so they would cost rows times keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from replaycli.limiting import current_limits
from replaycli.sources.facts import Fact, fact
from replaycli.sources.names import role_of

MOST_NAMED_KEYS = 3


def kept_keys(label: str, records: Sequence[Iterable[str]], facts: list[Fact]) -> list[str]:
    """The keys of some rows in order of appearance, without those that are over the limit `sparse_keys`."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) <= current_limits().sparse_keys:
        return keys
    rows: dict[str, list[int]] = {key: [] for key in keys}
    for row, record in enumerate(records):
        for key in record:
            rows[key].append(row)
    return within_limit(label, rows, facts)


def within_limit(label: str, rows: Mapping[str, Any], facts: list[Fact]) -> list[str]:
    """`kept_keys`, from the ascending numbers of the rows that have each key.

    Keys with a role stay, as do the fullest row's, and then those that recur over the longest stretch of rows.
    """
    limit, present = current_limits().sparse_keys, {key: own for key, own in rows.items() if len(own)}
    if len(present) <= limit:
        return list(rows)
    fullest = np.bincount(np.concatenate(list(present.values()))).argmax()
    others = {key: own for key, own in present.items() if fullest not in own and not role_of(key.lstrip("/"))}
    stretches = {key: own[-1] - own[0] for key, own in others.items()}
    if len(stretches) <= limit:
        return list(rows)
    # Keys that tie share one fate, since a few of them would be of no use.
    too_short = sorted(stretches.values(), reverse=True)[limit]
    left_out = {key: None for key, stretch in stretches.items() if stretch <= too_short}
    examples = [key.lstrip("/") for key in list(left_out)[:MOST_NAMED_KEYS]]
    facts.append(fact("sparse_keys", column=label or "the buffer", count=len(left_out), keys=examples, limit=limit))
    return [key for key in rows if key not in left_out]
