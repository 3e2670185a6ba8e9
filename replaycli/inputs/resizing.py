"""`convert --resize`: finds the pictures among a source's fields, and scales them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from replaycli.errors import UsageError
from replaycli.images import LEAST_SIDE
from replaycli.inputs.conversion import Converter
from replaycli.padding import lengths_name
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, Field, next_partners, root_of
from replaycli.store.buffer import block_rows
from replaycli.store.frames.matching import matched
from replaycli.store.outdated import without_card_parts, without_scales

MOST_SIDE = 8192


def parse_size(size: str | tuple[int, int]) -> tuple[int, int]:
    """(height, width), from that or from `HxW`."""
    match = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size.strip() if isinstance(size, str) else "x".join(map(str, size)))
    if not match or not all(0 < int(side) <= MOST_SIDE for side in match.groups()):
        raise UsageError(f"--resize takes a height and a width from 1 to {MOST_SIDE}, such as 96x128, not {size!r}")
    return int(match[1]), int(match[2])


def resized(converter: Converter, size: tuple[int, int], reporter: Reporter) -> Converter:
    """The converter with its pictures scaled. Raises UsageError if it has none."""
    source = converter.source
    if not (axes := _picture_axes(source.fields)):
        raise UsageError(f"--resize needs pictures of at least {LEAST_SIDE}x{LEAST_SIDE}, and no field holds any")
    shapes = {name: source.fields[name].shape for name in axes}
    axes = {name: axis for name, axis in axes.items() if shapes[name][axis : axis + 2] != size}
    fields = dict(source.fields)
    for name, axis in axes.items():
        fields[name] = replace(fields[name], shape=(*shapes[name][:axis], *size, *shapes[name][axis + 2 :]))
    if axes:
        reporter.note(f"--resize scales {listed(axes)} to {size[0]}x{size[1]}")
    metadata = without_scales(without_card_parts(converter.metadata, axes, reporter), axes, reporter.warn)
    scaled = replace(source, fields=fields, blocks=lambda: _scaled_blocks(source.blocks(), fields, axes, size))
    return replace(converter, source=scaled, metadata=metadata)


def _picture_axes(fields: Mapping[str, Field]) -> dict[str, int]:
    """For each field of pictures, the axis of their height, which that of their width follows."""
    axes: dict[str, int] = {}
    for name, field in fields.items():
        areas = [math.prod(field.shape[axis : axis + 2]) for axis in range(len(field.shape) - 1)]
        if areas and field.labels is None and root_of(name) != "actions" and lengths_name(name) not in fields:
            axis = int(np.argmax(areas))
            axes |= {name: axis} if min(field.shape[axis : axis + 2]) >= LEAST_SIDE else {}
    # A bare matrix is a picture only if it holds bytes, or is as large as one, as a camera's depth is.
    sides = {name: fields[name].shape[axis : axis + 2] for name, axis in axes.items()}
    sure = {sides[name] for name in axes if len(fields[name].shape) > 2 or fields[name].dtype == np.uint8}
    return {name: axis for name, axis in axes.items() if sides[name] in sure}


def _scaled_blocks(
    blocks: Iterable[Block], fields: Mapping[str, Field], axes: Mapping[str, int], size: tuple[int, int]
) -> Iterator[Block]:
    partners = {now: after for now, after in next_partners(fields).items() if fields[now] == fields[after]}
    groups = [[name, partners[name]] if name in partners else [name] for name in axes if name not in partners.values()]
    groups += [[name] for name in axes if not any(name in group for group in groups)]
    step = block_rows(fields.values())
    for block in blocks:
        # Larger pictures need shorter blocks.
        for start in range(0, len(block["terminals"]), step):
            piece = {name: rows[start : start + step] for name, rows in block.items()}
            for names in groups:
                rows = _scaled_rows(np.stack([piece[name] for name in names], 1), axes[names[0]] + 2, size)
                piece |= zip(names, rows.swapaxes(0, 1), strict=True)
            yield piece


def _scaled_rows(rows: Array, axis: int, size: tuple[int, int]) -> Array:
    """Each picture is scaled once, though the rows around it may hold it many times."""
    shape = (*rows.shape[axis : axis + 2], math.prod(rows.shape[axis + 2 :]))
    scale = partial(_scaled, dtype=rows.dtype, shape=shape, size=size)
    scaled: list[list[Array]] = [[]]
    before: list[bytes] = []
    for row in rows:
        pictures = [picture.tobytes() for picture in row.reshape(-1, *shape)]
        scaled.append(matched(pictures, before, scaled[-1], scale))
        before = pictures
    return np.array(scaled[1:]).reshape(*rows.shape[:axis], *size, *rows.shape[axis + 2 :])


def _scaled(data: bytes, dtype: np.dtype[np.generic], shape: tuple[int, ...], size: tuple[int, int]) -> Array:
    """Bytes and floats are averaged. Other integers and flags are ids or depths, and take the nearest value."""
    from PIL import Image

    picture = np.frombuffer(data, dtype).reshape(shape)
    if dtype != np.uint8 and dtype.kind != "f":
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(shape, size, strict=False)
        )
        return picture.take(rows, 0).take(columns, 1)
    is_colour = dtype == np.uint8 and shape[2] == 3
    planes = [picture] if is_colour else np.moveaxis(picture, 2, 0).astype(np.float32 if dtype.kind == "f" else dtype)
    images = [Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes]
    return np.dstack([np.asarray(image) for image in images]).astype(dtype)
