"""What reading another tool's file gives, and the options that steer it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from replaycli.reporting import Assignment, Reporter
from replaycli.schema import Block, Field


@dataclass(frozen=True)
class ReadOptions:
    """The user's answers to what the evidence leaves open."""

    map: str | None = None
    select: str | None = None
    assume_ordered: bool = False
    unscale_actions: bool = False
    as_stored: bool = False
    """Believe the stored flags and their names, and infer no ends from the states: for judging the file itself."""


@dataclass(frozen=True)
class Source:
    """A foreign buffer, understood and ready to stream as format-1 fields."""

    layout: str
    """What the file was found to be, in a phrase."""
    mapping: tuple[Assignment, ...]
    fields: Mapping[str, Field]
    rows: int
    blocks: Callable[[], Iterator[Block]]
    values: Mapping[str, Any]
    """The file's values that are not per row, by their path in it."""
    remarks: Reporter
