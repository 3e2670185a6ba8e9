"""Loads Parquet files and Arrow's file and stream forms, through the optional pyarrow, a batch at a time."""

import json
import mmap
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np

from replaycli.errors import InputError
from replaycli.labels import Labels
from replaycli.sources.card import card_in
from replaycli.sources.descriptions import CARD_KEY, FIELDS_KEY, Descriptions, stated_in
from replaycli.sources.files import rllib_files
from replaycli.sources.files.arrow_columns import categorical, leaves_of
from replaycli.sources.files.arrow_episodes import are_episodes, episodes_in
from replaycli.sources.files.minari_text import stated_text
from replaycli.sources.files.opened import File, needed_library
from replaycli.sources.files.records import Leaves, Records
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.values import Frame

PARQUET_MAGIC, FILE_MAGIC, FEATHER_1_MAGIC = b"PAR1", b"ARROW1", b"FEA1\0"
BATCH_BYTES = 1 << 23
# A small batch may hold far more memory than its values take.
MOST_JOINED = 256
# Arrow reads a batch whole unless the file is mapped, and one batch may be all of the file.
MAPPED_BYTES = 1 << 26
# Writers give up a dictionary when it reaches this size.
DICTIONARY_BYTES = 1 << 20


def is_parquet(file: File) -> bool:
    return file.head.startswith(PARQUET_MAGIC)


def is_arrow(file: File) -> bool:
    """The stream form starts with a marker, and the size of its schema."""
    is_stream = re.match(rb"\xff{4}...\0[\x04-\x40]\0\0\0", file.head, re.DOTALL)
    return bool(is_stream) or file.head.startswith((FILE_MAGIC, FEATHER_1_MAGIC))


def load(file: File) -> Any:
    """A `Frame`, with structs as nested mappings; or where each row is an episode, a list of those."""
    pyarrow = needed_library("pyarrow", "Arrow and Parquet files")
    path, loading = file.on_disk(), file.loading
    read = parquet_batches if is_parquet(file) else _arrow_batches
    try:
        with closing(read(path)) as sized:
            batches = _reported(sized, file)
            if (first := next(batches, None)) is None:
                return Frame()
            if rllib_files.recognises(_first_row(first)):
                return rllib_files.steps_in((batch.to_pylist() for batch in chain([first], batches)), loading)
            found = _table(chain([first], batches), file)
        if isinstance(found, Frame):
            return found
        with closing(read(path)) as sized:
            return episodes_in(_reported(sized, file, skipped=found), loading)
    except pyarrow.ArrowNotImplementedError as error:
        raise UnsupportedError(f"it uses a feature that this pyarrow lacks: {error}") from error
    except MemoryError as error:
        raise InputError("one of its batches does not fit in memory") from error
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"it is truncated or damaged: {error}") from error


def _reported(sized: Iterable[tuple[Any, float]], file: File, skipped: int = 0) -> Iterator[Any]:
    """The batches that have rows, each with its share of the file. The first `skipped` rows were reported before."""
    size = file.path.stat().st_size
    for batch, share in sized:
        if (skipped := skipped - batch.num_rows) < 0:
            file.loading.advance(batch.num_rows, int(size * share))
        if batch.num_rows:
            yield batch


