"""Recognises spreadsheets."""

from typing import Any

from replaycli.sources.files.folders import UnknownFormatError
from replaycli.sources.files.opened import File


def recognises(file: File) -> bool:
    return file.head.startswith(b"PK") and b"[Content_Types].xml" in file.head


def load(file: File) -> Any:
    raise UnknownFormatError("it is a spreadsheet, which replaycli does not read; save it as CSV")
