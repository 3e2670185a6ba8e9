"""Words a refusal: what is in doubt, what the slots hold, and a full command for each likely reading."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import fields

import numpy as np

from replaycli.errors import LayoutError
from replaycli.sources.columns import head
from replaycli.sources.detection.readings import Reading
from replaycli.sources.facts import column_name
from replaycli.sources.layout import Layout
from replaycli.sources.layout_file import value_text
from replaycli.sources.names import DROPPED, TERMINAL_ROLES
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.table import Slot, extra_name
from replaycli.sources.user_map import WORDS, mapped_labels

MOST_COMMANDS, MOST_SHOWN_SLOTS = 6, 24
# The fields of a layout that whole readings may differ in, besides the roles.
SCORED_KEYS = ("axes", "written", "lengths", "final_rows", "offsets")


class RefusalError(LayoutError):
    """Detection could not decide. `reading` is the likeliest, so that its layout can be saved and edited."""

    def __init__(self, message: str, reading: Reading) -> None:
        super().__init__(message)
        self.reading = reading


def several_buffers_error(readings: Mapping[str, Reading], options: ReadOptions) -> RefusalError:
    """Offers a --select for each of the buffers, which are given by path, longest first."""
    paths = sorted(readings, key=lambda path: -readings[path].table.rows)
    lines = [f"it holds {len(paths)} buffers; choose one:"]
    for path in paths[: 2 * MOST_COMMANDS]:
        lines.append(f"  {shlex.join([*options.command, '--select', path])}  # {readings[path].table.description}")
    return RefusalError("\n".join(lines), readings[paths[0]])


def ambiguity_error(doubt: str, offered: list[Reading], rivals: list[Reading], options: ReadOptions) -> RefusalError:
    """Gives a command for each `offered` reading: its roles, and a pin for whatever else the `rivals` disagree on."""
    table = offered[0].arranged()
    slots = list(table.slots.values())[:MOST_SHOWN_SLOTS]
    width = max(len(column_name(slot.label)) for slot in slots)
    lines = [f"can't tell what is what in {table.description}: {doubt}."]
    for slot in slots:
        lines.append(f"  {column_name(slot.label):{width}}  {slot.describe():20}  {_value_summary(slot)}".rstrip())
    lines.append("Run the one that fits; the likeliest is first. done is 1 where an episode ends, and mask is 0 there:")
    disputed = [key for key in SCORED_KEYS if len({getattr(one.layout, key) for one in rivals}) > 1]
    disputed += ["environments"] * (len({one.layout.environments for one in offered}) > 1)
    for reading in offered:
        keys = dict.fromkeys([*disputed, *sorted(reading.guesses if options.no_guess else ())])
        pins = [word for key in keys for word in ("--pin", f"{key}={value_text(reading.layout, key)}")]
        lines.append(f"  {shlex.join([*options.command, '--map', map_text(reading), *pins])}")
    return RefusalError("\n".join(dict.fromkeys(lines)), offered[0])


def describe_difference(one: Reading, other: Reading) -> str:
    """The first thing that two readings disagree on, in words."""
    for key in (field.name for field in fields(Layout) if field.name != "columns"):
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
        return ",".join(f"{WORDS.get(role, role)}={label}" for label, role in roles.items() if role != DROPPED)
    extras = {label: extra_name(table.slots[label]) if table.slots[label].parts else DROPPED for label in labels}
    words = [WORDS.get(roles[label], roles[label]) if label in roles else extras[label] for label in labels]
    return ",".join(word if word == DROPPED or words.count(word) == 1 else f"slot_{n}" for n, word in enumerate(words))


def _value_summary(slot: Slot) -> str:
    if not slot.parts:
        return slot.unusable or ""
    levels = np.unique(head(slot.column, 1000).astype(np.float64))
    if len(levels) <= 4:
        return "values " + ", ".join(f"{level:.3g}" for level in levels)
    return f"from {levels[0]:.3g} to {levels[-1]:.3g}"
