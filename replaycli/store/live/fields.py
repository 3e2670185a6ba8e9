"""A live buffer's fields, and how the rows that a training loop passes are matched with them.

Fields are declared by `fields=`, inferred from the first row, or gained when later rows bring extras. An extra is a
field outside the standard ones. Only some rows may bring it, as with an info key at an episode's end.
"""

import difflib
from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.expressions.names import SHORT_FORMS
from replaycli.labels import CODE, most_labels
from replaycli.parts import ALL_PARTS, PARTS, whole_of
from replaycli.reporting import counted, listed
from replaycli.schema import (
    END_FLAGS,
    FIXED_DTYPES,
    FLAG,
    STANDARD_NAMES,
    Array,
    Block,
    Field,
    absent_value,
    format_errors,
    in_standard_order,
    invalid_priorities,
    known_name,
    members,
    root_of,
)
from replaycli.store.live.rings import OWN_COLUMNS
from replaycli.store.live.text import TextCoder, with_shared_descriptions
from replaycli.store.live.values import as_numbers, as_values, checked_array, type_of_values

# Taken for extra fields, these would leave `timeouts` or `priorities` at its default in silence.
SYNONYMS = ("done", "truncated", "truncations", "terminated", "terminations", "priority", *SHORT_FORMS)
LEAST_SIMILARITY = 0.85
DEFAULTS = {"timeouts": False, "next_known": True, "source_serial": -1}
BY_POSITION = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
AMOUNTS = ("rewards", "costs")


def declared_types(fields: object) -> dict[str, Field]:
    """From `fields=`, whose values are dtypes, (shape, dtype) pairs, objects with both, or dicts of these."""
    if not isinstance(fields, Mapping):
        raise UsageError("fields must be a dict, such as {'observations': ((4,), 'float32'), 'actions': 'int64'}")
    types = _with_parts(_declared(fields, ""))
    if not members("next_observations", types):
        types |= {f"next_{name}": types[name] for name in members("observations", types)}
    return completed_types(types)


def types_of(flat: Mapping[str, Any], *, many: bool) -> dict[str, Field]:
    """From one row, or with `many` from arrays of rows."""
    types = {name: type_of_values(name, value, many=many) for name, value in flat.items()}
    for name in members("observations", types):
        # A first observation of zeros is often made of integers.
        if (after := types.get(f"next_{name}")) and (after.dtype.kind == "f") > (types[name].dtype.kind == "f"):
            types[name] = Field(after.dtype, types[name].shape)
    fixed = {name: Field(dtype, types[name].shape) for name, dtype in FIXED_DTYPES.items() if name in types}
    return types | fixed


def completed_types(types: dict[str, Field], filled: Collection[str] = ()) -> dict[str, Field]:
    """With the fields that every live buffer has. Raises UsageError if they break the format.

    `filled` are those that earlier rows lack.
    """
    if members("serial", types):
        raise UsageError("a live buffer numbers its rows itself, as `serial`; leave that field out or rename it")
    columns = with_own_columns({"terminals": FLAG, "timeouts": FLAG} | with_shared_descriptions(types, filled))
    if found := format_errors(columns):
        raise UsageError(f"these fields can't be stored: {'; '.join(found)}")
    return columns


def with_own_columns(types: Mapping[str, Field]) -> dict[str, Field]:
    """With `OWN_COLUMNS`. Rewards and costs become floats, since a first reward of 0 says nothing of the next."""
    floats = {
        name: Field(np.dtype(np.float64), field.shape, names=field.names)
        for name, field in types.items()
        if (name in AMOUNTS or (name in map(PARTS.get, AMOUNTS) and field.names)) and field.dtype.kind in "biu"
    }
    return in_standard_order({**types, **floats, **OWN_COLUMNS})


def is_extra(name: str) -> bool:
    """Whether a field is the user's own, which rows may come with or without."""
    return root_of(name) not in STANDARD_NAMES and name not in DEFAULTS


