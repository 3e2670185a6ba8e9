"""Recognises and loads MATLAB's files."""

import re
from typing import Any

from replaycli.sources.files.expansion import check_expansion
from replaycli.sources.files.folders import UnknownFormatError
from replaycli.sources.files.opened import File
from replaycli.sources.matlab.shaping import plain_variables
from replaycli.sources.matlab.version5 import load_version5
from replaycli.sources.matlab.version73 import load_version73

# The header ends with the version, and two letters that show its byte order.
VERSION, HDF5_VERSIONS = 124, (b"\0\2IM", b"\2\0MI")


def recognises(file: File) -> bool:
    return re.match(rb"MATLAB \d\.\d MAT-file|# Created by Octave|Octave-1-[LB]", file.head) is not None


def load(file: File) -> Any:
    """The variables by name, with time as the first axis of each."""
    if not file.head.startswith(b"MATLAB"):
        raise UnknownFormatError("it is in Octave's own format, which replaycli does not read; save it with -v7")
    if file.head[VERSION:].startswith(HDF5_VERSIONS):
        variables = load_version73(file.on_disk(), file.spool)
        # References can repeat a value, and each repeat is about to be walked through.
        check_expansion(variables, file.spool.read_bytes)
    else:
        variables = load_version5(file.stream, file.spool)
    return plain_variables(variables, file.loading)
