"""The report of `validate` as text for 80 columns."""

import shlex
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from replaycli.display import printable
from replaycli.reporting import counted

WIDTH = 80
SHOWN_ROWS = 5


def validation_lines(report: dict[str, Any]) -> Iterator[str]:
    findings = report["findings"]
    for finding in findings:
        yield from _wrapped(f"{finding['severity']}: ", finding["message"])
        if rows := finding["rows"][:SHOWN_ROWS]:
            more = f" and {finding['count'] - len(rows):,} more" if finding["count"] > len(rows) else ""
            yield from _wrapped("  rows    ", ", ".join(map(str, rows)) + more)
        yield from _wrapped("  effect  ", finding["effect"])
        if finding["command"] is not None:
            # A command is left whole, so that it can be copied.
            yield f"  mend    {printable(finding['command'])}"
        yield from _wrapped(" " * 10 if finding["command"] else "  mend    ", finding["remedy"])
        yield ""
    rows = "" if report["rows"] is None else f" in {counted(report['rows'], 'row')}"
    counts = f"{counted(report['errors'], 'error')} and {counted(report['warnings'], 'warning')}"
    yield f"{printable(report['file'])}: {counts if findings else 'no problems found'}{rows}"
    if len({finding["command"] for finding in findings}) > 1:
        yield f"to mend all at once: {printable(report['command'])}"


def as_piped(report: dict[str, Any], renamed: Callable[[str], str]) -> dict[str, Any]:
    """The report on a pipe, without the name of the temporary file that held it."""

    def mended(entry: dict[str, Any]) -> dict[str, Any]:
        command = entry["command"] and entry["command"].replace(shlex.quote(report["file"]), "- -o repaired.h5")
        return {**entry, "command": command}

    findings = [{**mended(finding), "message": renamed(finding["message"])} for finding in report["findings"]]
    notes = list(map(renamed, report["notes"]))
    return {**mended(report), "file": renamed(report["file"]), "findings": findings, "notes": notes}


def _wrapped(label: str, text: str) -> list[str]:
    indent = " " * len(label)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(printable(text), WIDTH, initial_indent=label, subsequent_indent=indent, **options)
