"""--scheduler on a real `dask scheduler` with two workers, and --jobs. Everything listens on 127.0.0.1 only."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from distributed import Client

import replaycli
from replaycli.parallel import cluster as cluster_module
from replaycli.parallel.tasks import Task
from replaycli.parallel.workers import run_tasks, workers
from tests.homemade import as_rows, rollout
from tests.support import make_rows, run, write_rows

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    """The processes run in a folder of their own, where a relative path finds nothing."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self):
        file = self.folder / "scheduler.json"
        self._run("scheduler", "--port", "0", "--scheduler-file", file)
        self.workers = [self.start_worker() for _ in range(2)]
        self.client = Client(scheduler_file=str(file), set_as_default=False)
        self.address = self.client.scheduler.address

    def start_worker(self):
        return self._run("worker", "--scheduler-file", self.folder / "scheduler.json", "--nthreads", "1", "--no-nanny")

    def kill_a_worker(self):
        victim = self.workers.pop(0)
        os.kill(victim.pid, signal.SIGKILL)
        victim.wait()

    def _run(self, *arguments):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        with cluster.client:
            yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()


@pytest.fixture
def cluster(started):
    started.workers = [worker for worker in started.workers if worker.poll() is None]
    started.workers += [started.start_worker() for _ in range(2 - len(started.workers))]
    started.client.wait_for_workers(2, timeout=60)
    return started


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("shards", make_rows([7, 40, 1, 2, 25, 90, 5] * 2), shard_size=50)


def write_pickles(count, rows=80):
    Path("runs").mkdir()
    paths = [Path(f"runs/{number}.pkl") for number in range(count)]
    for seed, path in enumerate(paths):
        path.write_bytes(pickle.dumps(as_rows(rollout("walk", rows, seed=seed))))
    return paths


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def with_a_worker_killed(cluster, work, is_midway):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while not is_midway():
            assert not running.done(), running.result()
            time.sleep(0.001)
        cluster.kill_a_worker()
        assert not running.done()
        return running.result()


@pytest.mark.parametrize(
    "command",
    [
        ["noise", "--std", 1, "--linked", "--rate", 0.5, "--relative", "--seed", 1],
        ["subsample", "--size", 2, "--per-partition", "--seed", 1],
        ["filter", "--top", 0.5, "--where", "rewards > 0"],
        ["set", "x = sqrt(obs[0])", "--compression", "gzip"],
    ],
    ids=lambda command: command[0],
)
def test_edits_give_the_same_bytes(cluster, command):
    name, *flags = command
    alone = run(name, "shards", *flags, "-o", "alone/")
    shared = run(name, "shards", *flags, "-o", "shared/", "--scheduler", cluster.address)
    assert (alone.exit_code, shared.exit_code) == (0, 0)
    sharing = "note: sharing the work among 2 workers\n"
    assert sharing in shared.stderr
    assert shared.stderr.replace(sharing, "").replace("shared", "alone") == alone.stderr
    assert files_in("shared") == files_in("alone")


@pytest.mark.parametrize(
    "command",
    [["inspect", "--json"], ["validate", "--json"], ["heatmap", "--pca", "--value", "rewards", "--csv", "-"]],
    ids=lambda command: command[0],
)
def test_looking_gives_the_same_digits(cluster, command):
    alone, shared = run(*command, "shards"), run(*command, "shards", "--scheduler", cluster.address)
    assert "among 2 workers" in shared.stderr
    assert shared.exit_code == 0
    if "--json" in command:
        assert json.loads(shared.stdout) == (json.loads(alone.stdout))
    else:
        assert shared.stdout == alone.stdout


def test_limits_and_strictness_reach_the_workers(cluster):
    there = ["--scheduler", cluster.address]
    long_rule = "rewards" + " " * 4000 + "> 0"
    result = run("filter", "shards", "--where", long_rule, "--limit", "expression_length=5000", "-o", "long/", *there)
    assert result.exit_code == 0, result.stderr
    paths = write_pickles(2)
    rows = pickle.loads(paths[0].read_bytes())
    paths[0].write_bytes(pickle.dumps([(*row, b"\xff\x00") for row in rows]))
    assert "warning: runs/0.pkl" in run("convert", *paths, "-o", "lax/", *there).stderr
    assert run("convert", *paths, "-o", "strict/", "--strict", *there).exit_code == 1
    assert list(files_in("strict")) == ["1.h5"]


def test_converting_outlasts_a_bad_file_and_a_killed_worker(cluster):
    paths = write_pickles(16, rows=500)
    whole = paths[3].read_bytes()
    paths[3].write_bytes(whole[:500])
    command = [sys.executable, "-m", "replaycli", "convert", *paths, "-o", "out/", "--scheduler", cluster.address]
    result = with_a_worker_killed(
        cluster,
        partial(subprocess.run, command, capture_output=True, text=True, timeout=60),
        lambda: 2 <= len(list(Path("out").glob("*.h5"))) < 12,
    )
    assert result.returncode == 1 and "error: runs/3.pkl: the pickle is truncated" in result.stderr
    assert "1 of 16 inputs" in result.stderr and "distributed" not in result.stderr
    paths[3].write_bytes(whole)
    rerun = run(*command[3:])
    assert (rerun.exit_code, rerun.stderr.count("kept "), rerun.stderr.count("wrote out/3.h5")) == (0, 15, 1)
    replaycli.convert_many(paths, "alone")
    assert files_in("out") == files_in("alone")


def test_an_edit_outlasts_a_killed_worker(cluster):
    write_rows("many", make_rows([500] * 40), shard_size=1)
    noise = partial(replaycli.noise, "many", std=1, seed=0, compression="gzip")
    with_a_worker_killed(
        cluster,
        partial(noise, "out/", scheduler=cluster.address),
        lambda: 4 <= len(list(Path().glob(".*/out/*.h5"))) < 30,
    )
    noise("alone/")
    assert files_in("out") == files_in("alone")
    assert sorted(path.name for path in Path().iterdir()) == ["alone", "many", "out", "shards"]


def die(reporter):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_task_that_kills_its_workers_is_named_and_the_rest_finish(monkeypatch):
    monkeypatch.setitem(cluster_module.LOCAL_SETTINGS, "distributed.scheduler.allowed-failures", 0)
    reporter, tasks = replaycli.Reporter(), [Task(Path("deadly"), die), Task(Path("fine"), bool)]
    with workers(2, None, reporter):
        results = list(run_tasks(tasks, 2, reporter, "working", 2, failed=lambda number, error: str(error)))
    assert results == ["deadly: every worker that took it died, perhaps for lack of memory", True]


def test_jobs_gives_the_same_result_in_silence():
    command = [sys.executable, "-m", "replaycli", "inspect", "shards", "--json", "--jobs", "2", "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert (json.loads(result.stdout), result.stderr) == ((replaycli.inspect("shards")), "")


def test_one_file_starts_no_cluster():
    assert "--jobs had nothing to share out" in run("inspect", "shards/shard-00000.h5", "--jobs", 2).stderr


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run("inspect", "shards", "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 1 and "can't reach a Dask scheduler at tcp://127.0.0.1" in result.stderr
