"""Arguments and options that several commands share."""

from typing import Annotated, TypeAlias

import typer

File: TypeAlias = Annotated[
    str, typer.Argument(metavar="FILE", help="A buffer, anything that convert reads, or - for standard input.")
]
Output: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="OUT",
        help="Where to write, or - for standard output. By default, beside the input.",
        show_default=False,
    ),
]
Force: TypeAlias = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Seed: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Seed of the random draws. Without it, one is drawn and shown.")
]
