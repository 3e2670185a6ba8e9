"""A source that changes while it is read never gives made-up or mixed rows."""

import json
import os
import pickle

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.sources.files import formats
from tests.homemade import NAMES, columns_of, rollout

# Long enough for an HDF5 file's arrays to stay on disk.
COLUMNS = columns_of(rollout("walk", 300) * 20)


class BeforeCopy(replaycli.Reporter):
    """Acts once the source is understood, before its rows are copied."""

    def __init__(self, act):
        super().__init__()
        self.act = act

    def mapping(self, layout, assignments):
        self.act()


def stored(folder, kind):
    """The source, and the file in it that holds the observations."""
    source = folder / "source"
    if kind == "hdf5":
        with h5py.File(source, "w") as file:
            file.update(COLUMNS)
    elif kind == "npz":
        with source.open("wb") as file:
            np.savez(file, **COLUMNS)
    elif kind == "pickle":
        source.write_bytes(pickle.dumps(COLUMNS))
    elif kind == "json":
        rows = (
            dict(zip(NAMES, row, strict=True))
            for row in zip(*(v[:300].tolist() for v in COLUMNS.values()), strict=True)
        )
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        source.mkdir()
        for name, values in COLUMNS.items():
            np.save(source / name, values) if kind == "npy" else values.tofile(source / f"{name}.memmap")
        if kind == "memmap":
            meta = {name: {"shape": values.shape, "dtype": str(values.dtype)} for name, values in COLUMNS.items()}
            (source / "meta.json").write_text(json.dumps(meta))
    path = source / f"observations.{kind}" if source.is_dir() else source
    os.utime(path, (1e9, 1e9))
    return source, path


def shorten(path):
    os.truncate(path, path.stat().st_size // 3)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"1" * 64)


def lengthen(path):
    path.write_bytes(b"1" * (2 * path.stat().st_size))


def swap(path):
    (other := path.with_name("other")).write_bytes(bytes(path.stat().st_size))
    other.replace(path)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("change", [shorten, overwrite, lengthen])
@pytest.mark.parametrize("kind", ["hdf5", "npy", "memmap"])
def test_arrays_on_disk_must_not_change(tmp_path, kind, change):
    source, path = stored(tmp_path, kind)
    with pytest.raises(replaycli.InputError, match="changed while it was read"):
        replaycli.convert(source, tmp_path / "out.h5", reporter=BeforeCopy(lambda: change(path)))
    assert list(tmp_path.iterdir()) == [source]


def test_an_npy_file_that_is_replaced(tmp_path):
    source, path = stored(tmp_path, "npy")
    with pytest.raises(replaycli.InputError, match="changed while it was read"):
        replaycli.convert(source, tmp_path / "out", shard_size=2000, reporter=BeforeCopy(lambda: swap(path)))
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(("kind", "change"), [("hdf5", swap), ("pickle", shorten), ("npz", overwrite)])
def test_a_change_that_can_no_longer_reach_the_rows_is_harmless(tmp_path, kind, change):
    source, path = stored(tmp_path, kind)
    replaycli.convert(source, tmp_path / "out.h5", reporter=BeforeCopy(lambda: change(path)))
    with replaycli.open(tmp_path / "out.h5") as buffer:
        np.testing.assert_array_equal(buffer[:]["observations"], COLUMNS["observations"])


def while_loading(monkeypatch, act):
    def after_acting(load):
        return lambda file: (load(file), act())[0]

    monkeypatch.setattr(formats, "FORMATS", [one._replace(load=after_acting(one.load)) for one in formats.FORMATS])


@pytest.mark.parametrize("change", [shorten, overwrite, lengthen])
@pytest.mark.parametrize("kind", ["json", "pickle", "npz"])
def test_a_file_that_changes_while_it_is_loaded(tmp_path, monkeypatch, kind, change):
    source, path = stored(tmp_path, kind)
    while_loading(monkeypatch, lambda: change(path))
    with pytest.raises(replaycli.InputError, match="changed while it was read"):
        replaycli.convert(source, dry_run=True)


def test_a_log_that_grows_is_read_with_a_warning(tmp_path, monkeypatch):
    source, path = stored(tmp_path, "json")
    while_loading(monkeypatch, lambda: path.write_bytes(path.read_bytes() * 2))
    conversion = replaycli.convert(source, dry_run=True)
    assert conversion.rows == 300
    assert any("grew while it was read" in warning for warning in conversion.warnings)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("change", [shorten, overwrite])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_one_of_our_own_files(tmp_path, compression, change):
    path = replaycli.convert(stored(tmp_path, "npz")[0], tmp_path / "ours.h5", compression=compression).written.path
    os.utime(path, (1e9, 1e9))
    reporter = BeforeCopy(lambda: change(path))
    reporter.strict = True
    with pytest.raises(replaycli.ReplayError, match=r"changed while it was read|damaged|checksum does not match"):
        replaycli.convert(path, tmp_path / "out.h5", reporter=reporter)
    assert not (tmp_path / "out.h5").exists()


def test_touching_an_open_file_of_ours_changes_nothing(tmp_path):
    path = replaycli.convert(stored(tmp_path, "npz")[0], tmp_path / "ours.h5").written.path
    with replaycli.open(path) as buffer:
        before = buffer.read()["rewards"]
        os.utime(path, (1e9, 1e9))
        assert (buffer.read()["rewards"] == before).all()
