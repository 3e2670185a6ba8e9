"""`replaycli convert`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.options import Force, Output

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def convert(
    terminal: "Terminal",
    source: Annotated[str, typer.Argument(metavar="SRC", help="The file to read, or - for standard input.")],
    output: Output = None,
    names: Annotated[
        str | None,
        typer.Option(
            "--map",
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
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Store floats as float16, float32 or float64.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show how the file would be read, and stop.")] = False,
    force: Force = False,
) -> None:
    """Turn another tool's buffer into a replaycli file.

    The layout is worked out from the data, and shown with its reasons. No code in a pickle is run.

    \b
    Examples:
      replaycli convert old.pkl -o buffer.h5
      replaycli convert old.pkl --map obs,action,reward,next_obs,mask
    """
    import replaycli

    path = terminal.pipes.input(source)
    terminal.mapping_is_result = dry_run
    conversion = replaycli.convert(
        path,
        None if dry_run else terminal.pipes.output(output, path),
        map=names,
        select=select,
        assume_ordered=assume_ordered,
        dtype=dtype,
        dry_run=dry_run,
        force=force,
        reporter=terminal,
    )
    if conversion.written is None:
        terminal.status("wrote nothing: this was a dry run")
    else:
        terminal.wrote(conversion.written)
