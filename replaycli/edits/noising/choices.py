"""Noise for discrete fields: another of their values at random, or a flag turned over."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from replaycli.card import SPACE_KEYS
from replaycli.edits.noising.plan import NoisePlan
from replaycli.edits.plan import Counts, scan
from replaycli.edits.selection import RandomKeys
from replaycli.errors import InputError, UsageError
from replaycli.expressions.errors import type_of
from replaycli.labels import texts_of
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import Array, Block, Field, root_of
from replaycli.spaces import bounds_of, leaf_spaces, parse_space
from replaycli.store.buffer import Buffer
from replaycli.store.fillers import EditFillers

MOST_CHOICES, MOST_DIMENSIONS = 1 << 22, 1 << 12
MOST_SHOWN = 8


@dataclass(frozen=True)
class ChoiceNoise(NoisePlan):
    """Gives each value that is hit another of its dimension's choices, all equally likely. A flag has one other."""

    choices: Mapping[str, list[Array]]
    """For each field, each dimension's values in ascending order."""
    mask: str | None
    """The field that says, along its last axis, which of the values from 0 each row may take."""
    flips: bool

    @property
    def action(self) -> str:
        return f"flipping {listed(self.names)}" if self.flips else f"drawing another value for {listed(self.names)}"

    def reads(self, name: str) -> bool:
        return name == self.mask or super().reads(name)

    def within_spaces(self, buffer: Buffer) -> list[str]:
        """The fields whose choices all lie in the card's space for them, which then stays true."""
        spaces = {name: ranges for name in self.names if (ranges := _declared(buffer, name))}
        return [
            name
            for name, ranges in spaces.items()
            if all(np.isin(own, allowed).all() for own, allowed in zip(self.choices[name], ranges, strict=True))
        ]

    def report(self, counts: Counts, reporter: Reporter) -> None:
        if (self.hit is None or self.hit.count) and (same := [one for one in self.names if not counts["changed", one]]):
            reporter.warn(f"the noise changes no value of {listed(same)}, which has no other choice in the rows hit")
        super().report(counts, reporter)

    def _draws(self, name: str, start: int, stop: int) -> Array:
        field = self.fields[name]
        keys = RandomKeys(self.seed, "noise choice", zlib.crc32(name.encode()))
        drawn = keys.of(np.arange(start * field.size, stop * field.size))
        return ((drawn >> np.uint64(11)) * 2.0**-53).reshape(-1, *field.shape)

    def _noised(self, name: str, block: Block, draws: Array, where: Array, counts: Counts) -> Array:
        values = block[name].reshape(len(draws), -1)
        if self.mask is None:
            others = np.column_stack([*map(_another, values.T, draws.reshape(values.shape).T, self.choices[name])])
        else:
            flags = block[self.mask].reshape(*values.shape, -1)
            if len(odd := flags[(allowed := flags != 0) & (flags != 1)]):
                raise InputError(
                    f"--mask takes flags that are true for what is allowed, and {self.mask} holds {odd[0]}"
                )
            passed = (allowed & (np.arange(allowed.shape[2]) != values[..., None])).cumsum(axis=2, dtype=np.int32)
            places = (passed > draws.reshape(*values.shape, 1) * passed[..., -1:]).argmax(axis=2)
            others = np.where(passed[..., -1] > 0, places.astype(values.dtype), values)
        return np.where(where.reshape(len(values), -1), others, values).reshape(block[name].shape)


def _another(values: Array, draws: Array, choices: Array) -> Array:
    """A value that is none of the choices, such as NaN, stays."""
    if len(choices) < 2:
        return values
    places = np.searchsorted(choices, values).clip(max=len(choices) - 1)
    others = choices[(places + 1 + (draws * (len(choices) - 1)).astype(np.int64)) % len(choices)]
    return np.where(choices[places] == values, others, values)


def mask_width(buffer: Buffer, names: list[str], mask: str) -> int:
    """How many choices a mask has. It must have a list of flags for each value of the one field to change."""
    if mask not in buffer.fields:
        raise UsageError(f"--mask takes one field, and {mask} is a group")
    own, flags = buffer.fields[names[0]], buffer.fields[mask]
    if len(names) > 1:
        raise UsageError(f"--mask is for one field, not for {listed(names)}; name it with --field")
    if not flags.shape or flags.size != own.size * flags.shape[-1]:
        raise UsageError(f"--mask needs a list of flags for each value of {names[0]} ({own}), and {mask} is {flags}")
    return flags.shape[-1]


