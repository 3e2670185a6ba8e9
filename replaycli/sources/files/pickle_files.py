"""Loads pickles and torch files: streamed if they are large, and else whole."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from replaycli.errors import OutputError
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.opened import File
from replaycli.sources.pickles.loader import load_pickles, load_torch, stream_pickles, stream_torch_file
from replaycli.sources.pickles.streaming.holes import Kinds

STREAMED_BYTES = 1 << 20
"""A smaller file is loaded whole, which is then as quick."""
NOTED_BYTES = 1 << 27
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
    size = file.path.stat().st_size * (_USUAL_RATIO if file.compressed else 1)
    if size < STREAMED_BYTES or not (values := _streamed(file, stream)):
        if size >= NOTED_BYTES:
            file.loading.reporter.note(
                f"{file.path.name} is loaded whole: it is irregular, or the temporary folder is full"
            )
        file.stream.seek(0)
        values = load(file.stream)
    return values[0] if len(values) == 1 else values


def _streamed(file: File, stream: Callable[[Path, Kinds], list[object] | None]) -> list[object] | None:
    try:
        path = file.on_disk()
        # It is opened by its name for each read, from now until the last frame.
        file.spool.watch.stamps.append(stamp := FileStamp(path))
    except (OSError, OutputError):
        return None
    if (values := stream(path, file.loading.kinds)) is None:
        file.spool.watch.stamps.remove(stamp)
    return values
