"""Terms of text. Their values are codes, which mean something only beside the table in their field's `labels`."""

import difflib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from replaycli.expressions.errors import SpanError
from replaycli.expressions.terms import INT, Term, apply
from replaycli.labels import CODE, Labels, Recoder, joined_labels
from replaycli.reporting import listed
from replaycli.schema import Array, Field

NO_CODE = np.iinfo(INT).min
"""Stands in a comparison for a text that the table lacks. A small number could be the code of a later label."""
SEARCHED_LABELS = 20_000
"""The closest labels are looked for among this many, which takes under a second."""
SHOWN_CHARACTERS = 60


def is_text(term: Term) -> bool:
    return term.field.labels is not None


def literal(text: str) -> Term:
    return Term(Field(CODE, labels=(text,)), value=np.zeros(1, CODE))


def chosen(build: Callable[..., Term], *options: Term) -> Term:
    """`build`, which only picks among or arranges its operands, for numbers or for text. A field's codes stay."""
    tables = [term.field.labels for term in sorted(options, key=lambda term: term.value is not None)]
    if all(table is None for table in tables):
        return build(*options)
    if None in tables:
        raise SpanError("text and numbers can't be mixed here; put a text in quotes, or take the codes with int(...)")
    labels = joined_labels(table or () for table in tables)
    term = build(*(_in_table(option, labels, -1) for option in options))
    return replace(term, field=replace(term.field, labels=labels))


def comparable(left: Term, right: Term) -> tuple[Term, Term]:
    """Two terms of text as numbers that are equal where the texts are."""
    if left.value is not None and right.value is None:
        return comparable(right, left)[::-1]
    return left, _in_table(right, left.field.labels or (), NO_CODE)


def texts_in(constant: Term) -> list[str]:
    """The distinct texts of a term that is constant text, and none for any other."""
    labels = constant.field.labels
    return [] if labels is None or constant.value is None else [labels[code] for code in np.unique(constant.value)]


def why_never(subject: str, text: str, labels: Labels) -> str:
    """The warning for comparing `subject`, which has these labels, with a text that is not among them."""
    folded = {label.casefold().strip(): label for label in labels[:SEARCHED_LABELS]}
    near = difflib.get_close_matches(text.casefold().strip(), [key for key in folded if len(key) <= 3 * len(text)])
    if near:
        hint = f"did you mean {' or '.join(shown(folded[key]) for key in near)}?"
    else:
        hint = f"its labels are {listed(map(shown, labels))}" if labels else "it has no labels"
    return f"{subject} is never {shown(text)} here; {hint}"


def shown(label: str) -> str:
    """A label for a message: in quotes, and cut if it is long."""
    return repr(label[:SHOWN_CHARACTERS]) + "..." * (len(label) > SHOWN_CHARACTERS)


def _in_table(term: Term, labels: Labels, missing: int) -> Term:
    """The same text as codes of another table. What either table lacks becomes `missing`."""
    own, dtype = term.field.labels or (), CODE if missing == -1 else INT
    if own == labels and term.field.dtype == CODE:
        return term
    if term.value is not None:
        # A few texts are found far sooner by a search than through a dict of the whole table.
        lookup = np.array([labels.index(text) if text in labels else missing for text in own], dtype)
        return Term(Field(dtype, term.field.shape), value=lookup[term.value], adapts=dtype == INT)
    recoder = Recoder([own], labels)

    def recode(codes: Array) -> Array:
        new = recoder.recoded(codes).astype(dtype, copy=False)
        return np.where(new < 0, missing, new)

    return apply(recode, [term], dtype, term.field.shape, names=term.field.names)
