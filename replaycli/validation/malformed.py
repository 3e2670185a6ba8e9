"""Opens a file of ours that breaks format 1, for `validate` and `repair`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from replaycli.errors import FormatError
from replaycli.inputs.conversion import open_malformed
from replaycli.reporting import Reporter
from replaycli.store.buffer import Buffer
from replaycli.store.descriptions import read_descriptions
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.hdf5 import open_hdf5, reading
from replaycli.store.metadata import read_metadata


@contextmanager
def open_despite_breach(path: Path, reporter: Reporter) -> Iterator[Buffer]:
    """The file as another tool's would be read, but with those of its labels, names and card that are undamaged."""
    with open_malformed(path, reporter) as buffer:
        assert isinstance(buffer, FileBuffer)
        with open_hdf5(path) as file, reading(path):
            try:
                buffer.fields = read_descriptions(file, buffer.fields, path)
            except FormatError as damage:
                reporter.warn(f"{damage}; any text is left as bare codes, and dimensions without names")
            # Damaged metadata is the breach that has been reported.
            with suppress(FormatError):
                buffer.metadata = replace(buffer.metadata, card=read_metadata(file, path, ()).card)
        yield buffer
