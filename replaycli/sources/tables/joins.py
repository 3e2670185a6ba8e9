"""Joins a table's columns into vectors: those that the user names with `+` and `*`, and those with usual names."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from replaycli.reporting import listed
from replaycli.sources.columns import Column, annotations_of
from replaycli.sources.flat_columns import are_successive, named_vector, regrouped, shape_of
from replaycli.sources.layout import LayoutMismatchError
from replaycli.sources.names import (
    END_ROLES,
    EPISODE_LABELS,
    STEP,
    STEP_STEMS,
    TIME_STEMS,
    UNNAMED,
    VECTOR_ROLES,
    names_runs,
    role_of,
    roles_of,
    safe_names,
    stem,
    unused_name,
)
from replaycli.sources.step_numbers import date_and_time
from replaycli.sources.tables.stacking import fill_missing
from replaycli.sources.tables.table import NOTHING, Slot, Table
from replaycli.sources.targets import as_term, columns_named, is_pattern

_NUMBERED = re.compile(r"(.*[^\d/])(\d{1,9})")
_PREFIXED = re.compile(r"((?:next[-_. ]?)?(?:obs|observations?|states?|actions?|act))[-_. :](.+)", re.IGNORECASE)
# How a column is named after the step.
_NEXT_FORMS = ("next_{}", "next {}", "next.{}", "next{}", "{}_next", "{} next", "{}.next", "{}next", "new_{}", "{}'")
# As `stem` gives them: what is logged about a state or an action under its prefix, such as `action_logprob`.
_BOOKKEEPING = re.compile(
    r"statevalue|.*(logp|logprob|stamp|headerseq)|(ob|observation|state|act|action)(time|ts|id)"
    r"|(act|action.*)(prob|probability|logit|entropy|propensity|mask|mean|std|source|latency.*)"
)
# Roles whose usual names, such as `x` and `priority`, are as usual for a part of the state.
_FEATURES = ("observations", "priorities", "partition")
THEIR_NAMES = "their names"


def with_joins(table: Table, roles: Mapping[str, str], *, usual: bool, further: bool, complete: bool) -> Table:
    """The table with a slot for each of the user's targets, which `roles` has as keys, in place of its members.

    With `usual`, `obs_0` and `obs_1` are joined too. With `further`, so are `obs_x` and `obs_y`; and `x` and `y` beside
    `next_x` and `next_y`, unless the roles are `complete`. Raises LayoutMismatchError if a target names no column.
    """
    joiner = _Joiner(_with_indexes_joined(table) if usual else table, roles)
    groups = joiner.usual_groups(prefixes=further) if usual else {}
    for target in roles:
        if target not in groups and joiner.table.slot(target) is None:
            joiner.join_target(target)
    for base, members in groups.items():
        joiner.join_usual(base, members)
    if usual and further and not complete:
        joiner.join_states_with_successors()
    return joiner.finished()


def no_column(label: str, names: Collection[str]) -> str:
    """What to say of a name that is none of a table's."""
    close = "".join(f" did you mean {name}?" for name in difflib.get_close_matches(label, names, 1))
    return f"there is no column {label};{close} there are {listed(names, 40)}".replace("? there", "? There")


def _with_indexes_joined(table: Table) -> Table:
    """Rows that are dicts may have `pose[0]` for a key, as a CSV file has."""
    columns = regrouped({key: slot.column if _is_flat(slot) else None for key, slot in table.slots.items()})
    return replace(table, slots={key: table.slots.get(key) or Slot(key, {"": one}) for key, one in columns.items()})


def _number_in(name: str) -> int:
    return int(name[len(name.rstrip("0123456789")) :])


def _is_flat(slot: Slot) -> bool:
    return slot.is_scalar and not slot.after


def _may_be_part(slot: Slot, suffix: str, table: Table) -> bool:
    """Whether a column such as `obs_x` may be a part of the vector that its prefix names."""
    is_vector = table.headed and list(slot.parts) == [""] and len(slot.column.shape) == 2 and not slot.after
    is_aside = slot.is_time or slot.is_padded or _BOOKKEEPING.fullmatch(stem(slot.label))
    return (_is_flat(slot) or is_vector) and not is_aside and (not role_of(slot.label) or suffix.lower() == "t")


