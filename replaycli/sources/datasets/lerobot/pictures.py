"""A camera whose frames lie in the Parquet files, as PNG, JPEG or TIFF. They are decoded on use."""

import tempfile
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import accumulate, islice, pairwise, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np

from replaycli.images import JPEG_MAGIC, decoded
from replaycli.schema import Field
from replaycli.sources.columns import Span, constant
from replaycli.sources.datasets.lerobot.frames import Frames, NoPictureError, camera_slot, checked_frame, naming
from replaycli.sources.datasets.lerobot.meta import Meta, why_absent
from replaycli.sources.datasets.lerobot.pages import unpack_column
from replaycli.sources.datasets.lerobot.rows import Rows
from replaycli.sources.files.opened import Loading
from replaycli.sources.tables.table import Slot, bounds_of

MOST_GROUP_BYTES = 1 << 25


def image_slot(key: str, meta: Meta, rows: Rows, loading: Loading) -> Slot:
    """A cell holds a picture's file, or only its path."""
    paths, bounds = list(rows.files), bounds_of(list(rows.files.values()))
    absent = np.array([path not in rows.images[key] for path in paths])

    def pictures(path: Path, skipped: int = 0) -> Frames:
        with naming(path), closing(_files_in(path, key, meta)) as files:
            for data in islice(files, skipped, None):
                pixels = decoded(data, remember=data.startswith(JPEG_MAGIC), formats=("JPEG", "PNG", "TIFF"))
                yield pixels.reshape(*pixels.shape[:2], -1)

    def frames_from(start: int) -> Frames:
        for place in range(int(np.searchsorted(bounds, start, "right")) - 1, len(paths)):
            path, skipped = paths[place], max(start - int(bounds[place]), 0)
            if absent[place]:
                yield from repeat(constant(0, frame.dtype, frame.shape), rows.files[path] - skipped)
                continue
            for pixels in pictures(path, skipped):
                with naming(path):
                    checked_frame(pixels, frame)
                yield pixels

    try:
        with closing(pictures(paths[absent.argmin()])) as first:
            frame = Field.of(next(first)[None])
    except NoPictureError as error:
        return Slot(key, unusable=str(error))
    why = f"{meta.name_of(paths[absent.argmax()])} lacks it"
    return camera_slot(key, frames_from, frame, bounds, absent, why, loading)


def _files_in(path: Path, key: str, meta: Meta) -> Generator[bytes, None, None]:
    """A page may hold an episode's pictures, so a row group waits on disk, and not in memory beside other cameras'."""
    import pyarrow.parquet

    with meta.reading(path), path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
        for group in range(parquet.num_row_groups):
            with tempfile.TemporaryFile() as held:
                if (spans := _unpacked(file, parquet, group, key, held)) is None:
                    held.seek(0)
                    batches = parquet.iter_batches(8, [group], [key], use_threads=False)
                    files = (_file_of(cell, path, key, meta) for one in batches for cell in one[key].to_pylist())
                    spans = list(pairwise(accumulate(map(held.write, files), initial=0)))
                    pyarrow.default_memory_pool().release_unused()
                for start, stop in spans:
                    held.seek(start)
                    yield held.read(stop - start)


def _unpacked(file: IO[bytes], parquet: Any, group: int, key: str, out: IO[bytes]) -> list[Span] | None:
    """Where a large row group's pictures lie in `out`. None leaves them to pyarrow, which also words any damage."""
    from pyarrow.parquet import ParquetSchema

    for place, column in enumerate(ParquetSchema(parquet.metadata)):
        chunk = parquet.metadata.row_group(group).column(place)
        is_bytes = column.path in (key, f"{key}.bytes") and column.logical_type.type == "NONE"
        if is_bytes and chunk.total_uncompressed_size > MOST_GROUP_BYTES:
            with suppress(LookupError, RecursionError, TypeError, ValueError):
                return unpack_column(file, chunk, column.max_definition_level, out)
    return None


def _file_of(cell: Any, path: Path, key: str, meta: Meta) -> bytes:
    cell = cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell
    if isinstance(cell, bytes):
        return cell
    if not cell:
        raise NoPictureError(f"a row of {path} has no picture in {key}")
    # A recorder may have left the path that the picture had on its own machine.
    if why := "is outside the dataset" if Path(cell).is_absolute() else why_absent(meta.inside(cell)):
        raise NoPictureError(f"the picture {cell} {why}")
    return meta.inside(cell).read_bytes()
