"""Writers, followers and pickles, when the file moves, is replaced, or can't be written."""

import multiprocessing
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest

import replaycli
from replaycli.store.live import buffer
from tests.store.live.support import finished_numbers, names_in, numbers_in, put, row

finds_open_files = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 600)
    monkeypatch.chdir(tmp_path)
    Path("exp").mkdir()


def start(path="exp/run.h5", rows=5, **options):
    return put(replaycli.create(path, **options), range(rows))


def other_run(path="exp/run.h5"):
    put(replaycli.create(path, 40, force=True), range(900, 940)).close()


def copy_of(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.sweep(1)
@finds_open_files
@pytest.mark.parametrize("rows", [6, 40], ids=["closes", "grows"])
def test_a_writer_and_its_follower_go_with_a_renamed_folder(rows):
    live = start()
    follower = copy_of(live)
    Path("exp").rename("old")
    Path("exp").mkdir()
    with replaycli.create("exp/run.h5") as new:
        put(live, range(5, rows))
        assert numbers_in(follower) == numbers_in(copy_of(live)) == list(range(rows))
        live.close()
        with pytest.raises(replaycli.OutputError, match="another writer"):
            replaycli.open("exp/run.h5", "a")
        put(new, [900])
    assert (finished_numbers("old/run.h5"), finished_numbers("exp/run.h5")) == (list(range(rows)), [900])
    assert (live.path, names_in(Path("old"))) == (Path("old/run.h5").resolve(), ["run.h5"])


@finds_open_files
def test_a_folder_that_is_renamed_during_close(monkeypatch):
    live, write = start(), buffer.write_finished

    def write_then_rename(*given):
        monkeypatch.setattr(buffer, "write_finished", write)
        checksum = write(*given)
        Path("exp").rename("old")
        Path("exp").mkdir()
        other_run()
        return checksum

    monkeypatch.setattr(buffer, "write_finished", write_then_rename)
    live.close()
    assert (len(finished_numbers("old/run.h5")), len(finished_numbers("exp/run.h5"))) == (5, 40)
    assert names_in(Path("old")) == ["run.h5"]


@finds_open_files
def test_a_writer_goes_with_a_renamed_file():
    live = start()
    Path("exp/run.h5").rename("exp/kept.h5")
    put(live, range(5, 30)).close()
    assert (finished_numbers("exp/kept.h5"), names_in(Path("exp"))) == (list(range(30)), ["kept.h5"])


def test_chdir_and_a_link_that_moves_on():
    Path("latest").symlink_to("exp")
    Path("next/latest").mkdir(parents=True)
    live = start("latest/run.h5")
    Path("latest").unlink()
    Path("latest").symlink_to("next")
    other_run("latest/run.h5")
    os.chdir("next")
    put(live, range(5, 30)).close()
    assert (len(finished_numbers("../exp/run.h5")), len(finished_numbers("run.h5"))) == (30, 40)


def test_a_deleted_file_is_written_again():
    live = start()
    Path("exp/run.h5").unlink()
    live.flush()
    assert numbers_in(replaycli.open("exp/run.h5")) == list(range(5))
    shutil.rmtree("exp")
    with pytest.raises(replaycli.OutputError, match="its folder is gone; make"):
        live.close()
    Path("exp").mkdir()
    live.close()
    assert finished_numbers("exp/run.h5") == list(range(5))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("rows", [5, 30], ids=["closes", "grows"])
def test_a_replaced_file_goes_beside_the_other(rows):
    live = start()
    other_run("other.h5")
    shutil.copy("other.h5", "exp/run.recovered.h5")
    Path("other.h5").replace("exp/run.h5")
    with pytest.warns(UserWarning, match="run.recovered-2.h5"):
        put(live, range(5, rows)).close()
    assert finished_numbers(live.path) == list(range(rows))
    assert [len(finished_numbers(f"exp/{name}")) for name in names_in(Path("exp"))] == [40, rows, 40]


def fail_to_close(live, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(replaycli.OutputError, match="no space"):
        patch.setattr(buffer, "write_finished", fail)
        live.close()


def test_after_a_failed_close_the_buffer_carries_on(monkeypatch):
    live = start()
    fail_to_close(live, monkeypatch)
    put(live, [5])
    fail_to_close(live, monkeypatch)
    live.close()
    assert (finished_numbers("exp/run.h5"), names_in(Path("exp"))) == (list(range(6)), ["run.h5"])


def test_a_second_close_leaves_a_later_writer_s_rows(monkeypatch):
    live = start()
    fail_to_close(live, monkeypatch)
    with replaycli.open("exp/run.h5", "a") as later:
        put(later, range(5, 30))
        with pytest.raises(replaycli.ReplayError, match="another writer"):
            live.close()
    assert finished_numbers("exp/run.h5") == list(range(30))


@finds_open_files
def test_where_open_files_cannot_be_renamed(monkeypatch):
    """As on Windows."""
    rename = Path.replace

    def replace(source, target):
        held = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        if any(str(path) in held or f"{path}\n" in Path("/proc/self/maps").read_text() for path in (source, target)):
            raise PermissionError(13, "in use")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    live = start()
    sampler = replaycli.PrioritizedSampler(live, window=replaycli.Steps(2))
    sampler.update(sampler.sample(2)["indices"], 3)
    put(live, range(5, 30))
    follower = copy_of(live)
    with pytest.raises(replaycli.OutputError):
        live.close()
    del follower
    put(live, [30]).close()
    assert (sampler.num_windows, numbers_in(live)) == (24, list(range(31)))
    live = put(replaycli.open("exp/run.h5", "a", capacity=40, evict="episodes"), [31])
    live.add(**row(32), infos={"score": 1.5})
    del live
    replaycli.open("exp/run.h5", "a", capacity=50).close()
    assert finished_numbers("exp/run.h5") == list(range(33))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("closes_again", [False, True])
@pytest.mark.parametrize("who", ["pickled", "closed", "killed"])
def test_samplers_follow_a_writer_that_resumes(who, closes_again):
    live = start(capacity=10)
    sampler = replaycli.PrioritizedSampler(live if who == "closed" else copy_of(live), replace=False, allow_short=True)
    if who != "killed":
        live.close()
    del live
    assert sorted(numbers_in(sampler.sample(99))) == list(range(5))
    live = put(replaycli.open("exp/run.h5", "a", capacity=12), range(5, 30))
    if closes_again:
        live.close()
    batch = sampler.sample(99)
    assert sorted(numbers_in(batch)) == sorted(batch["indices"]) == list(range(18, 30))
    live.close()
    with replaycli.open("exp/run.h5", "a") as live:
        assert max(numbers_in(put(live, [30]))) == max(numbers_in(sampler.sample(99))) == 30


def test_a_forked_follower_follows_a_writer_that_resumes():
    context, live = multiprocessing.get_context("fork"), start()
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(theirs.recv() and numbers_in(live)))
    child.start()
    live.close()
    with replaycli.open("exp/run.h5", "a") as again:
        put(again, range(5, 30))
        ours.send(True)
        child.join()
    assert (child.exitcode, ours.poll() and ours.recv()) == (0, list(range(30)))


def test_a_follower_never_goes_over_to_another_buffer():
    live = start()
    follower, late = copy_of(live), copy_of(live)
    put(live, range(5, 30))
    assert len(follower) == 30
    live.close()
    other_run()
    assert numbers_in(follower) == numbers_in(live) == list(range(30))
    with pytest.raises(replaycli.InputError, match="no longer there"):
        len(late)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("pickled_after_close", [False, True])
@pytest.mark.parametrize("other_is_live", [False, True])
def test_a_pickle_refuses_another_buffer_at_its_path(pickled_after_close, other_is_live):
    live = start()
    if pickled_after_close:
        live.close()
    checkpoint = pickle.dumps(({"weights": 1}, live, replaycli.UniformSampler(live)))
    live.close()
    put(replaycli.open("exp/run.h5", "a"), [5]).close()
    shutil.move("exp/run.h5", "kept.h5")
    # The same first rows, as with the same seed.
    other = start(rows=9)
    if not other_is_live:
        other.close()
    agent, loaded, sampler = pickle.loads(checkpoint)
    assert agent == {"weights": 1}
    for use in (lambda: len(loaded), lambda: loaded[0], lambda: sampler.sample(1), lambda: copy_of(sampler).ready):
        with pytest.raises(replaycli.InputError, match="not the live buffer that was pickled"):
            use()
    other.close()
    shutil.move("kept.h5", "exp/run.h5")
    assert numbers_in(pickle.loads(checkpoint)[1]) == list(range(6))


@pytest.mark.parametrize("closed", [False, True])
def test_a_pickle_accepts_a_copy_of_its_file_from_before(closed):
    live = start()
    if closed:
        live.close()
    shutil.copy("exp/run.h5", "copy.h5")
    with replaycli.open("exp/run.h5", "a") if closed else live as live:
        checkpoint = pickle.dumps(put(live, [5]))
    shutil.move("copy.h5", "exp/run.h5")
    assert numbers_in(pickle.loads(checkpoint)) == list(range(5))


def test_runs_from_one_warm_up_file_are_told_apart():
    with start("warm.h5") as live:
        copy_of(live)
    for name, numbers in (("a.h5", [5, 6]), ("b.h5", [50, 60, 70])):
        with put(replaycli.open(shutil.copy("warm.h5", name), "a"), numbers) as live:
            checkpoint = pickle.dumps(live)
    shutil.move("a.h5", "b.h5")
    with pytest.raises(replaycli.InputError, match="not the live buffer that was pickled"):
        len(pickle.loads(checkpoint))


def test_a_forked_follower_never_goes_over_to_another_buffer():
    context, live = multiprocessing.get_context("fork"), start()
    ours, theirs = context.Pipe()

    def follow():
        theirs.recv()
        with pytest.raises(replaycli.InputError, match="no longer there"):
            len(live)

    (child := context.Process(target=follow)).start()
    put(live, range(5, 30)).close()
    other_run()
    ours.send(True)
    child.join()
    assert child.exitcode == 0


def test_a_pickled_snapshot_refuses_other_rows_in_the_same_inode():
    start()
    checkpoint = pickle.dumps(replaycli.open("exp/run.h5"))
    put(replaycli.create("other.h5"), range(100, 105))
    Path("exp/run.h5").write_bytes(Path("other.h5").read_bytes())
    with pytest.raises(replaycli.InputError, match="has changed"):
        pickle.loads(checkpoint)[:]


def test_a_run_that_forks_but_pickles_nothing_gives_the_same_bytes_again():
    for name in ("a.h5", "b.h5"):
        with start(name, rows=30):
            buffer._before_fork()
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()


def test_a_file_of_the_user_s_with_the_lock_s_name_stays(tmp_path):
    (notes := tmp_path / ".run.h5.lock").write_text("mine")
    replaycli.create(tmp_path / "run.h5", 10).close()
    assert notes.read_text() == "mine"
