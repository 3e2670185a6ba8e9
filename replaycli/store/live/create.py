"""`replaycli.create`, and opening a file to append to it or to follow its writer."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Any

from replaycli.arguments import checked_path
from replaycli.card import Card, card_value
from replaycli.errors import OutputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.expression import LIVE
from replaycli.public import checks_arguments
from replaycli.reporting import counted, listed
from replaycli.schema import Field
from replaycli.store.atomic import check_output, writing
from replaycli.store.buffer import Buffer
from replaycli.store.codecs import JPEG
from replaycli.store.descriptions import same_descriptions
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.frames.stacks import find_pools
from replaycli.store.hdf5 import check_hdf5
from replaycli.store.joined_fields import kind_of
from replaycli.store.live.appender import Appender
from replaycli.store.live.buffer import LiveBuffer, in_memory
from replaycli.store.live.fields import DEFAULTS, declared_types, is_extra
from replaycli.store.live.frame_rings import first_sizes
from replaycli.store.live.loader import load_rings
from replaycli.store.live.rings import Rings, build_rings, live_rings, reserve_space
from replaycli.store.live.settings import Settings, stored_settings
from replaycli.store.live.snapshot import Snapshot
from replaycli.store.live.state import PRIORITIZED, State
from replaycli.store.live.text import with_shared_descriptions
from replaycli.store.live.tracker import FileTracker
from replaycli.store.live.writer_file import WriterFile
from replaycli.store.metadata import Metadata, history_step

OPTIONS = ("capacity", "evict", "partition", "partition_capacity", "admit", "store_once")
# What a file holds until its first row, so that it is well formed.
PLACEHOLDER_FIELDS = {"observations": "float32", "actions": "float32"}


@checks_arguments
def create(
    path: str | os.PathLike[str] | None,
    capacity: int | EllipsisType | None = ...,
    *,
    fields: Mapping[str, Any] | None = None,
    card: Mapping[str, Any] | None = None,
    evict: str | EllipsisType = ...,
    partition: str | EllipsisType | None = ...,
    partition_capacity: int | EllipsisType | None = ...,
    admit: str | EllipsisType | None = ...,
    store_once: bool | EllipsisType = ...,
    resume: bool = False,
    force: bool = False,
) -> LiveBuffer:
    """Make a live buffer, which holds the newest `capacity` rows; without a capacity, or with None, it grows.

    - With None for `path`, the rows are kept in memory and go with the process, unless `snapshot` writes them.
    - `fields` gives each field a dtype, a (shape, dtype) pair, a gymnasium space, or a `Field` with labels or
      names. The dtype of text is `str`. By default the first row gives the types.
    - `card` says what the dataset is, as in `{"env_id": "CartPole-v1"}`. Its `agents` must name any that join later.
    - `evict="episodes"` evicts the oldest episode whole, where the default, `"rows"`, evicts the oldest row.
    - `partition` is the expression that marks rare rows: by default, `costs > 0`. With `partition_capacity`, they get a
      ring of their own, from which other rows never evict them.
    - `admit` is an expression that a row must pass to be stored.
    - `store_once` keeps each frame of stacked or repeated images once, as format 2. The rows read the same.
    - If the file exists, `resume` carries on with it, and options that are left out stay as they were. `force`
      replaces it instead.
    """
    given = dict(zip(OPTIONS, (capacity, evict, partition, partition_capacity, admit, store_once), strict=True))
    options = {name: value for name, value in given.items() if value is not ...}
    types = None if fields is None else declared_types(fields)
    card = _checked_card({} if card is None else card)
    flags = PRIORITIZED if fields is not None and "priorities" in fields else 0

    def empty(draft: Path | None) -> Rings:
        settings = Settings(**options)  # type: ignore[arg-type]
        metadata = Metadata(partition_rule=settings.partition, card=card).after(_step("create", settings, []))
        return _empty_rings(draft, settings, metadata, types, flags)

    def start(file: WriterFile) -> Rings:
        if resume and file.path.exists():
            return _resume(file, options, types, card)
        if file.path.exists() and not force:
            raise OutputError(
                f"{file.path} already exists; pass resume=True to carry on with it, or force=True to replace it"
            )
        return file.replace(None, empty)

    return in_memory(empty, types or {}) if path is None else _locked(checked_path(path, "path"), start, types or {})


def open_to_append(path: Path, options: Mapping[str, Any]) -> LiveBuffer:
    """`replaycli.open(path, "a")`. `options` are those of `OPTIONS` that the caller gave."""
    check_hdf5(path)
    return _locked(path, lambda file: _resume(file, options, None, {}), {})


def open_to_follow(path: Path) -> LiveBuffer:
    """`replaycli.open(path, "f")`. It takes no lock, and maps the file for reading only."""
    check_hdf5(path)
    tracker = FileTracker(path, path.absolute(), None)
    return LiveBuffer(tracker, tracker.first(), None)


def _locked(path: Path, start: Callable[[WriterFile], Rings], declared: Mapping[str, Field]) -> LiveBuffer:
    """The buffer of the rings that `start` gives, once the writer's lock is held."""
    check_output(path, force=True)
    with writing(path):
        file = WriterFile(path)
        try:
            rings = start(file)
            return LiveBuffer(FileTracker(path, path.absolute(), None), rings, Appender(file, rings, declared))
        except BaseException:
            file.lock.release()
            raise


def _checked_card(card: object) -> Card:
    if not isinstance(card, Mapping) or not all(isinstance(key, str) for key in card):
        raise UsageError("card must be a dict with text for keys, such as {'env_id': 'CartPole-v1'}")
    try:
        return {key: card_value(key, value) for key, value in card.items() if value is not None}
    except ValueError as error:
        raise UsageError(f"in the card, {error}") from None


