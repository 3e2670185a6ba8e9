"""Small files with text, named dimensions and a card."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from tests.support import make_rows, write_blocks

NAMES = ("speed", "inlet temp", "温度")


def write_described(path, texts=None, *, names=NAMES, card=None, rows=None, tables=None, named=None, **options):
    """`make_rows`, or `rows`, with fields of text from lists of str. `tables` has labels for codes among the rows.

    `names` are the observations', and `named` has those of other fields.
    """
    rows, tables = dict(rows or make_rows()), dict(tables or {})
    for name, values in (texts or {}).items():
        labels, codes = np.unique(np.array(values, object), return_inverse=True)
        rows[name], tables[name] = codes.reshape(np.shape(values)).astype(np.int32), tuple(labels)
    fields = {name: replace(Field.of(values), labels=tables.get(name)) for name, values in rows.items()}
    for name in {"observations", "next_observations"} & fields.keys():
        fields[name] = replace(fields[name], names=names)
    fields |= {name: replace(fields[name], names=own) for name, own in (named or {}).items()}
    metadata = Metadata(card=card or {})
    return write_blocks(Path(path), fields, [rows], metadata, rows=len(rows["terminals"]), **options).path
