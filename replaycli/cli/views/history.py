"""A file's history as shell commands that make it again.

Steps are joined by their checksums, since the names that they record may be those of pipes or may be used twice.
Another program may have written the history, so no key or type is taken on trust, and every word is quoted.
"""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from replaycli.cli.text import printable

# Options that are not simply `--name value`, or a repeated flag for a list.
POSITIONAL = ("assignments",)
COMMA_SEPARATED = ("ratio",)
SPACE_SEPARATED = ("clip", "range")
NAMING_AN_INPUT = ("stats_from",)
# Pasting a history must never replace a file.
NEVER_SHOWN = ("force", "output", "rest")
_PIPE_NAME = re.compile(r"stdin|pipe\d+")


@dataclass(eq=False)
class _File:
    known_as: list[str] = field(default_factory=list)
    checksum: str = ""
    name: str = ""


@dataclass
class _Command:
    step: dict[str, Any]
    inputs: list[_File]
    outputs: dict[str, _File]


def history_commands(history: list[dict[str, Any]], file: str) -> list[str]:
    """A line for each command, the last of which writes `file`. Comments come first, where an input needs one."""
    commands, originals, last = _linked(history)
    last.known_as.append(PurePath(file).name)
    taken: set[str] = set()
    lines = []
    for original in originals:
        name = original.known_as[0]
        original.name = _unused(name, taken)
        if original.name != name or _PIPE_NAME.fullmatch(name):
            origin = "what was piped in" if original.name == name else f"another file named {_quoted(name)}"
            lines.append(f"# {_quoted(original.name)} stands for {origin}, with checksum {_quoted(original.checksum)}")
    made = [(number, one, output) for number, one in enumerate(commands, 1) for output in one.outputs.values()]
    # The later of two files with one name is the one that still has it.
    for number, command, output in reversed(made):
        ending = ".shards" if "shard_size" in _options(command.step) else ".h5"
        names = (name for name in output.known_as if name.endswith((ending, ".hdf5")))
        output.name = _unused(next(names, f"step{number}{ending}"), taken)
    return lines + [" ".join(map(_quoted, _words(command))) for command in commands]


def _linked(history: list[dict[str, Any]]) -> tuple[list[_Command], list[_File], _File]:
    """The commands, the files that none of them made, and the last step's result."""
    commands: list[_Command] = []
    originals: dict[tuple[str, str], _File] = {}
    made: dict[str, _File] = {}
    splits: dict[str, _Command] = {}
    result = _File()
    for step in history:
        inputs = []
        for record in step["inputs"] if isinstance(step.get("inputs"), list) else ():
            record = record if isinstance(record, dict) else {"name": record}
            name, checksum = PurePath(str(record.get("name", "?"))).name, str(record.get("checksum"))
            inputs.append(made.get(checksum) or originals.setdefault((name, checksum), _File(checksum=checksum)))
            inputs[-1].known_as.append(name)
        command = _Command(step, inputs, {"-o": _File()})
        if "part" in step:
            # Each part of a split records the whole command, which is to be run once.
            command.outputs["--rest"] = _File()
            same = repr([step.get(key) for key in ("command", "options", "seed", "inputs")])
            if splits.setdefault(same, command) is command:
                commands.append(command)
            result = splits[same].outputs["--rest" if step["part"] == "rest" else "-o"]
        else:
            commands.append(command)
            result = command.outputs["-o"]
        if step.get("checksum"):
            made[str(step["checksum"])] = result
    return commands, list(originals.values()), result


def _words(command: _Command) -> Iterator[str]:
    step, paths = command.step, [_as_argument(file) for file in command.inputs]
    options = {name: value for name, value in _options(step).items() if name not in NEVER_SHOWN}
    for name in NAMING_AN_INPUT:
        if name in options and len(paths) > 1:
            options[name] = paths.pop()
    yield from ("replaycli", _text(step.get("command", "?")), *paths)
    for name, value in {**options, "seed": step.get("seed")}.items():
        flag, values = "--" + name.replace("_", "-"), list(map(_text, value if isinstance(value, list) else [value]))
        if value is True:
            yield flag
        elif name in POSITIONAL:
            yield from (f" {text}" if text.startswith("-") else text for text in values)
        elif name in COMMA_SEPARATED:
            yield from (flag, ",".join(values))
        elif name in SPACE_SEPARATED:
            yield from (flag, *values[:2])
        elif value is not None and value is not False:
            yield from (word for text in values for word in (flag, text))
    for flag, output in command.outputs.items():
        yield from (flag, _as_argument(output))


def _options(step: dict[str, Any]) -> dict[str, Any]:
    options = step.get("options")
    return options if isinstance(options, dict) else {}


def _unused(name: str, taken: set[str]) -> str:
    """The name, or `STEM-2.h5` and so on if another file has it."""
    stem, dot, ending = name.partition(".")
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}{dot}{ending}"
    taken.add(name)
    return name


def _as_argument(file: _File) -> str:
    return f"./{file.name}" if file.name.startswith("-") else file.name


def _text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value)


def _quoted(word: str) -> str:
    if printable(word) == word:
        return shlex.quote(word)
    # In $'...', bash and zsh turn the escapes back into control characters.
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
