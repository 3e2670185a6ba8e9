"""What pickles and copies of samplers hold. tests/release loads those of past releases."""

import copy
import importlib
import io
import pickle

import numpy as np
import pytest

import replaycli
from replaycli import old_pickles
from tests.support import ROOT, assert_same_rows, make_rows, write_rows


@pytest.fixture
def sampler(tmp_path):
    buffer = replaycli.open(write_rows(tmp_path / "a.h5", make_rows()))
    return replaycli.PartitionedSampler(buffer, alpha=1, window=replaycli.Steps(2), where="rewards < 1", seed=0)


def test_a_pickle_names_no_private_module_of_sampling(sampler):
    modules = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    sampler.sample(4)
    loaded = Unpickler(io.BytesIO(pickle.dumps(sampler))).load()
    assert not [module for module in modules if module.startswith("replaycli.sampling")]
    assert_same_rows(loaded.sample(9), sampler.sample(9))


def test_a_pickle_loads_without_its_file(sampler):
    checkpoint, windows = pickle.dumps(sampler), sampler.num_windows
    sampler.buffer.close()
    sampler.buffer.path.unlink()
    assert pickle.loads(checkpoint).num_windows == windows


def test_a_shallow_copy_has_priorities_of_its_own(sampler):
    other = copy.copy(sampler)
    sampler.update(np.arange(33), 5)
    assert other.priorities.tolist() == [1] * 33


def test_the_names_in_old_pickles_keep_their_meaning():
    for module, names in old_pickles.KEPT.items():
        assert set(names) <= set(vars(importlib.import_module(module))), module
    for module in old_pickles.GONE:
        path = ROOT.joinpath(*module.split("."))
        assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists(), module
