"""From the names that people type to the names of fields and groups."""

import keyword
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from replaycli.errors import ExpressionError
from replaycli.expressions.errors import SpanError, suggestion
from replaycli.schema import STANDARD_NAMES, Field, keys_of, members, root_of

SHORT_FORMS = {"obs": "observations", "next_obs": "next_observations", "act": "actions"}
EPISODE_NAMES = ("total_reward", "total_cost", "total_reward_parts", "total_cost_parts", "length", "terminated")

_KEY = r"""\.(\w+)|\[\s*(?:'([^']+)'|"([^"]+)"|([0-9]+))\s*\]"""
_TARGET = re.compile(r"`[^`]+`|(?!\d)\w+(?:/[\w.-]*\w|" + _KEY + ")*")
_ASSIGNMENT = re.compile(r"\s*((?:`[^`]*`|'[^']*'|[^=`'])*)=(?!=)(.*)", re.DOTALL)


def resolve_name(name: str, fields: Mapping[str, Field]) -> str:
    """The field or group that `name` stands for: `obs`, `obs.pos`, `obs['pos']` and `obs/pos` are all understood."""
    try:
        return look_up(full_name(name, fields), fields)
    except SpanError as error:
        raise error.explain(name, fields) from None


def parse_assignment(text: str, *, fields: Mapping[str, Field] | None = None) -> tuple[str, str]:
    """Split `NAME = EXPR` into the full name of a field, which may be new, and the text of the expression.

    With `fields`, a target that is a whole group, or a part of one field's row, is refused.
    """
    fields = fields or {}
    match = _ASSIGNMENT.fullmatch(text)
    if not match or not match[2].strip() or not _TARGET.fullmatch(target := match[1].rstrip()):
        hint = "; a name that is not one word goes in backticks" if match and " " in match[1].strip() else ""
        raise SpanError(f"expected NAME = EXPR, as in 'rewards = rewards - 1'{hint}").explain(text, fields)
    name = expand(_as_path(target), fields)
    span = (match.start(1), match.start(1) + len(target))
    if is_group(name, fields):
        problem = f"{name} is a group; set one member, such as {members(name, fields)[0]}"
        raise SpanError(problem, span).explain(text, fields)
    for field in fields:
        if name.startswith(field + "/"):
            raise SpanError(f"{field} can only be set whole, not a part of its row", span).explain(text, fields)
    return name, match[2].strip()


def targets_states(options: Mapping[str, Any], fields: Mapping[str, Field]) -> bool:
    """Whether a `noise` step of the history, with these options, was on the observations or the next observations."""
    typed, roots = options.get("field"), set()
    for name in typed if isinstance(typed, list) else [typed or "observations"]:
        # The field may have been dropped since.
        with suppress(ExpressionError):
            roots.add(root_of(resolve_name(str(name), fields)))
    return not roots.isdisjoint({"observations", "next_observations"})


def full_name(typed: str, fields: Mapping[str, Field]) -> str:
    """As `resolve_name`, for a field or group that need not exist."""
    return typed if members(typed, fields) else expand(_as_path(typed.strip()), fields)


def spelled(name: str) -> str:
    """A field's name as an expression has it: in backticks, unless each of its parts is a plain word."""
    plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("/"))
    return name if plain else f"`{name}`"


def with_backticks_hint(error: SpanError, text: str, fields: Mapping[str, Field]) -> SpanError:
    """The error, or if it lies in a bare name such as `flow (l)`, which reads as something else, the cure for that."""
    start, end = error.span or (0, len(text))
    # A keyword, or any key after a group's plain name, is understood as it is. A bare number is meant as one.
    odd = [name for name in fields if not root_of(name).isidentifier() and not name.isdecimal()]
    for name in sorted(odd, key=len, reverse=True):
        for match in re.finditer(rf"""(?<![\w`'"]){re.escape(name)}(?!\w)""", text):
            if match.start() < end and start < match.end():
                return SpanError(f"write {spelled(name)}, with the backticks", match.span())
    return error


def expand(path: str, fields: Mapping[str, Field]) -> str:
    """Spell out a leading short form, unless a field really has that name."""
    root = root_of(path)
    if root in SHORT_FORMS and not members(root, fields):
        return SHORT_FORMS[root] + path[len(root) :]
    return path


def is_group(path: str, fields: Mapping[str, Field]) -> bool:
    return path not in fields and bool(members(path, fields))


def look_up(typed: str, fields: Mapping[str, Field]) -> str:
    """The full name of an existing field or group."""
    path = expand(typed, fields)
    if members(path, fields):
        return path
    parent, _, key = path.rpartition("/")
    if parent in fields and key in (fields[parent].names or ()):
        raise SpanError(f"{key} is one dimension of {parent}, but a whole field is needed here")
    if parent in fields:
        raise SpanError(f"{parent} is one field, not a group with the key {key!r}")
    if is_group(parent, fields):
        keys = keys_of(parent, fields)
        raise SpanError(f"{parent} has no key {key!r}, only {', '.join(keys)}{suggestion(key, keys)}")
    raise SpanError(_why_unknown(path, fields))


def _why_unknown(path: str, fields: Mapping[str, Field]) -> str:
    per_episode = "length" in fields and "terminated" in fields and "terminals" not in fields
    if root_of(path) in STANDARD_NAMES and per_episode:
        return (
            f"{path} is a per-row field, but this expression is about a whole episode; put it inside episode_max(...), "
            "episode_any(...) or the like"
        )
    if path in STANDARD_NAMES or path in EPISODE_NAMES:
        return f"this data has no {path}"
    if path == "id":
        return "id is for --episodes-where; a row has episode_ids"
    if path in ("true", "false"):
        return f"unknown name {path!r}; did you mean {path.title()}?"
    for name in fields:
        if name.endswith("/" + path):
            return f"unknown name {path!r}; did you mean {name}?"
    for name, field in fields.items():
        if path in (field.names or ()):
            return f"unknown name {path!r}; did you mean {spelled(name)}[{path!r}]?"
        if path in (field.labels or ()):
            return f"unknown name {path!r}; for the label of {name}, put it in quotes"
    roots = {root_of(name) for name in fields}
    known = {*fields, *roots, *(short for short, full in SHORT_FORMS.items() if full in roots)}
    return f"unknown name {path!r}{suggestion(path, known)}"


def _as_path(name: str) -> str:
    """Write keys with slashes. After a slash a dot is part of the key, as in `infos/TimeLimit.truncated`."""
    if name.startswith("`"):
        return name.strip("`")
    return re.sub(_KEY + r"|/([\w.-]+)", lambda match: "/" + "".join(filter(None, match.groups())), name)
