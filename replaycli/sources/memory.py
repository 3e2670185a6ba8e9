"""Turns data that is in memory into what a loader gives: dicts, lists, numbers, text and arrays.

Containers are made anew, and arrays are shared. No library is imported unless the data is of that library.
"""

import datetime as dt
import io
import pickle
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import chain, islice
from pathlib import PurePath
from types import ModuleType
from typing import Any
from uuid import UUID

import numpy as np

from replaycli.interrupts import raise_if_interrupted
from replaycli.sources.columns import Mapped
from replaycli.sources.files.formats import load
from replaycli.sources.files.opened import Loading
from replaycli.sources.flat_columns import frame_of
from replaycli.sources.pickles.arrays import object_array, with_missing
from replaycli.sources.pickles.contents import has_own_reader
from replaycli.sources.pickles.data_frames import categorical_column, named_columns, names_a_step
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.stand_ins import opaque
from replaycli.sources.pickles.times import as_datetime64
from replaycli.sources.values import is_array
from replaycli.store.paths import ONE_SOURCE

ATOMS = frozenset({type(None), bool, int, float, str, bytes, *np.sctypeDict.values()} - {np.void, np.object_})
# Another library's array with more values than this is read a block at a time.
LAZY_VALUES = 1 << 16


@dataclass(frozen=True)
class InMemory:
    """A source that is no file."""

    data: Any

    @property
    def kind(self) -> str:
        return "iterator" if isinstance(self.data, Iterator) else type(self.data).__name__

    @property
    def name(self) -> str:
        """What the history calls it."""
        return f"<{self.kind} in memory>"

    def __str__(self) -> str:
        return f"the {self.kind}"


def is_data(source: Any) -> bool:
    """Whether an argument holds rows, rather than names files. An iterator counts, since a look would use up a row."""
    if isinstance(source, (*ONE_SOURCE, bytes)) or type(source) in ATOMS:
        return False
    if isinstance(source, Mapping | Iterator) or not isinstance(source, Iterable) or hasattr(source, "columns"):
        return True
    try:
        return not isinstance(next(iter(source), ""), ONE_SOURCE)
    except TypeError:
        return False


def peeked(source: InMemory) -> InMemory | list[Any]:
    """The source, or a list of its items if it is an iterator of paths."""
    if not isinstance(source.data, Iterator) or not (first := list(islice(source.data, 1))):
        return source
    items = chain(first, source.data)
    return list(items) if isinstance(first[0], ONE_SOURCE) else InMemory(items)


def contents_in(source: InMemory, loading: Loading) -> Any:
    """What the source holds. If it is an iterator it is used up, but none inside it is: that might never end."""
    if not isinstance(source.data, Iterator):
        return _Walker(loading).value(source.data)
    # A generator may fill the same array or object again for each row, so each row is copied as it comes.
    walker, rows = _Walker(loading, copies=True), []
    for row in source.data:
        raise_if_interrupted()
        rows.append(walker.value(row))
        walker.forget_objects()
    return rows


