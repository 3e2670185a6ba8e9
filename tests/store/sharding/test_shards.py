"""Many files read as one buffer, and one buffer written as many files."""

import gc
import multiprocessing
import pickle
import resource
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.schema import Field
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.paths import named_paths
from replaycli.store.sharding import sets
from replaycli.store.sharding.joint_map import JointMap
from replaycli.store.writer import write_buffer
from tests.support import assert_same_rows, make_rows, write_blocks, write_rows

ROWS = make_rows((7, 12, 5, 9, 40, 1, 1, 13, 6))
# Succession is unknown after the fourth episode.
ROWS["episode_ids"][33:] += 1
FIELDS = {name: Field.of(values) for name, values in ROWS.items()}


def pieces(rows, size):
    return [{name: values[at : at + size] for name, values in rows.items()} for at in range(0, 94, size)]


def joined(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def assert_holds(buffer, rows):
    count = len(rows["terminals"])
    scattered = np.random.default_rng(0).integers(count, size=(40, 3))
    assert len(buffer) == count
    for key in (slice(None), slice(5, count - 3), slice(count, None), scattered, np.arange(count), np.array([], int)):
        assert_same_rows(buffer[key], {name: values[key] for name, values in rows.items()})
    assert_same_rows(joined(*buffer.blocks(rows=8)), rows)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("original") / "shards", ROWS, shard_size=10)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "shards")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_written_folder_reads_as_the_single_file(tmp_path, compression, mapped):
    metadata = Metadata(values={"source/alpha": 0.6}, partition_rule="rewards > 1").after(history_step("test", {}, []))
    single = replaycli.open(write_rows(tmp_path / "one.h5", ROWS, metadata=metadata))
    written = write_blocks(tmp_path / "s", FIELDS, pieces(ROWS, 11), metadata, shard_size=10, compression=compression)
    buffer = replaycli.open(written.path, mapped=mapped)
    assert_holds(buffer, ROWS)
    assert_same_rows(buffer.episode(4), single.episode(4))
    assert (buffer.compression, len(buffer.shards), written.shards) == (compression, 5, 5)
    assert buffer.checksum == written.checksum == single.checksum == buffer.metadata.history[-1]["checksum"]
    assert replace(buffer.metadata, history=()) == replace(single.metadata, history=())
    assert [step["options"]["shard_size"] for step in buffer.metadata.history] == [10]
    batches = [replaycli.UniformSampler(one, seed=1).sample(64) for one in (buffer, single)]
    assert_same_rows(*batches)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("held_bytes", [0, 1 << 20])
@pytest.mark.parametrize("block", [1, 7, 19, 94])
@pytest.mark.parametrize(
    ("size", "lengths"),
    [(1, [7, 12, 5, 9, 40, 1, 1, 13, 6]), (19, [19, 54, 21]), ("1.3kB", [24, 49, 21]), (10**20, [94])],
)
def test_shards_end_with_the_episode_that_fills_them(tmp_path, monkeypatch, size, lengths, block, held_bytes):
    monkeypatch.setattr(sets, "MOST_HELD_BYTES", held_bytes)
    buffer = replaycli.open(write_buffer(tmp_path / "s", FIELDS, pieces(ROWS, block), Metadata(), shard_size=size).path)
    assert [len(replaycli.open(path)) for path in buffer.shards] == lengths
    assert_holds(buffer, ROWS)


@pytest.mark.parametrize("size", [0, -1, 2.5, True, "", "ten", "5 parsecs", "0MB"])
def test_a_bad_shard_size(tmp_path, size):
    with pytest.raises(replaycli.UsageError, match="--shard-size"):
        write_rows(tmp_path / "s", ROWS, shard_size=size)


def test_no_rows_make_one_empty_shard(tmp_path):
    empty = {name: values[:0] for name, values in ROWS.items()}
    buffer = replaycli.open(write_rows(tmp_path / "s", empty, shard_size=5))
    assert_same_rows(buffer[:], empty)
    assert_same_rows(buffer[[]], empty)


