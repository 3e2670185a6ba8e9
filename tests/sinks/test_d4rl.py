"""What the loaders of D4RL and d3rlpy take for granted of a file."""

import json

import h5py
import numpy as np

import replaycli
from replaycli.store import buffer as buffers
from replaycli.store.metadata import Metadata
from tests.faults import ENDS, clean, taken
from tests.support import assert_same_rows, write_rows

VALUES = {"alpha": 0.6, "source/name": "SAC", "source/policy/weight": np.arange(90_000.0).reshape(300, 300)}


def test_every_dataset_has_a_value_for_each_row_and_the_metadata_comes_back(tmp_path):
    path = replaycli.export(write_rows(tmp_path / "data.h5", clean(), metadata=Metadata(values=VALUES)), to="d4rl").path
    with h5py.File(path) as file:
        file.visit((names := []).append)
        assert {file[name].shape[:1] for name in names if isinstance(file[name], h5py.Dataset)} == {(ENDS[-1] + 1,)}
    with replaycli.open(replaycli.convert(path, tmp_path / "back.h5").written.path) as back:
        values = dict(back.metadata.values)
    assert json.loads(values.pop("source/replaycli_history"))[-1]["command"] == "export"
    np.testing.assert_equal(values, {f"source/{name}": value for name, value in VALUES.items()})


def test_episode_terminals_mark_every_end_and_are_no_field(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BLOCK_ROWS", 16)
    rows, reporter = taken(clean(), slice(-5)), replaycli.Reporter()
    path = replaycli.export(write_rows(tmp_path / "data.h5", rows), to="d4rl", reporter=reporter).path
    with h5py.File(path) as file:
        assert np.flatnonzero(file["episode_terminals"]).tolist() == [*ENDS[:-1], ENDS[-1] - 5]
    assert reporter.notes == ["D4RL's sequence_dataset will leave out the unfinished episode of 25 rows at the end"]
    with replaycli.open(replaycli.convert(path, tmp_path / "back.h5").written.path) as back:
        assert_same_rows(back[:], rows)


def test_an_export_of_release_0_1_is_read_with_its_history(tmp_path):
    with h5py.File(tmp_path / "old.hdf5", "w") as file:
        file.update(clean() | {"metadata/replaycli_history": '[{"command": "export"}]', "metadata/alpha": 0.6})
    with replaycli.open(replaycli.convert(tmp_path / "old.hdf5", tmp_path / "back.h5").written.path) as back:
        assert_same_rows(back[:], clean())
        assert back.metadata.values == {"source/replaycli_history": '[{"command": "export"}]', "source/alpha": 0.6}
