"""`replaycli noise`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Files, Jobs, Output, Scheduler, Seed, with_output_flags

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def noise(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    std: Annotated[
        float | None, typer.Option("--std", metavar="S", help="Gaussian noise of this standard deviation.")
    ] = None,
    uniform: Annotated[
        float | None, typer.Option("--uniform", metavar="W", help="Uniform noise within plus or minus W.")
    ] = None,
    mean: Annotated[float, typer.Option("--mean", metavar="M", help="The centre of the noise.")] = 0.0,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Noise this, not the observations. Can be repeated."),
    ] = None,
    rate: Annotated[
        float | None, typer.Option("--rate", metavar="R", help="Hit this share of rows; corrupted marks those changed.")
    ] = None,
    relative: Annotated[bool, typer.Option("--relative", help="Multiply the noise by each dimension's std.")] = False,
    linked: Annotated[
        bool, typer.Option("--linked", help="Noise next_ fields too, with one draw for each state.")
    ] = False,
    mode: Annotated[
        str, typer.Option("--mode", metavar="add|replace", help="Add the noise, or overwrite with it.")
    ] = "add",
    clip: Annotated[
        tuple[float, float] | None,
        typer.Option("--clip", metavar="LO HI", help="Keep the noised values in this range."),
    ] = None,
    seed: Seed = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    **writing: Any,
) -> None:
    """Add noise to the observations, or to other fields.

    Types are kept: integers are rounded, and stop at their limits. Other fields stay bit for bit.

    \b
    Examples:
      replaycli noise buffer.h5 --std 0.1 --seed 0
      replaycli noise buffer.h5 --std 0.05 --relative --linked
      replaycli noise buffer.h5 --field rewards --uniform 30 --mode replace --rate 0.3
    """
    import replaycli

    path = terminal.pipes.dataset(files)
    edited = replaycli.noise(
        path,
        terminal.pipes.output_or_folder(output, path, sharded=writing["shard_size"] is not None),
        std=std,
        uniform=uniform,
        mean=mean,
        fields=fields,
        rate=rate,
        relative=relative,
        linked=linked,
        mode=mode,
        clip=clip,
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(edited)