def _empty_rings(
    draft: Path | None, settings: Settings, metadata: Metadata, types: Mapping[str, Field] | None, flags: int
) -> Rings:
    settings = replace(settings, fields_known=types is not None)
    if types is not None:
        settings.rules(types, metadata.partition_rule)
    sizes = (1, 0) if types is None else settings.ring_sizes(types)
    pools = first_sizes(find_pools(types) if types and settings.store_once else (), sizes)
    rings = build_rings(draft, types or declared_types(PLACEHOLDER_FIELDS), sizes, pools, settings, metadata)
    rings.commit(State(flags=flags))
    return rings


def _resume(file: WriterFile, options: Mapping[str, Any], types: Mapping[str, Field] | None, card: Card) -> Rings:
    """The rings of an existing file. It is rewritten, unless it is live with these very options."""
    check_hdf5(path := file.path)
    # A rename would replace a file that is protected from writing.
    path.open("r+b").close()
    rings = live_rings(path, writable=True)
    if rings is not None:
        # A kill may have come just before a rename.
        rings.flag_replaced(0)
        if rings.settings.fields_known and replace(rings.settings, **options) == rings.settings:
            _check_same_fields(path, rings.types, types)
            described, stored = _as_declared(path, rings.types, types), rings.metadata.card
            if same_descriptions(described, rings.types) and {**stored, **card} == stored:
                reserve_space(path)
                return rings

    def write(draft: Path) -> Rings:
        with FileBuffer(path) if rings is None else Snapshot(path, rings, path) as source:
            return _reload(source, draft, options, types, card)

    return file.replace(rings, write)


def _reload(
    source: Buffer, draft: Path | None, options: Mapping[str, Any], types: Mapping[str, Field] | None, card: Card
) -> Rings:
    """Write `draft` as a live file with the source's rows, and with its settings as changed by `options`."""
    metadata, path = replace(source.metadata, card={**source.metadata.card, **card}), source.path
    before, counters = stored_settings(metadata, path)
    settings = replace(before, **options)
    if isinstance(source, FileBuffer):
        # `replaycli set --partition` may have changed the rule since the file was live.
        kept = before.partition and "partition" not in source.fields and before.fields_known
        rule = options.get("partition", metadata.partition_rule if kept else before.partition)
        store_once = options.get("store_once", source.store_once if before.fields_known else before.store_once)
        if source.compression == JPEG:
            warnings.warn(
                f"a live buffer holds its frames decoded, and stores them without loss when it closes, so {path} will "
                "take several times its room; replaycli convert --compression jpeg then makes it small again",
                stacklevel=2,
            )
        settings = replace(settings, compression=source.compression, partition=rule, store_once=store_once)
    metadata = replace(metadata, partition_rule=settings.partition or metadata.partition_rule)
    if not before.fields_known and not len(source):
        rings = _empty_rings(draft, settings, metadata, types, 0)
        rings.run = counters.run
        return rings
    metadata = metadata.after(_step("append", settings, [(path.name, source.checksum)]))
    source.fields = _as_declared(path, source.fields, types)
    if options.get("partition") is not None and "partition" in source.fields:
        source.fields = _without_partition(source, options["partition"])
    rings = load_rings(source, draft, replace(settings, fields_known=True), metadata, counters)
    _check_same_fields(path, rings.types, types)
    rings.sync()
    return rings


def _without_partition(source: Buffer, text: str) -> dict[str, Field]:
    """The fields but for `partition`, whose place a rule takes if it marks the same rows. New rows need no flag."""
    others = {name: field for name, field in source.fields.items() if name != "partition"}
    rule = Expression.rule(text, others, LIVE)
    blocks = source.blocks([*rule.inputs, "partition"])
    if unlike := sum(int((rule.evaluate(block) != block["partition"]).sum()) for block in blocks):
        raise UsageError(
            f"`{text}` and the partition field of {source.path} differ in {counted(unlike, 'row')}; leave out "
            "partition= and give each new row its flag, or drop the field with `replaycli set --drop partition`"
        )
    return others


def _check_same_fields(path: Path, found: Mapping[str, Field], wanted: Mapping[str, Field] | None) -> None:
    if wanted is None:
        return
    for name in {**found, **wanted}:
        stored, given = kind_of(found.get(name)), kind_of(wanted.get(name))
        if stored != given and (name in wanted or not (name in DEFAULTS or is_extra(name))):
            raise UsageError(f"{name} is {stored} in {path}, but {given} in fields=")


def _as_declared(path: Path, found: Mapping[str, Field], wanted: Mapping[str, Field] | None) -> dict[str, Field]:
    """A file's fields, with the names and the further labels of `fields=`. What it has must keep its meaning."""
    described = dict(found)
    for name, given in (wanted or {}).items():
        if (stored := found.get(name)) is None or kind_of(stored) != kind_of(given):
            continue
        for what, own, other in (("labels", stored.labels, given.labels), ("names", stored.names, given.names)):
            if own and other and own[: len(other)] != other[: len(own)]:
                raise UsageError(f"the {what} of {name} are {listed(own)} in {path}, but {listed(other)} in fields=")
        labels = given.labels if len(given.labels or ()) > len(stored.labels or ()) else stored.labels
        described[name] = replace(stored, labels=labels, names=stored.names or given.names)
    return described if same_descriptions(described, found) else with_shared_descriptions(described, ())


def _step(command: str, settings: Settings, inputs: list[tuple[str, str]]) -> dict[str, Any]:
    return history_step(command, {name: getattr(settings, name) for name in OPTIONS}, inputs)
