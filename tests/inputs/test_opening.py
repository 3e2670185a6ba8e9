"""Lists and folders as one dataset: which files are read, what is kept of them, and what may be written over them."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import OutputError, Reporter, StrictError
from replaycli.store import dataset_files
from replaycli.store.metadata import Metadata
from tests.support import assert_same_rows, make_rows, run, write_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()


def foreign(path, seed):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, **dict(list(make_rows(seed=seed).items())[:7]))
    return path


def ours(path, seed, **metadata):
    return write_rows(path, make_rows(seed=seed), metadata=Metadata(({"command": f"step{seed}"},), **metadata))


def joined(source, *, strict=True):
    reporter = Reporter(strict=strict)
    replaycli.convert(source, "joined.h5", force=True, reporter=reporter)
    return replaycli.open("joined.h5"), reporter


def assert_reads(source, seeds, warning=None):
    buffer, reporter = joined(source, strict=warning is None)
    assert buffer[:]["rewards"].tolist() == [value for seed in seeds for value in make_rows(seed=seed)["rewards"]]
    assert [warning in one for one in reporter.warnings] == [True] * (warning is not None), reporter.warnings
    return reporter


@pytest.mark.sweep(1)
@pytest.mark.parametrize("names", [("run0", "run1", "run2"), ("a/buffer", "b/buffer", "c/buffer"), ("e", "m", "r")])
def test_a_folder_has_the_same_rows_however_much_of_it_is_converted(names):
    paths = [foreign(f"runs/{name}.npz", seed) for seed, name in enumerate(names)]
    for path in (paths[1], paths[0], paths[2]):
        replaycli.convert(path)
        assert_reads("runs", [0, 1, 2])


def test_a_source_is_known_by_its_bytes_whatever_its_conversion_is_called():
    replaycli.convert(foreign("runs/a.npz", 0), "runs/z.h5")
    Path("runs/a.npz").rename("runs/b.npz")
    foreign("runs/c.npz", 1)
    assert_reads("runs", [1, 0])


def test_sources_that_are_folders():
    for seed, name in enumerate("ab"):
        Path("runs", name).mkdir()
        for key, values in list(make_rows(seed=seed).items())[:7]:
            np.save(f"runs/{name}/{key}.npy", values)
    replaycli.convert("runs/b")
    assert_reads("runs", [0, 1])


def test_sources_that_are_hdf5_files():
    for seed in (0, 1):
        replaycli.export(ours(f"{seed}.h5", seed), f"runs/{seed}.hdf5", to="d4rl")
    replaycli.convert("runs/0.hdf5")
    assert_reads("runs", [0, 1])


def test_a_folder_that_holds_its_own_conversion():
    for seed in (0, 1):
        foreign(f"runs/run{seed}.npz", seed)
    replaycli.convert("runs", "runs/all.h5")
    assert_reads("runs", [0, 1])
    foreign("runs/run2.npz", 2)
    assert_reads("runs", [0, 1], "move runs/all.h5 out of it")
    Path("runs/all.h5").rename("all.h5")
    assert_reads("runs", [0, 1, 2])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("hashed", [0, 1 << 20])
def test_a_source_that_has_changed(monkeypatch, hashed):
    monkeypatch.setattr(dataset_files, "MOST_HASHED_BYTES", hashed)
    replaycli.convert(foreign("runs/a.npz", 0))
    assert_reads("runs", [0])
    os.utime("runs/a.h5", (1, 1))
    foreign("runs/a.npz", 1)
    advice = assert_reads("runs", [0], "has changed").warnings[0].partition("run replaycli ")[2]
    assert run(*advice.split()).exit_code == 0
    assert_reads("runs", [1])


def test_a_source_that_was_only_edited_or_can_t_be_read_is_named():
    replaycli.set(foreign("runs/a.npz", 0), partition="rewards > 0")
    assert_reads("runs", [0], "runs/a.npz is left out")
    Path("runs/a.npz").write_bytes(Path(foreign("b.npz", 1)).read_bytes()[:300])
    os.utime("runs/a.npz", (1, 1))
    Path("runs/a.npz").rename("runs/b.npz")
    assert_reads("runs", [0], "runs/b.npz is left out, since it can't be read")


def test_notes_settings_and_our_own_outputs_are_not_rows():
    replaycli.convert(foreign("runs/a.npz", 0))
    replaycli.export("runs/a.h5", to="npz")
    replaycli.sample("runs/a.h5", batch_size=9)
    Path("runs/notes.txt").write_text("a first try")
    Path("runs/config.json").write_text('{"gamma": 0.99}')
    assert "a.export.npz, a.sample.npz, config.json, notes.txt" in assert_reads("runs", [0]).notes[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "command",
    [
        "export runs/a.h5 --to npz -o runs/train.npz",
        "export runs/a.h5 --to npz --map obs,action,reward,next_obs,done -o runs/train.npz",
        "export runs/a.h5 --to pickle -o runs/memory.pkl",
        "export runs/a.h5 --to csv -o runs/a.csv",
        "export runs/a.h5 --to d4rl -o runs/hopper.hdf5",
        "export runs/a.h5 --to minari",
        "sample runs/a.h5 --batch-size 9 -o runs/batch.npz",
    ],
)
def test_an_output_of_any_name_adds_no_rows_to_its_folder(command):
    replaycli.convert(foreign("runs/a.npz", 0))
    assert run(*command.split()).exit_code == 0
    assert_reads("runs", [0])


def test_nor_does_an_export_of_the_whole_folder():
    for seed in (0, 1):
        replaycli.convert(foreign(f"runs/run{seed}.npz", seed))
    replaycli.export("runs", "runs/all.npz", to="npz")
    assert_reads("runs", [0, 1])


def test_the_same_states_with_other_rewards_are_other_rows():
    replaycli.convert(foreign("runs/a.npz", 0))
    with np.load("runs/a.npz") as arrays:
        np.savez("runs/dense.npz", **{**arrays, "rewards": arrays["rewards"] + (np.arange(33) == 32)})
    buffer, reporter = joined("runs", strict=False)
    assert len(buffer) == 66 and "runs/dense.npz: it starts as runs/a.h5 does" in reporter.warnings[0]


def test_a_namesake_with_rows_of_its_own_is_no_export():
    replaycli.convert(foreign("runs/a.npz", 0))
    foreign("runs/a.eval.npz", 1)
    assert_reads("runs", [0], "without the rows of runs/a.eval.npz")
    replaycli.convert("runs/a.eval.npz")
    assert_reads("runs", [1, 0])


def test_the_pattern_that_is_advised_reaches_shards_in_a_subfolder():
    ours("runs/a.h5", 0)
    write_rows("runs/b", make_rows(seed=1), shard_size=5)
    assert_reads(run("inspect", "runs").stderr.split("'")[-2], [0, 1])


def test_a_buffer_of_another_kind_is_named_and_the_advice_works():
    ours("runs/a.h5", 0)
    foreign("runs/b.npz", 1)
    assert_reads("runs", [0], "without the rows of runs/b.npz; convert those to read them too, or name 'runs/**/*.h5'")
    assert_reads("runs/**/*.h5", [0])
    replaycli.convert("runs/b.npz")
    assert_reads("runs", [0, 1])


def test_open_warns_of_what_it_can_t_convert():
    replaycli.convert(foreign("runs/a.npz", 0))
    foreign("runs/b.npz", 1)
    with pytest.warns(UserWarning, match="without runs/b.npz"):
        assert len(replaycli.open("runs")) == 33


@pytest.mark.sweep(2)
@pytest.mark.parametrize("again", ["runs/a.h5", "./runs/../runs/a.h5", "soft.h5", "hard.h5", "runs/*.h5", "runs"])
def test_a_file_that_is_named_twice_is_read_once(again):
    Path("soft.h5").symlink_to(ours("runs/a.h5", 0))
    os.link("runs/a.h5", "hard.h5")
    assert_reads(["runs/a.h5", again], [0], "more than once")
    with pytest.warns(UserWarning, match="more than once"):
        assert len(replaycli.open(["runs/a.h5", again])) == 33
    assert replaycli.merge(["runs/a.h5", again], "twice.h5").rows == 66


def test_other_tools_files_are_read_once_too():
    for seed in (0, 1):
        foreign(f"runs/run{seed}.npz", seed)
    assert_reads(["runs/run1.npz", "runs"], [0, 1], "more than once")
    replaycli.convert("runs/run0.npz")
    assert_reads("runs/*", [0, 1], "beside its own conversion")


def test_a_copy_or_an_edit_of_another_input_gets_a_warning():
    shutil.copy(ours("a.h5", 0), "copy.h5")
    assert_reads(["a.h5", "copy.h5"], [0, 0], "copy.h5 has the same rows as a.h5")
    replaycli.noise("a.h5", "noisy.h5", std=1)
    assert_reads(["noisy.h5", "a.h5"], [0, 0], "noisy.h5 was made from a.h5")


def test_several_inputs_keep_the_metadata_that_merge_keeps():
    paths = [
        ours(f"{seed}.h5", seed, values={"env": "maze", "seed": seed}, attributes={"rewards": {"by": seed}})
        for seed in range(3)
    ]
    merged = replaycli.open(replaycli.merge(paths, "merged.h5").path).metadata
    replaycli.convert(paths[:2], "two.h5")
    for source in (paths, ["two.h5", paths[2]]):
        metadata = joined(source)[0].metadata
        assert metadata.values == merged.values == {"env": "maze"} | {f"inputs/{n}/seed": n for n in range(3)}
        assert metadata.attributes == merged.attributes == {"rewards": {"by": 0, "by.1": 1, "by.2": 2}}


def test_the_steps_that_inputs_share_are_in_the_history_once():
    replaycli.split(ours("a.h5", 0), "x.h5", "y.h5", fraction=0.5, seed=0)
    commands = [step["command"] for step in joined(["x.h5", "y.h5"])[0].metadata.history]
    assert commands == ["step0", "split", "split", "convert", "convert"]


def test_unlike_normalization_gets_a_warning_whose_advice_works():
    replaycli.normalize(ours("a.h5", 0), "scaled.h5")
    with pytest.raises(StrictError, match="not normalized alike"):
        joined(["scaled.h5", ours("raw.h5", 1)])
    assert "inputs/0/normalization/observations/std" in joined(["scaled.h5", "raw.h5"], strict=False)[0].metadata.values
    with pytest.warns(UserWarning, match="not normalized alike"):
        replaycli.open(["scaled.h5", "raw.h5"])
    replaycli.normalize("raw.h5", "alike.h5", stats_from="scaled.h5")
    assert "normalization/observations/std" in joined(["scaled.h5", "alike.h5"])[0].metadata.values


@pytest.mark.campaign
def test_an_export_of_normalized_rows_is_still_known_as_normalized():
    replaycli.normalize(ours("a.h5", 0), "scaled.h5")
    replaycli.export("scaled.h5", "scaled.hdf5", to="d4rl")
    with pytest.raises(StrictError, match="not normalized alike"):
        joined(["scaled.hdf5", ours("raw.h5", 1)])
    replaycli.normalize("raw.h5", "alike.h5", stats_from="scaled.hdf5")
    mean = joined(["scaled.hdf5", "alike.h5"])[0].metadata.values["normalization/observations/mean"]
    assert np.allclose(mean, make_rows(seed=0)["observations"].mean(axis=0), atol=1e-6)


def test_unlike_partition_rules_can_be_given_one():
    paths = [ours(f"{seed}.h5", seed, partition_rule=f"rewards > {seed}") for seed in (0, 1)]
    assert_reads(paths, [0, 1], "using `rewards > 0`; replaycli set FILE --partition RULE")
    assert run("set", *paths, "--partition", "rewards > 2", "-o", "both.h5").exit_code == 0
    assert replaycli.open("both.h5").partition_rule == "rewards > 2"
    replaycli.set(paths[1], "alike.h5", partition="rewards > 0")
    assert_reads([paths[0], "alike.h5"], [0, 1])


@pytest.mark.campaign
@pytest.mark.parametrize("mapped", [True, False])
def test_source_ids_are_numbered_as_by_merge(mapped):
    paths = [ours(f"{seed}.h5", seed, values={"seed": seed}) for seed in range(4)]
    pairs = [replaycli.merge(paths[:2], "x.h5").path, replaycli.merge(paths[2:], "y.h5").path]
    merged, buffer = replaycli.open(replaycli.merge(paths, "all.h5").path), replaycli.open(pairs, mapped=mapped)
    assert_same_rows(pickle.loads(pickle.dumps(buffer))[::-1], merged[::-1])
    assert buffer.checksum == merged.checksum == joined(pairs)[0].checksum
    assert joined(pairs)[0].metadata.values == merged.metadata.values
    replaycli.set(pairs, "kept/", assignments="n = source_ids")
    assert np.array_equal(replaycli.open("kept")[:]["n"], np.arange(4).repeat(33))


@pytest.mark.campaign
def test_source_ids_that_don_t_collide_stay():
    mix = replaycli.merge([ours(f"{seed}.h5", seed, values={"seed": seed}) for seed in (0, 1)], "mix.h5").path
    replaycli.split(mix, "train.h5", "test.h5", fraction=0.75, contiguous=True)
    buffer = joined(["train.h5", "test.h5"])[0]
    assert np.array_equal(buffer[:]["source_ids"], np.repeat([0, 1], 33))
    assert buffer.metadata.values == {"inputs/0/seed": 0, "inputs/1/seed": 1}
    own = [
        write_rows(f"{name}.h5", make_rows(seed=n) | {"source_ids": np.full(33, n)}) for name, n in [("a", 7), ("b", 3)]
    ]
    assert np.array_equal(joined(own)[0][:]["source_ids"], np.repeat([7, 3], 33))


def test_a_file_without_a_field_s_flag_has_the_value_in_every_row():
    known = np.arange(33) % 2 == 0
    write_rows("a.h5", make_rows() | {"n": np.arange(33)})
    write_rows("b.h5", make_rows(seed=1) | {"n": 1 * known, "n_known": known})
    buffer = replaycli.open(["a.h5", "b.h5"])
    assert buffer[:]["n_known"].tolist() == buffer[np.arange(66)]["n_known"].tolist() == [True] * 33 + [*known]


@pytest.fixture(scope="module")
def written_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    ours(folder / "a.h5", 1)
    write_rows(folder / "shards", make_rows(), shard_size=5)
    return folder


@pytest.fixture
def shards(written_once):
    shutil.copytree(written_once, ".", dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in Path("shards").iterdir()}
    yield sorted(before)
    assert {path: path.read_bytes() for path in Path("shards").iterdir()} == before


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "command",
    [
        "convert a.h5 -o shards",
        "convert shards/shard-00001.h5 -o shards/",
        "merge a.h5 -o shards/shard-00001.h5",
        "noise shards/shard-00001.h5 --std 1",
        "export a.h5 --to d4rl -o shards/a.hdf5",
        "split a.h5 --fraction 0.5 -o b.h5 --rest shards/b.h5",
    ],
)
def test_no_output_goes_among_a_set_s_shards(shards, command):
    result = run(*command.split(), "--force")
    assert result.exit_code == 1 and "name an output outside shards" in result.stderr


def test_split_names_the_flag_of_the_output_that_is_in_the_way():
    ours("a.rest.h5", 0)
    assert "for this part, with --rest" in run("split", ours("a.h5", 0), "--fraction", 0.5, "-o", "b.h5").stderr


def test_no_live_buffer_goes_there_either(shards):
    with pytest.raises(OutputError, match="set of shards"):
        replaycli.open(shards[0], "a")
    with pytest.raises(OutputError, match="set of shards"):
        replaycli.create("shards/live.h5", 10)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "command",
    [
        "set shards/shard-00001.h5 rewards=1",
        "set - rewards=1",
        "filter shards/shard-0000[012].h5 --where True",
        "convert shards/shard-00001.h5 --shard-size 5",
        "merge a.h5 shards/shard-00001.h5 --shard-size 5",
    ],
)
def test_some_shards_don_t_replace_their_set(shards, command):
    result = run(*command.split(), "-o", "shards/", "--force", stdin=shards[1].read_bytes())
    assert result.exit_code == 1 and "shard-00003.h5 would be lost" in result.stderr


@pytest.mark.campaign
def test_what_may_still_be_written():
    write_rows("shards", make_rows(), shard_size=5)
    shutil.copy("shards/shard-00001.h5", "runs")
    assert run("noise", "runs/shard-00001.h5", "--std", 1).exit_code == 0
    for _ in range(2):
        assert run("set", "shards/shard-00000.h5", "--partition", "rewards > 0", "-o", "one/", "--force").exit_code == 0
    assert run("set", "shards/*.h5", "rewards = 1", "-o", "shards/", "--force").exit_code == 0
    assert replaycli.open("shards")[:]["rewards"].tolist() == [1] * 33


def test_a_glob_passes_over_reports_and_pictures():
    Path("shown").mkdir()
    write_rows("shown/a.h5", make_rows())
    for name in ("a.report.html", "a.heatmap.png"):
        Path("shown", name).write_text("<!doctype html>")
    assert replaycli.inspect("shown/*")["rows"] == len(replaycli.open("shown/*")) == 33
    with pytest.raises(replaycli.InputError, match=r"a\.report\.html"):
        replaycli.inspect("shown/*.html")
