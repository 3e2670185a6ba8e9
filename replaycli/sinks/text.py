"""Which fields of text a target holds as strings and which as codes, and the strings of a block."""

import re
from collections.abc import Callable, Collection, Mapping

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Field, next_partners, root_of
from replaycli.sources.cells import from_text
from replaycli.sources.names import role_of
from replaycli.sources.texts import as_text

UNWRITABLE = re.compile("[\0\ud800-\udfff]")
"""C strings end at a NUL, and UTF-8 has no lone surrogates."""
FOR_LEARNERS = ("observations", "actions", "next_observations")


class Strings:
    """The text fields that are written as strings. `spell` gives what stands for a label in the output."""

    def __init__(self, fields: Mapping[str, Field], spell: Callable[[str], str] = str) -> None:
        self.tables = {
            name: np.array([spell(label) for label in field.labels], object)
            for name, field in fields.items()
            if field.labels is not None
        }

    def of(self, name: str, values: Array) -> Array:
        """A field's rows as an array of str, or as they are if it is not one of these."""
        table = self.tables.get(name)
        return values if table is None else table[checked_codes(name, values, len(table))]


def checked_codes(name: str, codes: Array, count: int) -> Array:
    """Refuse a code that has no label, as an edit by release 0.1 may leave."""
    if len(strays := codes[(codes < 0) | (codes >= count)]):
        raise InputError(
            f"{name} holds the code {strays[0]}, which has no text; replaycli set FILE '{name} = int({name})' keeps "
            "the codes as numbers"
        )
    return codes


def as_strings(
    fields: Mapping[str, Field],
    reporter: Reporter,
    *,
    for_learners: bool = False,
    is_exact: Callable[[str, str], bool] | None = None,
    stated: Collection[str] = (),
) -> Strings:
    """Strings for the text that comes back from them as it is. The rest stays codes, and a note says so.

    With `for_learners`, so do the observations and actions, but for the `stated` ones, which have a Text space.
    """
    texts = {name: field for name, field in fields.items() if field.labels is not None and name not in stated}
    kept = [name for name in texts if for_learners and root_of(name) in FOR_LEARNERS]
    exact, partners = is_exact or _is_read_back, next_partners(fields)
    odd = [name for name in texts if name not in kept and not all(exact(name, one) for one in texts[name].labels or ())]
    odd += [one for pair in partners.items() if {*pair} & {*odd} for one in pair if one in texts and one not in odd]
    for names, why in ((kept, "learners need numbers"), (odd, "some of it would not be read back as it is")):
        if names:
            reporter.note(f"the text of {listed(names)} is written as codes, since {why}; the metadata has the labels")
    return Strings({name: field for name, field in fields.items() if name not in (*kept, *odd)})


def is_writable(_name: str, label: str) -> bool:
    return not UNWRITABLE.search(label)


def _is_read_back(name: str, label: str) -> bool:
    """A large array of strings is read before its table is, and may then be taken for times, vectors or binary data."""
    if not is_writable(name, label) or as_text(label.encode()) is None:
        return False
    key = name.rpartition("/")[2]
    is_word = label[:1].isalpha() and "(" not in label and role_of(key) is None
    return is_word or from_text(key, [label]) is None
