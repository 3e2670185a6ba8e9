"""The values that pass between the steps of reading: the user's options, the layout, and the source that results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from replaycli.card import Card
from replaycli.errors import LayoutError
from replaycli.reporting import Assignment
from replaycli.schema import Block, Field
from replaycli.sources.facts import Fact

# What the levels of nested data may run over. `fields` are the members of a record, and `columns` the last axis of one
# array.
EPISODES, ENVIRONMENTS, TIME, WINDOW, FIELDS, COLUMNS = "episodes environments time window fields columns".split()  # noqa: SIM905

Axes = tuple[str, ...]
ROWS = (TIME, FIELDS)
WINDOWS = (TIME, WINDOW, FIELDS)
ROWS_BY_STEP = (TIME, ENVIRONMENTS, FIELDS)
EPISODES_OF_ROWS = (EPISODES, TIME, FIELDS)
EPISODES_OF_COLUMNS = (EPISODES, FIELDS, TIME)
WHOLE_COLUMNS = (FIELDS, TIME)
COLUMNS_OF_EPISODES = (FIELDS, EPISODES, TIME)
PACKED_ROWS = (TIME, COLUMNS)
PACKED_EPISODES = (EPISODES, TIME, COLUMNS)
NESTINGS = (
    *(ROWS, WINDOWS, ROWS_BY_STEP, EPISODES_OF_ROWS, EPISODES_OF_COLUMNS),
    *(WHOLE_COLUMNS, COLUMNS_OF_EPISODES, PACKED_ROWS, PACKED_EPISODES),
)

# What holds the agents, besides one of the axes or a column that names each row's: each value, the whole of what is
# selected, or the rows in turn.
VALUES, FILE, TURNS = "values", "file", "turns"
HOLDERS = (VALUES, FILE, EPISODES, TIME, FIELDS, TURNS)

# The words that `written`, `lengths` and `cursor` take, besides numbers and names.
ALL, NONE, NONBLANK, UNKNOWN = "all", "none", "nonblank", "unknown"

ORDERS = ("chained", "gapped", "moved", "shuffled", "assumed", "numbered")
CHAINED, GAPPED, MOVED, SHUFFLED, ASSUMED, NUMBERED = ORDERS


@dataclass(frozen=True)
class Layout:
    """The fields are applied in this order. `layout_file` describes each, and writes and reads them as text."""

    encoding: str = ""
    separator: str = ""
    header: int = 0
    decimal: str = ""
    dates: str = ""
    text: tuple[str, ...] = ()
    """These first six say how a text file is spelled. Whatever is left empty is found in each file."""
    time_axis: str = ""
    blank_chunks: bool = False
    select: str = ""
    library: str = ""
    axes: Axes = ROWS
    agents: str = ""
    inside: str = ""
    partition: str = ""
    parts: bool = False
    grouped: bool = False
    step: str = ""
    written: str = ALL
    lengths: str = ""
    cursor: str = NONE
    environments: int = 1
    final_rows: bool = False
    last_steps: str = ""
    offsets: tuple[tuple[str, int], ...] = ()
    columns: tuple[tuple[str, str], ...] = ()
    """(label, role) pairs. A role is a field's name or one of those in `names`. Other columns are kept as extras."""
    ragged: bool = False
    unscale_actions: bool = False
    bandit: bool = False
    order: str = CHAINED
    time_limit: int = 0
    ends: str = "timeout"

    @property
    def nesting(self) -> Axes:
        """The axes as the containers nest: environments outside time are held as episodes are."""
        axes = self.axes[:-1] if self.axes[-1] == ENVIRONMENTS else self.axes
        return axes if axes == ROWS_BY_STEP else tuple(EPISODES if axis == ENVIRONMENTS else axis for axis in axes)

    def label_of(self, role: str) -> str | None:
        """The label of the column that has a role, if any has."""
        return next((label for label, roles in self.columns if role in roles.split("+")), None)


class LayoutMismatchError(LayoutError):
    """The data does not fit a field of the layout, or its `column LABEL`. `key` says which.

    `advice` is the flags of convert that the message gives as the way out.
    """

    def __init__(self, message: str, key: str = "", advice: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.key, self.advice = key, advice


@dataclass(frozen=True)
class ReadOptions:
    """What the user has specified, so that it is not detected."""

    pins: Mapping[str, Any] = field(default_factory=dict)
    """Values for fields of the `Layout`."""
    lines: Mapping[str, str] = field(default_factory=dict)
    """Where each pin, and each `column LABEL`, was written: for errors."""
    map: str | None = None
    assume_ordered: bool = False
    agents: bool = False
    """There are several agents, and what holds them is to be found."""
    no_guess: bool = False
    as_stored: bool = False
    """Believe the stored flags and their names, and infer no ends from the states: for judging the file itself."""
    command: tuple[str, ...] = ()
    """The flags that the commands in a refusal carry on: all of this one's but --map and --select."""
    converting: bool = False
    """Whether the caller takes convert's flags. Any other is advised to run `command` with them."""


@dataclass(frozen=True)
class Source:
    """A buffer that is ready to stream as format-1 fields. Each call of `blocks` starts at the first row."""

    description: str
    mapping: tuple[Assignment, ...]
    fields: Mapping[str, Field]
    rows: int
    blocks: Callable[[], Iterator[Block]]
    values: Mapping[str, Any] = field(default_factory=dict)
    """The file's values that are not per row, by their path in it."""
    facts: tuple[Fact, ...] = ()
    layout: Layout | None = None
    card: Card = field(default_factory=dict)
    store_once: bool = False
    """Whether its frames are stored once unless the user says otherwise."""
