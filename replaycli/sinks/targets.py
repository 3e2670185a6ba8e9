"""The table of what `export` writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from replaycli.sinks.columns import write_csv, write_npz, write_parquet
from replaycli.sinks.d4rl import write_d4rl
from replaycli.sinks.gaps import Needs
from replaycli.sinks.job import Job
from replaycli.sinks.minari import write_minari
from replaycli.sinks.pickles import write_pickle


@dataclass(frozen=True)
class Target:
    title: str
    ending: str
    """Follows the input's stem in the default output."""
    write: Callable[[Path, Job], None]
    needs: Needs = field(default_factory=Needs)
    fixed: bool = False
    """Its fields have names of their own, with rewards among them, so --map does not apply."""


TARGETS = {
    "d4rl": Target("D4RL", ".export.hdf5", write_d4rl, Needs(consecutive=True), fixed=True),
    "minari": Target(
        "Minari", "-v0", write_minari, Needs(consecutive=True, closed=True, known_next=True, chained=True), fixed=True
    ),
    "npz": Target("npz", ".export.npz", write_npz),
    "pickle": Target("a pickle of rows", ".export.pkl", write_pickle),
    "parquet": Target("Parquet", ".export.parquet", write_parquet),
    "csv": Target("CSV", ".export.csv", write_csv),
}
