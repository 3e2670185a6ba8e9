"""The zeros that stand for no value: the padding of ragged fields, and what an absent agent holds."""

from collections.abc import Mapping

import numpy as np

from replaycli.expressions import Expression
from replaycli.padding import is_real, ragged_fields
from replaycli.parts import parts_in
from replaycli.schema import Array, Block, Field, known_flag, known_name, members, next_partners


class Fillers:
    """Finds the values that statistics and edits leave out. `lengths` and `flags` name what marks them, by field."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.lengths = ragged_fields(fields)
        # Absent text has its own label.
        numbers = [name for name, own in fields.items() if own.labels is None]
        self.flags = {name: flag for name in numbers if (flag := known_flag(name, fields))}
        # An agent that is absent from a row has no next observation either.
        partners = {later: self.flags[now] for now, later in next_partners(fields).items() if now in self.flags}
        self.flags = partners | self.flags

    def inputs(self, name: str | None) -> list[str]:
        """What a block must hold beside this field. Nothing, if the field has no fillers."""
        return [marks[name] for marks in (self.lengths, self.flags) if name in marks]

    def real(self, name: str, block: Block) -> Array | None:
        """Flags in the shape of the field's rows, which are false for its fillers; None if it can have none."""
        if not self.inputs(name):
            return None
        rows = block[name]
        real = is_real(rows, block[self.lengths[name]]) if name in self.lengths else np.True_
        if name in self.flags:
            present = ~is_filler(rows, block[self.flags[name]])
            real = real & present.reshape(present.shape + (1,) * (rows.ndim - present.ndim))
        return np.broadcast_to(real, rows.shape).copy()

    def real_results(self, expression: Expression, block: Block) -> Array | None:
        """As `real`, for an expression that only picks from a field. What is computed from fillers is a real value."""
        if expression.source is None or (real := self.real(expression.source, block)) is None:
            return None
        return expression.evaluate({expression.source: real}).astype(bool)


class EditFillers(Fillers):
    """The values that an edit leaves as they are.

    They include an absent agent's reward and cost, which statistics count so that the parts add up to the whole.
    """

    def __init__(self, fields: Mapping[str, Field]) -> None:
        super().__init__(fields)
        # A partner's flag is no proof: the first value of an agent that joins may be 0.
        self.flags = {name: flag for name, flag in self.flags.items() if flag == known_name(name)}
        self._agents: dict[str, dict[int, list[str]]] = {}
        for name in parts_in(fields).values():
            for place, agent in enumerate(fields[name].names or ()):
                if flags := [
                    flag for one in members(f"observations/{agent}", fields) if (flag := known_flag(one, fields))
                ]:
                    self._agents.setdefault(name, {})[place] = flags

    def inputs(self, name: str | None) -> list[str]:
        return [*super().inputs(name), *(flag for own in self._agents.get(name or "", {}).values() for flag in own)]

    def real(self, name: str, block: Block) -> Array | None:
        if (real := super().real(name, block)) is not None:
            for place, flags in self._agents.get(name, {}).items():
                seen = np.column_stack([block[flag].reshape(len(real), -1) for flag in flags]).any(axis=1)
                real[:, place] &= ~is_filler(block[name][:, place], np.asarray(seen))
        return real


def is_filler(rows: Array, known: Array) -> Array:
    """Flags in the shape of `known`, for where that is false and all values are 0 or NaN.

    A user's own `goal_known` can be false beside real goals, so the flag alone does not make a filler.
    """
    found = ~known
    doubtful = rows[found]
    found[~known] = ((doubtful == 0) | (doubtful != doubtful)).all(axis=tuple(range(1, doubtful.ndim)))
    return found
