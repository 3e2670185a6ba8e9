"""Which of a file's columns the right side of a --map pair names: `a+b` names both, and `sensor_*` all that match."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable

QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(rf"(?:\s*{QUOTED}\s*(?=\+|$))|[^+]*")


def columns_named(target: str, names: Collection[str]) -> dict[str, list[str]]:
    """For each term of a target, the names that it stands for, in their own order. A real name wins over the syntax."""
    pieces, found = _pieces(target), {}
    while pieces:
        size = next((n for n in range(len(pieces), 1, -1) if _same("+".join(pieces[:n]), names)), 1)
        term, pieces = "+".join(pieces[:size]).strip(), pieces[size:]
        found[term] = _same(term, names) or _matching(term, names)
    return found


def mentions(targets: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that any of the targets stands for."""
    return [name for target in targets for found in columns_named(target, names).values() for name in found]


def is_pattern(term: str, names: Collection[str]) -> bool:
    """Whether a term has a `*` that matches names, rather than one that is part of a name."""
    return "*" in term and not _same(term, names)


def as_term(name: str) -> str:
    """A column's name as --map takes it."""
    return json.dumps(name, ensure_ascii=False) if re.search(r'^[\s"]|[,+*]|\s$', name) else name


def _pieces(target: str) -> list[str]:
    pieces, start = [], 0
    while start <= len(target) and (match := _TERM.match(target, start)):
        pieces.append(match[0])
        start = match.end() + 1
    return pieces


def _same(term: str, names: Collection[str]) -> list[str]:
    """The name itself, or else the only one that differs from it in case or spacing."""
    if term not in names and re.fullmatch(QUOTED, term.strip()):
        term = re.sub(r'\\(["\\])', r"\1", term.strip()[1:-1])
    if term in names:
        return [term]
    alike = [name for name in names if _folded(name) == _folded(term)]
    return alike if len(alike) == 1 else []


def _matching(term: str, names: Collection[str]) -> list[str]:
    """The names that fit a pattern; or for `torque`, `torque_0` and so on in the order of their numbers."""
    if "*" not in term:
        numbered = {name: re.fullmatch(rf"{re.escape(term)}[-_. ]?(\d{{1,9}})", name, re.IGNORECASE) for name in names}
        numbers = {name: int(match[1]) for name, match in numbered.items() if match and not term[-1:].isdigit()}
        return sorted(numbers, key=numbers.__getitem__) if term else []
    for spelled in (str, _folded):
        pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", spelled(term)))), re.DOTALL)
        if found := [name for name in names if pattern.fullmatch(spelled(name))]:
            return found
    return []


def _folded(name: str) -> str:
    """`sensor_a` for `Sensor A` too."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())
