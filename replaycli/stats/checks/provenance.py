"""What a buffer's history says about how its rows may be judged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from replaycli.errors import ExpressionError
from replaycli.expressions import resolve_name
from replaycli.schema import Field, root_of
from replaycli.store.buffer import Buffer


@dataclass(frozen=True)
class Provenance:
    noised: bool = False
    """Noise was added to the states, so nothing can be read from how they change."""
    filtered: bool = False
    """A filter may have chosen episodes by their length."""
    filled: frozenset[str] = frozenset()
    """The extra fields in which NaN stands for a value that a row lacked."""
    may_be_filled: bool = False
    """Some step put such NaNs in, or could have, with no record of where."""

    @classmethod
    def of(cls, buffer: Buffer) -> Provenance:
        steps = list(_steps_in(buffer.metadata.history))
        absences = [fact for step in steps for fact in step.get("facts", ()) if fact.get("kind") == "absent"]
        return cls(
            noised=any(step["command"] == "noise" and _is_of_states(step, buffer.fields) for step in steps),
            filtered=any(step["command"] == "filter" for step in steps),
            filled=frozenset(name for fact in absences for name in fact.get("fields", ())),
            may_be_filled=any("fields" not in fact for fact in absences) or any(map(_fills_unrecorded, steps)),
        )


def _steps_in(history: Any) -> Iterator[dict[str, Any]]:
    """Every step, at whatever depth a merge has put it."""
    if isinstance(history, dict) and "command" in history:
        yield history
    for value in history.values() if isinstance(history, dict) else history:
        if isinstance(value, dict | list | tuple):
            yield from _steps_in(value)


def _fills_unrecorded(step: Mapping[str, Any]) -> bool:
    options = step.get("options")
    is_filling_merge = isinstance(options, dict) and "fill_fields" in options
    return step["command"] in ("create", "append") or is_filling_merge or ("notes" in step and "facts" not in step)


def _is_of_states(step: Mapping[str, Any], fields: Mapping[str, Field]) -> bool:
    options = step.get("options")
    typed = options.get("field") if isinstance(options, dict) else None
    for name in typed if isinstance(typed, list) else [typed or "observations"]:
        try:
            if root_of(resolve_name(str(name), fields)) in ("observations", "next_observations"):
                return True
        except ExpressionError:
            # The field has been dropped since.
            continue
    return False
