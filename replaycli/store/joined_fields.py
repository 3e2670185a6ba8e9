"""The labels and the names of dimensions of joined datasets, for `merge` and for reading several files as one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from replaycli.card import SPACE_KEYS
from replaycli.expressions.names import spelled
from replaycli.labels import CODE, TooManyLabelsError, Vocabulary, joined_labels, most_labels, partner_groups
from replaycli.reporting import Reporter
from replaycli.schema import Field, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.descriptions import NAMES_ENTRY
from replaycli.store.joined_cards import entries_of_origins, where_each

Orders: TypeAlias = dict[str, list[int]]
"""For each field whose dimensions a dataset has in another order: its own place of each of the joined ones."""

_ABSENT = Field(CODE, labels=("",))


def kind_of(field: Field | None) -> str:
    """A field's type for a message, in which text and numbers differ."""
    if field is None or field.labels is None:
        return str(field or "missing")
    return f"text ({field})"


def text_or_numbers(name: str) -> str:
    """The way out when a field is text in one input and numbers in another."""
    return (
        f"if the numbers are text too, convert their source with --pin text=COLUMN; if they are the same codes, "
        f"replaycli set FILE '{spelled(name)} = int32({spelled(name)})' drops the text"
    )


def with_joined_labels(fields: Mapping[str, Field], buffers: Sequence[Buffer]) -> dict[str, Field]:
    """The fields, each with one table for all the buffers, in a dtype that holds its codes.

    The codes stay of the first buffer whose card has the field's space, or else of the first. One that lacks a
    field of text brings the label "".
    """
    joined = dict(fields)
    texts = {name: own for name, own in fields.items() if _is_text(name, buffers)}
    for group in partner_groups(texts):
        ranked = sorted(buffers, key=lambda one: SPACE_KEYS.get(root_of(group[0])) not in one.card)
        tables = [one.fields.get(name, _ABSENT).labels or () for one in ranked for name in group]
        labels, longest = joined_labels(tables), max(tables, key=len)
        try:
            Vocabulary(longest).new_among(labels)
        except TooManyLabelsError as error:
            raise TooManyLabelsError(f"over all the inputs, {group[0]} {error}") from None
        for name in group:
            dtype = fields[name].dtype
            joined[name] = replace(
                fields[name], labels=labels, dtype=CODE if len(labels) > most_labels(dtype) else dtype
            )
    return joined


def with_joined_names(
    fields: Mapping[str, Field], buffers: Sequence[Buffer], reporter: Reporter
) -> tuple[dict[str, Field], list[Orders]]:
    """The fields with the names that the buffers agree on, and what each buffer's rows need for their order.

    Names that only some have are kept. Other names are dropped with a warning, and stay so in later joins.
    """
    joined, orders = dict(fields), [Orders() for _ in buffers]
    for group in partner_groups(fields):
        shape = fields[group[0]].shape
        given = [_names_in(group, buffer.fields, shape) for buffer in buffers]
        found, firsts = [], dict[frozenset[str], tuple[str, ...]]()
        for buffer, own, order in zip(buffers, given, orders, strict=True) if any(given) else ():
            for names in [own] if own else _dropped_names(group, buffer, shape):
                first = firsts.setdefault(frozenset(names), names)
                if own and own != first:
                    places = {one: place for place, one in enumerate(own)}
                    order |= {name: [places[one] for one in first] for name in group if name in buffer.fields}
                found.append((buffer.path, first if own else names))
        agreed = len({names for _, names in found}) == 1
        if found and not agreed:
            reporter.warn(
                f"the dimensions of {group[0]} have unlike names, so they may hold other things: {where_each(found)}; "
                "they are joined by position, without names; replaycli set FILE --names gives a file others"
            )
        joined |= {name: replace(fields[name], names=found[0][1] if agreed else None) for name in group}
    return joined, orders


def _is_text(name: str, buffers: Sequence[Buffer]) -> bool:
    return any(name in buffer.fields and buffer.fields[name].labels is not None for buffer in buffers)


def _names_in(group: list[str], fields: Mapping[str, Field], shape: tuple[int, ...]) -> tuple[str, ...] | None:
    own = (fields[name] for name in group if name in fields)
    return next((field.names for field in own if field.names and field.shape == shape), None)


def _dropped_names(group: list[str], buffer: Buffer, shape: tuple[int, ...]) -> list[tuple[str, ...]]:
    """The names that an earlier join found in these fields, and did not keep."""
    stored = [own.get(name) for own in entries_of_origins(NAMES_ENTRY, {}, buffer.metadata.values) for name in group]
    return [tuple(map(str, names)) for names in stored if isinstance(names, list) and (len(names),) == shape]
