"""Turns joint rows, which hold several agents, objectives or constraints, into the flat fields that a buffer stores.

A vector or a dict of rewards, costs or flags becomes its parts and their whole. An agent that a row lacks gets zeros.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaycli.card import Card
from replaycli.errors import UsageError
from replaycli.parts import (
    ALL_PARTS,
    EVERY_AGENT,
    GROUPS,
    PARTS,
    TIMEOUT_PARTS,
    Owners,
    agents_in,
    counted_names,
    joint_timeouts,
    owners_of,
    whole_of,
)
from replaycli.reporting import counted, listed
from replaycli.schema import END_FLAGS, FLAG, Array, Field, keys_of, known_name, members, root_of
from replaycli.store.live.agents import Parts, agents_shown, check_agents
from replaycli.store.live.fields import AMOUNTS, flattened, leading_shape, types_of
from replaycli.store.live.rings import OWN_COLUMNS
from replaycli.store.live.values import as_numbers, checked_array

SCALARS = (float, int, np.generic)


class Gains(NamedTuple):
    """What a buffer needs for some joint rows: fields, or names for those that it has, and the card's `agents`."""

    types: dict[str, Field]
    card: Card


class JointFormat:
    """What a buffer knows of its agents and parts. `types` is empty until its fields are known."""

    def __init__(self, types: Mapping[str, Field], card: Card) -> None:
        self.types, self.card = types, card
        self.agents = types.get(PARTS["terminals"], FLAG).names or agents_in(card)
        self.owners = owners_of(types, self.agents)
        self.has_known_flags = any(known_name(name) in types for name in self.owners)
        self.unflattened = frozenset((*types, *ALL_PARTS, *OWN_COLUMNS))
        self.is_joint = bool(self.agents or types.keys() & ALL_PARTS.values())

    def split(
        self, given: dict[str, Any], *, many: bool, first: bool, agents: tuple[str, ...] = ()
    ) -> tuple[dict[str, Any], Gains | None]:
        """The rows as flat fields, and what the buffer must gain for them. Nothing changes.

        `first` says that it never had a row. `agents` are those of the buffer that the rows come from.
        """
        parted = {name: parts for name in ALL_PARTS if (parts := self._parts(name, given, many=many)) is not None}
        if "terminals" not in given or not (parted or self.is_joint or agents):
            return given, None
        agents = self.agents or agents
        # Stored flags that have no names can be matched only by position.
        by_position = PARTS["terminals"] in self.types and isinstance(parted.get("terminals"), np.ndarray)
        if not agents and (first or by_position):
            agents = agents_shown(given, parted, self.types)
        rows = _JointRows(self, given, parted, agents, many=many, first=first)
        card = {"agents": list(agents)} if agents and "agents" not in self.card else {}
        return rows.flat, Gains(rows.gained, card) if rows.gained or card else None

    def _parts(self, name: str, given: Mapping[str, Any], *, many: bool) -> Parts | None:
        """The parts that were given for a whole; None if it is one number for each row."""
        own, value = ALL_PARTS[name], given.get(name)
        if isinstance(value, Mapping):
            parts: Parts = {f"{key}": one for key, one in value.items()}
        elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > many:
            parts = as_numbers(name, value)
            by_agent = isinstance(given.get("observations"), tuple) and "observations" not in self.types
            if many and by_agent and isinstance(value, tuple) and parts.ndim > 1:
                # Beside a tuple with each agent's observations, a tuple has each agent's values too.
                parts = parts.swapaxes(0, 1)
            parts = parts[..., 0] if parts.shape[many + 1 :] == (1,) else parts
            # One value in a vector is likelier a slip than a lone part.
            if parts.ndim <= many or (parts.shape[-1] < 2 and (own in given or own not in self.types)):
                return None
        else:
            return None
        if own in given:
            raise UsageError(f"{name} has parts, and so has {own}; give only one of them; nothing was added")
        return parts


