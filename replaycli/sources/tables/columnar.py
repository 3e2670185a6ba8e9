"""Tables from columns of T or T + 1 values: one set of them for the whole buffer, or one for each episode."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias

import numpy as np

from replaycli.errors import InputError
from replaycli.labels import TooManyLabelsError, Vocabulary, joined_labels
from replaycli.reporting import counted
from replaycli.schema import Array, Field
from replaycli.sources.alike_episodes import StepValues
from replaycli.sources.columns import (
    AnnotatedColumn,
    Column,
    absent_like,
    annotations_of,
    spliced,
    zeros_like,
)
from replaycli.sources.dimension_names import names_under, with_own_names
from replaycli.sources.facts import Fact, fact
from replaycli.sources.names import DONES, END_ROLES, FINAL_STATE_STEMS, INDEX_WORDS, bare_name, role_of, roles_of, stem
from replaycli.sources.pickles.streaming.lists import LiftedList, concatenated
from replaycli.sources.pickles.streaming.series import JoinedArrays
from replaycli.sources.ragged import TWO_AXES, ragged_axis, with_one_width
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.sequences import flags_of
from replaycli.sources.tables.stacking import NO_NUMBERS, kept_keys, series_slot, stack_slot
from replaycli.sources.tables.table import NOTHING, Slot, Table, bounds_of
from replaycli.sources.texts import encoded, item_in
from replaycli.sources.values import (
    LISTS,
    SEQUENCES,
    Frame,
    KeyPath,
    UnusableColumn,
    children,
    is_array,
    is_text_or_times,
    length_of,
    plain,
    plain_members,
)

Member: TypeAlias = list[Any] | JoinedArrays
"""What all episodes hold under one key."""

PER_ROW_ROLES = ("observations", "next_observations", "actions", "rewards", "costs", "terminals", DONES, "timeouts")
NOT_COLUMNS = ("metadata", "observationspace", "actionspace", "obsshape", "config", "args", "options")
# Copying arrays of this size costs less than reading each on its own.
SHORT_BYTES = 1 << 13
# A short list of text is taken to have one item for each episode only under such a name.
TASK_WORDS = re.compile(r"task|instruction|lang|mission|prompt|goal")


class Columns:
    """The members of a value that have a length, with the roles that their names suggest and the number of `rows`.

    `wanted` are keys that the user has named as columns.
    """

    def __init__(self, node: Any, wanted: Collection[str] = ()) -> None:
        self.named = isinstance(node, Mapping)
        members = children(node).items()
        others = () if isinstance(node, Frame) else NOT_COLUMNS
        self.members = {key: _as_column(plain(value)) for key, value in members if bare_name(key) not in others}
        self.sizes = _sizes_of(self.members, wanted)
        # A few values under one letter are a model's matrix, as in A, B, C and D.
        longest = max(self.sizes.values(), default=0)
        keys = [key for key, size in self.sizes.items() if not (key in tuple("ABCD") and 4 * size <= longest)]
        self.roles = {role: keys[0] for role, keys in roles_of(keys).items()}
        self.rows = self._row_count([self.sizes[key] for key in wanted if key in self.sizes])

    def _row_count(self, wanted: list[int]) -> int:
        if wanted or "actions" in self.roles:
            # A flag or a return may have one value for each episode.
            return min(size for size in wanted or [self.sizes[self.roles["actions"]]] if 2 * size >= max(wanted or [0]))
        if not self.sizes:
            return 0
        counts = Counter(self.sizes.values())
        usual = max(counts, key=lambda size: (counts[size] + counts[size + 1], size))
        return usual - 1 if counts[usual - 1] and counts[usual] == 1 else usual

    def divides_rows(self, key: str) -> bool:
        """Whether a member's name and values say that it gives the episodes."""
        name, size = stem(key), self.sizes[key]
        is_index = any(word in name for word in INDEX_WORDS) and (size > 1 or is_array(self.members[key]))
        if not (is_index or name in FINAL_STATE_STEMS) or (lengths := self.lengths_in(key)) is None:
            return False
        # Split points could be any numbers, so they need a column with a final value for each episode.
        has_finals = len(lengths) > 1 and self.rows + len(lengths) in self.sizes.values()
        return has_finals or (len(lengths) == size and (size > 1 or "len" in name))

    def lengths_in(self, key: str) -> Array | None:
        """The episodes' lengths, if a short member holds those, or starts, ends, split points or final states."""
        size, rows = self.sizes.get(key, self.rows), self.rows
        if size >= rows:
            return None
        if stem(key) in FINAL_STATE_STEMS:
            states = self.members.get(self.roles.get("observations", ""))
            shape, usual = (getattr(one, "shape", ())[1:] for one in (self.members[key], states))
            return np.full(size, rows // size) if shape and shape == usual and not rows % size else None
        slot = series_slot(key, self.members[key], [])
        if not slot.is_scalar or slot.column.dtype.kind not in "iu":
            return None
        numbers = slot.column[:].reshape(-1).astype(np.int64)
        if "len" in stem(key) or (np.diff(numbers) <= 0).any():
            return numbers if numbers.sum() == rows and (numbers >= 0).all() else None
        # Ends may name an episode's last row, or the one after it.
        cuts = numbers + 1 if "end" in stem(key) and numbers[-1] == rows - 1 else numbers
        return np.diff(np.unique([0, *cuts, rows])) if cuts[0] >= 0 and cuts[-1] <= rows else None


def _sizes_of(members: Mapping[str, Any], wanted: Collection[str]) -> dict[str, int]:
    """The lengths of the members that could be columns. Lists of names could not, nor could a few words."""
    sizes = {key: size for key, value in members.items() if (size := length_of(value))}
    shortest = min((size for key, size in sizes.items() if role_of(key) and not _is_text(members[key])), default=0)

    def is_aside(key: str) -> bool:
        return _is_text(members[key]) and (2 * sizes[key] < shortest or names_under(key, members[key]) is not None)

    return {key: size for key, size in sizes.items() if key in wanted or not is_aside(key)}


def _is_text(series: Any) -> bool:
    if isinstance(series, SEQUENCES):
        return bool(series) and isinstance(plain(series[0]), str | bytes)
    return is_text_or_times(series) or (is_array(series) and annotations_of(series).labels is not None)


def _for_each_episode(slot: Slot, lengths: Array) -> Slot:
    return replace(slot.with_view(lambda column: np.repeat(column[:], lengths, axis=0)), per_episode=True)


def with_tasks(table: Table, details: Slot) -> Table:
    """`Table.with_details`, but text that says what each episode is for is a column too, as is how it ended."""
    flags = (
        {"terminals", DONES, "timeouts"} if table.named and roles_of(table.slots).keys().isdisjoint(END_ROLES) else ()
    )
    for suffix, part in details.parts.items():
        is_flag = len(suffix) > 2 and role_of(suffix[1:]) in flags and part.dtype.kind == "b"
        if table.episodic and part.shape[0] == table.items and (is_flag or _is_task(suffix, part)):
            table = table.with_slot(_for_each_episode(Slot(suffix[1:], {"": part}), np.diff(table.bounds)))
    return table.with_details(details)


def _is_task(key: str, series: Any) -> bool:
    return bool(TASK_WORDS.search(key.lower())) and _is_text(series)


def table_of_columns(node: Any, where: KeyPath, wanted: Collection[str] = (), lengths_key: str = "") -> Table:
    """A table of the members with one value a row. `lengths_key` is the one that divides the rows into episodes."""
    columns, facts = Columns(node, wanted), list[Fact]()
    rows, roles, lengths = columns.rows, columns.roles, columns.lengths_in(lengths_key)
    if not rows:
        raise InputError("the buffer is empty")
    bounds = bounds_of([rows] if lengths is None else lengths)
    episodes, flag, slots = len(bounds) - 1, roles.get("terminals", roles.get(DONES)), {}
    for key, size in columns.sizes.items():
        if size == rows:
            slots[key] = series_slot(key, columns.members[key], facts)
        elif size == rows + 1 or size == rows + episodes:
            # Each episode, or the whole recording, has one value more than steps.
            edges = bounds if size == rows + episodes else bounds[[0, -1]]
            spans = [(int(edges[piece]) + piece, int(edges[piece + 1]) + piece) for piece in range(len(edges) - 1)]
            slots[key] = series_slot(key, columns.members[key], facts).with_following(spans)
        elif lengths is not None and size == len(lengths) and key == flag:
            slots[key] = _for_each_episode(series_slot(key, columns.members[key], facts), lengths)
        elif roles.get("rewards") == key and 4 * size <= rows:
            facts.append(fact("returns", key=key, count=size, rows=rows))
        elif roles.get("next_observations") == key and 4 * size <= rows:
            facts.append(fact("only_newest", key=key, count=size, rows=rows, flag=flag))
        elif len(key) == 1 and 4 * size <= rows and key not in wanted and (wanted or role_of(key) != "observations"):
            # A model's matrix, such as R or K, is no ragged column.
            continue
        elif any(roles.get(role) == key for role in PER_ROW_ROLES):
            raise InputError(f"the columns are ragged: {key} has {counted(size, 'row')}, where others have {rows:,}")
    for key, member in columns.members.items():
        if key not in slots and lengths is not None and _is_task(key, member) and length_of(member) == len(lengths):
            slots[key] = _for_each_episode(series_slot(key, member, facts), lengths)
    description = f"{counted(len(slots), 'column')} of {counted(rows, 'row')}"
    table = Table(slots, bounds, description, columns.named, facts=tuple(facts))
    # An array of text that can't be a field may still be kept as metadata.
    used = [key for key, slot in slots.items() if slot.parts or not is_text_or_times(columns.members[key])]
    table = table.with_used(*((*where, key) for key in used))
    if lengths is None:
        return table
    if stem(lengths_key) in FINAL_STATE_STEMS:
        now, finals = slots[roles["observations"]], columns.members[lengths_key]
        pieces = [((now.column, start + 1, stop), (finals, n, n + 1)) for n, (start, stop) in enumerate(table.spans)]
        slots[now.label] = replace(now, after=Slot(now.label, {"": spliced([one for two in pieces for one in two])}))
    table = replace(table, slots=slots, episodic=True).with_used((*where, lengths_key))
    return table.with_fact("divided", key=lengths_key, count=episodes)


def _as_column(member: Any) -> Any:
    if getattr(member, "dtype", None) == np.dtype(object) and getattr(member, "shape", None):
        return UnusableColumn(member.shape[0], "HDF5's arrays of varying length are not read", ragged=True)
    return _unwrapped(member)


def _unwrapped(column: Any) -> Any:
    """The values of a column that is a small ring object of its own, as in keras-rl and OpenAI's DDPG."""
    if not isinstance(column, Mapping) or "maxlen" not in column or "data" not in column:
        return column
    ring = Container((), children(column))
    data = ring.get("data")
    if not ring.has("start", "length") or not (size := length_of(data)):
        return data
    start, length = ring.integer("start", 0, size), ring.integer("length", 0, size)
    return np.roll(data[:], -start, axis=0)[:length] if is_array(data) else [*data[start:], *data[:start]][:length]


def episodes_in_columns(node: Any, wanted: Collection[str], most: int | None = None) -> list[Any]:
    """The first `most` episodes as records, from columns that each hold one item for each episode."""
    columns = plain_members(node)
    sizes = _sizes_of(columns, wanted)
    core = [key for key in sizes if key in wanted or role_of(key) in ("observations", "actions", "rewards")]
    if not sizes:
        raise InputError("the buffer is empty")
    count = sizes[(core or list(sizes))[0]]
    keys = [key for key, size in sizes.items() if size == count]
    records = [{key: _item_of(columns[key], number) for key in keys} for number in range(count)[:most]]
    # One flag for each step may serve all items, which are then agents or environments.
    steps = length_of(plain(records[0][core[0]])) if core and records else None
    shared = {key: columns[key] for key, size in sizes.items() if count != size == steps and role_of(key) in END_ROLES}
    records = [record | shared for record in records]
    return records if isinstance(node, Mapping) else [tuple(record.values()) for record in records]


def _item_of(column: Any, number: int, depth: int = 8) -> Any:
    if isinstance(column, Mapping) and depth:
        return {key: _item_of(plain(member), number, depth - 1) for key, member in column.items()}
    if isinstance(column, (*SEQUENCES, np.ndarray)):
        return column[number] if number < len(column) else None
    return item_in(column, number) if is_array(column) and number < column.shape[0] else None


def members_of_episodes(episodes: Sequence[Any]) -> list[dict[str, Any]]:
    """Their plain members, without an axis of length 1 in front of all columns, as batches of one episode have."""
    records = list(map(plain_members, episodes))
    if not all(map(_is_batch_of_one, records)):
        return records
    return [{key: item_in(one, 0) if is_array(one) else one for key, one in own.items()} for own in records]


def _is_batch_of_one(members: Mapping[str, Any]) -> bool:
    shapes = [one.shape for one in members.values() if is_array(one)]
    steps = [shape[1] for shape in shapes if len(shape) > 1]
    are_steps = len(steps) >= max(len(shapes) - 1, 3) and 0 < min(steps) >= max(steps) - 1
    return are_steps and all(shape[0] == 1 for shape in shapes)


def table_of_episodes(episodes: Sequence[Any]) -> Table:
    """One piece from each episode: a tuple or mapping of columns, and of values that hold for the whole episode."""
    facts: list[Fact] = []
    named, members = isinstance(plain(episodes[0]), Mapping), _members_by_key(episodes, facts)
    lists = {
        key: [names_under(key, one) or () for one in own]
        for key, own in members.items()
        if isinstance(own, list) and names_under(key, own[0])
    }
    names = {key: encoded(found[0]) for key, found in lists.items() if len(set(map(frozenset, found))) == 1}
    members = {key: values for key, values in members.items() if key not in names}
    sizes = {key: _lengths_of(values) for key, values in members.items()}
    steps = _step_counts(sizes, named)
    if not steps.any():
        raise InputError("every episode is empty")
    slots = {}
    for key, values in members.items():
        # A column with a role must be in every episode.
        is_whole = isinstance(values, JoinedArrays) or role_of(key)
        lacking = np.zeros(len(steps), bool) if is_whole else flags_of(_as_list(values), _is_nothing)
        fits = np.isin(sizes[key] - steps, (0, 1))[~lacking]
        if 2 * fits.sum() > len(fits) or (role_of(key) and (sizes[key] > 1).any()):
            slots[key] = _joined_member(key, values, sizes[key], steps, lacking, facts)
        else:
            slots[key] = _for_each_episode(stack_slot(key, _as_list(values), facts, "episode {}".format), steps)
    if empty := int((steps == 0).sum()):
        facts.append(fact("empty_episodes", count=empty))
    description = f"{counted(len(episodes), 'episode')} of {counted(len(slots), 'named value' if named else 'slot')}"
    return Table(slots, bounds_of(steps), description, named, episodic=True, values=names, facts=tuple(facts))


def _members_by_key(episodes: Sequence[Any], facts: list[Fact]) -> dict[str, Member]:
    """Each key's plain values. Arrays that a pickle has left on disk stay there."""
    first = plain_members(plain(episodes[0]))
    if isinstance(episodes, LiftedList) and not _is_batch_of_one(first) and not _has_names(first):
        lifted = episodes.parts(children)
        parts = {key: lifted.parts(methodcaller("get", key)) for key in kept_keys("", lifted, facts)}
        return {key: JoinedArrays.of(values) or list(map(plain, values)) for key, values in parts.items()}
    records = members_of_episodes(list(map(plain, episodes)))
    records = list(map(with_own_names, records)) if _has_names(records[0]) else records
    return {key: [record.get(key) for record in records] for key in kept_keys("", records, facts)}


def _has_names(members: Mapping[str, Any]) -> bool:
    return any(names_under(key, one) or (is_array(one) and annotations_of(one).names) for key, one in members.items())


def _as_list(values: Member) -> list[Any]:
    return list(map(plain, values.values)) if isinstance(values, JoinedArrays) else values


def _lengths_of(values: Member) -> Array:
    """-1 for a value that has none."""
    if isinstance(values, JoinedArrays):
        return values.sizes
    return np.array([-1 if size is None else size for size in map(length_of, values)])


def _step_counts(sizes: dict[str, Array], named: bool) -> Array:
    """Each episode's number of actions."""
    for key in roles_of(sizes).get("actions", []) if named else []:
        if (sizes[key] < 0).any():
            raise InputError(f"episode {int(sizes[key].argmin())} has no {key}")
        return sizes[key]
    whole = [size for size in sizes.values() if (size >= 0).all()]
    if not whole:
        raise InputError("the episodes do not hold the same members")
    longest = max(whole, key=lambda size: int(size.sum()))
    return min((size for size in whole if np.isin(longest - size, (0, 1)).all()), key=lambda size: int(size.sum()))


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, (Mapping, *SEQUENCES)) and not value)


