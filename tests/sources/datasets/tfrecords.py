"""Writes small RLDS datasets, for the cases that the frozen ones of TFDS don't cover."""

import json
import struct

import numpy as np
import pytest

from replaycli import images


def varint(number):
    number, data = number % 2**64, b""
    while number > 127:
        number, data = number >> 7, data + bytes([number & 127 | 128])
    return data + bytes([number])


def member(number, data):
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def feature(values):
    if isinstance(values, list):
        return member(1, b"".join(member(1, one) for one in values))
    if values.dtype.kind == "f":
        return member(2, member(1, values.astype("<f4").tobytes()))
    return member(3, member(1, b"".join(map(varint, values.ravel().astype(int).tolist()))))


def record(episode):
    """A dict of arrays and lists of bytes, as a framed tf.train.Example."""
    value = pytest.importorskip("google_crc32c").value

    def with_checksum(data):
        return data + struct.pack("<I", ((value(data) * (2**32 + 1) >> 15) + 0xA282EAD8) % 2**32)

    entries = (member(1, member(1, key.encode()) + member(2, feature(values))) for key, values in episode.items())
    message = member(1, b"".join(entries))
    return with_checksum(struct.pack("<Q", len(message))) + with_checksum(message)


def tensor(dtype, *shape, kind="tensor", **others):
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **others}}


def write_rlds(folder, episodes, details=None, **declared):
    """Each episode is a dict of its steps' values, and of its `details`. `declared` overrides what those imply."""
    details = details or {}
    steps = {
        key: {"text": {}} if isinstance(values, list) else tensor(values.dtype.name, *values.shape[1:])
        for key, values in episodes[0].items()
        if key not in details
    }
    steps = {key: node for key, node in (steps | declared).items() if node}
    root = {"steps": {"sequence": {"feature": {"featuresDict": {"features": steps}}}}, **details}
    folder.mkdir()
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": root}}))
    episodes = [{key if key in details else f"steps/{key}": one[key] for key in one} for one in episodes]
    (folder / "made-train.tfrecord-00000-of-00001").write_bytes(b"".join(map(record, episodes)))
    return folder


def episode(actions, *, last="is_last", **others):
    """Its observations count from 1, and the flag `last` is set in its last step."""
    steps = np.arange(len(actions))
    flags = {name: (steps == len(steps) - 1) & (name == last) for name in ("is_last", "is_terminal")}
    return {"observation": steps + 1.0, "action": np.array(actions, int), "reward": steps * 0.0, **flags, **others}


def write_jpegs(folder):
    """One episode of three frames, and their files."""
    frames = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    files = [images.encoded(frame, lossy=True)[0] for frame in frames]
    camera = tensor("uint8", 32, 32, 3, kind="image")
    return write_rlds(folder, [episode([1, 1, 0], observation=files)], observation=camera), files
