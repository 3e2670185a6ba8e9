"""Gathers a table from batches of values that have types, as JSON's and Arrow's do, with records inside records."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np

from replaycli.images import JPEG_MAGIC, PNG_MAGIC
from replaycli.labels import CODE
from replaycli.limiting import current_limits
from replaycli.schema import Array
from replaycli.sources.columns import Column, apply_view, described
from replaycli.sources.facts import Fact
from replaycli.sources.files.batches import Batches
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.picture_files import PictureFiles
from replaycli.sources.files.strings import Strings, with_numbers_for_texts
from replaycli.sources.flat_columns import frame_of
from replaycli.sources.names import VECTOR_ROLES, bare_name, role_of, safe_names
from replaycli.sources.tables.stacking import MOST_DEPTH, MOST_NAMED_KEYS, RowName, fill_missing, kept_keys, stack_slot
from replaycli.sources.tables.table import NOTHING
from replaycli.sources.values import Frame, KeyPath, UnusableColumn, children, path_text

Leaves: TypeAlias = Iterator[tuple[KeyPath, Column | UnusableColumn | None]]
"""The columns within a value, by their paths. One that is None has no values."""

_NONE = type(None)
_VALUE_BYTES = 8


class Records:
    """Takes batches of rows, or of their columns, and gives them back as one `Frame`. Memory stays bounded."""

    def __init__(self, loading: Loading, row_name: RowName | None = None) -> None:
        self._loading, self._batches = loading, Batches(loading.spool)
        self.row_name = row_name or (lambda row: f"row {self.rows + row}")
        """Says where a row of the present batch is in the file."""
        self._numbers: dict[KeyPath, str] = {}
        self._strings: dict[KeyPath, Strings] = {}
        self._pictures: dict[KeyPath, PictureFiles] = {}
        self._keys: dict[KeyPath, dict[str, None]] = {}
        self._sparse_keys = 0
        self._left_out: list[KeyPath] = []
        self._left_out_count = 0

    @property
    def rows(self) -> int:
        return self._batches.rows

    @property
    def has_left_out_keys(self) -> bool:
        return bool(self._left_out)

    def keep_as_text(self, paths: Iterable[KeyPath]) -> None:
        """The strings of these columns are text, whatever they spell."""
        for path in paths:
            self._strings_at(path).is_text = True

    def add_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        self.add(self._members((), rows), len(rows))

    def add(self, leaves: Iterable[tuple[KeyPath, Column | UnusableColumn | None]], rows: int) -> None:
        numbers = self._numbers
        self._batches.add({numbers.setdefault(path, str(len(numbers))): column for path, column in leaves}, rows)

    def is_unusable(self, path: KeyPath) -> bool:
        return self._batches.is_unusable(self._numbers.get(path, ""))

    def frame(self, *, slashes_nest: bool = False) -> Frame:
        """The table. Without `slashes_nest`, an extra called `train/loss` is `train_loss`, as it is in a pickle."""
        columns = self.column(())
        groups = [key for key in columns if slashes_nest or role_of(key.split("/")[0]) in VECTOR_ROLES]
        names = safe_names(columns.keys() - {*groups, *self._loading.named(columns)})
        return frame_of({names[key] if "/" in key and key in names else key: one for key, one in columns.items()})

    def column(self, path: KeyPath) -> Any:
        """The column, or the mapping of columns, that has been gathered under a path."""
        if self._left_out:
            keys, limit = [path[-1] for path in self._left_out], current_limits().sparse_keys
            column = path_text(self._left_out[0][:-1]) or "the buffer"
            self._loading.note("sparse_keys", column=column, count=self._left_out_count, keys=keys, limit=limit)
        numbered = self._batches.columns()
        columns = {own: numbered[number] for own, number in self._numbers.items()}
        for own, files in self._pictures.items():
            if (numbers := columns[own]) is not None and not isinstance(numbers, UnusableColumn):
                columns[own] = files.pictures(numbers)
        found: Any = _tree(columns)
        for key in path:
            found = found and found.get(key)
        return found

    def leaves(self, path: KeyPath, values: Sequence[Any]) -> Leaves:
        """The columns in one Python value a row."""
        types = (kinds := set(map(type, values))) - {_NONE}
        if not types or self.is_unusable(path):
            yield path, None
        elif _Pickled in types:
            yield path, UnusableColumn(0, "it holds objects that only jsonpickle could rebuild")
        elif types == {str}:
            codes = {text: code for code, text in enumerate(dict.fromkeys(values))}
            rows = np.fromiter(map(codes.__getitem__, values), CODE, len(values))
            yield from self.strings(path, list(codes), rows)
        elif all(issubclass(kind, dict) for kind in types) and len(path) < MOST_DEPTH:
            yield path, None
            yield from self._members(path, [value or {} for value in values])
        elif kinds == {list} and (vectors := _float_vectors(values)) is not None:
            yield path, vectors
        elif str in types and types <= {str, bool, int, float} and not self._strings_at(path).is_text:
            yield from self._stacked(path, with_numbers_for_texts(path[-1], values))
        else:
            yield from self._stacked(path, values)

    def strings(self, path: KeyPath, texts: Sequence[str | None], codes: Array) -> Leaves:
        """The columns that strings spell, from the distinct `texts`, of which None is absent, and a code a row."""
        known, filled = self._strings_at(path), [text or "" for text in texts]
        if not (known.is_text or any(filled)):
            yield path, None
        elif not known.is_text and bare_name(path[-1]) in ("info", "infos") and (infos := _json_objects(filled)):
            known.is_text = False
            yield from self.leaves(path, [infos[code] for code in codes.tolist()])
        elif not known.is_text and (spelled := known.spelled(filled)) is not None:
            known.is_text = False
            yield path, apply_view(spelled, lambda column: column[:][codes])
        elif known.is_text is False:
            fault = f"its strings are of another kind in or after {self.row_name(0)}; {known.text_advice()}"
            yield path, UnusableColumn(0, known.doubt or fault, ragged=True)
        else:
            known.is_text = True
            absent = np.array([text is None for text in texts])[codes] if None in texts else None
            yield path, described(codes, labels=tuple(filled), absent=absent, doubt=known.doubt)

    def pictures(self, path: KeyPath, first: bytes | None) -> PictureFiles | None:
        """What takes a column's bytes if they are pictures, as the `first` that it has of any show."""
        if path not in self._pictures and first and first.startswith((JPEG_MAGIC, PNG_MAGIC)):
            self._pictures[path] = PictureFiles(path_text(path), self._loading)
        return self._pictures.get(path)

    def _strings_at(self, path: KeyPath) -> Strings:
        if path not in self._strings:
            self._strings[path] = Strings(path, self._loading)
        return self._strings[path]

    def _members(self, path: KeyPath, records: Sequence[dict[Any, Any]]) -> Leaves:
        keys = self._keys.setdefault(path, {})
        if new := (present := set().union(*records)) - keys.keys():
            if not all(type(key) is str for key in new):
                present = set().union(*(records := list(map(children, records))))
            self._admit(path, records)
        # One row with many keys makes each of them a value in all rows.
        self._loading.spool.check_size(_VALUE_BYTES * len(present & keys.keys()) * len(records))
        for key in keys:
            yield from self.leaves((*path, key), list(map(dict.get, records, repeat(key))) if key in present else ())

    def _admit(self, path: KeyPath, records: Sequence[Mapping[str, Any]]) -> None:
        """Give new keys columns, within the limit `sparse_keys`. Once a key is left out, so are all that come later."""
        keys, fullest = self._keys[path], {} if self._keys[path] else max(records, key=len)
        new = [key for key in dict.fromkeys(key for record in records for key in record) if key not in keys]
        sparse = {key for key in new if key not in fullest and not role_of(key)}
        chosen = set() if self._left_out else sparse.intersection(kept_keys("", records, []))
        chosen = chosen if self._sparse_keys + len(chosen) <= current_limits().sparse_keys else set()
        self._sparse_keys += len(chosen)
        left_out = [key for key in new if key in sparse and key not in chosen]
        keys.update((key, None) for key in new if key in chosen or key not in sparse)
        self._left_out_count += len(left_out)
        self._left_out += [(*path, key) for key in left_out[: MOST_NAMED_KEYS - len(self._left_out)]]

    def _stacked(self, path: KeyPath, values: Sequence[Any]) -> Leaves:
        name, facts = path_text(path), list[Fact]()
        slot = stack_slot(name, values, facts, self.row_name)
        if list(slot.parts) != [""]:
            # JSON has no NaN, so pandas writes null for one.
            filled = stack_slot(
                name, [_with_nan(value) if type(value) is list else value for value in values], [], self.row_name
            )
            slot, facts = (filled, []) if list(filled.parts) == [""] else (slot, facts)
        for one in facts:
            self._loading.note(one.kind, **one.data)
        if slot.unusable:
            yield path, None if slot.unusable == NOTHING else UnusableColumn(0, slot.unusable, slot.ragged)
        for suffix, part in fill_missing(slot).parts.items():
            yield (*path, *suffix.split("/")[1:]), part


