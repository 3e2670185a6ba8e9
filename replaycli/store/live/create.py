"""`replaycli.create`, and opening a file to append to it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Any

from replaycli.errors import OutputError, UsageError
from replaycli.public import checks_arguments
from replaycli.schema import Field
from replaycli.store.atomic import check_output, writing
from replaycli.store.buffer import Buffer
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.hdf5 import check_hdf5
from replaycli.store.live.appender import Appender
from replaycli.store.live.buffer import LiveBuffer
from replaycli.store.live.fields import DEFAULTS, declared_types, is_extra
from replaycli.store.live.loader import load_rings
from replaycli.store.live.rings import Rings, build_rings, live_rings, reserve_space
from replaycli.store.live.settings import Settings, stored_settings
from replaycli.store.live.snapshot import Snapshot
from replaycli.store.live.state import PRIORITIZED, State
from replaycli.store.live.tracker import FileTracker
from replaycli.store.live.writer_file import WriterFile
from replaycli.store.metadata import Metadata, history_step

OPTIONS = ("capacity", "evict", "partition", "partition_capacity", "admit")
# What a file holds until its first row, so that it is well formed.
PLACEHOLDER_FIELDS = {"observations": "float32", "actions": "float32"}


@checks_arguments
def create(
    path: str | os.PathLike[str],
    capacity: int | EllipsisType | None = ...,
    *,
    fields: Mapping[str, Any] | None = None,
    evict: str | EllipsisType = ...,
    partition: str | EllipsisType | None = ...,
    partition_capacity: int | EllipsisType | None = ...,
    admit: str | EllipsisType | None = ...,
    resume: bool = False,
    force: bool = False,
) -> LiveBuffer:
    """Make a live buffer, which holds the newest `capacity` rows; without a capacity, or with None, it grows.

    - `fields` gives each field a dtype, a (shape, dtype) pair or a gymnasium space. By default the first row does.
    - `evict="episodes"` evicts the oldest episode whole, where the default, `"rows"`, evicts the oldest row.
    - `partition` is the expression that marks rare rows: by default, `costs > 0`. With `partition_capacity`, they get a
      ring of their own, from which other rows never evict them.
    - `admit` is an expression that a row must pass to be stored.
    - If the file exists, `resume` carries on with it, and options that are left out stay as they were. `force`
      replaces it instead.
    """
    path = Path(path)
    given = dict(zip(OPTIONS, (capacity, evict, partition, partition_capacity, admit), strict=True))
    options = {name: value for name, value in given.items() if value is not ...}
    types = None if fields is None else declared_types(fields)
    flags = PRIORITIZED if fields is not None and "priorities" in fields else 0

    def start(file: WriterFile) -> Rings:
        if resume and path.exists():
            return _resume(file, options, types)
        if path.exists() and not force:
            raise OutputError(
                f"{path} already exists; pass resume=True to carry on with it, or force=True to replace it"
            )
        settings = Settings(**options)  # type: ignore[arg-type]
        metadata = Metadata(partition_rule=settings.partition).after(_step("create", settings, []))
        return file.replace(None, lambda draft: _empty_rings(draft, settings, metadata, types, flags))

    return _locked(path, start)


def open_to_append(path: Path, options: Mapping[str, Any]) -> LiveBuffer:
    """`replaycli.open(path, "a")`. `options` are those of `OPTIONS` that the caller gave."""
    check_hdf5(path)
    return _locked(path, lambda file: _resume(file, options, None))


def _locked(path: Path, start: Callable[[WriterFile], Rings]) -> LiveBuffer:
    """The buffer of the rings that `start` gives, once the writer's lock is held."""
    check_output(path, force=True)
    with writing(path):
        file = WriterFile(path)
        try:
            rings = start(file)
            return LiveBuffer(FileTracker(path, path.absolute(), None), rings, Appender(file, rings))
        except BaseException:
            file.lock.release()
            raise


def _empty_rings(
    draft: Path, settings: Settings, metadata: Metadata, types: Mapping[str, Field] | None, flags: int
) -> Rings:
    settings = replace(settings, fields_known=types is not None)
    if types is not None:
        settings.rules(types, metadata.partition_rule)
    sizes = (1, 0) if types is None else settings.ring_sizes(types)
    rings = build_rings(draft, types or declared_types(PLACEHOLDER_FIELDS), sizes, settings, metadata)
    rings.commit(State(flags=flags))
    return rings


def _resume(file: WriterFile, options: Mapping[str, Any], types: Mapping[str, Field] | None) -> Rings:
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
            reserve_space(path)
            return rings

    def write(draft: Path) -> Rings:
        with FileBuffer(path) if rings is None else Snapshot(path, rings, path) as source:
            return _reload(source, draft, options, types)

    return file.replace(rings, write)


def _reload(source: Buffer, draft: Path, options: Mapping[str, Any], types: Mapping[str, Field] | None) -> Rings:
    """Write `draft` as a live file with the source's rows, and with its settings as changed by `options`."""
    metadata, path = source.metadata, source.path
    before, counters = stored_settings(metadata, path)
    settings = replace(before, **options)
    if isinstance(source, FileBuffer):
        # `replaycli set --partition` may have changed the rule since the file was live.
        kept = before.partition and "partition" not in source.fields and before.fields_known
        rule = options.get("partition", metadata.partition_rule if kept else before.partition)
        settings = replace(settings, compression=source.compression, partition=rule)
    metadata = replace(metadata, partition_rule=settings.partition or metadata.partition_rule)
    if not before.fields_known and not len(source):
        rings = _empty_rings(draft, settings, metadata, types, 0)
        rings.run = counters.run
        return rings
    metadata = metadata.after(_step("append", settings, [(path.name, source.checksum)]))
    rings = load_rings(source, draft, replace(settings, fields_known=True), metadata, counters)
    _check_same_fields(path, rings.types, types)
    rings.sync()
    return rings


def _check_same_fields(path: Path, found: Mapping[str, Field], wanted: Mapping[str, Field] | None) -> None:
    if wanted is None:
        return
    for name in {**found, **wanted}:
        if found.get(name) != wanted.get(name) and (name in wanted or not (name in DEFAULTS or is_extra(name))):
            raise UsageError(
                f"{name} is {found.get(name, 'missing')} in {path}, but {wanted.get(name, 'missing')} in fields="
            )


def _step(command: str, settings: Settings, inputs: list[tuple[str, str]]) -> dict[str, Any]:
    return history_step(command, {name: getattr(settings, name) for name in OPTIONS}, inputs)
