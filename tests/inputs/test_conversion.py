"""One of our files that breaks the format is read in one way, whichever command asks for it."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.inputs.conversion import open_malformed
from replaycli.inputs.opening import format_breach
from replaycli.store.metadata import FORMAT_ATTRIBUTE
from tests.support import ROOT, make_rows, write_rows


@pytest.fixture
def malformed(tmp_path):
    """Rows as wide as images, compressed, without their ids."""
    path = write_rows(tmp_path / "frames.h5", make_rows(width=512), compression="gzip")
    with h5py.File(path, "a") as file:
        del file["episode_ids"]
    return path


def test_a_malformed_file_keeps_its_compression_and_records_its_mapping(malformed, tmp_path):
    assert "episode_ids is missing" in str(format_breach(malformed))
    replaycli.convert(malformed, tmp_path / "out.h5", assume_ordered=True)
    with open_malformed(malformed, replaycli.Reporter()) as buffer, replaycli.open(tmp_path / "out.h5") as converted:
        assert buffer.path == malformed
        assert buffer.compression == converted.compression == "gzip"
        assert buffer.metadata.history[-1]["mapping"] == converted.metadata.history[-1]["mapping"]
        np.testing.assert_array_equal(buffer[:]["observations"], make_rows(width=512)["observations"])


def test_a_later_format_is_not_read_as_another_tool_s(malformed, tmp_path):
    with h5py.File(malformed, "a") as file:
        file.attrs[FORMAT_ATTRIBUTE] = 99
    with pytest.raises(replaycli.FormatError, match="upgrade replaycli"):
        replaycli.convert(malformed, tmp_path / "out.h5", assume_ordered=True)
    with pytest.raises(replaycli.FormatError, match="upgrade replaycli"):
        open_malformed(malformed, replaycli.Reporter()).__enter__()


@pytest.mark.campaign
def test_a_command_on_our_own_file_loads_no_reader(tmp_path):
    code = "import sys, replaycli; replaycli.inspect(sys.argv[1]); assert 'replaycli.sources' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_rows(tmp_path / "ours.h5", make_rows())], cwd=ROOT, check=True)
