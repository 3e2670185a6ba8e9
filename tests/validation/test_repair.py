"""repair gives back the rows as they should have been, and touches nothing else."""

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store import buffer as buffers
from tests.faults import ENDS, FAULTS, changed, clean, numbered_by_flags, taken, write_foreign
from tests.support import assert_same_rows, run, write_rows


def repaired(path, **options):
    with replaycli.open(replaycli.repair(path, force=True, **options).path) as buffer:
        return buffer[:]


@pytest.fixture(
    params=[47, 1 << 16, pytest.param(4, marks=pytest.mark.campaign)],
    ids=["small blocks", "one block", "tiny blocks"],
    autouse=True,
)
def block_size(request, monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BLOCK_ROWS", request.param)
    monkeypatch.setattr("replaycli.validation.row_checks.WIDE_ROWS", 30)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("fault", ["unflagged", "late", "early", "runs", "inverted", "padded", "padded between"])
def test_the_true_rows_come_back(tmp_path, fault):
    rows, truth = repaired(write_rows(tmp_path / "data.h5", FAULTS[fault][2])), clean()
    # Ids may skip, but must part the same rows.
    rows["episode_ids"] = np.unique(rows["episode_ids"], return_inverse=True)[1]
    assert_same_rows(rows, truth)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("fault", ["unflagged", "late", "early", "runs", "borrowed"])
def test_no_next_observation_is_left_from_another_episode(tmp_path, fault):
    without = [] if fault == "borrowed" else ["next_observations"]
    rows, truth = repaired(write_foreign(tmp_path / "data.hdf5", FAULTS[fault][2], without=without)), clean()
    known = rows.pop("next_known")
    assert np.flatnonzero(~known[:-1]).tolist() == ENDS[:-1].tolist()
    truth["next_observations"][~known] = truth["observations"][~known]
    assert_same_rows(rows, truth)


def test_a_clean_file_keeps_its_checksum_and_gains_a_step(tmp_path):
    path, reporter = (
        write_rows(tmp_path / "data.h5", taken(clean(), np.r_[3:40, 44:50, 100:200:3])),
        replaycli.Reporter(),
    )
    written = replaycli.repair(path, reporter=reporter)
    with replaycli.open(path) as before, replaycli.open(tmp_path / "data.repair.h5") as after:
        assert written.checksum == before.checksum
        assert after.metadata.history[-1]["command"] == "repair"
    assert reporter.notes == ["found nothing to mend"]


@pytest.mark.sweep(1)
def test_the_history_names_another_tool_s_file(tmp_path):
    written = replaycli.repair(write_foreign(tmp_path / "data.hdf5", FAULTS["late"][2]))
    with replaycli.open(written.path) as buffer:
        (step,) = buffer.metadata.history
    assert (step["command"], step["inputs"][0]["name"], step["checksum"]) == ("repair", "data.hdf5", written.checksum)


@pytest.mark.sweep(1)
def test_the_history_says_how_a_malformed_file_was_read(tmp_path):
    with h5py.File(write_rows(tmp_path / "data.h5", clean()), "r+") as file:
        del file["timeouts"]
    with replaycli.open(replaycli.repair(tmp_path / "data.h5").path) as buffer:
        (step,) = buffer.metadata.history
    assert (step["command"], step["mapping"]["rewards"]) == ("repair", "rewards")


@pytest.mark.sweep(1)
def test_dropped_rows_leave_gaps(tmp_path):
    rows = repaired(write_rows(tmp_path / "data.h5", FAULTS["nan"][2]))
    assert_same_rows(rows, taken(clean(), np.isfinite(FAULTS["nan"][2]["rewards"])))


@pytest.mark.sweep(1)
def test_a_terminal_is_kept_when_only_its_next_observation_is_bad(tmp_path):
    rows = repaired(write_rows(tmp_path / "data.h5", changed(clean(), "next_observations", ENDS[0], np.nan)))
    assert np.flatnonzero(~rows["next_known"]).tolist() == [ENDS[0]]
    assert np.array_equal(rows["terminals"], clean()["terminals"])


@pytest.mark.sweep(1)
def test_terminals_become_timeouts_only_when_asked(tmp_path):
    faulty = FAULTS["some at the limit"][2]
    path = write_rows(tmp_path / "data.h5", faulty)
    assert_same_rows(repaired(path), faulty)
    assert_same_rows(repaired(path, time_limit=30), clean())
    with replaycli.open(tmp_path / "data.repair.h5") as buffer:
        assert buffer.metadata.history[-1]["options"] == {"time_limit": 30}


def test_a_time_limit_cuts_longer_episodes_and_warns(tmp_path):
    path, reporter = write_rows(tmp_path / "data.h5", clean((12, 25))), replaycli.Reporter()
    rows = repaired(path, time_limit=10, reporter=reporter)
    assert np.flatnonzero(rows["timeouts"]).tolist() == [9, 21, 31, 36]
    assert_same_rows(rows, numbered_by_flags(rows))
    assert "in 3 places" in reporter.warnings[0]


@pytest.mark.sweep(1)
def test_episodes_are_dropped_only_when_asked(tmp_path):
    faulty = FAULTS["repeated"][2]
    path = write_rows(tmp_path / "data.h5", faulty)
    assert_same_rows(repaired(path), faulty)
    assert_same_rows(repaired(path, drop_duplicates=True), clean())


@pytest.mark.sweep(1)
@pytest.mark.parametrize("flags", [["--strict", "--time-limit", 5], []], ids=["a warning", "no rows left"])
def test_a_failure_leaves_no_output(tmp_path, flags):
    path = write_rows(tmp_path / "data.h5", clean() if flags else changed(clean(), "rewards", slice(None), np.nan))
    assert run("repair", path, *flags).exit_code == 1
    assert list(tmp_path.iterdir()) == [path]
