"""validate and repair on fields of text, and with named dimensions."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.schema import Field
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.writer import write_buffer
from tests.support import make_rows

WORDS = tuple(f"page {number}" for number in range(2000))


def write(path, rows, labels=(), **names):
    fields = {
        name: replace(Field.of(values), labels=WORDS if name in labels else None, names=names.get(name))
        for name, values in rows.items()
    }
    metadata = Metadata(card={"env_id": "Shop-v0"}).after(history_step("test", {}, []))
    return write_buffer(path, fields, [rows], metadata, rows=len(rows["terminals"])).path


def findings(path):
    return {one["check"]: one for one in replaycli.validate(path)["findings"]}


@pytest.mark.campaign
def test_a_leap_between_codes_is_no_jump_and_code_zero_is_no_padding(tmp_path):
    rows = make_rows((190, 210, 200, 230))
    pages = np.arange(830) + 1000 * (np.arange(830) >= 100)
    pages[:3] = 0
    rows |= {
        "observations": pages,
        "next_observations": np.roll(pages, -1),
        "actions": pages * 0,
        "rewards": pages * 0.0,
    }
    rows["next_known"] = ~(rows["terminals"] | rows["timeouts"])
    assert {"jumps", "padding"} <= findings(write(tmp_path / "numbers.h5", rows)).keys()
    assert not findings(write(tmp_path / "text.h5", rows, ["observations", "next_observations"]))


def test_codes_outside_the_table_and_the_names_of_bad_dimensions(tmp_path):
    rows = make_rows() | {"page": np.zeros(33, np.int32)}
    rows["page"][[4, 20]] = -1, 2000
    rows["observations"][7, 1] = np.nan
    found = findings(write(tmp_path / "a.h5", rows, ["page"], observations=("x", "inlet temp", "z")))
    assert found["unlabelled_codes"]["rows"] == [4, 20]
    assert found["unlabelled_codes"]["message"].endswith("no label, in page")
    assert found["non_finite"]["message"].endswith("in observations (inlet temp)")


@pytest.mark.campaign
def test_a_real_row_of_first_labels_is_kept(tmp_path):
    rows = make_rows() | {"actions": np.arange(33) % 5}
    for name in ("observations", "next_observations", "rewards"):
        rows[name][10] = 0
    assert "padding" in findings(write(tmp_path / "numbers.h5", rows))
    assert replaycli.repair(write(tmp_path / "text.h5", rows, ["actions"])).rows == 33


@pytest.mark.campaign
def test_a_malformed_file_keeps_its_text_names_and_card(tmp_path):
    rows = make_rows() | {"page": np.arange(33, dtype=np.int32)}
    path = write(tmp_path / "a.h5", rows, ["page"], actions=("left", "right"))
    with h5py.File(path, "r+") as file:
        file["terminals"] = file.pop("terminals")[:].astype(np.uint8)
    with replaycli.open(replaycli.repair(path).path) as buffer:
        assert (buffer.fields["page"].labels, buffer.fields["actions"].names) == (WORDS, ("left", "right"))
        assert buffer.card == {"env_id": "Shop-v0"} and buffer.read()["page"].tolist() == list(range(33))


@pytest.mark.campaign
def test_absent_values_stay_on_record_through_a_rename(tmp_path):
    path = write(tmp_path / "a.h5", make_rows() | {"load": np.where(np.arange(33) < 3, np.nan, 1)})
    with replaycli.open(path) as buffer:
        step = history_step("convert", {}, []) | {"facts": [{"kind": "absent", "fields": ["load"]}]}
        filled = write_buffer(tmp_path / "b.h5", buffer.fields, buffer.blocks(), Metadata().after(step), rows=33)
    assert "non_finite_extras" in findings(path)
    assert not findings(replaycli.set(filled.path, rename={"load": "weight"}).path)
