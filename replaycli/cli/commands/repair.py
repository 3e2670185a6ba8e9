"""`replaycli repair`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Output, with_output_flags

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
    keep_terminals: Annotated[
        bool, typer.Option("--keep-terminals", help="With --time-limit, leave a terminal on that step as it is.")
    ] = False,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Keep only the first of episodes with the same rows.")
    ] = False,
    drop_one_step: Annotated[bool, typer.Option("--drop-one-step", help="Drop the episodes of a single step.")] = False,
    mend: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Mend a check's findings without proof, such as jumps. Can be repeated."),
    ] = None,
    **writing: Any,
) -> None:
    """Write a copy with what validate finds mended.

    Only what the evidence proves is changed. Jumps in state become ends, shifted and inverted flags are put right,
    borrowed next observations are marked as unknown, and padding, reset rows and rows with NaN or infinity in a core
    field are dropped. The default output is STEM.repair.h5.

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
        keep_terminals=keep_terminals,
        drop_duplicates=drop_duplicates,
        drop_one_step=drop_one_step,
        mend=mend,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(written)
