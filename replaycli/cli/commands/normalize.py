"""`replaycli normalize`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Output, with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def normalize(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Normalize this, not the observations. Can be repeated."),
    ] = None,
    stats_from: Annotated[
        str | None,
        typer.Option(
            "--stats-from", metavar="OTHER", help="Use another file's statistics, or those that it was normalized with."
        ),
    ] = None,
    **writing: Any,
) -> None:
    """Give each dimension a mean of 0 and a std of 1.

    A field and its next_ partner are normalized together. The statistics are stored in the output, under
    metadata/normalization, for use at evaluation.

    \b
    Examples:
      replaycli normalize train.h5
      replaycli normalize validation.h5 --stats-from train.h5
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    edited = replaycli.normalize(
        path,
        terminal.pipes.output(output, path, sharded=writing["shard_size"] is not None),
        fields=fields,
        stats_from=None if stats_from is None else terminal.pipes.input(stats_from),
        reporter=terminal,
        **writing,
    )
    terminal.wrote(edited)
