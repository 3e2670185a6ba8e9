"""Objects load as inert records, no code runs, and each failure says what is wrong."""

import argparse
import collections
import gc
import io
import os
import pickle
import random
import sys
from contextlib import suppress

import numpy as np
import pytest

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.loader import gc_paused, load_pickle, load_torch
from replaycli.sources.pickles.stand_ins import Instance
from tests.support import DATA

FOLDER = DATA / "pickles"
PROTOCOLS = range(6)
Step = collections.namedtuple("Step", "state action")


class Rows(list):
    class Nested:
        pass


class Table(dict):
    pass


class Slotted:
    __slots__ = ("__dict__", "size")


class WithKeywords:
    def __getnewargs_ex__(self):
        return (1,), {"cls": 2}


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def load(data):
    return load_pickle(io.BytesIO(data))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_values(protocol):
    values = [None, True, 2**70, 0.5, "€", b"", b"\xff", bytearray(b"a"), (1, [2]), {1}, frozenset([2])]
    values += [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5)]
    loaded = load(pickle.dumps(values, protocol))
    assert loaded == values
    assert loaded[-1].maxlen == 5 and list(loaded[-3]) == ["b", "a"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_objects_become_instances(protocol):
    rows = Rows([1, 2])
    rows.cursor = 1
    values = [Step(1, [2]), rows, Table(a=1), argparse.Namespace(size=3), Rows.Nested()]
    step, rows, table, namespace, nested = loaded = load(pickle.dumps(values, protocol))
    assert all(isinstance(value, Instance) for value in loaded) and len(set(loaded)) == 5
    assert step.kind.endswith(".Step") and step.args == (1, [2])
    assert (step.attributes, step.items, step.entries, step.state) == ({}, [], {}, None)
    assert rows.items == [1, 2] and rows.attributes == {"cursor": 1}
    assert table.entries == {"a": 1}
    assert namespace.kind == "argparse.Namespace" and namespace.attributes == namespace.state == {"size": 3}
    assert nested.kind.endswith(".Rows.Nested")


def test_slots_and_keywords_are_attributes():
    slotted = Slotted()
    slotted.size, slotted.other = 1, 2
    slotted, made = load(pickle.dumps([slotted, WithKeywords()], 4))
    assert slotted.attributes == {"size": 1, "other": 2}
    assert made.args == (1,) and made.attributes == {"cls": 2}


def test_instances_can_be_called():
    assert load(b"cbuiltins\ngetattr\n(cgym\nmake\n)RVstep\ntR(I7\ntR.").args == (7,)


def test_python2_objects_one_pickle_after_another():
    with (FOLDER / "python2_objects.pkl").open("rb") as stream:
        for _protocol in range(3):
            old, new, rows, step, queue, *plain = load_pickle(stream)
            assert (old.kind, old.attributes, new.attributes) == ("__main__.Old", {"size": 3}, {"size": 4})
            assert (rows.items, step.args, list(queue), queue.maxlen) == ([1, 2], (1, 2), [1, 2], 5)
            assert plain == [{"b": 1, "a": 2}, "\xe9\x00", "€", {1}, b"\xff"]
        assert stream.read() == b""


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_code_is_not_run(tmp_path, protocol):
    marker = tmp_path / "marker"
    for call in Call(os.mkdir, str(marker)), Call(exec, f"import os; os.mkdir({str(marker)!r})"):
        data = pickle.dumps(call, protocol)
        assert isinstance(load(data), Instance)
        assert not marker.exists()
        pickle.loads(data)  # the same bytes do make it when loaded the usual way
        marker.rmdir()


def test_code_in_a_storage_is_not_run(tmp_path):
    marker = tmp_path / "marker"
    header = (0x1950A86A20F9469CFC6C, 1001, {})
    blob = b"".join(pickle.dumps(part, 2) for part in (*header, Call(os.mkdir, str(marker)), []))
    nested = b"ctorch.storage\n_load_from_bytes\n" + pickle.dumps((blob,), 3)[2:-1] + b"R."
    assert load(nested).args == load_torch(io.BytesIO(blob)).args == (str(marker),)
    assert not marker.exists()


def test_modules_are_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_pickle.py").write_text("class Buffer: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(b"cnamed_by_a_pickle\nBuffer\n)R.").kind == "named_by_a_pickle.Buffer"
    assert "named_by_a_pickle" not in sys.modules


@pytest.mark.parametrize("target", [b"collections\ndeque", b"numpy.core.multiarray\n_reconstruct", b"game\nBuffer"])
@pytest.mark.parametrize("state", [{"kind": "x"}, (None, {"__defaults__": ([9], 1)}), (len, (), None, None)])
def test_functions_and_classes_cannot_be_altered(target, state):
    with pytest.raises(InputError, match="state"):
        load(b"\x80\x02c" + target + b"\n" + pickle.dumps(state, 2)[2:-1] + b"b.")
    assert load(b"ccollections\ndeque\n)R.") == collections.deque()
    assert load(b"cgame\nBuffer\n)R.").kind == "game.Buffer"


def test_methods_of_a_dict_cannot_be_shadowed():
    table = collections.OrderedDict(a=1)
    table.keys = 5
    assert list(load(pickle.dumps(table)).keys()) == ["a"]


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(Call(bytearray, 10**12)),
        pickle.dumps(Call(bytes, 10**12)),
        pickle.dumps(Call(collections.deque, Call(range, 10**12))),
        b"c_codecs\nencode\n(Vabc\nVrot13\ntR.",
        b"\x80\x02]r\x00\x00\x00\x02.",
        b"(lp33554432\n.",
        b"\x80\x04]\xff.",
    ],
)
def test_bad_arguments_are_damage(data):
    with pytest.raises(InputError, match="damaged"):
        load(data)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_cut_is_truncation(protocol):
    data = pickle.dumps([(np.arange(3.0), 1.5, "text", Step(1, 2))], protocol)
    for end in range(8, len(data)):
        with pytest.raises(InputError, match="truncated"):
            load(data[:end])


@pytest.mark.parametrize("data", [b"", b"state,action\n1,2\n", b"cost,reward\n1,2\n", b'{"a": 1}', b"\x89PNG\r\n"])
def test_other_files_are_not_pickles(data):
    with pytest.raises(InputError, match="not a pickle"):
        load(data)


def test_collector_is_restored():
    with pytest.raises(InputError):
        load(b"\x80\x04")
    assert gc.isenabled()
    with gc_paused():
        load(b"N.")
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.sweep(3)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["tensors_nested.pkl", "tensors_legacy.pt", "tensors_zip.pt", 0, 2, 5])
def test_random_damage_gives_a_value_or_an_input_error(name):
    data = (FOLDER / name).read_bytes() if isinstance(name, str) else None
    data = data or pickle.dumps({"a": np.zeros(2, [("x", "f4", (2,)), ("y", "O")]), "b": np.ones((2, 2))}, name)
    loader = load_torch if str(name).endswith(".pt") else load_pickle
    generator = random.Random(0)
    refused = 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.randrange(256)
        try:
            loaded = loader(io.BytesIO(damaged))
        except InputError:
            refused += 1
            continue
        for value in loaded.values() if isinstance(loaded, dict) else ():
            if isinstance(value, PickledArray):
                with suppress(InputError):
                    assert value.to_array().shape == value.shape
    assert 0 < refused < 150
