"""A table's column whose cells are JPEG or PNG files. They wait in the spool, and are decoded on use."""

from array import array
from collections.abc import Sequence

import numpy as np

from replaycli import images
from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, Mapped, described, joined
from replaycli.sources.files.opened import Loading
from replaycli.sources.values import UnusableColumn


class PictureFiles:
    """Until the table is whole, a cell holds its file's number, so that lists and nulls are as those of integers.

    Files count from 1, since padding and absent cells are 0.
    """

    def __init__(self, name: str, loading: Loading) -> None:
        self._name, self._loading = name, loading
        self._pieces: list[Column] = []
        self._bounds = array("q", [0])
        self._frame: Field | None = None

    def add(self, cells: Sequence[bytes | None]) -> Column | UnusableColumn:
        """The numbers of a batch's cells. Only the first picture is decoded, and the others are measured."""
        files = list(filter(None, cells))
        try:
            if self._frame is None:
                self._frame = Field.of(images.decoded(files[0])[None])
            if sizes := set(map(images.size_of, files)) - {first := self._frame.shape[:2]}:
                return UnusableColumn(0, f"its pictures have several sizes, such as {first} and {min(sizes)}", True)
        except InputError as error:
            return UnusableColumn(0, str(error))
        present = np.array(list(map(bool, cells)))
        numbers = (len(self._bounds) - 1 + np.cumsum(present)) * present
        self._bounds.extend(self._bounds[-1] + np.cumsum(list(map(len, files)), dtype=np.int64))
        self._pieces.append(self._loading.spool.keep(np.frombuffer(b"".join(files), np.uint8)))
        if files and files[0].startswith(images.JPEG_MAGIC):
            self._loading.note("jpeg")
        return described(numbers, absent=None if present.all() else ~present)

    def pictures(self, column: Column) -> Column:
        """The column of numbers, with each one's pixels in its place."""
        data, frame = joined(self._pieces), self._frame
        assert frame is not None

        def decoded(numbers: Array) -> Array:
            found = np.zeros((numbers.size, *frame.shape), frame.dtype)
            for place in np.flatnonzero(numbers):
                number = int(numbers.flat[place])
                pixels = images.decoded(data[self._bounds[number - 1] : self._bounds[number]].tobytes(), remember=True)
                if (own := Field.of(pixels[None])) != frame:
                    raise InputError(f"{self._name} has a picture of {own}, where its first is {frame}")
                found[place] = pixels
            return found.reshape(*numbers.shape, *frame.shape)

        return described(column, values=Mapped(column, decoded))
