"""Byte strings come out of Parquet's pages as they went in, or are left to pyarrow."""

import io

import numpy as np
import pytest

from replaycli.sources.datasets.lerobot.pages import unpack_column

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def unpacked(cells, **options):
    file, out = io.BytesIO(), io.BytesIO()
    parquet.write_table(pyarrow.table({"eye": cells}), file, **options)
    metadata = parquet.read_metadata(file)
    spans = unpack_column(file, metadata.row_group(0).column(0), metadata.schema[0].max_definition_level, out)
    return [out.getbuffer()[start:stop].tobytes() for start, stop in spans]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("is_struct", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False}, {"write_batch_size": 16, "data_page_size": 1, "dictionary_pagesize_limit": 9000}],
)
def test_values_of_every_kind(options, is_struct, version):
    rng = np.random.default_rng(0)
    noise = [rng.bytes(size) for size in (0, 1, 59, 60, 61, 300, 70_000, 1_200_000)]
    repeats = [rng.bytes(period) * (9000 // period) for period in (1, 2, 3, 7, 70, 2100)]
    few = [rng.integers(3, size=50, dtype=np.uint8).tobytes() for _ in range(300)]
    values = [*few, *[few[4]] * 40, *(few[place] for place in rng.integers(300, size=99)), *repeats, *noise, *few[:9]]
    cells = [{"bytes": value, "path": "a.png"} for value in values] if is_struct else values
    assert unpacked(cells, data_page_version=version, **options) == values


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ([b"a", None, b"b"], {"data_page_version": "1.0"}),
        ([b"a", None, b"b"], {"data_page_version": "2.0"}),
        ([b"a"], {"compression": "gzip"}),
        ([b"a"], {"write_page_checksum": True}),
        ([b"a"], {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_other_pages_are_refused(cells, options):
    with pytest.raises(ValueError, match=r"^$"):
        unpacked(cells, **options)
