"""Files that claim to hold far more than they do are refused."""

import h5py
import numpy as np
import pytest

import replaycli
from tests.support import make_rows, write_rows


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("attributes", [{"replaycli_format": 1}, {}], ids=["ours", "another tool's"])
def test_rows_with_no_data_behind_them(tmp_path, options, attributes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs.update(attributes)
        for name, values in make_rows().items():
            file.create_dataset(name, (10**12, *values.shape[1:]), values.dtype, **options)
    with pytest.raises(replaycli.InputError, match=r"a\.h5: \w+ declares the shape \(1000000000000.* only 0 of"):
        replaycli.inspect(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("extra", {"shape": (33, 10**9)}, "extra declares the shape"),
        ("extra", {"shape": (33,), "maxshape": (None,), "chunks": (10**9,), "compression": "gzip"}, "chunks of 1,000,"),
        ("extra", {"shape": (0, 10**12)}, "rows of 1,000,000,000,000 bytes"),
        ("metadata/extra", {"shape": (10**12,)}, "extra declares the shape"),
    ],
)
def test_one_dataset_that_claims_to_be_huge(tmp_path, name, options, words):
    path = write_rows(tmp_path / "a.h5", make_rows())
    with h5py.File(path, "r+") as file:
        file.create_dataset(name, dtype=np.uint8, **options)
    with pytest.raises(replaycli.InputError, match=words):
        _ = replaycli.open(path).metadata


def test_metadata_that_expands_past_the_limit(tmp_path):
    path = write_rows(tmp_path / "a.h5", make_rows())
    with h5py.File(path, "r+") as file:
        file.create_dataset("metadata/extra", data=np.zeros(3 << 20, np.uint8), compression="gzip")
    assert len(replaycli.open(path).metadata.values["extra"]) == 3 << 20
    with replaycli.limits(expansion=2), pytest.raises(replaycli.InputError, match="--limit expansion"):
        _ = replaycli.open(path).metadata


def test_a_file_that_really_compresses_a_thousandfold_is_read(tmp_path):
    rows = make_rows() | {"blank": np.zeros((33, 3 << 20), np.uint8)}
    assert not replaycli.open(write_rows(tmp_path / "a.h5", rows, compression="zstd"))[[32]]["blank"].any()
