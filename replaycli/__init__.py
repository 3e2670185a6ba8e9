"""Convert, inspect, edit and sample offline reinforcement-learning replay datasets.

The names here are the public library; the modules behind them may move. Each is imported on first use, so that the
command line starts quickly. To make a name public, add it to each of the three lists.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from replaycli import errors as errors
from replaycli import old_pickles
from replaycli.version import __version__ as __version__

if TYPE_CHECKING:
    from replaycli.edits.apply import apply as apply
    from replaycli.edits.filter import filter as filter
    from replaycli.edits.merge import merge as merge
    from replaycli.edits.noise import noise as noise
    from replaycli.edits.normalize import normalize as normalize
    from replaycli.edits.output import Edited as Edited
    from replaycli.edits.set import set as set
    from replaycli.edits.split import split as split
    from replaycli.edits.subsample import subsample as subsample
    from replaycli.edits.trim import trim as trim
    from replaycli.errors import ClusterError as ClusterError
    from replaycli.errors import ExpressionError as ExpressionError
    from replaycli.errors import FormatError as FormatError
    from replaycli.errors import InputError as InputError
    from replaycli.errors import LayoutError as LayoutError
    from replaycli.errors import OutputError as OutputError
    from replaycli.errors import ReplayError as ReplayError
    from replaycli.errors import RowIndexError as RowIndexError
    from replaycli.errors import SamplingError as SamplingError
    from replaycli.errors import StrictError as StrictError
    from replaycli.errors import UsageError as UsageError
    from replaycli.limiting import Limits as Limits
    from replaycli.limiting import limits as limits
    from replaycli.moments import FieldStats as FieldStats
    from replaycli.operations.convert import Conversion as Conversion
    from replaycli.operations.convert import convert as convert
    from replaycli.operations.convert_many import Outcome as Outcome
    from replaycli.operations.convert_many import convert_many as convert_many
    from replaycli.operations.diff import diff as diff
    from replaycli.operations.export import export as export
    from replaycli.operations.inspect import inspect as inspect
    from replaycli.operations.sample import Sampled as Sampled
    from replaycli.operations.sample import sample as sample
    from replaycli.plots.heatmap import heatmap as heatmap
    from replaycli.plots.panels import Heatmap as Heatmap
    from replaycli.plots.panels import Panel as Panel
    from replaycli.plots.plot import Plot as Plot
    from replaycli.plots.plot import plot as plot
    from replaycli.reporting import Assignment as Assignment
    from replaycli.reporting import Reporter as Reporter
    from replaycli.reporting import Result as Result
    from replaycli.reports.report import Report as Report
    from replaycli.reports.report import report as report
    from replaycli.sampling.goals import Goals as Goals
    from replaycli.sampling.goals import Hindsight as Hindsight
    from replaycli.sampling.mixed import MixedSampler as MixedSampler
    from replaycli.sampling.partitioned import PartitionedSampler as PartitionedSampler
    from replaycli.sampling.prioritized import PrioritizedSampler as PrioritizedSampler
    from replaycli.sampling.sampler import Sampler as Sampler
    from replaycli.sampling.uniform import UniformSampler as UniformSampler
    from replaycli.sampling.windows import Episodes as Episodes
    from replaycli.sampling.windows import FrameStack as FrameStack
    from replaycli.sampling.windows import NStep as NStep
    from replaycli.sampling.windows import Offsets as Offsets
    from replaycli.sampling.windows import Steps as Steps
    from replaycli.sampling.windows import Window as Window
    from replaycli.schema import Field as Field
    from replaycli.store.buffer import Buffer as Buffer
    from replaycli.store.file_buffer import FileBuffer as FileBuffer
    from replaycli.store.live.buffer import LiveBuffer as LiveBuffer
    from replaycli.store.live.create import create as create
    from replaycli.store.live.snapshot import Snapshot as Snapshot
    from replaycli.store.metadata import Metadata as Metadata
    from replaycli.store.opening import open as open
    from replaycli.store.sharding.buffer import ShardedBuffer as ShardedBuffer
    from replaycli.store.writer import Written as Written
    from replaycli.validation.repair import repair as repair
    from replaycli.validation.validate import validate as validate

_HOMES = {
    "edits.apply": ["apply"],
    "edits.filter": ["filter"],
    "edits.merge": ["merge"],
    "edits.noise": ["noise"],
    "edits.normalize": ["normalize"],
    "edits.output": ["Edited"],
    "edits.set": ["set"],
    "edits.split": ["split"],
    "edits.subsample": ["subsample"],
    "edits.trim": ["trim"],
    "errors": [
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
    ],
    "limiting": ["Limits", "limits"],
    "moments": ["FieldStats"],
    "operations.convert": ["Conversion", "convert"],
    "operations.convert_many": ["Outcome", "convert_many"],
    "operations.diff": ["diff"],
    "operations.export": ["export"],
    "operations.inspect": ["inspect"],
    "operations.sample": ["Sampled", "sample"],
    "plots.heatmap": ["heatmap"],
    "plots.panels": ["Heatmap", "Panel"],
    "plots.plot": ["Plot", "plot"],
    "reporting": ["Assignment", "Reporter", "Result"],
    "reports.report": ["Report", "report"],
    "sampling.goals": ["Goals", "Hindsight"],
    "sampling.mixed": ["MixedSampler"],
    "sampling.partitioned": ["PartitionedSampler"],
    "sampling.prioritized": ["PrioritizedSampler"],
    "sampling.sampler": ["Sampler"],
    "sampling.uniform": ["UniformSampler"],
    "sampling.windows": ["Episodes", "FrameStack", "NStep", "Offsets", "Steps", "Window"],
    "schema": ["Field"],
    "store.buffer": ["Buffer"],
    "store.file_buffer": ["FileBuffer"],
    "store.live.buffer": ["LiveBuffer"],
    "store.live.create": ["create"],
    "store.live.snapshot": ["Snapshot"],
    "store.metadata": ["Metadata"],
    "store.opening": ["open"],
    "store.sharding.buffer": ["ShardedBuffer"],
    "store.writer": ["Written"],
    "validation.repair": ["repair"],
    "validation.validate": ["validate"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}

# Spelled out for type checkers. A star import must not shadow the built-ins `open`, `filter` and `set`.
__all__ = [
    "Assignment",
    "Buffer",
    "ClusterError",
    "Conversion",
    "Edited",
    "Episodes",
    "ExpressionError",
    "Field",
    "FieldStats",
    "FileBuffer",
    "FormatError",
    "FrameStack",
    "Goals",
    "Heatmap",
    "Hindsight",
    "InputError",
    "LayoutError",
    "Limits",
    "LiveBuffer",
    "Metadata",
    "MixedSampler",
    "NStep",
    "Offsets",
    "Outcome",
    "OutputError",
    "Panel",
    "PartitionedSampler",
    "Plot",
    "PrioritizedSampler",
    "ReplayError",
    "Report",
    "Reporter",
    "Result",
    "RowIndexError",
    "Sampled",
    "Sampler",
    "SamplingError",
    "ShardedBuffer",
    "Snapshot",
    "Steps",
    "StrictError",
    "UniformSampler",
    "UsageError",
    "Window",
    "Written",
    "__version__",
    "apply",
    "convert",
    "convert_many",
    "create",
    "diff",
    "export",
    "heatmap",
    "inspect",
    "limits",
    "merge",
    "noise",
    "normalize",
    "plot",
    "repair",
    "report",
    "sample",
    "split",
    "subsample",
    "trim",
    "validate",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("gym", "sb3", "torch"):
            return import_module(f"replaycli.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'replaycli' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"replaycli.{_MODULES[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*__all__, *_MODULES})


old_pickles.install()
