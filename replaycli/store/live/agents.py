"""Which agents a live buffer's first rows show, and the check of later ones against them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from replaycli.errors import UsageError
from replaycli.parts import EVERY_AGENT, PARTS, counted_names
from replaycli.reporting import listed
from replaycli.schema import END_FLAGS, FLAG, Array, Field, keys_of
from replaycli.store.live.fields import AMOUNTS

Parts: TypeAlias = dict[str, Any] | Array
"""The parts of a whole as they were given: by key, or along an array's last axis."""


def agents_shown(given: Mapping[str, Any], parted: Mapping[str, Parts], types: Mapping[str, Field]) -> tuple[str, ...]:
    """The agents that some rows show, by a flag for each, or by rewards or costs with the keys of the observations.

    Other parts are objectives or constraints. Declared `types` add the agents that have yet to come.
    """

    def keys_in(group: str) -> list[str]:
        return [f"{key}" for key in value] if isinstance(value := given.get(group), Mapping) else []

    keyed = {name: list(parts) for name, parts in parted.items() if isinstance(parts, dict)}
    states = [set(keys_in("observations")), set(keys_in("next_observations"))]
    shown = [key for name, keys in keyed.items() if name in END_FLAGS or set(keys) in states for key in keys]
    seeing, acting = (keys_in(group) + keys_of(group, types) for group in ("observations", "actions"))
    actors = list(dict.fromkeys(key for key in seeing if key in acting))
    for others in (actors, *(types.get(PARTS[name], FLAG).names or () for name in AMOUNTS)):
        if set(others) & set(shown) or (others is actors and EVERY_AGENT in shown):
            shown = [*others, *shown]
    if agents := tuple(key for key in dict.fromkeys(shown) if key != EVERY_AGENT):
        return agents
    declared = () if PARTS["terminals"] in given else types.get(PARTS["terminals"], FLAG).shape
    counts = [parts.shape[-1] for name, parts in parted.items() if name in END_FLAGS and not isinstance(parts, dict)]
    count = next(iter([*counts, *declared]), 0)
    return tuple(actors) if len(actors) == count else counted_names("agent", count)


def check_agents(name: str, keys: Collection[str], agents: Sequence[str]) -> None:
    """Refuse keys that are no agent's, since a vector of parts can't grow."""
    if strangers := [key for key in keys if key not in agents]:
        raise UsageError(
            f"{name} has {listed(strangers)}, but this buffer's agents are {listed(agents)}; nothing was added; "
            'name them all when the file is first made: create(path, card={"agents": env.possible_agents})'
        )
