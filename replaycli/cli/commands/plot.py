"""`replaycli plot`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.looking import AsOne, FilesToLookAt, Picture, default_output

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def plot(
    terminal: "Terminal",
    files: FilesToLookAt = None,
    kind: Annotated[
        str, typer.Option("--kind", metavar="returns|cost-return|fields", help="What to draw.")
    ] = "returns",
    fields: Annotated[
        list[str] | None,
        typer.Option(
            "--field",
            metavar="NAME",
            help="For fields: a field or an expression to draw. Can be repeated. "
            "By default, observations, actions, rewards and costs.",
        ),
    ] = None,
    bins: Annotated[int | None, typer.Option(metavar="N", help="Bins in each histogram.")] = None,
    cost_limit: Annotated[
        float | None, typer.Option(metavar="C", help="For cost-return: mark this episode cost with a line.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Put the histograms' heights on a log scale.")] = False,
    output: Picture = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a STEM.plot.png that plot did not draw.")] = False,
    as_one: AsOne = False,
) -> None:
    """Draw distributions of episodes or fields.

    \b
    Kinds:
      returns      histograms of the episodes' returns, costs and lengths
      cost-return  a point for each episode, with cost across and return up
      fields       a histogram for each dimension

    \b
    Examples:
      replaycli plot random.h5 expert.h5 -o returns.pdf
      replaycli plot buffer.h5 --kind cost-return --cost-limit 10
      replaycli plot buffer.h5 --kind fields --field actions
    """
    import replaycli

    pipes = terminal.pipes
    paths = pipes.datasets_to_look_at(files, terminal, as_one=as_one)
    picture = pipes.output(output) or default_output(pipes, paths[0], ".plot.png")
    replaycli.plot(
        paths,
        picture,
        kind=kind,
        fields=fields,
        bins=bins,
        cost_limit=cost_limit,
        log=log,
        force=force,
        reporter=terminal,
    )
    terminal.status(f"wrote {picture}")
