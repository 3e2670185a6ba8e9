"""Rewards, costs and terminals in parts: one for each agent, objective or constraint, and the whole that they make."""

from collections.abc import Mapping

import numpy as np

from replaycli.schema import Array, Field, telling_names

PARTS = {"rewards": "reward_parts", "costs": "cost_parts", "terminals": "terminal_parts"}
"""The field that holds the parts of each whole."""
TIMEOUT_PARTS = "timeout_parts"
"""The agents' own flags for time limits, which are stored only where they differ."""
EVERY_AGENT = "__all__"
"""The key under which a dict of flags may speak for all agents, as RLlib's does."""


def is_parts(name: str) -> bool:
    """Whether a field holds parts, or a column of the episode table their totals."""
    return name.removeprefix("total_") in (*PARTS.values(), TIMEOUT_PARTS)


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


def joint_timeouts(terminated: Array, truncated: Array) -> Array:
    """(N,) flags from (N, agents) ones: some agent has run out of time, and none goes on."""
    return np.asarray(truncated.any(axis=1) & (terminated | truncated).all(axis=1))


def fitted_parts(parts: Array, terminals: Array, before: Array | None = None) -> Array:
    """`terminal_parts` that make these `terminals`. `before` has the parts of the row before the first, if any.

    Where the end of all agents is no terminal after all, only those that had ended before stay set.
    """
    flat = parts.reshape(len(parts), -1) != 0
    previous = np.vstack([np.zeros_like(flat[:1]) if before is None else before.reshape(1, -1) != 0, flat[:-1]])
    earlier = previous & ~previous.all(axis=1, keepdims=True)
    fitted = np.where(flat.all(axis=1, keepdims=True), earlier, flat) | terminals[:, None]
    return np.asarray(fitted.reshape(parts.shape), parts.dtype)


def parts_in(fields: Mapping[str, Field]) -> dict[str, str]:
    """The name of the parts, for each whole that has them."""
    return {
        whole: name
        for whole, name in PARTS.items()
        if whole in fields and name in fields and fields[name].shape and fields[name].labels is None
    }


def counted_names(noun: str, count: int) -> tuple[str, ...]:
    """Names for agents or parts that have none: `agent_0`, `agent_1` and so on."""
    return tuple(f"{noun}_{number}" for number in range(count))
