"""What is special to each library's layout. Anything else goes to the general reader.

Each module has `recognises(holder)`, and `read(holder, options, used)`, which gives the table and adds the paths that
it accounts for to `used`.
"""

from typing import Protocol

from replaycli.sources.libraries import (
    cpprb,
    d3rlpy,
    dummy_first_row,
    exported,
    minari,
    ogbench,
    robomimic,
    stable_baselines,
    tianshou,
    torchrl,
)
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Table
from replaycli.sources.values import Where


class Library(Protocol):
    def recognises(self, holder: Holder) -> bool: ...

    def read(self, holder: Holder, options: ReadOptions, used: set[Where]) -> Table: ...


LIBRARIES: tuple[Library, ...] = (
    exported,
    stable_baselines,
    tianshou,
    cpprb,
    torchrl,
    d3rlpy,
    minari,
    robomimic,
    ogbench,
    dummy_first_row,
)
