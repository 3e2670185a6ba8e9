"""Opens and labels several datasets, or the groups of their rows, for the commands that show them side by side."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from replaycli.display import EMPTY
from replaycli.errors import ExpressionError, InputError, UsageError
from replaycli.inputs.opening import open_input
from replaycli.reporting import Reporter, listed
from replaycli.stats.accumulators import AnyAccumulator, scan
from replaycli.stats.groups import ByGroup, Group, Grouping, grouping_of
from replaycli.store.buffer import Buffer
from replaycli.store.paths import ONE_SOURCE, OneSource, Sources, dataset_name

# All but tabs and the ends of lines. Half a surrogate pair can't be written as UTF-8.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")


def datasets_to_compare(given: OneSource | Sequence[Sources]) -> list[Sources]:
    """The datasets to compare. A list within the list is one of them."""
    paths: list[Sources] = [given] if isinstance(given, ONE_SOURCE) else list(given)
    if not paths:
        raise UsageError("name at least one file")
    return paths


@contextmanager
def open_all(paths: Sequence[Sources], reporter: Reporter) -> Iterator[list[Buffer]]:
    """Each path as a buffer of its own."""
    with ExitStack() as stack:
        yield [stack.enter_context(open_input(path, reporter)) for path in datasets_to_compare(paths)]


def short_names(paths: Sequence[Sources]) -> list[str]:
    """The files' names, with as many of their folders as it takes to tell them apart."""
    parts = [Path(os.path.normpath(dataset_name(path).absolute())).parts for path in paths]
    depth = 1
    while len({own[-depth:] for own in parts}) < len(set(parts)):
        depth += 1
    # A pattern such as *.h5 says little without its folder.
    return [Path(*own[-max(depth, 1 + ("*" in own[-1])) :]).as_posix() for own in parts]


@contextmanager
def path_in_errors(buffer: Buffer, among: Sequence[Buffer]) -> Iterator[None]:
    """Put the buffer's path before an ExpressionError, if it is one of several."""
    try:
        yield
    except ExpressionError as error:
        if len(among) == 1:
            raise
        raise ExpressionError(f"{buffer.path}: {error}") from None


class Dataset(NamedTuple):
    """One of the datasets that are compared: as it was given, as it is labelled, and its groups, if it has any."""

    source: Sources
    name: str
    buffer: Buffer
    grouping: Grouping | None


class Series(NamedTuple):
    """The rows that get a column or a colour: a dataset's, or those of one of its groups."""

    dataset: Dataset
    group: Group | None

    def __str__(self) -> str:
        """How a message names it."""
        return str(self.dataset.buffer.path) + ("" if self.group is None else f", group {self.group.name!r}")


class Comparison:
    """Open datasets as `series`. With `by`, it takes a pass over each to find its groups among the rows of `where`."""

    def __init__(
        self,
        sources: Sequence[Sources],
        buffers: Sequence[Buffer],
        reporter: Reporter,
        by: str | None = None,
        where: str | None = None,
    ) -> None:
        self._reporter, self.by = reporter, by
        self.datasets = [Dataset(*own, None) for own in zip(sources, short_names(sources), buffers, strict=True)]
        if by is not None:
            self.datasets = _grouped(self.datasets, by, where, reporter)
        self.buffers = [dataset.buffer for dataset in self.datasets]
        self.series = [
            Series(dataset, group)
            for dataset in self.datasets
            for group in (dataset.grouping.groups if dataset.grouping else [None])
        ]

    def scan(self, empty: Callable[[Buffer], AnyAccumulator]) -> list[AnyAccumulator]:
        """An accumulator for each series, from one pass over each dataset."""
        filled = []
        for _, _, buffer, grouping in self.datasets:
            if grouping is None:
                filled.append(scan(buffer, empty(buffer), self._reporter, "reading"))
            else:
                filled += scan(buffer, ByGroup(grouping, empty(buffer)), self._reporter, "reading").parts
        return filled

    def note_cut_episodes(self) -> None:
        """For those who show statistics of episodes."""
        if cut := [own.buffer.path for own in self.datasets if own.grouping and own.grouping.cuts_episodes]:
            self._reporter.note(
                f"{listed(cut)}: {self.by} changes within some episodes, which are fragments in each of their groups"
            )


def _grouped(datasets: Sequence[Dataset], by: str, where: str | None, reporter: Reporter) -> list[Dataset]:
    """Those of the datasets that have any rows to group, with their groups."""
    buffers, found, empty = [dataset.buffer for dataset in datasets], [], []
    for dataset in datasets:
        with path_in_errors(dataset.buffer, buffers):
            grouping = grouping_of(dataset.buffer, by, where, reporter)
        if grouping.groups:
            found.append(dataset._replace(grouping=grouping))
        else:
            empty.append(dataset.buffer.path)
    grouping.key.expression.reported(reporter)
    problem = f"nothing to group in {listed(empty)}: {'there are no rows' if where is None else f'no row has {where}'}"
    if not found:
        raise InputError(problem)
    if empty:
        reporter.warn(problem)
    return found


def series_names(files: Sequence[str], groups: Sequence[str | None]) -> list[str]:
    """A heading for each series. The file's name is left to a title where all are groups of the same one."""
    named = len(set(files)) > 1
    return [
        file if group is None else f"{file}: " * named + (group or EMPTY)
        for file, group in zip(files, groups, strict=True)
    ]


def csv_name(name: str) -> str:
    """A file's or a group's name as `csv_text`, but a negative number is no formula, and stays a number."""
    return name if re.fullmatch(r"-[0-9.]+(e[-+][0-9]+)?", name) else csv_text(name)


def csv_text(text: str) -> str:
    """Text as one CSV cell, which a spreadsheet won't take for a formula and a terminal won't obey."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    # Where a spreadsheet splits at semicolons, what follows one starts a cell too.
    text = re.sub(r'(^|;)(?=[\s"]*[=+\-@])', r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,";\t\n]', text) else text
