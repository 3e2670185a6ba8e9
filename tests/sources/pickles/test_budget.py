"""Any bytes give a value or an InputError, and each limit can be raised."""

import io
import pickle
import subprocess
import sys

import pytest

import replaycli
from replaycli.errors import InputError
from replaycli.sources.pickles import budget
from replaycli.sources.pickles.loader import load_pickle
from tests.support import ROOT

MB = 1 << 20


def load(value):
    return load_pickle(io.BytesIO(pickle.dumps(value, 4)))


@pytest.mark.campaign
@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped in Linux's way")
@pytest.mark.parametrize("arguments", [[], ["0", "1000"]], ids=["hostile", "mutated"])
def test_no_crash_hang_or_stray_output(arguments):
    command = [sys.executable, "-m", "tests.sources.pickles.hostile", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_ordinary_keys():
    table = {(x, (y, 0.5), frozenset([x])): {2**70 + x} for x in range(-30, 30) for y in range(-30, 30)}
    assert load(table) == table


def test_nesting():
    key = ()
    for _ in range(150):
        key = (key,)
    with pytest.raises(InputError, match="--limit nesting="):
        load({key: 1})
    with replaycli.limits(nesting=200):
        assert load({key: 1}) == {key: 1}


@pytest.mark.campaign
def test_sharing():
    key = tuple(range(20_000))
    tables = [{key: number} for number in range(60)]
    assert load(tables) == tables
    with replaycli.limits(sharing=1), pytest.raises(InputError, match="--limit sharing="):
        load(tables)


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files in which Linux tells of memory."""
    monkeypatch.setattr(budget, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(budget, "_CGROUPS", tmp_path / "groups")

    def write(files):
        for name, text in {"proc/self/statm": "9 0", "proc/meminfo": "MemAvailable: 9000000 kB", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


VERSION_2 = {"proc/self/cgroup": "0::/job/step", "groups/job/memory.max": 500 * MB, "groups/job/step/memory.max": "max"}
VERSION_1 = {"proc/self/cgroup": "4:memory:/outside", "groups/memory/memory.limit_in_bytes": 500 * MB}


@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": "MemAvailable: 9000 kB"},
        VERSION_2 | {"groups/job/memory.current": 490 * MB},
        VERSION_1 | {"groups/memory/memory.usage_in_bytes": 490 * MB},
    ],
)
def test_memory_runs_out(system, files):
    system(files)
    with pytest.raises(InputError, match=r"does not fit in memory.*--limit memory="):
        load([0.5] * 100_000)
    with replaycli.limits(memory=500 * MB):
        assert len(load([0.5] * 100_000)) == 100_000


def test_cached_files_are_free_memory(system):
    system(VERSION_2 | {"groups/job/memory.current": 490 * MB, "groups/job/memory.stat": f"inactive_file {400 * MB}"})
    assert 300 * MB < budget.require_memory() < 410 * MB


def test_memory_that_cannot_be_known(system):
    assert budget.require_memory(1 << 60) is None
    assert len(load([0.5] * 100_000)) == 100_000
