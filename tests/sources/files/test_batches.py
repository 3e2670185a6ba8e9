from contextlib import ExitStack

import numpy as np

from replaycli.sources.columns import annotate
from replaycli.sources.files import spool
from replaycli.sources.files.batches import Batches
from replaycli.sources.files.change_detection import FileWatcher


def test_absent_integers_among_floats_are_nan_on_disk_too(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    with ExitStack() as open_files:
        batches = Batches(spool.Spool(open_files, FileWatcher()))
        batches.add({"x": annotate(np.array([1, 0]), np.array([False, True]))}, 2)
        batches.add({}, 1)
        batches.add({"x": np.array([0.5, 1.5, 2.5])[::2]}, 2)
        np.testing.assert_array_equal(batches.frame()["x"][:], [1, np.nan, np.nan, 0.5, 2.5])