class _JointRows:
    """The work of one `JointFormat.split`, which leaves `flat`, and the types of the fields that are `gained`."""

    def __init__(
        self,
        known: JointFormat,
        given: dict[str, Any],
        parted: dict[str, Parts],
        agents: tuple[str, ...],
        *,
        many: bool,
        first: bool,
    ) -> None:
        self._known, self._types, self._parted, self._agents, self._first = known, known.types, parted, agents, first
        self._rows = _rows_of(given, parted.get("terminals")) if many else ()
        self._owners = known.owners if known.agents else owners_of(known.types, agents)
        self.gained: dict[str, Field] = {}
        grouped = {name: self._grouped(name, value) for name, value in given.items()}
        self.flat = flattened(grouped, known.unflattened, many=many)
        if agents:
            self._add_flags(self._add_absent_agents({root_of(name) for name in given}))
        for name in AMOUNTS:
            self._add_amounts(name)

    def _grouped(self, name: str, value: Any) -> Any:
        """A value in the form that `flattened` makes the right group of. A list may have a member for each agent."""
        if name in GROUPS and isinstance(value, Mapping):
            return {key: one for key, one in value.items() if one is not None}
        is_sequence = isinstance(value, tuple) or (isinstance(value, list) and not self._rows)
        if not is_sequence or name in self._known.unflattened:
            return value
        if len(value) == len(self._agents) and any(group == name for group, _ in self._owners.values()):
            return self._grouped(name, dict(zip(self._agents, value, strict=True)))
        sizes = [len(self._agents), *(len(parts) for parts in self._parted.values())]
        is_group = f"{name}/0" in self._types or (len(value) in sizes and _are_unlike(value))
        return tuple(value) if is_group else value

    def _add_absent_agents(self, groups: set[str]) -> set[str]:
        """Give zeros and false flags to the agents that these groups lack. Returns those with a next observation."""
        flat, owners = self.flat, self._owners
        if not flat.keys() <= self._known.unflattened:
            owners = owners | self._newcomers([name for name in flat if name not in self._known.unflattened])
        held = {owner for name, owner in owners.items() if name in flat}
        absent = [name for name, owner in owners.items() if owner not in held and owner[0] in groups]
        for name in absent:
            own = self._types.get(name) or self.gained[name]
            shape = self._rows + own.shape
            flat[name] = np.zeros(shape, own.dtype) if own.labels is None else np.full(shape, "", object)
        # All agents get their flags at once, since each gain rewrites the file.
        needs_flags = absent or (self.gained and not self._first)
        for name, owner in owners.items() if needs_flags or self._known.has_known_flags else ():
            if (flag := known_name(name)) not in self._types:
                if not needs_flags:
                    continue
                self.gained[flag] = FLAG
            flat.setdefault(flag, self._each_row(owner in held))
        return {agent for group, agent in held if group == "next_observations"}

    def _newcomers(self, names: list[str]) -> Owners:
        """Gain those of these new fields that are an agent's first in their group."""
        seen, found = set(self._owners.values()), owners_of(names, self._agents)
        unowned = [name for name in names if name not in found and name not in GROUPS]
        for group in {group for group, _ in seen}:
            check_agents(group, keys_of(group, unowned), self._agents)
        new = {name: self.flat[name] for name, owner in found.items() if owner not in seen}
        types = types_of(new, many=bool(self._rows))
        for name in members("observations", new) + members("next_observations", new):
            types.setdefault(name.removeprefix("next_") if name.startswith("next_") else f"next_{name}", types[name])
        self.gained |= types
        return owners_of(types, self._agents)

    def _add_flags(self, observed: set[str]) -> None:
        """An absent agent counts as terminated, and has the row's own timeout. Rows of a buffer bring their parts."""
        flat, own, absent = self.flat, PARTS["terminals"], self._absent(observed)
        cut = self._flags("timeouts")
        if own in flat:
            ended = self._checked(own, flat[own], FLAG.dtype, self._agents)
        else:
            ended = self._terminated(absent, cut)
            flat["terminals"] = self._whole("terminals", ended)
            self._keep_flags("terminals", ended, always="terminals" in self._parted)
        if TIMEOUT_PARTS not in flat:
            flat["timeouts"] = timeouts = joint_timeouts(*np.atleast_2d(ended, cut)).reshape(self._rows)
            self._keep_flags("timeouts", cut if absent is None else cut | (absent & timeouts[..., None]))

    def _terminated(self, absent: Array | None, cut: Array) -> Array:
        said = self._flags("terminals")
        if absent is None:
            return said
        keyed = [parts for name in END_FLAGS if isinstance(parts := self._parted.get(name), dict)]
        if keyed and all(EVERY_AGENT in parts for parts in keyed):
            # Absence then ends no episode, since an agent that sits out a turn may come back.
            would_end = (said | absent | cut).all(-1, keepdims=True) & ~(said | cut).all(-1, keepdims=True)
            absent = absent & ~would_end
        return np.asarray(said | absent)

    def _absent(self, observed: set[str]) -> Array | None:
        """Which agents have neither a flag of their own nor a next observation; None if all are there."""
        given = self._parted.get("terminals")
        if isinstance(given, dict) and (observed or EVERY_AGENT not in given):
            observed = observed | given.keys()
        elif not observed or isinstance(given, np.ndarray):
            return None
        absent = [agent not in observed for agent in self._agents]
        return np.array(absent) if any(absent) else None

    def _flags(self, name: str) -> Array:
        """Each agent's flag as it was given, by itself or for all."""
        agents, parts = self._agents, self._parted.get(name)
        if parts is None:
            flags = checked_array(name, self.flat.get(name, self._each_row(False)), FLAG, self._rows)
            return flags[..., None].repeat(len(agents), -1)
        if not isinstance(parts, dict):
            return self._checked(name, parts, FLAG.dtype, agents)
        keys = (*agents, EVERY_AGENT) if EVERY_AGENT in parts else agents
        check_agents(name, [key for key in parts if key != EVERY_AGENT], agents)
        flags = self._checked(name, self._stacked(name, parts, keys), FLAG.dtype, keys)
        return flags[..., :-1] | flags[..., -1:] if EVERY_AGENT in parts else flags

    def _keep_flags(self, name: str, flags: Array, *, always: bool = False) -> None:
        """Store each agent's flag, if the buffer does already, or if the whole does not tell it."""
        own = ALL_PARTS[name]
        stored = self._types.get(own)
        if stored or always or np.count_nonzero(flags != self.flat[name][..., None]):
            self.flat[own], shape = flags, flags.shape[-1:]
            if stored is None or (stored.names is None and stored.shape == shape):
                self.gained[own] = Field((stored or FLAG).dtype, shape, names=self._agents)

    def _add_amounts(self, name: str) -> None:
        flat, own, parts = self.flat, PARTS[name], self._parted.get(name)
        stored = self._types.get(own)
        # Parts without names came as an extra, which a row may lack.
        if parts is None and stored and name in flat and own not in flat and (stored.names or self._first):
            raise UsageError(
                f"{name} needs a vector or a dict, with a value for each of this buffer's "
                f"{counted(stored.size, 'part')}{f' ({listed(stored.names)})' if stored.names else ''}; "
                "nothing was added"
            )
        if parts is None or not (stored or self._first):
            return
        names = (stored and stored.names) or self._names_for(name, parts, stored)
        if isinstance(parts, dict):
            self._check_keys(name, parts, names)
            parts = self._stacked(name, parts, names)
        like = stored or self._types.get(name)
        dtype = like.dtype if like else parts.dtype if parts.dtype.kind == "f" else np.dtype(np.float64)
        flat[own] = parts = self._checked(name, parts, dtype, names)
        flat[name] = self._whole(name, parts)
        if stored is None or stored.names is None:
            self.gained[own] = Field(dtype, (len(names),), names=names)

    def _names_for(self, name: str, parts: Parts, stored: Field | None) -> tuple[str, ...]:
        """For parts that have none yet: a dict's keys, else the agents if they are as many, else numbers."""
        agents = self._agents
        if isinstance(parts, dict):
            names = agents if not parts or parts.keys() & agents else tuple(parts)
            if not (self._first or names is agents):
                raise UsageError(
                    f"{name} is a dict, but this buffer's {PARTS[name]} has no names to match its keys with; give a "
                    "vector, or resume with fields= that names them; nothing was added"
                )
        else:
            count = parts.shape[-1] if stored is None else stored.size
            names = agents if len(agents) == count else counted_names(name.removesuffix("s"), count)
        if not names or (stored and stored.shape != (len(names),)):
            wanted = "it needs some" if stored is None else f"this buffer's {PARTS[name]} is {stored}"
            raise UsageError(f"{name} has {counted(len(names), 'part')}, but {wanted}; nothing was added")
        return names

    def _check_keys(self, name: str, parts: dict[str, Any], names: tuple[str, ...]) -> None:
        """Only an agent may be left out."""
        if set(names) == set(self._agents):
            check_agents(name, parts, names)
        elif parts.keys() != set(names):
            raise UsageError(
                f"{name} has the keys {listed(parts) or 'of an empty dict'}, but its parts in this buffer are "
                f"{listed(names)}; nothing was added"
            )

    def _stacked(self, name: str, parts: dict[str, Any], keys: Sequence[str]) -> Array:
        """The values of these keys along a last axis, with 0 for one that is missing."""
        columns = [parts[key] if key in parts else self._each_row(False) for key in keys]
        for place, value in enumerate(columns):
            if self._rows or not isinstance(value, SCALARS):
                column = as_numbers(f"{name}[{keys[place]!r}]", value)
                if column.shape not in (self._rows, (*self._rows, 1)):
                    raise UsageError(
                        f"{name}[{keys[place]!r}] must be one number for each row, so of the shape {self._rows}, not "
                        f"{column.shape}; nothing was added"
                    )
                columns[place] = column.reshape(self._rows)
        return as_numbers(name, columns).T

    def _checked(self, name: str, parts: Any, dtype: np.dtype[Any], names: tuple[str, ...]) -> Array:
        if (parts := as_numbers(name, parts)).shape != (shape := (*self._rows, len(names))):
            raise UsageError(
                f"{name} needs a value for each of {listed(names)}, so the shape {shape}, not {parts.shape}; "
                "nothing was added"
            )
        return parts if parts.dtype == dtype else checked_array(name, parts, Field(dtype, shape[-1:]), self._rows)

    def _whole(self, name: str, parts: Array) -> Any:
        return whole_of(name, parts) if self._rows else whole_of(name, parts[None])[0]

    def _each_row(self, flag: bool) -> Any:
        return np.full(self._rows, flag) if self._rows else flag


def _rows_of(given: Mapping[str, Any], flags: Parts | None) -> tuple[int, ...]:
    """(N,) for N given rows, by the terminals of one agent."""
    if isinstance(flags, dict):
        flags = as_numbers("terminals", next(iter(flags.values()), False))
    return leading_shape(given if flags is None else {"terminals": np.empty(flags.shape[:1], bool)})


def _are_unlike(values: Sequence[Any]) -> bool:
    """Whether these can't be one array, as the observations of unlike agents can't."""
    try:
        return np.asarray(values).dtype.hasobject
    except (TypeError, ValueError, RuntimeError):
        return True
