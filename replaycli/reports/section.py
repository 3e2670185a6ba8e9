"""One dataset's part of a report: its findings, its table, and the episodes that are chosen from those."""

import math
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from replaycli.inputs.comparison import Dataset
from replaycli.plots.heatmap_counts import Plane
from replaycli.plots.outputs import card_fps
from replaycli.reporting import Assignment, Recorder, Reporter, counted, listed
from replaycli.reports import overview
from replaycli.reports.choosing import choose, from_the_start
from replaycli.reports.episodes import Held, Packer
from replaycli.reports.listing import Listing
from replaycli.reports.packing import shown
from replaycli.store import temporary
from replaycli.store.buffer import Buffer
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.live.rings import IN_MEMORY
from replaycli.store.paths import Sources, as_arguments, given_names
from replaycli.validation.checks import FIRST_ROWS
from replaycli.validation.validate import LISTED_ROWS, validated

# For all the files together.
TABLE_BYTES, MOST_LISTED = 4_000_000, 50_000
MOST_CHOSEN, MOST_TRACES = 500, 512
MOST_NOTES = 50
MOST_NAME_COLUMNS, MOST_LINE_COLUMNS = 500, 2_000


class Request(NamedTuple):
    """The options that apply to each of so many `files`."""

    episodes: list[int]
    fields: list[str]
    x: str | None
    y: str | None
    files: int

    @property
    def flags(self) -> list[str]:
        """Those that a report of other episodes should keep."""
        pairs = [*(("field", name) for name in self.fields), ("x", self.x), ("y", self.y)]
        return [f"--{flag}={value}" for flag, value in pairs if value is not None]


class Section:
    """`describe` fills `shown`, which is all that the page has but the episodes, and then `hold` packs those.

    What can be wrong with the options shows on making one, before any pass over wide rows. The buffer must stay open.
    """

    def __init__(self, dataset: Dataset, request: Request, reporter: Reporter) -> None:
        self._dataset, self._request, self._reporter = dataset, request, reporter
        self._packer = Packer(dataset.buffer, request.fields, MOST_TRACES // math.ceil(request.files / 4), reporter)
        self._asked = from_the_start(request.episodes, dataset.buffer)
        self.shown: dict[str, Any] = {}
        self._lost: list[int] = []
        self.held: dict[int, Held] = {}
        self.reasons: dict[int, list[str]] = {}

    def describe(self, summary: dict[str, Any], visitation: dict[str, Any] | None, plane: Plane | None) -> None:
        """`summary` is as `inspect` gives it. Validating and listing take further passes."""
        (source, name, buffer, _), files, reporter = self._dataset, self._request.files, self._reporter
        # A live buffer may have moved on since it was opened. Another tool's file is judged as it is stored.
        is_ours = isinstance(source, Buffer) or all(map(is_replaycli_file, buffer.shards))
        checked = validated(source, buffer if is_ours else source, _OnlyProgress(reporter), FIRST_ROWS // files)
        is_alike, said = checked["rows"] == len(buffer), {*reporter.notes, *reporter.warnings}
        self._faults = {own["check"]: own["rows"] for own in checked["findings"] if is_alike}
        rows = sorted({row for own in self._faults.values() for row in own[:LISTED_ROWS]})
        self._packer.plane, self._packer.marked = plane, rows
        self._listing = Listing(buffer, self._asked, rows, MOST_LISTED // files, TABLE_BYTES // files, reporter)
        arguments = as_arguments(source)
        command = ["replaycli", "report", *arguments, *["--as-one"] * (len(arguments) > 1), *self._request.flags]

        def words(text: str) -> str:
            return reworded(text, [source])

        self.shown |= {
            "name": shown(name),
            **overview.described(summary, buffer.fields, files),
            **self._packer.contents,
            "findings": overview.findings(checked, words) | {"placed": is_alike},
            "unchecked": [words(note) for note in checked["notes"] if note not in said][:MOST_NOTES],
            "map": visitation,
            "table": self._listing.packed(),
            "fps": card_fps(buffer.card),
            "command": words(shlex.join(command)),
        }

    def hold(self, room: int) -> int:
        """Gives the bytes that it took."""
        choice, numbers = choose(self._listing, self._asked, self._faults, MOST_CHOSEN), self._listing.lines["number"]
        held = self._packer.hold(self._listing, choice, room, exact=bool(self._asked))
        self.held = {int(numbers[line]): held[line] for line in sorted(held)}
        self.reasons = {int(numbers[line]): choice.reasons[line] for line in sorted(held)}
        self.shown["held"] = [[number, self.reasons[number], own.thinned] for number, own in self.held.items()]
        self.shown["picks"] = [int(numbers[line]) for line in choice.first if line in held]
        self._lost = [int(numbers[line]) for line in choice.first if line not in held]
        return sum(len(own.data) for own in held.values())

    def say_what_is_left_out(self) -> None:
        path, reporter, listing = self._dataset.buffer.path, self._reporter, self._listing
        say = reporter.warn if self._asked else reporter.note
        advice = "a report of fewer episodes, files or fields holds more of each"
        if self._lost:
            say(f"{path}: there was no room for episode {listed(self._lost)}; {advice}")
        if thinned := [number for number, own in self.held.items() if own.thinned]:
            say(f"{path}: there was room for only some rows or frames of episode {listed(thinned)}; {advice}")
        if len(listing) < listing.total:
            reporter.note(f"{path}: the table lists a sample of {len(listing):,} of {listing.total:,} episodes")
        if found := self.shown["findings"]["entries"]:
            reporter.note(f"{path}: validate has {counted(len(found), 'finding')}, which the report shows")


class _OnlyProgress(Recorder):
    """For a second reading of a file, of which all has been said."""

    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def mapping(self, layout: str, assignments: Sequence[Assignment]) -> None:
        pass


def reworded(text: str, sources: Sequence[Sources]) -> str:
    """A message or a command for the page. `FILE` stands for a long list of files, or for what has no lasting one."""
    for source in sources:
        if len(arguments := shlex.join(as_arguments(source))) > MOST_NAME_COLUMNS:
            text = text.replace(arguments, "FILE")
        for name in (name for name in given_names(source) if temporary.SUFFIX in name or name == IN_MEMORY.name):
            text = text.replace(shlex.quote(name), "FILE").replace(name, "FILE")
    return "\n".join(shown(line, MOST_LINE_COLUMNS) for line in text.split("\n")[:MOST_NOTES])
