"""`heatmap`, `plot` and `report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

import replaycli
from replaycli.cli.command import command, forwarded
from replaycli.cli.options import AsOne, By, FilesToLookAt, Jobs, Picture, Scheduler
from replaycli.errors import UsageError
from replaycli.reporting import byte_size, counted

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


Limits: TypeAlias = tuple[float, float] | None
Title: TypeAlias = Annotated[str | None, typer.Option(metavar="TEXT", help="The title, or '' for none.")]
Labels: TypeAlias = Annotated[
    list[str] | None, typer.Option("--label", metavar="TEXT", help="What to call a file. Give one for each, in order.")
]
XLabel: TypeAlias = Annotated[str | None, typer.Option(metavar="TEXT", help="The name of the x axis.")]
YLabel: TypeAlias = Annotated[str | None, typer.Option(metavar="TEXT", help="The name of the y axis.")]
Size: TypeAlias = Annotated[
    tuple[float, float] | None, typer.Option(metavar="W H", help="The picture's exact width and height, in inches.")
]


@command
def heatmap(
    terminal: "Terminal",
    files: FilesToLookAt = None,
    x: Annotated[
        str | None, typer.Option(metavar="EXPR", help="What runs across: a number or text. By default, obs[0].")
    ] = None,
    y: Annotated[str | None, typer.Option(metavar="EXPR", help="What runs up. By default, obs[1].")] = None,
    pca: Annotated[
        bool, typer.Option("--pca", help="Use the observations' first two principal components as the axes.")
    ] = False,
    bins: Annotated[
        int | None,
        typer.Option(metavar="N", help="Bins on each axis. By default 50, or one for each whole number or label."),
    ] = None,
    range: Annotated[
        Limits, typer.Option(metavar="LO HI", help="The range of both axes. By default, the data's own.")
    ] = None,
    x_range: Annotated[Limits, typer.Option(metavar="LO HI", help="The range of x alone.")] = None,
    y_range: Annotated[Limits, typer.Option(metavar="LO HI", help="The range of y alone.")] = None,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Count only the rows where this holds.")] = None,
    value: Annotated[
        str | None, typer.Option(metavar="EXPR", help="Colour each cell by the mean of this, such as rewards.")
    ] = None,
    by: By = None,
    by_partition: Annotated[
        bool, typer.Option("--by-partition", help="Draw the safe rows beside the violating ones.")
    ] = False,
    slices: Annotated[
        int | None, typer.Option(metavar="N", help="Draw N periods of training, by serial or else by row.")
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Of two maps, also draw the second minus the first.")] = False,
    log: Annotated[bool, typer.Option("--log", help="Colour on a log scale, which brings out rare cells.")] = False,
    title: Title = None,
    labels: Labels = None,
    xlabel: XLabel = None,
    ylabel: YLabel = None,
    size: Size = None,
    output: Picture = None,
    csv: Annotated[
        str | None,
        typer.Option(
            "--csv", metavar="CSV", help="The counts, or - for standard output. By default, beside the picture."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a CSV or STEM.heatmap.png that is not as heatmap wrote it.")
    ] = False,
    as_one: AsOne = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Draw how often each state is visited.

    Writes a picture, and a CSV with a line for each cell: its lower edges, or labels, and its count. Several files
    are drawn side by side, on shared axes and one colour scale.

    \b
    Examples:
      replaycli heatmap buffer.h5
      replaycli heatmap buffer.h5 --where 'costs > 0' --log -o hazards.pdf
      replaycli heatmap buffer.h5 --x 'abs(obs[0])' --y 'norm(act)' --range 0 4
      replaycli heatmap buffer.h5 --value 'costs > 0'
      replaycli heatmap random.h5 expert.h5 --diff
      replaycli heatmap mix.h5 --by source_ids
    """
    options = forwarded(locals(), "csv", "as_one")

    from replaycli.cli.pipes import PIPE
    from replaycli.store.temporary import scratch

    if output == csv == PIPE:
        raise UsageError("only one of -o and --csv can be -")
    pipes = terminal.pipes
    paths = pipes.datasets_to_look_at(files, terminal, as_one=as_one)
    picture = pipes.output(output) or pipes.default_output(paths[0], ".heatmap.png")
    table: Path | str | None = csv
    if csv == PIPE:
        # Unlike a picture, the CSV may go to a terminal.
        table = pipes.enter_context(scratch(folder=True)) / "counts.csv"
    elif csv is None and output == PIPE:
        table = pipes.default_output(paths[0], ".heatmap.csv")
    drawn = replaycli.heatmap(paths, picture, csv=table, **options)
    if csv == PIPE:
        print(drawn.csv.read_text("utf-8"), end="")
    elif sys.stdout.isatty() and not terminal.quiet:
        from replaycli.cli.views.heatmap import show_preview

        show_preview(terminal.stdout, drawn, log=log)
    rows, cells = int(drawn.counts.sum()), " x ".join(map(str, drawn.counts.shape))
    visited = int((drawn.counts > 0).sum())
    written = drawn.picture if csv == PIPE else f"{drawn.picture} and {drawn.csv}"
    terminal.status(f"wrote {written}: {counted(rows, 'row')} in {visited:,} of {cells} cells")


