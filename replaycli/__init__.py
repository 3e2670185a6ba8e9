"""Convert, inspect, edit and sample offline reinforcement-learning replay datasets.

The names here are the public library; the modules behind them may move. Each is imported on first use, so that the
command line starts quickly, and is then made to refuse text for a flag.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from replaycli.errors import (
    ClusterError,
    ExpressionError,
    FormatError,
    InputError,
    LayoutError,
    OutputError,
    ReplayError,
    RowIndexError,
    SamplingError,
    StrictError,
    UsageError,
)
from replaycli.version import __version__

if TYPE_CHECKING:
    from replaycli.limiting import limits as limits
    from replaycli.operations.convert import convert as convert
    from replaycli.operations.convert_many import convert_many as convert_many
    from replaycli.operations.export import export as export
    from replaycli.operations.filter import filter as filter
    from replaycli.operations.inspect import inspect as inspect
    from replaycli.operations.merge import merge as merge
    from replaycli.operations.noise import noise as noise
    from replaycli.operations.normalize import normalize as normalize
    from replaycli.operations.repair import repair as repair
    from replaycli.operations.sample import sample as sample
    from replaycli.operations.set import set as set
    from replaycli.operations.split import split as split
    from replaycli.operations.subsample import subsample as subsample
    from replaycli.operations.validate import validate as validate
    from replaycli.plots.heatmap import heatmap as heatmap
    from replaycli.plots.plot import plot as plot
    from replaycli.reporting import Reporter as Reporter
    from replaycli.sampling.partitioned import PartitionedSampler as PartitionedSampler
    from replaycli.sampling.prioritized import PrioritizedSampler as PrioritizedSampler
    from replaycli.sampling.uniform import UniformSampler as UniformSampler
    from replaycli.sampling.windows import Episodes as Episodes
    from replaycli.sampling.windows import FrameStack as FrameStack
    from replaycli.sampling.windows import NStep as NStep
    from replaycli.sampling.windows import Steps as Steps
    from replaycli.store.buffer import Buffer as Buffer
    from replaycli.store.live.buffer import LiveBuffer as LiveBuffer
    from replaycli.store.live.starting import create as create
    from replaycli.store.opening import open as open

_HOMES = {
    "Buffer": "store.buffer",
    "Episodes": "sampling.windows",
    "FrameStack": "sampling.windows",
    "LiveBuffer": "store.live.buffer",
    "NStep": "sampling.windows",
    "PartitionedSampler": "sampling.partitioned",
    "PrioritizedSampler": "sampling.prioritized",
    "Reporter": "reporting",
    "Steps": "sampling.windows",
    "UniformSampler": "sampling.uniform",
    "convert": "operations.convert",
    "convert_many": "operations.convert_many",
    "create": "store.live.starting",
    "export": "operations.export",
    "filter": "operations.filter",
    "heatmap": "plots.heatmap",
    "inspect": "operations.inspect",
    "limits": "limiting",
    "merge": "operations.merge",
    "noise": "operations.noise",
    "normalize": "operations.normalize",
    "open": "store.opening",
    "plot": "plots.plot",
    "repair": "operations.repair",
    "sample": "operations.sample",
    "set": "operations.set",
    "split": "operations.split",
    "subsample": "operations.subsample",
    "validate": "operations.validate",
}

__all__ = [
    "ClusterError",
    "ExpressionError",
    "FormatError",
    "InputError",
    "LayoutError",
    "OutputError",
    "ReplayError",
    "RowIndexError",
    "SamplingError",
    "StrictError",
    "UsageError",
    "__version__",
]
# A star import must not shadow the built-ins of the same names.
__all__ += [name for name in _HOMES if name not in ("open", "filter", "set")]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'replaycli' has no attribute {name!r}")
        from replaycli.flags import checks_flags

        defined = getattr(import_module(f"replaycli.{_HOMES[name]}"), name)
        public = checks_flags(defined)
        if public is not defined:
            # Pickle finds a function by its module and name.
            public.__module__ = __name__
        return globals().setdefault(name, public)

    def __dir__() -> list[str]:
        return sorted({*__all__, *_HOMES})
