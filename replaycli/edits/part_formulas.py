"""The formulas that `set` adds by itself, so that a whole follows its parts, and flags for each agent their whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from replaycli.edits.formulas import Formula
from replaycli.edits.plan import scan
from replaycli.edits.selection import Bitmask
from replaycli.edits.wholes import remade_whole, whole_field
from replaycli.episodes.succession import episode_starts
from replaycli.expressions import Expression
from replaycli.parts import ALL_PARTS, PARTS, fitted_parts, fitted_timeout_parts, for_each_part, parts_in
from replaycli.reporting import Reporter
from replaycli.schema import Array, Block, Field, known_flag
from replaycli.store.buffer import Buffer


def follower(
    name: str, assigned: Collection[str], fields: Mapping[str, Field], buffer: Buffer, reporter: Reporter
) -> Formula | None:
    """What has to follow an assignment to `name`, if anything. A field that is `assigned` itself follows nothing."""
    for whole, parts in parts_in(fields, ALL_PARTS).items():
        if name not in (whole, parts) or {whole, parts} <= {*assigned}:
            continue
        read = [
            whole,
            parts,
            known_flag(parts, fields),
            *(["terminals", PARTS["terminals"]] if whole == "timeouts" else []),
        ]
        types = {one: fields[one] for one in read if one and one in fields}
        if name == parts:
            types[whole] = whole_field(whole, fields)
            return _Whole(whole, Expression(parts, fields), types[whole], types=types)
        if whole == "timeouts":
            return _TimeoutParts(parts, Expression(whole, fields), fields[parts], types=types)
        if whole == "terminals":
            ended = Bitmask.of(_ended_early(buffer, reporter))
            return _TerminalParts(parts, Expression(whole, fields), fields[parts], types=types, ended=ended)
    return None


@dataclass(frozen=True)
class Follower(Formula, ABC):
    """A formula that the user did not write. Its expression only names the field that it follows."""

    types: Mapping[str, Field] = field(kw_only=True)
    """The fields that it reads."""

    @property
    def inputs(self) -> list[str]:
        return list(self.types)

    def evaluate(self, block: Block, first_row: int, chosen: Array | None = None) -> Array:
        made = self._made(block, first_row)
        if chosen is None:
            return made
        rows = block[self.name].astype(made.dtype)
        rows[chosen] = made[chosen]
        return rows

    @abstractmethod
    def _made(self, block: Block, first_row: int) -> Array:
        """The field in all of the block's rows."""


class _Whole(Follower):
    def _made(self, block: Block, first_row: int) -> Array:
        return remade_whole(self.name, block, self.types)


class _TimeoutParts(Follower):
    def _made(self, block: Block, first_row: int) -> Array:
        return fitted_timeout_parts(block)


@dataclass(frozen=True)
class _TerminalParts(Follower):
    ended: Bitmask = field(kw_only=True)
    """For each agent in each row, its flag if the row is no terminal. That can depend on the row before."""

    def _made(self, block: Block, first_row: int) -> Array:
        terminals, size = for_each_part(block["terminals"], self.field.shape), self.field.size
        ended = self.ended.unpack(first_row * size, (first_row + len(terminals)) * size).reshape(terminals.shape)
        return np.asarray(ended | terminals, self.field.dtype)


def _ended_early(buffer: Buffer, reporter: Reporter) -> Iterator[Array]:
    before, last_id = None, None
    for block in scan(buffer, [PARTS["terminals"], "episode_ids"], reporter):
        parts, ids = block[PARTS["terminals"]], block["episode_ids"]
        yield fitted_parts(parts, np.zeros(len(ids), bool), before, episode_starts(ids, last_id)).reshape(-1) != 0
        before, last_id = parts[-1], ids[-1]
