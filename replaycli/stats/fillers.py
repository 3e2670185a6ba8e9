"""The zeros that stand for no value: the padding of ragged fields, and what an absent agent holds."""

from collections.abc import Mapping

import numpy as np

from replaycli.expressions import Expression
from replaycli.padding import is_real, ragged_fields
from replaycli.schema import Array, Block, Field, known_name, next_partners


class Fillers:
    """Finds the values that statistics leave out. `lengths` and `flags` name the fields that mark them, by field."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.lengths = ragged_fields(fields)
        self.flags = {
            name: known_name(name) for name, own in fields.items() if _marks(fields.get(known_name(name)), own)
        }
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
            # A user's own flag can be false beside real values.
            known = block[self.flags[name]]
            present = known | rows.any(axis=tuple(range(known.ndim, rows.ndim)))
            real = real & present.reshape(known.shape + (1,) * (rows.ndim - known.ndim))
        return np.broadcast_to(real, rows.shape).copy()

    def real_results(self, expression: Expression, block: Block) -> Array | None:
        """As `real`, for an expression that only picks from a field. What is computed from fillers is a real value."""
        if expression.source is None or (real := self.real(expression.source, block)) is None:
            return None
        return expression.evaluate({expression.source: real}).astype(bool)


def _marks(flag: Field | None, field: Field) -> bool:
    """Whether this is a flag for each row of the field, or for each agent in it. Absent text has its own label."""
    if flag is None or field.labels is not None:
        return False
    return flag.dtype == bool and flag.shape == field.shape[: len(flag.shape)]
