"""Reads a published dataset by the roles that its format states, or by those that the user gives."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import listed
from replaycli.sources.datasets import DATASETS
from replaycli.sources.datasets.dataset import ChoiceError, Dataset
from replaycli.sources.datasets.places import MOST_DEPTH, holds_steps
from replaycli.sources.detection.audit import MOST_NAMED_ROWS, check_values
from replaycli.sources.detection.readings import Reading, Reason
from replaycli.sources.facts import command_text, fact
from replaycli.sources.files.opened import Loading
from replaycli.sources.layout import ASSUMED, VALUES, WHOLE_COLUMNS, Layout, LayoutMismatchError, ReadOptions
from replaycli.sources.names import END_ROLES, TERMINAL_ROLES, safe_name, unused_name
from replaycli.sources.steps import Steps
from replaycli.sources.tables.preparation import with_columns_for
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.targets import as_term, columns_named, mentions
from replaycli.sources.user_map import UserMap

MOST_CHOICES = 12


def dataset_format(path: Path, options: ReadOptions, depth: int = MOST_DEPTH) -> str | None:
    """The name of the published format that a source has, unless the user has named another library."""
    names = (name for name in DATASETS if options.pins.get("library", name) == name)
    # A folder with files of steps is those, whatever lies further down.
    depth = 0 if options.pins.keys().isdisjoint(("library", "select")) and holds_steps(path) else depth
    found = next((name for name in names if DATASETS[name].recognises(path, depth)), None)
    if found is None and options.pins.get("library") in DATASETS:
        raise LayoutMismatchError(f"it is not in the format of {options.pins['library']}", "library")
    return found


def read_dataset(
    name: str, path: Path, options: ReadOptions, loading: Loading
) -> tuple[Reading, Steps, Mapping[str, Any]]:
    """Its reading, its steps and its other values."""
    try:
        with loading.until_loaded:
            dataset = DATASETS[name].read(path, loading)
    except ChoiceError as error:
        lines = [
            f"  {command_text([*options.command, '--select', key])}  # {what}" for key, what in error.choices.items()
        ]
        more = [f"  and so on, for {listed(list(error.choices)[MOST_CHOICES:])}"] * (len(lines) > MOST_CHOICES)
        raise LayoutError("\n".join([f"{error}; choose one:", *lines[:MOST_CHOICES], *more])) from None
    if not dataset.table.rows:
        raise InputError("it has no rows")
    layout = replace(Layout(library=name, axes=WHOLE_COLUMNS, order=ASSUMED), **dataset.table.library_layout)
    layout = replace(layout, **{"agents": VALUES if options.agents else "", **options.pins})
    layout = replace(layout, order=ASSUMED) if options.assume_ordered else layout
    reading = _with_roles(dataset, layout, options)
    steps = Steps(reading.arranged(), reading.layout)
    lacks = [] if "rewards" in steps.slots else ["rewards"]
    lacks += [] if steps.slots.keys() & {*TERMINAL_ROLES} else ["terminals"]
    facts = [fact("lacks", roles=" or ".join(lacks))] if lacks else []
    if (steps.after is None or steps.after.missing is not None) and not layout.bandit:
        facts.append(fact("imitation"))
    facts += [doubt.fact for doubt in check_values(reading, steps)]
    for slot in (steps.slots[role] for role in END_ROLES if role in steps.slots):
        if rows := slot.absent_rows()[:MOST_NAMED_ROWS].tolist():
            facts.append(fact("odd_flag", column=slot.label, rows=rows))
    return replace(reading, facts=tuple(facts)), steps, dataset.values


def _with_roles(dataset: Dataset, layout: Layout, options: ReadOptions) -> Reading:
    table, user_map = dataset.table, UserMap.parse(options.map)
    if user_map.names and not user_map.targets:
        raise LayoutError(
            f"its keys have names, so --map takes pairs, such as obs=KEY; they are {listed(table.slots, 40)}"
        )
    given = dict(zip(user_map.targets, user_map.names, strict=True)) or dict(layout.columns)
    spoken = {name for target in given for names in columns_named(target, table.slots).values() for name in names}
    taken = {*given.values(), *(TERMINAL_ROLES if {*given.values()} & {*TERMINAL_ROLES} else ())}
    stated = {} if layout.columns else table.known_roles
    stated = {label: pair for label, pair in stated.items() if label not in spoken and pair[0] not in taken}
    reasons = {label: Reason(why) for label, (_, why) in stated.items()}
    reasons |= dict.fromkeys(given, Reason("the layout" if layout.columns else "--map"))
    roles = {label: role for label, (role, _) in stated.items()} | given
    usual = unused_name("observations", table.slots.__contains__)
    if (target := next((label for label, role in given.items() if role == "observations"), usual)) == usual:
        members = {label: name for label, name in dataset.observed.items() if label not in spoken}
        if dataset.is_guess and options.no_guess and usual not in given:
            flag = f"--map 'obs={'+'.join(map(as_term, members))}'"
            raise LayoutError(f"--no-guess is set, and nothing says which keys are observed; name them, as in {flag}")
        why = f"from {listed(members, 20)}" if dataset.is_guess else "its format"
        reasons.setdefault(usual, Reason(why, dataset.is_guess))
        table, roles = _grouped(table, usual, members), {usual: "observations"} | roles
    elif labels := _pictures_among(target, table):
        shared = {label: table.slots[label] for label in mentions(given.keys() - {target}, table.slots)}
        table = _grouped(table, target, {label: dataset.observed.get(label) or safe_name(label) for label in labels})
        table = replace(table, slots={**table.slots, **shared})
    if missing := [role for role in ("observations", "actions") if role not in roles.values()]:
        raise LayoutError(
            f"no key holds the {missing[0]}; name one with --map action=KEY, of {listed(dataset.table.slots, 40)}"
        )
    layout = replace(layout, columns=tuple(roles.items()))
    return Reading(layout, with_columns_for(table, layout, UserMap.parse(None))[0], reasons=reasons)


def _pictures_among(target: str, table: Table) -> list[str]:
    """The several keys that a target joins, if some can't be part of a vector, so that they stay apart in a group."""
    terms = columns_named(target, table.slots).values()
    labels = list(dict.fromkeys(name for names in terms for name in names))
    slots = [table.slots[label] for label in labels if table.slots[label].parts]
    is_group = (
        all(terms)
        and len(slots) == len(labels) > 1
        and any(slot.is_text or len(slot.column.shape) > 2 for slot in slots)
    )
    return labels if is_group else []


def _grouped(table: Table, label: str, members: Mapping[str, str]) -> Table:
    """The table with one slot in place of these, whose parts have these paths."""
    slots = {key: table.slots[key] for key in members if table.slots[key].parts}
    if not slots and members:
        key = next(iter(members))
        raise InputError(f"it has no observations, since {key} can't be read: {table.slots[key].unusable}")
    if not slots:
        raise LayoutError(f"no key holds observations; name one with --map obs=KEY, of {listed(table.slots, 40)}")

    def joined(own: Mapping[str, Slot]) -> Slot:
        paths = {key: f"/{members[key]}" if members[key] else "" for key in own}
        parts = {paths[key] + suffix: part for key, slot in own.items() for suffix, part in slot.parts.items()}
        return Slot(label, parts, missing=next(iter(own.values())).missing)

    later = {key: slot.after for key, slot in slots.items() if slot.after}
    group = replace(joined(slots), after=joined(later) if len(later) == len(slots) else None)
    # Next values that only some members have stay, as extras.
    others = {} if group.after else {one.label: one for one in later.values()}
    return replace(
        table, slots={label: group} | {key: one for key, one in table.slots.items() if key not in slots} | others
    )
