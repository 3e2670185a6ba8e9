"""Fills a dataset's card from the values that a source holds besides its rows."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from replaycli.card import KNOWN_KEYS, Card, card_value


def card_in(values: Mapping[str, Any]) -> Card:
    """The values that bear the name of a known key, and have its type."""
    card = {}
    for key in KNOWN_KEYS.keys() & values.keys():
        with suppress(ValueError):
            card[key] = card_value(key, values[key])
    return {key: card[key] for key in KNOWN_KEYS if key in card}
