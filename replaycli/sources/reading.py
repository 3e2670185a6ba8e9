"""From a path to a `Source`: load the file, find the buffer in it, and work out its fields."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from replaycli.errors import InputError, ReplayError
from replaycli.sources.assembly import assemble
from replaycli.sources.files.formats import load
from replaycli.sources.leftovers import collect_leftovers
from replaycli.sources.pickles import collector_paused
from replaycli.sources.search import find_buffer
from replaycli.sources.source import ReadOptions, Source

UNFORESEEN = "it is malformed, or laid out in a way that replaycli does not foresee"


@contextmanager
def open_source(path: Path, options: ReadOptions) -> Iterator[Source]:
    """Understand another tool's file. Its blocks can be read until the context ends."""
    with ExitStack() as open_files:
        # Each collection would walk millions of objects that are all still in use.
        with _naming(path), collector_paused():
            source = _read(path, options, open_files)
        yield source


def _read(path: Path, options: ReadOptions, open_files: ExitStack) -> Source:
    contents = load(path, open_files)
    found = find_buffer(contents, options)
    values = collect_leftovers(contents, (), found.used, found.table.remarks) | found.table.values
    # The pickle's own objects take far more room than the columns made from them.
    del contents
    return assemble(found.table, found.roles, values, options)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{path}: its values are nested too deeply, or contain themselves") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, ReplayError):
            raise
        # A file can be malformed in more ways than the readers name.
        raise InputError(f"{path}: {UNFORESEEN} ({type(error).__name__}: {error})") from error
    except InputError as error:
        if str(error).startswith((str(path), f"can't read {path}")):
            raise
        raise type(error)(f"{path}: {error}") from error
