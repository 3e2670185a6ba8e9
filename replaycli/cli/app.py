"""The `replaycli` program."""

import atexit
import gc
import inspect
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Annotated

import typer

from replaycli.cli.command import COMMANDS, PlainCommand, as_command
from replaycli.cli.watchdog import watched
from replaycli.version import __version__

ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
REUSED_BYTES = 1 << 23

# In the order of the help. Importing a group registers its commands.
for group in ("convert", "checks", "edits", "plots", "exports"):
    import_module(f"replaycli.cli.commands.{group}")

app = typer.Typer(
    name="replaycli",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Help text holds brackets, as in obs[0], which rich would take for markup.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name, function in COMMANDS.items():
    app.command(name, cls=PlainCommand)(as_command(function))
app.command("zip", cls=PlainCommand, short_help="Another name for subsample.")(as_command(COMMANDS["subsample"]))


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"replaycli {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
    # `as_command` reads these three, so that they work before the command's name as well as after it.
    quiet: Annotated[bool, typer.Option("--quiet", "-q", hidden=True)] = False,
    strict: Annotated[bool, typer.Option("--strict", hidden=True)] = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,
) -> None:
    """Convert, inspect, edit and sample offline reinforcement-learning replay datasets.

    \b
    Start with:
      replaycli convert old.pkl -o buffer.h5
      replaycli inspect buffer.h5
    """


def main() -> None:
    # Looking for cycles among the modules, as they load and again at exit, took a sixth of a short command's time.
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # glibc returns freed memory to the system, only to fault it in again, until it has seen a larger piece freed.
    bytes(REUSED_BYTES)
    _keep_only_command_in(sys.argv[1:])
    # A fork costs some milliseconds, and help can't hang.
    with nullcontext() if sys.argv[-1] in ("--help", "-h", "--version") else watched():
        app(prog_name="replaycli")


def _keep_only_command_in(words: list[str]) -> None:
    """typer builds the options of every command before it runs one. The program's own help needs none of them."""
    first = next((word for word in words if word not in ("--quiet", "-q", "--strict", "--debug")), None)
    if named := [command for command in app.registered_commands if command.name == first]:
        app.registered_commands = named
    elif first in ("--help", "-h", "--version"):
        for command in app.registered_commands:
            command.help, command.callback = inspect.getdoc(command.callback), lambda: None
