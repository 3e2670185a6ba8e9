"""`replaycli inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replaycli.cli.looking import AsOne, FilesToLookAt
from replaycli.cli.options import Jobs, Scheduler
from replaycli.errors import UsageError

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


def inspect(
    terminal: "Terminal",
    files: FilesToLookAt = None,
    episodes: Annotated[bool, typer.Option("--episodes", help="List each episode and fragment.")] = False,
    head: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show the first N rows, or with --episodes, episodes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each dimension's statistics too.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the list of --episodes or --head as CSV.")] = False,
    as_one: AsOne = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Show fields, episodes and history, or compare buffers.

    Statistics are of the finite values. Returns, costs and lengths are of the complete episodes only.

    \b
    Examples:
      replaycli inspect buffer.h5
      replaycli inspect random.h5 expert.h5
      replaycli inspect buffer.h5 --episodes --csv > episodes.csv
      replaycli inspect old.pkl --head 5
    """
    if as_csv:
        _check_csv(files or [], is_list=episodes or head is not None, as_json=as_json)
    paths = terminal.pipes.datasets_to_look_at(files, terminal, as_one=as_one)
    if episodes or head is not None:
        from replaycli.cli.views.listing import show_list

        if jobs is not None or scheduler is not None:
            terminal.note("a list is printed as it is read, so it uses no workers")
        form = "csv" if as_csv else "json" if as_json else "text"
        show_list(paths, terminal, episodes=episodes, head=head, form=form)
    else:
        _show_report(paths, terminal, jobs, scheduler, as_json=as_json)


def _check_csv(files: list[str], *, is_list: bool, as_json: bool) -> None:
    if as_json:
        raise UsageError("give --csv or --json, not both")
    if not is_list:
        raise UsageError("--csv prints a list: add --episodes, or --head N for rows")
    for name in files:
        if name.endswith(".csv") and not Path(name).exists():
            raise UsageError(f"{name}: no such file; --csv prints to standard output, so to write one, add > {name}")


def _show_report(
    paths: list[Path | list[Path]], terminal: "Terminal", jobs: int | None, scheduler: str | None, *, as_json: bool
) -> None:
    import json

    import replaycli

    source = paths[0] if len(paths) == 1 and isinstance(paths[0], Path) else paths
    result = replaycli.inspect(source, jobs=jobs, scheduler=scheduler, reporter=terminal)
    for report in result.get("files", [result]):
        report["file"] = terminal.pipes.renamed(report["file"])
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    elif len(paths) > 1:
        from replaycli.cli.views.inspection import comparison_lines

        print("\n".join(comparison_lines(result)))
    else:
        from replaycli.cli.views.inspection import inspection_lines

        print("\n".join(inspection_lines(result)))
