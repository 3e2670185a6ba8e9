"""Takes out of the metadata what an edit makes untrue: normalization statistics, and parts of the card."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace

from replaycli.card import SCORE_KEYS, SPACE_KEYS
from replaycli.reporting import Reporter, listed
from replaycli.schema import members, root_of
from replaycli.store.joined_cards import FORMER_CARD
from replaycli.store.joins import FORMER_SCALES, NORMALIZATION
from replaycli.store.metadata import Metadata


def without_scales(metadata: Metadata, names: Collection[str], report: Callable[[str], None]) -> Metadata:
    """The metadata for an edit after which these fields no longer follow from the raw values by their statistics."""
    stored = {name: members(f"{NORMALIZATION}/{name}", metadata.values) for name in names}
    moved = {key: FORMER_SCALES + key.removeprefix(NORMALIZATION) for keys in stored.values() for key in keys}
    if not moved:
        return metadata
    report(
        f"the statistics that {listed(name for name in names if stored[name])} was normalized with don't hold for "
        f"the result; they move from metadata/{NORMALIZATION} to metadata/{FORMER_SCALES}"
    )
    kept = {key: value for key, value in metadata.values.items() if key not in moved}
    return replace(metadata, values=kept | {new: metadata.values[old] for old, new in moved.items()})


def without_card_parts(
    metadata: Metadata,
    changed: Collection[str],
    reporter: Reporter,
    *,
    retyped: Collection[str] = (),
    kept: Collection[str] = (),
) -> Metadata:
    """The metadata for an edit that gives some fields other values, and those in `retyped` another type.

    The keys in `kept` were given with the edit, and so are about its output.
    """
    untrue = {key: "rewards" for key in SCORE_KEYS if "rewards" in changed}
    roots = {root_of(name) for name in (*changed, *retyped)}
    roots |= {"observations"} if "next_observations" in roots else set()
    untrue |= {key: name for name, key in SPACE_KEYS.items() if name in roots}
    if not (lost := [key for key in untrue if key in metadata.card and key not in kept]):
        return metadata
    causes = " and ".join(dict.fromkeys(untrue[key] for key in lost))
    reporter.note(f"leaving {listed(lost)} out of the card, since the {causes} change")
    values = {**metadata.values, **{f"{FORMER_CARD}/{key}": json.dumps(metadata.card[key]) for key in lost}}
    return replace(metadata, values=values, card={key: one for key, one in metadata.card.items() if key not in lost})
