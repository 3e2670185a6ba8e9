"""What Minari's metadata says of the environment: its spaces, its spec and the rest of the card."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from shlex import quote
from typing import Any

import numpy as np

from replaycli.card import SCORE_KEYS, SPACE_KEYS, Card
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Field, is_tuple, keys_of, members
from replaycli.sinks.plan import ExportPlan
from replaycli.sinks.text import UNWRITABLE
from replaycli.sources.card import card_in
from replaycli.sources.values import nested
from replaycli.spaces import EXAMPLES, Space, leaf_spaces, misfit, parse_space, space_text
from replaycli.store.buffer import Buffer

COPIED = ("description", "algorithm_name", "code_permalink", *SCORE_KEYS, "num_episodes_average_score")
# Minari goes through these member by member, and so would through a name letter by letter.
LISTS = ("author", "author_email", "requirements")
SPECS = ("env_spec", "eval_env_spec")
# Minari can't load a dataset whose spec has another key. It takes the last two out itself, if they are false.
SPEC_KEYS = {
    *("id", "entry_point", "reward_threshold", "nondeterministic", "max_episode_steps", "order_enforce", "kwargs"),
    *("disable_env_checker", "additional_wrappers", "vector_entry_point", "autoreset", "apply_api_compatibility"),
}
ENV_ID = re.compile(r"([\w:-]+/)?[\w:.-]+")
LONGEST_SPACE = 200


def card_of(buffer: Buffer) -> Card:
    """The card. Release 0.1 made none, but kept what a Minari source said among the metadata's values."""
    values = {name.removeprefix("source/"): one for name, one in buffer.metadata.values.items()}
    if buffer.card or not any(name.endswith("env_spec") for name in values):
        return buffer.card
    # An edit may have changed the rewards since.
    return {key: value for key, value in card_in(nested(values)).items() if key not in SCORE_KEYS}


def spaces_for(plan: ExportPlan) -> dict[str, Space]:
    """The spaces of the observations and the actions: the card's where they hold the data, and else inferred ones."""
    spaces, buffer, card = {}, plan.buffer, card_of(plan.buffer)
    fields = {name: replace(field, dtype=stored_dtype(name, buffer.fields)) for name, field in buffer.fields.items()}
    for name, key in SPACE_KEYS.items():
        if key in card and not (why := _fault_of(card[key], name, buffer, fields)):
            spaces[name] = parse_space(card[key])
            continue
        stated = _text_leaves(card.get(key), name)
        spaces[name] = parse_space(_inferred(name, buffer, fields, stated))
        text = space_text(spaces[name])
        value = quote(f"{key}={text}") if len(text) <= LONGEST_SPACE else f"{key}=SPACE, with a space like {EXAMPLES}"
        if key in card or any(fields[one].labels is None for one in members(name, fields)):
            lack = f"the card's {key} is not used, since {why}" if key in card else f"the card has no {key}"
            plan.reporter.warn(
                f"{lack}; it is inferred from the data, and may not be the environment's. To confirm or correct it: "
                f"replaycli set FILE --meta {value}"
            )
    return spaces


def stored_dtype(name: str, fields: Mapping[str, Field]) -> np.dtype[Any]:
    """The type of one array for a field and its next values. Actions have none, whatever lies beside them."""
    after = fields[name] if name.startswith("actions") else fields.get(f"next_{name}", fields[name])
    return np.result_type(fields[name].dtype, after.dtype)


def card_entries(plan: ExportPlan, spaces: Mapping[str, Space]) -> dict[str, Any]:
    """The entries of metadata.json that come from the card, with these spaces."""
    card = card_of(plan.buffer)
    entries: dict[str, Any] = {SPACE_KEYS[name]: json.dumps(_in_full(one)) for name, one in spaces.items()}
    entries |= {key: card[key] for key in COPIED if key in card}
    for key in (key for key in LISTS if key in card):
        entries[key] = list(map(str, card[key] if isinstance(card[key], list) else [card[key]]))
    specs = {key: _checked_spec(card[key], key, plan.reporter) for key in SPECS if key in card}
    specs["env_spec"] = _environment(card, specs.get("env_spec"), plan.reporter)
    if (spec := specs["env_spec"]) and not spec.get("max_episode_steps"):
        plan.reporter.note(f"d3rlpy's get_minari needs a time limit, and {spec['id']}'s spec has no max_episode_steps")
    return entries | {key: json.dumps(spec) for key, spec in specs.items() if spec}


def _fault_of(stated: Any, name: str, buffer: Buffer, fields: Mapping[str, Field]) -> str | None:
    """Why the card's space can't be used, as a clause."""

    def rows_of(path: str) -> Iterator[Array]:
        names = [path, f"next_{path}"] if name == "observations" else [path]
        return (block[one] for block in buffer.blocks(names) for one in names)

    try:
        space = parse_space(stated)
    except ValueError as error:
        return f"it is not {error}"
    if why := misfit(space, name, fields, rows_of):
        return why
    for path, leaf in _text_leaves(space, name).items():
        allowed, lengths = set(leaf["charset"]), range(leaf["min_length"], leaf["max_length"] + 1)
        labels = fields[path].labels or ()
        odd = [
            n for n, one in enumerate(labels) if len(one) not in lengths or {*one} - allowed or UNWRITABLE.search(one)
        ]
        for rows in rows_of(path) if odd else ():
            if len(strays := rows[np.isin(rows, odd)]):
                return f"{path} holds {labels[strays[0]][:40]!r}"
    return None