def choices_of(buffer: Buffer, name: str, count: int | None, reporter: Reporter, *, flips: bool) -> list[Array]:
    """For each dimension: 0 up to `count`, or what the field's type or the card allows, or else the values it holds."""
    field = buffer.fields[name]
    if count and count > (most := _most_choices(field)):
        raise UsageError(f"{name} is {type_of(field)}, with room for {counted(most, 'choice')}, not for {count:,}")
    if field.dtype == bool:
        return [np.array([False, True])] * field.size
    if field.size > MOST_DIMENSIONS:
        raise UsageError(f"{name} has {field.size:,} values a row, too many to be discrete; use --std or --uniform")
    seen = _values_in(buffer, name, reporter)
    if (ranges := [range(count or 2)] * field.size if count or flips else _declared(buffer, name)) is None:
        shown = {listed(own if field.labels is None else texts_of(own, field.labels), MOST_SHOWN) for own in seen}
        what = shown.pop() if len(shown) == 1 else "those of each dimension"
        reporter.note(f"the choices for {name} are the values that it holds: {what}; --choices N gives 0 to N - 1")
        return seen
    for own, allowed in zip(seen, ranges, strict=True):
        if len(allowed) > MOST_CHOICES:
            raise UsageError(f"the card gives {name} {len(allowed):,} choices, which are too many; give --choices")
        if len(strays := own[(own < allowed.start) | (own >= allowed.stop)]):
            way_out = "--mode another draws among its values" if flips else "--choices or --mask must cover it"
            raise InputError(f"{name} holds {strays[0]}, and not only {allowed.start} to {allowed[-1]}; {way_out}")
    return [np.arange(own.start, own.stop, dtype=field.dtype) for own in ranges]


def _most_choices(field: Field) -> int:
    if field.labels is not None:
        return len(field.labels)
    kind = field.dtype.kind
    most = 2 if kind == "b" else 2 ** np.finfo(field.dtype).nmant if kind == "f" else np.iinfo(field.dtype).max + 1
    return int(min(most, MOST_CHOICES))


def _declared(buffer: Buffer, name: str) -> list[range] | None:
    """By the card's space, if that is discrete."""
    with suppress(KeyError, ValueError):
        leaf = leaf_spaces(parse_space(buffer.card[SPACE_KEYS[root_of(name)]]), root_of(name))[name]
        if leaf["type"] in ("Discrete", "MultiDiscrete", "MultiBinary"):
            low, high = (np.broadcast_to(np.ravel(bound), buffer.fields[name].size) for bound in bounds_of(leaf))
            return list(map(range, low.tolist(), (high + 1).tolist()))
    return None


def _values_in(buffer: Buffer, name: str, reporter: Reporter) -> list[Array]:
    """Each dimension's distinct values, without fillers. Refuses a field that is not discrete."""
    field, fillers = buffer.fields[name], EditFillers(buffer.fields)
    seen, is_one_hot = [np.empty(0, field.dtype)] * field.size, field.size > 1
    for block in scan(buffer, [name, *fillers.inputs(name)], reporter):
        rows, real = block[name].reshape(len(block[name]), -1), fillers.real(name, block)
        counts = np.isfinite(rows) & (True if real is None else real.reshape(rows.shape))
        if field.labels and "" in field.labels:
            counts &= rows != field.labels.index("")
        seen = [np.union1d(old, column[kept]) for old, column, kept in zip(seen, rows.T, counts.T, strict=True)]
        is_one_hot = is_one_hot and bool(((rows != 0).sum(axis=1) == 1).all() and (rows.sum(axis=1) == 1).all())
        if sum(map(len, seen)) > MOST_CHOICES or any((own % 1).any() for own in seen):
            raise InputError(f"{name} is not discrete: it has fractions, or too many values; use --std or --uniform")
    if is_one_hot:
        raise InputError(
            f"{name} is one-hot, in all {counted(len(buffer), 'row')}; first make it one number, with "
            f"replaycli set FILE '{name} = int(argmax({name}))'"
        )
    return seen
