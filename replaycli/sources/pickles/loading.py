"""Loads pickles and torch files, and turns each way that they can fail into an error that says what is wrong."""

from __future__ import annotations

import gc
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import ARRAY_CONSTRUCTORS
from replaycli.sources.pickles.budget import budgeted
from replaycli.sources.pickles.classes import CLASS_CONSTRUCTORS
from replaycli.sources.pickles.containers import CONTAINER_CONSTRUCTORS
from replaycli.sources.pickles.dumps import unpickle_all
from replaycli.sources.pickles.keys import keys_counted
from replaycli.sources.pickles.opcodes import looks_like_pickle
from replaycli.sources.pickles.tensors import TENSOR_CONSTRUCTORS
from replaycli.sources.pickles.torch_files import is_torch_file, read_nested_storage, read_torch
from replaycli.sources.pickles.unpickler import Vocabulary, unpickle

_HEAD_BYTES = 512


def _nested_storage(blob: bytes | str) -> object:
    return read_nested_storage(blob, _VOCABULARY)


_VOCABULARY = Vocabulary(
    {
        **CONTAINER_CONSTRUCTORS,
        **CLASS_CONSTRUCTORS,
        **ARRAY_CONSTRUCTORS,
        **TENSOR_CONSTRUCTORS,
        "torch.storage._load_from_bytes": _nested_storage,
    }
)


def load_pickle(stream: BinaryIO) -> object:
    """The pickle at the position of a seekable stream, which is left just after it. Raises only `InputError`."""
    with _reading_pickles(stream):
        return unpickle(stream, _VOCABULARY)


def load_pickles(stream: BinaryIO) -> list[object]:
    """Every pickle from the position of a seekable stream to its end: at least one. Raises only `InputError`."""
    with _reading_pickles(stream):
        return unpickle_all(stream, _VOCABULARY)


@contextmanager
def _reading_pickles(stream: BinaryIO) -> Iterator[None]:
    with _guarded("pickle"):
        start = stream.tell()
        try:
            yield
        except Exception as error:
            stream.seek(start)
            head = stream.read(_HEAD_BYTES)
            if not head:
                raise InputError("not a pickle: it is empty") from error
            if not looks_like_pickle(head):
                raise InputError(f"not a pickle: it starts with {head[:16]!r}") from error
            raise


def load_torch(stream: BinaryIO) -> object:
    """What `torch.save` wrote to a seekable stream, in either of its formats. Raises only `InputError`."""
    with _guarded("torch file"):
        if not is_torch_file(stream):
            raise InputError("not a torch file")
        return read_torch(stream, _VOCABULARY)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off the garbage collector, which would walk millions of loaded objects again and again, to free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _guarded(subject: str) -> Iterator[None]:
    try:
        with collector_paused(), budgeted(), keys_counted():
            yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"the {subject} declares more data than fits in memory") from error
    except Exception as error:  # the unpickler passes on whatever a bad argument makes a constructor raise
        if isinstance(error, EOFError):
            raise InputError(f"the {subject} is truncated: it ends before its data does") from error
        if isinstance(error, OSError) and error.errno is not None:
            raise InputError(f"the {subject} can't be read: {error.strerror}") from error
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        if isinstance(error, ValueError | zipfile.BadZipFile | zlib.error):
            raise InputError(f"the {subject} is damaged: {detail}") from error
        # No check failed, so this may be a sound file that makes an object in some way of its own.
        raise InputError(f"the {subject} has a step that replaycli can't follow: {detail}") from error