class RowFormat:
    """Checks and stores rows against the fields that a caller gives, which are all but `OWN_COLUMNS`.

    It completes rows that lack extras: with `absent_value` or "", and unless it is a float, false in its `known_name`.
    """

    def __init__(self, types: Mapping[str, Field]) -> None:
        self.types = {name: field for name, field in types.items() if name not in OWN_COLUMNS}
        self.names = frozenset(self.types)
        self.text = TextCoder(self.types)
        self.defaults = {name: value for name, value in DEFAULTS.items() if name in self.types}
        self._plan = [
            (name, field.dtype, field.shape, _safe_types(field), _float_limit(field))
            for name, field in self.types.items()
        ]
        extras = {name: field for name, field in self.types.items() if is_extra(name)}
        self._flags = {name: known_name(name) for name in self.types if extras.get(known_name(name)) == FLAG}
        self._fillers = {
            name: np.full(field.shape, absent_value(field.dtype), field.dtype)
            if field.labels is None
            else np.full(field.shape, "", object)
            for name, field in extras.items()
            if name not in self._flags.values()
        }
        self._unflagged = frozenset(name for name in self._fillers if _needs_flag(name, extras[name])) - {*self._flags}
        self.has_extras = bool(extras)
        self._required = self.names - extras.keys() - self.defaults.keys()
        self._partners = {name: partner for name in extras if (partner := partner_of(name))}

    def write(self, row: dict[str, Any], columns: Mapping[str, Any], slot: int) -> None:
        """Store one row that has just these fields, with codes for text. If it is refused, the slot holds rubbish."""
        for name, dtype, shape, safe, limit in self._plan:
            value = row[name]
            kind = type(value)
            # What surely fits skips the checks, which cost more than all the rest.
            if not (
                (kind is np.ndarray and value.dtype == dtype and value.shape == shape)
                or kind in safe
                or (isinstance(value, float) and -limit < value < limit)
            ):
                value = checked_array(name, value, self.types[name])
            columns[name][slot] = value

    def exact_rows(self, given: dict[str, Any]) -> int:
        """How many rows these are if they are arrays of just these fields, with their dtypes and shapes; else 0."""
        flags = given.get("terminals")
        if type(flags) is not np.ndarray or flags.ndim != 1 or given.keys() != self.names:
            return 0
        rows = flags.shape
        for name, dtype, shape, _, _ in self._plan:
            value = given[name]
            if type(value) is not np.ndarray or value.dtype != dtype or value.shape != rows + shape:
                return 0
        return len(flags)

    def checked(self, given: dict[str, Any], rows: tuple[int, ...]) -> Block:
        """As `write`, but into arrays of the fields' types. `rows` is the number of rows, or () for one."""
        return {name: checked_array(name, given[name], field, rows) for name, field in self.types.items()}

    def gained(
        self, flat: dict[str, Any], present: Mapping[str, Array], *, many: bool, first: bool
    ) -> dict[str, Field]:
        """The fields that the buffer needs for these rows, and does not have. `first` says that it never had a row."""
        types, new = self.types, [name for name in flat if name not in self.names]
        # Any buffer can gain `next_known`, which is true of its earlier rows.
        extras = [name for name in new if name != "next_known"]
        required = self._required | {name for name, partner in self._partners.items() if partner in flat}
        if new or not required <= flat.keys():
            self._check_names(flat, required, extras, first=first)
        gained = {name: type_of_values(name, flat[name], many=many) for name in new}
        lacked = [name for name in self._unflagged if name not in flat or name in present]
        lacked += [name for name in extras if _needs_flag(name, gained[name]) and (name in present or not first)]
        # A flag that comes with its field, as in another buffer's rows, needs none of its own.
        own_flags = {known_name(name) for name in (*types, *gained)}
        for name in set(lacked) - own_flags:
            if (types | gained).get(known_name(name), FLAG) != FLAG:
                raise UsageError(
                    f"some rows lack {name}, which {known_name(name)} would show, but that is not a flag; rename it"
                )
            gained[known_name(name)] = FLAG
        return gained

    def completed(self, flat: dict[str, Any], present: Mapping[str, Array], rows: tuple[int, ...]) -> dict[str, Any]:
        """The rows with every field of the buffer, which must already have all that they need: see `gained`."""
        complete = self.defaults | self._fillers | {flag: name in flat for name, flag in self._flags.items()}
        if rows:
            complete = {name: np.full(rows + np.shape(one), one) for name, one in complete.items() if name not in flat}
        complete |= flat
        for name, has in present.items():
            if name in self.text.types:
                values = self.text.texts(name, flat[name], rows)
            else:
                values = checked_array(name, flat[name], self.types[name], rows)
            complete[name] = np.where(has.reshape(-1, *[1] * (values.ndim - 1)), values, self._fillers.get(name, False))
            if name in self._flags:
                complete[self._flags[name]] = has
        return complete

    def _check_names(self, flat: Mapping[str, Any], required: Set[str], new: list[str], *, first: bool) -> None:
        problems, types = [], self.types
        if missing := [name for name in types if name in required and name not in flat]:
            problems.append(f"lacks {listed(missing)}")
        late = () if first else [name for name in new if partner_of(name) in types]
        if unknown := [name for name in new if not is_extra(name) or _looks_standard(name) or name in late]:
            problems.append(f"has {listed(unknown)}, which this buffer does not")
        if problems:
            raise UsageError(f"the row {' and '.join(problems)}; the fields are {listed(types, 20)}")