class _Joiner:
    """Collects the joins of one table, by the names of their members. A member may serve several."""

    def __init__(self, table: Table, roles: Mapping[str, str]) -> None:
        self.table, self._roles = table, roles
        self._leaves = {label + suffix: label for label, slot in table.slots.items() for suffix in slot.parts or [""]}
        self._joins: dict[str, tuple[Slot, list[str]]] = {}
        self._targets: set[str] = set()
        self._flat = [label for label, slot in table.slots.items() if _is_flat(slot)]

    def join_target(self, target: str) -> None:
        terms, members = self._terms(target), list[str]()
        self._targets.add(target)
        others = {name for one in self._roles if one not in (target, "*") for name in self._members(one)}
        for term, names in terms.items():
            if not names:
                raise LayoutMismatchError(no_column(term, self._leaves), f"column {target}")
            if term == "*":
                names = self._unspoken([name for name in names if name not in others and self._slot(name).parts])
            elif is_pattern(term, self._leaves) and (shared := [name for name in names if name in others]):
                self.table = self.table.with_fact("matched_twice", pattern=term, columns=shared)
            members += [name for name in names if name not in members]
        if not members:
            raise LayoutMismatchError("no column is left for * to match", f"column {target}")
        if len(members) == len(terms) == 1 and not is_pattern(target, self._leaves):
            self._joins[target] = replace(self._slot(members[0]), label=target), members
        elif self._roles[target] == STEP and (both := date_and_time(target, list(map(self._slot, members)))):
            self._joins[target] = both, members
        else:
            self._join(target, members, members)
        if any(is_pattern(term, self._leaves) for term in terms):
            self.table = self.table.with_fact("members", column=target, columns=members)

    def _unspoken(self, names: list[str]) -> list[str]:
        """Without the columns whose names give them a role that is still free, next states, and bookkeeping."""
        named = roles_of(name for name in names if len(name) > 2)
        free = {role: labels[0] for role, labels in named.items() if role not in (*self._roles.values(), *_FEATURES)}
        steps = (
            [] if STEP in self._roles.values() else [name for name in names if stem(name) in (*STEP_STEMS, *TIME_STEMS)]
        )
        spoken = {*free.values(), *steps, *self._successors(names, complete=False)}
        ids = (name for name in names if names_runs(name) and self._slot(name).column.dtype.kind != "f")
        spoken |= {*ids, *filter(UNNAMED.fullmatch, names)}
        return [name for name in names if name not in spoken and not _BOOKKEEPING.fullmatch(stem(name))]

    def usual_groups(self, *, prefixes: bool) -> dict[str, dict[str, str]]:
        """The columns that their names make parts of one vector, by its name: each with its dimension's name."""
        numbered: dict[str, dict[str, str]] = {}
        prefixed: dict[str, dict[str, str]] = {}
        further: dict[str, dict[str, str]] = {}
        for name, slot in self.table.slots.items():
            match = _NUMBERED.fullmatch(name) if _is_flat(slot) else None
            if match and role_of(base := match[1].rstrip("_-. ")) in VECTOR_ROLES:
                numbered.setdefault(base, {})[name] = name
            elif prefixes and (part := _PREFIXED.fullmatch(name)) and _may_be_part(slot, part[2], self.table):
                prefixed.setdefault(part[1], {})[name] = part[2]
            elif match and len(base) > 1 and slot.is_number:
                further.setdefault(base, {})[name] = name
        for base, members in prefixed.items():
            successors = self._successors(list(members), complete=False)
            # `state_t` is the state at time t, unless it stands among several parts of one.
            timed = [name for name in members if role_of(name)] if len(members) < 3 else []
            members = {name: short for name, short in members.items() if name not in (*successors, *timed)}
            others = [label for label in (*self.table.slots, *numbered) if label not in members]
            is_free = role_of(base) not in {*roles_of(others), *self._roles.values()}
            is_vector = len(members) > 1 or not {*members} <= {*self._flat}
            if is_vector and (is_free or base in self._roles):
                numbered.setdefault(base, members)
        numbered |= self._further_groups(further, numbered)
        return {base: members for base, members in numbered.items() if base not in self.table.slots}

    def _further_groups(
        self, groups: Mapping[str, dict[str, str]], vectors: Collection[str]
    ) -> dict[str, dict[str, str]]:
        """Those of some numbered columns that are a context, or the parts of a role that nothing else has."""
        members = {name for names in groups.values() for name in names}
        taken = {*roles_of(one for one in (*self.table.slots, *vectors) if one not in members), *self._roles.values()}
        found = {role: bases[0] for role, bases in roles_of(groups).items() if role not in taken}
        if any("next" in label.lower() for label in self.table.slots):
            found.pop("observations", None)
        # Flags are each agent's only beside as many rewards.
        agents = len(groups.get(found.get("rewards", ""), ()))
        bases = [
            base
            for role, base in found.items()
            if role in ("observations", "rewards", "costs") or (role in END_ROLES and len(groups[base]) == agents)
        ]
        numbers = {
            base: [_number_in(name) for name in groups[base]] for base in groups if base in (*bases, *self._roles)
        }
        return {base: groups[base] for base, own in numbers.items() if max(own) - min(own) + 1 == len(own) > 1}

    def join_usual(self, base: str, members: dict[str, str]) -> None:
        """Join one of the `usual_groups`, unless the user has picked among its columns."""
        names = list(members)
        picked = {name for one in self._roles if one != base for name in self._members(one)}
        states = next(
            (one for one, role in self._roles.items() if role == "observations" and one in self._targets), None
        )
        is_next = role_of(base) == "next_observations" and states and self._successors(self._joins[states][1])
        if base not in self._roles and (picked.intersection(names) or is_next):
            return self._leave_over(names)
        if len(names) == 1:
            if not role_of(names[0]) or base in self._roles:
                self._joins[base] = replace(self._slot(names[0]), label=base), names
            return
        if names == list(members.values()):
            indexes: dict[tuple[int, ...], str] = {(_number_in(name),): name for name in names}
            if (
                len(indexes) == 2
                and base not in self._roles
                and are_successive(*(self._slot(one).column for one in names))
            ):
                return
            shape_of(base, indexes)
            names = [indexes[index] for index in sorted(indexes)]
        else:
            self.table = self.table.with_fact("members", column=base, columns=names)
        self._join(base, names, [members[name] for name in names])

    def join_states_with_successors(self) -> None:
        """Take `x` and `y` for the states if there are `next_x` and `next_y`, and those for the next states."""
        labels = [*self._joins, *(label for label in self.table.slots if label not in self._consumed())]
        named = roles_of(label for label in labels if label not in self._roles)
        given = {role: label for label, role in self._roles.items()}
        states = given.get("observations") or next(iter(named.get("observations", ())), None)
        free = [name for name in self._flat if name in labels and name not in self._roles]
        paired = [name for name in free if role_of(name) in (None, "observations") and self._successors([name])]
        if "observations" not in given and len(paired) > 1 and (not states or (len(states) == 1 and states in paired)):
            states = self._join_as("observations", paired)
        elif "next_observations" in given or states not in self._joins:
            return
        successors = self._successors(self._joins[states][1])
        if "next_observations" not in given and successors and {*self._consumed(), *self._roles}.isdisjoint(successors):
            self._join_as("next_observations", successors)
        elif not successors:
            self._leave_over(self._successors(self._joins[states][1], complete=False))

    def finished(self) -> Table:
        """The table, with each join where its first member stood."""
        # The columns of an id that is made of several are stored as they are, in place of it.
        ids = (self._members(target) for target, role in self._roles.items() if role == EPISODE_LABELS)
        kept = {name for names in ids if len(names) > 1 for name in names}
        consumed, slots = self._consumed() - self._roles.keys() - kept, dict[str, Slot]()
        for label, slot in self.table.slots.items():
            slots |= {key: one for key, (one, names) in self._joins.items() if self._leaves.get(names[0]) == label}
            parts = {suffix: part for suffix, part in slot.parts.items() if label + suffix not in consumed}
            if label in self._roles or (len(parts) == len(slot.parts) and label not in consumed):
                slots[label] = slot
            elif parts:
                after = slot.after and replace(slot.after, parts={key: slot.after.parts[key] for key in parts})
                slots[label] = replace(slot, parts=parts, after=after)
        return replace(self.table, slots=slots | {key: one for key, (one, _) in self._joins.items()})

    def _leave_over(self, names: Sequence[str]) -> None:
        self.table = replace(self.table, left_over=self.table.left_over.union(names))

    def _terms(self, target: str) -> dict[str, list[str]]:
        """As `columns_named`, where a term may also be a group of columns, or one value of a vector."""
        terms = columns_named(target, self._leaves)
        for term in [term for term, names in terms.items() if not names]:
            whole = [name for name, label in self._leaves.items() if label == term]
            terms[term] = whole or [term] * (self.table.slot(term) is not None)
        return terms

    def _members(self, target: str) -> list[str]:
        return [name for names in self._terms(target).values() for name in names]

    def _consumed(self) -> set[str]:
        return {name for _, names in self._joins.values() for name in names}

    def _slot(self, name: str) -> Slot:
        slot = self.table.slot(name)
        assert slot is not None
        return slot

    def _successors(self, names: Sequence[str], *, complete: bool = True) -> list[str]:
        """The columns that hold these after the step. If they must be `complete`, none unless each has one."""
        leaves = {name.casefold(): name for name in self._leaves}
        forms = ([form.format(name).casefold() for form in _NEXT_FORMS] for name in names)
        found = [next((leaves[one] for one in own if one in leaves), None) for own in forms]
        return [] if complete and None in found else [name for name in found if name]

    def _join_as(self, role: str, members: list[str]) -> str:
        label = "+".join(map(as_term, members))
        if len(members) == 1 and self._slot(members[0]).column.shape[1:] == self._states_shape():
            label = members[0]
        else:
            self._join(label, members, members)
        self.table = replace(self.table, known_roles={**self.table.known_roles, label: (role, THEIR_NAMES)})
        return label

    def _states_shape(self) -> tuple[int, ...] | None:
        return next(
            (
                self._joins[one][0].column.shape[1:]
                for one, role in self._roles.items()
                if role == "observations" and one in self._joins
            ),
            None,
        )

    def _join(self, label: str, members: list[str], names: Sequence[str]) -> None:
        slots = [self._slot(name) for name in members]
        for slot in slots:
            if not slot.parts or bool(slot.after) != bool(slots[0].after):
                fault = slot.unusable or (NOTHING if not slot.parts else f"it has not as many rows as {members[0]}")
                raise LayoutMismatchError(f"{slot.label} can't be joined into {label}: {fault}", f"column {label}")
            if slot.is_padded:
                raise LayoutMismatchError(f"{slot.label} can't be joined into {label}: it is ragged", f"column {label}")
        parts = _joined_parts([fill_missing(slot).column for slot in slots], names)
        following = [fill_missing(slot.after).column for slot in slots if slot.after]
        after = Slot(label, _joined_parts(following, names), boxed=True) if following else None
        per_episode = all(slot.per_episode for slot in slots)
        self._joins[label] = Slot(label, parts, after, boxed=True, per_episode=per_episode), members


def _joined_parts(columns: list[Column], names: Sequence[str]) -> dict[str, Column]:
    """One vector. Among numbers, a code would pass for a quantity, so there each text is a member beside the vector."""
    named = dict(zip(names, columns, strict=True))
    texts = {name: column for name, column in named.items() if annotations_of(column).labels is not None}
    numbers = {name: column for name, column in named.items() if name not in texts}
    if not (texts and numbers):
        return {"": named_vector(named)}
    keys = safe_names(texts)
    vector = {"/" + unused_name("values", lambda one: one in keys.values()): named_vector(numbers)}
    return vector | {f"/{keys[name]}": column for name, column in texts.items()}
