"""Finds which axis of some MATLAB matrices runs over time: the first, or as often the last."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from replaycli.sources.matlab.values import Shape
from replaycli.sources.names import END_ROLES

FIRST, LAST = "first", "last"
CORE = {"observations", "actions"}
# One step's action may by chance be as long as an axis of its state.
MOST_ACTION_VALUES = 16


class Variable(NamedTuple):
    """A variable's distinct shapes, without axes of length 1. It has several if it stands in an array's elements."""

    shapes: frozenset[Shape]
    role: str | None
    is_repeated: bool
    """Whether it stands in an array's elements."""
    is_wanted: bool
    """Whether the user has named it as a column."""

    @property
    def largest(self) -> Shape:
        return max(self.shapes, key=lambda shape: (math.prod(shape), shape))

    def ends(self, pin: str) -> dict[str, int]:
        """The lengths of the axes that could be time. Of episodes that differ in length, it is the one that differs."""
        shape = self.largest
        ends = {FIRST: shape[0], LAST: shape[-1]} if len(shape) > 1 else {FIRST: shape[0]} if shape else {}
        alike = [one for one in self.shapes if len(one) == len(shape)]
        varying = [end for end, axis in ((FIRST, 0), (LAST, -1)) if len({one[axis] for one in alike if one}) > 1]
        known = pin or (varying[0] if len(varying) == 1 else "")
        return {known: ends[known]} if known and len(shape) > 1 else ends


class TimeAxes(NamedTuple):
    steps: int
    moved: Mapping[str, int]
    """For each variable that runs over time, how many of its last axes belong in front."""
    doubt: str = ""
    """What is ambiguous, if this is only the likeliest."""


def time_axes(variables: Mapping[str, Variable], pin: str = "") -> TimeAxes | None:
    """The axis that variables side by side share, or None if they share none, as the values of one step don't.

    `pin` is FIRST or LAST, if the user has said which it is.
    """
    ends = {name: own for name, one in variables.items() if (own := one.ends(pin))}
    if not ends or _are_steps(variables):
        return None
    named = [name for name in ends if variables[name].is_wanted]
    named = named if len(named) > 1 else [name for name in ends if variables[name].role]
    judges = named if len(named) > 1 else list(ends)
    # A system's A, B, C and D have the names of roles too, and share an axis with its states, but they are small.
    weights = {name: math.prod(variables[name].largest) if len(named) > 1 else 1 for name in judges}

    def fitting(name: str, steps: int) -> list[str]:
        # Observations may have one more than there are steps.
        exact = [end for end, size in ends[name].items() if size == steps]
        return exact or [end for end, size in ends[name].items() if size == steps + 1]

    def support(steps: int) -> tuple[int, int]:
        exact = sum(steps in ends[name].values() for name in judges)
        return sum(weights[name] for name in judges if fitting(name, steps)), exact

    lengths = sorted({size for name in judges for size in ends[name].values()}, reverse=True)
    best = max(map(support, lengths))
    steps, *rivals = [size for size in lengths if support(size) == best]
    fits = {name: found for name in ends if (found := fitting(name, steps))}
    if _are_regular(variables):
        roles, timed = {one.role for one in variables.values()}, {variables[name].role for name in fits}
        is_chance = steps <= MOST_ACTION_VALUES and "rewards" not in timed and not pin
        if is_chance or ("observations" in roles and not timed >= CORE):
            return None
    if moved := _with_episodes_last({name: variables[name] for name in fits}, judges, pin):
        return TimeAxes(steps, moved)
    # A square matrix goes the way of the others.
    usual = {found[0] for name, found in fits.items() if len(found) == 1 and len(variables[name].largest) > 1}
    moved = {name: int(found == [LAST] or (LAST in found and usual == {LAST})) for name, found in fits.items()}
    square = [name for name in judges if len(fits.get(name, ())) > 1 and len(usual) != 1]
    if rivals and any(len(variables[name].largest) > 1 for name in judges):
        return TimeAxes(steps, moved, f"there could be {steps:,} steps or {rivals[0]:,}")
    return TimeAxes(steps, moved, f"either end of {square[0]} would fit" if square else "")


def _are_steps(variables: Mapping[str, Variable]) -> bool:
    """Whether the variables are those of one step: in an array, with one number for the action, reward or flag."""
    roles: dict[str | None, bool] = {}
    for one in variables.values():
        roles[one.role] = roles.get(one.role, True) and one.shapes == {()}
    single = next((roles[role] for role in ("rewards", *END_ROLES) if role in roles), False)
    return _are_regular(variables) and (single or roles.get("actions", False))


def _are_regular(variables: Mapping[str, Variable]) -> bool:
    """Whether they have one shape in all the elements of an array, which may then be steps as well as episodes."""
    named = [one for one in variables.values() if one.role] or variables.values()
    return all(one.is_repeated and len(one.shapes) == 1 for one in named)


def _with_episodes_last(variables: Mapping[str, Variable], judges: list[str], pin: str) -> dict[str, int]:
    """Beside rewards of steps x episodes, observations may be 4 x steps x episodes, or steps x 4 x episodes."""
    shapes = {name: one.largest for name, one in variables.items()}
    rewards = next((shapes[name] for name, one in variables.items() if one.role == "rewards"), ())
    if pin == FIRST or len(rewards) != 2:
        return {}
    both = [name for name, shape in shapes.items() if shape[-2:] in (rewards, (rewards[0] + 1, rewards[1]))]
    is_shown = any(len(shapes[name]) > 2 and shapes[name][:2] != rewards for name in both)
    if is_shown and set(judges) <= set(both):
        return dict.fromkeys(both, 2)
    around = [name for name, shape in shapes.items() if shape[-1] == rewards[1] and shape[0] - rewards[0] in (0, 1)]
    is_shown = any(len(shapes[name]) > 2 and shapes[name][1] != rewards[1] for name in around)
    return dict.fromkeys(around, 1) if is_shown and set(judges) <= set(around) else {}
