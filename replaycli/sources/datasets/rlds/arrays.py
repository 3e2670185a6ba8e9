"""Decodes one feature of the records as a column, with a row for each step or for each episode."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

import deflate
import numpy as np

from replaycli import images
from replaycli.errors import InputError
from replaycli.labels import CODE, TooManyLabelsError, Vocabulary
from replaycli.padding import LENGTH, check_padding, with_width
from replaycli.reporting import listed
from replaycli.schema import Array, Field
from replaycli.sources.columns import NO_ROWS, Column, constant, described, joined, slices
from replaycli.sources.datasets.rlds.features import IMAGE, TEXT, UNKNOWN, ZLIB, Feature
from replaycli.sources.datasets.rlds.records import PIECE_BYTES, Records
from replaycli.sources.datasets.streams import Streamed
from replaycli.sources.files.compression import decompressed
from replaycli.sources.files.spool import Spool

MOST_TEXTS = 1024
UNLIKE = "its values differ in shape, other than along their first axis"


class UnkeptError(Exception):
    """Sound values that no field can hold. The message says why."""


class Decoder:
    """Record k gives rows `bounds[k]` to `bounds[k + 1]`. Raises UnkeptError.

    Text, and whatever has no fixed shape, takes a first pass. Pictures are only measured in it.
    """

    def __init__(self, feature: Feature, records: Records, bounds: Array, spool: Spool, *, of_steps: bool) -> None:
        self._records, self._bounds, self._is_list = records, bounds, feature.lists > of_steps
        if feature.fault or feature.lists > of_steps + 1:
            raise UnkeptError(feature.fault or "it holds lists of lists")
        if count := records.absences[feature.values_key]:
            raise UnkeptError(f"it is missing from {count:,} of the {len(records):,} episodes")
        self._feature = feature = self._as_pictures(feature) or feature
        self.is_picture = feature.encoding == IMAGE
        self.is_jpeg = self.is_picture and self._first_string(feature).startswith(images.JPEG_MAGIC)
        # Padding is the empty label.
        self._vocabulary = Vocabulary([""]) if feature.dtype == TEXT else None
        self.field = Field(feature.dtype if self._vocabulary is None else CODE, feature.shape)
        self._lengths: Array | None = None
        self._codes: Column | None = None
        if self._is_list or UNKNOWN in feature.shape:
            self._measure()
        if not self.field.size:
            raise UnkeptError("it is empty in every row")
        if self._vocabulary is not None:
            self._codes = joined([spool.keep(codes) for _, codes in slices(self.column())])

    def column(self) -> Column:
        """A column that has read nothing yet."""
        labels = None if self._vocabulary is None else self._vocabulary.labels
        values = Streamed(self._padded, self._bounds, self.field) if self._codes is None else self._codes
        return described(values, labels=labels, lengths=self._lengths)

    def _as_pictures(self, feature: Feature) -> Feature | None:
        """Some writers declare their pictures as strings."""
        if feature.dtype != TEXT or feature.shape:
            return None
        if not (first := self._first_string(feature)).startswith((images.JPEG_MAGIC, images.PNG_MAGIC)):
            return None
        with _errors_placed(feature, self._records, 0):
            pixels = images.decoded(first)
        return replace(feature, dtype=pixels.dtype, shape=(UNKNOWN, UNKNOWN, *pixels.shape[2:]), encoding=IMAGE)

    def _first_string(self, feature: Feature) -> bytes:
        with _errors_placed(feature, self._records, 0):
            return next(self._records.strings(feature.values_key, 0), b"")

    def _measure(self) -> None:
        shapes, lengths = set[tuple[int, ...]](), array("i")
        for record in range(len(self._records)):
            for rows in self._rows(record, measuring=True):
                shapes |= {rows.shape[1:]} if rows.shape[1] else set()
                lengths.extend([rows.shape[1]] * len(rows))
        if len({shape[1:] for shape in shapes}) > 1 or (self.is_picture and not self._is_list and len(shapes) > 1):
            sizes = f"{min(shapes)} and {max(shapes)}"
            raise UnkeptError(f"its pictures have several shapes, such as {sizes}" if self.is_picture else UNLIKE)
        self.field = Field(self.field.dtype, max(shapes, default=(0,)))
        if (found := np.asarray(lengths, LENGTH)).min() < found.max():
            try:
                check_padding(self.field, len(found), int(found.max()), float(found.mean()))
            except InputError as error:
                raise UnkeptError(str(error)) from error
            self._lengths = found

    def _padded(self, record: int) -> Iterator[Array]:
        for rows in self._rows(record):
            if self._lengths is None:
                yield rows
            elif rows.size:
                yield with_width(rows, 1, self.field.shape[0])
            else:
                yield np.zeros((len(rows), *self.field.shape), self.field.dtype)

    def _rows(self, record: int, *, measuring: bool = False) -> Iterator[Array]:
        """A record's rows, in pieces of one shape. Raises InputError unless they are as many as they should be."""
        left = count = int(self._bounds[record + 1] - self._bounds[record])
        with _errors_placed(self._feature, self._records, record):
            pieces = self._items(record, count, measuring)
            pieces = self._lists(pieces, record, measuring) if self._is_list else pieces
            for rows in pieces:
                # Nobody asks for a piece after the last, so a surplus is looked for before that.
                if (left := left - len(rows)) < 0 or (not left and any(map(len, pieces))):
                    raise InputError(f"it has more than the {count:,} values that the episode calls for")
                yield rows
            if left:
                raise InputError(f"it has {count - left:,} of the {count:,} values that the episode calls for")

    def _lists(self, pieces: Iterator[Array], record: int, measuring: bool) -> Iterator[Array]:
        """Each list of items as one row."""
        key, items = self._feature.lengths_key, (item for piece in pieces for item in piece)
        lengths = [None] if key is None else self._integers(key, record).tolist()
        for length in lengths:
            own = list(islice(items, length))
            if len({item.shape for item in own}) > 1:
                raise UnkeptError(UNLIKE)
            if length is not None and len(own) < length:
                raise InputError("it has fewer values than its lengths call for")
            shape = (1, len(own), *(own[0].shape if own else ()))
            yield constant(0, bool, shape) if measuring else np.array(own, self.field.dtype)[None]
        if next(items, None) is not None:
            raise InputError("it has more values than its lengths call for")

    def _items(self, record: int, count: int, measuring: bool) -> Iterator[Array]:
        feature, key = self._feature, self._feature.values_key
        if feature.encoding == IMAGE:
            for data in self._records.strings(key, record):
                yield (_outline(data, feature) if measuring else _picture(data, feature))[None]
        elif feature.encoding:
            yield from self._unpacked(self._records.strings(key, record), record)
        elif UNKNOWN not in feature.shape:
            yield from _in_rows(self._values(record), feature.shape)
        elif self._is_list:
            raise UnkeptError(UNLIKE)
        elif count:
            # Only a record's number of values shows their shape.
            yield _shaped(np.concatenate([np.empty(0, self.field.dtype), *self._values(record)]), count, feature.shape)

    def _values(self, record: int) -> Iterator[Array]:
        """The values of a plain list, in flat pieces."""
        key, dtype = self._feature.values_key, self.field.dtype
        if self._vocabulary is None:
            yield from (one.astype(dtype) for one in self._records.numbers(key, record, are_floats=dtype.kind == "f"))
            return
        strings = self._records.strings(key, record)
        try:
            while texts := [data.decode() for data in islice(strings, MOST_TEXTS)]:
                yield self._vocabulary.codes(texts)
        except UnicodeDecodeError:
            raise UnkeptError("it holds binary data, not numbers or text") from None
        except TooManyLabelsError as error:
            raise UnkeptError(f"it {error}") from error

    def _unpacked(self, strings: Iterator[bytes], record: int) -> Iterator[Array]:
        """Items that are each held as their bytes, perhaps compressed."""
        feature = self._feature
        size = 0 if UNKNOWN in feature.shape else feature.item.row_bytes
        raw = (_inflated(data, size) for data in strings) if feature.encoding == ZLIB else strings
        if feature.shapes_key:
            shapes = iter(self._integers(feature.shapes_key, record).reshape(-1, len(feature.shape)).tolist())
            yield from (_shaped(_numbers(data, feature), 1, next(shapes, feature.shape)) for data in raw)
        elif UNKNOWN in feature.shape:
            yield from (_shaped(_numbers(data, feature), 1, feature.shape) for data in raw)
        else:
            while batch := list(islice(raw, 1 + PIECE_BYTES // size)):
                if odd := {*map(len, batch)} - {size}:
                    raise InputError(f"a value has {min(odd):,} bytes, where {feature.item} takes {size:,}")
                yield _shaped(_numbers(b"".join(batch), feature), len(batch), feature.shape)

    def _integers(self, key: str, record: int) -> Array:
        return np.concatenate([NO_ROWS, *self._records.numbers(key, record, are_floats=False)])


def step_counts(features: Iterable[Feature], records: Records) -> Array:
    """How many steps each record has, by the smallest feature that shows it."""
    plain = [one for one in features if not one.fault and one.lists == 1 and not records.absences[one.values_key]]
    plain = [one for one in plain if one.encoding or (UNKNOWN not in one.shape and one.item.size)]
    if not plain:
        raise InputError(
            f"its records lack the steps that features.json describes; they have {listed(records.other_keys)}"
        )
    feature = min(plain, key=lambda one: (bool(one.encoding) or one.dtype == TEXT, one.item.row_bytes))
    key, counts = feature.values_key, np.empty(len(records), np.int64)
    for record in range(len(records)):
        with _errors_placed(feature, records, record):
            if feature.encoding or feature.dtype == TEXT:
                count = sum(1 for _ in records.strings(key, record))
            else:
                count = sum(map(len, records.numbers(key, record, are_floats=feature.dtype.kind == "f")))
        counts[record] = count if feature.encoding else count // feature.item.size
    return counts


@contextmanager
def _errors_placed(feature: Feature, records: Records, record: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{feature.key}, in {records.where(record)}: {error}") from error


def _in_rows(pieces: Iterable[Array], shape: tuple[int, ...]) -> Iterator[Array]:
    """Flat pieces as whole rows."""
    size, held, count = math.prod(shape), [], 0
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) >= size:
            values, whole = np.concatenate(held), count - count % size
            held, count = [values[whole:]], count - whole
            yield values[:whole].reshape(-1, *shape)
    if count:
        raise InputError(f"its values don't fill rows of the shape {shape}")


def _inflated(data: bytes, size: int) -> bytes:
    """libdeflate is far quicker, but needs the `size`, and can't say what is wrong."""
    with suppress(deflate.DeflateError):
        if 0 < size <= PIECE_BYTES:
            return bytes(deflate.zlib_decompress(data, size))
    return decompressed(data, ZLIB)


def _numbers(data: bytes, feature: Feature) -> Array:
    if len(data) % feature.dtype.itemsize:
        raise InputError(f"a value has {len(data):,} bytes, which can't be {feature.dtype}")
    return np.frombuffer(data, feature.dtype)


def _shaped(values: Array, rows: int, shape: Sequence[int]) -> Array:
    try:
        return values.reshape(rows, *shape)
    except ValueError:
        raise InputError(f"{len(values):,} values don't fill {rows:,} rows of the shape {tuple(shape)}") from None


def _outline(data: bytes, feature: Feature) -> Array:
    """Zeros in a picture's shape, or the picture if its channels are not declared."""
    if UNKNOWN in feature.shape[2:]:
        return _picture(data, feature)
    return constant(0, feature.dtype, (*images.size_of(data), *feature.shape[2:]))


def _picture(data: bytes, feature: Feature) -> Array:
    pixels, channels = np.atleast_3d(images.decoded(data, remember=True)), math.prod(feature.shape[2:])
    if feature.dtype == np.float32 and pixels.shape[2] == 4:
        # Each float's four bytes are the four channels of a PNG.
        pixels = pixels.view("<f4")
    elif feature.dtype == np.uint16 and pixels.dtype == np.int32:
        # As Pillow gave 16 bits before its version 10.3.
        pixels = pixels.astype(np.uint16)
    elif channels == 3 and pixels.shape[2] in (1, 4):
        # TFDS stores a file as it is given, and decodes it to the channels that were declared.
        pixels = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    sizes = zip((*feature.shape[:2], channels), pixels.shape, strict=True)
    if pixels.dtype != feature.dtype or any(wanted not in (found, UNKNOWN) for wanted, found in sizes):
        raise InputError(f"a picture is {pixels.dtype} {pixels.shape}, not {feature.dtype} {feature.shape}")
    return pixels.reshape(*pixels.shape[:2], *feature.shape[2:])
