"""Writes the fields of a pool: each distinct frame once, and for each row the numbers of its frames."""

from collections.abc import Callable
from functools import partial

import h5py
import numpy as np

from replaycli.images import encoded, is_camera
from replaycli.schema import Array, Block, Field
from replaycli.store.checksums import FieldChecksum
from replaycli.store.field_writer import FieldWriter
from replaycli.store.frames.matching import FrameIndex, matched
from replaycli.store.frames.pools import Pool, numbers_path
from replaycli.store.frames.reader import decoded_frames

FILES_PER_CHUNK = 256


class FrameNumbering:
    """Numbers the frames of a stream of rows, from 0 in order of their first appearance."""

    def __init__(self, pool: Pool, index: FrameIndex) -> None:
        self._pool, self._find = pool, partial(index.setdefault, pool.names[0].encode())
        self.count = 0
        self._last: tuple[list[bytes], list[int]] = [], []

    def numbered(self, block: Block) -> tuple[Block, Array]:
        """The numbers for each of the pool's fields, and the frames that are new."""
        pool, new, numbers = self._pool, list[bytes](), []

        def number_of(frame: bytes) -> int:
            if (number := self._find(frame, self.count)) == self.count:
                new.append(frame)
                self.count += 1
            return number

        for values in zip(*(block[name].astype(pool.field.dtype, copy=False) for name in pool.names), strict=True):
            frames = [frame for value in values for frame in pool.split(value)]
            numbers.append(own := matched(frames, *self._last, number_of))
            self._last = frames, own
        by_field = np.array(numbers, np.int64).reshape(-1, len(pool.names), pool.count).swapaxes(0, 1)
        frames_array = np.frombuffer(b"".join(new), pool.field.dtype).reshape(-1, *pool.frame.shape)
        return dict(zip(pool.names, by_field, strict=True)), frames_array


class PoolWriter:
    """`writer_of` starts a dataset by its name and type. A `lossy` pool makes a JPEG of a frame that has none."""

    def __init__(
        self,
        file: h5py.File,
        pool: Pool,
        index: FrameIndex,
        writer_of: Callable[[str, Field], FieldWriter],
        *,
        lossy: bool,
    ) -> None:
        self._pool, self._numbering = pool, FrameNumbering(pool, index)
        self._numbers = {name: writer_of(numbers_path(name), pool.numbers) for name in pool.names}
        self._checksums = {name: FieldChecksum() for name in pool.names}
        self._frames = (
            _FilesWriter(file, pool, lossy and is_camera(pool.names[0]))
            if pool.encoded
            else writer_of(pool.frames_path, pool.frame)
        )

    def append(self, block: Block) -> None:
        numbers, new = self._numbering.numbered(block)
        self._frames.append(new)
        if isinstance(self._frames, _FilesWriter) and not self._frames.are_exact:
            # A checksum is of the rows as they will be read.
            read = self._frames.read(np.stack([*numbers.values()]))
            block = dict(zip(numbers, self._pool.joined(read), strict=True))
        for name, own in numbers.items():
            self._numbers[name].append(own)
            self._checksums[name].add(block[name])

    def finish(self) -> dict[str, str]:
        """Write what is left, and give each field's checksum."""
        for writer in (*self._numbers.values(), self._frames):
            if isinstance(writer, FieldWriter):
                writer.finish()
        return {name: str(checksum) for name, checksum in self._checksums.items()}


class _FilesWriter:
    """Writes frames as JPEG and PNG files."""

    def __init__(self, file: h5py.File, pool: Pool, lossy: bool) -> None:
        self._lossy, self.are_exact = lossy, True
        self._dataset = file.create_dataset(
            pool.frames_path,
            (0,),
            h5py.vlen_dtype(np.uint8),
            maxshape=(None,),
            chunks=(FILES_PER_CHUNK,),
            track_times=False,
        )
        self.read = partial(decoded_frames, self._dataset, pool.frame, pool.frames_path, remember=False)

    def append(self, frames: Array) -> None:
        start = len(self._dataset)
        self._dataset.resize(start + len(frames), axis=0)
        for number, frame in enumerate(frames, start):
            data, is_exact = encoded(frame, lossy=self._lossy)
            self._dataset[number] = np.frombuffer(data, np.uint8)
            self.are_exact &= is_exact
