"""`replaycli convert`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.options import Force, Output

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def convert(
    terminal: "Terminal",
    source: Annotated[str, typer.Argument(metavar="SRC", help="The file to read, or - for standard input.")],
    output: Output = None,
    force: Force = False,
) -> None:
    """Turn another tool's buffer into a replaycli file."""
    import replaycli

    path = terminal.pipes.input(source)
    terminal.wrote(replaycli.convert(path, terminal.pipes.output(output, path), force=force, reporter=terminal))
