"""Reads TFDS's features.json, which gives the type and the shape of each key in a record."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaycli.schema import NUMERIC_KINDS, Field

TEXT = np.dtype(object)
IMAGE, ZLIB, BYTES = "image", "zlib", "bytes"
UNKNOWN = -1


@dataclass(frozen=True)
class Feature:
    """One array of a record."""

    key: str
    dtype: np.dtype[Any] = TEXT
    shape: tuple[int, ...] = ()
    """Of one item, with `UNKNOWN` for a size that may vary."""
    encoding: str = ""
    """How each item is held in a string of its own, if it is."""
    lists: int = 0
    """How many sequences it lies in, the steps included."""
    description: str = ""
    fault: str | None = None
    """Why it can't be read."""

    @property
    def item(self) -> Field:
        """An item's type, with 1 for each size that is unknown."""
        return Field(self.dtype, tuple(map(abs, self.shape)))

    @property
    def values_key(self) -> str:
        return self._inner_key("/value")

    @property
    def shapes_key(self) -> str | None:
        """Where each item's shape is stored, if its size alone would not show it."""
        return self._inner_key("/shape") if self._has_shapes else None

    @property
    def lengths_key(self) -> str | None:
        """Where the length of each inner sequence is stored."""
        return f"{self.key}{'/value' * self._has_shapes}/ragged_row_lengths_0" if self.lists > 1 else None

    @property
    def _has_shapes(self) -> bool:
        return self.encoding != IMAGE and self.shape.count(UNKNOWN) > 1

    def _inner_key(self, suffix: str) -> str:
        return self.key + suffix * self._has_shapes + "/ragged_flat_values" * (self.lists > 1)


def features_in(node: Any, key: str = "", lists: int = 0) -> Iterator[Feature]:
    """The arrays that a node of the file describes, by sorted keys."""
    kind, content = _kind_and_content(node)
    feature = Feature(key, lists=lists, description=str(node.get("description", "")))
    if kind == "featuresdict":
        # In the oldest spelling, the members stand alone.
        members = content if "type" in node and "proto_cls" not in node else content.get("features", {})
        for name in sorted(members):
            yield from features_in(members[name], f"{key}/{name}" if key else name, lists)
    elif kind in ("sequence", "dataset"):
        yield from features_in(content["feature"], key, lists + 1)
    elif kind == "text":
        yield feature
    elif kind == "classlabel":
        yield replace(feature, dtype=np.dtype(np.int64))
    elif kind in ("tensor", "scalar", "boundingbox", "audio", "image", "video"):
        yield _array(feature, kind, content)
    else:
        yield replace(feature, fault=f"it is of the kind {kind!r}, which is not read")


def _kind_and_content(node: Any) -> tuple[str, Any]:
    """TFDS first wrote a class's name beside its arguments, then beside a protobuf's JSON, and now that JSON alone."""
    if "type" in node:
        name, content = node["type"], node["content"]
    elif not (name := next((key for key, one in node.items() if isinstance(one, dict)), "")):
        return "unknown", {}
    else:
        content = node[name]
    if (kind := re.sub(r".*\.|_", "", name).lower()) == "jsonfeature":
        name, content = node.get("pythonClassName", ""), content.get("json", "{}")
        kind = name.rpartition(".")[2].lower()
    return kind, json.loads(content) if isinstance(content, str) else content


def _array(feature: Feature, kind: str, content: Any) -> Feature:
    sizes = content.get("shape") or []
    sizes = sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes
    shape = tuple(UNKNOWN if size is None else max(int(size), UNKNOWN) for size in sizes)
    encoding, name = str(content.get("encoding") or "none").lower().removesuffix("none"), content.get("dtype", "uint8")
    if kind == "video":
        feature, shape = replace(feature, lists=feature.lists + 1), shape[1:]
    if kind in (IMAGE, "video"):
        encoding, shape = IMAGE, shape or (UNKNOWN, UNKNOWN, 3)
    # A list of floats has 32 bits, whatever they were before.
    dtype = TEXT if name in ("string", "object", "str") else _dtype("float32" if name == "bfloat16" else name)
    if dtype is None or (encoding and name == "bfloat16") or encoding not in ("", IMAGE, ZLIB, BYTES):
        return replace(feature, fault=f"it holds {name}{f' as {encoding}' * bool(encoding)}, which is not read")
    if encoding == IMAGE and dtype == np.uint16 and shape[2:] not in ((), (1,)):
        return replace(feature, fault="it holds 16-bit pictures of several channels, which are not read")
    return replace(feature, dtype=dtype, shape=shape, encoding=encoding)


def _dtype(name: str) -> np.dtype[Any] | None:
    try:
        dtype = np.dtype(name)
    except TypeError:
        return None
    return dtype if dtype.kind in NUMERIC_KINDS else None