class _Walker:
    def __init__(self, loading: Loading, *, copies: bool = False) -> None:
        self._loading, self._copies = loading, copies
        self._readers: dict[type, Callable[[Any], Any]] = {}
        # Objects may refer to each other. Each is kept, so that its id stays its own.
        self._objects: dict[int, tuple[Any, dict[str, Any]]] = {}

    def value(self, value: Any) -> Any:
        if (kind := type(value)) in ATOMS:
            return value
        if kind not in self._readers:
            self._readers[kind] = self._reader_of(value)
        return self._readers[kind](value)

    def _reader_of(self, value: Any) -> Callable[[Any], Any]:
        """By the first of its classes that is known, or else by what it can do."""
        classes = {f"{one.__module__.partition('.')[0]}.{one.__name__}" for one in type(value).__mro__}
        by_name: dict[str, Callable[[Any], Any]] = {
            "numpy.MaskedConstant": lambda _: None,
            "numpy.MaskedArray": lambda array: self._array(with_missing(array.data, np.ma.getmaskarray(array))),
            "numpy.ndarray": self._array,
            "numpy.void": lambda record: self._array(np.asarray(record)),
            "torch.Tensor": lambda tensor: self._array(_tensor(tensor)),
            **dict.fromkeys(("pandas.NAType", "pandas.NaTType"), lambda _: None),
            "pandas.DataFrame": self._pandas_frame,
            "pandas.Series": self._pandas_series,
            **dict.fromkeys(("pandas.Index", "pandas.ExtensionArray"), self._pandas_column),
            **dict.fromkeys(("pandas.Interval", "pandas.Period"), str),
            **dict.fromkeys(("pyarrow.Table", "pyarrow.RecordBatch"), self._arrow_table),
            "pyarrow.ChunkedArray": self._arrow_column,
            "pyarrow.Array": self._arrow_column,
            "datasets.Dataset": lambda dataset: self._arrow_table(dataset.with_format("arrow")[:]),
            "polars.LazyFrame": lambda frame: self.value(frame.collect()),
            "polars.DataFrame": lambda frame: frame_of({one.name: self.value(one) for one in frame.get_columns()}),
            "polars.Series": self._polars_column,
        }
        by_type: list[tuple[Any, Callable[[Any], Any]]] = [
            (int, int),
            (float | Decimal | Fraction, float),
            (str, str.__str__),
            (Enum, lambda member: member.name),
            (PurePath | UUID, str),
            (dt.datetime, as_datetime64),
            (dt.date, np.datetime64),
            (dt.timedelta, np.timedelta64),
            (Mapping, self._mapping),
            (tuple, self._tuple),
            (deque, lambda items: deque(self._list(items), items.maxlen)),
            (list | range, self._list),
        ]
        found = [read for name, read in by_name.items() if name in classes]
        found += [read for kind, read in by_type if isinstance(value, kind)]
        if found:
            return found[0]
        if isinstance(value, type | ModuleType | Iterator) or (callable(value) and not is_dataclass(value)):
            return lambda code: opaque(type(code).__name__)
        if has_own_reader(f"{type(value).__module__}.{type(value).__name__}"):
            return lambda known: load_pickle(io.BytesIO(pickle.dumps(known, pickle.HIGHEST_PROTOCOL)))
        if hasattr(value, "__array__") and not is_dataclass(value):
            return self._other_array
        is_plain_collection = isinstance(value, Collection) and not hasattr(value, "__dict__")
        return self._list if is_plain_collection and not isinstance(value, set | frozenset) else self._object

    def _list(self, items: Iterable[Any]) -> list[Any]:
        raise_if_interrupted()
        return list(items) if ATOMS.issuperset(map(type, items)) else list(map(self.value, items))

    def forget_objects(self) -> None:
        self._objects.clear()

    def _tuple(self, items: tuple[Any, ...]) -> Any:
        values = tuple(map(self.value, items))
        return dict(zip(names, values, strict=True)) if (names := getattr(items, "_fields", None)) else values

    def _mapping(self, members: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key.name if isinstance(key, Enum) else key: self.value(value) for key, value in members.items()}

    def _object(self, value: Any) -> Any:
        """Its attributes by name."""
        if id(value) not in self._objects:
            slots = [name for one in type(value).__mro__ for name in vars(one).get("__slots__", ())]
            names = [*getattr(value, "__dict__", ()), *slots]
            if not (names := [name for name in names if not name.startswith("__") and hasattr(value, name)]):
                return opaque(type(value).__name__)
            self._objects[id(value)] = value, (members := dict[str, Any]())
            members.update((name, self.value(getattr(value, name))) for name in names)
        return self._objects[id(value)][1]

    def _array(self, array: Any) -> Any:
        if not array.dtype.hasobject:
            return np.array(array) if self._copies else np.asarray(array)
        if array.dtype.names:
            members = {name: self._array(array[name]) for name in array.dtype.names}
            return frame_of(members) if array.ndim == 1 else members
        return self.value(array.tolist())

    def _other_array(self, array: Any) -> Any:
        """Such as JAX's, TensorFlow's, or a dataset of h5py."""
        is_large = is_array(array) and np.prod(array.shape) > LAZY_VALUES
        return Mapped(array, np.asarray) if is_large else self._array(np.asarray(array))

    def _pandas_frame(self, frame: Any) -> Any:
        columns = [self._pandas_column(column) for _, column in frame.items()]
        if type(frame.columns).__name__ == "RangeIndex":
            return tuple(columns)
        levels = [(place, name) for place, name in enumerate(frame.index.names) if isinstance(name, str)]
        index = [(name, self._pandas_column(frame.index.get_level_values(place))) for place, name in levels]
        return frame_of(named_columns(zip(frame.columns, columns, strict=True), index))

    def _pandas_series(self, series: Any) -> Any:
        """A column, or one step, as `iterrows` gives."""
        is_step = series.index.dtype.kind == "O" and names_a_step(series.index.tolist())
        return self._mapping(series.to_dict()) if is_step else self._pandas_column(series)

    def _pandas_column(self, column: Any) -> Any:
        values, dtype = getattr(column, "array", column), column.dtype
        if isinstance(dtype, np.dtype):
            return self._array(np.asarray(column))
        if dtype.name == "category":
            categories = self._pandas_column(dtype.categories)
            categories = object_array(categories) if isinstance(categories, list) else categories
            return categorical_column(values.codes, categories)
        if getattr(dtype, "tz", None):
            return values.tz_convert(None).to_numpy()
        if (numbers := getattr(dtype, "numpy_dtype", np.dtype(object))).kind in "biuf":
            filled = values.to_numpy(numbers, na_value=numbers.type(0))
            return self._array(with_missing(filled, np.asarray(values.isna())))
        return self._list(values.tolist())

    def _arrow_table(self, table: Any) -> Any:
        import pyarrow.ipc

        with pyarrow.ipc.new_file(str(path := self._loading.spool.new_file()), table.schema) as writer:
            writer.write(table)
        return load(path, self._loading)

    def _arrow_column(self, column: Any) -> Any:
        import pyarrow

        return self._arrow_table(pyarrow.table({"values": column}))["values"]

    def _polars_column(self, column: Any) -> Any:
        kind = type(column.dtype).__name__
        if kind == "Struct":
            return {name: self._polars_column(column.struct.field(name)) for name in column.struct.fields}
        if kind == "Enum":
            codes = column.to_physical().cast(int).fill_null(-1).to_numpy()
            return categorical_column(codes, object_array(column.dtype.categories.to_list()))
        if kind == "List" and len(lengths := column.list.len().unique()) == 1 and lengths[0]:
            return self._polars_column(column.list.to_array(lengths[0]))
        flat = column.reshape((-1,)) if kind == "Array" and not column.null_count() else column
        # numpy would make floats of integers that have gaps.
        is_whole = str(flat.dtype).startswith(("Int", "UInt", "Bool")) and not flat.null_count()
        if is_whole or flat.dtype.is_float() or kind in ("Datetime", "Date", "Duration"):
            return self._array(column.to_numpy())
        return self._list(column.to_list())


def _tensor(tensor: Any) -> Any:
    """Its values, which are shared unless they lie on another device or numpy lacks their type."""
    tensor = tensor.detach().cpu().to_dense()
    is_narrow = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
    return (tensor.float() if is_narrow else tensor).numpy(force=True)
