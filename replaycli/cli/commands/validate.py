"""`replaycli validate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.looking import DatasetToLookAt
from replaycli.cli.options import Jobs, Scheduler

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def validate(
    terminal: "Terminal",
    files: DatasetToLookAt = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Find damage, bad values and broken episode boundaries.

    Each finding says what it would do to training, and gives the command that mends it. The exit code is 1 if there
    are errors, and with --strict if there are warnings. Another tool's file is judged by the values stored in it.

    \b
    Examples:
      replaycli validate buffer.h5
      replaycli validate old.pkl --json
    """
    import json

    import replaycli
    from replaycli.cli.views.validation import as_piped, validation_lines

    (path,) = terminal.pipes.datasets_to_look_at(files, terminal, as_one=True)
    report = replaycli.validate(path, jobs=jobs, scheduler=scheduler, reporter=terminal)
    if terminal.pipes.is_spooled(path):
        report = as_piped(report, terminal.pipes.renamed)
    print(json.dumps(report, indent=2) if as_json else "\n".join(validation_lines(report)), flush=True)
    if not report["valid"]:
        raise typer.Exit(1)
