"""Which episodes a report holds, and why: those that were asked for, or else those most worth a look."""

import numbers
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from replaycli.episodes.table import EpisodeScanner
from replaycli.errors import UsageError
from replaycli.reports.listing import RANKED, RANKINGS, Listing
from replaycli.schema import Array
from replaycli.store.buffer import Buffer, episode_number

ASKED, TYPICAL, RANDOM = "asked for", "typical", "random"
MOST_FAULTY = 20
_SPAN = re.compile(r"(-?\d{1,18})|(\d{1,18})\s*-\s*(\d{1,18})")


class Choice(NamedTuple):
    """Lines of a listing. The `first` are held even if thinned, and the `others` only if they fit whole."""

    first: list[int]
    others: list[int]
    reasons: dict[int, list[str]]


def asked_for(episodes: str | int | Iterable[int] | None, most: int) -> list[int]:
    """The numbers in `3,17,40-45,-1`, or in any iterable."""
    if episodes is None:
        return []
    if isinstance(episodes, str):
        given: Iterable[object] = (number for word in episodes.split(",") for number in _span(word.strip()))
    else:
        given = episodes if np.iterable(episodes) else [np.asarray(episodes).item()]
    found = list(islice(given, most + 1))
    whole = [int(one) for one in found if isinstance(one, numbers.Integral) and not isinstance(one, bool)]
    if not found or len(whole) < len(found):
        raise UsageError(f"--episodes takes the numbers of episodes, such as 3,17,40-45, not {episodes!r}")
    if len(whole) > most:
        raise UsageError(f"--episodes can name at most {most:,} for this many files; make several reports")
    return whole


def _span(word: str) -> Iterable[object]:
    match = _SPAN.fullmatch(word)
    span = match and (range(int(match[1]), int(match[1]) + 1) if match[1] else range(int(match[2]), int(match[3]) + 1))
    return span or [word]


def from_the_start(asked: Sequence[int], buffer: Buffer) -> list[int]:
    """The distinct numbers from 0 that were asked for, once each is known to be the buffer's."""
    scanner = EpisodeScanner(buffer.fields, totals=())
    total = sum(len(piece["id"]) for piece in scanner.pieces(buffer.blocks(scanner.inputs))) if asked else 0
    return sorted({episode_number(buffer, number, total) for number in asked})


def choose(listing: Listing, asked: Sequence[int], findings: Mapping[str, Sequence[int]], most: int) -> Choice:
    """One of each kind, then more of each in turn, then random ones up to `most`. `findings` has each check's rows."""
    if asked:
        lines = np.searchsorted(listing.lines["number"], asked).tolist()
        return Choice(lines, [], {line: [ASKED] for line in lines})
    kinds = _ranked_kinds(listing)
    for check, rows in findings.items():
        faulty = dict.fromkeys(line for line in map(listing.line_of, rows) if line is not None)
        kinds[f"finding: {check}"] = list(faulty)[:MOST_FAULTY]
    reasons, rounds = defaultdict(list), defaultdict(list)
    for kind, lines in kinds.items():
        for rank, line in enumerate(lines):
            reasons[line].append(f"{kind} #{rank + 1}" if rank and kind in RANKINGS else kind)
            rounds[rank].append(line)
    first = list(dict.fromkeys(rounds.pop(0, [])))
    random = [line for line in listing.shuffled(most + len(first)).tolist() if line not in first]
    for line in random[:1] + [line for line in random[1:] if line not in reasons]:
        reasons[line].append(RANDOM)
    # Random ones take their turn, so that a report with room for a few shows ordinary episodes too.
    later = [line for rank in sorted(rounds) for line in rounds[rank] + random[rank : rank + 1]] + random
    first += random[:1]
    return Choice(
        first, [line for line in dict.fromkeys(later) if line not in first][: max(most - len(first), 0)], reasons
    )


def _ranked_kinds(listing: Listing) -> dict[str, list[int]]:
    """By returns and costs, or by lengths where the returns tell no episodes apart."""
    orders = {kind: listing.ranked(*ranking) for kind, ranking in RANKINGS.items()}
    values = {kind: listing.lines.get(RANKINGS[kind][0], np.empty(0))[order] for kind, order in orders.items()}
    # What ties with the other end of its ranking, such as a cost of 0, does not stand out.
    ahead: dict[str, Array] = {kind: order[values[kind] != values[kind][-1:]] for kind, order in orders.items()}
    main = "best" if len(ahead["best"]) else "longest"
    wanted = ("best", "worst", "highest cost") if main == "best" else ("longest", "shortest", "highest cost")
    order, count = orders[main], min(RANKED, max(len(orders[main]) // 8, 1))
    kinds = {kind: ahead[kind][:count].tolist() for kind in wanted}
    middle = order[np.argsort(abs(np.arange(len(order)) - len(order) // 2), kind="stable")]
    extremes = [*kinds[wanted[0]], *kinds[wanted[1]]]
    return kinds | {TYPICAL: middle[~np.isin(middle, extremes)][:count].tolist()}
