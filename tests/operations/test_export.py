"""export says what a target can't hold, and refuses before it writes wrong data."""

import csv
import json
import pickle
import sys

import h5py
import numpy as np
import pytest

import replaycli
from replaycli import Reporter
from replaycli.sinks import minari
from replaycli.sinks.targets import TARGETS, Target
from replaycli.store import buffer as buffers
from replaycli.store.metadata import Metadata
from tests.faults import ENDS, changed, clean, taken
from tests.support import run, write_rows

GAPPED = taken(clean(), np.r_[0:5, 8:16, 20:200])
NOISED = changed(clean(), "observations", 3, 0.5)
UNKNOWN = clean() | {"next_known": ~clean()["timeouts"]}
NO_REWARDS = {name: values for name, values in clean().items() if name not in ("rewards", "costs")}
IN_PARTS = {name + "/x" * name.endswith("observations"): values for name, values in clean().items()}
SHUFFLED = clean() | {"episode_ids": 2 * np.arange(ENDS[-1] + 1), "episode_steps": np.ones(ENDS[-1] + 1, np.int32)}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BLOCK_ROWS", 4)


def true_pairs():
    rows = clean()
    return {
        (now.tobytes(), after.tobytes())
        for now, after in zip(rows["observations"], rows["next_observations"], strict=True)
    }


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        (GAPPED, ["d4rl"], "1 gap (the first at row 4)"),
        (GAPPED, ["minari"], "--truncate"),
        (GAPPED, ["pickle", "--layout", "episodes"], "can't hold gaps"),
        (GAPPED, ["csv", "--map", "obs,action,done"], "can't hold gaps"),
        (GAPPED, ["csv", "--map", "obs,action,is_first"], "can't hold gaps"),
        (GAPPED, ["csv", "--map", "obs,action,done", "--truncate", "--strict"], "no slot shows that"),
        (changed(clean(), "terminals", 3, True), ["minari", "--strict"], "splits one that goes on at 1 row"),
        (SHUFFLED, ["d4rl", "--truncate", "--strict"], "leaves out every timeout"),
        (SHUFFLED, ["d4rl"], "can't hold gaps"),
        (NOISED, ["minari"], "1 row (the first at row 2)"),
        (NOISED, ["d4rl", "--strict"], "ignore next_observations"),
        (UNKNOWN, ["minari"], "unknown"),
        (UNKNOWN, ["pickle"], "unknown"),
        (NO_REWARDS, ["minari"], "needs rewards"),
        (NO_REWARDS, ["pickle", "--layout", "pair"], "no costs"),
        (IN_PARTS, ["d4rl"], "one array"),
        (clean(), ["pickle", "--map", "obs,speed"], "no speed"),
        (clean(), ["pickle", "--strict"], "left out costs"),
        (taken(clean(), slice(0)), ["npz"], "no rows"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(tmp_path, rows, flags, words):
    path = write_rows(tmp_path / "data.h5", rows)
    result = run("export", path, "--to", *flags)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [path])
    assert words in result.stderr


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "flags",
    [
        ["tfrecord"],
        ["npz", "--layout", "list"],
        ["pickle", "--layout", "ring"],
        ["d4rl", "--map", "obs"],
        ["minari", "-o", "-"],
        ["minari", "--dataset-id", "lab/walk"],
        ["minari", "--dataset-id", "a/walk-v0"],
        ["npz", "--dataset-id", "walk-v0"],
        ["csv", "--map", "-"],
        ["npz", "--map", "obs=a,action=a/b"],
        ["pickle", "--map", "obs=0,action=2"],
    ],
)
def test_bad_command_lines(tmp_path, flags):
    assert run("export", write_rows(tmp_path / "data.h5", clean()), "--to", *flags).exit_code == 2


def test_a_new_target_needs_only_a_writer_and_an_entry(tmp_path, monkeypatch):
    def write_rewards(path, plan):
        path.write_bytes(b"".join(block["rewards"].tobytes() for block in plan.columns()))

    monkeypatch.setitem(TARGETS, "raw", Target("Raw", ".raw", write_rewards))
    source = write_rows(tmp_path / "data.h5", clean())
    assert replaycli.export(source, to="raw").path.read_bytes() == clean()["rewards"].tobytes()
    with pytest.raises(replaycli.UsageError, match="--layout is for --to pickle"):
        replaycli.export(source, to="raw", layout="list")


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.sweep(1)
@pytest.mark.parametrize(("rows", "truncate"), [(GAPPED, True), (taken(clean(), np.r_[0:10, 17:200]), False)])
def test_a_d4rl_loader_pairs_no_row_wrongly(tmp_path, rows, truncate):
    written = replaycli.export(write_rows(tmp_path / "data.h5", rows), to="d4rl", truncate=truncate)
    with h5py.File(written.path) as file:
        states, goes_on = file["observations"][:], ~(file["terminals"][:] | file["timeouts"][:])
    pairs = {(states[row].tobytes(), states[row + 1].tobytes()) for row in np.flatnonzero(goes_on[:-1])}
    assert len(states) == len(rows["rewards"])
    assert len(pairs) > 170
    assert pairs <= true_pairs()
    assert replaycli.validate(written.path)["findings"] == []


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("rows", "lost"), [(GAPPED, 0), (UNKNOWN, 6), (changed(clean(), "timeouts", slice(None), False), 0)]
)
def test_truncate_leaves_minari_only_true_steps(tmp_path, rows, lost):
    written = replaycli.export(write_rows(tmp_path / "data.h5", rows), to="minari", truncate=True)
    pairs = []
    with h5py.File(written.path / "data" / "main_data.hdf5") as file:
        for episode in file.values():
            states, ended = episode["observations"][:], episode["terminations"][:] | episode["truncations"][:]
            assert np.flatnonzero(ended).tolist() == [len(states) - 2]
            pairs += [(states[step].tobytes(), states[step + 1].tobytes()) for step in range(len(ended))]
    assert len(pairs) == written.rows == len(rows["rewards"]) - lost
    assert set(pairs) <= true_pairs()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.sweep(1)