def _joined_member(key: str, member: Member, sizes: Array, steps: Array, lacking: Array, facts: list[Fact]) -> Slot:
    """One member of all episodes. `lacking` marks those that do without it."""
    if not lacking.any() and (slot := _stacked_at_once(key, member, sizes, steps)):
        return slot
    values, own = _as_list(member), list[Fact]()
    slots = {n: series_slot(key, values[n], own, f"step {{}} of episode {n}".format) for n in np.flatnonzero(steps)}
    facts += _merged_facts(own)
    number, first = next(((n, slot) for n, slot in slots.items() if slot.parts), next(iter(slots.items())))
    spare = int(sizes[number] - steps[number])
    # Episodes may differ in the keys of a dict such as infos, but not in the parts of an observation or a tuple.
    is_open = bool(first.parts) and not role_of(key) and not any(one[1:2].isdigit() or not one for one in first.parts)
    owners = {suffix: n for n, slot in reversed(slots.items()) for suffix in slot.parts}
    suffixes = kept_keys(key, [slot.parts for slot in slots.values()], facts) if is_open else list(first.parts)
    models = {suffix: slots[owners[suffix]].parts[suffix] for suffix in suffixes}
    shapes, sizes = Slot(key, models).shapes, sizes.copy()
    for n, slot in slots.items() if first.parts else ():
        if lacking[n] or (is_open and slot.unusable == NO_NUMBERS and sizes[n] < 0):
            sizes[n] = max(steps[n] + spare, 0)
        if slot.unusable == NOTHING and sizes[n] > 0:
            # Every value of this episode is None, or an empty list.
            blank = {suffix: zeros_like(one, sizes[n]) for suffix, one in models.items()}
            is_empty = isinstance(values[n], SEQUENCES) and {length_of(plain(one)) for one in values[n]} == {0}
            slots[n] = Slot(key, blank, missing=None if is_empty and first.is_padded else np.ones(sizes[n], bool))
        elif is_open and slot.unusable in (None, NO_NUMBERS) and "" not in slot.parts and sizes[n] > 0:
            parts = {suffix: slot.parts.get(suffix) for suffix in models}
            filled = {one: absent_like(models[one], sizes[n]) if part is None else part for one, part in parts.items()}
            slots[n] = replace(slot, parts=filled, unusable=None)
    for other, slot in slots.items():
        fault = None
        if slot.unusable and (slot.ragged or not first.parts):
            return slot
        if spare not in (0, 1) or sizes[other] - steps[other] != spare:
            fault = f"episode {other} has {max(sizes[other], 0)} of them for {steps[other]} steps"
        elif slot.shapes != shapes and not _can_be_padded(slot, models):
            fault = f"episode {other} holds {slot.describe()}, where episode {number} holds {first.describe()}"
        if fault:
            return Slot(key, unusable=fault, ragged=True)

    pieces = {suffix: {n: slot.parts[suffix] for n, slot in slots.items()} for suffix in models}
    for suffix, columns in pieces.items():
        if len({one.shape[1:] if isinstance(one, np.ndarray) else n for n, one in columns.items()}) == 1 < len(columns):
            continue
        try:
            fault = _unjoinable(columns)
            columns |= {} if fault else zip(list(columns), with_one_width(list(columns.values())), strict=True)
        except InputError as error:
            fault = str(error)
        if fault:
            if len(models) == 1 or suffix[1:2].isdigit():
                return Slot(key, unusable=fault, ragged=True)
            facts.append(fact("not_kept", column=key + suffix, why=fault))
            del models[suffix]

    def shifted(by: int) -> Slot:
        parts = {
            suffix: spliced([(piece, by, by + int(steps[n])) for n, piece in pieces[suffix].items()])
            for suffix in models
        }
        if all(slot.missing is None for slot in slots.values()):
            return Slot(key, parts, boxed=first.boxed)
        masks = [np.zeros(sizes[n], bool) if slot.missing is None else slot.missing for n, slot in slots.items()]
        missing = np.concatenate([one[by : len(one) - spare + by] for one in masks])
        return Slot(key, parts, missing=missing if missing.any() else None, boxed=first.boxed)

    return replace(shifted(0), after=shifted(1) if spare else None)


