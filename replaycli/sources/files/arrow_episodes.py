"""Arrow tables in which each row is an episode, and each list holds its steps."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources.columns import spans_of
from replaycli.sources.files.arrow_columns import extension_of, is_file, is_list, leaves_of, lengths_of
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.records import Records
from replaycli.sources.names import role_of
from replaycli.sources.texts import item_in
from replaycli.sources.values import KeyPath, UnusableColumn, is_array


def are_episodes(batch: Any, seen: dict[str, set[int]], loading: Loading) -> bool:
    """Whether a batch shows that each row is an episode. `seen` gains the extremes of each list's length.

    Lists that all have one length may as well be vectors or environments, which detection tells apart.
    """
    series = {path: values for path, field, values in _columns_of(batch) if _is_series(field)}
    outermost = loading.pins.get("axes", [None])[0]
    # In a folder, the episodes of a layout may be the files.
    if not series or outermost == layouts.FIELDS or (outermost == layouts.EPISODES and not loading.is_folder):
        return bool(series) and outermost == layouts.EPISODES
    lengths = {path[0]: lengths_of(values) for path, values in reversed(series.items())}
    for name, own in lengths.items():
        filled = own[own > 0]
        seen.setdefault(name, set()).update([int(filled.min()), int(filled.max())] if len(filled) else [])
    ragged, wanted = [name for name in lengths if len(seen[name]) > 1], loading.named(batch.schema.names)
    if len({*wanted} & {*ragged}) > 1:
        return True
    roles = {role_of(name): name for name in reversed(batch.schema.names) if len(name) > 1}
    if "actions" not in roles:
        kinds = [values.type.value_type for values in series.values()]
        inner = [child.name for kind in kinds if str(kind).startswith("struct") for child in kind]
        alike = [name for name in ragged if _are_alike(lengths[name], lengths[ragged[0]])]
        if "actions" in map(role_of, inner) or len(loading.named(inner)) > 1:
            return len(wanted) < 2
        return not wanted and len(alike) > 1 and 2 * len(alike) > batch.num_columns
    named = {role: lengths.get(name) for role, name in roles.items() if role in ("observations", "actions", "rewards")}
    lists = {role: own for role, own in named.items() if own is not None}
    if len(lists) < max(len(named), 2):
        return False
    if roles["actions"] in ragged:
        return all(_are_alike(own, lists["actions"]) for own in lists.values())
    has_final_states = "observations" in lists and bool((lists["observations"] == lists["actions"] + 1).all())
    outcomes = lists.get("rewards", lengths["infos"] if ("infos",) in series else None)
    return has_final_states and outcomes is not None and bool((outcomes == lists["actions"]).all())


def _are_alike(lengths: Array, others: Array) -> bool:
    """Whether most lists could belong to the same steps."""
    return bool(2 * (abs(lengths - others) <= 1).sum() > len(lengths))


def episodes_in(batches: Iterable[Any], loading: Loading) -> list[dict[str, Any]]:
    """A mapping for each row, in which a list is a stretch of a column in the spool."""
    details, paths = Records(loading), dict[KeyPath, None]()
    steps: dict[KeyPath, tuple[Records, list[Array]]] = {}
    for batch in batches:
        leaves: list[Any] = []
        for path, field, values in _columns_of(batch):
            paths[path] = None
            if _is_series(field):
                records, lengths = steps.setdefault(path, (Records(loading), []))
                lengths.append(lengths_of(values))
                records.add(leaves_of(path, field.type.value_field, flat := values.flatten(), records), len(flat))
            else:
                leaves += leaves_of(path, field, values, details)
        details.add(leaves, batch.num_rows)
    episodes = [dict[str, Any]() for _ in range(details.rows)]
    for path in paths:
        if path in steps:
            records, lengths = steps[path]
            column, spans = records.column(path), pairwise(np.cumsum([0, *np.concatenate(lengths)]).tolist())
            members = [_stretch(column, span) for span in spans]
        else:
            column = details.column(path)
            members = [_item(column, row) for row in range(details.rows)]
        for episode, member in zip(episodes, members, strict=True):
            for key in path[:-1]:
                episode = episode.setdefault(key, {})
            episode[path[-1]] = member
    return episodes


def _columns_of(batch: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
    """The path, field and values of each column, and of each member of a struct in its place."""

    def opened(path: KeyPath, field: Any, values: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
        if str(field.type).startswith("struct") and not (extension_of(field)[0] or is_file(field.type)):
            for child, members in zip(field.type, values.flatten(), strict=True):
                yield from opened((*path, child.name), child, members)
        else:
            yield path, field, values

    for field, values in zip(batch.schema, batch.columns, strict=True):
        yield from opened((field.name,), field, values)


def _is_series(field: Any) -> bool:
    """A tensor that was flattened into a list is no series of steps."""
    return (
        is_list(field.type)
        and not extension_of(field)[1].startswith((b"[", b"\x80"))
        and b"shape" not in (field.metadata or {})
    )


def _stretch(column: Any, span: tuple[int, int]) -> Any:
    if isinstance(column, dict):
        return {key: _stretch(member, span) for key, member in column.items()}
    if isinstance(column, UnusableColumn):
        return UnusableColumn(span[1] - span[0], column.reason, column.ragged)
    return None if column is None else spans_of(column, [span])


def _item(column: Any, row: int) -> Any:
    if isinstance(column, dict):
        return {key: _item(member, row) for key, member in column.items()}
    return item_in(column, row) if is_array(column) else column and UnusableColumn(0, column.reason)