@pytest.mark.parametrize("layout", ["list", "episodes", "flags"])
@pytest.mark.parametrize("unknown", [ENDS[1::2], [*ENDS[1::2], *ENDS[1::2] - 1]], ids=["last", "last two"])
def test_a_timeout_outlives_its_row(tmp_path, layout, unknown):
    known = ~np.isin(np.arange(ENDS[-1] + 1), unknown)
    path = write_rows(tmp_path / "data.h5", clean() | {"next_known": known})
    written = replaycli.export(path, to="pickle", layout=layout, map="next_obs,done,timeout,episode", truncate=True)
    found = pickle.loads(written.path.read_bytes())
    found = {"list": found, "flags": found[0], "episodes": [row for episode in found for row in episode]}[layout]
    _, dones, timeouts, ids = map(np.array, zip(*found, strict=True))
    assert ids.tolist() == clean()["episode_ids"][known].tolist()
    assert dones.tolist() == clean()["terminals"][known].tolist()
    assert timeouts.tolist() == (np.append(np.diff(ids) > 0, True) & ~dones).tolist()


def test_a_damaged_input_is_named_and_recorded(tmp_path):
    path, reporter = write_rows(tmp_path / "data.h5", clean()), Reporter()
    with h5py.File(path, "a") as file:
        file["rewards"][3] += 1
    with h5py.File(replaycli.export(path, to="d4rl", reporter=reporter).path) as file:
        step = json.loads(file["metadata"].attrs["replaycli_history"])[-1]
    assert step["mismatches"] == [{"name": "data.h5", "fields": ["rewards"]}]
    assert "checksum does not match rewards" in reporter.warnings[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("to", "lost"), [("npz", "source/alpha, the attribute units"), ("d4rl", "the attribute units")]
)
def test_metadata_that_is_left_out_is_named(tmp_path, to, lost):
    metadata, reporter = Metadata(values={"source/alpha": 0.6}, attributes={"rewards": {"units": "m"}}), Reporter()
    replaycli.export(write_rows(tmp_path / "data.h5", clean(), metadata=metadata), to=to, reporter=reporter)
    assert reporter.notes == [f"left out the metadata {lost}"]


def test_csv_names_the_types_that_it_loses(tmp_path):
    rows, reporter = clean() | {"frames": np.ones((ENDS[-1] + 1, 2, 2), np.uint8)}, Reporter()
    replaycli.export(write_rows(tmp_path / "data.h5", rows), to="csv", map="reward,frames", reporter=reporter)
    assert "CSV holds no types, so frames (uint8) will be read back 64 bits wide; npz keeps them" in reporter.notes


@pytest.mark.campaign
def test_a_minari_folder_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    path, folder = write_rows(tmp_path / "data.h5", clean()), tmp_path / "data-v0"
    assert run("export", path, "--to", "minari").exit_code == 0
    assert "already exists" in run("export", path, "--to", "minari").stderr
    assert run("export", path, "--to", "minari", "-o", f"{folder}/", "--force").exit_code == 0

    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(minari, "_append", full_disk)
    assert "no space left" in run("export", path, "--to", "minari", "--force").stderr
    assert sorted(tmp_path.iterdir()) == [folder, path]
    assert json.loads((folder / "data" / "metadata.json").read_text())["total_episodes"] == len(ENDS)
    (folder / "notes.txt").touch()
    assert "notes.txt" in run("export", path, "--to", "minari", "--force").stderr


def test_columns_can_be_chosen_and_named(tmp_path):
    rows = clean()
    path = write_rows(tmp_path / "data.h5", rows)
    with np.load(replaycli.export(path, to="npz", map="obs=state,next_obs=after,mask=not_done").path) as archive:
        assert archive.files == ["state", "after", "not_done"]
        np.testing.assert_array_equal(archive["not_done"], 1.0 - rows["terminals"], strict=True)


def test_no_csv_name_is_a_formula(tmp_path):
    rows = clean()
    path = replaycli.export(write_rows(tmp_path / "data.h5", rows | {"=1+1": rows["costs"]}), to="csv").path
    with path.open(newline="") as file:
        header = next(csv.reader(file))
    assert (header[0], header[-1]) == ("observations[0]", "'=1+1")


def test_a_missing_pyarrow_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install" in run("export", write_rows(tmp_path / "data.h5", clean()), "--to", "parquet").stderr
