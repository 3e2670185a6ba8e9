"""Refuses a table whose headings don't say which columns are the states, and offers a --map to edit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from replaycli.sources import names
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import sample
from replaycli.sources.detection.readings import Reading, Reason, RefusalError, slot_lines
from replaycli.sources.facts import command_text
from replaycli.sources.layout import ReadOptions
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.targets import as_term
from replaycli.sources.user_map import WORDS

MOST_CHOICES = 32


def has_named_states(reading: Reading) -> bool:
    """Whether a reading's observations are more than one column among several like it, which its values picked."""
    table, label = reading.table, reading.layout.label_of("observations") or ""
    if (slot := table.slots.get(label)) is None or not slot.is_scalar:
        return True
    if "observations" in names.roles_of([label]):
        return not (label.lower() == "x" and any(other.lower() == "y" for other in table.slots))
    return reading.supported and not reading.reasons[label].guessed


def headings_error(reading: Reading, options: ReadOptions) -> RefusalError:
    """Lists the columns, with a command whose roles go by their types and the words in their headings."""
    table, roles = reading.table, _likely_roles(reading.table)
    pairs = ",".join(f"{WORDS.get(role, role)}={'+'.join(map(as_term, labels))}" for role, labels in roles.items())
    lines = [
        f"its headings don't say which of its {table.description} are the observations and the actions:",
        *slot_lines(table),
        "Name them with --map. + joins columns, * matches names, episode= groups the rows, and step= orders them.",
        "This goes only by the columns' types, so edit it:",
        f"  {command_text([*options.command, '--map', pairs])}",
    ]
    if not (reading.layout.bandit or roles.keys() & {"next_observations", *names.END_ROLES}):
        lines.insert(-2, "If each row stands alone, as a bandit's does, add --bandit.")
    columns = tuple(("+".join(map(as_term, labels)), role) for role, labels in roles.items())
    step = roles.get(names.STEP, [""])[0]
    layout = replace(reading.layout, columns=columns, grouped=names.EPISODE_LABELS in roles, step=step)
    reasons = {label: Reason("by its type", guessed=True) for label, _ in columns}
    others = {label: slot for label, slot in table.slots.items() if label not in roles["observations"]}
    return RefusalError(
        "\n".join(lines), replace(reading, layout=layout, table=replace(table, slots=others), reasons=reasons)
    )


def _likely_roles(table: Table) -> dict[str, list[str]]:
    """The columns of each role. COLUMN stands where none is left for the observations or the actions."""
    free = {label: slot for label, slot in table.slots.items() if slot.parts and not slot.doubt}
    named = names.roles_of(label for label in free if len(label) > 1)
    roles = {"observations": [], "actions": [], **{role: labels[:1] for role, labels in named.items()}}
    free = {label: slot for label, slot in free.items() if [label] not in roles.values()}
    free = {label: slot for label, slot in free.items() if names.stem(label) not in names.PROPENSITY_STEMS}
    stems = (*names.STEP_STEMS, *names.TIME_STEMS)

    def take(role: str, *tests: Callable[[str, Slot], object], last: bool = False) -> None:
        """Give an empty role to the first or `last` column that passes the first test that any does."""
        scalars = [(label, slot) for label, slot in free.items() if slot.is_scalar][:: -1 if last else 1]
        label = next((label for test in tests for label, slot in scalars if test(label, slot)), None)
        if label is not None and not roles.get(role) and len(free) > 1:
            roles[role] = [free.pop(label).label]

    take(
        names.EPISODE_LABELS,
        lambda label, slot: names.names_ids(label) and _levels(slot) < len(sample(slot)),
    )
    take(names.STEP, lambda label, slot: slot.is_time or names.stem(label) in stems)
    take("actions", lambda _, slot: slot.is_text and 1 < _levels(slot) <= MOST_CHOICES)
    take("rewards", lambda _, slot: slot.is_number and not slot.is_time and len(free) > 2, last=True)
    take("actions", lambda _, slot: slot.is_number and not slot.is_time, last=True)
    rest = [
        label for label, slot in free.items() if not (slot.is_text or slot.is_time or names.UNNAMED.fullmatch(label))
    ]
    roles["observations"] = roles["observations"] or rest
    return {role: labels or ["COLUMN"] for role, labels in roles.items()}


def _levels(slot: Slot) -> int:
    return len(np.unique(sample(slot, priors.SAMPLE_ROWS)))
