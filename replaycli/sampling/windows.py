"""Windows: which rows are gathered around a drawn row, and what a batch makes of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, get_type_hints

import numpy as np

from replaycli.arguments import checked_count, checked_number
from replaycli.errors import UsageError
from replaycli.padding import LENGTHS, state_names
from replaycli.parts import PARTS, TIMEOUT_PARTS
from replaycli.public import public
from replaycli.schema import Array, Block, is_next, root_of

Fetch: TypeAlias = Callable[[Iterable[str], Array], Block]
"""Reads some fields at slots of any shape."""

SUMMED = ("rewards", "costs", PARTS["rewards"], PARTS["costs"])
OUTCOMES = ("next_known", "terminals", "timeouts", PARTS["terminals"], TIMEOUT_PARTS)
# How `--window` reads an option of each type. A flag is given by its name alone.
OPTION_READERS: dict[object, Any] = {bool: {"": True}.__getitem__, int: int, float: float, str | None: str}


class RowSuccession(Protocol):
    """Which row follows which. A chain is rows that directly follow each other within an episode."""

    def ahead(self, slots: Array, rows: int) -> Array:
        """(B, rows): each slot and those after it. Where the chain ends, its last slot is repeated."""

    def behind(self, slots: Array, rows: int) -> Array:
        """(B, rows): each slot comes last, after those before it. Where the chain starts, its first is repeated."""


class EpisodeSuccession(Protocol):
    """Which episode follows which."""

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
    """A chain ends before a row whose next observation is wanted, but unknown."""


@public
class Window(ABC):
    """The base of `Steps`, `NStep`, `FrameStack` and `Episodes`."""

    # How `--window` spells it.
    _syntax = ""

    @abstractmethod
    def _needs(self) -> Needs: ...

    @abstractmethod
    def _read(self, succession: Any, fetch: Fetch, names: list[str], drawn: Array) -> tuple[Block, Array]:
        """See `read_windows`. The succession is of the kind that the window's needs call for."""


@public
@dataclass(frozen=True)
class Steps(Window):
    """The drawn row and those after it: each field is (B, length, ...).

    Only full windows are drawn. With `pad`, any row starts one, zeros fill it, and `mask` is true for its real rows.
    `same` names a field that must keep one value throughout.
    """

    _syntax = "steps:L[,pad][,same=FIELD]"

    length: int
    _: KW_ONLY
    pad: bool = False
    same: str | None = None

    def __post_init__(self) -> None:
        checked_count(self.length, "the length of Steps", least=1)

    def _needs(self) -> Needs:
        return Needs(ahead=0 if self.pad else self.length - 1, same=self.same, known_next=True)

    def _read(self, succession: RowSuccession, fetch: Fetch, names: list[str], drawn: Array) -> tuple[Block, Array]:
        slots = succession.ahead(drawn, self.length)
        batch = fetch(names, slots)
        return (_padded(batch, slots) if self.pad else batch), slots


@public
@dataclass(frozen=True)
class NStep(Window):
    """The drawn row as one transition over `n` steps, or over the m < n that there are before its chain ends.

    Rewards, costs and their parts are discounted sums. Every `next_*` field, `terminals`, `timeouts` and their parts
    are the last step's, and the other fields the first's. `discounts` is gamma**m, so the target is
    `rewards + discounts * ~terminals * value(next_observations)`.
    """

    _syntax = "nstep:N[,gamma=G]"

    n: int
    gamma: float = 0.99

    def __post_init__(self) -> None:
        checked_count(self.n, "the n of NStep", least=1)
        checked_number(self.gamma, "gamma", most=1)

    def _needs(self) -> Needs:
        return Needs(known_next=True)

    def _read(self, succession: RowSuccession, fetch: Fetch, names: list[str], drawn: Array) -> tuple[Block, Array]:
        slots = succession.ahead(drawn, self.n)
        summed = [name for name in names if name in SUMMED]
        last = [name for name in names if _is_outcome(name)]
        batch = fetch([name for name in names if name not in summed + last], slots[:, 0]) | fetch(last, slots[:, -1])
        real, powers = _real(slots), float(self.gamma) ** np.arange(self.n + 1)
        for name, values in fetch(summed, slots).items():
            dtype = np.result_type(values.dtype, np.float32) if values.dtype.kind == "f" else np.float64
            steps_last = values if values.ndim == 2 else np.moveaxis(values, 1, -1)
            within = real.reshape(len(real), *[1] * (values.ndim - 2), self.n)
            batch[name] = (np.where(within, steps_last, 0) @ powers[:-1]).astype(dtype)
        discounts = powers.take(real.sum(1)).astype(batch["rewards"].dtype if "rewards" in batch else np.float64)
        return {name: batch[name] for name in names} | {"discounts": discounts}, slots


