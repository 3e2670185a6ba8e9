"""Finds the buffer in whatever a file holds, and refuses when there is none, or more than one."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import listed
from replaycli.sources.libraries import LIBRARIES, Library, stable_baselines
from replaycli.sources.outline import describe, outline
from replaycli.sources.partitions import mark_parts, note_signal, table_of_parts, two_parts, use_violation_flags
from replaycli.sources.roles.by_map import UserMap
from replaycli.sources.roles.deciding import decide_roles
from replaycli.sources.roles.role import Roles
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.building import build_table
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.shapes import Shape, shape_of
from replaycli.sources.tables.table import Pieces, Table
from replaycli.sources.values import SEQUENCES, Where, children, is_array, length_of, path_text, plain

MOST_DEPTH = 8
MOST_VISITS = 20_000
MOST_ITEMS_ENTERED = 32
# Lists that hold the steps of an unfinished episode or n-step return, beside the buffer proper.
SCRATCH_WORDS = re.compile(r"n_?step|te?mp|cache|current|pending|local|ongoing")


@dataclass
class Found:
    """A buffer, and the paths in the file that it accounts for."""

    table: Table
    roles: Roles
    used: set[Where] = field(default_factory=set)


@dataclass(frozen=True)
class _Candidate:
    where: Where
    value: Any
    read: Callable[[], Found]
    is_bare_array: bool = False
    library: Library | None = None


def find_buffer(root: Any, options: ReadOptions) -> Found:
    start, value, holders = _select(root, options.select)
    candidates = list(_Search(options).candidates(value, start, holders))
    # Any matrix could be packed rows, so those are tried only when there is nothing else.
    candidates = [candidate for candidate in candidates if not candidate.is_bare_array] or candidates
    readings, failures = [], []
    for candidate in candidates:
        try:
            readings.append((candidate, candidate.read()))
        except InputError as error:
            failures.append((candidate, error))
    scratch = [pair for pair in readings if SCRATCH_WORDS.search(path_text(pair[0].where[len(start) :]).lower())]
    if len(scratch) < len(readings) or failures:
        failures += [(candidate, InputError("it is working space")) for candidate, _ in scratch]
        readings = [pair for pair in readings if pair not in scratch]
    if len(readings) > 1:
        choices = [
            f"  --select {shlex.quote(path_text(one.where))}    ({found.table.layout})" for one, found in readings
        ]
        raise LayoutError("\n".join([f"it holds {len(readings)} buffers; choose one:", *choices[:12]]))
    if not readings:
        raise _refusal(value, start, failures)
    chosen, found = readings[0]
    if options.unscale_actions and chosen.library is not stable_baselines:
        raise LayoutError("--unscale-actions is for Stable-Baselines3's buffers, and this is not one")
    if others := [path_text(other.where) for other, _ in failures if not other.is_bare_array]:
        found.table.remarks.warn(
            f"read {path_text(chosen.where)}, not {listed(others)}, which may hold steps too; --select picks another"
        )
    if chosen.where:
        found.table.layout += f", in {path_text(chosen.where)}"
    return found


def _refusal(value: Any, start: Where, failures: list[tuple[_Candidate, InputError]]) -> InputError:
    if failures and (not failures[0][0].is_bare_array or len(children(plain(value))) < 2):
        candidate, error = max(failures, key=lambda failure: length_of(plain(failure[0].value)) or 0)
        if candidate.where == start:
            return error
        if len(failures) == 1:
            return type(error)(f"{path_text(candidate.where)}: {error}")
        tree = f"\nIf the buffer is elsewhere, pick it with --select PATH. The file holds:\n{outline(value)}"
        return type(error)(f"{path_text(candidate.where)}: {error}{tree if isinstance(error, LayoutError) else ''}")
    node = plain(value)
    if isinstance(node, SEQUENCES) and all(item is None for item in node):
        return InputError(f"the buffer is empty: it is {describe(value)}{', all None' if node else ''}")
    return LayoutError(
        f"this is not a replay buffer that replaycli recognises: no rows, columns or episodes of states and actions "
        f"were found in\n{outline(value)}\nIf they are there, point to them with --select PATH, and name them with "
        "--map, such as --map obs=KEY,action=KEY,reward=KEY"
    )


def _select(root: Any, path: str | None) -> tuple[Where, Any, list[Holder]]:
    where: Where = ()
    value, holders = root, list[Holder]()
    rest = (path or "").strip("/")
    while rest:
        members = children(plain(value))
        # A key may hold a dot or a slash itself, so take the longest that fits.
        fitting = [key for key in members if re.match(rf"{re.escape(key)}($|[./])", rest)]
        if not fitting:
            place = f"{path_text(where)} holds" if where else "the file holds"
            raise LayoutError(f"--select finds no {rest!r}; {place}\n{outline(value)}")
        key = max(fitting, key=len)
        holders.insert(0, Holder(where, members))
        where, value, rest = (*where, key), members[key], rest[len(key) + 1 :]
    return where, value, holders


class _Search:
    """Walks down from a value, and stops at each thing that could be a buffer."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._map = UserMap.parse(options.map)
        self._seen: dict[int, Any] = {}

    def candidates(self, value: Any, where: Where, holders: list[Holder]) -> Iterator[_Candidate]:
        if id(value) in self._seen or len(self._seen) > MOST_VISITS:
            return
        node = plain(value)
        if not (isinstance(node, (Mapping, *SEQUENCES)) or is_array(node)):
            return
        self._seen[id(value)] = value
        if isinstance(node, Mapping):
            holder = Holder(where, children(node))
            if library := next((library for library in LIBRARIES if library.recognises(holder)), None):
                yield _Candidate(where, value, partial(self._read_library, library, holder), library=library)
                return
        if keys := two_parts(node):
            yield _Candidate(where, value, partial(self._read_parts, node, keys, where))
        elif shape := shape_of(node, self._map.keys):
            yield _Candidate(where, value, partial(self._read, value, shape, where, holders), shape is Shape.PACKED)
        elif len(holders) < MOST_DEPTH and not (isinstance(node, SEQUENCES) and len(node) > MOST_ITEMS_ENTERED):
            holder = Holder(where, children(node))
            for key, member in holder.members.items():
                yield from self.candidates(member, (*where, key), [holder, *holders])

    def _read(self, value: Any, shape: Shape, where: Where, holders: list[Holder]) -> Found:
        used: set[Where] = set()
        table = build_table(value, shape, where, holders, self._map.keys, used)
        note_signal(table)
        roles = self._roles(table)
        use_violation_flags(table, roles)
        return Found(table, roles, used)

    def _read_library(self, library: Library, holder: Holder) -> Found:
        used: set[Where] = set()
        table = library.read(holder, self._options, used)
        return Found(table, self._roles(table), used)

    def _read_parts(self, node: Any, keys: tuple[str, str], where: Where) -> Found:
        table, rare = table_of_parts(node, keys)
        roles = self._roles(table)
        if not mark_parts(table, roles, rare, keys, named=isinstance(node, Mapping)) and len(table.bounds) > 2:
            table.pieces = Pieces.EPISODES
            table.layout += " in 2 lists"
        return Found(table, roles, {(*where, key) for key in keys})

    def _roles(self, table: Table) -> Roles:
        return decide_roles(table, self._map, believe_names=self._options.as_stored)
