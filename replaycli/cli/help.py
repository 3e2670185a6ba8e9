"""A command's help and shell completion, which both follow its parameters' metavars."""

import inspect
from typing import Any, get_args

from typer.core import TyperCommand
from typer.models import OptionInfo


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


def offer_choices(parameter: inspect.Parameter) -> None:
    """Have the shell complete an option whose metavar is like `rows|episodes`. The library checks the value."""
    for option in get_args(parameter.annotation):
        if isinstance(option, OptionInfo) and option.metavar and "|" in option.metavar:
            _offer(option, option.metavar.split("|"))


def _offer(option: OptionInfo, choices: list[str]) -> None:
    option.autocompletion = lambda: choices
