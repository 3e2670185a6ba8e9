"""`replaycli.report`: gathers what the page shows of each file, within the size that can be mailed."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaycli.arguments import as_list
from replaycli.errors import UsageError
from replaycli.inputs.comparison import Comparison, Dataset, datasets_to_compare, open_all, path_in_errors
from replaycli.inputs.outputs import output_path
from replaycli.operations.inspect import summaries
from replaycli.plots.look import checked_look
from replaycli.plots.outputs import LEAST_FPS, MOST_FPS, check_replaceable
from replaycli.public import public
from replaycli.reporting import Assignment, Recorder, Reporter, Result, counted, listed, operation
from replaycli.reports import overview
from replaycli.reports.choosing import Choice, asked_for, choose, from_the_start
from replaycli.reports.episodes import Held, Packer
from replaycli.reports.listing import Listing
from replaycli.reports.packing import as_json, shown
from replaycli.reports.page import is_report, write_page
from replaycli.store import temporary
from replaycli.store.atomic import atomic_output
from replaycli.store.paths import OneSource, PathLike, Sources, as_arguments, given_names
from replaycli.validation.validate import validate
from replaycli.version import __version__

# Mail makes an attachment 1.37 times as large, and most servers then take 25 MB.
MOST_BYTES = 17_500_000
MOST_FILES = 24
# Each is for all the files together.
TABLE_BYTES, MOST_LISTED, MOST_CHOSEN, MOST_ASKED = 4_000_000, 50_000, 500, 2_000
MOST_NOTES, MOST_COMMAND_COLUMNS = 50, 2_000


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
    if len(sources) > MOST_FILES:
        raise UsageError(f"a report compares at most {MOST_FILES} files, not {len(sources)}; --as-one joins them")
    look, fields = checked_look(len(sources), title, labels, None, None, None), as_list(fields, "--field")
    asked, path = asked_for(episodes, MOST_ASKED // len(sources)), output_path(sources[0], output, ".report.html")
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise UsageError(f"can't write a report to {path}: its name must end in .html")
    options = [f"--field={name}" for name in fields] + [f"--{k}={v}" for k, v in (("x", x), ("y", y)) if v is not None]
    with open_all(sources, reporter) as buffers:
        inputs = [file for buffer in buffers for file in buffer.shards]
        check_replaceable(path, "-o", inputs, lambda: force or is_report(path))
        compared = Comparison(sources, buffers, reporter)
        names = look.names(compared, buffers)
        maps, files = overview.maps(compared, x, y, reporter), []
        for dataset, name, summary, own in zip(
            compared.datasets, names, summaries(compared, reporter), maps, strict=True
        ):
            with path_in_errors(dataset.buffer, buffers):
                files.append(_File(dataset, name, summary, own, asked, fields, options, len(sources), reporter))
        heading = shown(listed(names, 3) if title is None else title)
        page: dict[str, Any] = {
            "title": heading,
            "version": __version__,
            "distributions": overview.distributions(compared),
        }
        room = MOST_BYTES - len(as_json([page, *(file.shown for file in files)]))
        # What a small file leaves goes to the larger ones.
        for done, file in enumerate(sorted(files, key=lambda file: file.rows)):
            room -= file.hold(room // (len(files) - done))
    said = list(dict.fromkeys([*reporter.warnings, *reporter.notes]))
    page |= {"files": [file.shown for file in files], "notes": [_reworded(own, sources) for own in said[:MOST_NOTES]]}
    data = [(f"episode-{n}-{number}", own.data) for n, file in enumerate(files) for number, own in file.held.items()]
    for file in files:
        file.say_what_is_held()
    check_replaceable(path, "-o", inputs, lambda: force or is_report(path))
    with atomic_output(path, force=True) as draft:
        write_page(draft, heading, [("report", as_json(page)), *data])
        size = draft.stat().st_size
    return Report(path, size, names, [file.reasons for file in files], [file.shown["episodes"] for file in files])


class _File:
    """One of the datasets. `shown` is all that the page has of it but the episodes, which `hold` then packs."""

    def __init__(
        self,
        dataset: Dataset,
        name: str,
        summary: dict[str, Any],
        visitation: tuple[Any, Any],
        asked: Sequence[int],
        fields: Sequence[str],
        options: Sequence[str],
        files: int,
        reporter: Reporter,
    ) -> None:
        source, buffer = dataset.source, dataset.buffer
        self.rows, self._path, self._reporter = len(buffer), buffer.path, reporter
        self._asked = from_the_start(asked, summary["episodes"], buffer.path)
        checked = validate(source, reporter=_Quiet(reporter))
        # Another tool's file is judged as it is stored, where it may have other rows.
        is_alike = checked["rows"] == len(buffer)
        faults = {own["check"]: own["rows"] for own in checked["findings"] if is_alike}
        rows = sorted({row for own in faults.values() for row in own})
        self._packer = Packer(buffer, fields, visitation[1], rows, reporter)
        self._listing = Listing(buffer, self._asked, rows, MOST_LISTED // files, TABLE_BYTES // files, reporter)
        self._choice: Choice = choose(self._listing, self._asked, faults, MOST_CHOSEN // files)
        self.held: dict[int, Held] = {}
        self.reasons: dict[int, list[str]] = {}
        fps, again = buffer.card.get("fps"), ["replaycli", "report", *as_arguments(source), *options]
        self.shown = {
            "name": shown(name),
            **overview.described(summary, buffer.fields, files),
            **self._packer.contents,
            "findings": overview.findings(
                checked, self._listing if is_alike else None, lambda s: _reworded(s, [source])
            ),
            "unchecked": [_reworded(own, [source]) for own in checked["notes"] if own not in reporter.notes][
                :MOST_NOTES
            ],
            "map": visitation[0],
            "table": self._listing.packed(),
            "fps": fps if isinstance(fps, int | float) and LEAST_FPS <= fps <= MOST_FPS else None,
            "command": _reworded(shlex.join(again + ["--as-one"] * (len(as_arguments(source)) > 1)), [source]),
        }

    def hold(self, room: int) -> int:
        """Gives the bytes that it took."""
        held = self._packer.hold(self._listing, self._choice, room, exact=bool(self._asked))
        numbers = {line: int(self._listing.lines["number"][line]) for line in sorted(held)}
        self.held = {number: held[line] for line, number in numbers.items()}
        self.reasons = {number: self._choice.reasons[line] for line, number in numbers.items()}
        self.shown["held"] = [[number, self.reasons[number], own.thinned] for number, own in self.held.items()]
        return sum(len(own.data) for own in held.values())

    def say_what_is_held(self) -> None:
        """The page says the same in its own words."""
        say, path, total = self._reporter.warn if self._asked else self._reporter.note, self._path, self._listing.total
        if lost := [number for number in self._asked if number not in self.held]:
            say(f"{path}: there was no room for episode {listed(lost)}; ask for fewer with --episodes or --field")
        if thinned := [number for number, own in self.held.items() if own.thinned]:
            say(
                f"{path}: there was room for only some rows or frames of episode {listed(thinned)}; a report of fewer "
                "--episodes, or with --field, holds more of each"
            )
        if len(self._listing) < total:
            self._reporter.note(f"{path}: the table lists a sample of {len(self._listing):,} of {total:,} episodes")
        if found := self.shown["findings"]["entries"]:
            self._reporter.note(f"{path}: the report shows {counted(len(found), 'finding')} of validate")


class _Quiet(Recorder):
    """Shows only progress, for a second reading of a file."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.strict = False

    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def mapping(self, layout: str, assignments: Sequence[Assignment]) -> None:
        pass


def _reworded(text: str, sources: Sequence[Sources]) -> str:
    """A message or a command for the page. A pipe's temporary file is gone by the time that anyone reads it."""
    for name in (name for source in sources for name in given_names(source) if temporary.SUFFIX in name):
        text = text.replace(name, "FILE")
    return "\n".join(shown(line, MOST_COMMAND_COLUMNS) for line in text.split("\n")[:MOST_NOTES])
