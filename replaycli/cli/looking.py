"""The FILE argument of the commands that only look, which may be left out."""

from typing import Annotated, TypeAlias

import typer

FileToLookAt: TypeAlias = Annotated[
    str | None,
    typer.Argument(
        metavar="FILE",
        help="A buffer, anything that convert reads, or - for standard input. "
        "By default, what is piped in, or else the only buffer in this folder.",
        show_default=False,
    ),
]
