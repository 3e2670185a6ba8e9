"""`replaycli.split`: two files that share no row and miss none."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from replaycli.arguments import check_choice, checked_share, nearest_count
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_parts
from replaycli.edits.plan import scan
from replaycli.edits.selection import Bitmask, RandomKeys, Selection, count_episodes, rows_of_episodes
from replaycli.episodes.succession import same_episode, with_previous_row
from replaycli.errors import InputError, OutputError, UsageError
from replaycli.reporting import Reporter, counted, operation
from replaycli.schema import Block
from replaycli.seeds import resolve_seed
from replaycli.store.atomic import atomic_outputs
from replaycli.store.buffer import Buffer, field_names
from replaycli.store.paths import PathLike, Sources, named_paths
from replaycli.store.sharding.sets import atomic_shard_folders
from replaycli.store.storage import Storage
from replaycli.store.verifier import Verifier


@operation
def split(
    source: Sources,
    output: PathLike | None = None,
    rest: PathLike | None = None,
    *,
    fraction: float,
    by: str = "episodes",
    contiguous: bool = False,
    group: str | None = None,
    seed: int | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> tuple[Edited, Edited]:
    """Write `fraction` of the episodes to `output`, and the others to `rest`. Both appear, or neither.

    `by="rows"` counts rows instead, and `group` counts the values of that field, keeping the rows of each together.
    They are drawn at random, or with `contiguous` taken from the start. The outputs are by default `STEM.split.h5` and
    `STEM.rest.h5`, and `force=True` replaces existing ones.
    """
    reporter = reporter or Reporter()
    fraction = checked_share(fraction, "--fraction", one=False)
    check_choice(by, "--by", "episodes", "rows")
    storage = Storage.asked(compression, store_once)
    destinations = [Destination.of(source, output, ".split.h5", storage, shard_size, force)]
    try:
        destinations.append(Destination.of(source, rest, ".rest.h5", storage, shard_size, force))
    except OutputError as error:
        raise OutputError(f"{error} (for this part, with --rest)") from None
    paths = [destination.path for destination in destinations]
    if paths[0].resolve() == paths[1].resolve():
        raise UsageError(f"-o and --rest both name {paths[0]}; the two parts need a file each")
    with open_rows(source, reporter) as buffer:
        seed = None if contiguous else resolve_seed(seed, reporter)
        first = _first_part(buffer, fraction, by, group, seed, reporter)
        options = {"fraction": fraction, "by": by == "rows" and by, "contiguous": contiguous, "group": group}
        metadata = metadata_with_step(buffer, "split", options, seed=seed)
        verifier = Verifier()

        def save_part(number: int, temporary: Path, kept: Bitmask) -> Edited:
            step = {**metadata.history[-1], "part": ("first", "rest")[number]}
            saved = save_parts(
                replace(destinations[number], path=temporary, force=True),
                [(buffer, Selection.of(buffer.fields, kept))],
                buffer.metadata.after(step),
                reporter,
                verifier=verifier,
            )
            return replace(saved, path=paths[number])

        atomic = atomic_outputs if destinations[0].shard_size is None else atomic_shard_folders
        # A kill may come between the two renames, so the input is replaced only once its other rows are safe.
        inputs = [path.resolve() for path in named_paths(source)]
        in_order = sorted(paths, key=lambda path: _holds_input(path.resolve(), inputs))
        with atomic(in_order, force=destinations[0].force) as temporaries:
            drafts = dict(zip(in_order, temporaries, strict=True))
            return save_part(0, drafts[paths[0]], first), save_part(1, drafts[paths[1]], ~first)


def _holds_input(output: Path, inputs: list[Path]) -> bool:
    return any(output.is_relative_to(path) or path.is_relative_to(output) for path in inputs)


def _first_part(
    buffer: Buffer, fraction: float, by: str, group: str | None, seed: int | None, reporter: Reporter
) -> Bitmask:
    """The rows of the first output. Without a seed, they are taken from the start."""

    def choose(total: int, unit: str) -> Bitmask:
        count = nearest_count(fraction, total)
        if count in (0, total):
            way_out = "; --by rows splits within episodes" if unit == "episode" else ""
            raise InputError(
                f"--fraction {fraction:g} of the {counted(total, unit)} of {buffer.path} is {count:,}, "
                f"so {'--rest' if count else 'the first part'} would be empty{way_out}"
            )
        reporter.note(f"splitting {counted(total, unit)} into {count:,} and {total - count:,}")
        if seed is None:
            return Bitmask.all(total).keep_first(count)
        return RandomKeys(seed, "split").draw(count, Bitmask.all(total))

    if group is None and by == "rows":
        return choose(len(buffer), "row")
    if group is None:
        return rows_of_episodes(buffer, choose(count_episodes(buffer, reporter), "episode"), reporter)
    names, numbers, start = field_names(buffer, [group]), dict[bytes, int](), 0
    for block in with_previous_row(_group_numbers(buffer, names, numbers, reporter)):
        changes = (np.diff(block["groups"]) != 0) & same_episode(block)
        if by == "episodes" and changes.any():
            raise InputError(
                f"{buffer.path}: {group} changes within an episode in row {start + changes.argmax() + 1}, so groups "
                "and episodes can't both stay whole; add --by rows to let episodes be cut"
            )
        start += len(changes)
    chosen = choose(len(numbers), "group").unpack(0, len(numbers))
    return Bitmask.of(chosen[block["groups"]] for block in _group_numbers(buffer, names, numbers, reporter))


def _group_numbers(buffer: Buffer, names: list[str], numbers: dict[bytes, int], reporter: Reporter) -> Iterator[Block]:
    """Blocks of `episode_ids` and `groups`. `numbers` gains each value of these fields as it first appears."""
    for block in scan(buffer, [*names, "episode_ids"], reporter):
        ids = block["episode_ids"]
        # Adding False keeps the type, and turns -0.0 into 0.0.
        raw = np.hstack([(block[name] + False).reshape(len(ids), -1).view(np.uint8) for name in names])
        values = raw.view(f"V{raw.shape[1]}")[:, 0]
        starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
        groups = [numbers.setdefault(value, len(numbers)) for value in values[starts].tolist()]
        yield {"episode_ids": ids, "groups": np.repeat(groups, np.diff(starts, append=len(ids)))}
