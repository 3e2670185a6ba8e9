"""Windows: which rows are gathered around a drawn row, and what a batch makes of them.

Each is a layer that reads rows from the one below it, and so they combine. What each asks of the next is settled once,
before the first batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from replaycli.arguments import check_choice, checked_count, checked_number
from replaycli.errors import UsageError
from replaycli.padding import LENGTHS, lengths_name, state_names
from replaycli.parts import PARTS, TIMEOUT_PARTS
from replaycli.public import public
from replaycli.sampling.fills import Fills, checked_fill, fills_of, pad
from replaycli.schema import Array, Block, is_next, known_name, members, next_partners, root_of
from replaycli.store.buffer import Buffer, field_names

SUMMED = ("rewards", "costs", PARTS["rewards"], PARTS["costs"])
OUTCOMES = ("next_known", "terminals", "timeouts", PARTS["terminals"], TIMEOUT_PARTS)


class Succession(Protocol):
    """Which row follows which. A chain is rows that directly follow each other within an episode.

    Slots have any shape. A live buffer can answer only what the window's `Needs` called for.
    """

    def ahead(self, slots: Array, rows: int, *, full: bool = False) -> Array:
        """(..., rows): each slot and those after it. A chain's last slot is repeated; `full` says that none is."""

    def behind(self, slots: Array, rows: int) -> Array:
        """(..., rows): each slot comes last, after those before it. A chain's first slot is repeated."""

    def reach(self, slots: Array) -> tuple[Array, Array]:
        """How many rows of its chain are before each slot, and how many after it."""

    def at(self, slots: Array, offsets: Array) -> Array:
        """The slots that are this many rows later, which must be within reach."""

    def episodes(self, slots: Array, count: int) -> Array:
        """(B, count, T): the whole episodes from each slot on. A short one has its last slot repeated."""


@dataclass(frozen=True)
class Needs:
    """What a drawn row needs around it for its window to be valid."""

    ahead: int = 0
    """This many rows after it."""
    behind: int = 0
    """This many rows before it, or all of them back to step 0."""
    episodes: int = 0
    """To be the first row of this many whole episodes."""
    same: str | None = None
    """A chain ends where this field changes."""
    known_next: bool = False
    """A row whose next observation is wanted, but unknown, is a gap in its chain."""
    reads_next: bool = False
    """The next observation is always wanted, even after a terminal."""
    any_row: bool = False
    """Unless `known_next`, a row is drawn whatever its next observation."""
    fields: tuple[str, ...] = ()
    """These are in the batch, whatever the sampler's `fields`."""
    jumps: bool = False
    """`reach` and `at` are used."""
    is_random: bool = False
    """The drawn row does not settle the batch."""


@dataclass(slots=True)
class Draw:
    """One batch, while it is read."""

    slots: Array
    succession: Succession
    generator: np.random.Generator
    extras: Block
    """What the layers say of the batch's items as wholes."""
    touched: list[Array]
    """The slots that have been read."""
    behind: int
    """As in `Needs`."""
    relabelling: tuple[Array, Array] | None = None
    """Which items `Hindsight` relabels, and their goals."""


Read: TypeAlias = Callable[[Draw, Array], Block]
"""Reads some fields at slots of any shape, whose first axis is the batch's."""
Reader: TypeAlias = Callable[[list[str]], Read]
"""Gives the `Read` for these fields."""
Layer: TypeAlias = Callable[[Reader, list[str]], Read]
"""A `Reader`, once it is given the one below."""


class Level(IntEnum):
    """The order of layers, from the stored rows up. A combination has at most one window of each."""

    RELABELLED = 0
    FRAMES = 1
    GOALS = 2
    NSTEP = 3
    TIME_AXIS = 4


@public
class Window(ABC):
    """The base of `Steps`, `NStep`, `FrameStack`, `Episodes`, `Offsets`, `Hindsight` and `Goals`."""

    _level = Level.TIME_AXIS

    @abstractmethod
    def _needs(self) -> Needs: ...

    @abstractmethod
    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        """Check the window against a buffer. `names` are those of the batch's rows, and the layer adds its own."""