def test_unrelated_files_come_in_natural_order_with_ids_that_skip(tmp_path):
    parts = [make_rows((3, 4), seed=1), make_rows((20,), seed=2), make_rows((2, 2, 2), seed=3)]
    paths = [write_rows(tmp_path / f"part{n}.h5", part) for n, part in zip((1, 2, 10), parts, strict=True)]
    write_rows(tmp_path / "part3.h5", {name: values[:0] for name, values in ROWS.items()})
    (tmp_path / "notes.txt").write_text("not a shard")
    expected = joined(*parts) | {"episode_ids": np.repeat([0, 1, 3, 5, 6, 7], [3, 4, 20, 2, 2, 2])}
    whole = replaycli.open(write_rows(tmp_path / ".whole.h5", expected))
    for source in (tmp_path, str(tmp_path / "part*.h5"), paths, sorted(map(str, paths))):
        with replaycli.open(source) as buffer:
            assert_holds(buffer, expected)
            assert buffer.checksum == whole.checksum
            assert [one["name"] for one in buffer.metadata.history[-1]["inputs"]] == [p.name for p in buffer.shards]


def test_a_list_of_unlike_names_keeps_its_order():
    assert [path.name for path in named_paths(["medium.h5", "expert.h5"])] == ["medium.h5", "expert.h5"]


def test_every_row_of_unequal_shards_is_equally_likely(folder):
    draws = 94 * 500
    counts = np.bincount(replaycli.UniformSampler(replaycli.open(folder), seed=0).sample(draws)["indices"])
    assert len(counts) == 94
    assert np.abs(counts - 500).max() < 5 * 500**0.5


@pytest.mark.sweep(2)
@pytest.mark.parametrize("compressions", [("none", "none"), ("none", "zstd"), ("gzip", "lzf")])
def test_shards_may_be_stored_unlike_and_lack_next_known(tmp_path, compressions):
    first, second = make_rows((30,)), make_rows((25,), seed=1) | {"next_known": np.arange(25) % 3 > 0}
    second["episode_ids"] += 5
    for name, rows, compression in zip("ab", (first, second), compressions, strict=True):
        write_rows(tmp_path / f"{name}.h5", rows, compression=compression)
    assert_holds(replaycli.open(tmp_path), joined(first | {"next_known": np.ones(30, bool)}, second))


