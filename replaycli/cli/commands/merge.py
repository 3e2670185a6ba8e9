"""`replaycli merge`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaycli.cli.options import Seed, with_output_flags
from replaycli.errors import UsageError

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@with_output_flags
def merge(
    terminal: "Terminal",
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Buffers, or anything that convert reads. One may be -.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="Where to write, or - for standard output.")
    ],
    ratio: Annotated[
        str | None, typer.Option("--ratio", metavar="A,B,...", help="Each input's part of --size, such as 0.9,0.1.")
    ] = None,
    size: Annotated[
        int | None, typer.Option("--size", metavar="N", help="With --ratio: how many rows to write.")
    ] = None,
    common_fields: Annotated[
        bool, typer.Option("--common-fields", help="Leave out the fields that the inputs don't share.")
    ] = False,
    fill_fields: Annotated[
        bool,
        typer.Option(
            "--fill-fields",
            help="Keep extra fields that some inputs lack: as NaN there, or as 0 with NAME_known false.",
        ),
    ] = False,
    seed: Seed = None,
    **writing: Any,
) -> None:
    """Join datasets in order, or mix them in a ratio.

    Episodes stay apart, and source_ids says where each row came from. --ratio draws whole episodes at random, and cuts
    each input's last to reach its share exactly.

    \b
    Examples:
      replaycli merge medium.h5 expert.h5 -o medium-expert.h5
      replaycli merge random.h5 expert.h5 --ratio 0.9,0.1 --size 100000 -o mix.h5
    """
    import replaycli

    try:
        parts = None if ratio is None else [float(part) for part in ratio.split(",")]
    except ValueError:
        raise UsageError(f"--ratio takes numbers with commas between them, such as 0.9,0.1, not {ratio!r}") from None
    edited = replaycli.merge(
        [terminal.pipes.input(file) for file in files],
        terminal.pipes.output(output, sharded=writing["shard_size"] is not None) or output,
        ratio=parts,
        size=size,
        common_fields=common_fields,
        fill_fields=fill_fields,
        seed=seed,
        reporter=terminal,
        **writing,
    )
    terminal.wrote(edited)
