"""Notices a source that changes while it is read. HDF5 gives zeros past a file's end, and others give mixed rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaycli.errors import InputError

END_BYTES = 256


class FileStamp:
    """A file's size, time and end bytes, taken by its path or through `descriptor`, which a rename does not disturb.

    With `swmr`, its writer changes it in a way that is safe to read, as long as it does not shrink.
    """

    def __init__(self, path: Path, descriptor: int | None = None, *, swmr: bool = False) -> None:
        self.path, self._descriptor, self._swmr = path, descriptor, swmr
        self._status = self._stat()
        self._ends = self._read_ends()

    def check(self) -> bool:
        """Raises InputError if the bytes that were there have changed. Otherwise, whether more were appended."""
        try:
            old, new = self._status, self._stat()
            has_grown = new.st_size > old.st_size
            if self._swmr:
                is_intact = new.st_size >= old.st_size
            elif has_grown:
                is_intact = self._read_ends() == self._ends
            else:
                is_intact = (new.st_size, new.st_mtime_ns) == (old.st_size, old.st_mtime_ns)
        except FileNotFoundError:
            # Any read that came too late has failed.
            return False
        if not is_intact or not os.path.samestat(old, new):
            raise InputError(f"{self.path} changed while it was read; try again once its writer has finished")
        return has_grown and not self._swmr

    def _stat(self) -> os.stat_result:
        return self.path.stat() if self._descriptor is None else os.fstat(self._descriptor)

    def _read_ends(self) -> tuple[bytes, bytes]:
        """The first and last of the bytes that it had, which tell an append from a longer file in its place."""
        size = min(END_BYTES, self._status.st_size)
        with self.path.open("rb", buffering=0) as file:
            first = file.read(size)
            file.seek(self._status.st_size - size)
            return first, file.read(size)


class FileWatcher:
    """The files whose arrays stay on disk, and so must not change until the last row has been read."""

    def __init__(self) -> None:
        self.stamps: list[FileStamp] = []
        self.grown: list[Path] = []
        """Those that were appended to while they were loaded."""

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the files after the body, and also if it fails, since a change is then the likelier cause."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def check(self) -> None:
        """Raise `InputError` if any of the files has changed, other than by an append."""
        for stamp in self.stamps:
            stamp.check()

    @contextmanager
    def loading(self, path: Path) -> Iterator[None]:
        """Watch a file only while it is loaded."""
        with path.open("rb") as file:
            stamp = FileStamp(path, file.fileno())
            try:
                yield
            except Exception:
                stamp.check()
                raise
            self.grown += [path] if stamp.check() else []
