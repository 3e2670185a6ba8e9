"""A file's summary as bytes: four lines of JSON, its tables of chunks, and a CRC-32 of all that.

The first line is the file's own. The others tend to be the same in all of a dataset's files, and are then parsed once.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import astuple
from functools import cache
from typing import Any

import deflate
import h5py
import numpy as np

from replaycli.schema import Field, format_errors
from replaycli.store.chunks import PackedChunks
from replaycli.store.codecs import COMPRESSIONS
from replaycli.store.file_buffer import Outline
from replaycli.store.frames.pools import Pool, parse_pools, pools_text
from replaycli.store.metadata import Metadata
from replaycli.store.sharding.labels import ShardLabel
from replaycli.store.sharding.summaries import Seal, Summary

# Raise the number whenever a release would summarize some file otherwise. Records of other kinds are passed over.
KIND = f"replaycli summary 1 {sys.byteorder}".encode()
_KIND_CRC = deflate.crc32(KIND)
CRC_BYTES = 4


def as_record(summary: Summary) -> bytes:
    """Metadata with a value or an attribute of a rare type is left out."""
    outline, metadata = summary.outline, summary.metadata or Metadata()
    fields = {name: [one.dtype.name, one.shape, one.labels, one.names] for name, one in outline.fields.items()}
    try:
        attributes = {owner: _encoded_entries(found) for owner, found in metadata.attributes.items()}
        rest = [metadata.partition_rule, _encoded_entries(metadata.values), attributes, metadata.origins, metadata.card]
    except TypeError:
        rest = None
    history = list(metadata.history)
    if result := history[-1].get("checksum") if history else None:
        history[-1] = history[-1] | {"checksum": None}
    chunks = {name: [one.compression, one.capacity, len(one.table)] for name, one in summary.chunks.items()}
    label = summary.label and astuple(summary.label)
    own = [summary.seal, outline.rows, label, summary.ids, summary.normalized, metadata.checksums, result]
    lines = [
        [*own, chunks, summary.frames],
        [fields, pools_text(outline.pools), outline.compression],
        history,
        summary.metadata and rest,
    ]
    tables = b"".join(one.table for one in summary.chunks.values())
    body = b"\n".join([*(json.dumps(line, separators=(",", ":")).encode() for line in lines), tables])
    return body + _crc_of(body)


class RecordReader:
    """The summaries that it gives share whatever is alike in them."""

    def __init__(self) -> None:
        self._types, self._history, self._rest = cache(_parsed_types), cache(_parsed_history), cache(_parsed_rest)

    def summary(self, record: bytes) -> Summary | None:
        """None for a record that is damaged, or of another kind."""
        body = record[:-CRC_BYTES]
        if _crc_of(body) != record[-CRC_BYTES:]:
            return None
        try:
            return self._parsed(*body.split(b"\n", 4))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return None

    def _parsed(self, own: bytes, types: bytes, history: bytes, rest: bytes, tables: bytes) -> Summary:
        (size, spans, crc), rows, label, ids, normalized, checksums, result, listed, frames = json.loads(own.decode())
        fields, pools, compression = self._types(types)
        counts = [size, rows, *frames.values(), *(label or ())[1:], *(number for span in spans for number in span)]
        if {*map(type, counts)} != {int} or min(counts) < 0 or max(map(sum, spans)) > size:
            raise ValueError("its numbers don't fit")
        chunks, start = {}, 0
        for name, (packing, capacity, length) in listed.items():
            chunks[name] = PackedChunks(packing, capacity, tables[start : (start := start + length)])
        metadata, steps = None, self._history(history)
        if shared := self._rest(rest):
            steps = (*steps[:-1], steps[-1] | {"checksum": result}) if result else steps
            metadata = Metadata(steps, dict(checksums), *shared)
        return Summary(
            Seal(size, spans, crc),
            Outline(rows, fields, pools, compression),
            label and ShardLabel(*label),
            ids and (int(ids[0]), int(ids[1])),
            normalized,
            metadata,
            chunks,
            {pool.frames_path: frames[pool.frames_path] for pool in pools},
        )


def _crc_of(body: bytes) -> bytes:
    return int(deflate.crc32(body, _KIND_CRC)).to_bytes(CRC_BYTES, "little")


def _parsed_types(line: bytes) -> tuple[dict[str, Field], tuple[Pool, ...], str]:
    stored, pools, compression = json.loads(line)
    fields = {}
    for name, (dtype, shape, *tables) in stored.items():
        labels, names = (None if table is None else tuple(table) for table in tables)
        fields[name] = Field(np.dtype(dtype), tuple(map(int, shape)), labels, names)
    if format_errors(fields) or compression not in COMPRESSIONS:
        raise ValueError("no file has these fields")
    return fields, parse_pools(pools), compression


def _parsed_history(line: bytes) -> tuple[dict[str, Any], ...]:
    return tuple(map(dict, json.loads(line)))


def _parsed_rest(line: bytes) -> tuple[Any, ...] | None:
    """The members of a `Metadata` that follow its checksums."""
    if (rest := json.loads(line)) is None:
        return None
    rule, values, attributes, origins, card = rest
    attributes = {owner: _decoded_entries(found) for owner, found in attributes.items()}
    return rule, _decoded_entries(values), attributes, origins, dict(card)


def _encoded_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encoded(value) for name, value in entries.items()}


def _decoded_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _decoded(value) for name, value in entries.items()}


def _encoded(value: Any) -> Any:
    """Text, bytes, or an array or a scalar of these or of numbers. Raises TypeError for anything else."""
    if type(value) is str:
        return value
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.itemsize:
        shape, text = value.shape if isinstance(value, np.ndarray) else None, h5py.check_string_dtype(value.dtype)
        if text and value.dtype.hasobject:
            return {"text": text, "shape": shape, "items": [_encoded(item) for item in value.flat]}
        if text and value.dtype.metadata:
            return {"text": text, "shape": shape, "hex": value.tobytes().hex()}
        if value.dtype.kind in "biufcS" and not value.dtype.metadata:
            return {"dtype": value.dtype.str, "shape": shape, "hex": value.tobytes().hex()}
    raise TypeError(f"a record has no form for {type(value).__name__}")


def _decoded(entry: Any) -> Any:
    if isinstance(entry, str):
        return entry
    if "bytes" in entry:
        return bytes.fromhex(entry["bytes"])
    dtype = h5py.string_dtype(*entry["text"]) if "text" in entry else np.dtype(entry["dtype"])
    if "items" in entry:
        flat = np.array([_decoded(item) for item in entry["items"]], dtype)
    else:
        flat = np.frombuffer(bytearray.fromhex(entry["hex"]), dtype)
    return flat[0] if entry["shape"] is None else flat.reshape(entry["shape"])