def _stacked_at_once(key: str, values: Member, sizes: Array, steps: Array) -> Slot | None:
    """The quick way for episodes that hold lists or short arrays of plain numbers. None if anything is irregular."""
    spares, facts = set((sizes - steps).tolist()), list[Fact]()
    if spares not in ({0}, {1}) or not steps.all():
        return None
    if isinstance(values, JoinedArrays):
        series: Any = values
        values = [series]
    elif all(isinstance(value, LISTS) for value in values):
        series = concatenated(values)
    elif set(map(type, values)) == {np.ndarray} and sum(value.nbytes for value in values) <= SHORT_BYTES * len(values):
        is_alike = len({(value.dtype, value.shape[1:]) for value in values}) == 1 and is_array(values[0])
        series = np.concatenate(values) if is_alike else None
    else:
        return None
    first, whole = (series_slot(key, one, facts) for one in (values[0], series))
    if facts or not whole.parts or whole.missing is not None or first.boxed != whole.boxed:
        return None
    rows = [{suffix: part.shape[1:] for suffix, part in slot.parts.items()} for slot in (first, whole)]
    if rows[0] != rows[1] or any(isinstance(part, AnnotatedColumn) for part in whole.parts.values()):
        return None
    if spares == {0}:
        return whole
    now, after = (whole.with_view(partial(StepValues, bounds_of(steps), shift)) for shift in (0, 1))
    return replace(now, after=after)


