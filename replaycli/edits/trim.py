"""`replaycli.trim`: each episode without its first and last rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from replaycli.arguments import checked_count
from replaycli.edits.fields import warn_of_unknowns
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.plan import Counts
from replaycli.edits.selection import Selection, rows_where
from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression
from replaycli.parts import TIMEOUT_PARTS, fitted_timeout_parts
from replaycli.reporting import Reporter, counted, operation
from replaycli.schema import END_FLAGS, FLAG, NUMBERING, Block
from replaycli.store.buffer import Buffer
from replaycli.store.derived import Derived, warn_of_fragments
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage

# An episode's first step keeps its number, so one whose start is lost stays a fragment.
STEPS_CUT = f"episode_min(episode_steps if kept else {2**31 - 1}) - episode_first(episode_steps)"
NEW_END = "kept and not following(kept, True) and episode_last(terminals or timeouts) and not terminals"
EMPTIED = "previous(False, True) and not episode_any(kept)"


@operation
def trim(
    source: Sources,
    output: PathLike | None = None,
    *,
    start: int | None = None,
    end: int | None = None,
    keep: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Drop each episode's first `start` and last `end` rows, then those before the first and after the last to `keep`.

    What is left is a whole episode: its steps count from 0, and it ends in a timeout if its end was cut.
    The output is by default `STEM.trim.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter = reporter or Reporter()
    counts = {"start": start, "end": end}
    counts = {name: checked_count(rows, f"--{name}", least=0) for name, rows in counts.items() if rows is not None}
    if keep is None and not counts:
        raise UsageError("say what to cut, with --start, --end or --keep")
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".trim.h5", storage, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler) as buffer:
        tests = [f"{'so_far' if name == 'start' else 'to_go'}(1) > {rows}" for name, rows in counts.items()]
        if keep is not None:
            warn_of_unknowns(buffer, Expression.condition(keep, buffer.fields).reported(reporter), reporter)
            passes = " and ".join([*tests, f"all({keep})"])
            tests = [f"so_far({passes}) > 0", f"to_go({passes}) > 0"]
        rule = Expression.condition(" and ".join(tests), buffer.fields)
        warn_of_fragments(buffer, rule, reporter, "trim")
        if not (kept := rows_where(buffer, rule, reporter)).count:
            raise InputError(f"that cuts every row of {buffer.path}, so the result would be empty")
        reporter.note(f"keeping {kept.count:,} of {counted(len(buffer), 'row')}")
        metadata = metadata_with_step(buffer, "trim", counts | {"keep": keep})
        return save_edit(destination, buffer, TrimPlan(dict(buffer.fields), kept.count, kept), metadata, reporter)


@dataclass(frozen=True)
class TrimPlan(Selection):
    """Keeps a stretch of each episode, and gives it its own start and end."""

    episodes: Derived | None = None
    """While it is `reading`: what the rows' episodes keep."""

    def needs(self, start: int, stop: int) -> bool:
        # Episodes that are cut whole are counted too.
        return True

    def reading(self, buffer: Buffer, rows: range) -> TrimPlan:
        def read(start: int, stop: int, names: list[str]) -> Block:
            stored = buffer.read(start, stop, fields=[name for name in names if name != "kept"])
            return stored | {"kept": self.kept.unpack(start, stop)}

        fields = {name: self.fields[name] for name in (*NUMBERING, *END_FLAGS)} | {"kept": FLAG}
        texts = [STEPS_CUT, NEW_END, EMPTIED, "terminated"]
        return replace(self, episodes=Derived(read, rows, [Expression(text, fields) for text in texts]))

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        assert self.episodes is not None
        rows = first_row, first_row + len(block["terminals"])
        shift, ends, emptied, terminated = (self.episodes.evaluate(one, *rows) for one in self.episodes.expressions)
        counts["emptied", ""] += int(np.count_nonzero(emptied))
        counts["cut", "terminals"] += int(np.count_nonzero(ends & terminated))
        block = block | {"episode_steps": block["episode_steps"] - shift.astype(np.int32)}
        block["timeouts"] = block["timeouts"] | ends
        if TIMEOUT_PARTS in block:
            block[TIMEOUT_PARTS] = fitted_timeout_parts(block)
        return super().apply(block, first_row, counts)

    def report(self, counts: Counts, reporter: Reporter) -> None:
        if emptied := counts["emptied", ""]:
            reporter.note(f"dropped {counted(emptied, 'episode')} with no row left")
        if cut := counts["cut", "terminals"]:
            reporter.note(f"cut the terminal of {counted(cut, 'episode')}, with its reward; a timeout ends each now")
