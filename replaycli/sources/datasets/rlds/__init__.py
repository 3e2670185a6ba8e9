"""RLDS datasets, as TFDS stores them: a record for each episode, whose keys are paths such as `steps/action`."""

from replaycli.sources.datasets.rlds.episodes import read
from replaycli.sources.datasets.rlds.folders import recognises

__all__ = ["read", "recognises"]
