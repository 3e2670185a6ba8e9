"""`set --names`, `--labels` and `--meta`: what is said of a dataset and its fields, apart from their rows."""

import csv
import difflib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from replaycli.arguments import as_list
from replaycli.card import KNOWN_KEYS, SCORE_KEYS, Card, card_value
from replaycli.edits.fields import with_partners
from replaycli.errors import UsageError
from replaycli.expressions import resolve_name
from replaycli.expressions.errors import type_of
from replaycli.expressions.names import spelled
from replaycli.labels import Labels
from replaycli.reporting import Reporter, counted
from replaycli.schema import SCALAR_NAMES, Field, members
from replaycli.store.joins import SOURCE_IDS

Pairs: TypeAlias = Mapping[str, Any] | str | Iterable[str] | None
"""A mapping, or texts of the form `KEY=VALUE`."""
WordLists: TypeAlias = dict[str, tuple[str, ...] | None]
"""Names or labels by the field as it was typed. None removes them."""

_PAIR = re.compile(r"\s*(`[^`]+`|[^=]*[^=\s])\s*=(.*)", re.DOTALL)
# At this likeness, `license` is near `licence`, and `description_de` is still near `description`.
NEAR_KEY = 0.8


def parse_pairs(given: Pairs, flag: str, form: str) -> dict[str, Any]:
    """The values of a flag that takes `form`, such as `OLD=NEW`, by their keys."""
    if isinstance(given, Mapping):
        if not all(isinstance(key, str) and key.strip() for key in given):
            raise UsageError(f"{flag} takes a mapping whose keys are text, not {given!r}")
        return dict(given)
    pairs: dict[str, Any] = {}
    for text in as_list(given, flag):
        if not (match := _PAIR.fullmatch(text)):
            raise UsageError(f"{flag} takes {form}, not {text!r}")
        if match[1] in pairs:
            raise UsageError(f"{flag} is given twice for {match[1]}")
        pairs[match[1]] = match[2]
    return pairs


def as_typed(pairs: Mapping[str, Any]) -> list[str] | None:
    """The pairs as their flag takes them, for the history."""

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return ",".join('"{}"'.format(one.replace('"', '""')) if _needs_quotes(one) else one for one in value)
        return "" if value is None else value if isinstance(value, str) else json.dumps(value)

    keys = {key: f"`{key.strip('`')}`" if "=" in key else key for key in pairs}
    return [f"{keys[key]}={text(value)}" for key, value in pairs.items()] or None


def parse_word_lists(given: Pairs, flag: str) -> WordLists:
    """For `--names` and `--labels`. Text is split as a line of a CSV is, so a word in double quotes may hold commas."""
    lists: WordLists = {}
    for name, value in parse_pairs(given, flag, "FIELD=a,b,c").items():
        try:
            words = next(csv.reader([value], skipinitialspace=True, strict=True)) if isinstance(value, str) else value
        except csv.Error:
            raise UsageError(f"{flag} {name} has an open quote or a line break, in {value!r}") from None
        if isinstance(words, Mapping | set | frozenset):
            raise UsageError(f"{flag} takes a list in order for {name}, not {words!r}")
        lists[name] = tuple(map(str, as_list(words, flag))) or None
        if repeated := [word for word, count in Counter(lists[name]).items() if count > 1]:
            raise UsageError(f"{flag} gives {name} {repeated[0]!r} more than once")
    return lists


def parse_card_entries(given: Pairs) -> dict[str, Any]:
    """The values of `--meta` as the card holds them, with None for a key to remove."""
    try:
        return {
            key.strip("`"): None if value is None or (isinstance(value, str) and not value) else card_value(key, value)
            for key, value in parse_pairs(given, "--meta", "KEY=VALUE").items()
        }
    except ValueError as error:
        raise UsageError(f"--meta {error}") from None


def described(fields: Mapping[str, Field], names: WordLists, labels: WordLists) -> dict[str, Field]:
    """The fields with these names and labels, which their partners get too."""
    result = dict(fields)
    for attribute, lists, check in (("names", names, _check_names), ("labels", labels, _check_labels)):
        given: WordLists = {}
        for typed, words in lists.items():
            if (path := resolve_name(typed, fields)) not in fields and words is not None:
                raise UsageError(
                    f"--{attribute}: {path} is a group; pick one member, such as {members(path, fields)[0]}"
                )
            for name in with_partners(members(path, fields), fields):
                if given.setdefault(name, words) != words:
                    raise UsageError(f"--{attribute} gives {name} two lists; a field and its next_ partner share one")
                if words is not None:
                    check(name, fields[name], words)
                change: dict[str, Any] = {attribute: words}
                result[name] = replace(result[name], **change)
    return result


def edited_card(card: Card, entries: Mapping[str, Any], reporter: Reporter) -> Card:
    """The card with these entries, and without those that are None."""
    for key, value in entries.items():
        others = card if value is None else KNOWN_KEYS
        near = difflib.get_close_matches(key.lower(), list(others), 1, NEAR_KEY)
        hint = f"; did you mean {near[0]}?" if near else ""
        if value is None and key not in card:
            reporter.warn(f"the card has no {key} to remove{hint}")
        elif near and key not in others and key not in card:
            reporter.warn(f"{key} is kept in the card as a key of your own{hint}")
    result = {key: value for key, value in {**card, **entries}.items() if key not in entries or value is not None}
    low, high = map(result.get, SCORE_KEYS)
    if entries.keys() & SCORE_KEYS and isinstance(low, int | float) and isinstance(high, int | float) and low >= high:
        reporter.warn(f"ref_min_score is {low:g}, which is not below the ref_max_score of {high:g}")
    return result


def check_takes_text(name: str) -> None:
    """Refuse text in a field whose numbers have a meaning of their own."""
    if name in (*SCALAR_NAMES, SOURCE_IDS):
        raise UsageError(f"{name} can't hold text; give the text a field of its own")


def _needs_quotes(word: str) -> bool:
    return re.search(r'^ |^$|[,"\r\n]', word) is not None


def _check_names(name: str, field: Field, names: tuple[str, ...]) -> None:
    if len(field.shape) != 1:
        way_out = "" if field.shape else "; --rename gives the field itself another name"
        raise UsageError(f"--names is for a field of vectors, but {name} is {type_of(field)}{way_out}")
    if len(names) != field.size:
        raise UsageError(f"{name} has {counted(field.size, 'dimension')}, but --names gives it {len(names):,}")
    if "" in names:
        raise UsageError(f"--names gives {name} an empty name, for dimension {names.index('')}")


def _check_labels(name: str, field: Field, labels: Labels) -> None:
    check_takes_text(name)
    codes = f"'{spelled(name)} = int32({spelled(name)})'"
    if field.dtype.kind not in "iu":
        raise UsageError(f"--labels is for a field of integers, but {name} is {field}; add the assignment {codes}")
    old = {label: code for code, label in enumerate(field.labels or ())}
    for code, label in enumerate(labels):
        if old.get(label, code) != code:
            raise UsageError(
                f"--labels would give {label!r} to other rows of {name}, since its code is {old[label]}, not {code}; "
                f"if that is meant, add the assignment {codes}"
            )
