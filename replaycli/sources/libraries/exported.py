"""Format 1's own fields in another container, as `replaycli export` writes them. Nothing needs to be inferred."""

from dataclasses import replace

import numpy as np

from replaycli.schema import NUMBERING, REQUIRED_NAMES
from replaycli.sources.columns import slices
from replaycli.sources.layout import NUMBERED, ReadOptions
from replaycli.sources.names import DERIVED_KEY, HISTORY_KEY, NUMBER_ROLES, RARE_WORDS, role_of, roles_of
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Table
from replaycli.sources.user_map import UserMap
from replaycli.sources.values import is_array

FIELDS = (*REQUIRED_NAMES, "rewards", "costs", "next_known", "priorities", "partition")


def recognises(saved: Container) -> bool:
    """Reads all ids and steps, which must be valid in format 1."""
    if not saved.has(*REQUIRED_NAMES):
        return False
    ids, steps = (saved.get(name) for name in NUMBERING)
    if not all(is_array(column) and len(column.shape) == 1 and column.dtype.kind in "iu" for column in (ids, steps)):
        return False
    previous = 0
    for _, rows in slices(ids):
        if (np.diff(rows.astype(np.int64), prepend=previous) < 0).any():
            return False
        previous = int(rows[-1])
    return all(rows.min() >= 0 and rows.max() < 2**31 for _, rows in slices(steps))


def read(saved: Container, options: ReadOptions) -> Table:
    metadata = saved.child("metadata")
    derived = str(metadata.get(DERIVED_KEY)) if metadata.has(DERIVED_KEY) else None
    members = {key: value for key, value in saved.members.items() if key != derived}
    table = table_of_columns(members, saved.where)
    for key, value in members.items():
        # Elsewhere, a name such as `options` stands for settings.
        if key not in table.slots and key != "metadata" and is_array(value) and value.shape[0] == table.rows:
            table = table.with_slot(series_slot(key, value, [])).with_used(*saved.paths(key))
    table = table.with_used(*saved.paths(derived), *metadata.paths(DERIVED_KEY)) if derived else table
    roles = {key: role_of(key) or key for key in FIELDS}
    if not metadata.has(HISTORY_KEY):
        # Another program may have written these fields, and a `reward` or a `cost` beside them.
        suggested = roles_of(key for key, slot in table.slots.items() if slot.is_scalar and len(key) > 1)
        roles |= {suggested[role][0]: role for role in NUMBER_ROLES if role in suggested and role not in table.slots}
    description = f"{table.description} with format 1's fields"
    return replace(with_exact_roles(roles, table, options), description=description, library_layout={"order": NUMBERED})


def with_exact_roles(roles: dict[str, str], table: Table, options: ReadOptions) -> Table:
    """The table with these roles and no others, so that an extra field called `t` or `done` stays what it was."""
    known = {key: (role, "its name") for key, role in roles.items() if key in table.slots}
    extras = [key for key in table.slots if key not in known]
    # A --map without keys counts off the named columns that have no role.
    if not roles_of(extras) or (options.map is not None and not UserMap.parse(options.map).keys):
        return replace(table, known_roles=known)
    # Beside columns that have no names, a flag called `unsafe` would be taken to mark the rewards as costs.
    flags = [key for key in extras if key.isidentifier() and RARE_WORDS.search(key.lower()) and not role_of(key)]
    return replace(table, known_roles=known | {key: (key, "kept as it is") for key in flags}, named=False)