def _text_leaves(stated: Any, name: str) -> dict[str, Space]:
    with suppress(ValueError):
        return {path: leaf for path, leaf in leaf_spaces(parse_space(stated), name).items() if leaf["type"] == "Text"}
    return {}


def _inferred(name: str, buffer: Buffer, fields: Mapping[str, Field], texts: Mapping[str, Space]) -> Space:
    """Whole numbers are Discrete, up to the largest seen. Actions lie within 1, or else within what is seen.

    Text is Discrete too, unless it is among the `texts`, which had a Text space.
    """
    if name not in fields:
        spaces = {key: _inferred(f"{name}/{key}", buffer, fields, texts) for key in keys_of(name, fields)}
        if is_tuple(name, fields):
            return {"type": "Tuple", "subspaces": [spaces[str(index)] for index in range(len(spaces))]}
        return {"type": "Dict", "subspaces": spaces}
    field = fields[name]
    if field.labels:
        charset, lengths = "".join(sorted(set().union(*field.labels))), set(map(len, field.labels))
        if name in texts and not field.shape and not UNWRITABLE.search(charset):
            return {"type": "Text", "max_length": max(lengths), "min_length": min(lengths), "charset": charset}
        sizes = np.full(field.shape, len(field.labels))
        return {"type": "MultiDiscrete", "nvec": sizes} if field.shape else {"type": "Discrete", "n": sizes}
    low: Any
    high: Any
    if field.dtype.kind in "iu" and not field.shape:
        seen = [buffer.stats(one) for one in (name, f"next_{name}") if one in fields]
        low, high = min(0, *(int(stats.min) for stats in seen)), max(int(stats.max) for stats in seen)
        if high - low < 2**63 - 1:
            return {"type": "Discrete", "start": low, "n": high - low + 1}
    low, high = -np.inf, np.inf
    if name.startswith("actions") and field.dtype.kind != "b":
        stats = buffer.stats(name)
        low, high = np.nan_to_num(stats.min), np.nan_to_num(stats.max)
        if field.dtype.kind == "f" and low.min() >= -1 and high.max() <= 1:
            low, high = -1, 1
    return {"type": "Box", "dtype": field.dtype.name, "shape": field.shape, "low": low, "high": high}


def _in_full(space: Space) -> Space:
    """The space with a bound for each value, as Minari needs."""
    if isinstance(parts := space.get("subspaces"), dict):
        return space | {"subspaces": {key: _in_full(part) for key, part in parts.items()}}
    if parts is not None:
        return space | {"subspaces": list(map(_in_full, parts))}
    bounds = ("low", "high") if space["type"] == "Box" else ()
    return space | {key: np.full(space["shape"], space[key], space["dtype"]).tolist() for key in bounds}


def _environment(card: Card, spec: dict[str, Any] | None, reporter: Reporter) -> dict[str, Any] | None:
    """The card's spec, or else the one that gymnasium has for its `env_id`."""
    name = card.get("env_id", spec and spec["id"])
    if spec and spec["id"] == name:
        return spec
    if spec:
        reporter.warn(f"the card's env_spec is not used, since it is of {spec['id']}, and the env_id is {name}")
    if isinstance(name, str) and (registered := _registered(name)):
        return registered
    needs = "Minari's recover_environment and d3rlpy's get_minari need an environment"
    if name is None:
        reporter.note(f"{needs}; name one as in: replaycli set FILE --meta env_id=CartPole-v1")
    else:
        example = json.dumps({"id": str(name), "entry_point": "MODULE:CLASS", "max_episode_steps": 1000})
        reporter.note(
            f"{needs}, but gymnasium is not installed or has no spec for {name}; give one as in: "
            f"replaycli set FILE --meta {quote(f'env_spec={example}')}"
        )
    return None


def _checked_spec(spec: Any, key: str, reporter: Reporter) -> dict[str, Any] | None:
    """A spec that Minari can load. One without an entry point is completed from gymnasium's."""
    with suppress(ValueError):
        spec = json.loads(spec) if isinstance(spec, str) else spec
    if not (isinstance(spec, dict) and isinstance(spec.get("id"), str) and ENV_ID.fullmatch(spec["id"])):
        fault = "has no valid id"
    elif unknown := sorted(spec.keys() - SPEC_KEYS):
        fault = f"has {listed(unknown)}, which gymnasium's specs lack"
    elif spec.get("entry_point"):
        return spec | {"additional_wrappers": spec.get("additional_wrappers") or []}
    elif registered := _registered(spec["id"]):
        return registered | {name: value for name, value in spec.items() if name != "entry_point"}
    else:
        fault = "has no entry_point"
    reporter.warn(f"the card's {key} is not used, since it {fault}")
    return None


def _registered(name: str) -> dict[str, Any] | None:
    """Only looks the name up: gymnasium's own functions would import the module in `MODULE:NAME`."""
    try:
        import gymnasium

        return dict(json.loads(gymnasium.registry[name].to_json()))
    except (ImportError, KeyError, TypeError, ValueError):
        return None
