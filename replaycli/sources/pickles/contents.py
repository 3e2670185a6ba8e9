"""Unpacks a stand-in object into what it holds: an array, a dict, a sequence or a single value.

Each known class has a reader in `_READERS`. Any other is unpacked by what the file gives it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.dtypes import stack_exactly
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.columns import Column
from replaycli.sources.pickles.arrays import ComputedArray, PickledArray, check_array_size, range_array, stack_pickled
from replaycli.sources.pickles.data_frames import arrow_contents, pandas_contents
from replaycli.sources.pickles.dtypes import PickledDtype, checked_shape, layout_of
from replaycli.sources.pickles.lazy_frames import frame_stack
from replaycli.sources.pickles.stand_ins import Instance, Opaque, UnsupportedError, opaque
from replaycli.sources.pickles.stored import LARGE_BYTES, StoredList
from replaycli.sources.pickles.tensors import Storage, tensor_from_buffer
from replaycli.sources.pickles.times import pandas_timedelta, pandas_timestamp, pickled_datetime, pickled_timedelta

STACKED_BYTES = 1 << 22
"""Arrays that take more together are stacked a few at a time, as they are read."""
# What their functions are called with encodes a value. It is never the values of a row.
_ENCODING_LIBRARIES = {
    *("numpy", "torch", "jax", "jaxlib", "tensorflow", "cupy", "mlx", "mxnet", "paddle", "polars", "tensordict"),
    *("builtins", "datetime", "decimal", "fractions", "dill", "cloudpickle", "joblib", "ctypes", "_ctypes"),
}
_MOST_ENCODING_PARTS = 64
_FORM_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# The dtypes of `array.array`, by the number that its module gives each. The later numbers are encodings of text.
_MACHINE_FORMATS = ["u1", "i1"]
_MACHINE_FORMATS += [order + code for code in ("u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8") for order in "<>"]
_TYPE_CODES = {code: code for code in "bBhHiIqQfd"} | {"l": "q", "L": "Q"}


def contents_of(instance: Instance) -> Any:
    """One level of an object as plain values or a `PickledArray`. Raises only `InputError`.

    An array of a form that is not read gives an `Opaque`, and an object that holds no data gives itself.
    """
    if instance.is_tuple and not instance.fields:  # the usual row, so it takes the fewest steps
        return instance.args
    read = _reader_of(instance)
    if read is None:
        return _generic_contents(instance)
    try:
        return read(instance)
    except _FORM_ERRORS as error:
        raise UnsupportedError(
            f"a {instance.kind} is kept in a form that replaycli does not read; save its values as numpy arrays"
        ) from error


def stack_arrays(values: Sequence[object]) -> Column | None:
    """N pickled arrays of one numeric dtype and shape as a column, or None if they are anything else."""
    first = next(_arrays(values), None)
    if not isinstance(first, PickledArray) or first.dtype.kind not in NUMERIC_KINDS:
        return _stacked(values)
    # Rows may share their frames, or have left them in the file, so all of them at once could take far more room.
    size = first.layout.length
    if size * len(values) <= STACKED_BYTES or (size < LARGE_BYTES and not isinstance(values, StoredList)):
        return _stacked(values)
    is_alike = all(
        isinstance(one, PickledArray) and (one.dtype, one.shape) == (first.dtype, first.shape)
        for one in _arrays(values)
    )
    return _StackedOnDemand(values, first) if is_alike else None


class _StackedOnDemand:
    def __init__(self, values: Sequence[object], first: PickledArray) -> None:
        self._values, self.dtype, self.shape = values, first.dtype, (len(values), *first.shape)

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        found = _stacked(self._values[rows])
        return np.empty((0, *self.shape[1:]), self.dtype) if found is None else found


def _stacked(values: Sequence[object]) -> NDArray[Any] | None:
    is_wrapped = isinstance(next(iter(values), None), Instance) and isinstance(next(_arrays(values)), PickledArray)
    return stack_pickled(list(_arrays(values)) if is_wrapped else values)


def _arrays(values: Sequence[object]) -> Iterator[object]:
    return (contents_of(value) if isinstance(value, Instance) else value for value in values)


def has_own_reader(kind: str) -> bool:
    """Whether the attributes of this "module.Class" are not simply its contents."""
    return _reader_by_name(kind) is not None or kind.endswith(".Subset")


def is_generic(instance: Instance) -> bool:
    """Whether its contents are just what the file gives it, with no reader of its class."""
    return _reader_of(instance) is None


def _reader_of(instance: Instance) -> Callable[[Instance], Any] | None:
    read = _reader_by_name(instance.kind)
    if read is None and type(instance.state) is dict and not _KNOWN_MEMBERS.isdisjoint(instance.state):
        # A buffer may have these two attributes as well, and mean something else by them.
        if "Subset" in instance.name and {"dataset", "indices"} <= instance.state.keys():
            return _subset
        return next((read for names, read in _READERS_BY_MEMBERS if names <= instance.state.keys()), None)
    return read


@lru_cache(maxsize=4096)
def _reader_by_name(kind: str) -> Callable[[Instance], Any] | None:
    parts = kind.split(".")
    keys = f"{parts[0]}.{parts[-1]}", f"*.{parts[-1]}", f"{parts[0]}.*", ".".join([*parts[:2], "*"])
    return next(filter(None, map(_READERS.get, keys)), None)


def _generic_contents(instance: Instance) -> Any:
    """The contents of an object of an unknown class, from its fields, items, attributes, state or arguments."""
    attributes = instance.attributes
    if instance.fields and len(instance.fields) == len(instance.args):
        return {**attributes, **dict(zip(instance.fields, instance.args, strict=True))}
    items, entries = instance.items, instance.entries
    if items:
        return {**attributes, "items": items} if attributes else items
    if entries or attributes:
        return {**entries, **attributes} if entries else attributes
    has_state = isinstance(instance.state, list | tuple | StoredList)
    contents = instance.state if has_state else instance.args
    if contents and (has_state or instance.was_called) and _is_encoded(instance, contents):
        # The state of a generator is no data, and needs no mention.
        return instance if "random" in instance.kind or "Generator" in instance.kind else opaque(instance.kind)
    # An enum member is its class called on its value, and a subclass of a built-in type is made from a plain one.
    if len(contents) == 1 and isinstance(contents[0], int | float if has_state else int | float | str | tuple):
        return contents[0]
    return contents or instance


def _is_encoded(instance: Instance, parts: Sequence[Any]) -> bool:
    """Whether `parts` encode one value, such as an array's shape and bytes, and so are not values themselves."""
    return instance.library in _ENCODING_LIBRARIES or any(
        isinstance(part, bytes | PickledDtype | Storage | type) for part in parts[:_MOST_ENCODING_PARTS]
    )


