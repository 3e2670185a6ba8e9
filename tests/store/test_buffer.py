"""What an open buffer offers, in this process and in others."""

import multiprocessing
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store.metadata import Metadata
from tests.support import assert_same_rows, make_rows, write_rows

ROWS = make_rows((7, 12, 5, 9))


def rows_at(key):
    return {name: values[key] for name, values in ROWS.items()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("original") / "a.h5", ROWS)


@pytest.fixture(params=[True, False], ids=["mapped", "h5py"])
def buffer(original, tmp_path, request):
    with replaycli.open(shutil.copy(original, tmp_path), mapped=request.param) as opened:
        yield opened


@pytest.mark.sweep(7)
@pytest.mark.parametrize(
    "key",
    [
        *(0, -1, np.int8(5)),
        *([3, 1, 3], [-33, 32], range(4), np.array([2], np.uint64), np.array([-1], np.int8), ROWS["costs"] > 0),
        *(slice(5, 2), slice(-4, 99), slice(1, None, 3)),
    ],
    ids=str,
)
def test_indexing_is_numpy_s(buffer, key):
    assert_same_rows(buffer[key], rows_at(key))


@pytest.mark.sweep(9)
@pytest.mark.parametrize(
    ("key", "words"),
    [
        (33, "no row 33"),
        ([0, -34], "no row -34"),
        (np.array([2**64 - 1], np.uint64), "no row 18446744073709551615"),
        (1.0, "integers"),
        (None, "integers"),
        ([True, False], "mask"),
        ([[1], [2, 3]], "one length"),
        (slice(0, 2.5), "whole numbers"),
        (slice(0, 5, 0), "step"),
        ((2, 1), "give a list"),
        ("rewards", "buffer.read"),
    ],
)
def test_a_bad_index_is_explained(buffer, key, words):
    with pytest.raises(replaycli.ReplayError, match=words):
        buffer[key]


def test_changing_what_was_read_changes_nothing_else(buffer):
    for key in ([1, 2], slice(1, 3), 1):
        buffer[key]["observations"][...] = 0
        assert_same_rows(buffer[key], rows_at(key))


def test_episodes(buffer):
    assert_same_rows(buffer.episode(1), rows_at(slice(7, 19)))
    assert_same_rows(buffer.episode(-1), rows_at(slice(24, 33)))
    for number in (4, -5, 1.0):
        with pytest.raises(replaycli.RowIndexError, match="4 episodes"):
            buffer.episode(number)


def test_blocks_of_chosen_fields(buffer):
    blocks = list(buffer.blocks(["obs", "rewards"], rows=10))
    assert [list(block) for block in blocks] == [["observations", "rewards"]] * 4
    np.testing.assert_array_equal(np.concatenate([block["rewards"] for block in blocks]), ROWS["rewards"])
    with pytest.raises(replaycli.UsageError, match="rewards"):
        buffer.read(fields=["rewrds"])
    with pytest.raises(replaycli.UsageError, match="by name"):
        buffer.read(fields=[0])


def test_counts_and_statistics(buffer):
    assert buffer.violations == buffer.partition_rows == (ROWS["costs"] > 0).sum() > 0
    np.testing.assert_allclose(buffer.stats("obs").std, ROWS["observations"].astype(float).std(axis=0))


def test_a_partition_field_wins_over_the_stored_rule(tmp_path):
    goals = Metadata(partition_rule="rewards > 0.5")
    assert replaycli.open(write_rows(tmp_path / "a.h5", ROWS, metadata=goals)).partition_rows == sum(
        ROWS["rewards"] > 0.5
    )
    marked = {**ROWS, "partition": np.arange(33) < 2}
    assert replaycli.open(write_rows(tmp_path / "b.h5", marked, metadata=goals)).partition_rows == 2


@pytest.mark.parametrize("promised", [0, None])
def test_a_file_without_rows(tmp_path, promised):
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", rows_at(slice(0)), rows=promised))
    assert (len(buffer), buffer.violations, list(buffer.blocks())) == (0, 0, [])
    assert_same_rows(buffer[:], rows_at(slice(0)))
    assert buffer[[]]["observations"].shape == (0, 3)
    assert np.isnan(buffer.stats("rewards").mean)
    with pytest.raises(replaycli.RowIndexError):
        buffer[0]
    with pytest.raises(replaycli.RowIndexError):
        buffer.episode(0)


def test_closing_lets_a_writer_in(buffer):
    buffer[[1]]
    buffer.close()
    with h5py.File(buffer.path, "r+") as file:
        assert file.mode == "r+"


def test_a_pickle_holds_the_place_of_the_file_and_not_its_rows(tmp_path, monkeypatch):
    rows = make_rows([5000])
    monkeypatch.chdir(tmp_path)
    buffer = replaycli.open(write_rows("a.h5", rows))
    buffer[[1]]
    pickled = pickle.dumps(buffer)
    monkeypatch.chdir(tmp_path.parent)
    assert len(pickled) < 2000
    assert_same_rows(pickle.loads(pickled)[np.arange(5000)], rows)


def test_a_replaced_file_is_never_mixed_with_the_old_one(buffer):
    copy = pickle.loads(pickle.dumps(buffer))
    write_rows(buffer.path, make_rows([500], seed=1), force=True)
    assert_same_rows(buffer[[30, 2]], rows_at([30, 2]))
    with pytest.raises(replaycli.InputError, match="has changed"):
        copy[[30, 2]]


@pytest.mark.sweep(1)
def test_forked_children_read_at_the_same_time(buffer):
    def read(seed):
        for indices in np.random.default_rng(seed).integers(33, size=(20, 8)):
            assert_same_rows(buffer[indices], rows_at(indices))
        buffer.close()

    buffer[[0]]
    children = [multiprocessing.get_context("fork").Process(target=read, args=(seed,)) for seed in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert_same_rows(buffer[:], ROWS)


def test_a_spawned_worker_reads_it(tmp_path):
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", ROWS))
    buffer[[0]]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(os.getpid) != os.getpid()
        assert_same_rows(pool.apply(buffer.__getitem__, ([3, 1, 3],)), rows_at([3, 1, 3]))
