"""What makes a function a command: the options that all take, their help, and where errors become messages."""

import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from typer.core import TyperCommand
from typer.models import OptionInfo

from replaycli.cli import watchdog
from replaycli.errors import ReplayError, UsageError
from replaycli.interrupts import SIGNAL_EXIT, catching_signals
from replaycli.limiting import limits, parse_limits

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


SHARED_OPTIONS = {
    "quiet": typer.Option("--quiet", "-q", help="Show only results, warnings and errors."),
    "strict": typer.Option("--strict", help="Fail on any warning."),
    "debug": typer.Option("--debug", help="Show a traceback on errors."),
}
LIMIT_OPTION = typer.Option("--limit", metavar="NAME=VALUE", help="Raise a limit that an error names.")
SIGPIPE = 13
# As with the shell's diff, 1 is an answer.
TROUBLE = {"diff": 2}

COMMANDS: dict[str, Callable[..., None]] = {}


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Register `function(terminal, ...)` under its own name. Its annotations are its flags."""
    COMMANDS[function.__name__] = function
    return function


def forwarded(parameters: dict[str, Any], *but: str) -> dict[str, Any]:
    """The library's keywords, from the `locals()` with which a command starts.

    Each flag goes under its own name, and the terminal as `reporter`. `files`, `output` and those in `but` are left to
    the command.
    """
    flags = {name: value for name, value in parameters.items() if name not in ("terminal", "files", "output", *but)}
    return {**flags, "reporter": parameters["terminal"]}


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(terminal, ...)` into a typer command, with --quiet, --strict, --debug and --limit added."""

    @functools.wraps(function)
    def run(context: typer.Context, **arguments: Any) -> None:
        from replaycli.cli.terminal import Terminal

        earlier = context.find_root().params
        quiet, strict, debug = (arguments.pop(name) or earlier.get(name, False) for name in SHARED_OPTIONS)
        terminal = Terminal(quiet=quiet, strict=strict)
        failure = TROUBLE.get(function.__name__, 1)
        with _errors_as_messages(terminal, failure, debug=debug), catching_signals(watchdog.answer), terminal.pipes:
            with limits(**parse_limits(arguments.pop("limit") or ())):
                function(terminal, **arguments)
            sys.stdout.flush()
            terminal.pipes.send()

    keyword = inspect.Parameter.KEYWORD_ONLY
    _, *own = inspect.signature(function).parameters.values()
    for parameter in own:
        _offer_choices(get_args(parameter.annotation)[-1])
    parameters = [
        inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context),
        *own,
        *(
            inspect.Parameter(name, keyword, default=False, annotation=Annotated[bool, option])
            for name, option in SHARED_OPTIONS.items()
        ),
        inspect.Parameter("limit", keyword, default=None, annotation=Annotated[list[str] | None, LIMIT_OPTION]),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@contextmanager
def _errors_as_messages(terminal: "Terminal", failure: int, *, debug: bool) -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except KeyboardInterrupt as interruption:
        terminal.error("interrupted")
        raise typer.Exit(SIGNAL_EXIT + getattr(interruption, "signal_number", signal.SIGINT)) from None
    except BrokenPipeError:
        # The reader has gone, as `head` does.
        _flush_stdout()
        raise typer.Exit(SIGNAL_EXIT + SIGPIPE) from None
    except Exception as error:
        if debug and failure == 1:
            raise
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        _flush_stdout()
        terminal.error(_explain(error))
        raise typer.Exit(2 if isinstance(error, UsageError) else failure) from None


def _flush_stdout() -> None:
    """Flush what can be flushed and drop the rest, or Python would try again at exit, complain, and exit with 120."""
    try:
        sys.stdout.flush()
    except OSError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _explain(error: Exception) -> str:
    if isinstance(error, ReplayError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory for this"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}\nThis is a fault in replaycli. --debug shows where it happened."


class PlainCommand(TyperCommand):
    """Shows an argument as its metavar. Newer releases of typer would make `{FILE...}...` and `<list[str]>` of it."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(one.metavar) for one in self.params if one.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((str(parameter.metavar), self.help_for(parameter)))
            elif record := parameter.get_help_record(ctx):
                sections["Options"].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def help_for(self, parameter: Any) -> str:
        """A parameter's help as it was declared. typer 0.16 loses an argument's under click 8.5."""
        assert self.callback is not None
        _, declared = get_args(inspect.signature(self.callback).parameters[parameter.name].annotation)
        return str(declared.help)


def _offer_choices(option: object) -> None:
    """Have the shell complete an option whose metavar is like `rows|episodes`. The library checks the value."""
    if isinstance(option, OptionInfo) and "|" in (metavar := option.metavar or ""):
        option.autocompletion = lambda: metavar.split("|")
