"""A dataset's card: what it is and where it came from, as a JSON object. A few keys have a meaning, and a type."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from replaycli.spaces import parse_space

Card: TypeAlias = Mapping[str, Any]

# An environment's spec is as gymnasium's `EnvSpec.to_json` has it, and a space as Minari's metadata does.
KNOWN_KEYS: dict[str, type] = {
    "env_id": str,
    "env_spec": dict,
    "description": str,
    "licence": str,
    "fps": float,
    "agents": list,
    "observation_space": dict,
    "action_space": dict,
    "ref_min_score": float,
    "ref_max_score": float,
}
SPACE_KEYS = {"observations": "observation_space", "actions": "action_space"}
SCORE_KEYS = ("ref_min_score", "ref_max_score")
_WORDS = {str: "text", dict: "a JSON object", float: "a finite number", list: "distinct names, such as left,right"}


def card_value(key: str, value: Any) -> Any:
    """A value as the card holds it under `key`. Text is parsed where the key takes a number, names or an object.

    Raises ValueError, whose message says what the key takes.
    """
    if key in SPACE_KEYS.values():
        try:
            return parse_space(value)
        except ValueError as error:
            raise ValueError(f"{key} takes {error}") from None
    kind = KNOWN_KEYS.get(key)
    value = value.to_json() if key == "env_spec" and hasattr(value, "to_json") else value
    try:
        if isinstance(value, str) and kind is float:
            value = int(value) if value.lstrip("+-").isdecimal() else float(value)
        elif isinstance(value, str) and kind is list and not value.startswith("["):
            value = [name.strip() for name in value.split(",")]
        value = json.loads(value if isinstance(value, str) and kind in (dict, list) else _as_json(value))
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"{key} takes {_WORDS[kind] if kind else 'a value that JSON can hold'}") from None
    fits = type(value) in (int, float) and abs(value) < math.inf if kind is float else isinstance(value, kind or object)
    if kind is list and fits:
        fits = all(name and isinstance(name, str) for name in value) and len(set(value)) == len(value) > 0
    if kind and not fits:
        raise ValueError(f"{key} takes {_WORDS[kind]}")
    if key == "fps" and value <= 0:
        raise ValueError("fps takes a number above 0")
    return value


def normalized_return(card: Card, total: float) -> float | None:
    """A return on D4RL's scale, from 0 at `ref_min_score` to 100 at `ref_max_score`. None without both."""
    low, high = map(card.get, SCORE_KEYS)
    if not (isinstance(low, int | float) and isinstance(high, int | float)) or low == high:
        return None
    return 100 * (total - low) / (high - low)


def _as_json(value: Any) -> str:
    def as_python(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError
        return array.tolist()

    return json.dumps(value, default=as_python)