@public
@dataclass(frozen=True)
class FrameStack(Window):
    """Observations and next observations as (B, frames, ...), oldest first; the other fields are the drawn row's.

    The states' lengths and `_known` flags are stacked with them.
    An episode's first frame is repeated to fill the stack. A row whose earlier frames are lost is not drawn.
    """

    _syntax = "frames:K"

    frames: int

    def __post_init__(self) -> None:
        checked_count(self.frames, "the frames of FrameStack", least=1)

    def _needs(self) -> Needs:
        return Needs(behind=self.frames - 1)

    def _read(self, succession: RowSuccession, fetch: Fetch, names: list[str], drawn: Array) -> tuple[Block, Array]:
        slots = succession.behind(drawn, self.frames)
        stacked = _stacked(tuple(names))
        stacks = fetch(dict.fromkeys(stacked.values()), slots)
        batch = fetch([name for name in names if name not in stacks], slots[:, -1])
        for name, now in stacked.items():
            if name not in stacks:
                batch[name] = np.concatenate([stacks[now][:, 1:], batch[name][:, None]], 1)
        return {name: stacks[name] if name in stacks else batch[name] for name in names}, slots


@public
@dataclass(frozen=True)
class Episodes(Window):
    """`count` complete episodes that directly followed each other: each field is (B, count, T, ...).

    The drawn row is the first one's first. T is the batch's longest episode; zeros fill the others, and `mask` is true
    for real rows. `same` names a field that must keep one value throughout.
    """

    _syntax = "episodes:K[,same=FIELD]"

    count: int = 1
    _: KW_ONLY
    same: str | None = None

    def __post_init__(self) -> None:
        checked_count(self.count, "the count of Episodes", least=1)

    def _needs(self) -> Needs:
        return Needs(episodes=self.count, same=self.same)

    def _read(self, succession: EpisodeSuccession, fetch: Fetch, names: list[str], drawn: Array) -> tuple[Block, Array]:
        slots = succession.episodes(drawn, self.count)
        return _padded(fetch(names, slots), slots), slots


def needs_of(window: Window | None) -> Needs:
    """What a drawn row needs around it: nothing, without a window."""
    return Needs() if window is None else window._needs()


def read_windows(
    window: Window, succession: RowSuccession | EpisodeSuccession, fetch: Fetch, names: list[str], drawn: Array
) -> tuple[Block, Array]:
    """The batch of these fields around the drawn slots, and all the slots that it was read from."""
    return window._read(succession, fetch, names, drawn)


def parse_window(text: str) -> Window:
    """A window from text such as `steps:32,pad`, `nstep:3,gamma=0.9`, `frames:4` or `episodes:5,same=task_id`."""
    kinds: dict[str, Any] = {kind._syntax.partition(":")[0]: kind for kind in Window.__subclasses__() if kind._syntax}
    keyword, _, rest = text.partition(":")
    size, *options = (part.strip() for part in rest.split(","))
    try:
        kind, settings = kinds[keyword.strip().lower().replace("framestack", "frames")], {}
        for option in options:
            name, _, value = option.partition("=")
            settings[name] = OPTION_READERS[get_type_hints(kind)[name]](value)
        window: Window = kind(int(size), **settings)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError):
        *others, last = (kind._syntax for kind in kinds.values())
        raise UsageError(f"{text!r} is not a window; write {', '.join(others)} or {last}") from None
    return window


@lru_cache(maxsize=64)
def _stacked(names: tuple[str, ...]) -> dict[str, str]:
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
    real = np.ones(slots.shape, bool)
    np.not_equal(slots[..., 1:], slots[..., :-1], out=real[..., 1:])
    return real


def _padded(batch: Block, slots: Array) -> Block:
    mask = _real(slots)
    filler = np.nonzero(~mask)
    for values in batch.values():
        values[filler] = 0
    return batch | {"mask": mask}
