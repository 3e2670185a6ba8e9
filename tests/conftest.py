"""Keeps the default run quick. `pytest -m campaign` runs the rest, and `pytest -m ''` everything."""

import gc
import os
from collections import defaultdict

import pytest

from replaycli.cli.app import ALLOCATIONS_BETWEEN_COLLECTIONS

# Each core has a worker already.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Without bytecode, each process that a test starts would spend a second compiling the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sweep(n)`, all but n evenly spread cases become campaigns."""
    sweeps = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sweep"):
            sweeps[item.function, marker.args[0]].append(item)
    for (_, quick), cases in sweeps.items():
        # The golden ratio does not fall into step with a parameter's values, as a stride would.
        chosen = sorted(range(len(cases)), key=lambda number: number * 0.6180339887 % 1)[:quick]
        for number in set(range(len(cases))) - set(chosen):
            cases[number].add_marker(pytest.mark.campaign)


@pytest.fixture(autouse=True, scope="session")
def no_index_in_the_users_cache(tmp_path_factory):
    os.environ["REPLAYCLI_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and the processes that tests start still sync."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
