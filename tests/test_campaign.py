"""A short, seeded part of the fault campaign that `python -m benchmarks faults` runs in full."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("the campaign forks, and expects folders to be swapped in one step", allow_module_level=True)

from benchmarks.campaign import commands, live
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
@pytest.mark.parametrize("fault", ["size limit", "read-only folder"])
@pytest.mark.parametrize(("options", "call"), [(live.RINGS[0], "closing"), (live.GROWING, "growing")])
def test_a_live_writer_is_hindered(folder, fault, options, call):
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
