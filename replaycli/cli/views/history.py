"""A file's history as shell commands that make it again. A step that no command can take is a comment.

Options are spelled as their command declares them. Another program may have written the history, so no key or type is
taken on trust, and every word is quoted.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath
from typing import Any, TypeAlias

import typer

from replaycli.cli.command import COMMANDS, as_command
from replaycli.display import printable
from replaycli.store.metadata import options_of

Step: TypeAlias = dict[str, Any]

SHARD_NAME = re.compile(r"shard-[0-9]{5,}\.h5")
PIPE_NAME = re.compile(r"stdin|pipe\d+")
COMMA_SEPARATED = ("ratio", "std", "uniform")
NAMING_AN_INPUT = ("stats_from",)
# Pasting a history must never replace a file, or reach another machine.
NEVER_SHOWN = ("force", "output", "rest", "scheduler")
PROGRAMS_STEPS = {
    "create": "a program recorded a live buffer",
    "append": "a program appended to it",
    "apply": "a program applied a function",
}


def history_commands(history: list[Step], file: str) -> list[str]:
    """A line for each step, the last of which writes `file`. Comments come first, where an input needs one."""
    lineage, own_name = Lineage(history), PurePath(file).name
    names: dict[File, str] = {}
    taken: set[str] = set()
    lines = []
    for original in lineage.originals:
        name = original.known_as[0]
        names[original] = given = _unused(name, taken)
        if given != name or PIPE_NAME.fullmatch(name):
            origin = "what was piped in" if given == name else f"another file named {_quoted(name)}"
            lines.append(f"# {_quoted(given)} stands for {origin}, with checksum {_quoted(original.checksum)}")
    if lineage.result is None:
        taken.add(own_name)
    else:
        lineage.result.known_as.append(own_name)
    made = [(number, output) for number, one in enumerate(lineage.commands, 1) for output in one.outputs.values()]
    # The later of two files with one name is the one that still has it.
    for number, output in reversed(made):
        fallback = f"step{number}{'.shards' if output.is_folder else '.h5'}"
        names[output] = _unused(next((name for name in output.known_as if _suits(name, output)), fallback), taken)
    for command in lineage.commands:
        lines += _mismatches(command.step)
        if command.outputs:
            lines.append(" ".join(map(_quoted, _words(command, names))))
        else:
            lines.append(_comment(command.step, own_name if command.step is history[-1] else None))
    return lines


@dataclass(eq=False)
class File:
    """A file or a folder of shards. `maker` is the command that wrote it, or None for an original input."""

    maker: Command | None = field(default=None, repr=False)
    checksum: str = ""
    known_as: list[str] = field(default_factory=list)
    is_folder: bool = False


@dataclass(frozen=True)
class Input:
    file: File
    name: str
    """As the step recorded it."""
    is_shard: bool = False
    """Whether that is one shard in the folder, and not all of `file`."""


@dataclass(eq=False)
class Command:
    step: Step
    inputs: list[Input]
    outputs: dict[str, File] = field(default_factory=dict)
    """By flag. A step that no command can take again has none."""
    layout: File | None = None

    @property
    def is_join(self) -> bool:
        """Whether it only stands for reading several files as one dataset."""
        return self.step.get("command") == "convert" and len(_named_inputs(self.step)) > 1 and not options_of(self.step)


class Lineage:
    """The `commands` of a history, the `originals` that they need, and the last one's `result`, if it has one.

    Steps are joined by their checksums, since the names that they record may be those of pipes or may be used twice.
    """

    def __init__(self, history: list[Step]) -> None:
        self._commands: dict[object, Command] = {}
        self._originals: dict[tuple[str, str], File] = {}
        self._made: dict[str, File | None] = {}
        # Joins and open live buffers have no checksum. The step that read them comes next.
        self._unclaimed: list[File | None] = []
        self.result: File | None = None
        for step in history:
            self.result = self._add(step)
            if step.get("checksum"):
                self._made[str(step["checksum"])] = self.result
            else:
                self._unclaimed.append(self.result)
        read = {self.result, *(one.file for command in self._commands.values() for one in command.inputs)}
        self.commands = [one for one in self._commands.values() if not one.is_join or one.outputs.get("-o") in read]
        self.originals = list(self._originals.values())

    def _add(self, step: Step) -> File | None:
        options, found = options_of(step), self._results_read_by(step)
        is_reading = step.get("command") == "convert" and options.get("as_stored") and len(found) == 1
        if not found or not (is_reading or _can_run(step)):
            for name, _, file in found:
                if file is not None:
                    file.known_as.append(name)
            self._commands[object()] = Command(step, [])
            return None
        inputs = [self._input(*one) for one in found]
        if is_reading:
            # `repair` does this itself, when it is given the file.
            return inputs[0].file
        if len(inputs) == 1 and (maker := inputs[0].file.maker) and maker.is_join:
            inputs = maker.inputs
        # Each part of a split, and each shard, records the whole command, which is to be run once.
        same = repr([step.get(key) for key in ("command", "options", "seed", "inputs", "layout_checksum")])
        if same not in self._commands:
            self._commands[same] = command = Command(step, inputs)
            for flag in ("-o", "--rest") if "part" in step else ("-o",):
                command.outputs[flag] = File(command, is_folder="shard_size" in options)
            if options.get("layout"):
                command.layout = self._original(_name(options["layout"]), str(step.get("layout_checksum")))
        outputs = self._commands[same].outputs
        return outputs.get("--rest" if step.get("part") == "rest" else "-o", outputs["-o"])

    def _results_read_by(self, step: Step) -> list[tuple[str, str, File | None]]:
        """Each input's name and checksum, and the earlier result that it is."""
        records, before = _named_inputs(step), None
        for name, checksum in records:
            is_shard = SHARD_NAME.fullmatch(name)
            # Of a set's shards, only the first has its checksum in the history.
            if is_shard and checksum not in self._made and before and _as_folder(before):
                self._made[checksum] = before
            before = self._made.get(checksum) if is_shard else None
        for checksum in reversed(dict.fromkeys(checksum for _, checksum in records)):
            if checksum.startswith("fields:") and checksum not in self._made and self._unclaimed:
                self._made[checksum] = self._unclaimed.pop()
        return [(name, checksum, self._made.get(checksum)) for name, checksum in records]

    def _input(self, name: str, checksum: str, file: File | None) -> Input:
        if file is None:
            return Input(self._original(name, checksum), name)
        if SHARD_NAME.fullmatch(name) and _as_folder(file):
            return Input(file, name, is_shard=True)
        file.known_as.append(name)
        return Input(file, name)

    def _original(self, name: str, checksum: str) -> File:
        return self._originals.setdefault((name, checksum), File(None, checksum, [name]))


