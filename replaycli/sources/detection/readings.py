"""A reading is a layout with its score and its reasons. A refusal gives a full command for each likely one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from replaycli.errors import LayoutError
from replaycli.reporting import listed
from replaycli.sources.arrangement import arranged
from replaycli.sources.columns import head
from replaycli.sources.detection.evidence import sample_size
from replaycli.sources.facts import Fact, column_name, command_text, fact
from replaycli.sources.layout import Axes, Layout, ReadOptions
from replaycli.sources.layout_file import value_text
from replaycli.sources.names import DROPPED, END_ROLES, TERMINAL_ROLES
from replaycli.sources.tables.table import Slot, Table, extra_name
from replaycli.sources.targets import as_term
from replaycli.sources.user_map import WORDS, mapped_labels

MOST_COMMANDS, MOST_SHOWN_SLOTS = 6, 24
# The fields of a layout that whole readings may differ in, besides the roles.
SCORED_KEYS = ("axes", "agents", "written", "lengths", "final_rows", "offsets")


class Reason(NamedTuple):
    """Why a column has its role."""

    text: str
    guessed: bool = False
    """Whether only the priors decide it, and nothing in the data."""


@dataclass(frozen=True)
class Reading:
    """Detection starts with a bare layout, and each stage returns copies in which more of it is filled in."""

    layout: Layout
    table: Table
    """As it was built, before the layout arranges it."""
    prior: float = 0.0
    evidence: float = 0.0
    """The two parts of the score, in nats: how common such a layout is, and what the data shows for it."""
    supported: bool = True
    """False where nothing shows that these are steps at all. Such a reading is offered, but never taken."""
    reasons: Mapping[str, Reason] = field(default_factory=dict)
    """For each column with a role: why."""
    guesses: frozenset[str] = frozenset()
    """The fields of the layout, besides the roles, that only the priors decide."""
    by_position: bool = False
    """Whether the roles come from the slots' order and values, rather than from names."""
    lag: int = 1
    """Row i's next state is the state of row i + lag."""
    facts: tuple[Fact, ...] = ()
    takes_parts: bool = True
    """False beside a reading that takes the axis of the parts for environments, as is the custom."""

    @property
    def score(self) -> float:
        return self.prior + self.evidence

    def arranged(self) -> Table:
        """The table as the layout arranges it. Each call makes new views, and some layouts need a pass for that."""
        return arranged(self.table, self.layout)

    def with_layout(self, prior: float = 0.0, evidence: float = 0.0, *, guess: bool = False, **changes: Any) -> Reading:
        """A copy with these fields of its layout changed, and `prior` and `evidence` added to its score."""
        return replace(
            self,
            layout=replace(self.layout, **changes),
            prior=self.prior + prior,
            evidence=self.evidence + evidence,
            guesses=self.guesses | set(changes if guess else ()),
        )

    def with_roles(self, roles: Mapping[str, str]) -> Reading:
        """A copy with other roles for some columns, by label."""
        return self.with_layout(columns=tuple({**dict(self.layout.columns), **roles}.items()))

    def with_fact(self, kind: str, **data: Any) -> Reading:
        return replace(self, facts=(*self.facts, fact(kind, **data)))


class RefusalError(LayoutError):
    """Detection could not decide. `reading` is the likeliest, so that its layout can be saved and edited."""

    def __init__(self, message: str, reading: Reading) -> None:
        super().__init__(message)
        self.reading = reading


def several_buffers_error(
    readings: Mapping[str, Reading], options: ReadOptions, axes: Axes | None, *, are_alike: bool
) -> RefusalError:
    """Offers a --select for each of the buffers, longest first, and the `axes` that would make them episodes."""
    paths = sorted(readings, key=lambda path: -readings[path].table.rows)
    lines = [f"it holds {len(paths)} buffers; choose one:"]
    for path in paths[: 2 * MOST_COMMANDS]:
        lines.append(f"  {command_text([*options.command, '--select', path])}  # {readings[path].table.description}")
    if axes:
        pin = command_text([*options.command, "--pin", f"axes={','.join(axes)}"])
        lines += ["Or if each is an episode, read them all:", f"  {pin}"]
    if are_alike and not options.agents:
        lines += ["Or if each is an agent's, join them:", f"  {command_text([*options.command, '--agents'])}"]
    return RefusalError("\n".join(lines), readings[paths[0]])


def agents_error(reading: Reading, options: ReadOptions) -> RefusalError:
    """For --no-guess, where what was read as environments could be agents."""
    chosen = (*options.command, *(("--map", options.map) if options.map else ()))
    lines = ["only custom speaks for parallel environments, and --no-guess is set. Run the one that fits:"]
    lines += [f"  {command_text([*chosen, *flags])}" for flags in (("--pin", "agents=none"), ("--agents",))]
    return RefusalError("\n".join(lines), reading)


