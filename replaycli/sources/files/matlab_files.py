"""Recognises MATLAB's files."""

import re
from typing import Any

from replaycli.sources.files.folders import UnknownFormatError
from replaycli.sources.files.opened import File


def recognises(file: File) -> bool:
    return re.match(rb"MATLAB \d\.\d MAT-file", file.head) is not None


def load(file: File) -> Any:
    raise UnknownFormatError(
        "it is a MATLAB file, which replaycli does not read; load it in Python, and save its arrays with numpy.savez"
    )
