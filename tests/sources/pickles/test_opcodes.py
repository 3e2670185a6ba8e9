"""Pickles of every protocol are told apart from other files by their first bytes."""

import argparse
import collections
import pickle

import numpy as np
import pytest

from replaycli.sources.pickles.opcodes import looks_like_pickle

VALUES = [None, 1.5, [], {"a": 1}, ["x" * 999], [(np.ones(99), 1)], collections.deque(range(999)), argparse.Namespace()]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_pickles(value, protocol):
    assert looks_like_pickle(pickle.dumps(value, protocol)[:256])


@pytest.mark.parametrize(
    "head",
    [
        *(b"", b"\0" * 64, b"\x80", b"\x80\x09abc", b"\x89PNG\r\n\x1a\n", b"\x89HDF\r\n", b"\x93NUMPY", b"PK\x03\x04"),
        *(b"cost,reward\n1,2\n", b"cost\n1\n2\n", b"0.5,1\n", b"1,2\n", b"N,x\n", b"Value\n1\n", b"[1, 2]", b'{"a":1}'),
        *(b"This is a note.\n", b"(see the manual)\n", b"Some text\n", b"Unknown\n", b"...", b"((((", b"GIF89a" * 9),
    ],
)
def test_other_files(head):
    assert not looks_like_pickle(head)
