"""`replaycli.report`: shares the size that can be mailed among the files, and writes their page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaycli.arguments import as_list
from replaycli.errors import UsageError
from replaycli.inputs.comparison import Comparison, datasets_to_compare, open_all, path_in_errors
from replaycli.inputs.outputs import output_path
from replaycli.operations.inspect import summaries
from replaycli.plots.look import checked_look
from replaycli.plots.outputs import check_replaceable
from replaycli.public import public
from replaycli.reporting import Reporter, Result, listed, operation
from replaycli.reports import overview
from replaycli.reports.choosing import asked_for
from replaycli.reports.packing import as_json, shown
from replaycli.reports.page import is_report, write_page
from replaycli.reports.section import MOST_NOTES, Request, Section, reworded
from replaycli.store.atomic import atomic_output
from replaycli.store.paths import OneSource, PathLike, Sources
from replaycli.version import __version__

# Mail makes an attachment 1.37 times as large, and most servers then take 25 MB.
MOST_BYTES = 17_500_000
MOST_FILES = 24
# Of all the files together.
MOST_ASKED = 2_000


@public
@dataclass(frozen=True)
class Report(Result):
    """Where the page was written, and what it holds. Each list is in the order of `files`."""

    path: Path
    bytes: int
    files: list[str]
    episodes: list[dict[int, list[str]]]
    """The numbers of the episodes that it holds, each with the reasons for it."""
    totals: list[int]
    """How many episodes and fragments the files have."""


@operation
def report(
    source: OneSource | Sequence[Sources],
    output: PathLike | None = None,
    *,
    episodes: str | int | Iterable[int] | None = None,
    fields: Sequence[str] | None = None,
    x: str | None = None,
    y: str | None = None,
    title: str | None = None,
    labels: Sequence[str] | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Report:
    """Write one HTML file with an overview of each dataset, a table of its episodes, and chosen episodes in full.

    `output` is by default STEM.report.html beside the first input, and replaces only an earlier report, unless `force`
    is given. `episodes` are the numbers of those to hold, in place of the best, worst, typical, random and faulty ones.
    `fields` are the names or expressions to show of each, and `x` and `y` the axes of the map. `labels` has a name for
    each file. A list of paths stands side by side; a glob, a folder or a list within the list is one dataset.
    """
    reporter, sources = reporter or Reporter(), datasets_to_compare(source)
    if (files := len(sources)) > MOST_FILES:
        raise UsageError(f"a report compares at most {MOST_FILES} files, not {files}; --as-one joins them")
    look = checked_look(files, title, labels, None, None, None)
    request = Request(asked_for(episodes, MOST_ASKED // files), as_list(fields, "--field"), x, y, files)
    path = output_path(sources[0], output, ".report.html")
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise UsageError(f"can't write a report to {path}: its name must end in .html")

    def check_output() -> None:
        check_replaceable(
            path, "-o", [file for own in buffers for file in own.shards], lambda: force or is_report(path)
        )

    with open_all(sources, reporter) as buffers:
        check_output()
        compared = Comparison(sources, buffers, reporter)
        names, sections = look.names(compared, buffers), []
        for dataset, name in zip(compared.datasets, names, strict=True):
            with path_in_errors(dataset.buffer, buffers):
                sections.append(Section(dataset._replace(name=name), request, reporter))
        maps = overview.maps(compared, x, y, reporter)
        for section, summary, visitation in zip(sections, summaries(compared, reporter), maps, strict=True):
            section.describe(summary, *visitation)
        page: dict[str, Any] = {"version": __version__, "distributions": overview.distributions(compared)}
        page["files"] = [section.shown for section in sections]
        room = MOST_BYTES - len(as_json(page))
        # What a small file leaves goes to the larger ones.
        for done, section in enumerate(sorted(sections, key=lambda section: section.shown["rows"])):
            room -= section.hold(room // (files - done))
        for section in sections:
            section.say_what_is_left_out()
        # Reading may have taken hours.
        check_output()
    page["notes"] = [reworded(one, sources) for one in dict.fromkeys(reporter.warnings + reporter.notes)][:MOST_NOTES]
    data = [(f"episode-{n}-{number}", own.data) for n, one in enumerate(sections) for number, own in one.held.items()]
    with atomic_output(path, force=True) as draft:
        write_page(draft, shown(title or listed(names, 3)), [("report", as_json(page)), *data])
        size = draft.stat().st_size
    return Report(path, size, names, [one.reasons for one in sections], [one.shown["episodes"] for one in sections])
