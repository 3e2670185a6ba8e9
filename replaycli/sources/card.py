"""Fills a dataset's card from the values that a source holds besides its rows."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, starmap
from typing import Any

import numpy as np

from replaycli.card import KNOWN_KEYS, SPACE_KEYS, Card, card_value
from replaycli.schema import Array
from replaycli.sources.columns import slices
from replaycli.sources.descriptions import CARD_KEY, json_object
from replaycli.sources.facts import fact
from replaycli.sources.layout import Source
from replaycli.sources.names import bare_name, role_of, stem
from replaycli.sources.pickles.dtypes import PickledDtype
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.steps import Steps
from replaycli.sources.values import SEQUENCES, KeyPath, children, is_array, plain
from replaycli.spaces import leaf_spaces, misfit, space_text

# The card's keys, and the other bare names that sources have for them, best first.
SPELLINGS = {
    **dict.fromkeys(KNOWN_KEYS, ""),
    "env_id": "environmentid gymid gymenv envname environmentname environment env",
    "licence": "license",
    "fps": "controlfreq controlfrequency controlhz",
    "observation_space": "obsspace",
    "action_space": "actspace",
    # The rest are Minari's.
    "algorithm_name": "algorithm algo",
    "author": "authors",
    **dict.fromkeys(("author_email", "code_permalink", "requirements"), ""),
    **dict.fromkeys(("eval_env_spec", "num_episodes_average_score"), ""),
}
_KEYS = {
    name: (key, rank)
    for key, others in SPELLINGS.items()
    for rank, name in enumerate([bare_name(key), *others.split()])
}
# Groups whose `fps`, `env` or `description` is about something else than the data. As `stem` gives them.
OTHER_SUBJECTS = ("eval", "test", "video", "render", "log", "time", "stat", "metric", "model", "policy", "network")
MOST_DEPTH = 4
MOST_MEMBERS = 2000
MOST_VALUES = 10_000
LONGEST_TEXT = 1 << 16
# The attribute of a pickled space behind each key of its JSON.
_SPACE_ATTRIBUTES = {
    "Box": {"low": "low", "high": "high", "dtype": "dtype"},
    "Discrete": {"n": "n", "start": "start", "dtype": "dtype"},
    "MultiDiscrete": {"nvec": "nvec", "start": "start", "dtype": "dtype"},
    "MultiBinary": {"n": "n"},
    "Text": {"max_length": "max_length", "min_length": "min_length", "charset": "_char_str"},
    "Dict": {"subspaces": "spaces"},
    "Tuple": {"subspaces": "spaces"},
}


class ExportedCard(dict[str, Any]):
    """A card that an export stored whole, and that is taken at its word."""


def card_in(root: Any, used: frozenset[KeyPath] = frozenset()) -> Card:
    """What the values around the `used` paths say. The nearest counts, and none where equally near ones disagree."""
    leads = {where[:depth] for where in used for depth in range(len(where) + 1)}
    offers: dict[str, list[tuple[tuple[int, ...], Any]]] = {}
    for distance, name, value in _values_near(root, (), used, leads | {()}):
        key, rank = (CARD_KEY, 0) if name == CARD_KEY else _KEYS.get(bare_name(name), ("", 0))
        with suppress(ValueError):
            if key and (found := _entry(key, value)) not in ("", None):
                offers.setdefault(key, []).append(((*distance, rank), found))
    card: dict[str, Any] = {}
    for key in (key for key in (*SPELLINGS, CARD_KEY) if key in offers):
        least = min(distance for distance, _ in offers[key])
        first, *others = (value for distance, value in offers[key] if distance == least)
        card |= {key: first} if all(other == first for other in others) else {}
    if CARD_KEY in card:
        return ExportedCard(card[CARD_KEY])
    card |= {"env_id": card["env_spec"]["id"]} if "env_spec" in card else {}
    return {key: card[key] for key in SPELLINGS if key in card}


def with_card(source: Source, steps: Steps, *found: Card) -> Source:
    """The source with the cards that were `found`, and its library's own entries, of which None takes one away.

    A space stays only if it describes its field.
    """
    # A table has no room for settings, but may repeat one in every row.
    repeated = {name: labels[0] for name, field in source.fields.items() if len(labels := field.labels or ()) == 1}
    is_exported, facts = any(isinstance(one, ExportedCard) for one in found), list(source.facts)
    stated = {key: value for key, value in card_in(repeated).items() if key == "env_id" and not is_exported}
    entries = {key: value for one in (stated, *found, source.card) for key, value in one.items()}
    # Among a run's settings, `agents` may list anything.
    entries |= {} if is_exported else {"agents": source.card.get("agents")}
    card = {key: value for key, value in entries.items() if value is not None}

    def rows_of(name: str) -> Iterator[Array]:
        group, slash, part = name.partition("/")
        return (rows for _, rows in slices(steps.slots[group].parts[slash + part]))

    for name, key in SPACE_KEYS.items():
        if key not in card:
            continue
        # The codes that text is given here are not the environment's.
        numbers = [path for path, leaf in leaf_spaces(card[key], name).items() if leaf["type"] != "Text"]
        if not is_exported and any(source.fields[path].labels for path in numbers if path in source.fields):
            why: str | None = f"the {name} are text"
        else:
            why = misfit(card[key], name, source.fields, None if is_exported else rows_of)
        if why:
            facts.append(fact("unfit_space", key=key, space=space_text(card.pop(key))[:80], why=why))
    values = {name: value for name, value in source.values.items() if name.rpartition("/")[2] != CARD_KEY}
    return replace(source, card=card, facts=tuple(facts), values=values)


def _values_near(
    value: Any, where: KeyPath, used: frozenset[KeyPath], leads: set[KeyPath]
) -> Iterator[tuple[tuple[int, int], str, Any]]:
    """Named values with their distance from the rows. `leads` are the paths on the way to those."""
    members = {} if where in used else children(plain(value))
    ahead = [key for key in members if (*where, key) in leads and (*where, key) not in used]
    for key in ahead:
        yield from _values_near(members[key], (*where, key), used, leads)
    # A group that is laid out as the one with the rows holds another dataset.
    layout = {inner for key in ahead for inner in children(plain(members[key])) if (*where, key, inner) in leads}
    items: Iterator[tuple[str, Any]] = ((key, one) for key, one in members.items() if (*where, key) not in leads)
    for depth in range(MOST_DEPTH):
        level = list(islice(items, MOST_VALUES))
        yield from (((-len(where), depth), key, one) for key, one in level)
        groups = starmap(_settings_in, level)
        items = (item for group in (groups if depth else filter(layout.isdisjoint, groups)) for item in group.items())


def _settings_in(key: str, value: Any) -> dict[str, Any]:
    """The members of a group, an object or a JSON text that may say something of the data, and has no steps itself."""
    name = bare_name(key)
    is_environment = name in ("env", "environment", "envspec", "spec")
    if stem(key).startswith(OTHER_SUBJECTS) or (name in _KEYS and not is_environment):
        return {}
    node = plain(value)
    node = json_object(node) if isinstance(node, str | bytes) and len(node) <= LONGEST_TEXT else node
    members = children(node) if isinstance(node, Mapping) and len(node) <= MOST_MEMBERS else {}
    if any(role_of(inner) == "actions" and len(inner) > 1 and is_array(plain(one)) for inner, one in members.items()):
        return {}
    own = {"env_id": members.get("id"), "env_name": members.get("name")} if is_environment else {}
    return own if name.endswith("spec") else own | members


def _entry(key: str, value: Any) -> Any:
    """A source's value as the card holds it, or None. Raises ValueError too."""
    found = _as_json(value)
    if key == CARD_KEY:
        entries = {}
        for name, entry in json_object(found).items():
            with suppress(ValueError):
                entries[name] = card_value(name, entry)
        return entries
    if key.endswith("env_spec"):
        spec = json_object(found) if isinstance(found, str) else found
        return spec if isinstance(spec, dict) and isinstance(spec.get("id"), str) else None
    if key in KNOWN_KEYS:
        return card_value(key, found)
    if key == "num_episodes_average_score":
        return found if type(found) is int else None
    return found if all(isinstance(one, str) for one in (found if isinstance(found, list) else [found])) else None


