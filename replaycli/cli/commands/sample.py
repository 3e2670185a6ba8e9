"""`replaycli sample`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.options import File, Force, Output, Seed

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def sample(
    terminal: "Terminal",
    file: File,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows to draw.")],
    output: Output = None,
    seed: Seed = None,
    no_replace: Annotated[bool, typer.Option("--no-replace", help="Draw no row twice.")] = False,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Draw only rows for which this is true.")] = None,
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Save only this field or group. Can be repeated.")
    ] = None,
    force: Force = False,
) -> None:
    """Draw a random batch of rows and save it as .npz.

    The archive, by default STEM.sample.npz, has one array for each field, and the rows' numbers as "indices". If next
    observations are saved, rows where they are unknown are not drawn, unless they are terminal.

    \b
    Examples:
      replaycli sample buffer.h5 --batch-size 256 -o batch.npz
      replaycli sample buffer.h5 --batch-size 64 --where 'costs > 0' --field obs --seed 1
    """
    import replaycli

    path = terminal.pipes.input(file)
    sampled = replaycli.sample(
        path,
        terminal.pipes.output(output, path),
        batch_size=batch_size,
        seed=seed,
        replace=not no_replace,
        where=where,
        fields=field or None,
        force=force,
        reporter=terminal,
    )
    terminal.wrote(sampled)
