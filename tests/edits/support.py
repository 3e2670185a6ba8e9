"""Runs edits in the folder that the `rows` fixture sets up."""

import shlex

import replaycli
from replaycli import Reporter
from tests.support import run, write_rows

LENGTHS = (7, 12, 5, 9, 20, 3, 14, 10, 11, 9)


def read(path):
    with replaycli.open(path) as buffer:
        return buffer.read()


def edit(command, source="a.h5", **options):
    """The output's rows. `source` is a path, or rows to write as given.h5."""
    return edit_in_full(command, source, **options)[0]


def edit_in_full(command, source="a.h5", output="out.h5", **options):
    """The output's rows, its metadata's values, and the reporter."""
    if isinstance(source, dict):
        source = write_rows("given.h5", source, force=True)
    options.setdefault("reporter", Reporter())
    with replaycli.open(getattr(replaycli, command)(source, output, force=True, **options).path) as buffer:
        return buffer.read(), buffer.metadata.values, options["reporter"]


def follow(message, file, output):
    """Run the command that a message ends with."""
    words = shlex.split(message.partition("replaycli ")[2].replace("FILE", file))
    assert run(*words, "-o", output, "--strict").exit_code == 0
