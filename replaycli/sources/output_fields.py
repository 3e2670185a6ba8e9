"""Applies a layout: turns a table into format-1 fields, block by block. Nothing is guessed here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from replaycli.labels import joined_labels
from replaycli.padding import LENGTHS, lengths_name
from replaycli.parts import PARTS, TIMEOUT_PARTS, counted_names, fitted_parts
from replaycli.reporting import Assignment
from replaycli.schema import (
    FIXED_DTYPES,
    RESERVED_NAMES,
    STANDARD_NAMES,
    Block,
    Field,
    in_standard_order,
    members,
    next_partners,
    root_of,
    rows_with,
)
from replaycli.sources import names
from replaycli.sources.boundaries import find_boundaries, suspect_ends
from replaycli.sources.columns import (
    Column,
    Mapped,
    annotate,
    annotations_of,
    described,
    filled_with,
    in_order_of,
    known_flags,
    reshaped,
    rows_where,
    slices,
    spans_of,
    with_nan,
    with_one_table,
    with_zeros,
)
from replaycli.sources.facts import column_name, fact
from replaycli.sources.flag_values import invalid_flag_rows
from replaycli.sources.layout import NUMBERED, Layout, Source
from replaycli.sources.ragged import ragged_axis, row_lengths, with_one_width
from replaycli.sources.row_sets import without
from replaycli.sources.steps import Steps
from replaycli.sources.tables.stacking import fill_missing
from replaycli.sources.tables.table import NOTHING, Slot, extra_name
from replaycli.sources.wholes import other_total, parts_of
from replaycli.store.buffer import block_rows

# How the mapping shows the roles that are not copied as they are.
FLAG_TARGETS = {
    "terminals": "terminals",
    "timeouts": "timeouts",
    names.DONES: "terminals",
    names.MASKS: "terminals (inverted)",
    names.EPISODE_STARTS: "episode starts",
    names.EPISODE_ENDS: "episode ends",
    names.CONTINUES: "episode ends (inverted)",
}


def apply_layout(
    steps: Steps, layout: Layout, reasons: Mapping[str, tuple[str, bool]], agents: Sequence[str] = ()
) -> Source:
    """The source's fields and blocks. Episodes are found here, and rows are read only when the blocks are.

    `reasons` has, for each column with a role, why, and whether that is a guess. They only go into the mapping.
    `agents` are names that the source lists beside its rows.
    """
    found = steps.agents if layout.agents else ()
    agents = tuple(agents) if found == counted_names("agent", len(agents)) else found
    plan, table = _FieldPlan(steps, layout, agents), steps.table
    mapping = []
    for label, target in plan.targets.items():
        slot = table.slot(label) or Slot(label)
        kept = "kept as it is" + ("; --map can name it" if label[:1].isdigit() else "")
        reason, guessed = reasons.get(label, (slot.unusable or kept, False))
        mapping.append(Assignment(column_name(label), slot.describe(), target, reason, guessed))
    fields = in_standard_order(plan.fields())
    step, facts = block_rows(fields.values()), tuple(plan.facts)

    def blocks() -> Iterator[Block]:
        return (plan.block(start, min(start + step, table.rows)) for start in range(0, table.rows, step))

    card = {**table.card, "agents": list(agents)} if agents else table.card
    return Source(table.description, tuple(mapping), fields, table.rows, blocks, table.values, facts, layout, card)


class _FieldPlan:
    """The column behind each output field. `targets` says what became of each slot, for the mapping."""

    def __init__(self, steps: Steps, layout: Layout, agents: tuple[str, ...]) -> None:
        table, roles = steps.table, dict(layout.columns)
        self.facts = [*table.facts, *([fact("agents", count=len(agents), names=list(agents))] if agents else ())]
        self._steps, self._numbered, self._agents = steps, layout.order == NUMBERED and not layout.bandit, agents
        self._boundaries = find_boundaries(steps, layout, self.facts)
        self._columns: dict[str, Column] = {}
        self._origins: dict[str, tuple[str, Column]] = {}
        self._by_root: dict[str, list[str]] = {}
        self._ends: Column | None = None
        is_ragged = any(one.is_padded for one in table.slots.values())
        self._reserved = (*RESERVED_NAMES, *STANDARD_NAMES, *[LENGTHS] * is_ragged)
        self._add_states()
        # Extras come second, so that they are the ones to be renamed.
        targets = {label: self._add_role(steps.by_label[label], role) for label, role in roles.items()}
        targets |= {label: self._add_extra(slot) for label, slot in table.slots.items() if label not in roles}
        self.targets = {label: targets[label] for label in (*table.slots, *roles)}
        self.facts += suspect_ends(steps, self._boundaries)
        self._add_lengths()
        self._columns |= known_flags(self._origins, self._columns, self.facts)
        self._describe()

    def fields(self) -> dict[str, Field]:
        fields = {name: Field.of(rows) for name, rows in self.block(0, 1).items()}
        for name, column in self._columns.items():
            fields[name] = replace(fields[name], labels=(stored := annotations_of(column)).labels, names=stored.names)
        return fields

    def block(self, start: int, stop: int) -> Block:
        block = {}
        # Where next states are the following rows', one read serves both.
        for name in (
            members("observations", self._columns)
            if self._steps.after is None and stop < self._steps.table.rows
            else ()
        ):
            states = np.asarray(self._columns[name][start : stop + 1])
            block[name], block[f"next_{name}"] = states[:-1], states[1:]
        block |= {name: np.asarray(column[start:stop]) for name, column in self._columns.items() if name not in block}
        block, after = self._boundaries.flags(start, stop) | block, self._steps.after
        if self._ends is not None:
            before = self._ends[start - 1 : start] if start else None
            block[PARTS["terminals"]] = fitted_parts(
                block[PARTS["terminals"]], block["terminals"], before, block["episode_steps"] == 0
            )
        if after is None:
            block["next_known"] = self._boundaries.followed(start, stop) & block.get("next_known", True)
        elif after.missing is not None:
            block["next_known"] = ~after.missing[start:stop] & block.get("next_known", True)
        else:
            return block
        # The placeholder is the row's own observation, and so never another episode's.
        for name in members("observations", self._columns) if (unknown := ~block["next_known"]).any() else ():
            for now, later in [(name, f"next_{name}"), (lengths_name(name), lengths_name(f"next_{name}"))]:
                if now in block and later in block:
                    block[later] = block[later].copy()
                    block[later][unknown] = block[now][unknown]
        return block

    def _describe(self) -> None:
        """Give each text field its final table. A field and its `next_` partner share their table and their names."""
        columns = self._columns
        partners = next_partners({name: Field.of(column) for name, column in columns.items()})
        for name in [name for name in columns if name not in partners.values()]:
            pair = [name, partners[name]] if name in partners else [name]
            if len(texts := [one for one in pair if annotations_of(columns[one]).labels is not None]):
                columns |= zip(texts, _with_final_table([columns[one] for one in texts]), strict=True)
            if shared := next(filter(None, (annotations_of(columns[one]).names for one in pair)), None):
                columns |= {one: described(columns[one], names=shared) for one in pair}
        if times := [name for name, column in columns.items() if annotations_of(column).times]:
            self.facts.append(fact("times", fields=times))

    def _add_lengths(self) -> None:
        """Pad each ragged field to its longest row, or to that of its `next_` partner, and store the rows' lengths."""
        columns, found = self._columns, dict[str, Column]()
        for name in [name for name, column in columns.items() if annotations_of(column).lengths is not None]:
            pair = [one for one in (name.removeprefix("next_"), f"next_{name.removeprefix('next_')}") if one in columns]
            pair = pair if ragged_axis([columns[one] for one in pair]) is not None else [name]
            found |= (
                {} if name in found else dict(zip(pair, with_one_width([columns[one] for one in pair]), strict=True))
            )
        for name, column in found.items():
            columns[name], columns[lengths_name(name)] = column, row_lengths(column)
        self.facts += [fact("ragged", fields=list(found))] if found else []

    def _add_states(self) -> None:
        now, after, rows = self._steps.now, self._steps.after, self._steps.table.rows
        if after is None:
            borrowed = fact("next_borrowed", count=len(self._boundaries.unfollowed) or rows)
            self.facts += [] if self._boundaries.are_single else [borrowed]
            after = now.with_view(lambda column: spans_of(column, [(1, rows), (rows - 1, rows)]))
        elif after.missing is not None:
            self.facts.append(fact("next_unknown", count=int(after.missing.sum())))
        for suffix, part in now.parts.items():
            # A vector may be stored ready for a network, as (1, n). An image's single channel stays.
            batched = len(part.shape) == 3 and part.shape[1] == 1 and not self._numbered
            for name, slot in (("observations", now), ("next_observations", after)):
                self._add(name + suffix, slot.label + suffix, reshaped(slot.parts[suffix], part.shape[1 + batched :]))

    def _add_role(self, slot: Slot, role: str) -> str:
        """Add the fields that a slot with this role gives, and return its target in the mapping."""
        role = "episode_ids" if role == names.EPISODE_LABELS and self._numbered else role
        if role == names.DROPPED:
            return "(left out)"
        if role == names.EPISODE_LABELS and slot.width > 1 and self._stands_in_columns(slot):
            return "episodes"
        if role in FLAG_TARGETS and self._boundaries.are_single:
            return self._add_extra(self._steps.parted.get(role, slot))
        if role in FLAG_TARGETS:
            return ", ".join(self._add_flag(slot, role))
        if role in self._steps.parted:
            self._add(role, slot.label, reshaped(slot.column, ()))
            if other_total(self._steps.parted[role], role) is not None:
                self.facts.append(fact("other_total", column=slot.label, role=role))
                return f"{role}, {self._store_as_extra(f'source_{role}', self._steps.parted[role])}"
            self._add(PARTS[role], slot.label, self._named(parts_of(self._steps.parted[role], role), role))
            return f"{role}, {PARTS[role]}"
        if role in ("rewards", "costs", names.CONSTRAINT):
            if role == "costs" and slot.label not in self._steps.table.slots and len(rows := slot.absent_rows()):
                # Many an environment reports a cost only where there is one.
                self.facts.append(
                    fact("absent", column=slot.label, count=len(rows), filler="0", fields=[role], known=None)
                )
                slot = replace(slot, parts={"": filled_with(slot.column, 0)})
            # An absent reward or cost is a fault, and no filler.
            stored = annotations_of(with_nan(slot.column))
            column = annotate(stored.values, rounded=stored.rounded)
            for name in role.split("+"):
                self._add(name, slot.label, reshaped(column, ()))
        elif role in FIXED_DTYPES and (self._numbered or not role.startswith("episode_")):
            self._columns[role] = Mapped(slot.column, lambda rows: rows.reshape(-1).astype(FIXED_DTYPES[role]))
        elif role == "actions":
            self._add_parts(role, slot)
        elif role not in ("observations", "next_observations"):
            return self._store_as_extra(extra_name(slot) if role == names.EPISODE_LABELS else role, slot)
        elif role == "observations" and slot.after and "next_observations" not in self._steps.slots:
            return "observations, next_observations"
        return role.replace("+", ", ")

    def _add_flag(self, whole: Slot, role: str) -> Iterator[str]:
        """Add what a flag holds besides the ends, and give each of its targets in the mapping."""
        steps, slot = self._steps, self._steps.parted.get(role, whole)
        either = role == names.DONES and {"terminals", names.MASKS} & steps.slots.keys()
        yield FLAG_TARGETS[names.EPISODE_ENDS if either else role]
        is_lost = False
        if role in steps.parted:
            parts = self._named(steps.flag_parts(role), role)
            if role in names.TERMINAL_ROLES and not either and self._ends is None:
                self._ends = self._columns[PARTS["terminals"]] = parts
                yield PARTS["terminals"]
            elif len(without(rows_where(parts, rows_with), steps.flagged_rows(role))):
                is_lost = role != "timeouts"
                yield from [] if is_lost else [self._store_as_extra(TIMEOUT_PARTS, Slot(slot.label, {"": parts}))]
        if role == names.MASKS and len(rows_where(whole.column, lambda rows: (rows > 0) & (rows < 1))):
            yield self._store_as_extra("source_discounts", slot)
        # A value that is neither 0 nor 1 would be lost otherwise.
        elif is_lost or (slot.missing is None and slot.label in steps.table.slots and len(invalid_flag_rows(whole))):
            yield self._store_as_extra(f"source_{role}", slot)

    def _named(self, parts: Column, role: str) -> Column:
        """Parts with a name for each, if they are a vector: their own, the agents', or numbers."""
        stored = annotations_of(in_order_of(self._agents, parts))
        count, noun = parts.shape[1], role.removesuffix("s") if role in PARTS else "agent"
        given = stored.names or (self._agents if len(self._agents) == count else counted_names(noun, count))
        return described(stored, names=given if len(parts.shape) == 2 else None, absent=None)

    def _stands_in_columns(self, slot: Slot) -> bool:
        """Whether a slot was joined from columns that are still in the table."""
        members = [name for part in slot.parts.values() for name in annotations_of(part).names or ()]
        return bool(members) and all(name in self._steps.table.slots for name in members)

    def _add_extra(self, slot: Slot) -> str:
        if not slot.parts and slot.unusable != NOTHING:
            self.facts.append(fact("not_kept", column=slot.label, why=slot.unusable))
        # A heading such as `flow (m3/h)` keeps its slash.
        is_path = self._steps.table.headed and "/" in slot.label
        name = "/".join(map(names.safe_name, slot.label.split("/"))) if is_path else extra_name(slot)
        return self._store_as_extra(name, slot) if slot.parts else "(left out)"

    def _store_as_extra(self, name: str, slot: Slot) -> str:
        """Store a slot that format 1 gives no meaning, under a name that has none either."""
        self.facts += [fact("doubted", column=slot.label, why=slot.doubt)] if slot.doubt else []
        wanted = name
        while root_of(name) in self._reserved or self._clashes(name):
            name = f"source_{name}"
        if name != wanted:
            self.facts.append(fact("renamed", column=slot.label, name=name, wanted=wanted))
        self._add_parts(name, fill_missing(slot))
        if not slot.after:
            return name
        labels = self._steps.table.slots
        following = names.unused_name(f"next_{name}", lambda one: self._clashes(one) or one in labels)
        self._add_parts(following, fill_missing(slot.after))
        return f"{name}, {following}"

    def _clashes(self, name: str) -> bool:
        """Only names with the same root are compared, since a table may have thousands."""
        root = root_of(name)
        return root in self._columns or names.clashes(name, self._by_root.get(root, ()))

    def _add_parts(self, name: str, slot: Slot) -> None:
        for suffix, part in slot.parts.items():
            self._add(name + suffix, slot.label + suffix, part)

    def _add(self, name: str, label: str, column: Column) -> None:
        root, _, path = name.partition("/")
        if annotations_of(column).lengths is not None or (root in names.VECTOR_ROLES and root_of(path) in self._agents):
            column = with_zeros(column)
        self._columns[name], self._origins[name] = column, (label, column)
        self._by_root.setdefault(root, []).append(name)


def _with_final_table(columns: list[Column]) -> list[Column]:
    """Text with one table of the labels in use. It is sorted, so that like files get like codes."""
    used = set[str]()
    for column in map(annotations_of, columns):
        seen = np.zeros(len(column.labels or ()), bool)
        for _, codes in slices(column):
            seen[codes] = True
        used.update(compress(column.labels or (), seen))
    return with_one_table(columns, joined_labels([annotations_of(columns[0]).categories, tuple(sorted(used))]))
