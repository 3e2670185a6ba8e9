"""Writes the fixtures in this folder with the real libraries: `python make_containers.py NAME...`.

Each function needs what it imports. `old_pandas` was run with pandas 1.5, and `old_joblib` with joblib 1.1.
"""

import collections
import enum
import pickle
import sys
import typing
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
GRID = np.arange(6, dtype=np.float32).reshape(3, 2)


def save(name, value, dumps=pickle.dumps):
    # Functions that are pickled by value name the file that they came from.
    home = sys.base_prefix.encode()
    (FOLDER / f"{name}.pkl").write_bytes(dumps(value, 4).replace(home, b"_" * len(home)))


def by_value():
    import cloudpickle
    import dill

    step = collections.namedtuple("Step", "state action")

    class Child(step):
        pass

    class Holder(typing.Generic[typing.AnyStr]):
        pass

    holder = Holder()
    holder.rows = range(1, 7, 2)
    values = {"step": step(GRID, 1), "child": Child(2, 3), "holder": holder, "matrix": np.asmatrix(GRID)}
    values["records"] = np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,r")
    save("dill", values, dill.dumps)
    save("cloudpickle", values | {"member": enum.Enum("Move", {"UP": 7}).UP}, cloudpickle.dumps)


def jax():
    from jax import numpy as jnp

    values = {"grid": jnp.array(GRID), "scalar": jnp.array(3), "bfloat16": jnp.array(GRID, jnp.bfloat16)}
    save("jax", values)


def tensorflow():
    import tensorflow as tf

    save("tensorflow", {"grid": tf.constant(GRID), "scalar": tf.constant(3), "variable": tf.Variable(GRID)})


def joblib(name="joblib"):
    import joblib

    values = {"grid": GRID, "fortran": np.asfortranarray(GRID), "empty": np.zeros((0, 2)), "scalar": np.array(3)}
    values["objects"] = np.array([{"grid": GRID}, None, "text"], object)
    values["opcodes"] = np.frombuffer(b"cos\nsystem\n.\x82b", np.uint8)
    values["last"] = [values["objects"][2], np.float32(2)]
    joblib.dump(values, FOLDER / f"{name}.pkl", protocol=4 if name == "joblib" else 0)
    for codec in ("zlib", "gzip", "bz2", "xz", "lzma", "lz4") if name == "joblib" else ():
        joblib.dump(values, FOLDER / f"{name}.{codec}", compress=codec)


def old_joblib():
    joblib("old_joblib")


def frames():
    from gym.wrappers import LazyFrames

    save("frames", {"plain": LazyFrames([GRID, GRID + 1]), "lz4": LazyFrames([GRID, GRID + 1], lz4_compress=True)})


def pandas(name="pandas"):
    import pandas as pd
    import pyarrow as pa

    def arrow(values, kind):
        return pd.arrays.ArrowExtensionArray(pa.array([values[-1], *values], kind))[1:]

    columns = {
        "integers": pd.array([1, None, 3], "Int64"),
        "floats": pd.array([1, None, 3], "Float32"),
        "flags": pd.array([True, None, False], "boolean"),
        "categories": pd.Categorical([5, None, 7], [7, 5]),
        "labels": pd.Categorical(["b", None, "a"]),
        "text": pd.array(["b", None, "a"], "string[python]"),
        "sparse": pd.arrays.SparseArray([4, 9, 4], fill_value=4),
        "runs": pd.arrays.SparseArray([1, np.nan, 3], kind="block"),
        "times": pd.to_datetime(["2020-01-01", None, "2020-01-03"], utc=True),
        "arrow_integers": arrow([1, None, 3], pa.int8()),
        "arrow_flags": arrow([True, None, False], pa.bool_()),
        "arrow_text": arrow(["b", None, "a"], pa.string()),
        "arrow_lists": arrow(GRID.tolist(), pa.list_(pa.float32())),
        "arrow_pairs": arrow(GRID.tolist(), pa.list_(pa.float32(), 2)),
        "arrow_ragged": arrow([[1], None, [2, 3]], pa.list_(pa.int64())),
        "arrow_labels": arrow(["b", None, "a"], pa.dictionary(pa.int8(), pa.string())),
        "arrow_records": arrow([{"x": 1}, None, {"x": 3}], pa.struct([("x", pa.int64())])),
    }
    levels = pd.DataFrame(GRID, columns=pd.MultiIndex.from_tuples([("obs", "x"), ("reward", "")]))
    levels.index = pd.MultiIndex.from_arrays([[8, 8, 9], [0, 1, 0]], names=["episode", None])
    values = {"frame": pd.DataFrame(columns), "levels": levels, "series": pd.Series([1, 2], index=["p", "q"])}
    save(name, values | {"row": pd.Series({"action": 1, "reward": 2}), "table": pa.table({"a": [1, 2]})})


def old_pandas():
    pandas("old_pandas")


def torch():
    import scipy.sparse
    import tensordict as td
    import torch
    from torch.utils.data import Subset, TensorDataset

    grid = torch.tensor(GRID)
    dataset = TensorDataset(grid, torch.arange(3))
    values = {"coo": grid.to_sparse(), "csr": grid.to_sparse_csr(), "csc": grid.to_sparse_csc()}
    values |= {"hybrid": grid.to_sparse(1), "repeated": torch.sparse_coo_tensor([[1, 1]], [2, 3], (2,))}
    values |= {f"scipy_{form}": scipy.sparse.csr_matrix(GRID).asformat(form) for form in ("csr", "csc", "coo", "lil")}
    values |= {"dataset": dataset, "subset": Subset(Subset(dataset, torch.tensor([2, 0, 1])), range(2))}
    values |= {"listed": Subset([(1, 2), (3, 4)], [1]), "quantized": torch.quantize_per_tensor(grid, 1, 0, torch.qint8)}
    values |= {"float8": grid.to(torch.float8_e5m2), "meta": grid.to("meta")}
    save("torch", values)

    tree = td.TensorDict({"z": grid, "a": torch.arange(3), "next": {"z": grid + 1}}, [3])
    stack = td.lazy_stack([step.clone() for step in tree])
    values = {"plain": tree, "consolidated": tree.consolidate(metadata=True), "stack": stack}
    values |= {"consolidated_stack": stack.consolidate(metadata=True), "subset": Subset(tree, [0, 1, 2])}
    values |= {"class": Steps(grid, torch.arange(3), tree["next"], batch_size=[3])}
    values |= {"across": td.lazy_stack([tree, tree], 1), "text": td.TensorDict({"name": "walk"})}
    save("tensordict", values)


if "torch" in sys.argv:
    from tensordict import tensorclass

    @tensorclass
    class Steps:
        z: object
        a: object
        next: object


for name in sys.argv[1:]:
    globals()[name]()
