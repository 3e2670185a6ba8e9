"""A format-1 file from the first release, which must read the same for ever. Never make it or its values again.

Its nine rows are a complete episode, an episode with a gap, and a fragment whose last next observation is unknown.
"""

import json

import numpy as np
import pytest

import replaycli
from replaycli.store.checksums import file_checksum
from tests.support import DATA, assert_same_rows, write_rows

PATH = DATA / "format1" / "buffer.h5"
EXPECTED = json.loads(PATH.with_name("expected.json").read_text(encoding="utf-8"))
ROWS = {name: np.array(field["rows"], field["dtype"]) for name, field in EXPECTED["fields"].items()}
CHECKSUMS = {name: field["checksum"] for name, field in EXPECTED["fields"].items()}


def test_the_file_is_the_frozen_one():
    assert file_checksum([PATH]) == EXPECTED["file"]


@pytest.mark.parametrize("mapped", [True, False])
def test_its_rows(mapped):
    with replaycli.open(PATH, mapped=mapped) as buffer:
        assert list(buffer.fields) == list(ROWS)
        assert_same_rows(buffer[:], ROWS)
        assert_same_rows(buffer[np.arange(9)], ROWS)
        assert [len(buffer.episode(number)["actions"]) for number in range(3)] == EXPECTED["episode_rows"]
        assert (buffer.violations, buffer.partition_rows) == (EXPECTED["violations"], EXPECTED["partition_rows"])


def test_its_metadata():
    with replaycli.open(PATH) as buffer:
        metadata = buffer.metadata
        assert (buffer.checksum, metadata.checksums) == (EXPECTED["checksum"], CHECKSUMS)
    assert list(metadata.history) == EXPECTED["history"]
    assert metadata.partition_rule == EXPECTED["partition_rule"]
    assert {name: np.asarray(value).tolist() for name, value in metadata.values.items()} == EXPECTED["values"]
    assert metadata.attributes == EXPECTED["attributes"]


def test_the_same_rows_get_the_same_checksums_today(tmp_path):
    with replaycli.open(write_rows(tmp_path / "a.h5", ROWS)) as buffer:
        assert (buffer.checksum, buffer.metadata.checksums) == (EXPECTED["checksum"], CHECKSUMS)


@pytest.mark.parametrize("mapped", [True, False])
def test_the_same_rows_frozen_as_compressed_shards(mapped):
    with replaycli.open(PATH.with_name("shards"), mapped=mapped) as buffer:
        assert len(buffer.shards) > 1 and buffer.compression == "gzip"
        assert_same_rows(buffer[:], ROWS)
        assert_same_rows(buffer[np.arange(9)], ROWS)
        assert buffer.checksum == EXPECTED["checksum"]
