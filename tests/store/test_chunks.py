"""Long reads bypass HDF5, and must give what it would."""

import os

import h5py
import numpy as np
import pytest

import replaycli
from tests.support import make_rows, write_rows


@pytest.fixture(scope="module")
def rows():
    return make_rows([3000, 2001], width=100)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("storage", [{}, {"rows": None}, {"compression": "lzf"}])
def test_long_and_short_reads_give_the_rows(tmp_path, rows, storage):
    with replaycli.open(write_rows(tmp_path / "a.h5", rows, **storage)) as buffer:
        for start, stop in ((17, 4000), (0, 5001), (5000, 5001), (9, 9)):
            for name, values in buffer.read(start, stop).items():
                np.testing.assert_array_equal(values, rows[name][start:stop], strict=True)
                assert values.flags.writeable
            buffer.close()


def test_the_other_byte_order_is_converted(tmp_path, rows):
    path = write_rows(tmp_path / "a.h5", rows)
    with h5py.File(path, "a") as file:
        del file["observations"]
        file["observations"] = rows["observations"].astype(">f4")
    with replaycli.open(path) as buffer:
        np.testing.assert_array_equal(buffer.read()["observations"], rows["observations"], strict=True)


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="HDF5 does the reading")
def test_a_file_that_shrinks_while_open_is_an_error(tmp_path, rows):
    path = write_rows(tmp_path / "a.h5", rows)
    with replaycli.open(path) as buffer:
        buffer.read(fields=["observations"])
        os.truncate(path, 100_000)
        with pytest.raises(replaycli.InputError, match="shorter"):
            buffer.read(fields=["observations"])