@public
@dataclass(frozen=True)
class Steps(Window):
    """The drawn row and those after it: each field is (B, length, ...).

    Only full windows are drawn. With `pad`, any row starts one, and `mask` is true for its real rows. Zeros follow
    them for True, and precede them for "left"; "edge" repeats the last. `fill` gives fields another value to be padded
    with. `same` names a field that must keep one value throughout.
    """

    length: int
    _: KW_ONLY
    pad: bool | str = False
    same: str | None = None
    fill: Mapping[str, ArrayLike] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        checked_count(self.length, "the length of Steps", least=1)
        if self.pad not in (True, False, None):
            check_choice(self.pad, "pad, if it is not True or False,", "left", "edge")
        if checked_fill(self.fill) and not self.pad:
            raise UsageError("Steps without pad= draws only full windows, so there is nothing to fill; add pad=True")

    def __repr__(self) -> str:
        return f"Steps(length={self.length}, pad={self.pad!r}, same={self.same!r}{_shown(self.fill)})"

    def _needs(self) -> Needs:
        return Needs(ahead=0 if self.pad else self.length - 1, same=self.same, known_next=True)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        fills = fills_of(self.fill, buffer, names, zeros=self.pad != "edge")
        return lambda below, names: partial(self._read, fills, below(names))

    def _read(self, fills: Fills, read: Read, draw: Draw, drawn: Array) -> Block:
        slots = draw.succession.ahead(drawn, self.length, full=not self.pad)
        if not self.pad:
            return read(draw, slots)
        mask = _real(slots)
        if self.pad == "left":
            places = np.arange(-self.length, 0) + mask.sum(1, keepdims=True)
            slots, mask = np.take_along_axis(slots, np.maximum(places, 0), 1), places >= 0
        return pad(read(draw, slots), mask, fills)


@public
@dataclass(frozen=True)
class NStep(Window):
    """The drawn row as one transition over `n` steps, or over the m < n that there are before its chain ends.

    Rewards, costs and their parts are discounted sums. Every `next_*` field, `terminals`, `timeouts` and their parts
    are the last step's, and the other fields the first's. `discounts` is gamma**m, so the target is
    `rewards + discounts * ~terminals * value(next_observations)`.
    """

    _level = Level.NSTEP

    n: int
    gamma: float = 0.99

    def __post_init__(self) -> None:
        checked_count(self.n, "the n of NStep", least=1)
        checked_number(self.gamma, "gamma", most=1)

    def _needs(self) -> Needs:
        return Needs(known_next=True)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        names.append("discounts")
        return partial(self._plan, set(filter(_is_outcome, buffer.fields)))

    def _plan(self, outcomes: set[str], below: Reader, names: list[str]) -> Read:
        read_first = below([name for name in names if name not in {*outcomes, *SUMMED, "discounts"}])
        read_last, read_all = (below([name for name in names if name in own]) for own in (outcomes, SUMMED))
        powers = float(self.gamma) ** np.arange(self.n + 1)
        weights = powers[:-1]

        def read(draw: Draw, drawn: Array) -> Block:
            slots, batch = draw.succession.ahead(drawn, self.n), {}
            real = _real(slots)
            # Copying frames empties the processor's caches, so the small work comes first.
            for name, values in read_all(draw, slots).items():
                dtype = np.promote_types(values.dtype, np.float32) if values.dtype.kind == "f" else np.float64
                within = real
                if values.ndim > slots.ndim:
                    within = real.reshape(*drawn.shape, *[1] * (values.ndim - slots.ndim), self.n)
                    values = np.moveaxis(values, drawn.ndim, -1)
                batch[name] = (np.where(within, values, 0) @ weights).astype(dtype)
            dtype = batch["rewards"].dtype if "rewards" in batch else np.float64
            batch["discounts"] = powers.astype(dtype).take(np.add.reduce(real, -1))
            batch |= read_first(draw, drawn) | read_last(draw, slots[..., -1])
            return {name: batch[name] for name in names}

        return read


