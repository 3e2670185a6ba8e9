"""A short, seeded part of the fault campaign that `python -m benchmarks faults` runs in full."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("the campaign forks, and expects folders to be swapped in one step", allow_module_level=True)

import replaycli
from benchmarks.campaign import commands, damage, live
from benchmarks.campaign.children import in_child, mount_small_disk
from benchmarks.campaign.samples import SAMPLES, write_samples
from benchmarks.campaign.stage import COMMANDS, Stage, make_inputs
from replaycli.store import atomic


@pytest.fixture
def folder():
    """Unlike pytest's own folders, a child that gives up root can reach this one."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("inputs"), 300)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    for module in ("av", "google_crc32c", "hdf5storage", "lz4", "openpyxl", "pyarrow", "python_calamine", "zarr"):
        pytest.importorskip(module)
    write_samples(folder := tmp_path_factory.mktemp("samples"), 24)
    return folder


def skip_without_mounts(folder):
    if not in_child(lambda: mount_small_disk(folder)):
        pytest.skip("a small disk can't be mounted here")


def stage_for(words, inputs, folder):
    return Stage(next(command for command in COMMANDS if words in command), inputs, folder)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("phase", live.PHASES[1:])
def test_a_live_writer_is_killed(tmp_path, phase):
    rng, hits = np.random.default_rng(0), 0
    for attempt in range(100):
        (place := tmp_path / str(attempt)).mkdir()
        hits += live.kill_writer(place, phase, rng) == phase
        if hits == 2:
            return
    pytest.fail(f"only {hits} kills landed while the writer was {phase}")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("fault", live.FAULTS)
@pytest.mark.parametrize(
    ("options", "call"), [(live.RINGS[0], "closing"), (live.GROWING, "growing"), (live.STORED_ONCE[0], "growing")]
)
def test_a_live_writer_is_hindered(folder, fault, options, call):
    if fault == "full disk":
        skip_without_mounts(folder)
    assert live.hinder_writer(folder, options, fault, np.random.default_rng(0)) == call


@pytest.mark.campaign
@pytest.mark.parametrize("words", ["-o in.h5 --rest rest.h5", "-o out.shards --rest in.shards"])
def test_a_split_in_place_is_killed_at_each_step(inputs, folder, words):
    assert commands.kill_at_each_step(stage_for(words, inputs, folder), run_again=False) >= 6


@pytest.mark.campaign
@pytest.mark.parametrize("words", ["noise in.h5", "--to minari", "--to d4rl"])
def test_a_command_meets_each_fault(inputs, folder, words):
    stage, rng = stage_for(words, inputs, folder), np.random.default_rng(0)
    commands.kill_at_random(stage, rng)
    commands.limit_size(stage, rng)
    commands.deny_writing(stage)


@pytest.mark.campaign
def test_a_command_meets_a_full_disk(inputs, folder):
    skip_without_mounts(folder)
    commands.run_out_of_room(stage_for("trim in.h5", inputs, folder), np.random.default_rng(0))


@pytest.mark.campaign
def test_a_recorder_is_killed(tmp_path):
    pytest.importorskip("gymnasium")
    live.kill_recorder(tmp_path, np.random.default_rng(0))


@pytest.mark.campaign
@pytest.mark.parametrize("name", ["CSV in zip", "JSON lines of agents", "Parquet", "MATLAB -v7", "RLDS", "Dopamine"])
def test_an_input_is_damaged(samples, folder, name):
    target, rng = damage.Target(SAMPLES[name], samples, folder), np.random.default_rng(0)
    assert "refused" in {target.trial(fault, rng) for fault in target.faults * 2}


@pytest.mark.campaign
def test_a_misread_is_noticed(samples, folder):
    target, rng = damage.Target(SAMPLES["MATLAB -v6"]._replace(checked="*"), samples, folder), np.random.default_rng(0)
    with pytest.raises(AssertionError, match="without a word"):
        for _ in range(50):
            target.trial("flipped", rng)


@pytest.mark.campaign
def test_minari_s_padding_is_known_without_its_manifest(samples, tmp_path):
    shutil.copytree(samples / "minari", tmp_path / "minari")
    (tmp_path / "minari/data/metadata.json").unlink()
    assert replaycli.convert(tmp_path / "minari").rows == replaycli.convert(samples / "minari", dry_run=True).rows


@pytest.mark.campaign
def test_a_blosc_chunk_that_is_cut_is_refused(samples, tmp_path):
    chunk = shutil.copytree(samples / "replay.zarr", tmp_path / "a.zarr") / "data/reward/0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(replaycli.InputError, match="data/reward/0 is damaged: it is shorter"):
        replaycli.convert(tmp_path / "a.zarr")


def test_harm_is_noticed(inputs, folder):
    stage = stage_for("noise in.h5", inputs, folder)
    (stage.folder / "in.h5").write_bytes(b"half")
    with pytest.raises(AssertionError, match="damaged"):
        stage.check_unharmed()


def test_a_folder_is_replaced_where_names_can_t_be_swapped(inputs, folder, monkeypatch):
    stage = stage_for("-o out.shards", inputs, folder)
    monkeypatch.setattr(atomic, "_exchange", lambda one, other: False)
    stage.reset(earlier=True)
    stage.check_next_run()
