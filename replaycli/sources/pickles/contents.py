"""What each stand-in really is: an array, a dict, a sequence or a single value."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.dtypes import stack_exactly
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.pickles.arrays import PickledArray, check_size, stack_pickled
from replaycli.sources.pickles.data_frames import arrow_contents, pandas_contents
from replaycli.sources.pickles.dtypes import PickledDtype
from replaycli.sources.pickles.packed_arrays import sparse_matrix, sparse_tensor, stacked_frames, standard_array
from replaycli.sources.pickles.stand_ins import Instance, Opaque, UnsupportedError, opaque
from replaycli.sources.pickles.torch_files import Storage, tensor_in

# What their functions are called with encodes a value. It is never the values of a row.
_ENCODING_LIBRARIES = {
    *("numpy", "torch", "jax", "jaxlib", "tensorflow", "cupy", "mlx", "mxnet", "paddle", "polars", "tensordict"),
    *("builtins", "datetime", "decimal", "fractions", "dill", "cloudpickle", "joblib", "ctypes", "_ctypes"),
}
_UNKNOWN_FORM = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def contents_of(instance: Instance) -> Any:
    """One level of an object as plain values or a `PickledArray`. Raises only `InputError`.

    An array of a form that is not read gives an `Opaque`, and an object that holds no data gives itself.
    """
    if instance.is_tuple and not instance.fields:  # the usual row, so it takes the fewest steps
        return instance.args
    read = _reader_of(instance)
    if read is None:
        return _as_written(instance)
    try:
        return read(instance)
    except _UNKNOWN_FORM as error:
        raise UnsupportedError(
            f"a {instance.kind} is kept in a form that replaycli does not read; save its values as numpy arrays"
        ) from error


def stack_arrays(values: Sequence[object]) -> NDArray[Any] | None:
    """The (N, *shape) array of N pickled arrays of one numeric dtype and shape, or None if they are anything else."""
    first = next(iter(values), None)
    if isinstance(first, Instance) and isinstance(contents_of(first), PickledArray):
        values = [contents_of(value) if isinstance(value, Instance) else value for value in values]
    return stack_pickled(values)


def _reader_of(instance: Instance) -> Callable[[Instance], Any] | None:
    read = _reader_by_name(instance.kind)
    if read is None and type(instance.state) is dict and not _MARKS.isdisjoint(instance.state):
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


def _as_written(instance: Instance) -> Any:
    """An object of a class that is not known, by what the file gives it."""
    attributes = instance.attributes
    if instance.fields and len(instance.fields) == len(instance.args):
        return {**attributes, **dict(zip(instance.fields, instance.args, strict=True))}
    items, entries = instance.items, instance.entries
    if items:
        return {**attributes, "items": items} if attributes else items
    if entries or attributes:
        return {**entries, **attributes} if entries else attributes
    has_state = isinstance(instance.state, list | tuple)
    contents = instance.state if has_state else instance.args
    if contents and (has_state or instance.was_called) and _is_encoded(instance, contents):
        # The state of a generator is no data, and needs no mention.
        return instance if "random" in instance.kind or "Generator" in instance.kind else opaque(instance.kind)
    # An enum member is its class called on its value, and a subclass of a built-in type is made from a plain one.
    if len(contents) == 1 and isinstance(contents[0], int | float if has_state else int | float | str | tuple):
        return contents[0]
    return contents or instance


def _is_encoded(instance: Instance, parts: Sequence[Any]) -> bool:
    return instance.library in _ENCODING_LIBRARIES or any(
        isinstance(part, bytes | PickledDtype | Storage | type) for part in parts
    )


def _unwrapped(value: Any) -> Any:
    value = contents_of(value) if isinstance(value, Instance) else value
    return value.to_array() if isinstance(value, PickledArray) else value


def _range(instance: Instance) -> NDArray[Any]:
    numbers = range(*instance.args)
    check_size((len(numbers),), np.dtype(np.int64), 0)
    return np.arange(numbers.start, numbers.stop, numbers.step)


def _dill_repr(instance: Instance) -> Any:
    """dill writes a range as the text that would make it."""
    name, _, numbers = instance.args[0].rstrip(")").partition("(")
    return _range(Instance(*map(int, numbers.split(",")))) if name in ("range", "xrange") else instance


def _subset(subset: Instance, rows: NDArray[Any] | slice = slice(None)) -> Any:
    indices = np.fromiter(map(_unwrapped, _unwrapped(subset.attributes["indices"])), np.int64)
    return _chosen(subset.attributes["dataset"], indices[rows])


def _chosen(dataset: Any, rows: NDArray[Any], *, in_tensordict: bool = False) -> Any:
    """Some rows of a dataset, in the form that the whole would have."""
    read = _reader_of(dataset) if isinstance(dataset, Instance) else None
    if read is _subset:
        return _subset(dataset, rows)
    whole = _unwrapped(dataset)
    if read is _tensor_dataset:
        return tuple(_chosen(column, rows) for column in whole)
    if isinstance(whole, np.ndarray):
        check_size((len(rows), *whole.shape[1:]), whole.dtype, whole.nbytes)
        return whole[rows]
    if isinstance(whole, list | tuple | deque):
        return list(map(list(whole).__getitem__, rows.tolist()))
    if read is _non_tensor or isinstance(whole, Opaque):
        return whole
    if read in (_tensordict, _consolidated, _lazy_stack, _tensorclass) or (in_tensordict and isinstance(whole, dict)):
        return {key: _chosen(member, rows, in_tensordict=True) for key, member in whole.items()}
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
    return _stacked(stack.attributes["tensordicts"], stack.attributes["stack_dim"])


def _stacked(parts: list[Any], axis: int) -> Any:
    """Like values as one, along a new axis. Unlike ones stay a list, with None for a part that lacks a key."""
    if (array := stack_arrays(parts)) is not None:
        return np.moveaxis(array, 0, axis)
    parts = [_unwrapped(part) for part in parts]
    if all(isinstance(part, dict) for part in parts):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: _stacked([part.get(key) for part in parts], axis) for key in keys}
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
            members[key] = tensor_in(data[start:], dtype.removeprefix("torch."), tuple(shape))
            check_size((taken := taken + math.prod(shape),), np.dtype(np.uint8), len(data))
        if any(key.startswith("<NJT") for key in members):
            raise ValueError("it holds nested tensors")
        for key, child in node.items():
            if isinstance(child, dict) and "leaves" in child:
                members[key] = group(child)
        axis = node["cls_metadata"].get("stack_dim")
        return members if axis is None else _stacked([members[str(place)] for place in range(len(members))], axis)

    return group(metadata)


def _in_other_files(instance: Instance) -> None:
    raise UnsupportedError(
        "its TensorDict keeps its values in other files, which are not followed; convert the folder or the HDF5 file "
        "that holds them, or save it again after .to_tensordict()"
    )


# By `library.name`, whatever module lies between. `*` is any library or any name.
_READERS: dict[str, Callable[[Instance], Any]] = {
    "*.LazyFrames": stacked_frames,
    "array._array_reconstructor": standard_array,
    "array.array": standard_array,
    "builtins.range": _range,
    "builtins.xrange": _range,
    "dill._eval_repr": _dill_repr,
    "numpy.MaskedConstant": lambda _: None,
    "pandas.*": pandas_contents,
    "pandas.__nat_unpickle": lambda _: None,
    "pandas._nat_unpickle": lambda _: None,
    "pyarrow.*": arrow_contents,
    "scipy.sparse.*": sparse_matrix,
    "tensordict.MetaData": _non_tensor,
    "tensordict.NonTensorData": _non_tensor,
    "tensordict.PersistentTensorDict": _in_other_files,
    "tensordict.SubTensorDict": lambda _: opaque("view of a TensorDict"),
    "tensordict.TensorDict": _tensordict,
    "tensordict.TensorDictParams": lambda params: _unwrapped(params.attributes["_param_td"]),
    "tensordict._SubTensorDict": lambda _: opaque("view of a TensorDict"),
    "tensordict._rebuild_tensordict_files_consolidated": _consolidated,
    "tensordict.from_filename": _in_other_files,
    "tensorflow.ResourceVariable": lambda variable: variable.attributes["initial_value"],
    "torch.Size": lambda size: tuple(size.args[0]),
    "torch.TensorDataset": _tensor_dataset,
    "torch._rebuild_sparse_tensor": sparse_tensor,
    "torch.device": lambda device: device.args,
    "torchrl.TensorDict": _tensordict,
}
# Classes that are subclassed or generated, by the attributes that mark them.
_READERS_BY_MEMBERS: list[tuple[set[str], Callable[[Instance], Any]]] = [
    ({"_tensordict", "_td_dim_names"}, _tensordict),
    ({"tensordicts", "stack_dim"}, _lazy_stack),
    ({"tensordict", "non_tensordict"}, _tensorclass),
    ({"_typ", "_mgr"}, pandas_contents),
]
_MARKS = {"dataset"}.union(*(names for names, _ in _READERS_BY_MEMBERS))
