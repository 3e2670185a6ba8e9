"""Copies a live file's rings into a new file, with more room or more fields."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from replaycli.card import Card
from replaycli.parts import ALL_PARTS
from replaycli.schema import END_FLAGS, FLAG, Field, absent_value, known_name
from replaycli.store.frames.stacks import find_pools
from replaycli.store.live.fields import is_extra
from replaycli.store.live.frame_rings import PoolSizes, first_sizes
from replaycli.store.live.rings import Rings, build_rings


def rewritten(
    old: Rings, draft: Path | None, types: Mapping[str, Field], more: int, card: Card, pools: PoolSizes | None
) -> Rings:
    """A copy of the rings with these fields, of which new ones are filled as absent. Pools grow with their ring."""
    state, settings = old.state(), replace(old.settings, fields_known=True)
    sizes = settings.ring_sizes(types, state.hi - state.lo + more - 1)
    if pools is None and not state.rows:
        pools = first_sizes(find_pools(types) if settings.store_once else (), sizes)
    elif pools is None:
        pools = {pool: (-(-main * sizes[0] // old.sizes[0]), marked) for pool, (main, marked) in old.pool_sizes.items()}
    rings = build_rings(draft, types, sizes, pools, settings, replace(old.metadata, card={**old.metadata.card, **card}))
    flags = {"next_known", *map(known_name, old.types)}
    fillers = {
        name: True if name in flags and field == FLAG else _filler(name, field)
        for name, field in types.items()
        if name not in old.types and state.rows
    }
    # Until the agents' flags first differed, each had that of the whole row.
    wholes = {own: name for name in END_FLAGS if known_name(own := ALL_PARTS[name]) not in types}
    for ring in (0, 1):
        for first, last in old.copy_to(rings, ring, *state.span(ring)):
            slots = rings.slots(ring, first, last)
            for name, filler in fillers.items():
                is_shared = name in wholes and types[name].names and types[name].dtype == bool
                rings.columns[name][slots] = rings.columns[wholes[name]][slots, None] if is_shared else filler
    rings.commit(state)
    rings.run = old.run
    rings.sync()
    return rings


def _filler(name: str, field: Field) -> float:
    """What earlier rows hold in a new field. One that is no extra is an agent's, who was absent."""
    if field.labels is not None:
        return field.labels.index("")
    return absent_value(field.dtype) if is_extra(name) else 0
