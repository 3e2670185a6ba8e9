"""Readers for other libraries' formats. To add one, write a module that is a `Library`, and list it in `LIBRARIES`."""

from typing import Protocol

from replaycli.sources.layout import ReadOptions
from replaycli.sources.libraries import (
    cpprb,
    d3rlpy,
    exported,
    imitation,
    minari,
    ogbench,
    rllib,
    robomimic,
    scope_rl,
    stable_baselines,
    tianshou,
    torchrl,
)
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.table import Table


class Library(Protocol):
    """What each module here provides. A value that none of them recognises goes to the general reader."""

    def recognises(self, saved: Container) -> bool:
        """Whether an object or a group is in this format. This is asked of each one that the search visits."""

    def read(self, saved: Container, options: ReadOptions) -> Table:
        """Its table. What the format says goes into `library_layout` and `known_roles`, for the user to overrule."""


LIBRARIES: dict[str, Library] = {
    "replaycli": exported,
    "stable-baselines3": stable_baselines,
    "tianshou": tianshou,
    "cpprb": cpprb,
    "torchrl": torchrl,
    "d3rlpy": d3rlpy,
    "minari": minari,
    "robomimic": robomimic,
    "ogbench": ogbench,
    "rllib": rllib,
    "imitation": imitation,
    "scope-rl": scope_rl,
}
