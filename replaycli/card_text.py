"""A card's values in a line or two each: spaces as `--meta` takes them, and an environment's spec as a call."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from replaycli.card import KNOWN_KEYS, SPACE_KEYS
from replaycli.display import printable, shortened
from replaycli.reporting import listed
from replaycli.spaces import space_text

MOST_COLUMNS = 400
INFINITIES = {"low": -math.inf, "high": math.inf}


def card_entries(card: Mapping[str, Any]) -> dict[str, str]:
    """Printable text by key, with the known keys first. The card is as `inspect` gives it, with None for infinity."""
    keys = [*(key for key in KNOWN_KEYS if key in card), *(key for key in card if key not in KNOWN_KEYS)]
    return {printable(key): shortened(printable(_readable(key, card[key])), MOST_COLUMNS) for key in keys}


def _readable(key: str, value: Any) -> str:
    # Anyone may have written the card, so a value may lack its usual parts. It is then shown as it is.
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        if key in SPACE_KEYS.values():
            return space_text(_with_infinities(value))
        if key == "env_spec":
            return _spec(value)
        if key == "agents" and isinstance(value, list):
            return ", ".join(value)
    return " ".join(value.split()) if isinstance(value, str) else _json(value)


def _with_infinities(value: Any, key: str = "") -> Any:
    """A space with the bounds that strict JSON took from it."""
    if isinstance(value, dict):
        return {name: _with_infinities(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_with_infinities(part, key) for part in value]
    return INFINITIES.get(key) if value is None else value


def _spec(spec: dict[str, Any]) -> str:
    """What tells this environment from others of its id: its time limit, its arguments and its wrappers."""
    settings = {"max_episode_steps": spec.get("max_episode_steps"), **(spec.get("kwargs") or {})}
    parts = ", ".join(f"{key}={_json(value)}" for key, value in settings.items() if value is not None)
    wrappers = listed(wrapper["name"] for wrapper in spec.get("additional_wrappers") or ())
    return str(spec["id"]) + f"({parts})" * bool(parts) + f" in {wrappers}" * bool(wrappers)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
