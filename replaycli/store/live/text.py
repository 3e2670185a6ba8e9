"""Gives codes to the text that a training loop passes. New labels are kept apart until their rows are accepted."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import UsageError
from replaycli.labels import CODE, TooManyLabelsError, Vocabulary, partner_groups, texts_of
from replaycli.limiting import current_limits
from replaycli.reporting import counted, listed
from replaycli.schema import SCALAR_NAMES, Array, Field
from replaycli.store.descriptions import Added
from replaycli.store.live.values import as_numbers, as_texts, check_shape, checked_array


class TextCoder:
    """The writer's tables. A field and its `next_` partner have one."""

    def __init__(self, types: Mapping[str, Field]) -> None:
        self.types = {name: field for name, field in types.items() if field.labels is not None}
        self._tables: dict[str, tuple[Vocabulary, list[str]]] = {}
        for group in partner_groups(self.types):
            # A file that another program wrote may have two.
            for names in [group] if len({types[name].labels for name in group}) == 1 else [[one] for one in group]:
                self._tables |= dict.fromkeys(names, (Vocabulary(types[names[0]].labels or ()), names))

    def encoded(self, given: Mapping[str, Any], rows: tuple[int, ...]) -> tuple[dict[str, Any], Added]:
        """The rows with codes for their text, and the labels that the tables need first. Nothing changes."""
        result, added = dict(given), Added()
        for name, field in self.types.items():
            value, (table, group) = given[name], self._tables[name]
            lone = type(value) is str and not (rows or field.shape) and field.dtype == CODE
            if lone and (code := table.get(value)) is not None:
                result[name] = np.int32(code)
            elif (texts := as_texts(name, value)) is None:
                result[name] = checked_array(name, checked_codes(name, value, len(table)), field, rows)
            else:
                words = texts.ravel().tolist()
                new = _new_labels(name, table, [*added.get(name, ()), *words])
                added |= dict.fromkeys(group if new else (), new)
                fresh = {word: code for code, word in enumerate(new, len(table))}
                codes = np.array([fresh[word] if word in fresh else table.get(word) for word in words], CODE)
                result[name] = checked_array(name, codes.reshape(texts.shape), field, rows)
        return result, added

    def texts(self, name: str, value: object, rows: tuple[int, ...]) -> Array:
        """A field's text or codes, as text of the field's shape."""
        table, _ = self._tables[name]
        if (texts := as_texts(name, value)) is None:
            texts = texts_of(checked_codes(name, value, len(table)), table.labels)
        check_shape(name, texts, self.types[name], rows)
        return texts

    def extend(self, added: Added) -> None:
        """Take on labels that the file has stored. Those that it has already are passed over."""
        for name in added.keys() & self._tables.keys():
            self._tables[name][0].extend(added[name])


def checked_codes(name: str, value: object, labels: int) -> Array:
    """Numbers that are given for a field of text, which must be codes of its table of this length."""
    codes = as_numbers(name, value)
    wrong = codes[(codes < 0) | (codes >= labels)] if codes.dtype.kind in "iu" else codes.ravel()
    if len(wrong):
        raise UsageError(
            f"{name} takes text, or the code of one of its {counted(labels, 'label')}, not {wrong[0]}; "
            "nothing was added (for another buffer's codes, use extend(other, **rows))"
        )
    return codes if codes.size else codes.astype(CODE)


def decoded(given: Mapping[str, Any], source: Mapping[str, Field], own: Mapping[str, Field]) -> dict[str, Any]:
    """Rows of a buffer with the fields `source`, with text for their codes. Refuses what `own` would misread."""
    result = dict(given)
    for name in given.keys() & source.keys():
        theirs, ours = source[name], own.get(name, source[name])
        if theirs.names and ours.names and theirs.names != ours.names:
            raise UsageError(
                f"the dimensions of {name} are {listed(theirs.names)} in the rows, but {listed(ours.names)} in this "
                "buffer; nothing was added"
            )
        if theirs.labels is None and ours.labels is not None:
            raise UsageError(f"{name} is numbers in the rows, but text in this buffer; nothing was added")
        if theirs.labels is not None and as_texts(name, given[name]) is None:
            result[name] = texts_of(checked_codes(name, given[name], len(theirs.labels)), theirs.labels)
    return result


def with_shared_descriptions(types: Mapping[str, Field], filled: Collection[str]) -> dict[str, Field]:
    """The fields, each with the table and names of its `next_` partner. Text that is `filled` gets the empty label."""
    shared = dict(types)
    for name in types.keys() & SCALAR_NAMES:
        if types[name].labels is not None:
            raise UsageError(f"{name} must hold numbers, not text; nothing was added")
    for group in partner_groups(types):
        tables = [table for name in group if (table := types[name].labels) is not None]
        names = {own for name in group if (own := types[name].names)}
        labels = max(tables, key=len) if tables else None
        if (
            0 < len(tables) < len(group)
            or len(names) > 1
            or any(labels and labels[: len(one)] != one for one in tables)
        ):
            raise UsageError(f"{' and '.join(group)} must both be numbers or both text, with the same labels and names")
        if labels is not None and "" not in labels and any(name in filled for name in group):
            labels += ("",)
        shared |= {name: replace(types[name], labels=labels, names=min(names, default=None)) for name in group}
    return shared


def _new_labels(name: str, table: Vocabulary, words: list[str]) -> list[str]:
    try:
        return table.new_among(words)
    except TooManyLabelsError:
        raise UsageError(
            f"{name} has too much distinct text for a table of labels; nothing was added; "
            f"`with replaycli.limits(labels=VALUE)` raises the limit from {current_limits().labels}"
        ) from None
