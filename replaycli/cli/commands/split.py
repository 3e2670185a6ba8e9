"""`replaycli split`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Output, Seed, with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def split(
    terminal: "Terminal",
    files: Files,
    fraction: Annotated[float, typer.Option("--fraction", metavar="F", help="The share that goes to -o.")],
    output: Output = None,
    rest: Annotated[
        str | None, typer.Option("--rest", metavar="REST", help="Where the others go. By default, beside the input.")
    ] = None,
    by: Annotated[str, typer.Option("--by", metavar="episodes|rows", help="What is drawn and counted.")] = "episodes",
    contiguous: Annotated[
        bool, typer.Option("--contiguous", help="Take the first part from the start, not at random.")
    ] = False,
    group: Annotated[
        str | None,
        typer.Option("--group", metavar="FIELD", help="Keep the rows with one value of this field together."),
    ] = None,
    seed: Seed = None,
    **writing: Any,
) -> None:
    """Divide a dataset in two, with each episode on one side.

    Every row goes to exactly one output. Both outputs appear, or neither.

    \b
    Examples:
      replaycli split buffer.h5 --fraction 0.9 -o train.h5 --rest validation.h5
      replaycli split mix.h5 --fraction 0.5 --group source_ids -o a.h5 --rest b.h5
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    parts = replaycli.split(
        path,
        terminal.pipes.output(output, path, sharded=writing["shard_size"] is not None),
        terminal.pipes.output(rest, path, sharded=writing["shard_size"] is not None),
        fraction=fraction,
        by=by,
        contiguous=contiguous,
        group=group,
        seed=seed,
        reporter=terminal,
        **writing,
    )
    for part in parts:
        terminal.wrote(part)
