"""`replaycli subsample`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Jobs, Output, Scheduler, Seed, with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def subsample(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    size: Annotated[int | None, typer.Option("--size", metavar="N", help="How many to keep.")] = None,
    fraction: Annotated[
        float | None, typer.Option("--fraction", metavar="F", help="The share to keep, such as 0.1.")
    ] = None,
    by: Annotated[str, typer.Option("--by", metavar="rows|episodes", help="What is drawn and counted.")] = "rows",
    per_partition: Annotated[
        bool, typer.Option("--per-partition", help="Keep up to that many on each side of the partition.")
    ] = False,
    strategy: Annotated[
        str, typer.Option("--strategy", metavar="uniform|prioritized|partitioned", help="How rows are drawn.")
    ] = "uniform",
    partition_fraction: Annotated[
        float | None,
        typer.Option(
            "--partition-fraction", metavar="F", help="With partitioned: the partition's share of the result."
        ),
    ] = None,
    alpha: Annotated[
        float | None,
        typer.Option("--alpha", metavar="A", help="With prioritized: the power of the priorities; by default 0.6."),
    ] = None,
    seed: Seed = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    **writing: Any,
) -> None:
    """Keep a random part of the rows or episodes.

    They are drawn without replacement, and keep their order and values. zip is another name for this command.

    \b
    Examples:
      replaycli subsample buffer.h5 --size 1000 --seed 0
      replaycli subsample buffer.h5 --fraction 0.1 --by episodes
      replaycli zip buffer.h5 --size 500 --per-partition -o small.h5
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    edited = replaycli.subsample(
        path,
        terminal.pipes.output_or_folder(output, path, sharded=writing["shard_size"] is not None),
        size=size,
        fraction=fraction,
        by=by,
        per_partition=per_partition,
        strategy=strategy,
        partition_fraction=partition_fraction,
        alpha=alpha,
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(edited)
