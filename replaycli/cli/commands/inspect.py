"""`replaycli inspect`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.looking import FileToLookAt

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def inspect(
    terminal: "Terminal",
    file: FileToLookAt = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each dimension's statistics too.")] = False,
) -> None:
    """Show a buffer's fields, episodes and history.

    Statistics are of the finite values. Returns, costs and lengths are of the complete episodes only.

    \b
    Examples:
      replaycli inspect buffer.h5
      replaycli inspect old.pkl --json
    """
    import json

    import replaycli
    from replaycli.cli.views.inspection import inspection_lines

    (path,) = terminal.pipes.inputs_to_look_at(None if file is None else [file], terminal)
    report = replaycli.inspect(path, reporter=terminal)
    report["file"] = terminal.pipes.renamed(report["file"])
    print(json.dumps(report, indent=2, allow_nan=False) if as_json else "\n".join(inspection_lines(report)))
