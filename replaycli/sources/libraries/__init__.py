"""What is special to each library's format. Anything else goes to the general reader.

Each module has `recognises(holder)`, and `read(holder, options)`, which gives the table. What the format says of the
layout goes into the table's `proposed` and `settled`, where the user can still overrule it.
"""

from typing import Protocol

from replaycli.sources.libraries import (
    cpprb,
    d3rlpy,
    exported,
    minari,
    ogbench,
    robomimic,
    stable_baselines,
    tianshou,
    torchrl,
)
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.buffer_object import Holder
from replaycli.sources.tables.table import Table


class Library(Protocol):
    def recognises(self, holder: Holder) -> bool: ...

    def read(self, holder: Holder, options: ReadOptions) -> Table: ...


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
}
