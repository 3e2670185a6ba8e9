"""A command that rewrites a file does not vouch for rows that fail their checksums."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli import Reporter, StrictError
from replaycli.store import buffer as buffer_module
from replaycli.store.verifier import verify_fields
from tests.support import make_rows, write_rows

RECORD = [{"name": "a.h5", "fields": ["rewards"]}]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write_rows(folder / "sound.h5", make_rows(seed=1))
    change(write_rows(folder / "a.h5", make_rows()))
    return folder


@pytest.fixture(autouse=True)
def files(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 8)


def change(path, name="rewards"):
    with h5py.File(path, "r+") as file:
        file[name][-1] += 1


def recorded(path):
    with replaycli.open(path) as buffer:
        return buffer.metadata.history[-1].get("mismatches")


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("merge", {}),
        ("convert", {"dtype": "float32", "shard_size": 10}),
        ("normalize", {}),
        ("noise", {"std": 1, "shard_size": 10}),
        ("subsample", {"size": 1, "seed": 0}),
        ("filter", {"where": "episode_ids == 0"}),
        ("set", {"assignments": "x = rewards", "drop": "rewards"}),
        ("split", {"fraction": 0.5, "contiguous": True}),
        ("split", {"fraction": 0.5, "shard_size": 5}),
    ],
)
def test_a_mismatch_is_one_warning_and_a_record(command, options):
    edit, source = getattr(replaycli, command), ["sound.h5", "a.h5"] if command == "merge" else "a.h5"
    with pytest.raises(StrictError, match=r"does not match rewards in a\.h5"):
        edit(source, "out", reporter=Reporter(strict=True), **options)
    assert sorted(path.name for path in Path().iterdir()) == ["a.h5", "sound.h5"]
    made = edit(source, "out", reporter=(reporter := Reporter()), **options)
    assert len(reporter.warnings) == 1
    for one in made if command == "split" else [made.written if command == "convert" else made]:
        assert recorded(one.path) == RECORD
        assert "checksum" not in [finding["check"] for finding in replaycli.validate(one.path)["findings"]]


@pytest.mark.parametrize("options", [{"drop": "rewards"}, {"assignments": "rewards = 0"}])
def test_a_field_that_plays_no_part_is_not_checked(options):
    assert recorded(replaycli.set("a.h5", reporter=Reporter(strict=True), **options).path) is None


@pytest.mark.sweep(1)
@pytest.mark.parametrize("output", ["out.h5", "out/"])
def test_the_shard_at_fault_is_named_in_every_output(output):
    write_rows("shards", make_rows(), shard_size=1)
    change("shards/shard-00002.h5")
    strict = Reporter(strict=True)
    assert recorded(replaycli.filter("shards", output, where="episode_ids != 2", reporter=strict).path) is None
    with replaycli.open(replaycli.noise("shards", output, std=1, force=True).path) as made:
        assert [recorded(path) for path in made.shards] == [[{"name": "shard-00002.h5", "fields": ["rewards"]}]] * len(
            made.shards
        )
        assert made.metadata.history[-1]["command"] == "noise"


def test_ids_that_are_shifted_on_reading_are_checked_as_stored():
    write_rows("b.h5", make_rows(seed=2) | {"next_known": np.ones(33, bool)})
    assert recorded(replaycli.noise(["sound.h5", "b.h5"], "out.h5", std=1).path) is None
    change("b.h5", "episode_ids")
    made = replaycli.noise(["sound.h5", "b.h5"], "out.h5", std=1, force=True)
    assert recorded(made.path) == [{"name": "b.h5", "fields": ["episode_ids"]}]


def test_a_field_that_has_gone_is_a_mismatch_and_a_new_one_is_not():
    with h5py.File("sound.h5", "r+") as file:
        file.move("costs", "hazards")
    assert recorded(replaycli.normalize("sound.h5").path) == [{"name": "sound.h5", "fields": ["costs"]}]


def test_an_export_checks_what_it_holds():
    with pytest.raises(StrictError, match=r"does not match rewards in a\.h5"):
        replaycli.export("a.h5", to="d4rl", reporter=Reporter(strict=True))
    replaycli.export("a.h5", to="npz", map="obs,action,next_obs", reporter=Reporter(strict=True))


def test_a_pass_of_its_own_checks_the_fields_named():
    with replaycli.open("a.h5") as buffer:
        assert verify_fields(buffer, ["actions"], buffer.metadata, Reporter(strict=True)) is buffer.metadata
        assert verify_fields(buffer, buffer.fields, buffer.metadata, Reporter()).history[-1]["mismatches"] == RECORD