def _can_keep_shards(command: str) -> bool:
    """Whether `-o FOLDER/` gives a shard for each of the input's, which no step records: in the edits with --jobs."""
    return command != "convert" and "jobs" in _parameters(command)


def _as_folder(file: File) -> bool:
    """Whether the file can have been a folder of shards. If so, it is one from here on, as are those it came from."""
    if not file.is_folder and file.maker and _can_keep_shards(file.maker.step["command"]):
        first, *others = file.maker.inputs
        is_one_file = PIPE_NAME.fullmatch(first.name) or re.fullmatch(r"[^*?]*\.(h5|hdf5)", first.name)
        file.is_folder = bool(others) or (not is_one_file and (not first.file.maker or _as_folder(first.file)))
    return file.is_folder


def _named_inputs(step: Step) -> list[tuple[str, str]]:
    """The file name and checksum of each input, even of one that is recorded as a bare name or with its folder."""
    recorded = step["inputs"] if isinstance(step.get("inputs"), list) else []
    records = (one if isinstance(one, dict) else {"name": one} for one in recorded)
    return [(_name(one.get("name", "?")), str(one.get("checksum"))) for one in records]


def _name(recorded: object) -> str:
    return PurePath(str(recorded)).name or "?"


@cache
def _parameters(command: str) -> dict[str, Any]:
    """What the command takes, by the names that a step has for it."""
    program = typer.Typer(add_completion=False)
    program.command()(as_command(COMMANDS[command]))
    parameters = typer.main.get_command(program).params
    return {word.removeprefix("--").replace("-", "_"): one for one in parameters for word in one.opts}


def _shown_options(step: Step) -> dict[str, Any]:
    options = {**options_of(step), "seed": step.get("seed")}
    return {name: value for name, value in options.items() if name not in NEVER_SHOWN and value is not None}


