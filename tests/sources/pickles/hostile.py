"""Loads hostile and damaged pickles under a cap on memory. It runs as a script, since a failure may be a crash.

`python -m tests.sources.pickles.hostile SEED COUNT` tries COUNT random mutations of the fixtures.
"""

import collections
import faulthandler
import io
import pickle
import pickletools
import random
import resource
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import contents_of
from replaycli.sources.pickles.loader import load_pickles, load_torch
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.torch_files import is_torch_file

DATA = Path(__file__).parents[2] / "data" / "pickles"
CONTAINERS = DATA.parent / "containers"
DEEP = b")" + b"\x85" * 1_000_000
SHARED = b")" + b"2\x86" * 80
DTYPE = b"cnumpy\ndtype\n(Vf4\ntR(K\x03V<\nNNNK\x04tb"
ARRAY = b"cnumpy.core.multiarray\n_reconstruct\n)R"
LONG_LIST = b"(" + b"N" * 100_000 + b"tq\x01"
TORCH = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))


def as_key(key):
    """Every way to have `key` hashed."""
    yield from (b"}" + key + b"Ns", b"}(" + key + b"Nu", b"(" + key + b"Nd", b"\x8f(" + key + b"\x90")
    yield from (b"(" + key + b"\x91", b"cm\nC\n)R" + key + b"Ns", b"cbuiltins\nset\n" + key + b"\x85\x85R")
    yield b"cbuiltins\nfrozenset\n" + key + b"\x85\x85R"
    yield b"ccollections\nOrderedDict\n" + key + b"N\x86\x85\x85R"
    yield ARRAY + b"(K\x01" + key + DTYPE + b"\x89C\x00tb"
    yield ARRAY + b"(K\x01" + key + b"cm\nC\n)R\x89C\x00tb"
    yield b"cnumpy.core.numeric\n_frombuffer\n(C\x00" + DTYPE + key + b"VC\ntR"
    yield b"cnumpy\ndtype\n(Vf4\ntR(K\x03" + key + b"NNNK\x04tb"
    yield b"cnumpy\ndtype\n(VV4\ntR(K\x03V|\nN" + key + b"}K\x04tb"
    storage = b"(Vstorage\nctorch\nFloatStorage\n%sVcpu\nK\x01tQ"
    yield TORCH + storage % key
    yield b"cdill._dill\n_load_type\n" + key + b"\x85R"
    yield b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n)R(Vorder\nVC\nVdtype\n" + DTYPE + b"Vshape\n" + key + b"db"
    yield TORCH + b"N." + key + b"\x85"
    yield TORCH + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage % b"V0\n" + b"K\x00" + key + b")tR"


def refused():
    yield from as_key(DEEP)
    yield from as_key(SHARED)
    yield b"}(" + b"".join(b"L%dL\nN" % (n * sys.hash_info.modulus) for n in range(100_000)) + b"u"
    padding = b"N0" * 100_000
    yield from (padding + b"Nr\xff\xff\xff\x7f", padding + b"Nr\x00\x00\x00\x02", padding + b"Np2000000000\n")
    yield b"Nr\xff\xff\x0f\x00." * 100_000 + b"N"
    yield from (b"\x80\x05\x96" + size.to_bytes(8, "little") for size in (1 << 28, 1 << 32, 1 << 62))
    yield LONG_LIST + b"ccollections\ndeque\nq\x02" + b"h\x02h\x01\x85R" * 10_000
    yield LONG_LIST + b"cm\nC\nq\x02" + b"h\x02h\x01R" * 10_000
    record = b"cnumpy\ndtype\n(VV0\ntR(K\x03V|\nN(Va\nVb\nt(Va\nh\x01K\x00\x86Vb\nh\x01K\x00\x86dK\x04tbq\x01"
    yield DTYPE + b"q\x01" + record * 90
    yield b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n)R(Vdtype\nNdb" * 10_000
    yield from (b"\x82\x01", b"\x97", b"NQ", b"Pname\n", b"NK\x00\x86C\x01?\x86Q")


def deeply_nested():
    """Values that are harmless until they are freed."""
    count = 150_000
    yield from (DEEP, SHARED, b"]" * count + b"a" * (count - 1), b"}N" * count + b"N" + b"s" * count)
    yield b"ccollections\ndeque\nq\x00" + b"h\x00)R" * count + b"a" * (count - 1)
    yield b"cm\nC\nq\x00" + b"h\x00" * count + b"N" + b"\x85R" * count


def load(data):
    stream = io.BytesIO(data)
    return load_torch(stream) if is_torch_file(stream) else load_pickles(stream)


def read_arrays(value):
    waiting, visits = [value], 0
    while waiting and (visits := visits + 1) < 500:
        value = waiting.pop()
        if isinstance(value, PickledArray):
            with suppress(InputError):
                value.to_array()
        elif isinstance(value, Instance):
            waiting += [value.args, value.attributes, value.items, value.entries]
            with suppress(InputError, RecursionError):
                waiting.append(contents_of(value))
        elif isinstance(value, dict | list | tuple | collections.deque):
            waiting += value.values() if isinstance(value, dict) else value


def mutated(generator, fixtures):
    data = bytearray(generator.choice(fixtures))
    for _ in range(generator.choice([1, 1, 2, 4])):
        at, other = generator.randrange(len(data) + 1), generator.choice(fixtures)
        start = generator.randrange(len(other))
        opcode = generator.choice(pickletools.opcodes).code.encode("latin1")
        new = generator.choice([generator.randbytes(1), opcode, b"", other[start : start + generator.randrange(40)]])
        data[at : at + generator.choice([0, 1, 1, len(new)])] = new
    return bytes(data)


def fuzz(seed, count):
    values = {"a": np.zeros(2, [("x", "f4", (2,)), ("y", "O")]), (1, 2): np.ones((2, 2)).T, "c": {np.float32(1), 2}}
    values["d"] = collections.deque([np.ma.array([1.0]), np.array(["text"]), np.zeros(1, "M8[s]")])
    fixtures = [path.read_bytes() for path in sorted(DATA.glob("*.p[kt]*"))]
    fixtures += [path.read_bytes() for path in sorted(CONTAINERS.glob("*.p[kt]*"))]
    fixtures += [pickle.dumps(values, protocol) for protocol in range(6)]
    fixtures += [pickle.dumps(list(np.ones((2500, 17))), protocol) for protocol in (3, 4)]
    generator, loaded = random.Random(seed), 0
    for _ in range(count):
        faulthandler.dump_traceback_later(20, exit=True)
        with suppress(InputError):
            read_arrays(load(mutated(generator, fixtures)))
            loaded += 1
    assert 0 < loaded < count


def attack():
    for number, data in enumerate(refused()):
        faulthandler.dump_traceback_later(20, exit=True)
        try:
            load(b"\x80\x04" * (not data.startswith(TORCH)) + data + b".")
        except InputError:
            continue
        raise AssertionError(f"pickle {number} was loaded")
    for data in deeply_nested():
        load(data + b".")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # for bad escapes in Python 2's strings
    faulthandler.enable()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
    fuzz(*map(int, sys.argv[1:])) if sys.argv[1:] else attack()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000, "MB at most")