def parquet_batches(path: Path, columns: list[str] | None = None) -> Generator[tuple[Any, float], None, None]:
    """Batches of a few megabytes, each with its share of the rows."""
    import pyarrow.parquet

    with pyarrow.OSFile(bytes(path)) as source:
        metadata = pyarrow.parquet.read_metadata(source)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        # Sizes are judged by the largest group.
        model = max(groups, key=lambda group: group.num_rows, default=None)
        if model is None or not model.num_rows:
            return
        chunks = [model.column(number) for number in range(model.num_columns)]
        size = sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        rows = max(BATCH_BYTES * model.num_rows // max(size, 1), 1)
        options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
        parquet = pyarrow.parquet.ParquetFile(source, metadata=metadata, read_dictionary=_coded(metadata), **options)
        # A few groups at a time, on one thread: pyarrow holds on to what it has read, and so does each of its threads.
        step = max(rows // model.num_rows, 1)
        spans = (range(first, min(first + step, len(groups))) for first in range(0, len(groups), step))
        batches = (one for span in spans for one in parquet.iter_batches(rows, span, columns, use_threads=False))
        for batch in batches if step == 1 else coalesced(batches):
            yield batch, batch.num_rows / max(metadata.num_rows, 1)


def _coded(metadata: Any) -> list[str]:
    """The strings that are stored as codes, and so can stay codes. For others, the dictionary would keep growing."""
    import pyarrow.parquet

    # `metadata.schema` would make a cycle, which keeps each file's footer in memory while the collector is paused.
    schema = pyarrow.parquet.ParquetSchema(metadata)
    strings = {field.name for field in schema.to_arrow_schema() if str(field.type).endswith("string")}
    places = {name: place for place in range(metadata.num_columns) if (name := schema[place].path) in strings}

    def is_coded(place: int) -> bool:
        chunks = (metadata.row_group(number).column(place) for number in range(metadata.num_row_groups))
        return all(
            one.total_uncompressed_size < 3 * one.num_values + DICTIONARY_BYTES * one.has_dictionary_page
            and "DELTA" not in str(one.encodings)
            for one in chunks
        )

    return [name for name, place in places.items() if is_coded(place)]


def _arrow_batches(path: Path) -> Generator[tuple[Any, float], None, None]:
    import pyarrow.feather
    import pyarrow.ipc

    size, options = path.stat().st_size, pyarrow.ipc.IpcReadOptions(use_threads=False)
    with path.open("rb") as file:
        head = file.read(len(FILE_MAGIC))
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size > MAPPED_BYTES else None
    with pyarrow.OSFile(bytes(path)) if mapped is None else pyarrow.BufferReader(mapped) as source:
        if head.startswith(FEATHER_1_MAGIC):
            stored = pyarrow.feather.read_table(source).to_batches()
        elif head == FILE_MAGIC:
            reader = pyarrow.ipc.open_file(source, options=options)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:
            stored = pyarrow.ipc.open_stream(source, options=options)
        for batch in coalesced(piece for whole in stored for piece in _checked_pieces(whole)):
            yield batch, min(batch.nbytes / size, 1)
            # Pages that have been touched would count as our memory.
            if mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
                mapped.madvise(mmap.MADV_DONTNEED)


def _checked_pieces(batch: Any) -> Iterator[Any]:
    """pyarrow trusts the offsets in a file, so they are checked before anything follows them."""
    batch.validate(full=True)
    rows = max(BATCH_BYTES * batch.num_rows // max(_size_of(batch), 1), 1)
    return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))


def _size_of(batch: Any) -> int:
    """Runs and nulls take no room until they are written out."""
    return int(max(batch.nbytes, 8 * batch.num_rows))


def coalesced(batches: Iterable[Any]) -> Iterator[Any]:
    """Small batches joined into large ones, since each costs time and a piece of every column."""
    import pyarrow

    held, size = [], 0
    for batch in chain(batches, [None]):
        if batch is not None:
            held.append(batch)
            size += _size_of(batch)
        if held and (batch is None or 2 * size >= BATCH_BYTES or len(held) >= MOST_JOINED):
            yield from held if len(held) == 1 else pyarrow.Table.from_batches(held).combine_chunks().to_batches()
            held, size = [], 0


def _first_row(batch: Any) -> dict[str, Any]:
    """The strings and bytes of a batch's first row, by which RLlib's records are known."""
    kinds = {number: str(field.type) for number, field in enumerate(batch.schema)}
    plain = [number for number, kind in kinds.items() if re.match(r"(dictionary<values=|large_)?(string|binary)", kind)]
    return {batch.schema[number].name: batch.column(number)[0].as_py() for number in plain}


def _table(batches: Iterable[Any], file: File) -> Frame | int:
    """The rows as a table of steps; or as soon as they prove to be episodes, the number that have been read."""
    loading, notes = file.loading, dict[str, bytes]()
    records, stated, seen = Records(loading), dict[str, Labels](), dict[str, set[int]]()
    records.keep_as_text(stated_text(file))
    for batch in batches:
        if are_episodes(batch, seen, loading):
            return records.rows + int(batch.num_rows)
        if not records.rows:
            stated = _stated_categories(batch)
            notes = stated_in({key.decode("latin1"): text for key, text in (batch.schema.metadata or {}).items()})
            records.keep_as_text((name,) for name in Descriptions(notes.get(FIELDS_KEY)).labels)
        records.add(_leaves(batch, stated, records), batch.num_rows)
    frame = records.frame(slashes_nest=True)
    # A frame holds only columns, since it may be joined with others.
    if CARD_KEY in notes:
        loading.cards.append(card_in({CARD_KEY: notes[CARD_KEY]}))
    return cast(Frame, Descriptions(notes.get(FIELDS_KEY)).applied(frame))


def _leaves(batch: Any, stated: dict[str, Labels], records: Records) -> Leaves:
    if twice := [name for name, following in pairwise(sorted(batch.schema.names)) if name == following]:
        raise InputError(f"two columns are called {twice[0]}")
    # pandas stores an index that only counts as its first value and its step.
    for index in _notes(batch.schema, b"pandas").get("index_columns", ()):
        if isinstance(index, dict) and isinstance(index.get("name"), str) and index["name"] not in batch.schema.names:
            yield (index["name"],), index["start"] + index["step"] * (records.rows + np.arange(batch.num_rows))
    for field, values in zip(batch.schema, batch.columns, strict=True):
        if field.name in stated:
            yield (field.name,), categorical(values, stated[field.name])
        else:
            yield from leaves_of((field.name,), field, values, records)


def _stated_categories(batch: Any) -> dict[str, Labels]:
    """The labels of pandas' Categoricals of text, and of HuggingFace's ClassLabels, in the order of their codes."""
    found = {}
    for column in _notes(batch.schema, b"pandas").get("columns", ()):
        if column.get("pandas_type") == "categorical" and (name := column.get("field_name")) in batch.schema.names:
            with suppress(AttributeError):
                found[name] = batch.column(name).dictionary.to_pylist()
    for name, feature in _notes(batch.schema, b"huggingface").get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in batch.schema.names:
            found[name] = feature.get("names") if "int" in str(batch.schema.field(name).type)[:4] else None
    return {name: tuple(texts) for name, texts in found.items() if texts and set(map(type, texts)) == {str}}


def _notes(schema: Any, writer: bytes) -> dict[str, Any]:
    try:
        notes = json.loads((schema.metadata or {}).get(writer, b"{}"))
    except ValueError:
        return {}
    return notes if isinstance(notes, dict) else {}
