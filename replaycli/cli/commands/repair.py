"""`replaycli repair`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Output
from replaycli.cli.writing import with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def repair(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    time_limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Make each episode's Nth step a timeout: not a terminal, but an end."),
    ] = None,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Keep only the first of episodes with the same rows.")
    ] = False,
    drop_one_step: Annotated[bool, typer.Option("--drop-one-step", help="Drop the episodes of a single step.")] = False,
    **writing: Any,
) -> None:
    """Write a copy with what validate finds mended.

    Jumps in state become ends, shifted and inverted flags are put right, borrowed next observations are marked as
    unknown, and rows of padding, NaN or infinity are dropped. The default output is STEM.repair.h5.

    \b
    Examples:
      replaycli repair buffer.h5 -o mended.h5
      replaycli repair hopper.hdf5 --time-limit 1000
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    written = replaycli.repair(
        path,
        terminal.pipes.output(output, path, sharded=writing["shard_size"] is not None),
        time_limit=time_limit,
        drop_duplicates=drop_duplicates,
        drop_one_step=drop_one_step,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(written)
