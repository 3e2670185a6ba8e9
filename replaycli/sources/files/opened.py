"""What a format's loader is given: an open file, and what all the files of one source share."""

import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from replaycli.card import Card
from replaycli.interrupts import raise_if_interrupted
from replaycli.optional import required
from replaycli.reporting import Reporter
from replaycli.sources.facts import Fact, fact
from replaycli.sources.files.compression import stored_position
from replaycli.sources.files.shared_spellings import Spellings
from replaycli.sources.files.spool import Spool
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.pickles.streaming.holes import Kinds
from replaycli.sources.targets import mentions
from replaycli.sources.values import KeyPath

LFS_MAGIC, LFS_CURE = b"version https://git-lfs", "fetch the data with: git lfs pull"


@dataclass
class Loading:
    """The loading of one source, which may be a folder of `total_bytes` in many files."""

    spool: Spool
    pins: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the layout that the user has given, among them how text is spelled."""
    reporter: Reporter = field(default_factory=Reporter)
    wanted: Collection[str] = ()
    """The keys that the user has named as columns."""
    facts: list[Fact] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)
    """What each dataset in the source says of itself."""
    spellings: Spellings = field(default_factory=Spellings)
    stated_text: dict[Path, list[KeyPath]] = field(default_factory=dict)
    """By a dataset's folder, the columns that its manifest says are text."""
    total_bytes: int = 0
    any_table: bool = True
    """Whether to read a workbook, or a text table with no usual names. Beside other files of steps, it is a log."""
    is_folder: bool = False
    published_as: Callable[[Path], str | None] = lambda folder: None
    """The format of a folder that has a reader of its own, and would be misread as loose files."""
    until_loaded: ExitStack = field(default_factory=ExitStack)
    _noted: set[str] = field(default_factory=set)
    _advance: Callable[[int], None] | None = None

    @cached_property
    def kinds(self) -> Kinds:
        """Where the items of its pickles' long lists are kept."""
        return Kinds(self.spool)

    @property
    def card(self) -> Card:
        """What all of `cards` agree on."""
        first = self.cards[0] if self.cards else {}
        return {key: value for key, value in first.items() if all(card.get(key) == value for card in self.cards)}

    def named(self, keys: Collection[str]) -> list[str]:
        """Those of a file's keys that the user has named as columns."""
        return mentions(self.wanted, keys)

    def note(self, kind: str, **data: Any) -> None:
        """Record a fact, once however many files show it."""
        if not self.facts:
            # They are cleared when a folder is loaded again.
            self._noted.clear()
        if (key := repr((kind, data))) not in self._noted:
            self._noted.add(key)
            self.facts.append(fact(kind, **data))

    def advance(self, rows: int, stored_bytes: int) -> None:
        """Report a batch of rows. The first estimates the total, from the `stored_bytes` that it took on disk."""
        raise_if_interrupted()
        if self._advance is None:
            total = max(rows * self.total_bytes // max(stored_bytes, 1), rows)
            self._advance = self.until_loaded.enter_context(self.reporter.progress("reading", total))
        self._advance(rows)


@dataclass(frozen=True)
class File:
    """An open file. `stream` and `head` are its bytes after any decompression."""

    path: Path
    stream: BinaryIO
    compressed: bool
    head: bytes
    loading: Loading

    @property
    def spool(self) -> Spool:
        return self.loading.spool

    def advance(self, rows: int) -> None:
        """Report a batch of rows that was read from `stream`."""
        self.loading.advance(rows, stored_position(self.stream))

    def on_disk(self) -> Path:
        """The path of its decompressed bytes, for readers that seek. A compressed file is copied for this."""
        if not self.compressed:
            return self.path
        with (copy := self.spool.new_file()).open("wb") as file:
            shutil.copyfileobj(self.stream, file)
        return copy


def needed_library(name: str, user: str) -> Any:
    """An optional module, without which `user`, such as "Parquet files", can't be read."""
    return required(name, f"{user} need {name}", UnsupportedError)
