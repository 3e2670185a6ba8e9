"""What the commands that only look share: a FILE that may be left out, and a place for pictures."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

if TYPE_CHECKING:
    from replaycli.cli.pipes import Pipes

DatasetToLookAt: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="A buffer, anything that convert reads, or - for standard input. Several files, a pattern or a folder are "
        "one dataset. By default, what is piped in, or else the only buffer in this folder.",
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
AsOne: TypeAlias = Annotated[
    bool, typer.Option("--as-one", help="Read the files as one dataset, and do not compare them.")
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


def default_output(pipes: "Pipes", source: Path | list[Path], ending: str) -> Path:
    """STEM + `ending` beside the source. A pipe has no folder of its own, so its files go to the current one."""
    from replaycli.inputs.opening import output_path
    from replaycli.store.paths import name_of

    return output_path(Path(name_of(source).name) if pipes.is_spooled(source) else source, None, ending)
