"""What reading another tool's file gives, and the options that steer it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from replaycli.reporting import Assignment
from replaycli.schema import Block, Field
from replaycli.sources.facts import Fact
from replaycli.sources.layout import Layout


@dataclass(frozen=True)
class ReadOptions:
    """What the user has specified, so that it is not detected."""

    pins: Mapping[str, Any] = field(default_factory=dict)
    """Values for fields of the `Layout`."""
    lines: Mapping[str, str] = field(default_factory=dict)
    """Where each pin, and each `column LABEL`, was written: for errors."""
    map: str | None = None
    assume_ordered: bool = False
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
