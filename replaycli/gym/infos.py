"""Turns gymnasium's infos into extra fields, and sets aside what a buffer would refuse."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaycli.dtypes import holds
from replaycli.errors import UsageError
from replaycli.limiting import current_limits
from replaycli.reporting import listed
from replaycli.schema import FLAG, Array, Block, Field, known_name, members
from replaycli.store.live.fields import completed_types, flattened
from replaycli.store.live.values import as_values, type_of_values

ROOT = "infos"
# A field keeps its type, and a key that starts at 0 often goes on with 0.5.
WIDENED = "_float"


def infos_by_environment(infos: Any, count: int) -> list[dict[Any, Any]]:
    """A vector environment's infos, as a dict for each environment. Masks `_KEY` say which have a key."""
    if not isinstance(infos, Mapping):
        return [dict(one) for one in infos]
    each: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, values in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(values, Mapping):
            values = infos_by_environment(values, count)
        elif not (isinstance(values, list | tuple) or getattr(values, "shape", None)) or len(values) != count:
            values = [values] * count
        mask = infos.get(f"_{key}")
        for env in range(count) if mask is None else np.flatnonzero(mask).tolist():
            each[env][key] = values[env]
    return each


class InfoFields:
    """Remembers each key's type, starting from the `fields` that the buffer has."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._types = {name: field for name, field in fields.items() if name != "serial"}
        self._labels = {name: {"", *(fields[name].labels or ())} for name in members(ROOT, fields)}
        self._refused: set[str] = set()
        self._named: set[str] = set()
        self._news: dict[str, str] = {}

    def copied(self, info: Any) -> Block:
        """One environment's info as flat fields, without the values that can't be stored."""
        block: Block = {}
        try:
            flat = flattened({ROOT: info}) if info else {}
        except RecursionError:
            flat, self._news[ROOT] = {}, "holds itself"
        for name, value in flat.items():
            if name in self._refused:
                continue
            try:
                array = np.array(as_values(name, value))
            except UsageError:
                self._news[name] = "is neither text nor numbers of one shape"
                continue
            if array.size and (place := self._place(name, array)):
                block[place] = array.astype(self._types[place].dtype, copy=False) if array.dtype != object else array
        return block

    def refuse(self, names: Iterable[str], why: str) -> None:
        """Leave these keys out from now on."""
        for name in names:
            self._refused.add(name)
            self._news[name] = why

    def warn(self) -> None:
        """Name, in one warning, the keys with a fault that no earlier one has named."""
        if not self._news:
            return
        news, self._news = {name: why for name, why in self._news.items() if name not in self._named}, {}
        self._named |= news.keys()
        if news:
            faults = listed((f"{name} {why}" for name, why in news.items()), 20)
            warnings.warn(f"some infos can't be stored as they come, though every step is: {faults}", stacklevel=4)

    def _place(self, name: str, array: Array) -> str | None:
        """The field for this value, if there is one."""
        if (field := self._types.get(name) or self._new_field(name, array)) is None:
            return None
        is_text = array.dtype == object
        if array.shape != field.shape or is_text != (field.labels is not None):
            self._news[name] = f"was {'text' if field.labels is not None else field} and is left out where it is not"
            return None
        if is_text:
            labels = self._labels.setdefault(name, {""})
            if len(labels) + len(new := set(array.flat) - labels) > current_limits().labels:
                self._news[name] = "is left out where its text is new, having reached the limit `labels`"
                return None
            labels |= new
        elif array.dtype != field.dtype and not holds(field.dtype, array):
            if field.dtype == np.float64 or not holds(np.dtype(np.float64), array):
                self._news[name] = f"is left out where {field.dtype} can't hold it"
                return None
            self._news[name] = f"began as {field.dtype}, so the values that this can't hold go to {name}{WIDENED}"
            return self._place(name + WIDENED, array.astype(np.float64))
        return name

    def _new_field(self, name: str, array: Array) -> Field | None:
        if name in self._refused:
            return None
        field = type_of_values(name, array, many=False)
        types = self._types | {name: field}
        try:
            completed_types(types)
            is_free = all(types.get(known_name(one), FLAG) == FLAG for one in (name, *self._types))
        except UsageError:
            is_free = False
        if not is_free:
            self.refuse([name], "has a name that is not valid, or clashes with another key's")
            return None
        self._types = types
        return field
