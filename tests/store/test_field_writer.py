"""A field can be written while another thread uses HDF5, as the reading thread of every edit does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np

from replaycli.schema import Field
from replaycli.store.writer import FieldWriter


def test_writing_beside_a_reading_thread(tmp_path):
    rows, done = np.arange(2_000_000), threading.Event()
    with h5py.File(tmp_path / "in.h5", "w") as source, h5py.File(tmp_path / "out.h5", "w") as file:
        stored = source.create_dataset("x", data=rows[:4096], chunks=(16,))

        def read():
            while not done.is_set():
                np.testing.assert_array_equal(stored[:], rows[:4096])

        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(read)
            try:
                writer = FieldWriter(file, "x", Field.of(rows), len(rows), "none")
                writer.append(rows)
                writer.finish()
            finally:
                done.set()
        reading.result()
        np.testing.assert_array_equal(file["x"][:], rows)
