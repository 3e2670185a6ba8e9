"""What the commands that only look share: a FILE that may be left out, and a place for pictures."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

if TYPE_CHECKING:
    from replaycli.cli.pipes import Pipes

FileToLookAt: TypeAlias = Annotated[
    str | None,
    typer.Argument(
        metavar="FILE",
        help="A buffer, anything that convert reads, or - for standard input. "
        "By default, what is piped in, or else the only buffer in this folder.",
        show_default=False,
    ),
]
FilesToLookAt: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="Buffers to compare, anything that convert reads, or - for standard input. A folder or a quoted pattern "
        "is one dataset. By default, what is piped in, or else the only buffer in this folder.",
        show_default=False,
    ),
]
Picture: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="PNG",
        help="The picture: .png, .svg or .pdf, or - for standard output. By default, STEM.COMMAND.png.",
    ),
]


def default_output(pipes: "Pipes", source: Path, ending: str) -> Path:
    """STEM + `ending` beside the source. A pipe has no folder of its own, so its files go to the current one."""
    from replaycli.operations.files import output_path

    return output_path(Path(source.name) if pipes.is_spooled(source) else source, None, ending)
