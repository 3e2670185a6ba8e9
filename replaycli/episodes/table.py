"""One line for each episode or fragment, worked out as the rows stream by.

A table is a `Block` with a line where others have a row, so expressions run on it as they do on rows. Its columns:

    id            the episode's value of `episode_ids`
    first_row     where it starts; its rows are `first_row` to `first_row + length`
    length        the rows that are present
    complete      its steps run from 0 without a gap to a terminal or a timeout; otherwise it is a fragment
    terminated    its last row is a terminal
    total_reward  the sum over the rows present, in float64; only where there are rewards
    total_cost    likewise, where there are costs

Where those have parts, `total_reward_parts` and `total_cost_parts` have each part's plain sum, under its name.
"""

from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from replaycli.episodes.succession import episode_starts
from replaycli.parts import PARTS, parts_in
from replaycli.schema import Block, Field

TOTALS = {"total_reward": "rewards", "total_cost": "costs"}
TOTALS_AND_PARTS = TOTALS | {f"total_{PARTS[whole]}": PARTS[whole] for whole in TOTALS.values()}


class EpisodeScanner:
    """Turns consecutive blocks of rows into consecutive pieces of the table: `add` each block, then `finish`.

    `inputs` names the fields that a block must hold, and `columns` gives the table's types. Only the episode in
    progress is remembered, since a shuffled file has as many fragments as rows. With `totals`, only those are
    summed, so the fields of the others need not be read.
    """

    def __init__(self, fields: Mapping[str, Field], totals: Container[str] | None = None) -> None:
        parts = {f"total_{name}": name for whole, name in parts_in(fields).items() if whole in TOTALS.values()}
        self._totals = {
            total: name
            for total, name in (TOTALS | parts).items()
            if name in fields and (totals is None or total in totals)
        }
        self.inputs = ("episode_ids", "episode_steps", "terminals", "timeouts", *self._totals.values())
        self.columns = {
            **dict.fromkeys(("id", "first_row", "length"), Field(np.dtype(np.int64))),
            **dict.fromkeys(("complete", "terminated"), Field(np.dtype(bool))),
            **{
                total: Field(np.dtype(np.float64), fields[name].shape, names=fields[name].names)
                for total, name in self._totals.items()
            },
        }
        self._rows = 0
        self._open: Block | None = None

    def add(self, block: Block, first_row: int | None = None) -> Block:
        """The lines of the episodes that are now known to be over, which may be none.

        `first_row` is where the block lies in its buffer, for a scan that does not start at row 0.
        """
        if first_row is not None:
            self._rows = first_row
        ids, steps = block["episode_ids"], block["episode_steps"]
        if not len(ids):
            return self._no_lines()
        starts = np.flatnonzero(episode_starts(ids))
        lasts = np.append(starts[1:], len(ids)) - 1
        # In an episode that has every step from 0, each row less its step is the episode's first row.
        origins = np.arange(self._rows, self._rows + len(ids)) - steps
        with np.errstate(over="ignore", invalid="ignore"):
            runs = {
                "id": ids[starts],
                "first_row": starts + self._rows,
                "length": lasts + 1 - starts,
                "least_origin": np.minimum.reduceat(origins, starts),
                "most_origin": np.maximum.reduceat(origins, starts),
                "terminated": block["terminals"][lasts],
                "timed_out": block["timeouts"][lasts],
                **{
                    total: np.add.reduceat(block[name], starts, dtype=np.float64)
                    for total, name in self._totals.items()
                },
            }
            runs = self._after_open_episode(runs)
        self._rows += len(ids)
        self._open = {name: column[-1:] for name, column in runs.items()}
        return self._lines({name: column[:-1] for name, column in runs.items()})

    def pieces(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """The whole table of these blocks in consecutive pieces. There is at least one, and any may be empty."""
        yield from map(self.add, blocks)
        yield self.finish()

    def finish(self) -> Block:
        """The line of the last episode, or none if there were no rows."""
        last, self._open = self._open, None
        return self._no_lines() if last is None else self._lines(last)

    def _after_open_episode(self, runs: Block) -> Block:
        earlier = self._open
        if earlier is None:
            return runs
        if earlier["id"][0] != runs["id"][0]:
            return {name: np.concatenate([earlier[name], column]) for name, column in runs.items()}
        joins: dict[str, np.ufunc] = {"first_row": np.minimum, "least_origin": np.minimum, "most_origin": np.maximum}
        for name, join in (joins | dict.fromkeys(("length", *self._totals), np.add)).items():
            runs[name][:1] = join(earlier[name], runs[name][:1])
        return runs

    def _lines(self, runs: Block) -> Block:
        unbroken = (runs["least_origin"] == runs["first_row"]) & (runs["most_origin"] == runs["first_row"])
        lines = {**runs, "complete": unbroken & (runs["terminated"] | runs["timed_out"])}
        return {name: lines[name] for name in self.columns}

    def _no_lines(self) -> Block:
        return {name: column.empty(0) for name, column in self.columns.items()}
