"""Names the fields' dimensions from lists that a source keeps beside its rows, such as `obs_names`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replaycli.schema import Field, next_partners, telling_names
from replaycli.sources.columns import annotations_of, described
from replaycli.sources.names import role_of
from replaycli.sources.texts import as_text
from replaycli.sources.values import SEQUENCES, is_array, is_text_or_times, plain

_LIST_OF_NAMES = re.compile(r"(?:(.*?)[ _]?(?:dim_?|feature_?)?names|(?:(.*?)[ _]?)?(?:columns|cols))", re.IGNORECASE)


def names_under(key: str, value: Any) -> tuple[str, ...] | None:
    """The names, if a member such as `feature_names`, `state_columns` or `columns` lists some, and so is no column."""
    subject = _subject(key)
    fits = subject is not None and (subject.lower() in ("", "feature", "column") or role_of(subject))
    return as_names(value) if fits else None


def as_names(value: Any) -> tuple[str, ...] | None:
    """A sequence or an array of distinct texts as names, or else None."""
    texts = plain(value)
    if not (isinstance(texts, SEQUENCES) or is_text_or_times(texts)):
        return None
    if not all(isinstance(text, str | bytes) for text in map(plain, texts)):
        return None
    names = tuple(filter(None, map(as_text, map(plain, texts))))
    return names if names and len(set(names)) == len(texts) else None


def with_names(fields: Mapping[str, Field], values: Mapping[str, Any], place: str) -> dict[str, Field]:
    """The fields, named from the lists among a source's metadata `values`. `place` is the path to its rows.

    Where lists of the right length disagree, those at that place count, and otherwise none does.
    """
    offers: dict[str, dict[str, tuple[str, ...]]] = {}
    for path, names in _lists_in(values).items():
        subject = _subject(path.rpartition("/")[2]) or ""
        name = subject if subject in fields else _role_of(subject)
        if name and name in fields and fields[name].shape == (len(names),) and not telling_names(fields[name]):
            offers.setdefault(name, {})[path] = names
    named, partners = dict(fields), next_partners(fields)
    for name, lists in offers.items():
        near = {names for path, names in lists.items() if path.rpartition("/")[0] == place}
        if len(agreed := near or set(lists.values())) == 1:
            names = agreed.pop()
            named |= {one: replace(fields[one], names=names) for one in (name, partners.get(name, name))}
    return named


def with_own_names(episode: Mapping[str, Any]) -> dict[str, Any]:
    """An episode's members with its lists of names put on its arrays, so that episodes are joined by name."""
    arrays = {key: one for key, one in episode.items() if is_array(one) and role_of(key)}
    names = {role_of(key): annotations_of(one).names for key, one in arrays.items()}
    lists = {key: found for key, one in episode.items() if (found := names_under(key, one))}
    names |= {_role_of(_subject(key) or ""): found for key, found in lists.items()}
    names["next_observations"] = names.get("next_observations") or names.get("observations")
    fitting = (key for key, one in arrays.items() if one.shape[1:] == (len(names[role_of(key)] or ()),))
    return {**episode, **{key: described(arrays[key], names=names[role_of(key)]) for key in fitting}}


def _role_of(subject: str) -> str | None:
    return "observations" if subject.lower() == "feature" else role_of(subject)


def _subject(key: str) -> str | None:
    """`obs` for `obs_names`."""
    match = _LIST_OF_NAMES.fullmatch(key.strip("_"))
    return match and (match[1] or match[2] or ("feature" if "feature" in key.lower() else ""))


def _lists_in(values: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """The lists of names by path. The metadata has a short list as one value for each position."""
    lists: dict[str, Any] = {}
    for path, value in values.items():
        parent, _, key = path.rpartition("/")
        if key.isdecimal() and _subject(parent.rpartition("/")[2]):
            lists.setdefault(parent, []).append(value)
        elif _subject(key):
            lists[path] = value
    return {path: names for path, value in lists.items() if (names := as_names(value))}
