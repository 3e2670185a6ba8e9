"""Opens and labels several datasets, for the commands that show them side by side."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from replaycli.errors import ExpressionError, UsageError
from replaycli.inputs.opening import open_input
from replaycli.reporting import Reporter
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


def csv_text(text: str) -> str:
    """Text as one CSV cell, which a spreadsheet won't take for a formula and a terminal won't obey."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    # Where a spreadsheet splits at semicolons, what follows one starts a cell too.
    text = re.sub(r'(^|;)(?=[\s"]*[=+\-@])', r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,";\t\n]', text) else text
