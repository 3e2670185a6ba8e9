"""The columns of a pickled pandas DataFrame, read from its inert stand-in."""

from __future__ import annotations

from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.instances import Instance


def is_data_frame(instance: Instance) -> bool:
    return instance.kind.startswith("pandas.") and instance.kind.endswith(".DataFrame")


def columns_of(frame: Instance) -> dict[str, Any] | tuple[Any, ...]:
    """By name, or in order where the frame's columns are only numbered."""
    try:
        manager = frame.attributes.get("_mgr") or frame.attributes["_data"]
        if manager.args:
            blocks, axes = [block.args[:2] for block in manager.args[0]], manager.args[1]
        else:
            # Before pandas 1.3.
            state = manager.state[3]["0.14.1"]
            blocks, axes = [(block["values"], block["mgr_locs"]) for block in state["blocks"]], state["axes"]
        columns: dict[int, Any] = {}
        for values, places in blocks:
            lines = values.to_array() if isinstance(values, PickledArray) else [_values(values)]
            columns.update(zip(_places(places, len(lines)), lines, strict=True))
        ordered = tuple(columns[place] for place in range(len(columns)))
        labels = axes[0].args[1].get("data")
        names = None if labels is None else _values(labels)
        if names is not None and len(set(map(str, names))) != len(ordered):
            raise ValueError
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise InputError("a pandas DataFrame is of a kind that can't be read; save it with to_parquet") from error
    return ordered if names is None else dict(zip(map(str, names), ordered, strict=True))


def _places(places: Any, count: int) -> list[int]:
    if isinstance(places, PickledArray):
        return [int(place) for place in places.to_array()]
    start, _, step = places.args
    return [start + number * (step or 1) for number in range(count)]


def _values(array: Any) -> Any:
    """A plain array, or the text in one of pandas' string arrays, which is kept in objects or in Arrow's buffers."""
    if isinstance(array, PickledArray):
        return array.to_array()
    if not any("String" in getattr(part, "kind", "") for part in (array, *array.args[:1])):
        return array
    if isinstance(array.state, tuple):
        return next(member for member in array.state if isinstance(member, PickledArray)).to_array()
    _, count, _, first, (_, offsets, text), *_ = array.attributes["_pa_array"].args[0]
    data = bytes(text.args[0])
    wide = len(offsets.args[0]) >= 8 * (first + count + 1)
    bounds = np.frombuffer(offsets.args[0], np.int64 if wide else np.int32)[first : first + count + 1]
    return [data[bounds[number] : bounds[number + 1]].decode() for number in range(count)]
