"""`replaycli.filter`: the rows and episodes that pass some rules."""

import math

import numpy as np

from replaycli.arguments import check_choice, checked_share, exact_decimal
from replaycli.edits.fields import warn_of_unknowns
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.plan import scan
from replaycli.edits.selection import Bitmask, Selection, rows_of_episodes, rows_where
from replaycli.episodes.table import TOTALS_AND_PARTS, EpisodeScanner
from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.across import PER_EPISODE
from replaycli.expressions.names import EPISODE_NAMES
from replaycli.reporting import Reporter, counted, operation
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.derived import Derived, measured
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage


@operation
def filter(
    source: Sources,
    output: PathLike | None = None,
    *,
    where: str | None = None,
    episodes_where: str | None = None,
    top: float | None = None,
    top_by: str = "episodes",
    jobs: int | None = None,
    scheduler: str | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Keep what passes every rule given, by default as `STEM.filter.h5`. `force=True` replaces an existing output.

    `episodes_where` picks among the complete episodes. `top` then keeps that share of them with the highest returns,
    counted in episodes or, with `top_by="rows"`, in rows; it rounds down, but keeps at least one. `where` comes last,
    and picks rows.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter = reporter or Reporter()
    check_choice(top_by, "--top-by", "episodes", "rows")
    if where is None and episodes_where is None and top is None:
        raise UsageError("say what to keep, with --where, --episodes-where or --top")
    if top is None and top_by != "episodes":
        raise UsageError("--top-by says how --top is counted, so it needs --top")
    top = None if top is None else checked_share(top, "--top")
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".filter.h5", storage, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler) as buffer:
        condition = None if where is None else Expression.condition(where, buffer.fields).reported(reporter)
        kept, among = Bitmask.all(len(buffer)), f"of {buffer.path}"
        if episodes_where is not None or top is not None:
            kept = rows_of_episodes(buffer, _chosen_episodes(buffer, episodes_where, top, top_by, reporter), reporter)
            among = f"in the chosen episodes {among}"
        if condition is not None:
            warn_of_unknowns(buffer, condition, reporter)
            kept &= rows_where(buffer, condition, reporter)
            if not kept.count:
                raise InputError(f"--where `{where}` matches no row {among}, so the result would be empty")
        reporter.note(f"keeping {kept.count:,} of {counted(len(buffer), 'row')}")
        options = {"where": where, "episodes_where": episodes_where, "top": top, "top_by": top_by == "rows" and top_by}
        plan = Selection.of(buffer.fields, kept)
        return save_edit(destination, buffer, plan, metadata_with_step(buffer, "filter", options), reporter)


def _chosen_episodes(buffer: Buffer, where: str | None, top: float | None, top_by: str, reporter: Reporter) -> Bitmask:
    scanner = EpisodeScanner(buffer.fields)
    names = {name: column for name, column in scanner.columns.items() if name in ("id", *EPISODE_NAMES)}
    condition = Expression.condition("True" if where is None else where, names, buffer.fields).reported(reporter)
    warn_of_unknowns(buffer, condition, reporter, fragments=False)
    # The table's sums round otherwise than those inside a call, with which they may be compared.
    totals = [name for name in TOTALS_AND_PARTS if condition.calls and name in condition.inputs]
    sums = {name: Expression(PER_EPISODE[name], buffer.fields) for name in totals}
    derived = Derived.of(buffer, measured(buffer, [condition, *sums.values()], reporter))
    calls = {name: name for name in condition.inputs if name in condition.calls}
    calls |= {name: one.inputs[0] for name, one in sums.items()}
    if top is not None and "total_reward" not in names:
        raise InputError(f"--top ranks episodes by their return, but {buffer.path} has no rewards")
    passing, returns, lengths, complete = [], [], [], 0
    for lines in scanner.pieces(scan(buffer, scanner.inputs, reporter)):
        passing.append(lines["complete"] & _passing(condition, lines, derived, calls))
        complete += int(np.count_nonzero(lines["complete"]))
        if top is not None:
            returns.append(lines["total_reward"][passing[-1]])
            lengths.append(lines["length"][passing[-1]].astype(np.uint32))
    kept = np.concatenate(passing)
    if not complete:
        raise InputError(
            f"{'--top' if where is None else '--episodes-where'} matches nothing: it takes complete episodes, and "
            f"{buffer.path} has only {counted(len(kept), 'fragment')}; --where picks rows"
        )
    if not kept.any():
        raise InputError(
            f"--episodes-where `{where}` matches none of the {counted(complete, 'complete episode')} of {buffer.path}, "
            "so the result would be empty"
        )
    if top is not None:
        kept[kept.copy()] = _top_episodes(returns, lengths if top_by == "rows" else None, top)
    left_out = f", and leaving out {counted(len(kept) - complete, 'fragment')}" if complete < len(kept) else ""
    reporter.note(f"taking {np.count_nonzero(kept):,} of {counted(complete, 'complete episode')}{left_out}")
    return Bitmask.of([kept])


def _passing(condition: Expression, lines: Block, derived: Derived, calls: dict[str, str]) -> Array:
    """A flag for each line. The inputs that are `calls` are read in its last row, a few megabytes at a time."""
    lasts = lines["first_row"] + lines["length"] - 1
    if not calls or not len(lasts):
        return np.zeros(0, bool) if calls else condition.evaluate(lines)
    found, size = [], block_rows(condition.types[name] for name in calls)
    for near in np.split(np.arange(len(lasts)), np.flatnonzero(np.diff(lasts // size)) + 1):
        rows = lasts[near]
        block = derived.read(rows[0], rows[-1] + 1, calls.values())
        own = {name: block[call][rows - rows[0]] for name, call in calls.items()}
        found.append(condition.evaluate({name: values[near] for name, values in lines.items()} | own))
    return np.concatenate(found)


def _top_episodes(returns: list[Array], lengths: list[Array] | None, share: float) -> Array:
    """A flag for each episode. With `lengths`, the share is of rows. Of equal returns the earlier wins; NaN is last."""
    ranking = np.argsort(-np.concatenate(returns), kind="stable")
    if lengths is None:
        count = math.floor(exact_decimal(share) * len(ranking))
    else:
        rows = np.cumsum(np.concatenate(lengths)[ranking], dtype=np.int64)
        count = int(np.searchsorted(rows, math.floor(exact_decimal(share) * int(rows[-1])), side="right"))
    best = np.zeros(len(ranking), bool)
    best[ranking[: max(count, 1)]] = True
    return best
