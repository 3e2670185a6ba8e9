"""`-` as a file name. HDF5 can't be read or written as a stream, so both ends go through temporary files."""

import os
import re
import shutil
import stat
import sys
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from replaycli.errors import InputError, OutputError, UsageError
from replaycli.inputs.outputs import output_path
from replaycli.reporting import Reporter, listed
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.paths import dataset_name
from replaycli.store.sharding.labels import are_one_set
from replaycli.store.temporary import scratch

PIPE = "-"
COPY_BYTES = 1 << 20


class Pipes(ExitStack):
    """Gives operations real paths for the names on a command line, and removes its temporary files on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._spooled: dict[Path, str] = {}
        self._outgoing: Path | None = None

    def input(self, name: str) -> Path:
        """The path to read for an argument: `-` and named pipes, such as `<(...)`, are spooled."""
        if name == PIPE:
            if sys.stdin.isatty():
                raise UsageError("- means standard input, which is a terminal here; pipe a file in, or name one")
            return self._spool(sys.stdin.buffer, "stdin", "standard input")
        path = Path(name)
        if _is_fifo(path):
            with path.open("rb") as stream:
                return self._spool(stream, f"pipe{len(self._spooled)}", name)
        return path

    def dataset(self, names: list[str]) -> Path | list[Path]:
        """What to read for arguments that make up one dataset."""
        paths = [self.input(name) for name in names]
        return paths if len(paths) > 1 else paths[0]

    def datasets_to_look_at(
        self, names: list[str] | None, reporter: Reporter, *, as_one: bool
    ) -> list[Path | list[Path]]:
        """The datasets to compare. Shards that were written together are one, as a shell's `shards/*.h5` means."""
        paths = self.inputs_to_look_at(names, reporter)
        return [paths] if len(paths) > 1 and (as_one or are_one_set(paths)) else [*paths]

    def inputs_to_look_at(self, names: list[str] | None, reporter: Reporter) -> list[Path]:
        """The inputs of a command that only looks: those named, else a pipe with data, else this folder's buffer."""
        if names:
            return [self.input(name) for name in names]
        if _stdin_is_piped():
            with suppress(_EmptyPipeError):
                return [self.input(PIPE)]
        found = sorted(path for path in Path().iterdir() if not path.name.startswith(".") and _is_ours(path))
        if len(found) == 1:
            reporter.note(f"reading {found[0]}, the only buffer in this folder")
            return found
        if found:
            raise UsageError(f"name a FILE: this folder has several buffers: {listed(found, 20)}")
        raise UsageError("name a FILE: nothing was piped in, and this folder has no replaycli file")

    def output(
        self, name: str | None, source: Path | list[Path] | None = None, *, sharded: bool = False
    ) -> Path | None:
        """The path to write for `-o`: a folder if `sharded`. None lets the operation choose one beside `source`."""
        if name is None:
            if source is not None and self.is_spooled(source):
                raise UsageError("a piped input has no place to write beside; give -o FILE, or -o - to pipe on")
            return None
        if sharded and name == PIPE:
            raise UsageError("this writes a folder, which can't go through a pipe; give -o FOLDER")
        if name.endswith(("/", os.sep)) and not sharded:
            # `Path` drops the slash, and a file would be made under the folder's name.
            raise OutputError(f"can't write {name}: it names a folder; name a file with -o")
        if name != PIPE:
            return Path(name)
        if sys.stdout.isatty():
            raise UsageError("-o - would send binary data to the terminal; pipe it on, or give -o FILE")
        if self._outgoing is not None:
            raise UsageError("only one output can be -")
        self._outgoing = self._folder / "stdout"
        self._spooled[self._outgoing] = "standard output"
        return self._outgoing

    def output_or_folder(self, name: str | None, source: Path | list[Path], *, sharded: bool) -> Path | str | None:
        """As `output`, where `FOLDER/` keeps shards. It stays text then, since a `Path` drops the slash."""
        return name if name and name.endswith(("/", os.sep)) else self.output(name, source, sharded=sharded)

    def default_output(self, source: Path | list[Path], ending: str) -> Path:
        """STEM + `ending` next to the source. A pipe has no folder of its own, so its files go to the current one."""
        return output_path(Path(dataset_name(source).name) if self.is_spooled(source) else source, None, ending)

    def is_spooled(self, path: Path | list[Path]) -> bool:
        return any(one in self._spooled for one in (path if isinstance(path, list) else [path]))

    def send(self) -> None:
        """Copy what was written for `-o -` to standard output."""
        if self._outgoing is not None and self._outgoing.exists():
            with self._outgoing.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer, COPY_BYTES)
            sys.stdout.buffer.flush()

    def renamed(self, message: str) -> str:
        """The message with temporary paths replaced by what the user knows them as."""
        for path, name in self._spooled.items():
            if name in ("standard input", "standard output"):
                # A command in the message names it as the user did.
                message = re.sub(rf"(replaycli convert|-o) '?{re.escape(str(path))}'?", rf"\1 {PIPE}", message)
            message = message.replace(str(path), name)
        return message

    @cached_property
    def _folder(self) -> Path:
        return self.enter_context(scratch(folder=True))

    def _spool(self, stream: BinaryIO, file_name: str, known_as: str) -> Path:
        path = self._folder / file_name
        if path.exists():
            raise UsageError("only one input can be -")
        with path.open("wb") as file:
            shutil.copyfileobj(stream, file, COPY_BYTES)
        if not path.stat().st_size:
            path.unlink()
            raise _EmptyPipeError(f"{known_as} is empty; if it comes from another command, that one may have failed")
        self._spooled[path] = known_as
        return path


class _EmptyPipeError(InputError):
    pass


def _is_fifo(path: Path) -> bool:
    try:
        return path.is_fifo()
    except OSError:
        # Whoever opens the path will name the cause.
        return False


def _stdin_is_piped() -> bool:
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, ValueError, AttributeError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _is_ours(path: Path) -> bool:
    try:
        return is_replaycli_file(path)
    except InputError:
        return False
