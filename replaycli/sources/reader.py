"""From a path to a `Source`: load the file, find its layout or take the user's, and apply it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from replaycli.errors import InputError, LayoutError, ReplayError
from replaycli.limiting import limit_flags
from replaycli.reporting import Reporter
from replaycli.schema import Block
from replaycli.sources.card import card_in, with_card
from replaycli.sources.datasets import DATASETS
from replaycli.sources.datasets.reading import dataset_format, read_dataset
from replaycli.sources.detection.readings import Reading, RefusalError
from replaycli.sources.detection.search import choose_reading
from replaycli.sources.dimension_names import with_names
from replaycli.sources.facts import WARNINGS, Fact, fact, sentences
from replaycli.sources.files.change_detection import FileWatcher
from replaycli.sources.files.formats import load
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.spool import Spool
from replaycli.sources.layout import LayoutMismatchError, ReadOptions, Source
from replaycli.sources.layout_file import layout_text
from replaycli.sources.memory import InMemory, contents_in
from replaycli.sources.metadata import collect_metadata
from replaycli.sources.output_fields import apply_layout
from replaycli.sources.pickles.loader import gc_paused
from replaycli.sources.steps import Steps
from replaycli.sources.user_map import UserMap
from replaycli.store.frames.stacks import find_pools

UNFORESEEN = "it is laid out in a way that replaycli does not foresee"
# The facts that are a loader's guesses, with the pin that confirms each.
LOADERS_GUESSES = {"time_axis_guess": "time_axis={end}"}


@contextmanager
def open_source(
    path: Path | InMemory,
    options: ReadOptions,
    save: Callable[[str], None] | None = None,
    reporter: Reporter | None = None,
) -> Iterator[Source]:
    """Load another tool's file or folder, or data in memory, and find how to read it.

    `save` is given the layout as text: the one that is applied, or before a refusal the likeliest. `reporter`
    is told only of progress. The blocks can be read until the context ends.
    """
    # No shell command could read data that is in memory.
    command = convert_command(path, *options.command) if isinstance(path, Path) else ()
    options, watch = replace(options, command=command), FileWatcher()
    with ExitStack() as open_files:
        wanted = UserMap.parse(options.map).keys or [label for label, _ in options.pins.get("columns", ())]
        loading = Loading(Spool(open_files, watch), options.pins, reporter or Reporter(), wanted)
        if "select" not in options.pins and "library" not in options.pins:
            loading.published_as = partial(dataset_format, options=options, depth=0)
        # Each collection would walk millions of objects that are all still in use.
        with _errors_named(path, options), watch.unchanged(), gc_paused():
            source = _read(path, options, loading, save)
        facts = (*source.facts, *(fact("grown", name=file.name) for file in watch.grown))
        advised = () if options.converting else command
        facts = tuple(replace(one, command=advised, in_memory=not command) for one in facts)
        yield replace(source, facts=facts, blocks=partial(_watched_blocks, source, watch))


def convert_command(path: Path, *flags: str) -> tuple[str, ...]:
    """The words of a command that converts `path`, under the limits that are in force."""
    return ("replaycli", "convert", f"./{path}" if str(path).startswith("-") else str(path), *flags, *limit_flags())


def _read(path: Path | InMemory, options: ReadOptions, loading: Loading, save: Callable[[str], None] | None) -> Source:
    if isinstance(path, Path) and (name := dataset_format(path, options)):
        with _explained_by(loading.facts):
            reading, steps, contents = read_dataset(name, path, options, loading)
    else:
        reading, steps, contents = _detect(path, options, loading, save)
    if reading.layout.unscale_actions and reading.layout.library != "stable-baselines3":
        raise LayoutMismatchError(
            "--unscale-actions is for Stable-Baselines3's buffers, and this is not one", "unscale_actions"
        )
    if save:
        save(_layout_file_text(reading, f"How to read {path.name}"))
    values, left_out = collect_metadata(contents, reading.table.used)
    card = card_in(contents, reading.table.used)
    # The pickle's own objects take far more room than the columns made from them.
    del contents
    source = apply_layout(steps, reading.layout, reading.reasons, card.get("agents", ()))
    place = "" if reading.layout.partition else reading.layout.select
    facts = (
        *loading.facts,
        *source.facts,
        *reading.facts,
        *([fact("not_stored", paths=left_out[:100])] if left_out else ()),
    )
    description = source.description + (f", in {place}" if place else "")
    values = {**values, **source.values}
    fields = with_names(source.fields, values, reading.layout.select)
    source = replace(source, description=description, fields=fields, values=values, facts=facts)
    source = replace(source, store_once=reading.layout.library in DATASETS and bool(find_pools(fields)))
    return with_card(source, steps, card, loading.card)


def _detect(
    path: Path | InMemory, options: ReadOptions, loading: Loading, save: Callable[[str], None] | None
) -> tuple[Reading, Steps, Any]:
    """The reading, its steps, and all that was loaded."""
    contents = load(path, loading) if isinstance(path, Path) else contents_in(path, loading)
    if options.no_guess and (guess := next((one for one in loading.facts if one.kind in LOADERS_GUESSES), None)):
        pin = LOADERS_GUESSES[guess.kind].format(**guess.data)
        raise LayoutError(f"--no-guess is set, and this is a {guess}, and --pin {pin} confirms it")
    try:
        with _explained_by(loading.facts):
            reading, steps = choose_reading(contents, options)
    except RefusalError as refusal:
        if save:
            title = f"A guess at how to read {path.name}, which was refused: check each line"
            save(_layout_file_text(refusal.reading, title))
        raise
    return reading, steps, contents


@contextmanager
def _explained_by(facts: list[Fact]) -> Iterator[None]:
    """Add to an error what the loader had to leave out, since the steps may have been there."""
    try:
        yield
    except InputError as error:
        error.args = ("\n".join([str(error), *sentences(facts, WARNINGS)]),)
        raise


def _watched_blocks(source: Source, watch: FileWatcher) -> Iterator[Block]:
    """The last block comes only if no file has changed, so that no output can be finished from one that has."""
    blocks, rows = source.blocks(), 0
    while rows < source.rows:
        try:
            block = next(blocks)
        except Exception:
            watch.check()
            raise
        if (rows := rows + len(block["terminals"])) == source.rows:
            watch.check()
        yield block


def _layout_file_text(reading: Reading, title: str) -> str:
    table, comments = reading.arranged(), {}
    for label in dict.fromkeys([*table.slots, *reading.reasons]):
        reason, guessed = reading.reasons.get(label, ("", False))
        slot = table.slot(label)
        comments[label] = "; ".join(filter(None, ["guess" * guessed, slot.describe() if slot else "", reason]))
    return layout_text(reading.layout, f"{title}: {table.description}.", comments, reading.guesses)


@contextmanager
def _errors_named(path: Path | InMemory, options: ReadOptions) -> Iterator[None]:
    """Turn any failure into an InputError that names the file, and the line of a layout file that is at fault."""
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
        if str(error).startswith((str(path), f"can't read {path}")) and not isinstance(error, LayoutError):
            raise
        line = options.lines.get(error.key) if isinstance(error, LayoutMismatchError) else None
        kind = LayoutError if isinstance(error, LayoutError) else type(error)
        raise kind(f"{path}: {error}" + (f" ({line})" if line else "")) from error
