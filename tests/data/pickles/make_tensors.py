"""Writes the tensor fixtures in this folder, with the values that torch itself gives. It needs torch."""

import pickle
from pathlib import Path

import numpy as np
import torch

folder = Path(__file__).parent
grid = torch.arange(24, dtype=torch.float32).reshape(4, 6) - 7.5
tagged = grid[0].clone()
tagged.note = "an attribute"
tensors = {
    "whole": grid,
    "row": grid[2],
    "column": grid[:, 1],
    "transposed": grid.T,
    "strided": grid[1::2, ::3],
    "expanded": grid[1, :2].expand(3, 2),
    "scalar": grid[3, 3],
    "empty": torch.zeros(0, 3),
    "parameter": torch.nn.Parameter(grid[:2].clone()),
    "tagged": tagged,
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "negated": torch.tensor([1 + 2j, 3 - 1j]).conj().imag,
    "bfloat16": grid.bfloat16()[1:, 2],
}
for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float64"):
    tensors[name] = torch.tensor([0, 1, 100]).to(getattr(torch, name))
tensors["uint16"] = torch.tensor([0, 1, 60000]).to(torch.uint16)

torch.save(tensors, folder / "tensors_zip.pt")
torch.save(tensors, folder / "tensors_legacy.pt", _use_new_zipfile_serialization=False)
(folder / "tensors_nested.pkl").write_bytes(pickle.dumps(tensors, 4))
widened = tensors | {"bfloat16": tensors["bfloat16"].float()}
np.savez_compressed(folder / "tensors.npz", **{name: tensor.numpy(force=True) for name, tensor in widened.items()})
