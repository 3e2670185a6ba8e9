"""A buffer's rows and episodes as flat tables, with one number a cell. pandas is imported on use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from replaycli.episode_table import EpisodeScanner
from replaycli.errors import UsageError
from replaycli.reporting import listed
from replaycli.schema import Block

if TYPE_CHECKING:
    import pandas as pd

    from replaycli.store.buffer import Buffer

MOST_UNASKED_COLUMNS = 1024


def flat_columns(block: Block) -> Block:
    """A column for each value in a row, named as an expression would index it: `observations[0]`, `pose[1][2]`."""
    return {
        name + "".join(f"[{place}]" for place in index): rows[(slice(None), *index)]
        for name, rows in block.items()
        for index in np.ndindex(rows.shape[1:])
    }


def episode_tables(buffer: Buffer) -> Iterator[Block]:
    """The episode table in consecutive pieces, of which there is at least one, and any may be empty."""
    scanner = EpisodeScanner(buffer.fields)
    yield from map(scanner.add, buffer.blocks(scanner.inputs))
    yield scanner.finish()


def episode_frame(buffer: Buffer) -> pd.DataFrame:
    import pandas as pd

    pieces = list(episode_tables(buffer))
    columns = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return pd.DataFrame(columns).rename_axis("episode")


def row_frame(buffer: Buffer, start: int, stop: int | None, names: list[str], *, asked: bool) -> pd.DataFrame:
    import pandas as pd

    wide = [name for name in names if buffer.fields[name].size > MOST_UNASKED_COLUMNS]
    if wide and not asked:
        sizes = listed(f"{name} ({buffer.fields[name].size:,} values)" for name in wide)
        raise UsageError(
            f"{buffer.path} has rows too wide for a table: {sizes}; choose what you want, "
            f"as in to_pandas(fields={[name for name in names if name not in wide][:3]})"
        )
    frame = pd.DataFrame(flat_columns(buffer.read(start, stop, fields=names)))
    first = slice(start, stop).indices(len(buffer))[0]
    return frame.set_axis(pd.RangeIndex(first, first + len(frame), name="row"))