def _unwrapped(value: Any) -> Any:
    value = contents_of(value) if isinstance(value, Instance) else value
    return value.to_array() if isinstance(value, PickledArray) else value


def _dill_repr(instance: Instance) -> Any:
    """dill writes a range as the text that would make it."""
    name, _, numbers = instance.args[0].rstrip(")").partition("(")
    return range_array(range(*map(int, numbers.split(",")))) if name in ("range", "xrange") else instance


def _standard_array(array: Instance) -> PickledArray | Opaque:
    code, data = array.args[-2:]
    if isinstance(code, int) and 0 <= code < len(_MACHINE_FORMATS):
        dtype = np.dtype(_MACHINE_FORMATS[code])
    elif isinstance(code, str) and code in _TYPE_CODES and isinstance(data, list):  # before protocol 3
        dtype = np.dtype(_TYPE_CODES[code])
        data = np.fromiter(data, dtype).tobytes()
    else:
        return opaque("text array.array")
    return PickledArray(layout_of(dtype, (len(data) // dtype.itemsize,), False), data)


def _sparse_tensor(tensor: Instance) -> PickledArray | Opaque:
    """A torch tensor in COO, CSR or CSC form, as a dense array that is made when it is read."""
    layout, parts = tensor.args
    form = layout.args[0].removeprefix("torch.sparse_")
    if form == "coo":
        indices, values, size = parts[:3]
        return _dense(tuple(indices.to_array()), values, size.args[0])
    starts, indices, values, size = parts
    if form not in ("csr", "csc") or len(starts.shape) > 1:
        return opaque(f"sparse tensor in {form} blocks or batches")
    return _dense(_coordinates(form, starts, indices), values, size.args[0])


def _sparse_matrix(matrix: Instance) -> PickledArray | Opaque:
    """A scipy matrix in COO, CSR or CSC form, as a dense array that is made when it is read."""
    members, form = matrix.attributes, matrix.name[:3]
    if form == "coo":
        places = tuple(part.to_array() for part in members.get("coords") or (members["row"], members["col"]))
    elif form in ("csr", "csc"):
        places = _coordinates(form, members["indptr"], members["indices"])[-len(members["_shape"]) :]
    else:
        return opaque(matrix.kind)
    return _dense(places, members["data"], members["_shape"])


def _coordinates(form: str, starts: PickledArray, indices: PickledArray) -> tuple[NDArray[Any], ...]:
    counts = np.diff(starts.to_array())
    if counts.sum(dtype=float) != math.prod(indices.shape):
        raise ValueError("its rows do not fit its values")
    lines = np.repeat(np.arange(len(counts)), counts)
    return (lines, indices.to_array()) if form == "csr" else (indices.to_array(), lines)


def _dense(places: tuple[NDArray[Any], ...], values: PickledArray, shape: object) -> PickledArray:
    def make() -> NDArray[Any]:
        dense = np.zeros(checked_shape(shape), values.dtype)
        if any((axis < 0).any() for axis in places):
            raise ValueError("it has a negative index")
        np.add.at(dense, places, values.to_array())  # values with one place add up
        return dense

    return ComputedArray(values.dtype, shape, values.layout.length, make)


def _subset(subset: Instance, rows: NDArray[Any] | slice = slice(None)) -> Any:
    """The rows that a torch `Subset` picks from its dataset, or some `rows` of those."""
    indices = np.fromiter(map(_unwrapped, _unwrapped(subset.attributes["indices"])), np.int64)
    return _take_rows(subset.attributes["dataset"], indices[rows])


def _take_rows(dataset: Any, rows: NDArray[Any], *, in_tensordict: bool = False) -> Any:
    """Some rows of a dataset, in the form that the whole would have."""
    read = _reader_of(dataset) if isinstance(dataset, Instance) else None
    if read is _subset:
        return _subset(dataset, rows)
    whole = _unwrapped(dataset)
    if read is _tensor_dataset:
        return tuple(_take_rows(column, rows) for column in whole)
    if isinstance(whole, np.ndarray):
        check_array_size((len(rows), *whole.shape[1:]), whole.dtype, whole.nbytes)
        return whole[rows]
    if isinstance(whole, list | tuple | deque):
        return list(map(list(whole).__getitem__, rows.tolist()))
    if read is _non_tensor or isinstance(whole, Opaque):
        return whole
    if read in (_tensordict, _consolidated, _lazy_stack, _tensorclass) or (in_tensordict and isinstance(whole, dict)):
        return {key: _take_rows(member, rows, in_tensordict=True) for key, member in whole.items()}
    raise UnsupportedError(
        "it holds a Subset of a dataset whose rows only its own code can pick; save list(subset) instead"
    )


def _tensor_dataset(dataset: Instance) -> tuple[Any, ...]:
    return tuple(dataset.attributes["tensors"])


def _tensordict(tensordict: Instance) -> dict[Any, Any]:
    members = _unwrapped(tensordict.attributes["_tensordict"])
    return {} if isinstance(members, Instance) else dict(members)


def _tensorclass(tensorclass: Instance) -> dict[Any, Any]:
    members = tensorclass.attributes
    return {**members["non_tensordict"], **_unwrapped(members["tensordict"])}


def _non_tensor(value: Instance) -> Any:
    return _unwrapped(value.attributes["non_tensordict"]["data"])


def _lazy_stack(stack: Instance) -> Any:
    return _stack(stack.attributes["tensordicts"], stack.attributes["stack_dim"])


def _stack(parts: list[Any], axis: int) -> Any:
    """Like values as one, along a new axis. Unlike ones stay a list, with None for a part that lacks a key."""
    if (array := _stacked(parts)) is not None:
        return np.moveaxis(array, 0, axis)
    parts = [_unwrapped(part) for part in parts]
    if all(isinstance(part, dict) for part in parts):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: _stack([part.get(key) for part in parts], axis) for key in keys}
    if all(isinstance(part, np.ndarray) and part.shape == parts[0].shape for part in parts):
        if any(part.dtype.kind not in NUMERIC_KINDS for part in parts):
            return np.stack(parts, axis)
        array, rounds = stack_exactly(parts)
        if not rounds:
            return np.moveaxis(array, 0, axis)
    return opaque("lazy stack of unlike values") if axis else parts


def _consolidated(tensordict: Instance) -> Any:
    """A TensorDict whose tensors all lie in one run of bytes."""
    metadata, storage = tensordict.args
    data, taken = memoryview(storage.to_array()), 0

    def group(node: dict[str, Any]) -> Any:
        nonlocal taken
        members = {key: entry[0] for key, entry in node["non_tensors"].items()}
        for key, (dtype, shape, start, *_) in node["leaves"].items():
            members[key] = tensor_from_buffer(data[start:], dtype.removeprefix("torch."), tuple(shape))
            check_array_size((taken := taken + math.prod(shape),), np.dtype(np.uint8), len(data))
        if any(key.startswith("<NJT") for key in members):
            raise ValueError("it holds nested tensors")
        for key, child in node.items():
            if isinstance(child, dict) and "leaves" in child:
                members[key] = group(child)
        axis = node["cls_metadata"].get("stack_dim")
        return members if axis is None else _stack([members[str(place)] for place in range(len(members))], axis)

    return group(metadata)


def _refuse_other_files(instance: Instance) -> None:
    raise UnsupportedError(
        "its TensorDict keeps its values in other files, which are not followed; convert the folder or the HDF5 file "
        "that holds them, or save it again after .to_tensordict()"
    )


# By `library.name`, whatever module lies between. `*` is any library or any name.
_READERS: dict[str, Callable[[Instance], Any]] = {
    "*.LazyFrames": frame_stack,
    "array._array_reconstructor": _standard_array,
    "array.array": _standard_array,
    "builtins.range": lambda numbers: range_array(range(*numbers.args)),
    "builtins.xrange": lambda numbers: range_array(range(*numbers.args)),
    "datetime.date": pickled_datetime,
    "datetime.datetime": pickled_datetime,
    "datetime.timedelta": pickled_timedelta,
    "dill._eval_repr": _dill_repr,
    "numpy.MaskedConstant": lambda _: None,
    "pandas.*": pandas_contents,
    "pandas.Timestamp": pandas_timestamp,
    "pandas.__nat_unpickle": lambda _: None,
    "pandas._nat_unpickle": lambda _: None,
    "pandas._timedelta_unpickle": pandas_timedelta,
    "pandas._unpickle_timestamp": pandas_timestamp,
    "pyarrow.*": arrow_contents,
    "scipy.sparse.*": _sparse_matrix,
    "tensordict.MetaData": _non_tensor,
    "tensordict.NonTensorData": _non_tensor,
    "tensordict.PersistentTensorDict": _refuse_other_files,
    "tensordict.SubTensorDict": lambda _: opaque("view of a TensorDict"),
    "tensordict.TensorDict": _tensordict,
    "tensordict.TensorDictParams": lambda params: _unwrapped(params.attributes["_param_td"]),
    "tensordict._SubTensorDict": lambda _: opaque("view of a TensorDict"),
    "tensordict._rebuild_tensordict_files_consolidated": _consolidated,
    "tensordict.from_filename": _refuse_other_files,
    "tensorflow.ResourceVariable": lambda variable: variable.attributes["initial_value"],
    "torch.Size": lambda size: tuple(size.args[0]),
    "torch.TensorDataset": _tensor_dataset,
    "torch._rebuild_sparse_tensor": _sparse_tensor,
    "torch.device": lambda device: device.args,
    "torchrl.TensorDict": _tensordict,
}
# Classes that are subclassed or generated, by the attributes that identify them.
_READERS_BY_MEMBERS: list[tuple[set[str], Callable[[Instance], Any]]] = [
    ({"_tensordict", "_td_dim_names"}, _tensordict),
    ({"tensordicts", "stack_dim"}, _lazy_stack),
    ({"tensordict", "non_tensordict"}, _tensorclass),
    ({"_typ", "_mgr"}, pandas_contents),
]
_KNOWN_MEMBERS = {"dataset"}.union(*(names for names, _ in _READERS_BY_MEMBERS))