def _can_be_padded(slot: Slot, models: Mapping[str, Column]) -> bool:
    """Whether an episode's arrays have the models' shapes, but for one axis each."""
    pairs = ((part, models[key]) for key, part in slot.parts.items())
    return slot.parts.keys() == models.keys() and all(
        one.shape[1:] == other.shape[1:] or ragged_axis([one, other]) is not None for one, other in pairs
    )


def _unjoinable(columns: Mapping[Any, Column]) -> str | None:
    """Why the episodes' columns, by number, can't be one: their shapes, their kinds, or too much text."""
    if len({Field.of(column).size for column in columns.values()}) > 1 and ragged_axis(columns.values()) is None:
        return TWO_AXES
    if not any(isinstance(column, AnnotatedColumn) for column in columns.values()):
        return None
    kinds = {annotations_of(column).kind: number for number, column in reversed(list(columns.items()))}
    if len(kinds) > 1:
        (kind, number), (other_kind, other) = sorted(kinds.items(), key=itemgetter(1))[:2]
        cause = next((f": {doubt}" for one in columns.values() if (doubt := annotations_of(one).doubt)), "")
        return f"episode {other} holds {other_kind}, where episode {number} holds {kind}{cause}"
    try:
        Vocabulary().codes(joined_labels(annotations_of(column).labels or () for column in columns.values()))
    except TooManyLabelsError as error:
        return f"it {error}"
    return None


def _merged_facts(facts: list[Fact]) -> list[Fact]:
    """The facts of many episodes, as one of each kind for each column, with their counts added up."""
    found: dict[tuple[str, str], Fact] = {}
    for one in facts:
        first = found.setdefault(key := (one.kind, one.data["column"]), one)
        if first is not one and "count" in one.data:
            found[key] = Fact(one.kind, {**first.data, "count": first.data["count"] + one.data["count"]})
    return list(found.values())
