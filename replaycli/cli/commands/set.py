"""`replaycli set`."""

import os
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import File, Jobs, Output, Scheduler, with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def set(
    terminal: "Terminal",
    file: File,
    assignments: Annotated[
        list[str] | None, typer.Argument(metavar="'NAME = EXPR'...", help="Done in turn.", show_default=False)
    ] = None,
    output: Output = None,
    drop: Annotated[
        list[str] | None, typer.Option("--drop", metavar="NAME", help="Leave out this field or group. Can be repeated.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option("--partition", metavar="EXPR", help="Store this as the rule that marks the partition.")
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    **writing: Any,
) -> None:
    """Add, rewrite or drop fields, or store a partition rule.

    A field keeps its type, unless the expression starts with a cast such as float32(...).

    \b
    Examples:
      replaycli set buffer.h5 'rewards = rewards - 1'
      replaycli set buffer.h5 'costs = norm(obs[:2]) < 1' 'priorities = abs(rewards) + 0.01'
      replaycli set buffer.h5 --drop costs --partition 'rewards > 1'
    """
    import replaycli

    # A shell may have expanded a pattern into several names.
    more_files = list(takewhile(os.path.exists, assignments or []))
    path = terminal.pipes.dataset([file, *more_files])
    edited = replaycli.set(
        path,
        terminal.pipes.output_or_folder(output, path, sharded=writing["shard_size"] is not None),
        assignments=assignments and assignments[len(more_files) :],
        drop=drop,
        partition=partition,
        jobs=jobs,
        scheduler=scheduler,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(edited)