def ambiguity_error(doubt: str, offered: list[Reading], rivals: list[Reading], options: ReadOptions) -> RefusalError:
    """Gives a command for each `offered` reading: its roles, and a pin for whatever else the `rivals` disagree on."""
    table = offered[0].arranged()
    lines = [f"can't tell what is what in {table.description}: {doubt}.", *slot_lines(table)]
    if may_be_bandit(offered[0]):
        lines += ["If each row stands alone, as a bandit's does:", f"  {command_text([*options.command, '--bandit'])}"]
    lines.append("Run the one that fits; the likeliest is first. done is 1 where an episode ends, and mask is 0 there:")
    disputed = [key for key in SCORED_KEYS if len({getattr(one.layout, key) for one in rivals}) > 1]
    disputed += ["environments"] * (len({one.layout.environments for one in offered}) > 1)
    for reading in offered:
        keys = dict.fromkeys([*disputed, *sorted(reading.guesses if options.no_guess else ())])
        pins = [word for key in keys for word in ("--pin", f"{key}={value_text(reading.layout, key)}")]
        lines.append(f"  {command_text([*options.command, '--map', map_text(reading), *pins])}")
    return RefusalError("\n".join(dict.fromkeys(lines)), offered[0])


def may_be_bandit(reading: Reading) -> bool:
    """Whether nothing shows that a row leads to another. By position, a click looks just like a flag."""
    table, roles = reading.arranged(), {role for _, role in reading.layout.columns}
    roles -= {*END_ROLES} if reading.by_position and not reading.supported else set()
    has_more = table.episodic or any(slot.after for slot in table.slots.values())
    return not (reading.layout.bandit or has_more or roles & {"next_observations", *END_ROLES})


def slot_lines(table: Table) -> list[str]:
    """A line for each of the first slots, with its type and some of its values, and one that names the rest."""
    slots, rest = list(table.slots.values())[:MOST_SHOWN_SLOTS], list(table.slots)[MOST_SHOWN_SLOTS:]
    width = max(len(column_name(slot.label)) for slot in slots)
    lines = [
        f"  {column_name(one.label):{width}}  {one.describe():20}  {_value_summary(one)}".rstrip() for one in slots
    ]
    return lines + [f"  and {listed(map(column_name, rest), 4 * MOST_SHOWN_SLOTS)}"] * bool(rest)


def describe_difference(one: Reading, other: Reading) -> str:
    """The first thing that two readings disagree on, in words."""
    for key in (entry.name for entry in fields(Layout) if entry.name != "columns"):
        if getattr(one.layout, key) != getattr(other.layout, key):
            return f"{key} could be '{value_text(one.layout, key)}' or '{value_text(other.layout, key)}'"
    for role in ("observations", "actions", "rewards", "next_observations"):
        if len(labels := dict.fromkeys(reading.layout.label_of(role) for reading in (one, other))) > 1:
            return f"{' or '.join(map(column_name, filter(None, labels)))} could be the {role.replace('_', ' ')}"
    labels = dict.fromkeys(reading.layout.label_of(role) for reading in (one, other) for role in TERMINAL_ROLES)
    return f"{' or '.join(map(column_name, filter(None, labels)))} could be done, a mask or neither"


def map_text(reading: Reading) -> str:
    """The value of --map that gives a reading's roles."""
    table = reading.arranged()
    roles = {label: role for label, role in reading.layout.columns if table.known_roles.get(label, ("",))[0] != role}
    labels = mapped_labels(table)
    is_positional = not table.named and all(label.isdigit() for label in labels)
    if not (is_positional and roles.keys() - table.known_roles.keys() <= {*labels}):
        return ",".join(
            f"{WORDS.get(role, role)}={_as_target(label, table)}" for label, role in roles.items() if role != DROPPED
        )
    extras = {label: extra_name(table.slots[label]) if table.slots[label].parts else DROPPED for label in labels}
    words = [WORDS.get(roles[label], roles[label]) if label in roles else extras[label] for label in labels]
    return ",".join(word if word == DROPPED or words.count(word) == 1 else f"slot_{n}" for n, word in enumerate(words))


def _as_target(label: str, table: Table) -> str:
    """A real name wins over the syntax of --map, so only a comma needs quotes."""
    return as_term(label) if "," in label and not table.slots.get(label, Slot(label)).is_joined else label


def _value_summary(slot: Slot) -> str:
    if not slot.parts:
        return slot.unusable or ""
    if slot.is_scalar and (slot.is_text or slot.is_time):
        firsts = np.sort(np.unique(head(slot.column, 1000), return_index=True)[1]).tolist()
        return ", ".join([*map(slot.shown, firsts[: 3 if slot.is_text else 1]), *["..."] * (len(firsts) > 3)])
    levels = np.unique(head(slot.column, min(1000, sample_size(slot.width)))).astype(np.float64)
    if len(levels) <= 4:
        return "values " + ", ".join(f"{level:.3g}" for level in levels)
    return f"from {levels[0]:.3g} to {levels[-1]:.3g}"
