"""Unpacks the records that RLlib writes as JSON or Parquet into one table of steps.

A record is a batch of steps, one step, or a stretch of an episode in msgpack. Its columns may be packed: a pickle,
compressed with lz4, in base64. libraries/rllib.py says what the table's columns mean.
"""

import base64
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import listed
from replaycli.schema import NUMERIC_KINDS, Array, Field
from replaycli.sources.files.compression import decompressed
from replaycli.sources.files.expansion import check_expansion
from replaycli.sources.files.opened import Loading, needed_library
from replaycli.sources.files.records import Records
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.values import SEQUENCES, Frame, UnusableColumn, children, is_array, length_of, plain

BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
# lz4's magic number, in base64.
PACKED_START = "BCJNG"
MOST_HELD_BYTES = 1 << 23


def recognises(record: Any) -> bool:
    """Whether a file's first record needs unpacking. Steps in plain columns are read as any table is."""
    if not isinstance(record, dict):
        return False
    # Observations that are dicts stay plain, whatever else is packed.
    columns = record.values() if "eps_id" in record else [record.get("obs")]
    return record.get("type") in BATCH_TYPES or any(map(_is_packed, columns)) or _is_episode(record)


def steps_in(batches: Iterable[list[Any]], loading: Loading) -> Frame:
    """The steps of all records, which come a few megabytes at a time."""
    steps, count = _Steps(loading), 0
    for batch in batches:
        for record in batch:
            count += 1
            try:
                steps.add(record)
            except InputError as error:
                raise type(error)(f"RLlib's record {count:,}: {error}") from error
        steps.flush()
    return steps.records.frame()


class _Steps:
    """Holds steps as a list for each column, until there are enough for a batch."""

    def __init__(self, loading: Loading) -> None:
        self.records = Records(loading)
        self._columns: dict[str, list[Any]] = {}
        self._faults: dict[str, UnusableColumn] = {}
        self._rows = self._bytes = 0
        self._policies: dict[str, None] = {}
        self._moulds: dict[str, _Mould | None] = {}
        self._sizes: dict[str, int] = {}

    def add(self, record: Any) -> None:
        if not isinstance(record, dict):
            raise InputError("it is not a batch, as the first one is")
        if _is_episode(record):
            self._add_columns(_episode_columns(record["item"]))
        elif record.get("type") == "MultiAgentBatch":
            batches = {name: batch for name, batch in children(record.get("policy_batches")).items() if batch}
            self._policies |= dict.fromkeys(batches)
            if len(self._policies) > 1:
                raise UnsupportedError(
                    f"it has steps of several policies ({listed(self._policies)}), and a buffer holds those of one; "
                    "write batch.policy_batches[NAME] of each batch to a file of its own"
                )
            for batch in batches.values():
                self._add_columns(children(batch))
        else:
            self._add_columns({key: value for key, value in record.items() if key != "type"})
        if self._bytes > MOST_HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        columns = {key: [*values, *[None] * (self._rows - len(values))] for key, values in self._columns.items()}
        if "infos" in columns:
            # RLlib fills the first row of a batch with a 0.
            columns["infos"] = [info if isinstance(info, dict | str) else None for info in map(plain, columns["infos"])]
        leaves = [leaf for key, values in columns.items() for leaf in self.records.leaves((key,), values)]
        self.records.add([*leaves, *(((key,), fault) for key, fault in self._faults.items())], self._rows)
        self._columns, self._rows, self._bytes = {}, 0, 0

    def _add_columns(self, stored: Mapping[str, Any]) -> None:
        columns = {key: self._unpacked(key, value) if _is_packed(value) else value for key, value in stored.items()}
        rows = length_of(columns.get("rewards", columns.get("actions")))
        for key, column in columns.items():
            values = [column] if rows is None else _rows_of(column, rows)
            if values is None:
                self._faults[key] = UnusableColumn(0, f"a batch of {rows:,} steps does not have one for each", True)
            else:
                held = self._columns.setdefault(key, [])
                held += [*[None] * (self._rows - len(held)), *values]
        self._rows += 1 if rows is None else rows

    def _unpacked(self, key: str, text: str | bytes) -> Any:
        try:
            data = decompressed(base64.b64decode(text, validate=True), "lz4")
        except ValueError as error:
            raise InputError(f"its packed {key} is damaged: {error}") from error
        self._bytes += len(data)
        mould, size = self._moulds.get(key), self._sizes.get(key)
        if mould and (array := mould.array_in(data)) is not None:
            return array
        value, self._sizes[key] = _unpickled(data), len(data)
        if size == len(data) and is_array(value):
            self._moulds[key] = _Mould.of(data, value)
        return value


