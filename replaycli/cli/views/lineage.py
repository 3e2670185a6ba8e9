"""Which file each step of a history read and wrote.

Steps are joined by their checksums, since the names that they record may be those of pipes or may be used twice.
Another program may have written the history, so no key or type is taken on trust.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, TypeAlias

Step: TypeAlias = dict[str, Any]

SHARD_NAME = re.compile(r"shard-[0-9]{5,}\.h5")
PIPE_NAME = re.compile(r"stdin|pipe\d+")
# With `-o FOLDER/` these write a shard for each of the input's, which their steps don't record.
KEEPING_SHARDS = ("filter", "noise", "set", "subsample")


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
        return self.step.get("command") == "convert" and len(named_inputs(self.step)) > 1 and not options_of(self.step)


def options_of(step: Step) -> dict[str, Any]:
    options = step.get("options")
    return options if isinstance(options, dict) else {}


class Lineage:
    """The `commands` of a history, the `originals` that they need, and the last one's `result`, if it has one."""

    def __init__(self, history: list[Step], can_run: Callable[[Step], bool]) -> None:
        self._commands: dict[object, Command] = {}
        self._originals: dict[tuple[str, str], File] = {}
        self._made: dict[str, File | None] = {}
        # Joins and open live buffers have no checksum. The step that read them comes next.
        self._unclaimed: list[File | None] = []
        self.result: File | None = None
        for step in history:
            self.result = self._add(step, can_run)
            if step.get("checksum"):
                self._made[str(step["checksum"])] = self.result
            else:
                self._unclaimed.append(self.result)
        read = {self.result, *(one.file for command in self._commands.values() for one in command.inputs)}
        self.commands = [one for one in self._commands.values() if not one.is_join or one.outputs.get("-o") in read]
        self.originals = list(self._originals.values())

    def _add(self, step: Step, can_run: Callable[[Step], bool]) -> File | None:
        options, found = options_of(step), self._results_read_by(step)
        is_reading = step.get("command") == "convert" and options.get("as_stored") and len(found) == 1
        if not found or not (is_reading or can_run(step)):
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
        records, before = named_inputs(step), None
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


def _as_folder(file: File) -> bool:
    """Whether the file can have been a folder of shards. If so, it is one from here on, as are those it came from."""
    if not file.is_folder and file.maker and file.maker.step["command"] in KEEPING_SHARDS:
        first, *others = file.maker.inputs
        is_one_file = PIPE_NAME.fullmatch(first.name) or re.fullmatch(r"[^*?]*\.(h5|hdf5)", first.name)
        file.is_folder = bool(others) or (not is_one_file and (not first.file.maker or _as_folder(first.file)))
    return file.is_folder


def named_inputs(step: Step) -> list[tuple[str, str]]:
    """The file name and checksum of each input, even of one that is recorded as a bare name or with its folder."""
    recorded = step["inputs"] if isinstance(step.get("inputs"), list) else []
    records = (one if isinstance(one, dict) else {"name": one} for one in recorded)
    return [(_name(one.get("name", "?")), str(one.get("checksum"))) for one in records]


def _name(recorded: object) -> str:
    return PurePath(str(recorded)).name or "?"
