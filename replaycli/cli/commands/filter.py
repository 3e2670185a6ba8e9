"""`replaycli filter`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Jobs, Output, Scheduler, with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def filter(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    where: Annotated[
        str | None, typer.Option("--where", metavar="EXPR", help="Keep the rows for which this is true.")
    ] = None,
    episodes_where: Annotated[
        str | None,
        typer.Option(
            "--episodes-where", metavar="EXPR", help="Keep episodes by total_reward, total_cost, length or terminated."
        ),
    ] = None,
    top: Annotated[
        float | None, typer.Option("--top", metavar="F", help="Keep this share of episodes with the highest returns.")
    ] = None,
    top_by: Annotated[
        str, typer.Option("--top-by", metavar="episodes|rows", help="What --top is a share of.")
    ] = "episodes",
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    **writing: Any,
) -> None:
    """Keep the rows or episodes that pass a rule.

    --episodes-where comes first, then --top, then --where. The first two take complete episodes only.

    \b
    Examples:
      replaycli filter buffer.h5 --top 0.1
      replaycli filter buffer.h5 --episodes-where 'total_cost <= 10' -o safe.h5
      replaycli filter buffer.h5 --where 'norm(obs[:2]) < 2'
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    edited = replaycli.filter(
        path,
        terminal.pipes.output_or_folder(output, path, sharded=writing["shard_size"] is not None),
        where=where,
        episodes_where=episodes_where,
        top=top,
        top_by=top_by,
        jobs=jobs,
        scheduler=scheduler,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(edited)
