"""`replaycli sample`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.options import Files, Force, Output, Seed

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def sample(
    terminal: "Terminal",
    files: Files,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows to draw.")],
    output: Output = None,
    seed: Seed = None,
    no_replace: Annotated[bool, typer.Option("--no-replace", help="Draw no row twice.")] = False,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Draw only rows for which this is true.")] = None,
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Save only this field or group. Can be repeated.")
    ] = None,
    strategy: Annotated[
        str | None,
        typer.Option(
            metavar="uniform|prioritized|partitioned",
            help="How rows are drawn. By default, the first that fits the flags.",
        ),
    ] = None,
    partition_fraction: Annotated[
        float | None,
        typer.Option(metavar="F", help="The partition's share of the batch. By default, its share of the rows."),
    ] = None,
    partition: Annotated[
        str | None, typer.Option(metavar="EXPR", help="The partition's rows. By default, the file's own: costs > 0.")
    ] = None,
    alpha: Annotated[
        float | None, typer.Option(metavar="A", help="The power of the priorities: 0.6 for the prioritized strategy.")
    ] = None,
    beta: Annotated[float | None, typer.Option(metavar="B", help="The power of the weights: by default, 0.4.")] = None,
    normalize: Annotated[
        str | None,
        typer.Option(metavar="global|batch", help="Whose largest weight is 1: by default, that of all rows."),
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(
            metavar="KIND:N",
            help="Rows around each drawn row: steps:32, steps:32,pad, nstep:3,gamma=0.99, frames:4, episodes:5 or "
            "episodes:5,same=FIELD.",
        ),
    ] = None,
    allow_short: Annotated[
        bool, typer.Option("--allow-short", help="With --no-replace, save fewer rows if there are too few.")
    ] = False,
    force: Force = False,
) -> None:
    """Draw a random batch of rows and save it as .npz.

    The archive, by default STEM.sample.npz, has one array for each field, and the rows' numbers as "indices". If next
    observations are saved, rows where they are unknown are not drawn, unless they are terminal.

    \b
    Examples:
      replaycli sample buffer.h5 --batch-size 256 -o batch.npz
      replaycli sample buffer.h5 --batch-size 64 --where 'costs > 0' --field obs --seed 1
      replaycli sample buffer.h5 --batch-size 100 --strategy partitioned --partition-fraction 0.25
      replaycli sample buffer.h5 --batch-size 16 --strategy prioritized --window steps:32
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    sampled = replaycli.sample(
        path,
        terminal.pipes.output(output, path),
        batch_size=batch_size,
        seed=seed,
        replace=not no_replace,
        where=where,
        fields=field or None,
        strategy=strategy,
        partition_fraction=partition_fraction,
        partition=partition,
        alpha=alpha,
        beta=beta,
        normalize=normalize,
        window=window,
        allow_short=allow_short,
        force=force,
        reporter=terminal,
    )
    terminal.wrote(sampled)
