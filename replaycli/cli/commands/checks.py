"""`inspect`, `diff`, `validate` and `repair`: what a dataset holds, and what is wrong with it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import replaycli
from replaycli.cli.command import command, forwarded
from replaycli.cli.options import (
    AsOne,
    By,
    Compression,
    DatasetToLookAt,
    Files,
    FilesToLookAt,
    Force,
    Jobs,
    Output,
    Scheduler,
    ShardSize,
    StoreOnce,
)
from replaycli.errors import UsageError

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@command
def inspect(
    terminal: "Terminal",
    files: FilesToLookAt = None,
    episodes: Annotated[bool, typer.Option("--episodes", help="List each episode and fragment.")] = False,
    head: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show the first N rows, or with --episodes, episodes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each dimension's statistics too.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the list of --episodes or --head as CSV.")] = False,
    by: By = None,
    as_one: AsOne = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Show the card, fields, episodes and history, or compare files.

    Statistics are of the finite values. Returns, costs and lengths are of the complete episodes only.

    \b
    Examples:
      replaycli inspect buffer.h5
      replaycli inspect random.h5 expert.h5
      replaycli inspect mix.h5 --by source_ids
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
        show_list(paths, terminal, episodes=episodes, head=head, by=by, form=form)
        return
    source = paths[0] if len(paths) == 1 and isinstance(paths[0], Path) else paths
    result = replaycli.inspect(source, by=by, jobs=jobs, scheduler=scheduler, reporter=terminal)
    for report in result.get("files") or result.get("groups") or [result]:
        report["file"] = terminal.pipes.renamed(report["file"])
    for key in ("notes", "warnings"):
        result[key] = list(map(terminal.pipes.renamed, result[key]))
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        from replaycli.cli.views.inspection import comparison_lines, inspection_lines

        print("\n".join(inspection_lines(result) if "rows" in result else comparison_lines(result)))


def _check_csv(files: list[str], *, is_list: bool, as_json: bool) -> None:
    if as_json:
        raise UsageError("give --csv or --json, not both")
    if not is_list:
        raise UsageError("--csv prints a list: add --episodes, or --head N for rows")
    for name in files:
        if name.endswith(".csv") and not Path(name).exists():
            raise UsageError(f"{name}: no such file; --csv prints to standard output, so to write one, add > {name}")


@command
def diff(
    terminal: "Terminal",
    a: Annotated[str, typer.Argument(metavar="A", help="A buffer, or anything that convert reads. One may be -.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    tolerance: Annotated[
        float | None, typer.Option(metavar="T", help="Take numbers this close for equal, whatever their types.")
    ] = None,
    relative_tolerance: Annotated[
        float | None, typer.Option(metavar="R", help="Likewise, as a share of the larger number.")
    ] = None,
    fields: Annotated[
        list[str] | None, typer.Option("--field", metavar="NAME", help="Compare only this. Can be repeated.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave this field or group out. Can be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find where the rows of two datasets differ.

    The exit code is 0 if they are equal, 1 if they differ, and 2 for any trouble. Metadata is not compared.

    \b
    Examples:
      replaycli diff old.pkl buffer.h5
      replaycli diff old.pkl buffer.h5 --tolerance 1e-6 --ignore episode_ids --json
    """
    options = forwarded(locals(), "a", "b", "as_json")
    from replaycli.cli.views.differences import difference_lines

    report = replaycli.diff(terminal.pipes.input(a), terminal.pipes.input(b), **options)
    for key in ("files", "notes", "warnings"):
        report[key] = list(map(terminal.pipes.renamed, report[key]))
    for line in [json.dumps(report, indent=2, allow_nan=False)] if as_json else difference_lines(report):
        print(line, flush=True)
    if not report["equal"]:
        raise typer.Exit(1)
    terminal.status(f"the {report['rows'][0]:,} rows are equal")


@command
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
    from replaycli.cli.views.validation import as_piped, validation_lines

    (path,) = terminal.pipes.datasets_to_look_at(files, terminal, as_one=True)
    report = replaycli.validate(path, jobs=jobs, scheduler=scheduler, reporter=terminal)
    if terminal.pipes.is_spooled(path):
        report = as_piped(report, terminal.pipes.renamed)
    print(json.dumps(report, indent=2) if as_json else "\n".join(validation_lines(report)), flush=True)
    if not report["valid"]:
        raise typer.Exit(1)


@command
def repair(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    time_limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Make each episode's Nth step a timeout: not a terminal, but an end."),
    ] = None,
    keep_terminals: Annotated[
        bool, typer.Option("--keep-terminals", help="With --time-limit, leave a terminal on that step as it is.")
    ] = False,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Keep only the first of episodes with the same rows.")
    ] = False,
    drop_one_step: Annotated[bool, typer.Option("--drop-one-step", help="Drop the episodes of a single step.")] = False,
    mend: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Mend a check's findings without proof, such as jumps. Can be repeated."),
    ] = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Write a copy with what validate finds mended.

    Only what the evidence proves is changed. Jumps in state become ends, shifted and inverted flags are put right,
    borrowed next observations are marked as unknown, and padding, reset rows and rows with NaN or infinity in a core
    field are dropped. The default output is STEM.repair.h5.

    \b
    Examples:
      replaycli repair buffer.h5 -o mended.h5
      replaycli repair hopper.hdf5 --time-limit 1000
    """
    options = forwarded(locals())
    path = terminal.pipes.dataset(files)
    target = terminal.pipes.output(output, path, sharded=shard_size is not None)
    terminal.wrote(replaycli.repair(path, target, **options))