@public
@dataclass(frozen=True)
class FrameStack(Window):
    """Observations and next observations as (B, frames, ...), oldest first; the other fields are the drawn row's.

    The states' lengths and `_known` flags are stacked with them.
    An episode's first frame is repeated to fill the stack. A row whose earlier frames are lost is not drawn.
    """

    _level = Level.FRAMES

    frames: int

    def __post_init__(self) -> None:
        checked_count(self.frames, "the frames of FrameStack", least=1)

    def _needs(self) -> Needs:
        return Needs(behind=self.frames - 1)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        # A layer above may read states that the batch lacks.
        states = members("observations", buffer.fields) + members("next_observations", buffer.fields)
        stacked = _stacked([*states, *map(lengths_name, states)]) | _stacked(names)
        stacked |= {after: now for now, after in next_partners(buffer.fields).items() if stacked.get(now) == now}
        return partial(self._plan, stacked)

    def _plan(self, stacked: dict[str, str], below: Reader, names: list[str]) -> Read:
        if not (own := {name: stacked[name] for name in names if name in stacked}):
            return below(names)
        current = [name for name, now in own.items() if name == now]
        read_stacks, read_rows = below(current), below([name for name in names if name not in current])
        # Each next state, the field with its earlier frames, and how to read those if the batch lacks them.
        following = [(name, now, None if now in current else below([now])) for name, now in own.items() if name != now]

        def read(draw: Draw, drawn: Array) -> Block:
            slots = draw.succession.behind(drawn, self.frames)
            each: tuple[Any, ...] = (slice(None),) * drawn.ndim
            batch = read_rows(draw, drawn) | read_stacks(draw, slots)
            for name, now, read_earlier in following:
                if read_earlier is None:
                    earlier = batch[now][(*each, slice(1, None))]
                    batch[name] = np.concatenate([earlier, batch[name][(*each, None)]], drawn.ndim)
                else:
                    # Reading one frame too many, to write over it, copies less than joining them would.
                    stack = read_earlier(draw, slots.take(shifted, -1))[now]
                    stack = stack.astype(np.promote_types(stack.dtype, batch[name].dtype), copy=False)
                    stack[(*each, -1)], batch[name] = batch[name], stack
            return {name: batch[name] for name in names}

        shifted = np.append(np.arange(1, self.frames), -1)
        return read


@public
@dataclass(frozen=True)
class Episodes(Window):
    """`count` complete episodes that directly followed each other: each field is (B, count, T, ...).

    The drawn row is the first one's first. T is the batch's longest episode; zeros fill the others, unless `fill` gives
    a field another value, and `mask` is true for real rows. `same` names a field that must keep one value throughout.
    """

    count: int = 1
    _: KW_ONLY
    same: str | None = None
    fill: Mapping[str, ArrayLike] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        checked_count(self.count, "the count of Episodes", least=1)
        checked_fill(self.fill)

    def __repr__(self) -> str:
        return f"Episodes(count={self.count}, same={self.same!r}{_shown(self.fill)})"

    def _needs(self) -> Needs:
        return Needs(episodes=self.count, same=self.same)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        fills = fills_of(self.fill, buffer, names)
        return lambda below, names: partial(self._read, fills, below(names))

    def _read(self, fills: Fills, read: Read, draw: Draw, drawn: Array) -> Block:
        slots = draw.succession.episodes(drawn, self.count)
        return pad(read(draw, slots), _real(slots), fills)


