"""Work that goes shard by shard, without Dask."""

import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.parallel import workers
from replaycli.store.sharding import tasks
from tests.homemade import as_rows, rollout
from tests.support import assert_same_rows, make_rows, run, write_rows

EDITS = [
    ("subsample", {"size": 2, "seed": 1}),
    ("noise", {"std": 1, "seed": 1, "linked": True, "rate": 0.5, "relative": True}),
    ("subsample", {"fraction": 0.5, "by": "episodes", "per_partition": True, "seed": 1}),
    ("filter", {"top": 0.5, "where": "rewards > 0"}),
    ("set", {"assignments": ["x = obs[0] * 2", "terminals = rewards > 1", "y = sqrt(rewards)"], "drop": "costs"}),
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    rows = make_rows((7, 12, 1, 2, 9, 30, 5))
    # A state that carries over from one shard into the next.
    rows["observations"][7] = rows["next_observations"][6]
    write_rows(folder / "one.h5", rows)
    write_rows(folder / "shards", rows, shard_size=1, compression="gzip")
    write_rows(folder / "pair", rows, shard_size=30, compression="gzip")
    return folder


@pytest.fixture(autouse=True)
def dataset(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path, dirs_exist_ok=True))


def rows_in(path):
    with replaycli.open(path) as buffer:
        return buffer[:]


@pytest.mark.campaign
@pytest.mark.parametrize(("command", "options"), EDITS)
def test_kept_shards_hold_what_one_file_would(command, options):
    edit, reporters = getattr(replaycli, command), [replaycli.Reporter(), replaycli.Reporter()]
    whole = edit("one.h5", "whole.h5", reporter=reporters[0], **options)
    kept = edit("shards", "kept/", reporter=reporters[1], **options)
    assert (kept.shards, kept.rows, kept.checksum) == (7, whole.rows, whole.checksum)
    assert_same_rows(rows_in("kept"), rows_in("whole.h5"))
    assert reporters[0].warnings == reporters[1].warnings
    with replaycli.open("kept") as buffer:
        assert (buffer.compression, buffer.metadata.history[-1]["command"]) == ("gzip", command)


@pytest.mark.campaign
def test_empty_shards_keep_their_places_and_every_command_reads_them():
    assert run("filter", "shards", "--episodes-where", "length == 9", "-o", "few/").exit_code == 0
    assert [len(rows_in(path)["rewards"]) for path in sorted(Path("few").iterdir())] == [0, 0, 0, 0, 9, 0, 0]
    assert replaycli.inspect("few")["episodes"] == 1
    assert replaycli.validate("few")["findings"] == []
    assert replaycli.heatmap("few").counts.sum() == 9
    assert replaycli.noise("few", "again/", std=1, linked=True, rate=0.5, seed=0).rows == 9


def test_a_task_that_runs_twice_does_no_harm(monkeypatch):
    run_task = workers.run_task
    expected = replaycli.noise("pair", "once/", std=1, seed=0)
    monkeypatch.setattr(workers, "run_task", lambda task, strict: run_task(task, strict) and run_task(task, strict))
    assert replaycli.noise("pair", "twice/", std=1, seed=0).checksum == expected.checksum
    assert [path.read_bytes() for path in sorted(Path("twice").iterdir())] == [
        path.read_bytes() for path in sorted(Path("once").iterdir())
    ]


@pytest.mark.campaign
def test_a_task_does_not_grow_with_the_number_of_shards():
    def task_bytes(path):
        with replaycli.open(path) as buffer:
            rows = tasks.shard_ranges(buffer)[0]
            return len(pickle.dumps(buffer.excerpt(rows.start, rows.stop)))

    write_rows("plenty", make_rows([2] * 40), shard_size=1)
    assert task_bytes("plenty") < 1.1 * task_bytes("shards")


def test_a_folder_appears_whole_or_not_at_all():
    failed = run("noise", "shards", "--std", 1, "--field", "nothing", "-o", "out/")
    with h5py.File("shards/shard-00005.h5") as file:
        chunk = file["observations"].id.get_chunk_info(0)
    with Path("shards/shard-00005.h5").open("r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes(chunk.size))
    damaged = run("noise", "shards", "--std", 1, "-o", "out/")
    assert (failed.exit_code, damaged.exit_code) == (2, 1) and "shard-00005.h5" in damaged.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["one.h5", "pair", "shards"]


def test_a_folder_is_replaced_only_by_force_even_if_it_is_the_input():
    before = rows_in("pair")["rewards"]
    assert "--force" in run("set", "pair", "rewards = rewards + 1", "-o", "pair/").stderr
    assert run("set", "pair", "rewards = rewards + 1", "-o", "pair/", "--force").exit_code == 0
    np.testing.assert_array_equal(rows_in("pair")["rewards"], before + 1)


def test_validate_names_every_bad_shard():
    for number in (1, 4):
        path = Path(f"shards/shard-0000{number}.h5")
        path.write_bytes(path.read_bytes()[:3000])
    with h5py.File("shards/shard-00005.h5", "r+") as file:
        file["rewards"][0] += 1
    for source in ("shards", "shards/*.h5"):
        messages = [finding["message"] for finding in replaycli.validate(source)["findings"]]
        assert [message[:21] for message in messages] == [f"shards/shard-0000{number}.h5" for number in (1, 4, 5)]


@pytest.mark.campaign
def test_converted_runs_open_as_one_dataset():
    sources = [Path("runs/2/buffer.pkl"), Path("runs/10/buffer.pkl"), Path("runs/last.pkl")]
    for seed, path in enumerate(sources):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(as_rows(rollout("walk", 80, seed=seed))))
    assert run("convert", *sources, "-o", "out/").exit_code == 0
    with replaycli.open("out") as buffer:
        assert buffer.shards == (Path("out/2/buffer.h5"), Path("out/10/buffer.h5"), Path("out/last.h5"))
    assert replaycli.noise("out", "noisy/", std=1, seed=0).shards == 3
    np.testing.assert_array_equal(rows_in("noisy")["episode_ids"], rows_in("out")["episode_ids"])


def test_a_set_of_shards_does_not_take_in_its_subfolders():
    replaycli.noise("pair", "pair/noisy/", std=1, seed=0)
    assert_same_rows(rows_in("pair"), rows_in("one.h5"))
