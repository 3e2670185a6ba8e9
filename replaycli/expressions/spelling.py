"""From fields and their dimensions to the expressions that pick them, for headings and axes."""

import keyword
import re
from collections.abc import Iterator, Mapping

import numpy as np

from replaycli.expressions.names import SHORT_FORMS
from replaycli.schema import Field, members, telling_names


def expression_for(name: str, fields: Mapping[str, Field]) -> str:
    """The shortest expression for a field, such as `obs/pos`."""
    root, *keys = name.split("/")
    root = next((short for short, full in SHORT_FORMS.items() if full == root and not members(short, fields)), root)
    if not root.isidentifier() or keyword.iskeyword(root):
        return f"`{name}`"
    plain = all(re.fullmatch(r"\w+", key, re.ASCII) for key in keys)
    return "/".join([root, *keys]) if plain else root + "".join(f"[{key!r}]" for key in keys)


def name_index(name: str) -> str:
    """What picks a dimension by its name: `.speed`, or `["inlet temp"]`."""
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return f".{name}"
    return f"[{quoted(name)}]"


def quoted(text: str) -> str:
    """Text as an expression writes it. Double quotes are the ones that go inside a shell's single ones."""
    return f'"{text}"' if repr(text)[1:-1] == text and '"' not in text else repr(text)


def indices_of(field: Field) -> Iterator[str]:
    """What picks each value of a row, in flat order: its name, or else `[0]` or `[1, 2]`. For a scalar, nothing."""
    if names := telling_names(field):
        return map(name_index, names)
    return (str(list(index)) if index else "" for index in np.ndindex(field.shape))
