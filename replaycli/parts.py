"""Rewards, costs and terminals in parts: one for each agent, objective or constraint, and the whole that they make."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from replaycli.card import Card
from replaycli.schema import Array, Block, Field, members, telling_names

PARTS = {"rewards": "reward_parts", "costs": "cost_parts", "terminals": "terminal_parts"}
"""The field that holds the parts of each whole."""
TIMEOUT_PARTS = "timeout_parts"
"""The agents' own flags for time limits, which are stored only where they differ."""
ALL_PARTS = PARTS | {"timeouts": TIMEOUT_PARTS}
EVERY_AGENT = "__all__"
"""The key under which a dict of flags may speak for all agents, as RLlib's does."""
GROUPS = ("observations", "actions", "next_observations")

Owners: TypeAlias = dict[str, tuple[str, str]]
"""The group and the agent of each field that is one agent's."""


def agents_in(card: Card) -> tuple[str, ...]:
    """A card of an earlier release may have something else under that key."""
    agents = card.get("agents")
    return tuple(map(str, agents)) if isinstance(agents, list) else ()


def owners_of(names: Collection[str], agents: Sequence[str]) -> Owners:
    return {name: (group, agent) for group in GROUPS for agent in agents for name in members(f"{group}/{agent}", names)}


def is_parts(name: str) -> bool:
    """Whether a field holds parts, or a column of the episode table their totals."""
    return name.removeprefix("total_") in ALL_PARTS.values()


def shown_names(name: str, field: Field) -> tuple[str, ...] | None:
    """`telling_names`, but any names of parts, where even `agent_0` says whose a value is."""
    return field.names if is_parts(name) else telling_names(field)


def whole_of(name: str, parts: Array) -> Array:
    """The (N,) `rewards`, `costs` or `terminals` of (N, ...) parts. Slack in one constraint makes up for no other."""
    flat = parts.reshape(len(parts), Field.of(parts).size)
    if name == "terminals":
        return np.asarray(flat.all(axis=1))
    dtype = np.promote_types(flat.dtype, np.float32) if flat.dtype.kind == "f" else np.dtype(np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray((flat.clip(min=flat.dtype.type(0)) if name == "costs" else flat).sum(axis=1, dtype=dtype))


def are_sums(stored: Array, made: Array, parts: Array) -> Array:
    """(N,) flags for the rows whose stored whole is the one that its parts made, but for rounding, or is not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if (same := made == stored).all() or not (
            floats := [one.dtype for one in (parts, stored) if one.dtype.kind == "f"]
        ):
            return np.asarray(same)
        # Either may have passed through float32, whatever it is stored in.
        epsilon = max(float(np.finfo(dtype).eps) for dtype in [np.dtype(np.float32), *floats])
        flat = np.abs(parts.reshape(len(parts), -1), dtype=np.float64)
        unlike = np.abs(made.astype(np.float64) - stored) > epsilon * flat.shape[1] * flat.sum(axis=1)
    return np.asarray(~(unlike & np.isfinite(made) & np.isfinite(stored)))


def joint_timeouts(terminated: Array, truncated: Array) -> Array:
    """(N,) flags from (N, agents) ones: some agent has run out of time, and none goes on."""
    return np.asarray(truncated.any(axis=1) & (terminated | truncated).all(axis=1))


def whole_in(name: str, block: Block) -> Array:
    """What a block's parts make of one of the `ALL_PARTS`. Timeouts also depend on who has terminated."""
    parts = block[ALL_PARTS[name]]
    if name != "timeouts":
        return whole_of(name, parts)
    ended = (
        block[PARTS["terminals"]] if np.shape(block.get(PARTS["terminals"], 0)) == parts.shape else block["terminals"]
    )
    return joint_timeouts(_flags(ended), _flags(parts))


def fitted_parts(parts: Array, terminals: Array, before: Array | None = None, starts: Array | None = None) -> Array:
    """`terminal_parts` that make these `terminals`. `before` has the parts of the row before the first, if any.

    Where the end of all agents is no terminal after all, only those that had ended before stay set: none, in a row
    that `starts` an episode.
    """
    flat = _flags(parts)
    previous = np.vstack([np.zeros_like(flat[:1]) if before is None else before.reshape(1, -1) != 0, flat[:-1]])
    earlier = previous & ~previous.all(axis=1, keepdims=True)
    if starts is not None:
        earlier[starts] = False
    fitted = np.where(flat.all(axis=1, keepdims=True), earlier, flat) | terminals[:, None]
    return np.asarray(fitted.reshape(parts.shape), parts.dtype)


def fitted_timeout_parts(block: Block) -> Array:
    """A block's `timeout_parts`, in which all agents have the row's own flag wherever they did not make it."""
    parts, timeouts = block[TIMEOUT_PARTS], block["timeouts"]
    return np.where(
        for_each_part(whole_in("timeouts", block) != timeouts, parts.shape[1:]),
        for_each_part(timeouts, parts.shape[1:]),
        parts,
    )


def for_each_part(flags: Array, shape: tuple[int, ...]) -> Array:
    """(N, *shape) flags, in which each agent has the (N,) flag of its row."""
    return flags.repeat(np.prod(shape)).reshape(len(flags), *shape)


def parts_in(fields: Mapping[str, Field], among: Mapping[str, str] = PARTS) -> dict[str, str]:
    """The name of the parts, for each whole that has them."""
    return {
        whole: name
        for whole, name in among.items()
        if whole in fields and name in fields and fields[name].shape and fields[name].labels is None
    }


def counted_names(noun: str, count: int) -> tuple[str, ...]:
    """Names for agents or parts that have none: `agent_0`, `agent_1` and so on."""
    return tuple(f"{noun}_{number}" for number in range(count))


def _flags(parts: Array) -> Array:
    return np.asarray(parts.reshape(len(parts), Field.of(parts).size) != 0)