def _can_run(step: Step) -> bool:
    """Whether a command that writes buffers has this name and these options."""
    command = step.get("command")
    if not isinstance(command, str) or command not in COMMANDS:
        return False
    return {"shard_size", *_shown_options(step)} <= _parameters(command).keys()


def _words(command: Command, names: Mapping[File, str]) -> Iterator[str]:
    name, options = command.step["command"], _shown_options(command.step)
    paths = [_as_argument(one, names) for one in command.inputs]
    for option in NAMING_AN_INPUT:
        if option in options and len(paths) > 1:
            options[option] = paths.pop()
    if command.layout is not None:
        options["layout"] = names[command.layout]
    yield from ("replaycli", name, *paths)
    for option, value in options.items():
        yield from _option_words(option, value, _parameters(name)[option])
    for flag, output in command.outputs.items():
        keeps_shards = output.is_folder and "shard_size" not in options
        yield from (flag, _as_argument(Input(output, ""), names) + "/" * keeps_shards)


def _option_words(option: str, value: object, parameter: Any) -> list[str]:
    flag, values = _flag(option), list(map(_text, value if isinstance(value, list) else [value]))
    if parameter.param_type_name == "argument":
        return [f" {text}" if text.startswith("-") else text for text in values]
    if parameter.is_flag or value is False:
        return [flag] * bool(value)
    if option in COMMA_SEPARATED:
        return [flag, ",".join(values)]
    if parameter.nargs > 1:
        return [flag, *values[: parameter.nargs]]
    return [word for text in values for word in (flag, text)]


def _mismatches(step: Step) -> Iterator[str]:
    records = step.get("mismatches")
    for one in records if isinstance(records, list) else ():
        if isinstance(one, dict) and isinstance(one.get("fields"), list):
            name, fields = _readable(_text(one.get("name"))), " ".join(_readable(_text(x)) for x in one["fields"])
            yield f"# {name} did not match its checksums for {fields}; the next step took the values as they were"


def _comment(step: Step, output: str | None) -> str:
    command, options = _text(step.get("command", "?")), _shown_options(step)
    if command in PROGRAMS_STEPS:
        settings = [_readable(f"{name}={_text(value)}") for name, value in options.items()]
        return " ".join([f"# {PROGRAMS_STEPS[command]}:", *settings])
    words = ["replaycli", command, *(name for name, _ in _named_inputs(step))]
    words += [word for name, value in options.items() for word in (_flag(name), _text(value))]
    return " ".join(["# not a command of this release:", *map(_readable, words + (["-o", output] if output else []))])


def _suits(name: str, output: File) -> bool:
    """Whether a name that was recorded was the output's own, and not that of a pattern, a pipe or a foreign source."""
    if re.search(r"[*?]|^\.*$", name):
        return False
    return not SHARD_NAME.fullmatch(name) if output.is_folder else name.endswith((".h5", ".hdf5"))


def _unused(name: str, taken: set[str]) -> str:
    """The name, or `STEM-2.h5` and so on if another file has it."""
    stem, dot, ending = name.partition(".")
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}{dot}{ending}"
    taken.add(name)
    return name


def _as_argument(one: Input, names: Mapping[File, str]) -> str:
    path = f"{names[one.file]}/{one.name}" if one.is_shard else names[one.file]
    return f"./{path}" if path.startswith("-") else path


def _text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value)


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _quoted(word: str) -> str:
    # Not every sh has $'...'. All have printf, but drop the newlines at the end of its output.
    if printable(word) == word or word.endswith("\n"):
        return _readable(word)
    return "\"$(printf '" + _escaped(word, "\\{:03o}") + "')\""


def _readable(word: str) -> str:
    """Quoted for bash and zsh, which turn the escapes in $'...' back into control characters."""
    return shlex.quote(word) if printable(word) == word else "$'" + _escaped(word, "\\x{:02x}") + "'"


def _escaped(word: str, form: str) -> str:
    """With each byte in this form, for all that a terminal, a shell or printf could act on."""
    pieces: list[str] = []
    for place, character in enumerate(word):
        if printable(character) != character or character in "\\'%" or (character == "-" and not place):
            # Python holds each byte of a name that is not UTF-8 as a surrogate.
            raw = character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "replace")
            pieces += map(form.format, raw)
        else:
            pieces.append(character)
    return "".join(pieces)