@public
@dataclass(frozen=True)
class Offsets(Window):
    """For each named field or group, its values so many rows after the drawn one: (B, len(offsets), ...).

    `Offsets({"observations": [-1, 0], "actions": range(16)})` is a short history with a chunk of actions. Beyond an
    episode's edge or a gap, the nearest row is repeated, and `mask/NAME` is false. The other fields are the drawn
    row's. Every row can be drawn, so the batch has `next_known` if it has next observations.
    """

    offsets: Mapping[str, Sequence[int]] = field(hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping) or not self.offsets:
            raise UsageError(f"Offsets takes a dict such as {{'actions': range(16)}}, not {self.offsets!r}")
        for name, offsets in self.offsets.items():
            if (own := np.asarray(offsets, object)).ndim != 1 or np.asarray(own.tolist()).dtype.kind != "i":
                raise UsageError(f"the offsets of {name} must be a list of whole numbers, not {offsets!r}")

    def _needs(self) -> Needs:
        return Needs(any_row=True, fields=tuple(self.offsets), jumps=True)

    def _layer(self, buffer: Buffer, names: list[str]) -> Layer:
        chosen = {key: field_names(buffer, [key]) for key in self.offsets}
        named = [name for own in chosen.values() for name in own]
        if twice := [name for name in named if named.count(name) > 1]:
            raise UsageError(f"Offsets names {twice[0]} twice; give each field one list of offsets")
        taken = set(named)
        for own in chosen.values():
            companions = dict.fromkeys(one for name in own for one in _companions(name) if one in names)
            own += [name for name in companions if name not in taken]
            taken.update(own)
        return partial(self._plan, chosen)

    def _plan(self, chosen: dict[str, list[str]], below: Reader, names: list[str]) -> Read:
        read_rest = below([name for name in names if not any(name in own for own in chosen.values())])
        parts = [(f"mask/{key}", below(own), np.array(self.offsets[key], np.int64)) for key, own in chosen.items()]
        read_steps = below(["episode_steps"])

        def read(draw: Draw, drawn: Array) -> Block:
            batch, slots = read_rest(draw, drawn), drawn[:, None]
            before, after = draw.succession.reach(slots)
            if draw.behind:
                # The first rows after a gap have lost their earlier frames.
                before = before - draw.behind * (read_steps(draw, slots)["episode_steps"] > before)
            for mask, read_own, offsets in parts:
                within = np.minimum(np.maximum(offsets, -before), after)
                batch |= read_own(draw, draw.succession.at(slots, within))
                draw.extras[mask] = within == offsets
            return {name: batch[name] for name in names}

        return read


Windows: TypeAlias = Window | Sequence[Window] | None


def layered(window: Windows) -> list[Window]:
    """The windows from the lowest layer up, in whatever order they were given."""
    given = [] if window is None else [window] if isinstance(window, Window) else window
    return sorted(given, key=lambda one: one._level)


def needs_of(window: Windows) -> Needs:
    """What a drawn row needs around it: nothing, without a window."""
    each = [vars(one._needs()) for one in layered(window)]
    # No two windows that combine ask for the same need in different amounts.
    return Needs(**{name: value for needs in each for name, value in needs.items() if value})


def layers_of(window: Windows, buffer: Buffer, names: list[str]) -> list[Layer]:
    """From the lowest up. They add to `names`."""
    return [one._layer(buffer, names) for one in layered(window)]


def _shown(fill: object) -> str:
    return "" if fill is None else f", fill={fill!r}"


def _companions(name: str) -> list[str]:
    """What a field's values can't be read without."""
    flags = ["next_known"] if root_of(name) == "next_observations" else ["discounts"] if name == "rewards" else []
    return [lengths_name(name), known_name(name), *flags]


def _stacked(names: list[str]) -> dict[str, str]:
    """The fields that `FrameStack` stacks, each with the one that has its earlier frames."""
    # Lengths may be asked for without their field. A next state's flag may have no partner to take frames from.
    states = state_names([*names, *(name.removeprefix(f"{LENGTHS}/") for name in names)])
    return {name: now for name, now in states.items() if name in names and (now in names or not _is_flag(name))}


def _is_flag(state: str) -> bool:
    return root_of(state) not in ("observations", "next_observations", LENGTHS)


def _is_outcome(name: str) -> bool:
    """Whether a field tells where a step led."""
    return is_next(name) or name in OUTCOMES


def _real(slots: Array) -> Array:
    """False where a slot only repeats the one before it."""
    real = np.empty(slots.shape, bool)
    real[..., 0] = True
    np.not_equal(slots[..., 1:], slots[..., :-1], out=real[..., 1:])
    return real
