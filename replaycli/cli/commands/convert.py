"""`convert`, for one source or many."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import replaycli
from replaycli.cli.command import command, forwarded
from replaycli.cli.options import Compression, Force, Jobs, Output, Scheduler, ShardSize, StoreOnce

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@command
def convert(
    terminal: "Terminal",
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="The files or folders to read, or - for standard input.")
    ],
    output: Output = None,
    map: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Say what each slot is (obs,action,reward,next_obs,mask), or name keys or columns (obs=obs_buf, "
            "obs=0:4). done is 1 where an episode ends, mask is 0 there, and - leaves a slot out.",
        ),
    ] = None,
    select: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the buffer is in a larger checkpoint: agent/memory.")
    ] = None,
    assume_ordered: Annotated[
        bool, typer.Option("--assume-ordered", help="Each row follows the last, though the states don't chain.")
    ] = False,
    unscale_actions: Annotated[
        bool, typer.Option("--unscale-actions", help="Map Stable-Baselines3's actions from [-1, 1] to their space.")
    ] = False,
    agents: Annotated[
        bool, typer.Option("--agents", help="An axis or a level holds agents, not environments: make joint rows.")
    ] = False,
    bandit: Annotated[bool, typer.Option("--bandit", help="Each row is a whole episode, which terminates.")] = False,
    layout: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read the source as this layout says, with no detection.")
    ] = None,
    save_layout: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write how the source is read as a text to edit, even on a refusal."),
    ] = None,
    pin: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Set one line of the layout, such as cursor=120. May be repeated."),
    ] = None,
    no_guess: Annotated[bool, typer.Option("--no-guess", help="Refuse whatever rests on custom alone.")] = False,
    time_limit: Annotated[
        int | None,
        typer.Option(metavar="N", help="An end after N steps is a timeout, and a longer run is cut every N steps."),
    ] = None,
    ends: Annotated[
        str | None,
        typer.Option(metavar="terminal|timeout", help="What an episode's last row is if it has no flag: a timeout."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="float16|float32|float64", help="Store floats in this type.")
    ] = None,
    resize: Annotated[
        str | None, typer.Option(metavar="HxW", help="Scale all pictures to this height and width, such as 96x128.")
    ] = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show how the file would be read, and stop.")] = False,
    force: Force = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Turn another tool's buffer into a replaycli file.

    The layout is worked out from the data, and shown with its reasons. No code in a pickle is run.

    \b
    Examples:
      replaycli convert old.pkl -o buffer.h5
      replaycli convert old.pkl --map obs,action,reward,next_obs,mask
      replaycli convert old.pkl --dry-run --save-layout old.layout
      replaycli convert runs/*/buffer.pkl -o converted/ --jobs 4
      replaycli convert frames.h5 --compression zstd --shard-size 1GB -o frames/
    """
    options = forwarded(locals(), "sources", "shard_size", "jobs", "scheduler")
    options["pin"] = pin or ()

    from replaycli.parallel.workers import workers

    terminal.mapping_is_result = dry_run
    if shard_size is None and _are_separate(sources, output):
        _convert_many(terminal, sources, output, {**options, "jobs": jobs, "scheduler": scheduler})
        return
    path = terminal.pipes.dataset(sources)
    target = None if dry_run else terminal.pipes.output(output, path, sharded=shard_size is not None)
    # One output is one task, but the flags are checked, and said to be idle.
    with workers(jobs, scheduler, terminal):
        written = replaycli.convert(path, target, shard_size=shard_size, **options).written
    if written is None:
        terminal.status("wrote nothing: this was a dry run")
    else:
        terminal.wrote(written)


def _are_separate(sources: list[str], output: str | None) -> bool:
    """Whether each input gets an output of its own. Our own files are joined if they are given one file to go to."""
    from replaycli.inputs.opening import is_ours
    from replaycli.inputs.outputs import names_folder
    from replaycli.store.paths import named_paths

    paths, to_folder = named_paths(sources), output is not None and names_folder(output)
    if to_folder or len(paths) == 1:
        return to_folder
    to_one_file = len(sources) == 1 if output is None else output == "-" or bool(Path(output).suffix)
    if to_one_file and all(map(is_ours, paths)):
        return False
    if to_one_file and output is not None:
        raise replaycli.UsageError("several inputs need a folder, as in -o converted/; replaycli merge makes one file")
    return True


def _convert_many(terminal: "Terminal", sources: list[str], output: str | None, options: dict[str, Any]) -> None:
    from replaycli.store.paths import named_paths

    paths = named_paths([terminal.pipes.input(source) for source in sources])
    outcomes = replaycli.convert_many(paths, output, **options)
    for outcome in outcomes:
        if outcome.error is not None:
            terminal.error(str(outcome.error))
        elif outcome.conversion is None:
            terminal.status(f"kept {outcome.output}: it was made from {outcome.source} already")
        elif outcome.conversion.written is not None:
            terminal.wrote(outcome.conversion.written)
    if failed := sum(outcome.error is not None for outcome in outcomes):
        raise replaycli.InputError(f"{failed:,} of {len(outcomes):,} inputs were not converted")
