"""The windows that draw a goal from a row's own episode."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from replaycli.arguments import check_choice, checked_number
from replaycli.errors import UsageError
from replaycli.padding import lengths_name
from replaycli.parts import PARTS
from replaycli.public import public
from replaycli.reporting import listed
from replaycli.sampling.windows import Draw, Layer, Level, Needs, Read, Reader, Window
from replaycli.schema import Array, Block, known_name, members, next_partners, root_of
from replaycli.store.buffer import Buffer, field_names


@public
@dataclass(frozen=True)
class Hindsight(Window):
    """Hindsight experience replay (Andrychowicz et al., arXiv 1707.01495). It adds `relabelled` to the batch.

    With the chance `ratio`, `desired` is replaced, in the next observation too, by what a step of the episode
    `achieved`: this or a later one for "future", the last for "final", and any for "episode". The reward is then
    `reward(achieved, desired)`, which takes batches, and is given what the next observation achieved.
    """

    _level = Level.RELABELLED

    achieved: str = "observations/achieved_goal"
    desired: str = "observations/desired_goal"
    _: KW_ONLY
    reward: Callable[[Array, Array], ArrayLike]
    ratio: float = 0.8
    strategy: str = "future"

    def __post_init__(self) -> None:
        checked_number(self.ratio, "ratio", most=1)
        check_choice(self.strategy, "strategy", "future", "final", "episode")
        if not callable(self.reward):
            raise UsageError(f"reward must be a function of achieved and desired goals, not {self.reward!r}")
        try:
            # Some built-in functions have no signature.
            with suppress(ValueError):
                inspect.signature(self.reward).bind(None, None)
        except TypeError:
            raise UsageError(
                "reward must take two arguments; for gymnasium's, write "
                "`lambda achieved, desired: env.unwrapped.compute_reward(achieved, desired, None)`"
            ) from None

    def _needs(self) -> Needs:
        return Needs(known_next=True, reads_next=True, jumps=True, is_random=True)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        achieved, desired = _one_field(buffer, self.achieved), _one_field(buffer, self.desired)
        partners, have, want = next_partners(buffer.fields), buffer.fields[achieved], buffer.fields[desired]
        if achieved not in partners:
            raise UsageError(f"Hindsight needs {achieved} after each step, but {buffer.path} has no next_ field for it")
        if achieved == desired:
            raise UsageError(f"Hindsight needs two fields, but achieved and desired are both {achieved}")
        if (
            have.shape != want.shape
            or have.labels != want.labels
            or not np.can_cast(have.dtype, want.dtype, "same_kind")
        ):
            raise UsageError(f"Hindsight can't put {achieved}, which is {have}, in place of {desired}, which is {want}")
        if marks := [one for name in (achieved, desired) for one in _marks(name) if one in buffer.fields]:
            raise UsageError(f"Hindsight needs goals that are whole in every row, but there is a field {marks[0]}")
        if PARTS["rewards"] in names:
            raise UsageError(f"Hindsight can't relabel {PARTS['rewards']}; leave it out with fields=")
        refuse_clash(["relabelled"], names, "Hindsight")
        reached, replaced = partners[achieved], {desired, partners.get(desired, desired)}

        def plan(below: Reader, names: list[str]) -> Read:
            return partial(read, below(names), below([reached]))

        def read(read_rows: Read, read_reached: Read, draw: Draw, slots: Array) -> Block:
            if draw.relabelling is None:
                chances = draw.generator.random((2, len(draw.slots)))
                draw.extras["relabelled"] = relabelled = chances[0] < self.ratio
                chosen = relabelled.nonzero()[0]
                goals = read_reached(draw, self._goal_slots(draw, chances[1]))[reached]
                draw.relabelling = chosen, goals.take(chosen, 0).astype(want.dtype, copy=False)
            chosen, goals = draw.relabelling
            batch, shape = read_rows(draw, slots), (len(chosen), *slots.shape[1:])
            # One goal serves all the rows of an item.
            if slots.ndim > 1:
                goals = goals.repeat(slots[0].size, 0)
            for name in replaced.intersection(batch):
                batch[name][chosen] = goals.reshape(shape + want.shape)
            if "rewards" in batch:
                if batch["rewards"].dtype.kind != "f":
                    batch["rewards"] = batch["rewards"].astype(np.float64)
                if len(chosen):
                    states = (batch if reached in batch else read_reached(draw, slots))[reached].take(chosen, 0)
                    batch["rewards"][chosen] = self._rewards(states.reshape(goals.shape), goals).reshape(shape)
            return batch

        return plan

    def _goal_slots(self, draw: Draw, chances: Array) -> Array:
        before, after = draw.succession.reach(draw.slots)
        if self.strategy == "final":
            return draw.succession.at(draw.slots, after)
        first = -before if self.strategy == "episode" else 0
        return draw.succession.at(draw.slots, first + (chances * (after + 1 - first)).astype(np.int64))

    def _rewards(self, achieved: Array, desired: Array) -> Array:
        # The function may change its arguments.
        rewards = np.asarray(self.reward(achieved, desired.copy()))
        if rewards.shape not in ((len(desired),), (len(desired), 1)) or rewards.dtype.kind not in "biuf":
            raise UsageError(
                f"the reward function must give a number for each of {len(desired):,} goals, as with axis=-1, but gave "
                f"{rewards.dtype} of shape {rewards.shape}"
            )
        return rewards


@public
@dataclass(frozen=True)
class Goals(Window):
    """Adds `goals`, the value of a field or group `goal_steps` later in the episode.

    The steps are k = 1, 2, ... with the chance (1 - gamma) gamma**(k - 1), but stop at the last state that is known.
    That is the last row's next observation, or else its own, so that `goal_steps` is 0 for such a row.
    """

    _level = Level.GOALS

    field: str = "observations"
    gamma: float = 0.99

    def __post_init__(self) -> None:
        if checked_number(self.gamma, "gamma", most=1) == 1:
            raise UsageError("the gamma of Goals must be below 1")

    def _needs(self) -> Needs:
        return Needs(jumps=True, is_random=True)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        keys, partners = goal_keys(self, buffer), next_partners(buffer.fields)
        states, added = list(keys), [*keys.values(), "goal_steps"]
        refuse_clash(["goals", *added], names, "Goals")
        names += added
        # Only a state has a flag that says whether its next value is a placeholder.
        has_final = root_of(states[0]) == "observations" and all(name in partners for name in states)
        finals = [partners[name] for name in states] if has_final else []
        flags = [name for name in ["next_known"] if name in buffer.fields]

        def plan(below: Reader, names: list[str]) -> Read:
            read_rows = below([name for name in names if name not in added])
            return (
                partial(read, read_rows, below(states), below(finals + flags)) if "goal_steps" in names else read_rows
            )

        def read(read_rows: Read, read_states: Read, read_finals: Read, draw: Draw, slots: Array) -> Block:
            batch = read_rows(draw, slots)
            wanted, after = draw.generator.geometric(1 - self.gamma, slots.shape), draw.succession.reach(slots)[1]
            steps = np.minimum(wanted, after)
            later = draw.succession.at(slots, steps)
            goals, beyond = read_states(draw, later), wanted > after
            if finals and beyond.any():
                last = read_finals(draw, later[beyond])
                known = last.get("next_known", np.ones(beyond.sum(), bool))
                beyond[beyond] = known
                steps += beyond
                for name, final in zip(states, finals, strict=True):
                    goals[name][beyond] = last[final][known]
            return batch | {key: goals[name] for name, key in keys.items()} | {"goal_steps": steps}

        return plan


def goal_keys(window: Goals, buffer: Buffer) -> dict[str, str]:
    """The batch's key for each field that goals are read from, with their lengths and flags."""
    # A short form stands for a name of as many parts.
    depth = window.field.count("/") + 1
    keys = {name: "/".join(["goals", *name.split("/")[depth:]]) for name in field_names(buffer, [window.field])}
    marks = (pair for name, key in keys.items() for pair in zip(_marks(name), _marks(key), strict=True))
    return keys | {name: key for name, key in marks if name in buffer.fields}


def refuse_clash(keys: Iterable[str], names: Iterable[str], adder: str) -> None:
    """Refuse a batch that would have a field, or a group, with the name of a key that is added to it."""
    for key in keys:
        if members(key, names):
            raise UsageError(
                f"{adder} adds `{key}` to the batch, but that is a field too; leave it out with fields=, or rename it"
            )


def _one_field(buffer: Buffer, name: str) -> str:
    found = field_names(buffer, [name])
    if len(found) > 1:
        raise UsageError(f"a goal is one field, but {name} is a group; choose from {listed(found)}")
    return found[0]


def _marks(name: str) -> tuple[str, str]:
    """The fields that would say how much of this one is real."""
    return lengths_name(name), known_name(name)
