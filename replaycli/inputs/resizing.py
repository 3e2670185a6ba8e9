"""`convert --resize`: finds the pictures among a source's fields, and scales them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from replaycli.errors import UsageError
from replaycli.images import LEAST_SIDE, is_camera, picture_axes
from replaycli.inputs.conversion import Converter
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, Field
from replaycli.sources.layout import Source
from replaycli.store.buffer import block_rows
from replaycli.store.frames.matching import matched
from replaycli.store.frames.stacks import find_pools
from replaycli.store.outdated import without_card_parts, without_scales

MOST_NEW_SIDE = 8192


def parse_size(size: str | tuple[int, int]) -> tuple[int, int]:
    """(height, width), from that or from `HxW`."""
    match = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size.strip() if isinstance(size, str) else "x".join(map(str, size)))
    if not match or not all(0 < int(side) <= MOST_NEW_SIDE for side in match.groups()):
        raise UsageError(f"--resize takes a height and a width from 1 to {MOST_NEW_SIDE}, such as 96x128, not {size!r}")
    return int(match[1]), int(match[2])


def resized(converter: Converter, size: tuple[int, int], reporter: Reporter) -> Converter:
    """The converter with its pictures scaled. Raises UsageError if it has none."""
    source = converter.source
    if not (axes := picture_axes(source.fields)):
        raise UsageError(f"--resize needs pictures of at least {LEAST_SIDE}x{LEAST_SIDE}, and no field holds any")
    shapes = {name: source.fields[name].shape for name in axes}
    axes = {name: axis for name, axis in axes.items() if shapes[name][axis : axis + 2] != size}
    fields = dict(source.fields)
    for name, axis in axes.items():
        fields[name] = replace(fields[name], shape=(*shapes[name][:axis], *size, *shapes[name][axis + 2 :]))
    if axes:
        reporter.note(
            f"--resize scales {listed(f'{name} from {shapes[name]} to {fields[name].shape}' for name in axes)}"
        )
    metadata = without_scales(without_card_parts(converter.metadata, axes, reporter), axes, reporter.warn)
    scaled = replace(source, fields=fields, blocks=lambda: _scaled_blocks(source, fields, axes, size))
    return replace(converter, source=scaled, metadata=metadata)


def _scaled_blocks(
    source: Source, fields: Mapping[str, Field], axes: Mapping[str, int], size: tuple[int, int]
) -> Iterator[Block]:
    groups = [pool.names for pool in find_pools({name: source.fields[name] for name in axes})]
    step = block_rows(fields.values())
    for block in source.blocks():
        # Larger pictures need shorter blocks.
        for start in range(0, len(block["terminals"]), step):
            piece = {name: rows[start : start + step] for name, rows in block.items()}
            for names in groups:
                rows = _scaled_rows(
                    np.stack([piece[name] for name in names], 1), axes[names[0]] + 2, size, blurs=is_camera(names[0])
                )
                piece |= zip(names, rows.swapaxes(0, 1), strict=True)
            yield piece


def _scaled_rows(rows: Array, axis: int, size: tuple[int, int], *, blurs: bool) -> Array:
    """Each picture is scaled once, though the rows around it may hold it many times."""
    shape = (*rows.shape[axis : axis + 2], math.prod(rows.shape[axis + 2 :]))
    scale = partial(_scaled, dtype=rows.dtype, shape=shape, size=size, blurs=blurs)
    scaled: list[list[Array]] = [[]]
    before: list[bytes] = []
    for row in rows:
        pictures = [picture.tobytes() for picture in row.reshape(-1, *shape)]
        scaled.append(matched(pictures, before, scaled[-1], scale))
        before = pictures
    return np.array(scaled[1:]).reshape(*rows.shape[:axis], *size, *rows.shape[axis + 2 :])


def _scaled(
    data: bytes, dtype: np.dtype[np.generic], shape: tuple[int, ...], size: tuple[int, int], *, blurs: bool
) -> Array:
    """A camera's bytes and floats are averaged. All else is ids or depths, and takes the nearest value."""
    from PIL import Image

    picture = np.frombuffer(data, dtype).reshape(shape)
    if not blurs or (dtype != np.uint8 and dtype.kind != "f"):
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(shape, size, strict=False)
        )
        return picture.take(rows, 0).take(columns, 1)
    is_colour = dtype == np.uint8 and shape[2] == 3
    planes = [picture] if is_colour else np.moveaxis(picture, 2, 0).astype(np.float32 if dtype.kind == "f" else dtype)
    images = [Image.fromarray(plane).resize(size[::-1], Image.BILINEAR) for plane in planes]  # type: ignore[attr-defined]
    return np.dstack([np.asarray(image) for image in images]).astype(dtype)
