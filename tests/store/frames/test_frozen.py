"""Files of format 2, which must read the same for ever. Never make them or their values again."""

import json
import shutil

import numpy as np
import pytest

import replaycli
from replaycli.store.checksums import file_checksum
from tests.support import DATA, assert_same_rows, run

FOLDER = DATA / "format2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
with np.load(FOLDER / "rows.npz") as stored:
    ROWS = dict(stored)
EXACT = {name: values for name, values in ROWS.items() if "photo" not in name}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_files_are_the_frozen_ones(name):
    assert file_checksum([FOLDER / name]) == EXPECTED[name]["file"]


@pytest.mark.parametrize("mapped", [True, False])
def test_stacks(mapped):
    with replaycli.open(FOLDER / "stacks.h5", mapped=mapped) as buffer:
        assert_same_rows(buffer[:], ROWS)
        assert_same_rows(buffer[np.arange(10)], ROWS)
        assert buffer.checksum == EXPECTED["stacks.h5"]["checksum"]


def test_pictures(tmp_path):
    with replaycli.open(FOLDER / "pictures.h5") as buffer:
        assert_same_rows(buffer.read(fields=EXACT), EXACT)
        for name in ROWS.keys() - EXACT:
            assert 0 < np.abs(buffer[:][name] - ROWS[name].astype(int)).mean() < 4
        assert buffer.checksum == EXPECTED["pictures.h5"]["checksum"]
    assert "checksum" not in run("convert", FOLDER / "pictures.h5", "-o", tmp_path / "copy.h5").stderr
    assert replaycli.open(tmp_path / "copy.h5").checksum == EXPECTED["pictures.h5"]["checksum"]


def test_a_suspended_buffer_resumes(tmp_path):
    newest = {name: values[2:] for name, values in EXACT.items() if "mask" not in name}
    with replaycli.open(shutil.copy(FOLDER / "suspended.h5", tmp_path), "a") as live:
        assert_same_rows(live.read(fields=newest), newest)
        live.add(**{name: values[0] for name, values in newest.items() if "episode" not in name})
        assert_same_rows(live.read(0, 7, fields=newest), {name: values[1:] for name, values in newest.items()})
