"""Tensors come back with torch's own values from each of its three containers, with no torch installed."""

import io
import zipfile

import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.pickles.contents import stack_arrays
from replaycli.sources.pickles.loader import load_pickle, load_torch
from replaycli.sources.pickles.torch_files import is_torch_file
from tests.support import DATA

FOLDER = DATA / "pickles"
FILES = {"tensors_zip.pt": load_torch, "tensors_legacy.pt": load_torch, "tensors_nested.pkl": load_pickle}


def edited_zip(edit):
    output = io.BytesIO()
    with zipfile.ZipFile(FOLDER / "tensors_zip.pt") as source, zipfile.ZipFile(output, "w") as target:
        for name in reversed(source.namelist()):
            target.writestr(name, edit(name.partition("/")[2], source.read(name)))
    return io.BytesIO(output.getvalue())


@pytest.mark.parametrize("name", FILES)
def test_values_match_torch(name):
    with (FOLDER / name).open("rb") as stream, np.load(FOLDER / "tensors.npz") as expected:
        tensors = FILES[name](stream)
        assert list(tensors) == list(expected)
        for key, tensor in tensors.items():
            array = tensor.to_array()
            assert tensor.dtype == array.dtype == expected[key].dtype, key
            assert tensor.shape == expected[key].shape and np.array_equal(array, expected[key]), key
        for keys in ["row", "tagged"], ["row", "row"], ["column", "column"]:
            assert np.array_equal(stack_arrays([tensors[key] for key in keys]), [expected[key] for key in keys])


def test_gpu_tensors_load():
    stream = edited_zip(lambda _, data: data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert load_torch(stream)["scalar"].to_array() == 13.5


def test_big_endian_files():
    def swap(name, data):
        if name == "data/0":
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name == "byteorder" else data

    assert load_torch(edited_zip(swap))["column"].to_array().tolist() == [-6.5, -0.5, 5.5, 11.5]


def test_tensorflow_tensors_give_their_array():
    data = b"ctensorflow.python.framework.ops\nconvert_to_tensor\n" + np.arange(3).dumps()[2:-1] + b"\x85R."
    assert load_pickle(io.BytesIO(data)).to_array().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (b"K\x00K\x19\x85K\x01\x85", "damaged"),
        (b"K\x01K\x0d\x85K\x02\x85", "damaged"),
        (b"K\x00K\x02\x85J\xff\xff\xff\xff\x85", "damaged"),
        (b"J\xff\xff\xff\xffK\x01\x85K\x01\x85", "damaged"),
        (b"K\x00J\xff\xff\xff\x7f\x85K\x00\x85", "holds only 96 bytes"),
    ],
)
def test_views_stay_inside_their_storage(view, message):
    pickled = b"ctorch._utils\n_rebuild_tensor\n((Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x18tQ" + view + b"tR."
    with pytest.raises(InputError, match=message):
        load_torch(edited_zip(lambda name, data: pickled if name == "data.pkl" else data)).to_array()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("end", [200, -3])
def test_truncation(name, end):
    with pytest.raises(InputError, match="truncated"):
        FILES[name](io.BytesIO((FOLDER / name).read_bytes()[:end]))


@pytest.mark.parametrize("name", [*FILES, "tensors.npz"])
def test_recognition_leaves_the_stream_alone(name):
    with (FOLDER / name).open("rb") as stream:
        assert is_torch_file(stream) == name.endswith(".pt")
        assert stream.tell() == 0


def test_other_files_are_refused():
    with pytest.raises(InputError, match="not a torch file"):
        load_torch(io.BytesIO(b"PK\x03\x04 and no more"))
