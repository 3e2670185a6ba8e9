"""Where a command's words go: results to stdout; notes, warnings, errors and progress to stderr."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from replaycli.cli.pipes import Pipes
from replaycli.display import padded, printable, width_of
from replaycli.reporting import Assignment, Reporter, byte_size, counted
from replaycli.store.paths import bytes_on_disk

if TYPE_CHECKING:
    from rich.console import Console

    from replaycli.store.writer import Written


NARROWEST_REASON = 24


class Terminal(Reporter):
    """The reporter of one run of a command. rich is imported only when there is something to lay out or colour."""

    def __init__(self, *, quiet: bool, strict: bool) -> None:
        super().__init__(strict=strict)
        self.quiet = quiet
        self.mapping_is_result = False
        self.pipes = Pipes()

    @cached_property
    def stdout(self) -> Console:
        return _console(stderr=False)

    @cached_property
    def stderr(self) -> Console:
        return _console(stderr=True)

    def note(self, message: str) -> None:
        super().note(message)
        if not self.quiet:
            self._say("note: ", "cyan", message)

    def warn(self, message: str) -> None:
        super().warn(message)
        self._say("warning: ", "yellow", message)

    def error(self, message: str) -> None:
        self._say("error: ", "bold red", message)

    def status(self, message: str) -> None:
        """Say what the command changed."""
        if not self.quiet:
            self._say("", "", message)

    def mapping(self, layout: str, assignments: Sequence[Assignment]) -> None:
        text = self.pipes.renamed(_mapping_table(layout, assignments))
        if self.mapping_is_result:
            print(text, flush=True)
        else:
            self.status(text)

    def wrote(self, written: Written) -> None:
        size = byte_size(bytes_on_disk(written.path))
        shards = "" if written.shards is None else f" in {counted(written.shards, 'shard')}"
        self.status(f"wrote {written.path}: {counted(written.rows, 'row')}{shards}, {size}")

    @contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[Callable[[int], None]]:
        if self.quiet or not sys.stderr.isatty():
            yield lambda rows: None
            return

        from replaycli.cli.progress import progress_bar

        with progress_bar(self.stderr, label, total) as advance:
            yield advance

    def _say(self, prefix: str, style: str, message: str) -> None:
        text = "\n".join(map(printable, self.pipes.renamed(message).split("\n")))
        if not sys.stderr.isatty():
            print(prefix + text, file=sys.stderr, flush=True)
            return
        from rich.text import Text

        # Lines are left whole, so that flags and paths can be copied.
        self.stderr.print(Text.assemble((prefix, style), text), soft_wrap=True)


def _console(*, stderr: bool) -> Console:
    from rich.console import Console

    # Names from a file are text, never markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _mapping_table(layout: str, assignments: Sequence[Assignment]) -> str:
    """One line for each slot: what it holds, where it goes, and why."""
    cells = [[printable(text) for text in (one.origin, _shortened(one.holds), one.target)] for one in assignments]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    lines = [printable(layout)]
    for one, own in zip(assignments, cells, strict=True):
        origin, holds, target = map(padded, own, widths)
        start = f"  {origin}  {holds} -> {target}  "
        room = max(shutil.get_terminal_size((120, 24)).columns - width_of(start), NARROWEST_REASON)
        reason = textwrap.wrap(printable(f"guess: {one.reason}" if one.guessed else one.reason), room)
        lines.append(start + f"\n{' ' * width_of(start)}".join(reason))
    return "\n".join(lines)


def _shortened(text: str) -> str:
    return text if len(text) <= 24 else text[:20] + "...}"