@command
def plot(
    terminal: "Terminal",
    files: FilesToLookAt = None,
    kind: Annotated[str, typer.Option(metavar="returns|cost-return|fields|episode", help="What to draw.")] = "returns",
    fields: Annotated[
        list[str] | None,
        typer.Option(
            "--field",
            metavar="NAME",
            help="For fields and episode: a field or an expression to draw. Can be repeated. "
            "By default, observations, actions, rewards and costs, and for an episode the other fields too.",
        ),
    ] = None,
    by: By = None,
    bins: Annotated[int | None, typer.Option(metavar="N", help="Bins in each histogram.")] = None,
    cost_limit: Annotated[
        float | None, typer.Option(metavar="C", help="For cost-return: mark this episode cost with a line.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Put the histograms' heights on a log scale.")] = False,
    episode: Annotated[
        int | None,
        typer.Option(metavar="N", help="For episode: its number in inspect --episodes; -1 is the last. By default, 0."),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(metavar="N", help="For a movie: steps a second. By default the card's fps, or 10.")
    ] = None,
    title: Title = None,
    labels: Labels = None,
    xlabel: XLabel = None,
    ylabel: YLabel = None,
    size: Size = None,
    output: Picture = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a STEM.plot.png that plot did not draw.")] = False,
    as_one: AsOne = False,
) -> None:
    """Draw distributions of episodes or fields, or one episode.

    \b
    Kinds:
      returns      histograms of the episodes' returns, costs and lengths
      cost-return  a point for each episode, with cost across and return up
      fields       a histogram for each dimension
      episode      each dimension over time, and frames; or a .gif or .mp4

    \b
    Examples:
      replaycli plot random.h5 expert.h5 -o returns.pdf
      replaycli plot mix.h5 --by source_ids
      replaycli plot buffer.h5 --kind cost-return --cost-limit 10
      replaycli plot buffer.h5 --kind fields --field actions
      replaycli plot cameras.h5 --kind episode --episode 3 -o episode.mp4
      replaycli plot a.h5 b.h5 --label BC --label CQL --size 3.3 2.5 -o returns.pdf
    """
    options = forwarded(locals(), "as_one")
    pipes = terminal.pipes
    paths = pipes.datasets_to_look_at(files, terminal, as_one=as_one)
    picture = pipes.output(output) or pipes.default_output(paths[0], ".plot.png")
    replaycli.plot(paths, picture, **options)
    terminal.status(f"wrote {picture}")


@command
def report(
    terminal: "Terminal",
    files: FilesToLookAt = None,
    episodes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N,N-M",
            help="The episodes to hold, by their numbers in the report's table; -1 is the last. "
            "By default the best, worst, typical and random ones, and those with findings.",
        ),
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option(
            "--field", metavar="NAME", help="A field or an expression to show of each episode. Can be repeated."
        ),
    ] = None,
    x: Annotated[str | None, typer.Option(metavar="EXPR", help="What runs across the map.")] = None,
    y: Annotated[str | None, typer.Option(metavar="EXPR", help="What runs up the map.")] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="The title. By default, the files' names.")] = None,
    labels: Labels = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="HTML", help="The page, or - for standard output. By default, STEM.report.html."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not an earlier report.")] = False,
    as_one: AsOne = False,
) -> None:
    """Write a page for browsing and playing episodes.

    It is one HTML file of under 25 MB, which needs no server and no network. It has an overview with validate's
    findings, a table of the episodes, and chosen episodes in full. Several files stand side by side.

    \b
    Examples:
      replaycli report buffer.h5
      replaycli report random.h5 expert.h5 -o compared.html
      replaycli report cameras.h5 --episodes 3,17,40-45
    """
    options = forwarded(locals(), "as_one")
    options["episodes"] = ",".join(episodes) if episodes else None
    pipes = terminal.pipes
    paths = pipes.datasets_to_look_at(files, terminal, as_one=as_one)
    made = replaycli.report(paths, pipes.output(output) or pipes.default_output(paths[0], ".report.html"), **options)
    held, total = sum(map(len, made.episodes)), counted(sum(made.totals), "episode")
    terminal.status(f"wrote {made.path}: {byte_size(made.bytes)}, holding {held:,} of {total}")
