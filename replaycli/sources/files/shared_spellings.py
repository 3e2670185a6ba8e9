"""What the text tables of one folder show of each other's cells. One day's file may be too short to tell."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from replaycli.sources.cells import CONVENTIONS


@dataclass
class Spellings:
    """What each file's columns turned out to hold."""

    proven: set[str] = field(default_factory=set)
    """The conventions, such as `day-first`, that some cell has shown."""
    wanted: set[str] = field(default_factory=set)
    """The pins for lack of which a column was kept as text."""
    texts: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    """By heading, in how many files it is plainly text, and in how many it has values."""
    quantities: set[str] = field(default_factory=set)
    """The headings that have floats in some file. Text under one is a fault, such as a sensor's error."""

    def pins(self) -> dict[str, Any]:
        """Those with which all the files would be read alike."""
        pins: dict[str, Any] = {}
        for key, conventions in CONVENTIONS.values():
            if key in self.wanted and len(found := self.proven.intersection(conventions)) == 1:
                pins[key] = found.pop()
        text = [
            name for name, count in self.values.items() if self.texts[name] >= count and name not in self.quantities
        ]
        return pins | ({"text": tuple(text)} if text else {})
