"""Today's pickles name only public classes. tests/release loads the old ones."""

import importlib
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest

import replaycli
from replaycli import old_pickles
from tests.support import assert_same_rows, make_rows, write_rows

SAMPLERS = [
    lambda buffer: replaycli.UniformSampler(buffer, where="rewards > -1", window=replaycli.Steps(2), seed=0),
    lambda buffer: replaycli.PrioritizedSampler(buffer, window=replaycli.NStep(2), seed=0),
    lambda buffer: replaycli.PartitionedSampler(buffer, window=replaycli.FrameStack(2), seed=0),
    lambda buffer: replaycli.PartitionedSampler(buffer, alpha=0.5, window=replaycli.Episodes(1), seed=0),
]


@pytest.fixture(params=["file", "shards", "live", "snapshot"])
def buffer(request, tmp_path):
    path = tmp_path / "a.h5"
    if request.param in ("file", "shards"):
        with replaycli.open(
            write_rows(path, make_rows(), shard_size=10 if request.param == "shards" else None)
        ) as file:
            yield file
        return
    with replaycli.create(path) as live:
        live.extend(**make_rows())
        yield live if request.param == "live" else replaycli.open(path)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("make", SAMPLERS)
def test_a_pickle_names_only_public_classes_and_draws_on(buffer, make):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    sampler, named = make(buffer), set()
    batch, sampler.index = sampler.sample(8), 5
    if "weights" in batch and sampler.alpha is not None:
        sampler.update(batch["indices"], np.arange(8.0))
    assert buffer.metadata.history and len(buffer.episode(0)["rewards"])
    copy = Unpickler(io.BytesIO(pickle.dumps(sampler))).load()
    ours = {(module, name) for module, name in named if module.startswith("replaycli")}
    assert (len(ours) >= 3, copy.index) == (True, 5)
    assert all(module == "replaycli" and name in replaycli.__all__ for module, name in ours), ours
    assert_same_rows(copy.sample(8), sampler.sample(8))


@pytest.mark.parametrize("make", SAMPLERS)
def test_a_checkpoint_gives_its_state_after_the_file_is_gone(make, tmp_path):
    with replaycli.open(write_rows(tmp_path / "a.h5", make_rows())) as buffer:
        sampler = make(buffer)
        checkpoint, state = pickle.dumps(sampler), sampler.state_dict()
    buffer.path.unlink()
    copy = pickle.loads(checkpoint)
    np.testing.assert_equal(copy.state_dict(), state)
    with pytest.raises(replaycli.InputError):
        copy.sample(2)


def test_the_names_that_old_pickles_need_are_there_and_no_module_takes_an_old_name():
    for module, names in old_pickles.KEPT.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names), module
    assert all(importlib.import_module(module).Anything is old_pickles.Record for module in old_pickles.GONE)


def test_an_old_name_loads_in_a_process_that_has_imported_nothing():
    code = "import pickle; print(pickle.loads(b'creplaycli.store.shards\\nShardedBuffer\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "ShardedBuffer"