def named(values: tuple[Any, ...], row: dict[str, Any]) -> dict[str, Any]:
    """A row whose first values came by position."""
    if len(values) > len(BY_POSITION) or not row.keys().isdisjoint(BY_POSITION[: len(values)]):
        raise UsageError(
            f"add takes {listed(BY_POSITION, len(BY_POSITION))} by position, each once, and other fields by name; "
            "nothing was added"
        )
    return dict(zip(BY_POSITION, values, strict=False)) | row


def flattened(
    given: Mapping[Any, Any], whole: frozenset[str] = frozenset(), prefix: str = "", *, many: bool = False
) -> dict[str, Any]:
    """Nested dicts and tuples as `group/key` fields, but for names in `whole`. An extra that is None is dropped.

    Among `many` rows, a tuple of text is one field, as gymnasium's vector environments give it.
    """
    flat: dict[str, Any] = {}
    for key, value in given.items():
        name = f"{prefix}{key}"
        if many and isinstance(value, tuple) and value and isinstance(value[0], str):
            flat[name] = value
        elif name not in whole and isinstance(value, Mapping | tuple):
            parts = dict(enumerate(value)) if isinstance(value, tuple) else value
            flat |= flattened(parts, whole, name + "/", many=many)
        elif value is not None or not is_extra(name):
            flat[name] = value
    return flat


def presence_masks(flat: dict[str, Any], whole: frozenset[str], environments: int, sparse: Set[str]) -> Block:
    """Which environments have each extra that some of them lack. Arrays of objects in `flat` are stacked.

    gymnasium says so with a mask `_KEY` beside an info key, and leaves zeros or None for the others. That counts
    only for the `sparse` keys, which some steps lack. One that every step brings is stored as it is, beside its mask.
    """
    present: Block = {}
    extras = [name for name in flat if is_extra(name)]
    for name in extras:
        if getattr(flat[name], "dtype", None) == np.dtype(object) and flat[name].shape == (environments,):
            for part, (values, has) in _stacked(name, flat.pop(name), whole).items():
                flat[part], present[part] = values, has
    for mask in filter(_is_mask, extras):
        own, (group, slash, key) = flat.get(mask), mask.rpartition("/")
        if isinstance(own, np.ndarray) and own.dtype == bool and own.shape == (environments,) and not own.all():
            masked = [name for name in members(group + slash + key[1:], flat) if {name, known_name(name)} & sparse]
            present |= {name: present.get(name, own) & own for name in masked}
    return {name: has for name, has in present.items() if is_extra(name) and not has.all()}


def leading_shape(given: Mapping[str, Any]) -> tuple[int, ...]:
    """(N,) for N given rows, by their `terminals`."""
    if "terminals" not in given:
        raise UsageError("the rows lack terminals; nothing was added")
    rows = as_numbers("terminals", given["terminals"]).shape
    if len(rows) != 1:
        raise UsageError(f"terminals must have one flag for each row, not the shape {rows}; `add` takes one row")
    return rows


def checked_priorities(value: object, rows: tuple[int, ...] = ()) -> Array:
    """The priorities that come with new rows, as float64."""
    priorities = checked_array("priorities", value, OWN_COLUMNS["priorities"], rows)
    if np.count_nonzero(wrong := invalid_priorities(priorities)):
        raise UsageError(
            f"priorities must be finite numbers from 0 up, not {priorities[wrong].flat[0]}; nothing was added"
        )
    return priorities


def check_stored_priorities(raw: Array, path: Path) -> None:
    """Refuse a file whose `priorities` field can't be sampled from."""
    if len(wrong := np.flatnonzero(invalid_priorities(raw))):
        raise InputError(
            f"{path}: the priority of row {wrong[0]} is {raw[wrong[0]]}, where a finite number from 0 up was expected; "
            "mend or drop the field with `replaycli set`"
        )


def _safe_types(field: Field) -> frozenset[type]:
    return frozenset() if field.shape else frozenset((field.dtype.type, bool, np.bool_))


def _float_limit(field: Field) -> float:
    return float(np.finfo(field.dtype).max) if field.dtype.kind == "f" and not field.shape else 0.0


def _declared(fields: Mapping[Any, Any], prefix: str) -> dict[str, Field]:
    types = {}
    for key, value in fields.items():
        # gymnasium's Dict and Tuple spaces keep their parts in `spaces`.
        parts = getattr(value, "spaces", value if isinstance(value, Mapping) else None)
        if parts is None:
            types[f"{prefix}{key}"] = _type_of(f"{prefix}{key}", value)
        else:
            types |= _declared(parts if isinstance(parts, Mapping) else dict(enumerate(parts)), f"{prefix}{key}/")
    return types


