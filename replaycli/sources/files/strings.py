"""What one column's strings spell, in a format that has types. The first batch with any decides for all."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from replaycli.sources import cells
from replaycli.sources.cells import MisfitError, Spelling
from replaycli.sources.columns import Column, described, stacked
from replaycli.sources.files.opened import Loading
from replaycli.sources.names import STEP_STEMS, TIME_STEMS, VECTOR_ROLES, role_of, stem
from replaycli.sources.values import KeyPath, path_text

_HAS_YEAR = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)")
_FRACTION = re.compile(r"-?\d+\.\d+([eE][-+]?\d+)?")


class Strings:
    """`is_text` is None until a batch has decided. `doubt` says why text may have been meant as dates."""

    def __init__(self, path: KeyPath, loading: Loading) -> None:
        self._name, self._loading = path_text(path), loading
        # obs_0 holds numbers as surely as obs does.
        stems = [re.sub(r"[-_. \[]*\d+\]?$", "", key) for key in path]
        self._role_name = next(filter(role_of, [*path, *(stem for stem in stems if len(stem) > 1)]), self._name)
        self.is_text: bool | None = True if self._name in loading.pins.get("text", ()) else None
        self.doubt: str | None = None
        pinned, (_, orders) = loading.pins.get("dates"), cells.CONVENTIONS[cells.TIMES]
        self._dates = [Spelling(cells.TIMES, one, zoned=zoned) for zoned in (False, True) for one in orders]
        self._dates = [one for one in self._dates if one.convention == (pinned or one.convention)]

    def spelled(self, texts: Sequence[str]) -> Column | None:
        """A row for each text, or None if they are just text."""
        found = cells.from_text(self._role_name, texts)
        first = next(filter(None, texts))
        if found is None and _HAS_YEAR.search(first) and self._dates:
            found = self._times(texts)
        return cells.as_numbers(texts) if found is None and self._may_be_numbers(texts) else found

    def _may_be_numbers(self, texts: Sequence[str]) -> bool:
        """Whole numbers may name things, unless they are steps. Fractions do not, in a column that has a role."""
        head = re.split(r"[-_. \[]", self._name)[0]
        has_role = role_of(self._role_name) or role_of(head) in VECTOR_ROLES or self._loading.named([self._name])
        if self.is_text is False or stem(self._name) in (*STEP_STEMS, *TIME_STEMS):
            return True
        return bool(has_role) and not cells.is_id(self._name) and any(map(_FRACTION.fullmatch, texts[:100]))

    def text_advice(self) -> str:
        return f"pass --pin {shlex.quote(f'text={self._name}')} if it is text"

    def _times(self, texts: Sequence[str]) -> Column | None:
        """Dates that are not in ISO's order, if only one of day and month can come first."""
        present, readings = list(filter(None, texts)), dict[Spelling, list[Any]]()
        for spelling in self._dates:
            try:
                readings[spelling] = spelling.values(present)
            except MisfitError:
                continue
        if not (found := list(readings.values())):
            return None
        if other := next((other for other in found if other != found[0]), None):
            text = next(text for text, one, two in zip(present, found[0], other, strict=True) if one != two)
            self.doubt = (
                f"{text!r} may have the day or the month first; pass --pin dates=day-first or --pin dates=month-first"
            )
            return None
        self._dates = list(readings)
        return cells.with_gaps(described(stacked(found[0]), times=True), texts, frozenset([""]))


def with_numbers_for_texts(name: str, values: Sequence[Any]) -> Sequence[Any]:
    """Numbers among which some are strings, such as "NaN" or "n/a", as numbers and None. Ids stay as they are."""
    texts = [text for text in {value for value in values if type(value) is str} if text not in cells.MISSING]
    if cells.is_id(name) or (numbers := cells.as_numbers(texts) if texts else ()) is None:
        return values
    meanings = dict(zip(texts, numbers, strict=True))
    return [meanings.get(value) if type(value) is str else value for value in values]
