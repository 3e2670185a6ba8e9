"""`replaycli export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.options import Files, Force, Output

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def export(
    terminal: "Terminal",
    files: Files,
    to: Annotated[str, typer.Option("--to", metavar="d4rl|minari|npz|pickle|parquet|csv", help="The format to write.")],
    output: Output = None,
    layout: Annotated[
        str | None,
        typer.Option(
            "--layout",
            metavar="list|deque|flags|pair|episodes",
            help="Of a pickle: list (the default) or deque of rows, flags (rows, violation flags), "
            "pair (safe rows, violating rows), or episodes (a list of lists).",
        ),
    ] = None,
    names: Annotated[
        str | None,
        typer.Option(
            "--map",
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
            "--dataset-id",
            metavar="ID",
            help="Of a Minari dataset, such as lab/walker-v0. By default, its path below Minari's root, or the "
            "folder's name in the namespace that the data came from.",
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write a buffer in another tool's format.

    What the format can't hold is named, and what would come out wrong is refused. A Minari dataset is a folder.

    \b
    Examples:
      replaycli export buffer.h5 --to d4rl -o buffer.hdf5
      replaycli export buffer.h5 --to minari -o ~/.minari/datasets/walker-v0
      replaycli export buffer.h5 --to pickle --layout deque --map obs,action,reward,next_obs,mask
    """
    import replaycli
    from replaycli.errors import UsageError

    if to == "minari" and output == "-":
        raise UsageError("a Minari dataset is a folder, which can't go through a pipe; give -o FOLDER")
    source = terminal.pipes.dataset(files)
    path = Path(output) if to == "minari" and output else terminal.pipes.output(output, source)
    written = replaycli.export(
        source,
        path,
        to=to,
        layout=layout,
        map=names,
        truncate=truncate,
        dataset_id=dataset_id,
        force=force,
        reporter=terminal,
    )
    terminal.wrote(written)