def _with_parts(declared: dict[str, Field]) -> dict[str, Field]:
    """A whole that is declared as a vector, or as a dict of numbers, stands for itself and its parts."""
    types = dict(declared)
    for name, own in ALL_PARTS.items():
        given = {key: declared[key] for key in members(name, declared)}
        if not given or any(one.labels is not None or len(one.shape) > (key == name) for key, one in given.items()):
            continue
        if name not in given:
            keys = tuple(key.removeprefix(f"{name}/") for key in given)
            parts = Field(np.result_type(*(one.dtype for one in given.values())), (len(keys),), names=keys)
        elif (parts := given[name]).size < 2:
            continue
        dtype = FLAG.dtype if name in END_FLAGS else parts.dtype if parts.dtype.kind == "f" else np.dtype(np.float64)
        parts = replace(parts, dtype=dtype)
        whole = FLAG if name in END_FLAGS else Field.of(whole_of(name, parts.empty(0)))
        types = {own: parts} | {key: one for key, one in types.items() if key not in given} | {name: whole}
    return types


def _type_of(name: str, value: Any) -> Field:
    try:
        if isinstance(value, str | type | np.dtype):
            shape, dtype = (), value
        elif isinstance(value, tuple | list):
            shape, dtype = value[::-1] if value and isinstance(value[0], str | type | np.dtype) else value
        else:
            shape, dtype = value.shape, value.dtype
        if np.dtype(dtype).kind in "UT":
            # gymnasium's spaces of text have no shape.
            return replace(_type_of(name, (() if shape is None else shape, CODE)), labels=())
        field = Field.of(np.empty((0, *np.atleast_1d(shape).tolist()), dtype))
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            f"the type of {name} must be a dtype, a pair such as ((4,), 'float32'), or a gymnasium space, not {value!r}"
        ) from None
    return _described(name, field, value) if isinstance(value, Field) else field


def _described(name: str, field: Field, given: Field) -> Field:
    """The field with the labels and names of the one that was `given`, once they are checked."""
    labels, names = _distinct(given.labels, f"the labels of {name}"), _distinct(given.names, f"the names of {name}")
    if labels is not None and (field.dtype.kind not in "iu" or len(labels) > most_labels(field.dtype)):
        raise UsageError(f"{name} has labels, so it needs integers that hold their codes, not {field.dtype}")
    if names is not None and field.shape != (len(names),):
        raise UsageError(f"{name} has {counted(len(names), 'name')}, so it needs that shape, not {field.shape}")
    return replace(field, labels=labels, names=names)


def _distinct(given: Any, what: str) -> tuple[str, ...] | None:
    if given is None:
        return None
    texts = list(given) if isinstance(given, list | tuple | np.ndarray) else [None]
    if not all(isinstance(text, str) for text in texts) or len(set(texts)) < len(texts):
        raise UsageError(f"{what} must be a list of distinct text, not {given!r:.60}")
    return tuple(map(str.__str__, texts))


def _stacked(name: str, entries: Array, whole: frozenset[str]) -> dict[str, tuple[Array, Array]]:
    """From an array of objects, such as `final_obs`: each part's values, and which environments have it."""
    rows = [flattened({name: entry}, whole) for entry in entries]
    parts = {}
    for part in dict.fromkeys(part for row in rows for part in row):
        has, own = np.array([part in row for row in rows]), as_values(part, [row[part] for row in rows if part in row])
        parts[part] = np.full((len(rows), *own.shape[1:]), "" if own.dtype.hasobject else 0, own.dtype), has
        parts[part][0][has] = own
    return parts


def _is_mask(name: str) -> bool:
    return root_of(name) == "infos" and name.rpartition("/")[2].startswith("_")


def partner_of(name: str) -> str | None:
    """`memory` for `next_memory`, where a filler would pass for a state. Two steps' infos may differ in their keys."""
    return name.removeprefix("next_") if name.startswith("next_") and root_of(name) != "next_infos" else None


def _needs_flag(name: str, field: Field) -> bool:
    """Whether absence needs a flag of its own. A float shows it by NaN, and a mask by being false."""
    return field.dtype.kind != "f" and not (field == FLAG and _is_mask(name))


def _looks_standard(name: str) -> bool:
    close = difflib.get_close_matches(name.lower(), STANDARD_NAMES, 1, LEAST_SIMILARITY)
    return "/" not in name and (name.lower() in SYNONYMS or bool(close))