def _as_json(value: Any, depth: int = 8) -> Any:
    """A loaded value as plain Python, with a pickled space as its JSON. Raises ValueError for any other object."""
    if not depth:
        raise ValueError
    node = plain(value)
    if isinstance(value, Instance) and value.library in ("gym", "gymnasium") and value.name in _SPACE_ATTRIBUTES:
        own = {key: value.attributes.get(name) for key, name in _SPACE_ATTRIBUTES[value.name].items()}
        return {"type": value.name} | {key: _as_json(one, depth - 1) for key, one in own.items() if one is not None}
    if isinstance(node, np.ndarray | np.generic) or is_array(node):
        if np.prod(node.shape) > 16 * LONGEST_TEXT or getattr(node, "labels", None) is not None:
            raise ValueError
        found = np.asarray(node[:] if node.shape else node)
        return np.char.decode(found).tolist() if found.dtype.kind == "S" else found.tolist()
    if isinstance(node, (Mapping, *SEQUENCES)) and len(node) <= MOST_MEMBERS:
        members = {key: _as_json(one, depth - 1) for key, one in children(node).items()}
        return members if isinstance(node, Mapping) else list(members.values())
    if isinstance(node, bytes | PickledDtype):
        return node.decode() if isinstance(node, bytes) else node.resolved.name
    if node is None or isinstance(node, str | int | float):
        return node
    raise ValueError
