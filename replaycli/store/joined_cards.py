"""The card of joined datasets, and the record of how each one's own card or names differed from the result."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaycli.card import KNOWN_KEYS, SPACE_KEYS, Card
from replaycli.reporting import Reporter, listed
from replaycli.store.metadata import CARD_ENTRY, INPUTS_GROUP

# The other keys tell of the rows that they came with, so they hold only if all inputs have them.
ENVIRONMENT_KEYS = KNOWN_KEYS.keys() - {"description", "licence"}
MOST_SHOWN_CHARACTERS = 60
FORMER_CARD = "former_card"
"""The metadata group for the card's entries that an edit has made untrue, as JSON."""


def joined_card(cards: Sequence[tuple[Path, Card]], reporter: Reporter, names: Iterable[str]) -> dict[str, Any]:
    """What the cards agree on, with a warning of what they don't.

    A key that only some have is kept if it tells of the environment, no two cards tell of different ones, and the
    `names` of the inputs' metadata show no edit that made it untrue.
    """
    found: dict[str, list[tuple[Path, Any]]] = {}
    for path, card in cards:
        for key, value in card.items():
            if value is not None:
                found.setdefault(key, []).append((path, value))
    unlike = [key for key, own in found.items() if any([value] != [own[0][1]] for _, value in own)]
    partial = [key for key, own in found.items() if len(own) < len(cards) and key not in unlike]
    mixed = {"env_id", "env_spec", *SPACE_KEYS.values()} & {*unlike} or len(_environment_ids(cards)) > 1
    untrue = {name.rpartition("/")[2] for name in names if FORMER_CARD in name.split("/")}
    assumed = [] if mixed else [key for key in partial if key in ENVIRONMENT_KEYS - untrue]
    left_out = [key for key in partial if key not in assumed]
    kept_apart = f"each input's own is under metadata/{INPUTS_GROUP}/K/{CARD_ENTRY}"
    if unlike:
        differences = "; ".join(f"{key} is {where_each(found[key])}" for key in unlike)
        reporter.warn(f"the card leaves out what the inputs disagree on: {differences}; {kept_apart}")
    for keys, verb, reason in ((assumed, "takes", "no input names another environment"), (left_out, "leaves out", "")):
        if keys:
            having = listed(dict.fromkeys(path for key in keys for path, _ in found[key]), 3)
            reporter.note(f"the card {verb} {listed(keys)}, found only in {having}; {reason or kept_apart}")
    return {key: own[0][1] for key, own in found.items() if key not in (*unlike, *left_out)}


def where_each(values: Iterable[tuple[Path, Any]]) -> str:
    """`"a" in one.h5, "b" in two.h5`: each distinct value, cut short, with the first input that has it."""
    firsts: dict[str, Path] = {}
    for path, value in values:
        firsts.setdefault(json.dumps(value, ensure_ascii=False, sort_keys=True), path)
    most = MOST_SHOWN_CHARACTERS
    return listed((f"{text[:most]}{'...' * (len(text) > most)} in {path}" for text, path in firsts.items()), 4)


def difference(own: Mapping[str, Any], joined: Mapping[str, Any]) -> str | None:
    """JSON with the entries that the join left out, and null for those that it took from others. None if neither."""
    entries = {key: own.get(key) for key in own.keys() ^ joined.keys() if key in joined or own[key] is not None}
    return json.dumps(entries, sort_keys=True) if entries else None


def own_entries(joined: Mapping[str, Any], stored: object) -> dict[str, Any]:
    """The reverse of `difference`. What an edit has set in `joined` since then wins."""
    entries: dict[str, Any] = {}
    with suppress(TypeError, ValueError, RecursionError):
        entries = {**json.loads(stored)} if isinstance(stored, str) else {}
    return {key: value for key, value in (entries | dict(joined)).items() if entries.get(key, value) is not None}


def entries_of_origins(entry: str, joined: Mapping[str, Any], values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A dataset's card or names, and then those of the datasets that it was joined from, if they differed."""
    yield dict(joined)
    for name, stored in values.items():
        if name.startswith(f"{INPUTS_GROUP}/") and name.endswith(f"/{entry}"):
            yield own_entries(joined, stored)


def _environment_ids(cards: Iterable[tuple[Path, Card]]) -> set[str]:
    ids = set()
    for _, card in cards:
        spec = card.get("env_spec")
        if found := card.get("env_id") or (isinstance(spec, dict) and spec.get("id")):
            ids.add(str(found))
    return ids
