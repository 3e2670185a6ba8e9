"""The options that every picture takes, and the figure in a result. It needs no matplotlib."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from replaycli.arguments import as_list
from replaycli.errors import UsageError
from replaycli.inputs.comparison import Comparison
from replaycli.reporting import Result, counted
from replaycli.store.buffer import Buffer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = Any

Size: TypeAlias = tuple[float, float]
"""A width and a height in inches."""
LEAST_SIDE_INCHES, MOST_SIDE_INCHES = 0.5, 50


@dataclass(frozen=True)
class Look:
    """None leaves a text or the size to the picture, and an empty text leaves it out."""

    title: str | None = None
    labels: tuple[str, ...] = ()
    xlabel: str | None = None
    ylabel: str | None = None
    size: Size | None = None

    @property
    def texts(self) -> list[str]:
        return list(filter(None, (self.title, *self.labels, self.xlabel, self.ylabel)))

    def names(self, compared: Comparison, buffers: Sequence[Buffer]) -> list[str]:
        """What the picture calls each series' file. Files with nothing to group are in `buffers`, but have none."""
        datasets = [series.dataset for series in compared.series]
        return [self.labels[buffers.index(own.buffer)] if self.labels else own.name for own in datasets]


PLAIN = Look()


def checked_look(
    files: int,
    title: str | None,
    labels: Sequence[str] | None,
    xlabel: str | None,
    ylabel: str | None,
    size: Sequence[float] | None,
) -> Look:
    for flag, text in (("--title", title), ("--xlabel", xlabel), ("--ylabel", ylabel)):
        if not isinstance(text, str | None):
            raise UsageError(f"{flag} takes text, not {text!r}")
    if (names := as_list(labels, "--label")) and len(names) != files:
        raise UsageError(f"give one --label for each file: {counted(len(names), 'label')} for {counted(files, 'file')}")
    return Look(title, tuple(names), xlabel, ylabel, None if size is None else _checked_size(size))


def _checked_size(size: Any) -> Size:
    sides = list(size) if hasattr(size, "__iter__") else []
    if len(sides) != 2 or not all(
        isinstance(side, numbers.Real) and LEAST_SIDE_INCHES <= float(side) <= MOST_SIDE_INCHES for side in sides
    ):
        raise UsageError(
            f"--size takes a width and a height in inches, from {LEAST_SIDE_INCHES} to {MOST_SIDE_INCHES}, such as "
            f"3.3 2.5, not {size!r}"
        )
    return float(sides[0]), float(sides[1])


def chosen(given: str | None, usual: str) -> str:
    return usual if given is None else given


@dataclass(frozen=True, kw_only=True)
class Drawn(Result):
    """The base of the results that have a picture."""

    figure: Figure = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    """matplotlib's figure, to edit and `savefig`. A pickle leaves it out, so that any matplotlib can load that."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "figure"}
