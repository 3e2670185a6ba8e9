"""Unpacks what a release stored, and observes buffers and samplers as tests/data/freeze_release.py did.

The frozen values answer the calls made here, so those calls must not change. A later release can add others.
"""

import hashlib
import io
import json
import lzma
import pickle
import tarfile
from functools import cache
from pathlib import Path

import numpy as np

import replaycli
from tests.support import DATA

MOST_LISTED_VALUES = 1000


class Release:
    """A folder of tests/data: `stored.tar.xz` has files and pickles, and `expected.json.xz` what they gave."""

    def __init__(self, folder):
        self.folder = folder
        self.expected = json.loads(lzma.decompress((folder / "expected.json.xz").read_bytes()))
        with tarfile.open(folder / "stored.tar.xz") as archive:
            self._members = {member.name: archive.extractfile(member).read() for member in archive}

    def surface(self, name):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def unpack(self, source, folder):
        """Write out a file, a folder of shards or a list of files, and give what `replaycli.open` takes for it."""
        if isinstance(source, list):
            return [self.unpack(name, folder) for name in source]
        for name, contents in self._members.items():
            if name == source or name.startswith(f"{source}/"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(contents)
        return folder / source

    def unpickle(self, name, folder):
        """Load a pickle as if it had been made beside the files that are now in `folder`."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, placeholder):
                kind, file = placeholder
                return machine_facts(folder / file)[kind] if kind != "name" else Path(file)

        return Unpickler(io.BytesIO(self._members[name])).load()


@cache
def releases():
    """The first is named, so that losing it fails the tests and does not skip them."""
    return [Release(folder) for folder in sorted({DATA / "release_1", *DATA.glob("release_*")})]


def cases(kind):
    """The release and name of each frozen case of a kind, as the arguments of `pytest.mark.parametrize`."""
    found = [(release, name) for release in releases() for name in release.expected[kind]]
    ids = [f"{release.folder.name}-{name}" for release, name in found]
    return {"argnames": ("release", "name"), "argvalues": found, "ids": ids}


def machine_facts(path):
    """What a pickle knows of a file that is true on one machine only. Frozen pickles have placeholders for these."""
    status = path.stat()
    return {"path": path, "stamp": (status.st_size, status.st_mtime_ns), "inode": (status.st_dev, status.st_ino)}


def make_sampler(buffer, recipe, **changes):
    """From a class's name, its options, and a window's name and options."""
    window = recipe["window"] and getattr(replaycli, recipe["window"][0])(**recipe["window"][1])
    return getattr(replaycli, recipe["sampler"])(buffer, window=window, **recipe["options"] | changes)


def observe_buffer(buffer):
    """Its rows, read in each way, and what it says about them."""
    seen = {"fields": list(buffer.fields), "rows": len(buffer), "live": isinstance(buffer, replaycli.LiveBuffer)}
    if len(buffer):
        seen |= _labelled("all", buffer[:]) | _labelled("scattered", buffer[[-1, 0, 2, 2]])
        seen |= _labelled("last episode", buffer.episode(-1))
        seen |= {name: getattr(buffer, name) for name in ("checksum", "compression", "violations", "partition_rows")}
    if seen["live"]:
        seen |= {"capacity": buffer.capacity} | _labelled("live", {"serials": buffer.serials})
    return seen | {"shards": [path.name for path in buffer.shards], "partition rule": buffer.partition_rule}


def observe_file(buffer):
    """As `observe_buffer`, with the metadata. `live` is left out of that: `observe_resuming` shows what it does."""
    metadata, shards = buffer.metadata, [path.name for path in buffer.shards]
    # The step that joins a list of files is not stored: it is made on opening, and names today's release.
    history = [
        step for step in metadata.history if len(shards) < 2 or [one["name"] for one in step["inputs"]] != shards
    ]
    seen = {"history": history, "checksums": dict(metadata.checksums), "attributes": metadata.attributes}
    values = {name: value for name, value in metadata.values.items() if name != "live"}
    return observe_buffer(buffer) | seen | _labelled("values", values)


def observe_resuming(path, rows):
    """Append enough rows for the remembered capacities and rules to show, and close the file."""
    with replaycli.open(path, "a") as live:
        seen = {"opened": observe_buffer(live)}
        live.extend(**{name: np.array(values["values"], values["dtype"]) for name, values in rows.items()})
        seen["extended"] = observe_buffer(live)
    with replaycli.open(path) as closed:
        seen["closed"] = observe_buffer(closed)
    return {f"{stage}: {label}": value for stage, values in seen.items() for label, value in values.items()}


def observe_sampler(sampler):
    """Its settings, an epoch where it has them, its next batches, and one more after an update of priorities."""
    names = ("seed", "ready", "num_windows", "alpha", "beta", "fraction")
    seen = {"class": type(sampler).__name__} | {name: getattr(sampler, name, None) for name in names}
    if seen["alpha"] is not None:
        seen |= _labelled("at first", {"priorities": sampler.priorities})
    try:
        if hasattr(sampler, "epoch"):
            seen |= _labelled("epoch", {"indices": np.concatenate([batch["indices"] for batch in sampler.epoch(500)])})
        for size in (4, 7):
            batch = sampler.sample(size)
            seen |= _labelled(f"batch of {size}", batch)
        if seen["alpha"] is not None:
            sampler.update(batch["indices"], batch["indices"] % 5)
            # Only a live file's writer changes its `priorities` field, so a copy's batch differs there.
            batch = sampler.sample(7)
            seen |= _labelled("updated", {name: batch[name] for name in ("indices", "weights")})
            seen |= _labelled("at last", {"priorities": sampler.priorities})
    except replaycli.SamplingError:
        seen["refused"] = True
    return seen


def observe_dataset(dataset):
    """The batches of its next two passes."""
    seen = {"seed": dataset.seed, "batches": len(dataset)}
    for epoch in range(2):
        for number, batch in enumerate(dataset):
            seen |= _labelled(f"pass {epoch}, batch {number}", {name: rows.numpy() for name, rows in batch.items()})
    return seen


def plain(values):
    """An array as JSON holds it. A long one has a digest for its values."""
    values = np.asarray(values)
    described = {"dtype": "str" if values.dtype.kind == "U" else values.dtype.name, "shape": list(values.shape)}
    if values.size > MOST_LISTED_VALUES:
        return described | {"sha256": hashlib.sha256(json.dumps(values.tolist()).encode()).hexdigest()}
    return described | {"values": values.tolist()}


def _labelled(label, block):
    return {f"{label}: {name}": plain(values) for name, values in block.items()}


def assert_as_frozen(seen, frozen):
    """Exactly, but for `weights`: they are powers, whose last bit depends on the machine."""
    assert sorted(seen) == sorted(frozen)
    for label, expected in frozen.items():
        found = seen[label]
        if label.endswith(": weights"):
            np.testing.assert_allclose(found["values"], expected["values"], rtol=1e-12, err_msg=label)
            found = found | {"values": expected["values"]}
        assert found == expected, label