def test_a_system_that_can_t_map_files_together(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError("no maps here")

    monkeypatch.setattr(JointMap, "place", refuse)
    assert_holds(replaycli.open(folder), ROWS)


def test_unlike_fields_are_named(tmp_path):
    write_rows(tmp_path / "a.h5", ROWS)
    write_rows(tmp_path / "b.h5", {name: values for name, values in make_rows(width=4).items() if name != "costs"})
    words = r"observations is float32 \(3,\) in .*a.h5 but float32 \(4,\) in .*b.h5; costs is float64 .* but missing"
    with pytest.raises(replaycli.InputError, match=words):
        replaycli.open(tmp_path)


def test_unlike_partition_rules_are_named(tmp_path):
    write_rows(tmp_path / "a.h5", ROWS)
    write_rows(tmp_path / "b.h5", ROWS, metadata=Metadata(partition_rule="rewards > 1"))
    with pytest.raises(replaycli.InputError, match=r"`costs > 0` in .*a\.h5 and `rewards > 1` in .*b\.h5"):
        _ = replaycli.open(tmp_path).partition_rows


@pytest.mark.sweep(1)
@pytest.mark.parametrize("number", [0, 2, 4])
def test_a_missing_shard_is_noticed_but_a_glob_may_choose(folder, number):
    (folder / f"shard-0000{number}.h5").unlink()
    with pytest.raises(replaycli.InputError, match=f"lacks shard-0000{number}.h5 of a set of 5"):
        replaycli.open(folder)
    kept = np.repeat(np.arange(5), [19, 14, 40, 15, 6]) != number
    assert_holds(replaycli.open(folder / "*.h5"), {name: values[kept] for name, values in ROWS.items()})


def test_a_stranger_or_a_copy_among_the_shards(folder):
    stranger = write_rows(folder.parent / "noise.h5", ROWS).rename(folder / "shard-00001.noise.h5")
    with pytest.raises(replaycli.InputError, match=r"shard-00001\.noise\.h5, which is not one of its shards"):
        replaycli.open(folder)
    shutil.copy(folder / "shard-00001.h5", stranger)
    with pytest.raises(replaycli.InputError, match="one shard twice"):
        replaycli.open(folder)


def test_what_is_no_dataset(tmp_path, folder):
    (tmp_path / "empty").mkdir()
    (folder / "shard-00003.h5").write_bytes((folder / "shard-00003.h5").read_bytes()[:2000])
    causes = {"empty": "without .h5 files", "none*.h5": "no file matches", "shards": "shard-00003.h5 is truncated"}
    for name, words in causes.items():
        with pytest.raises(replaycli.InputError, match=words):
            replaycli.open(tmp_path / name)
    for source in ([], 5, [5]):
        with pytest.raises(replaycli.UsageError):
            replaycli.open(source)


def test_a_name_with_brackets_is_not_a_pattern(tmp_path):
    assert_holds(replaycli.open(write_rows(tmp_path / "run[1].h5", ROWS)), ROWS)


def test_a_copy_reads_the_same_rows_until_the_folder_is_replaced(folder):
    buffer = replaycli.open(folder)
    sampler, sent = replaycli.UniformSampler(buffer, seed=0), pickle.dumps(buffer)
    sampler.sample(1)
    assert_holds(pickle.loads(sent), ROWS)
    write_rows(folder, make_rows((30, 30), seed=9), shard_size=10, force=True)
    batch = sampler.sample(50)
    np.testing.assert_array_equal(batch["rewards"], ROWS["rewards"][batch["indices"]])
    with pytest.raises(replaycli.InputError, match="has changed"):
        pickle.loads(sent)[:]


def test_force_replaces_only_shards_of_ours(tmp_path, folder):
    with pytest.raises(replaycli.OutputError, match="--force"):
        write_rows(folder, ROWS, shard_size=50)
    write_rows(folder, ROWS, shard_size=50, force=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["shard-00000.h5", "shard-00001.h5", "shards"]
    stranger = write_rows(tmp_path / "plain.h5", ROWS).rename(folder / "shard-00002.h5")
    with pytest.raises(replaycli.OutputError, match=r"holds shard-00002\.h5, which is not a shard"):
        write_rows(folder, ROWS, shard_size=5, force=True)
    with pytest.raises(replaycli.OutputError, match="it is a file"):
        write_rows(stranger, ROWS, shard_size=5, force=True)
    assert_holds(replaycli.open(stranger), ROWS)


@pytest.mark.parametrize("name", ["shards", "new"])
def test_a_failure_midway_leaves_nothing_new(tmp_path, folder, name):
    def failing():
        yield from pieces(make_rows((20, 20, 54)), 10)[:6]
        assert not (tmp_path / "new").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_buffer(tmp_path / name, FIELDS, failing(), Metadata(), shard_size=5, force=True)
    assert list(tmp_path.iterdir()) == [folder]
    assert_holds(replaycli.open(folder), ROWS)


def test_a_damaged_label(folder):
    with h5py.File(folder / "shard-00001.h5", "r+") as file:
        file["metadata/shard"][()] = '{"set": "a", "number": 9, "count": 2}'
    with pytest.raises(replaycli.FormatError, match="metadata/shard is damaged"):
        replaycli.open(folder)


def read_under_a_limit(folder, rows):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    buffer = replaycli.open(folder)
    assert (len(buffer.shards), buffer.compression) == (1000, "none")
    assert_same_rows(buffer[np.arange(len(buffer))[::-1]], {name: values[::-1] for name, values in rows.items()})
    np.testing.assert_array_equal(buffer.read(fields=["rewards"])["rewards"], rows["rewards"])


@pytest.mark.campaign
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_thousand_shards_under_a_limit_of_256_open_files(tmp_path):
    rows = make_rows((3,))
    first = write_rows(tmp_path / "0.h5", rows)
    for number in range(1, 1000):
        shutil.copy(first, tmp_path / f"{number}.h5")
    expected = joined(*[rows] * 1000) | {"episode_ids": np.arange(0, 2000, 2).repeat(3)}
    # The child would inherit the descriptors of buffers that earlier tests dropped without closing.
    gc.collect()
    child = multiprocessing.get_context("fork").Process(target=read_under_a_limit, args=(tmp_path, expected))
    child.start()
    child.join()
    assert child.exitcode == 0
