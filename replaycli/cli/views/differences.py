"""The result of `diff` as text."""

from collections.abc import Iterator
from typing import Any

from replaycli.cli.formatting import number, screen_width, table
from replaycli.display import printable
from replaycli.reporting import counted, listed


def difference_lines(report: dict[str, Any]) -> Iterator[str]:
    """Nothing, if the two are equal."""
    (a, b), rows = map(printable, report["files"]), report["rows"]
    if rows[0] != rows[1]:
        yield f"{a} has {counted(rows[0], 'row')}, and {b} has {rows[1]:,}"
    for file, names in ((a, report["only_in_a"]), (b, report["only_in_b"])):
        yield from [printable(f"only in {file}: {listed(names, len(names))}")] * bool(names)
    for name, (one, other) in report["types"].items():
        yield printable(f"{name} is {one} in {a}, and {other} in {b}")
    if (first := report["first"]) is None:
        return
    yield f"values differ in {report['differing_rows']:,} of {counted(min(rows), 'row')}"
    index = str(first["index"]) if first["index"] else ""
    yield printable(
        f"first in row {first['row']:,} (episode {first['episode']}, step {first['step']}): "
        f"{first['field']}{index} is {first['a']!r} in {a}, and {first['b']!r} in {b}"
    )
    lines = [["field", "rows", "first row", "largest difference", "in row"]]
    for name, own in report["values"].items():
        largest = own["largest"] and [number(own["largest"]["difference"]), f"{own['largest']['row']:,}"]
        lines.append([printable(name), f"{own['rows']:,}", f"{own['first']['row']:,}", *(largest or "--")])
    yield from ("", *table(lines, text_columns=1, width=screen_width()))
