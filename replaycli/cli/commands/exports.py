"""`sample` and `export`, which write other formats than ours."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import replaycli
from replaycli.cli.command import command, forwarded
from replaycli.cli.options import Files, Force, Output, Seed
from replaycli.errors import UsageError

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@command
def sample(
    terminal: "Terminal",
    files: Files,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows to draw.")],
    output: Output = None,
    seed: Seed = None,
    no_replace: Annotated[bool, typer.Option("--no-replace", help="Draw no row twice.")] = False,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Draw only rows for which this is true.")] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Save only this field or group. Can be repeated."),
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
            help="Rows around each drawn row: steps:32, steps:32,pad, nstep:3,gamma=0.99, frames:4, episodes:5, "
            "episodes:5,same=FIELD or goals:FIELD. A + joins several: frames:4+nstep:3.",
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
    options = forwarded(locals(), "no_replace")
    path = terminal.pipes.dataset(files)
    terminal.wrote(replaycli.sample(path, terminal.pipes.output(output, path), replace=not no_replace, **options))


@command
def export(
    terminal: "Terminal",
    files: Files,
    to: Annotated[
        str, typer.Option(metavar="d4rl|minari|lerobot|zarr|npz|pickle|parquet|csv", help="The format to write.")
    ],
    output: Output = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="list|deque|flags|pair|episodes",
            help="Of a pickle: list (the default) or deque of rows, flags (rows, violation flags), "
            "pair (safe rows, violating rows), or episodes (a list of lists).",
        ),
    ] = None,
    map: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="The slots or columns to write, in order (obs,action,reward,next_obs,mask) or with keys "
            "(obs=state,action=act). done is 1 at a terminal, and mask is 0 there.",
        ),
    ] = None,
    truncate: Annotated[
        bool,
        typer.Option(
            "--truncate",
            help="Where the format can't hold them, end episodes at gaps and unflagged resets, and leave out rows with "
            "no next observation.",
        ),
    ] = False,
    dataset_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="Of a Minari dataset, such as lab/walker-v0. By default, its path below Minari's root, or the "
            "folder's name in the namespace that the data came from.",
        ),
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(metavar="N", help="Of a LeRobot dataset: the steps a second. By default, the card's."),
    ] = None,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Of a LeRobot dataset: keep every pixel, in pictures instead of videos.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a buffer in another tool's format.

    What the format can't hold is named, and what would come out wrong is refused. A Minari dataset is a folder. It
    takes its spaces, its environment and its reference scores from the card, which set --meta fills.

    \b
    Examples:
      replaycli export buffer.h5 --to d4rl -o buffer.hdf5
      replaycli export buffer.h5 --to minari -o ~/.minari/datasets/walker-v0
      replaycli export buffer.h5 --to zarr -o replay.zarr
      replaycli export buffer.h5 --to pickle --layout deque --map obs,action,reward,next_obs,mask
    """
    options = forwarded(locals())
    is_folder = to in ("minari", "lerobot", "zarr")
    if is_folder and output == "-":
        raise UsageError(f"--to {to} writes a folder, which can't go through a pipe; give -o FOLDER")
    path = terminal.pipes.dataset(files)
    target = Path(output) if is_folder and output else terminal.pipes.output(output, path)
    terminal.wrote(replaycli.export(path, target, **options))
