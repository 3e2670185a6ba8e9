"""The table that shows how a file was read."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Sequence

from replaycli.cli.text import printable
from replaycli.reporting import Assignment

NARROWEST_REASON = 24


def mapping_text(layout: str, assignments: Sequence[Assignment]) -> str:
    """One line for each slot: what it holds, where it goes, and why."""
    cells = [[printable(text) for text in (one.origin, _shortened(one.holds), one.target)] for one in assignments]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [printable(layout)]
    for one, (origin, holds, target) in zip(assignments, cells, strict=True):
        start = f"  {origin:{widths[0]}}  {holds:{widths[1]}} -> {target:{widths[2]}}  "
        room = max(shutil.get_terminal_size((120, 24)).columns - len(start), NARROWEST_REASON)
        reason = textwrap.wrap(printable(f"guess: {one.reason}" if one.guessed else one.reason), room)
        lines.append(start + f"\n{' ' * len(start)}".join(reason))
    return "\n".join(lines)


def _shortened(text: str) -> str:
    return text if len(text) <= 24 else text[:20] + "...}"