class _Pickled:
    """Takes the place of an object that jsonpickle has written. To rebuild it would run code that the file names."""


def _json_objects(texts: Sequence[str]) -> list[Any] | None:
    """The dicts that were saved as these JSON texts, or None if any is something else."""

    def as_plain(members: dict[str, Any]) -> Any:
        return members.get("py/tuple", _Pickled()) if any(key.startswith("py/") for key in members) else members

    try:
        objects = [json.loads(text or "{}", object_hook=as_plain) for text in texts]
    except ValueError:
        return None
    return objects if all(isinstance(one, dict | _Pickled) for one in objects) else None


def _float_vectors(rows: Sequence[list[Any]]) -> Array | None:
    """The quick way for the commonest lists: floats, equally many in each row."""
    if set(map(len, rows)) != {len(rows[0])} or set(map(type, flat := list(chain.from_iterable(rows)))) != {float}:
        return None
    return np.fromiter(flat, np.float64, len(flat)).reshape(len(rows), -1)


def _with_nan(value: Any) -> Any:
    return list(map(_with_nan, value)) if isinstance(value, list) else np.nan if value is None else value


def _tree(columns: Mapping[KeyPath, Any]) -> dict[str, Any]:
    """Columns by their paths, as nested mappings. A key that holds records in some rows only is unusable."""
    groups: dict[str, dict[KeyPath, Any]] = {}
    for path, column in columns.items():
        groups.setdefault(path[0], {})[path[1:]] = column
    tree: dict[str, Any] = {}
    for key, members in groups.items():
        own = members.pop((), None)
        if own is None:
            tree[key] = _tree(members) if any(member is not None for member in members.values()) else None
        elif isinstance(own, UnusableColumn) or all(member is None for member in members.values()):
            tree[key] = own
        else:
            tree[key] = UnusableColumn(own.shape[0], "it holds records in some rows, and not in others", ragged=True)
    return tree
