"""What the reader of a published format gives, and how it asks which of several datasets is meant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from replaycli.errors import LayoutError
from replaycli.sources.files.opened import Loading
from replaycli.sources.tables.table import Table


@dataclass(frozen=True)
class Dataset:
    """`table` has a slot for each of the source's keys, and `known_roles` for all but the observations."""

    table: Table
    observed: Mapping[str, str]
    """The labels of the observations, each with its path under `observations/`, which is "" if it stands alone."""
    is_guess: bool = False
    """Whether the format does not say which keys are observed."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """What else it holds, nested as in JSON, for the metadata and the card."""


class ChoiceError(LayoutError):
    """The source holds several datasets. `choices` describes each, by the name that --select takes."""

    def __init__(self, message: str, choices: Mapping[str, str]) -> None:
        super().__init__(message)
        self.choices = choices


def chosen(choices: Mapping[str, str], noun: str, loading: Loading) -> str:
    """The one of a source's splits or checkpoints that the user has selected, or the only one."""
    if (wanted := loading.pins.get("select", "").strip("/")) in choices:
        return str(wanted)
    if wanted or len(choices) > 1:
        raise ChoiceError(f"it has no {noun} {wanted!r}" if wanted else f"it holds {len(choices)} {noun}s", choices)
    return next(iter(choices))