@dataclass(frozen=True)
class _Mould:
    """The bytes around an array's values in its pickle. Each step may have a pickle, and most differ only in those."""

    start: bytes
    end: bytes
    model: Array

    @classmethod
    def of(cls, data: bytes, array: Array) -> "_Mould | None":
        """None unless other bytes in the place of the array's do load as its values."""
        start, found, end = data.rpartition(array.tobytes()) if array.size else (b"", b"", b"")
        probe = np.random.default_rng(0).bytes(array.nbytes)
        with suppress(InputError):
            loaded = _unpickled(start + probe + end) if found else None
            if isinstance(loaded, np.ndarray) and Field.of(loaded[None]) == Field.of(array[None]):
                return cls(start, end, array) if loaded.tobytes() == probe else None
        return None

    def array_in(self, data: bytes) -> Array | None:
        model, first = self.model, len(self.start)
        if len(data) - len(self.end) != first + model.nbytes or not data.startswith(self.start):
            return None
        values = np.frombuffer(data, model.dtype, model.size, first)
        return values.reshape(model.shape) if data.endswith(self.end) else None


def _unpickled(data: bytes) -> Any:
    value = load_pickle(io.BytesIO(data))
    check_expansion(value, len(data))
    return plain(value)


def _is_packed(value: Any) -> bool:
    return isinstance(value, str | bytes) and value[:5] in (PACKED_START, PACKED_START.encode())


def _rows_of(column: Any, rows: int) -> list[Any] | None:
    """A value for each step, from a column or a dict or tuple of columns. None if it has another length."""
    if isinstance(column, Mapping | tuple):
        members = {key: _rows_of(plain(member), rows) for key, member in children(column).items()}
        found = {key: values for key, values in members.items() if values is not None}
        return [{key: found[key][row] for key in found} for row in range(rows)] if found == members else None
    if is_array(column) or isinstance(column, (*SEQUENCES, np.ndarray)):
        return list(column[:]) if length_of(column) == rows or len(column[:]) == rows else None
    return [column] * rows


def _is_episode(record: Mapping[str, Any]) -> bool:
    """Whether it is the state of an episode: a msgpack map whose first key is `id_`."""
    return isinstance(item := record.get("item"), bytes) and b"\xa3id_" in item[:8]


def _episode_columns(packed: bytes) -> dict[str, Any]:
    """A stretch of an episode, as the columns that RLlib gives steps elsewhere."""
    msgpack = needed_library("msgpack", "RLlib's episodes")
    try:
        state = msgpack.unpackb(packed, object_hook=_array_in, strict_map_key=False)
        if "agent_episodes" in state:
            raise UnsupportedError("it is an episode of several agents; record the steps of one")
        states, actions, rewards = state["observations"], _own(state["actions"]), _own(state["rewards"])
        steps, first = len(rewards), state["t_started"]
        last = np.arange(steps) == steps - 1
        return {
            "eps_id": state["id_"],
            "t": np.arange(first, first + steps),
            **{"obs": _own(states, stop=-1), "actions": actions, "rewards": rewards, "new_obs": _own(states, 1)},
            **{"terminateds": last & bool(state["is_terminated"]), "truncateds": last & bool(state["is_truncated"])},
            "infos": _own(state["infos"], 1) or None,
            **{key: _own(value) for key, value in (state.get("extra_model_outputs") or {}).items() if value},
        }
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(f"its episode is damaged, or of an unknown form: {error!r}") from error


def _own(buffer: Mapping[str, Any], start: int = 0, stop: int | None = None) -> Any:
    """A slice of an episode's values, which count from after those that it repeats from the stretch before."""
    # After `to_numpy`, a list is no longer of steps, but a tuple with an array for each member.
    if buffer.get("finalized") and isinstance(buffer["data"], dict | list):
        return {key: _own({**buffer, "data": one}, start, stop) for key, one in children(buffer["data"]).items()}
    return buffer["data"][buffer["lookback"] + start : stop]


def _array_in(members: dict[Any, Any]) -> Any:
    """An array or a numpy number, as msgpack-numpy writes it. Arrays of objects are pickles, and stay bytes."""
    if b"nd" not in members:
        return members
    if members.get(b"kind") or (dtype := np.dtype(members[b"type"])).kind not in NUMERIC_KINDS:
        return members[b"data"]
    values = np.frombuffer(members[b"data"], dtype)
    return values.reshape(members[b"shape"]) if members[b"nd"] else values[0]
