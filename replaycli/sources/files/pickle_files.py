"""Loads pickles and torch files: streamed if they are large, and else whole."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.opened import File
from replaycli.sources.pickles.loader import load_pickles, load_torch, stream_pickles, stream_torch_file
from replaycli.sources.pickles.streaming.holes import Kinds

STREAMED_BYTES = 1 << 20
"""A smaller file is loaded whole, which is then as quick."""
# Frames compress this well, or better.
_USUAL_RATIO = 16


def load_pickle_file(file: File) -> Any:
    return _loaded(file, stream_pickles, load_pickles)


def load_torch_file(file: File) -> Any:
    return _loaded(file, stream_torch_file, lambda stream: [load_torch(stream)])


def _loaded(
    file: File, stream: Callable[[Path, Kinds], list[object] | None], load: Callable[[IO[bytes]], list[object]]
) -> Any:
    """The file's one value, or a list where it has several."""
    if file.path.stat().st_size * (_USUAL_RATIO if file.compressed else 1) < STREAMED_BYTES:
        values = load(file.stream)
    elif streamed := stream(path := file.on_disk(), file.loading.kinds):
        values = streamed
        # Its arrays are read later.
        file.spool.watch.stamps += [] if file.compressed else [FileStamp(path)]
    else:
        with path.open("rb") as unpacked:
            values = load(unpacked)
    return values[0] if len(values) == 1 else values
